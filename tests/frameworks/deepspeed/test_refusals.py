"""What could not be resumed exactly is refused at `save`, and nothing is stored."""

import pytest

from support.frameworks import results_on

pytestmark = [pytest.mark.long, pytest.mark.timeout(900)]

REFUSING = """
    from frameworks.deepspeed.job import *

    def assert_refused(value, message):
        with pytest.raises(tierctl.Unsupported, match=message), tierctl.Checkpointer(policy) as ckpt:
            ckpt.save(100, {"model": value})
"""


def assert_all_refused(site, program):
    site.policy(lustre={})
    results_on(site, "ab", REFUSING + program)
    assert site.steps("lustre") == []


def test_a_save_or_restore_is_refused_while_gradients_accumulate(site):
    program = """
    kinds = ["0 fp32", "0 bf16", "1 fp32", "1 bf16 fp32_gradients", "2 bf16", "2 fp32 offload", "3 bf16"]
    for kind in [*kinds, "3 fp32 offload", "1 fp32 unmanaged", "2 fp32 unmanaged"]:
        engine = new_engine(kind)
        batches = micro_batches(engine)
        for tokens in batches:
            loss = engine(tokens)
            if tokens is batches[1]:
                assert_refused(engine, "accumulating gradients")
            engine.backward(loss)
            assert_refused(engine, "accumulating gradients")
            if "unmanaged" not in kind or tokens is batches[-1]:
                engine.step()
        with tierctl.Checkpointer(policy) as ckpt:
            ckpt.restore({})
            ckpt.save(1, {"model": engine})
            engine.backward(engine(tokens))
            with pytest.raises(tierctl.Error, match="accumulating gradients"):
                ckpt.restore({"model": engine})
    """
    site.policy(lustre={})
    results_on(site, "ab", REFUSING + program)


def test_other_kinds_of_parallelism_are_refused(site):
    program = """
    from types import SimpleNamespace

    from deepspeed.moe.layer import MoE

    experts = MoE(4, nn.Linear(4, 4), num_experts=2, ep_size=2)
    assert_refused(new_engine("0", model=experts), "MoE layers.*save_dir")

    layers = deepspeed.PipelineModule([nn.Linear(4, 4), nn.Linear(4, 4)], 2, loss_fn=nn.MSELoss())
    assert_refused(new_engine("0", model=layers), "pipeline parallelism.*save_dir")

    alone = [dist.new_group([each]) for each in range(size)][rank]
    mpu = SimpleNamespace(
        get_model_parallel_group=lambda: dist.group.WORLD,
        get_model_parallel_world_size=lambda: size,
        get_model_parallel_rank=lambda: rank,
        get_data_parallel_group=lambda: alone,
        get_data_parallel_world_size=lambda: 1,
        get_data_parallel_rank=lambda: 0,
    )
    engine = deepspeed.initialize(model=Model(), mpu=mpu, config={"train_batch_size": 1})[0]
    assert_refused(engine, "tensor parallelism.*save_dir")
    """
    assert_all_refused(site, program)


def test_state_that_the_adapter_cannot_reach_is_refused(site):
    program = """
    # Real NVMe offload needs libaio, and the others an accelerator or a compiler. So these are only settings.
    for owner, name, value, message in [
        ("offload_optimizer", "device", "nvme", "NVMe offload.*save_dir"),
        ("offload_param", "device", "nvme", "NVMe offload.*save_dir"),
        ("offload_optimizer", "ratio", 0.5, "offload ratio"),
        (None, "zero_quantized_nontrainable_weights", True, "quantized weights"),
    ]:
        engine = new_engine("3 bf16 offload offload_param")
        zero = engine._config.zero_config
        vars(getattr(zero, owner) if owner else zero)[name] = value
        assert_refused(engine, message)

    engine = new_engine("2 bf16")
    engine.optimizer.__class__ = deepspeed.runtime.zenflow.zenflow_stage_1_and_2.ZenFlowZeroOptimizer
    assert_refused(engine, "ZenFlowZeroOptimizer")

    engine = train(new_engine("2 bf16"))
    engine.offload_states(pin_memory=False)
    assert_refused(engine, "reload_states")

    class Blockwise(torch.optim.SGD):
        def step(self):
            for group in self.param_groups:
                for parameter in group["params"]:
                    self.state[parameter]["absmax"] = torch.ones(3)

    model = Model()
    assert_refused(train(new_engine("2", model=model, optimizer=Blockwise(model.parameters()))), "absmax")

    class Averaging(torch.optim.SGD):
        def state_dict(self):
            return super().state_dict() | {"average": 1}

    model = Model()
    assert_refused(new_engine("2", model=model, optimizer=Averaging(model.parameters())), "Averaging")

    engine = new_engine("3")
    engine.module.register_state_dict_post_hook(lambda _, state, *__: state.update(scale=state["scale"] * 2))
    assert_refused(engine, "omits or converts")

    engine = new_engine("2")
    engine.module.register_state_dict_post_hook(lambda _, state, *__: state.update({"scale.absmax": 1}))
    assert_refused(engine, "quantized weight")
    """
    assert_all_refused(site, program)


def test_the_parts_of_an_engine_are_refused_with_the_way_that_works(site):
    program = """
    for kind in ("2 bf16", "3 fp32"):
        engine = new_engine(kind)
        for part in (engine.optimizer, engine.module, nn.Sequential(engine), engine.module.up.weight):
            assert_refused(part, "put the engine into the state")
    assert_refused(engine.module.state_dict(), "put the engine into the state")
    """
    assert_all_refused(site, program)


def test_weights_that_the_next_step_would_overwrite_are_not_restored_past_their_engine(site):
    program = """
    with tierctl.Checkpointer(policy) as ckpt:
        ckpt.save(1, {"bf16": Model(extra=False).bfloat16(), "fp32": Model(extra=False)})
        for kind in ("0 bf16", "2 bf16", "2 fp32", "0 fp32"):
            engine, key = new_engine(kind, model=Model(1, extra=False)), kind[2:]
            for part in (engine.module, engine.module.state_dict()):
                if kind == "0 fp32":  # It has no master weights.
                    assert ckpt.restore({key: part})
                    continue
                with pytest.raises(tierctl.Mismatch, match="put the engine into the state"):
                    ckpt.restore({key: part})
    """
    site.policy(lustre={})
    results_on(site, "ab", REFUSING + program)


def test_an_attribute_that_is_gone_is_named(site):
    program = """
    for kind, owner_of, name in [
        ("0", lambda engine: engine, "skipped_steps"),
        ("2", lambda engine: engine.optimizer, "round_robin_bit16_offsets"),
        ("2 fp16", lambda engine: engine.optimizer.loss_scaler, "cur_hysteresis"),
        ("3", lambda engine: engine.optimizer, "aliased_fp32_sub_groups"),
        ("3", lambda engine: engine.module.frozen.bias, "ds_tensor"),
    ]:
        engine = new_engine(kind)
        delattr(owner_of(engine), name)
        assert_refused(engine, f"no attribute {name}.*DeepSpeed 0.20")
    """
    assert_all_refused(site, program)
