"""Under each framework, NaN weights make a checkpoint diverged, and nothing else does."""

import json
import math

import lightning
import pytest
import torch
import torch.distributed.checkpoint as dcp
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.utils.data import DataLoader

import tierctl
from support import gpus
from support.huggingface import At, new_model, outcome, trained
from support.training import assert_same
from tierctl.integrations.dcp import Reader, Writer
from tierctl.integrations.lightning import TieredCheckpoint

pytestmark = pytest.mark.filterwarnings("ignore:::lightning", "ignore:torch.distributed is disabled")


def diverged(site):
    """The healthy steps, and the parameter by which the last one has diverged."""
    manifests = [json.loads((copy / "manifest.json").read_text()) for copy in site.copies("lustre")]
    return [each["step"] for each in manifests if not each.get("diverged")], manifests[-1].get("diverged")


def set_nonfinite(tensor):
    tensor.data.view(-1)[0] = math.nan


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer = nn.Linear(4, 1)
        self.register_buffer("statistic", torch.zeros(1))

    def training_step(self, batch):
        return self.layer(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def fit(site, model, *callbacks, steps=4):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    callbacks = [TieredCheckpoint(site.policy_file, every_n_train_steps=1), *callbacks]
    trainer = lightning.Trainer(
        accelerator="cpu", callbacks=callbacks, max_steps=steps, default_root_dir=site.folder, **quiet
    )
    trainer.fit(model, DataLoader(torch.ones(9, 4)), ckpt_path="last")


def test_the_trainer_resumes_from_before_the_nan(site):
    def with_buffer():
        model = new_model()
        model.register_buffer("statistic", torch.zeros(1))
        return model

    out, policy = site.folder / "output", site.policy({"every": "1 steps"}, lustre={})
    model = with_buffer()
    mishaps = (
        At(2, lambda: set_nonfinite(model.statistic)),
        At(3, lambda: set_nonfinite(model.lm_head.weight)),
    )
    trained(out, policy, *mishaps, model=model, max_steps=4)
    assert diverged(site) == ([1, 2], "model.transformer.wte.weight")
    resumed, control = trained(out, policy, model=with_buffer(), max_steps=4), trained(out, max_steps=4)
    assert resumed.restored.step == 2
    del resumed.model.statistic
    assert_same(outcome(resumed), outcome(control))


def test_lightning_resumes_from_before_the_nan(site):
    def mishap(trainer, model, *_):
        if trainer.global_step == 2:
            set_nonfinite(model.statistic)
            trainer.optimizers[0].state[model.layer.bias]["exp_avg_sq"].fill_(math.inf)
        if trainer.global_step == 3:
            set_nonfinite(model.layer.weight)

    site.policy(lustre={})
    fit(site, Model(), LambdaCallback(on_train_batch_end=mishap))
    assert diverged(site) == ([1, 2], "model.layer.weight")
    starts = []
    fit(site, model := Model(), LambdaCallback(on_train_start=lambda t, _: starts.append(t.global_step)))
    assert starts == [2] and model.layer.weight.isfinite().all()


def test_lightning_resumes_into_host_memory(site, monkeypatch):
    site.policy(lustre={})
    with gpus.installed("fake") as gpu:
        fit(site, model := gpu.move(Model()), steps=1)
        monkeypatch.setattr(gpu, "default_device", lambda: pytest.fail("a tensor was made on the GPU"))
        fit(site, resumed := Model(), steps=1)
    assert_same(resumed.state_dict(), model.state_dict())


@pytest.mark.parametrize("given", ["objects", "weights alone", "copies"])
def test_dcp_loads_what_came_before_the_nan(site, given):
    def state():
        if given == "copies":  # As with cpu_offload.
            weights, moments = get_state_dict(model, optim)
            return {"model": {name: each.clone() for name, each in weights.items()}, "optim": moments}
        return {"net": model, "optim": optim} if given == "objects" else {"net": model.state_dict()}

    optim = (model := Model()).configure_optimizers()
    model.training_step(torch.ones(4)).backward()
    optim.step()
    harmless = model.statistic, optim.state[model.layer.bias]["exp_avg"]
    with tierctl.Checkpointer(site.policy(lustre={})) as ckpt:
        for step, tensors in enumerate([(), harmless, [model.layer.weight]], 1):
            for tensor in tensors:
                set_nonfinite(tensor)
            dcp.async_save(state(), storage_writer=Writer(ckpt, step)).result()
        ckpt.wait()
        assert diverged(site) == ([1, 2], f"{next(iter(state()))}.layer.weight")
        dcp.load(state(), storage_reader=(reader := Reader(ckpt)))
        assert reader.restored.step == 2
