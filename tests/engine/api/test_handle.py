"""A handle's wait ends at its timeout."""

import pytest
import torch

import tierctl
from support import gpus
from support.training import assert_same


def test_a_wait_times_out_during_a_lazy_copy(site):
    policy = site.policy({"snapshot": "lazy"}, host={}, lustre={})
    with gpus.installed("fake") as gpu, tierctl.Checkpointer(policy) as ckpt:
        model = gpu.move(torch.nn.Linear(512, 512, bias=False))
        state = {"model": model, "optim": torch.optim.SGD(model.parameters())}
        ckpt.save(1, state).wait()
        gpu.hold([model.weight])
        handle = ckpt.save(2, state)
        try:
            with pytest.raises(tierctl.Timeout, match="step 2"):
                handle.wait(timeout=0.1)
        finally:
            gpus.driver("release")
        handle.wait(timeout=60)
    assert_same(dict(tierctl.load(policy, 2)["model"]), dict(model.state_dict()))
