"""Objects that a training loop keeps references to continue from the restored state."""

from argparse import Namespace
from collections import Counter, defaultdict, deque

import pytest
import torch
from torchdata.stateful_dataloader import StatefulDataLoader

import tierctl
from support.training import new_state


def losses(policy, last_step, **options):
    state = new_state()
    rows = torch.randn(20, 32)
    state["loader"] = loader = StatefulDataLoader(rows, 2, **options)
    found = {}
    with tierctl.Checkpointer(policy) as ckpt:
        restored = ckpt.restore(state)
        batches = (batch for _ in range(9) for batch in loader)
        for step in range(restored.step + 1 if restored else 1, last_step + 1):
            found[step] = state["model"](next(batches)).sum().item()
        ckpt.save(last_step, state)
    return found


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("stop", [4, 10])
def test_a_real_data_loader_and_dropout_resume_exactly(site, stop, shuffle):
    control = losses(site.policy(run="control", host={}), 24, shuffle=shuffle)
    policy = site.policy(host={})
    assert losses(policy, stop, shuffle=shuffle) | losses(policy, 24, shuffle=shuffle) == control


def test_mutable_containers_are_refilled(site):
    saved = [defaultdict(list, a=[1]), Counter("aab"), deque([1, 2], 3), {1}, bytearray(b"x"), Namespace(a=1)]
    held = [defaultdict(list), Counter("az"), deque([9], 3), {9}, bytearray(), Namespace(z=9)]
    with tierctl.Checkpointer(site.policy(host={})) as ckpt:
        ckpt.save(1, dict(enumerate(saved)))
        ckpt.restore(dict(enumerate(held)))
    assert held == saved


def test_named_parameters_in_another_order_are_refused(site):
    named = [(name, torch.nn.Parameter(torch.ones(2))) for name in "ab"]
    with tierctl.Checkpointer(site.policy(host={})) as ckpt:
        ckpt.save(1, {"optim": torch.optim.AdamW(named)})
        with pytest.raises(tierctl.Mismatch, match="another order"):
            ckpt.restore({"optim": torch.optim.AdamW(named[::-1])})
