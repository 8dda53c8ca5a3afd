"""The manual's script: a run gains vocabulary and a renamed head, is requeued twice, and loses nothing."""

import signal

import pytest
import torch

import tierctl
from support.changed_models import by_name, fresh, trained
from support.manual import examples
from support.training import assert_same

pytestmark = pytest.mark.slow

JOB = """
import os, signal, sys
import torch, tierctl
from support.changed_models import fresh

state, steps = fresh(embed=9, head=3) | {"rng": tierctl.RNG()}, 12

def train_step():
    print(step)
    if step == int(sys.argv[2]):
        os.kill(os.getpid(), int(sys.argv[3]))
    state["optim"].zero_grad()
    state["model"](torch.randn(4)).backward()
    state["optim"].step()

"""


def by_hand(old):
    """Returns the state that the user would otherwise have to build with a script."""
    state = fresh(embed=9, head=3)
    for saved, live in zip(old["model"].parameters(), state["model"].parameters(), strict=True):
        live.data[: len(saved)] = saved.data
        moments = state["optim"].state[live] = {"step": old["optim"].state[saved]["step"]}
        for key in ("exp_avg", "exp_avg_sq"):
            moments[key] = torch.zeros_like(live)
            moments[key][: len(saved)] = old["optim"].state[saved][key]
    return state


def test_a_changed_run_that_is_requeued_twice_equals_one_that_never_stopped(site):
    policy = site.policy({"every": "100 steps", "on_signal": ["SIGTERM"]}, host={}, lustre={})
    with tierctl.Checkpointer(policy) as ckpt:
        ckpt.save(4, (old := trained(embed=6, fc=3, steps=4)) | {"rng": tierctl.RNG()})
    batches = [torch.randn(4) for _ in range(5, 13)]
    (example,) = examples("python", "change-model")

    def job(stop_at=0, how=0, status=0):
        output = site.run(JOB + example.text, stop_at, int(how), status=status, forked=True, cwd=site.folder)
        site.wait_for_processes()
        return list(map(int, output.split()))

    assert job(6, signal.SIGKILL, -signal.SIGKILL) == [5, 6]  # The changed model has not been saved yet.
    assert job(8, signal.SIGTERM) == [5, 6, 7, 8]
    assert job() == [9, 10, 11, 12]

    control = by_hand(old)
    for batch in batches:
        control["optim"].zero_grad()
        control["model"](batch).backward()
        control["optim"].step()
    with tierctl.Checkpointer(policy) as ckpt:
        ckpt.restore(state := fresh(embed=9, head=3), 12)
    assert_same(by_name(state), by_name(control))
