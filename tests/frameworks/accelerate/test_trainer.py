"""TieredTrainer under FSDP2, which Accelerate allows only if it believes that it has GPUs."""

import pytest

from support.frameworks import assert_resumes_exactly, results_on, two_tiers
from support.training import assert_same

pytestmark = [pytest.mark.long, pytest.mark.timeout(540)]

SETTING_UP = """
    from frameworks.accelerate.job import *
    from support.huggingface import TrainerCallback, new_model, new_trainer
    from support.parallel import gathered

    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="1")  # Unused: the process group exists.
    state = PartialState(cpu=True)
    state.device, state.distributed_type = torch.device("cpu"), DistributedType.MULTI_GPU

    def trained(*callbacks):
        model = new_model()
        for parameter in model.parameters():
            parameter.data += seed
        settings = {"fsdp": True, "fsdp_config": {"version": 2}, "optim": "adamw_torch", "max_steps": 6}
        settings["accelerator_config"] = {"use_configured_state": True}
        folder = os.path.dirname(policy) + "/out"
        trainer = new_trainer(folder, policy, *callbacks, model=model, ranks=2, **settings)
        trainer.train()
        named = dict(trainer.model.named_parameters())
        assert all(isinstance(parameter, DTensor) for parameter in named.values())
        moments = {name: in_order(trainer.optimizer.state[parameter]) for name, parameter in named.items()}
        restored = trainer.restored and (trainer.restored.step, trainer.restored.tier)
        return restored, gathered({"weights": named, "moments": moments})
"""


def test_a_killed_trainer_resumes_exactly(site):
    program = """
    class AfterStep(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            after_step(state.global_step)

    result = trained(AfterStep())
    """
    assert_resumes_exactly(site, SETTING_UP + program)


def test_it_resumes_at_another_size(site):
    two_tiers(site)
    program = SETTING_UP + "    result = trained()"
    _, saved = results_on(site, "ab", program, seed=0)[0]
    (step, _), restored = results_on(site, "abc", program, seed=1)[0]
    assert step == 6
    assert_same(restored, saved)
