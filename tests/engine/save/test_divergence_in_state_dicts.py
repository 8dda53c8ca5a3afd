"""A state of state dicts, as scripts pass to `torch.save`, is checked for divergence like live objects."""

import gc
import math

import torch
from torch import nn

import tierctl
from support.training import new_state, train


def test_nan_steps_do_not_push_out_the_healthy_checkpoints(site, caplog):
    live = new_state()
    with tierctl.Checkpointer(site.policy(nvme={"keep": {"last": 1}})) as ckpt:
        for step in (1, 2, 3):
            train(live)
            if step == 2:
                live["model"][0].weight.data[0, 0] = math.nan
            ckpt.save(step, {"model": live["model"].state_dict(), "optim": live["optim"].state_dict()})
    assert "step 2 has diverged: model.0.weight" in caplog.text
    assert site.steps("nvme") == [1, 3]
    assert tierctl.load(site.policy_file)["model"]["0.weight"].isfinite().all()


def test_masks_buffers_and_frozen_parameters_are_harmless_and_one_search_is_enough(site, caplog, monkeypatch):
    model = nn.BatchNorm1d(4)
    model.mask = nn.Parameter(torch.tensor([0, -math.inf]))
    model.bias.requires_grad_(False)
    with tierctl.Checkpointer(site.policy(nvme={})) as ckpt:
        ckpt.save(1, {"model": model.state_dict(), "losses": []})
        monkeypatch.delattr(gc, "get_objects")
        model.running_var[0] = model.bias[0] = math.nan
        ckpt.save(2, {"model": model.state_dict(), "losses": [torch.tensor(math.nan)]}).wait()
        assert "diverged" not in caplog.text
        model.weight.data[0] = math.inf
        ckpt.save(3, {"model": model.state_dict()}).wait()
    assert "step 3 has diverged: model.weight" in caplog.text
