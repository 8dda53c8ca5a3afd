"""An Accelerator as the state of a start from a source, and a Trainer under FSDP2 as the source."""

import pytest

from support.frameworks import results_on
from support.training import assert_same

pytestmark = [pytest.mark.long, pytest.mark.timeout(540)]


def test_an_accelerator_takes_the_model_the_optimizer_and_the_scheduler(site):
    program = """
        import torch.distributed.checkpoint as dcp
        from frameworks.accelerate.job import *

        old = Training("ddp").step(3)
        expected = old.whole() | {"count": 0, "step": 0}
        old.accelerator.save_state(f"{folder}/checkpoint_3")
        weights, optim = get_state_dict(old.model, old.optim.optimizer)
        content = {"model": weights, "optim": optim, "sched": old.sched.state_dict()}
        dcp.save(content, checkpoint_id=f"{folder}/step-3")
        for kind, source in [("ddp", "checkpoint_3"), ("fsdp2", "checkpoint_3"), ("fsdp1", "step-3")]:
            new = Training(kind, seed=1)
            with tierctl.Checkpointer(policy) as ckpt:
                restored = ckpt.restore(new.state, source=f"{folder}/{source}")
            assert restored.step == 3
            assert {*restored.missing} == {f"accelerator.{key}" for key in ("loaders.0", "objects.0", "rng")}
            assert_same(new.whole(), expected, kind)
            new.step()
    """
    site.policy(lustre={})
    results_on(site, "ab", program, folder=str(site.folder))


@pytest.mark.parametrize("kind", ["SHARDED_STATE_DICT", "FULL_STATE_DICT"])
def test_a_plain_loop_starts_from_a_trainer_under_fsdp2(site, kind):
    program = """
        from frameworks.accelerate.job import *
        from support.huggingface import new_model, new_trainer

        def whole(model, optim):
            named = dict(model.named_parameters())
            moments = {name: in_order(optim.state[parameter]) for name, parameter in named.items()}
            return gathered({"weights": named, "moments": moments})

        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="1")  # Unused: the process group exists.
        state = PartialState(cpu=True)
        state.device, state.distributed_type = torch.device("cpu"), DistributedType.MULTI_GPU
        settings = {"fsdp": True, "fsdp_config": {"version": 2, "state_dict_type": kind}}
        settings |= {"optim": "adamw_torch", "accelerator_config": {"use_configured_state": True}}
        (old := new_trainer(folder, ranks=2, max_steps=2, save_steps=2, **settings)).train()
        dist.barrier()

        model = new_model()
        groups = [{"params": [p for p in model.parameters() if p.ndim == n]} for n in (2, 1)]
        state = {"model": model, "optim": torch.optim.AdamW(groups)}
        with tierctl.Checkpointer(policy) as ckpt:
            assert ckpt.restore(state, source=f"{folder}/checkpoint-2").step == 2
        result = whole(model, state["optim"]), whole(old.model, old.optimizer)
    """
    site.policy(lustre={})
    for found, expected in results_on(site, "ab", program, folder=str(site.folder / "out"), kind=kind):
        assert_same(found, expected)
    assert (site.folder / "out/checkpoint-2/optimizer_0").is_dir() == (kind == "SHARDED_STATE_DICT")
