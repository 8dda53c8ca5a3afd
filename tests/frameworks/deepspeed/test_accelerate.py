"""An Accelerator in the state brings its DeepSpeed engine."""

import pytest
from safetensors.torch import load_file

from support.frameworks import assert_resumes_exactly, results_on
from support.training import assert_same

pytestmark = [pytest.mark.long, pytest.mark.timeout(1500)]

SETTING_UP = """
    from accelerate import Accelerator, DeepSpeedPlugin, PartialState
    from accelerate.utils import DummyOptim, DummyScheduler

    from frameworks.deepspeed.job import *

    PartialState(cpu=True)
    config = config_of(kind) | {"train_micro_batch_size_per_gpu": MICRO_BATCH}
    config["gradient_accumulation_steps"] = BATCH // MICRO_BATCH // size
    model = Model(seed, dropout=0.1, extra=False)
    if "configured" in kind:
        config["optimizer"] = {"type": "AdamW", "params": {"torch_adam": True}}
        config["scheduler"] = {"type": "WarmupLR", "params": {"warmup_num_steps": 9, "warmup_max_lr": 0.01}}
        optim = DummyOptim(two_groups(model))
        sched = DummyScheduler(optim)
    else:
        optim = torch.optim.AdamW(two_groups(model), lr=0.01)
        sched = torch.optim.lr_scheduler.ExponentialLR(optim, 0.9)
    accelerator = Accelerator(deepspeed_plugin=DeepSpeedPlugin(config))
    engine, optim, sched = accelerator.prepare(model, optim, sched)
    assert engine.zero_optimization_stage() == int(kind[0])
    torch.manual_seed(10 * seed + rank)
    state = {"accelerator": accelerator}

    def train_step():
        for tokens in micro_batches(engine):
            with accelerator.accumulate(engine):
                accelerator.backward(engine(tokens))
                optim.step()
                sched.step()
        assert accelerator.sync_gradients
        link_optimizer_state(engine)

    def final():
        return whole(engine) | {"scheduler": sched.state_dict()}
"""


@pytest.mark.parametrize("kind", ["3 bf16", "2 fp32 offload configured"])
def test_a_killed_run_resumes_exactly(site, kind):
    program = """
    with tierctl.Checkpointer(policy) as ckpt:
        restored = ckpt.restore(state)
        for step in range(restored.step + 1 if restored else 1, 7):
            train_step()
            if ckpt.due(step):
                ckpt.save(step, state)
            after_step(step)
        result = restored and (restored.step, restored.tier), final()
    """
    assert_resumes_exactly(site, SETTING_UP + program, kind=kind)


def test_it_restores_at_another_size_and_stage_and_exports(site):
    program = """
    with tierctl.Checkpointer(policy) as ckpt:
        if not ckpt.restore(state):
            train_step()
            train_step()
            ckpt.save(2, state)
        result = final()
        train_step()
        assert engine.global_steps == 3
    """
    site.policy(lustre={})
    saved = results_on(site, "ab", SETTING_UP + program, kind="3 bf16 configured", seed=0)[0]
    assert_same(results_on(site, "a", SETTING_UP + program, kind="2 bf16 configured", seed=1)[0], saved)
    site.cli("export", "--key", "accelerator", "--to", "release")
    exported = load_file(site.folder / "release/model.safetensors")
    assert_same(dict(sorted(exported.items())), dict(sorted(saved["weights"].items())))
