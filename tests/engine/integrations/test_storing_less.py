"""The frameworks' adapters with `incremental` and `keep_weights`."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

import tierctl
from support.components import bases, new_state, steps_of_weights, train_step
from support.huggingface import (
    Crash,
    crash_at,
    logits,
    new_model,
    new_tokenizer,
    opened,
    outcome,
    trained,
    with_lora,
)
from support.training import assert_same
from tierctl.integrations.dcp import Reader, Writer

pytestmark = [
    pytest.mark.slow,
    pytest.mark.long,
    pytest.mark.filterwarnings("ignore:torch.distributed is disabled", "ignore:::lightning"),
]

AGEING = {"keep": {"last": 1}, "keep_weights": {"last": 9}}
INCREMENTAL = {"incremental": True}


@pytest.mark.parametrize("is_lora", [True, False], ids=["lora", "frozen embeddings"])
def test_the_trainer_resumes_and_loads_and_exports_a_best_that_is_left_as_weights(site, is_lora):
    def run(*callbacks, policy=None):
        model = with_lora(new_model()) if is_lora else new_model()
        model.get_input_embeddings().requires_grad_(False)
        best = {"load_best_model_at_end": True, "metric_for_best_model": "score", "scores": {2: 1}}
        settings = {"max_steps": 6, "eval_steps": 2, "save_steps": 2, "tokenizer": new_tokenizer(), **best}
        return trained(site.folder / f"output-{bool(policy)}", policy, *callbacks, model=model, **settings)

    rules = {"keep": {"last": 1}, "keep_weights": {"best": {"metric": "eval_score", "mode": "max"}}}
    policy = site.policy(INCREMENTAL, host={}, lustre=rules)
    with pytest.raises(Crash):
        run(crash_at(5), policy=policy)
    trainer = run(policy=policy)
    assert (site.steps("lustre"), steps_of_weights(site, "lustre")) == ([6], [2, 6])
    assert_same(outcome(trainer), outcome(run()))
    site.cli("export", 2, "--to", folder := site.folder / "export")
    if is_lora:
        from peft import PeftModel

        exported = PeftModel.from_pretrained(new_model(), folder)
    else:
        exported = opened(folder)
    assert torch.equal(logits(exported), logits(trainer.model)) and (folder / "tokenizer.json").exists()


def test_a_peft_model_in_the_state_stores_its_base_once(site):
    model, expected = with_lora(new_model()), {}
    with tierctl.Checkpointer(site.policy(INCREMENTAL, lustre=AGEING)) as ckpt:
        for step in (1, 2, 3):
            next(each for each in model.parameters() if each.requires_grad).data += 1
            expected[step] = logits(model)
            ckpt.save(step, {"model": model})
    with tierctl.Checkpointer(site.policy_file) as ckpt:
        ckpt.restore({"model": model}, 1, only="model")
    assert torch.equal(logits(model), expected[1]) and len(bases(site, "lustre")) == 1


def test_dcp_loads_the_weights_of_an_aged_checkpoint(site):
    state, expected = new_state(), {}
    with tierctl.Checkpointer(site.policy(INCREMENTAL, lustre=AGEING)) as ckpt:
        for step in (1, 2):
            train_step(state)
            expected[step] = state["model"]["head"].weight.clone()
            dcp.save(state, storage_writer=Writer(ckpt, step))
        ckpt.wait()
        with pytest.raises(dcp.CheckpointException, match="only the weights of step 1"):
            dcp.load(state, storage_reader=Reader(ckpt, 1))
        dcp.load({"model": state["model"]}, storage_reader=Reader(ckpt, 1))
    assert torch.equal(state["model"]["head"].weight, expected[1]) and len(bases(site, "lustre")) == 1


def test_an_accelerators_weights_are_all_its_models_and_not_its_optimizer(site):
    from accelerate import Accelerator

    state, critic = new_state(), nn.Linear(2, 2)
    (accelerator := Accelerator(cpu=True)).prepare(*state.values(), critic)
    with tierctl.Checkpointer(policy := site.policy(INCREMENTAL, lustre=AGEING)) as ckpt:
        for step in (1, 2):
            train_step(state)
            ckpt.save(step, {"accelerator": accelerator})
        ckpt.wait()
        expected = critic.weight.clone()
        critic.weight.data.zero_()
        ckpt.restore({"accelerator": accelerator}, 1, only="accelerator.models")
    assert torch.equal(critic.weight, expected) and len(bases(site, "lustre")) == 1
    with pytest.raises(tierctl.NotFound, match=r"\(accelerator.models.0, accelerator.models.1\)"):
        tierctl.load(policy, 1, "accelerator.optimizers")
    assert site.json("export", 1, "--to", "out")["tensors"] == 4


def test_lightning_resumes_and_its_old_checkpoints_age(site):
    import lightning

    from tierctl.integrations.lightning import TieredCheckpoint

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers = new_state()["model"]

        def training_step(self, batch):
            return self.layers["head"](self.layers["base"](batch)).square().mean()

        def configure_optimizers(self):
            return torch.optim.AdamW(self.layers["head"].parameters())

    def fit(epochs, *callbacks, **options):
        quiet = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary"), False)
        quiet["enable_checkpointing"] = bool(callbacks)
        trainer = lightning.Trainer(accelerator="cpu", max_epochs=epochs, callbacks=[*callbacks], **quiet)
        trainer.fit(model := Model(), torch.utils.data.DataLoader(torch.ones(2, 700), 2), **options)
        return dict(model.state_dict())

    policy = site.policy(INCREMENTAL, lustre=AGEING)
    first = fit(1, TieredCheckpoint(policy))
    assert_same(fit(2, TieredCheckpoint(policy), ckpt_path="last"), fit(2))
    assert (site.steps("lustre"), len(bases(site, "lustre"))) == ([2], 1)
    assert_same(dict(tierctl.load(policy, 1, "model")["model"]), first)
