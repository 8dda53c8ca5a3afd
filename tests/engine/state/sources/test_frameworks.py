"""Starting a plain loop from what a real Trainer and real Lightning have written."""

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import tierctl
from support.sources import fresh_state, save_trainer_folder, start_from, trained_state
from support.training import assert_same, frozen

pytestmark = [pytest.mark.slow, pytest.mark.long]


def test_a_trainers_checkpoint_brings_its_tied_weights_optimizer_schedule_and_generators(site):
    from support.huggingface import new_trainer, outcome, trained

    old = trained(site.folder / "out", max_steps=3, save_steps=3, weight_decay=0.1)
    expected, next_number = outcome(old), torch.rand(1)
    new = new_trainer(site.folder / "unused", max_steps=3)
    new.create_optimizer_and_scheduler(3)
    state = {"model": new.model, "optim": new.optimizer, "sched": new.lr_scheduler, "rng": tierctl.RNG()}

    restored = start_from(site, site.folder / "out/checkpoint-3", state)
    assert (restored.step, restored.missing) == (3, []) and torch.rand(1) == next_number
    assert_same(frozen(state)["model"], expected["model"])
    assert_same(frozen(state)["optim"]["state"], expected["optim"]["state"])
    assert [group["weight_decay"] for group in new.optimizer.param_groups] == [0.1, 0.0]
    assert new.lr_scheduler.last_epoch == 3


def test_a_lightning_checkpoint_loads_into_the_model_that_its_module_wraps(site):
    import lightning

    def new_state():
        model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
        optim = torch.optim.Adam(model.parameters())
        return {"model": model, "optim": optim, "sched": torch.optim.lr_scheduler.StepLR(optim, 1)}

    class Module(lightning.LightningModule):
        def __init__(self, rate=0.1):
            super().__init__()
            self.save_hyperparameters()
            self.net = old["model"]

        def training_step(self, batch):
            return self.net(batch).pow(4).mean()

        def configure_optimizers(self):
            return [old["optim"]], [old["sched"]]

    old = new_state()
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(max_epochs=1, accelerator="cpu", default_root_dir=site.folder, **quiet)
    trainer.fit(Module(), torch.utils.data.DataLoader(torch.randn(12, 4), batch_size=4))

    [source] = site.folder.glob("checkpoints/*.ckpt")
    state = new_state()
    assert start_from(site, source.rename(site.folder / "last.ckpt"), state).step == 3
    assert_same(frozen(state), frozen(old))


def test_a_published_model_loads_although_it_has_weights_that_transformers_has_dropped(site):
    from support.huggingface import new_model

    weights = {key.removeprefix("transformer."): value + 1 for key, value in new_model().state_dict().items()}
    del weights["lm_head.weight"]
    save_file(weights | {"h.0.attn.bias": torch.ones(1, 1, 8, 8)}, site.folder / "model.safetensors")
    start_from(site, site.folder / "model.safetensors", {"model": (model := new_model())})
    assert_same(dict(model.transformer.state_dict()), weights)


def test_an_accelerator_takes_weights_alone_and_reports_its_other_objects(site):
    from accelerate import Accelerator

    accelerator, weights = Accelerator(cpu=True), trained_state()["model"].state_dict()
    model, *_ = accelerator.prepare(*fresh_state().values())
    save_file(weights, site.folder / "model.safetensors")
    restored = start_from(site, site.folder / "model.safetensors", {"all": accelerator})
    assert sorted(restored.missing) == ["all.optimizers.0", "all.rng", "all.schedulers.0"]
    assert_same(model.state_dict(), weights)


@pytest.mark.parametrize("options", [{}, {"use_dora": True, "modules_to_save": ["ln_f"]}])
def test_a_trainers_peft_checkpoint_brings_its_adapter_and_leaves_the_base_model(site, options):
    from peft import LoraConfig, get_peft_model

    from support.huggingface import new_model

    def new_state(**others):
        config = LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True, **options | others)
        model = get_peft_model(new_model(), config)
        optim = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad])
        return {"model": model, "optim": optim, "sched": torch.optim.lr_scheduler.StepLR(optim, 1)}

    old, tokens = new_state(), torch.arange(4)[None]
    old["model"](tokens, labels=tokens).loss.backward()
    old["optim"].step()
    source = save_trainer_folder(old | {"model": nn.Linear(1, 1)}, site.folder / "checkpoint-500")
    (source / "model.safetensors").unlink()
    old["model"].save_pretrained(source)

    restored = start_from(site, source, new := new_state())
    assert_same(frozen(new), frozen(old))
    assert restored.step == 500 and "model.base_model.model.transformer.wpe.weight" in restored.missing
    assert not any(".default" in path for path in restored.missing)
    with pytest.raises(tierctl.Mismatch, match=r"wpe\.modules_to_save"):
        start_from(site, source, new_state(modules_to_save=["ln_f", "wpe"]))
