"""TieredTrainer under FSDP2, which Accelerate allows only if it believes that it has GPUs."""

import pytest
import torch
from transformers import AutoTokenizer

from support.frameworks import assert_resumes_exactly, results_on, two_tiers
from support.huggingface import logits, new_model, opened, with_lora
from support.training import assert_same

pytestmark = [pytest.mark.long, pytest.mark.timeout(540)]

SETTING_UP = """
    from frameworks.accelerate.job import *
    from support.huggingface import TrainerCallback, new_model, new_tokenizer, new_trainer, with_lora
    from support.parallel import gathered

    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="1")  # Unused: the process group exists.
    state = PartialState(cpu=True)
    state.device, state.distributed_type = torch.device("cpu"), DistributedType.MULTI_GPU

    def trained(*callbacks, is_tiered=True, model=None, **options):
        model = model or new_model()
        for parameter in model.parameters():
            parameter.data += seed * parameter.requires_grad
        settings = {"fsdp": True, "fsdp_config": {"version": 2}, "optim": "adamw_torch", "max_steps": 6}
        settings["accelerator_config"] = {"use_configured_state": True}
        folder = os.path.dirname(policy) + "/out"
        settings |= options
        trainer = new_trainer(folder, is_tiered and policy, *callbacks, model=model, ranks=2, **settings)
        trainer.train()
        named = dict(trainer.model.named_parameters())
        assert all(isinstance(parameter, DTensor) for parameter in named.values())
        moments = {name: in_order(trainer.optimizer.state[parameter]) for name, parameter in named.items()}
        restored = is_tiered and trainer.restored and (trainer.restored.step, trainer.restored.tier)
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


@pytest.mark.parametrize("has_adapter", [False, True])
@pytest.mark.parametrize("kind", ["FULL_STATE_DICT", "SHARDED_STATE_DICT"])
def test_a_plain_trainers_run_is_imported_continued_and_exported(site, kind, has_adapter):
    two_tiers(site)
    program = """
    options = {"fsdp_config": {"version": 2, "state_dict_type": kind}, "tokenizer": new_tokenizer()}
    model = with_lora(new_model()) if has_adapter else None
    result = trained(is_tiered=bool(seed), model=model, save_steps=3, **options)
    """
    variables = {"kind": kind, "has_adapter": has_adapter}
    _, expected = results_on(site, "ab", SETTING_UP + program, seed=0, **variables)[0]
    site.cli("import", site.folder / "out/checkpoint-3", "--settle", 0)
    (step, _), resumed = results_on(site, "ab", SETTING_UP + program, seed=1, **variables)[0]
    assert step == 3
    assert_same(resumed, expected)

    site.cli("export", "--to", release := site.folder / "release")
    model = with_lora(new_model()) if has_adapter else new_model()
    model.load_state_dict(expected["weights"], strict=False)
    loaded = type(model).from_pretrained(new_model(), release) if has_adapter else opened(release)
    assert torch.equal(logits(loaded), logits(model)) and len(AutoTokenizer.from_pretrained(release)) == 32
