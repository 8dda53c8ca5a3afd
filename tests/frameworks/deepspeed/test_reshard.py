"""An engine's checkpoint restores at another world size and ZeRO stage, in part, and without DeepSpeed."""

import pytest
import torch
from safetensors.torch import load_file

from support.frameworks import results_on
from support.manual import code_of
from support.training import assert_same

pytestmark = [pytest.mark.long, pytest.mark.timeout(900)]

SAVE = """
    from frameworks.deepspeed.job import *

    engines = {kind: train(new_engine(kind, gradient_clipping=0), 4) for kind in kinds}
    with tierctl.Checkpointer(policy) as ckpt:
        ckpt.save(4, engines)
    result = {kind: (whole(engine), whole(train(engine))) for kind, engine in engines.items()}
"""
RESTORE = """
    from frameworks.deepspeed.job import *

    result = {}
    with tierctl.Checkpointer(policy) as ckpt:
        for source, target in pairs:
            engine = new_engine(target, seed=1, gradient_clipping=0)
            ckpt.restore({source: engine})
            result[source, target] = whole(engine), whole(train(engine))
"""
CHANGES = {
    "0 fp32": ["0 fp32", "2 fp32", "3 fp32"],
    "2 fp32 offload": ["0 fp32", "3 fp32"],
    "3 fp32 sub_groups": ["1 fp32", "3 fp32 offload"],
    "0 bf16": ["2 bf16 aligned"],
    "1 bf16 fp32_gradients": ["3 bf16 persistent sub_groups"],
    "2 bf16 aligned round_robin": ["2 bf16 offload"],
    "3 bf16": ["3 bf16", "0 bf16", "1 bf16 fp32_gradients"],
    "2 fp16": ["0 fp16"],
}


def test_no_rank_gathers_to_save_or_to_reshard(site):
    program = """
        from frameworks.deepspeed.job import *
        from support.collectives import Collectives

        second, third = (train(new_engine(kind)) for kind in ("2 bf16", "3 bf16"))
        with tierctl.Checkpointer(policy) as ckpt, Collectives() as sent:
            for step, (source, target) in enumerate([(second, third), (third, second)]):
                ckpt.save(step, {"model": source})
                ckpt.restore({"model": target})
        with Collectives() as control:
            whole(third)
        result = sent.dtypes, bool(control.dtypes)
    """
    site.policy(lustre={})
    assert results_on(site, "ab", program) == [(set(), True)] * 2


def test_it_restores_at_any_world_size_and_stage(site):
    site.policy(lustre={})
    saved = results_on(site, "ab", SAVE, kinds=list(CHANGES))
    pairs = [(source, target) for source, targets in CHANGES.items() for target in targets]
    for nodes in ("a", "ab", "abc"):
        for rank, restored in enumerate(results_on(site, nodes, RESTORE, pairs=pairs)):
            for (source, target), (state, next_state) in restored.items():
                what = f"{source} to {target} on rank {rank} of {len(nodes)}"
                expected, expected_next = saved[0][source]
                if len(nodes) == 2:  # A buffer is the rank's own or rank 0's.
                    means = [each[source][0]["weights"]["counter.mean"] for each in (saved[0], saved[rank])]
                    assert state["weights"]["counter.mean"] in means, what
                    state["weights"]["counter.mean"] = means[0]
                assert_same(state, expected, what)
                assert next_state["counters"] == expected_next["counters"], what
                if "fp32" in source.split():  # The order of the gradients' sums differs.
                    masters = next_state["master"], expected_next["master"]
                    torch.testing.assert_close(*masters, atol=1e-6, rtol=0, msg=what)


def test_it_rolls_back_an_engine_that_has_trained_on(site):
    program = """
        from frameworks.deepspeed.job import *

        engines = {kind: new_engine(kind) for kind in ("0 fp32", "2 bf16", "3 bf16 persistent", "3 fp32 hpz")}
        history = []
        with tierctl.Checkpointer(policy) as ckpt:
            for step in (0, 2):
                ckpt.save(step, engines)
                history.append({kind: whole(train(engine, 2)) for kind, engine in engines.items()})
            for step, expected in zip((2, 0), reversed(history)):
                for engine in engines.values():  # ZeRO-3 keeps some parameters gathered after this.
                    with torch.no_grad():
                        engine(torch.tensor([1, 2]))
                ckpt.restore(engines, step)
                assert_same({kind: whole(train(engine, 2)) for kind, engine in engines.items()}, expected)
    """
    site.policy(lustre={})
    results_on(site, "ab", program)


def test_weights_restored_alone_survive_the_next_step(site):
    program = """
        from frameworks.deepspeed.job import *

        with tierctl.Checkpointer(policy) as ckpt:
            source = train(new_engine("3 bf16"), 3)
            ckpt.save(3, {"model": source, "teacher": new_engine("3 bf16 inference", seed=5)})
            saved = whole(source)
            for kind in ("0 bf16", "2 bf16 round_robin", "3 bf16"):
                engine, control = new_engine(kind, seed=1), Model()
                ckpt.restore({"model": engine}, only=["model.weights"])
                assert engine.global_steps == 0
                control.load_state_dict(saved["weights"])
                # ZeRO 0 decays its master weights once as it starts.
                tolerance = {"atol": 0.01 if kind[0] == "0" else 0, "rtol": 0}
                control = new_engine(kind, model=control)
                masters = [whole(train(each))["master"] for each in (engine, control)]
                torch.testing.assert_close(*masters, **tolerance)

                engine = new_engine(kind.removesuffix("round_robin"), seed=1)
                expected = saved["master"] | {"up.bias": whole(engine)["master"]["up.bias"]}
                ckpt.restore({"model": engine}, skip=["model.weights.up.bias", "model.optimizer"])
                assert_same(whole(engine)["master"], expected, kind)

            engine = train(new_engine("2 bf16", seed=1))
            ckpt.restore({"model": engine}, skip=["model.optimizer.state.up.bias"])
            zeros = dict.fromkeys(("exp_avg", "exp_avg_sq"), torch.zeros(13))
            assert_same(whole(engine)["moments"], saved["moments"] | {"up.bias": zeros})

            bare = Model(1).bfloat16()
            bare.counter.float()  # DeepSpeed does not cast buffers.
            ckpt.restore({"model": bare})
            assert_same(bare.up.weight.data, saved["weights"]["up.weight"])

            teacher = new_engine("0 bf16 inference", seed=6)
            ckpt.restore({"teacher": teacher})
            assert torch.equal(teacher.module.up.weight, Model(5).up.weight.bfloat16())
            teacher = new_engine("3 bf16 inference", seed=6)
            ckpt.restore({"model": teacher}, only=["model.weights"])
            assert_same(weights_of(teacher)["up.weight"], saved["weights"]["up.weight"])
    """
    site.policy(lustre={})
    results_on(site, "ab", program)


def test_it_restores_a_compiled_model_and_state_that_only_zero_0_has(site):
    program = """
        from frameworks.deepspeed.job import *

        model = Model()
        model.unused = nn.Parameter(torch.ones(3))
        compiled = new_engine("0 fp32", model=torch.compile(model, backend="eager"))
        with torch.compiler.set_stance("force_eager"):
            train(compiled, 2)
        factored = train(new_engine("0 fp32 Adafactor"), 2)
        with tierctl.Checkpointer(policy) as ckpt:
            ckpt.save(2, {"compiled": compiled, "factored": factored})

            other = Model(1)
            other.unused = nn.Parameter(torch.zeros(3))
            ckpt.restore({"compiled": (engine := new_engine("2 fp32", model=other))})
            found = whole(engine)
            expected = compiled.optimizer.state[model.up.bias]["exp_avg"]
            assert_same(found["moments"]["up.bias"]["exp_avg"], expected)
            assert found["master"]["unused"].eq(1).all() and not found["moments"]["unused"]["exp_avg"].any()

            with pytest.raises(tierctl.Mismatch, match="row_var of .* has shape"):
                ckpt.restore({"factored": new_engine("2 fp32 Adafactor")})
            ckpt.restore({"factored": (engine := new_engine("0 fp32 Adafactor", seed=1))})
            assert_same(weights_of(train(engine)), weights_of(train(factored)))
    """
    site.policy(lustre={})
    results_on(site, "ab", program)


def test_an_optimizers_scalars_are_not_taken_for_the_moments_of_a_scalar_parameter(site):
    program = """
        from frameworks.deepspeed.job import *

        def groups(model):
            return [{"params": [model.scale]}, {"params": list(model.up.parameters())}]

        def new(seed):
            model = Model(seed).requires_grad_(False)
            for group in groups(model):
                for parameter in group["params"]:
                    parameter.requires_grad_()
            return new_engine("2 fp32 NAdam", model=model, groups=groups)

        with tierctl.Checkpointer(policy) as ckpt:
            ckpt.save(2, {"model": (engine := train(new(0), 2))})
            ckpt.restore({"model": (resumed := new(1))})
        assert_same(weights_of(train(resumed)), weights_of(train(engine)))
    """
    site.policy(lustre={})
    results_on(site, "ab", program)


def test_what_does_not_fit_changes_nothing(site):
    program = """
        from frameworks.deepspeed.job import *

        unfrozen = Model(1).requires_grad_()
        misfits = {
            "AdamW in the checkpoint and RMSprop here": new_engine("2 bf16 RMSprop", seed=1),
            "in group . in the checkpoint": new_engine("3 bf16", 1, groups=lambda m: two_groups(m)[::-1]),
            "frozen.weight in no group in the checkpoint": new_engine("2 bf16", model=unfrozen),
            r"shape \\[11, 7\\] in the checkpoint": new_engine("3 bf16", model=Model(width=8)),
            "only the checkpoint has weights.counter": new_engine("1 bf16", model=Model(extra=False)),
            "bfloat16 in the checkpoint": new_engine("2 fp32", seed=1),
        }
        with tierctl.Checkpointer(policy) as ckpt:
            ckpt.save(1, {"model": train(new_engine("2 bf16")), "plain": Model()})
            for message, engine in misfits.items():
                before = whole(engine)
                with pytest.raises(tierctl.Mismatch, match=message):
                    ckpt.restore({"model": engine})
                assert_same(whole(engine), before, message)
            with pytest.raises(tierctl.Mismatch, match="plain"):
                ckpt.restore({"plain": engine})
    """
    site.policy(lustre={})
    results_on(site, "ab", program)


@pytest.mark.parametrize("kind", ["2 bf16 round_robin aligned", "3 bf16"])
def test_export_gives_whole_weights_that_the_bare_module_loads(site, kind):
    program = """
        from frameworks.deepspeed.job import *

        def new_model():
            model = Model(extra=False)
            model.register_buffer("mean", torch.full((3,), float(rank)))
            return model

        engine = train(new_engine(kind, model=new_model()), 2)
        with tierctl.Checkpointer(policy) as ckpt:
            ckpt.save(2, {"model": engine})
        result = whole(engine), list(new_model().state_dict())
    """
    site.policy(lustre={})
    expected, keys = results_on(site, "ab", program, kind=kind)[0]
    for command in code_of("deepspeed#export", "sh").splitlines():
        site.cli(*command.partition("#")[0].split()[1:])
    weights, master = (load_file(site.folder / name / "model.safetensors") for name in ("release", "fp32"))
    assert_same({key: weights.pop(key) for key in keys}, expected["weights"])
    tied = {"head.weight": expected["master"]["embed.weight"]}
    assert_same({key: master.pop(key) for key in keys}, expected["weights"] | expected["master"] | tied)
    assert not weights and not master
