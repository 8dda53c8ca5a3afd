"""TieredCheckpoint resumes from one of Lightning's own checkpoints that was imported into the run."""

import os

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader

import tierctl
from support.commands import write_folder
from support.training import assert_same, frozen
from tierctl.integrations.lightning import TieredCheckpoint, load_checkpoint

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:::lightning")]

LOADER = DataLoader(torch.linspace(-1, 1, 64).view(16, 4), 4)


class Model(lightning.LightningModule):
    def __init__(self, rate=0.01):
        super().__init__()
        self.save_hyperparameters()
        self.layer = torch.nn.Linear(4, 2)

    def training_step(self, batch):
        return self.layer(batch).square().mean()

    def configure_optimizers(self):
        optim = torch.optim.AdamW(self.parameters(), self.hparams.rate)
        return [optim], [torch.optim.lr_scheduler.ExponentialLR(optim, 0.5)]


def fit(callback, epochs, seed=0, ckpt_path="last"):
    torch.manual_seed(seed)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(accelerator="cpu", callbacks=[callback], max_epochs=epochs, **quiet)
    trainer.fit(Model(), LOADER, ckpt_path=ckpt_path)
    return frozen({"model": trainer.model, "optim": trainer.optimizers[0], "step": trainer.global_step})


@pytest.fixture
def policy(site, monkeypatch):
    monkeypatch.chdir(site.folder)
    return site.policy(lustre={})


@pytest.mark.parametrize("source", ["own/last.ckpt", "own"])
def test_it_continues_bit_equal_and_a_requeue_prefers_its_own_checkpoint(site, policy, source):
    control = fit(ModelCheckpoint("control"), 4, ckpt_path=None)
    first = fit(ModelCheckpoint("own", save_last=True), 2, ckpt_path=None)
    site.cli("import", source, "--step", 8, "--settle", 0)
    assert_same(dict(load_checkpoint(policy)["state_dict"]), dict(first["model"]))
    events = []
    fit(TieredCheckpoint(policy, on_event=events.append, tags={"team": "a"}), 3, seed=1)
    assert_same(fit(TieredCheckpoint(policy, on_event=events.append), 4, seed=2), control)
    assert [event.step for event in events if event.action == "restore"] == [8, 12]
    assert {each["step"]: each["tags"] for each in site.json("ls")} == {8: {}, 12: {"team": "a"}, 16: {}}
    assert_same(dict(Model.load_from_checkpoint("tierctl://run/8").state_dict()), dict(first["model"]))


class Forbidden:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_an_import_that_cannot_be_resumed_is_an_error(site, policy):
    fit(ModelCheckpoint("own", filename="weights", save_weights_only=True), 1, ckpt_path=None)
    torch.save({"weight": torch.ones(1)}, "other.ckpt")
    torch.save({"pytorch-lightning_version": "2.6.0", "hook": Forbidden()}, "unsafe.ckpt")
    write_folder(site.folder / "folder", a=b"1", b=b"2")
    for epochs in (1, 2):  # The second job writes last-v1.ckpt.
        fit(ModelCheckpoint("restarted", save_last=True), epochs, ckpt_path=None)
    cases = [
        ("own/weights.ckpt", tierctl.Mismatch, "no optimizer state"),
        ("other.ckpt", tierctl.Mismatch, "other.ckpt was not saved by Lightning"),
        ("unsafe.ckpt", tierctl.Refused, "unsafe.ckpt is a pickle that names .*mkdir"),
        ("folder", tierctl.Mismatch, "no .ckpt file"),
        ("restarted", tierctl.Mismatch, "last-v1.ckpt.*last.ckpt; import only the file"),
    ]
    for step, (source, error, words) in enumerate(cases, 1):
        site.cli("import", source, "--step", step, "--settle", 0)
        with pytest.raises(error, match=f"the imported step {step} cannot be loaded: .*{words}"):
            fit(TieredCheckpoint(policy), 3)
    assert site.steps("lustre") == [1, 2, 3, 4, 5] and not os.path.exists("ran")
