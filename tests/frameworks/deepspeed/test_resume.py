"""A killed DeepSpeed run resumes bit-equal, and a diverged one is noticed."""

import pytest

from support.frameworks import assert_resumes_exactly, diverged_steps, results_on, two_tiers
from support.manual import code_of
from support.torchrun import EXAMPLES, crash_without_torchrun, without_torchrun

pytestmark = pytest.mark.timeout(900)

TRAINING = """
    from frameworks.deepspeed.job import *

    engines = {kind: new_engine(kind, seed, dropout=0.1) for kind in kinds}
    torch.manual_seed(10 * seed + rank)
    state = engines | {"rng": tierctl.RNG()}
    with tierctl.Checkpointer(policy) as ckpt:
        restored = ckpt.restore(state)
        for step in range(restored.step + 1 if restored else 1, 7):
            for engine in engines.values():
                train(engine)
                with torch.no_grad():  # Under ZeRO 1 and 2, the weights now differ from the master weights.
                    engine.module.scale.clamp_(max=0.9 if engine.zero_optimization_stage() < 3 else 9)
            if ckpt.due(step) and step < 6:
                ckpt.save(step, state)
            after_step(step)
        result = restored and (restored.step, restored.tier), {k: whole(e) for k, e in engines.items()}
    for kind in {"2 fp16", "3 fp16"} & {*kinds}:
        assert 0 < engines[kind].skipped_steps < 5, "the loss scale must both fall and grow"
"""
STAGES = [f"{stage} {dtype}" for stage in range(4) for dtype in ("fp32", "bf16")]
OFFLOADED = [
    "1 bf16 offload",
    "2 fp32 offload",
    "2 bf16 offload",
    "3 fp32 offload",
    "3 bf16 offload offload_param",
]
OPTIONS = [
    *("0 fp16", "2 fp16", "3 fp16", "0 autocast", "2 autocast", "1 bf16 fp32_gradients"),
    *("2 bf16 round_robin", "2 bf16 aligned", "3 bf16 sub_groups persistent", "3 bf16 hpz", "3 bf16 init"),
    *("2 Adagrad", "3 RMSprop", "1 SGD"),
]


def test_a_killed_run_resumes_exactly(site):
    assert_resumes_exactly(site, TRAINING, kinds=["2 fp32", "3 bf16"])


@pytest.mark.long
@pytest.mark.parametrize("kinds", [STAGES, OFFLOADED, OPTIONS], ids=["stages", "offloaded", "options"])
def test_so_does_each_configuration(site, kinds):
    assert_resumes_exactly(site, TRAINING, kinds=kinds)


@pytest.mark.long
def test_a_lazy_snapshot_has_the_state_as_of_the_save(site):
    program = """
        from frameworks.deepspeed.job import *
        from tierctl.engine.state.snapshot import fence

        for kind in kinds:
            engine = train(new_engine(kind, model=Model(width=150_000)))
            expected = whole(engine)
            with tierctl.Checkpointer(policy) as ckpt:
                ckpt.save(int(kind[0]), {"model": engine})
                assert fence._active, f"the snapshot of {kind} is not lazy"
                train(engine)
                assert not fence._active
                ckpt.wait()
                ckpt.restore({"model": engine})
            assert_same(whole(engine), expected, kind)
    """
    two_tiers(site, snapshot="lazy")
    results_on(site, "aa", program, kinds=["0 fp32", "1 bf16 fp32_gradients", "2 bf16 offload", "3 bf16"])


@pytest.mark.long
def test_a_nan_in_one_ranks_weights_is_noticed(site):
    program = """
        from frameworks.deepspeed.job import *

        engines = {kind: train(new_engine(kind)) for kind in ("0 bf16", "2 fp32", "3 bf16")}
        with tierctl.Checkpointer(policy) as ckpt:
            for engine in engines.values():  # Only trainable parameters count.
                getattr(engine.module.frozen.bias, "ds_tensor", engine.module.frozen.bias).data[0] = torch.inf
            ckpt.save(1, engines)
            for step, engine in enumerate(engines.values(), 2):
                weight = getattr(engine.module.up.weight, "ds_tensor", engine.module.up.weight).data.view(-1)
                before = weight.clone()
                if rank == 1 or engine.zero_optimization_stage() < 3:
                    weight[3] = float("nan")
                ckpt.save(step, engines)
                ckpt.wait()
                weight.copy_(before)
            result = ckpt.restore(engines).step
    """
    site.policy(lustre={})
    assert results_on(site, "ab", program) == [1, 1]
    assert diverged_steps(site) == [2, 3, 4]


@pytest.mark.long
def test_the_loop_of_the_manual_resumes(site):
    program = """
        from frameworks.deepspeed.job import *

        os.chdir(os.path.dirname(policy))
        result = []
        for steps in (3, 5):
            model = Model(seed=steps)
            config = config_of("3 bf16") | {"train_micro_batch_size_per_gpu": 2}
            config["optimizer"] = {"type": "AdamW", "params": {"torch_adam": True}}
            batch_of = lambda step: (result.append(step), torch.tensor([step, rank]))[1]
            exec(code)
        assert engine.global_steps == 5
    """
    two_tiers(site)
    assert results_on(site, "ab", program, code=code_of("deepspeed#deepspeed")) == [[1, 2, 3, 4, 5]] * 2


@pytest.mark.long
def test_the_example_resumes_exactly_and_at_another_stage(site, monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "0")
    command = EXAMPLES / "deepspeed_zero.py", site.policy_file, "--steps", 8

    def run(nodes, *more):
        lines = without_torchrun(site, nodes, *command, *more)
        return [line for line in lines if line.startswith(("resumed ", "step "))]

    two_tiers(site, "uninterrupted")
    expected = run("aa")
    two_tiers(site)
    crash_without_torchrun(site, "aa", *command, at_step=8)
    resumed, *lines = run("aa")
    assert resumed.startswith("resumed step") and lines == expected[-len(lines) :]
    resumed, last = run("a", "--steps", 9, "--stage", 1)
    assert resumed == "resumed step 8 from lustre" and last.startswith("step 9 ")
