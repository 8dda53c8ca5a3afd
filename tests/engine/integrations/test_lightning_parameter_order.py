"""Under Lightning too, optimizer state follows the names of the parameters."""

import lightning
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import tierctl
from tierctl.integrations.lightning import TieredCheckpoint

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")


class Model(lightning.LightningModule):
    def __init__(self, order, trained=None):
        super().__init__()
        self.trained = trained or order
        for name in order:
            torch.manual_seed(ord(name))
            setattr(self, name, nn.Linear(4, 4))

    def training_step(self, batch):
        return self.b(self.a(batch)).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(p for name in self.trained for p in getattr(self, name).parameters())


def fit(site, model, steps, *, saves=True):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    options = (
        {"callbacks": [TieredCheckpoint(site.policy_file)]} if saves else {"enable_checkpointing": False}
    )
    trainer = lightning.Trainer(
        accelerator="cpu", max_steps=steps, default_root_dir=site.folder, **options, **quiet
    )
    trainer.fit(model, DataLoader(torch.ones(2, 4)), ckpt_path="last" if saves else None)
    return dict(model.state_dict())


def test_layers_may_be_declared_in_another_order(site):
    site.policy(lustre={})
    fit(site, Model("ab"), 2)
    resumed, control = fit(site, Model("ba"), 4), fit(site, Model("ab"), 4, saves=False)
    torch.testing.assert_close(resumed, control, rtol=0, atol=0)


def test_an_optimizer_over_other_parameters_of_the_same_shapes_is_refused(site):
    site.policy(lustre={})
    fit(site, Model("ab", trained="a"), 2)
    with pytest.raises(tierctl.Mismatch, match=r"a\.weight"):
        fit(site, Model("ab", trained="b"), 4)
