"""Saving, waiting and closing while every tier works."""

import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import tierctl
from support.training import assert_same, filled, frozen, new_state, train
from support.waiting import wait_for


def test_training_resumes_exactly_from_each_tier_in_turn(site, s3):
    policy = site.policy(host={}, nvme={}, lustre={}, archive=s3.tier())
    state = new_state()
    with pytest.raises(ZeroDivisionError), tierctl.Checkpointer(policy) as ckpt:
        assert ckpt.restore(state) is None
        train(state, 3)
        id = ckpt.save(3, state, metrics={"loss": torch.tensor(0.5), "tokens": np.int64(7)}).id
        losses = train(state, 3)
        raise ZeroDivisionError
    for tier in ("host", "nvme", "lustre", "archive"):
        resumed = new_state(seed=1)
        with tierctl.Checkpointer(policy) as ckpt:
            restored = ckpt.restore(resumed)
        assert (restored.step, restored.id, restored.tier) == (3, id, tier)
        assert_same(restored.metrics, {"loss": 0.5, "tokens": 7})
        assert train(resumed, 3) == losses
        site.wipe(tier)


@pytest.mark.parametrize("snapshot", ["eager", "lazy"])
@pytest.mark.parametrize("first", ["host", "nvme"])
def test_a_checkpoint_is_as_of_the_call_however_slow_the_writer(site, first, snapshot):
    policy = site.policy({"snapshot": snapshot}, **{first: {"faulty": True}})
    state = new_state()
    train(state)
    at_the_call = frozen(state)
    with tierctl.Checkpointer(policy) as ckpt, site.fault(first, "hang", on="write"):
        ckpt.save(1, state)
        train(state, 3)
    assert_same(tierctl.load(policy), at_the_call)


def test_restore_right_after_save_gives_that_save(site):
    with tierctl.Checkpointer(site.policy(nvme={"faulty": True})) as ckpt:
        ckpt.save(4, filled(4))
        with site.fault("nvme", 0.1, on="write"):
            ckpt.save(5, state := filled(5))
            state["weights"].zero_()
            assert ckpt.restore(state).step == 5
    assert_same(state, filled(5))


def test_due_follows_the_steps_across_a_restart(site):
    policy, saved = site.policy({"every": "3 steps"}, nvme={}), []
    for last in (7, 13):
        with tierctl.Checkpointer(policy) as ckpt:
            restored = ckpt.restore(filled(0))
            for step in range(restored.step + 1 if restored else 1, last + 1):
                if ckpt.due(step):
                    saved.append(ckpt.save(step, filled(step)).step)
    assert saved == site.steps("nvme") == [3, 6, 9, 12]


def test_due_by_time_stays_due_until_a_save(site):
    with tierctl.Checkpointer(site.policy({"every": "1s"}, nvme={})) as ckpt:
        wait_for(lambda: ckpt.due(1))
        assert ckpt.due(2)
    with tierctl.Checkpointer(site.policy({"every": "1h"}, nvme={})) as ckpt:
        assert not ckpt.due(1000)


def test_each_tier_takes_what_its_every_and_promote_say_and_close_sends_the_last(site):
    policy = site.policy(
        host={}, nvme={"keep": {"last": 2}}, lustre={"every": "4 steps"}, archive={"promote": "nightly"}
    )
    with tierctl.Checkpointer(policy) as ckpt:
        for step in range(1, 7):
            handle = ckpt.save(step, filled(step))
            handle.wait()
            assert step in site.steps("nvme")
        ckpt.wait()
        assert [site.steps(tier) for tier in ("host", "nvme", "lustre")] == [[6], [5, 6], [1, 4]]
        for tier in ("lustre", "archive"):
            with pytest.raises(tierctl.Refused, match=f"tierctl promote 6 --to {tier}"):
                handle.wait(tier)
        with pytest.raises(tierctl.UsageError, match='did you mean "nvme"'):
            handle.wait("nvm")
    assert [site.steps(tier) for tier in ("nvme", "lustre", "archive")] == [[5, 6], [1, 4, 6], []]
    handle.wait("lustre")


def test_a_bucket_can_be_home_and_is_pruned_like_any_tier(site, s3):
    policy = site.policy(host={}, archive=(bucket := s3.tier(keep={"last": 1})))
    with tierctl.Checkpointer(policy) as ckpt:
        for step in (1, 2):
            (handle := ckpt.save(step, filled(step, 9_000_000))).wait("archive")
    assert {key.split("/")[2] for key in s3.keys(bucket)} == {handle.id, "journal", "marks", "policy.yaml"}
    assert_same(tierctl.load(policy), filled(2, 9_000_000))


def test_a_clean_close_leaves_neither_memory_nor_a_process(site):
    with tierctl.Checkpointer(site.policy(host={}, nvme={})) as ckpt:
        for step in (1, 2, 3):
            ckpt.save(step, filled(step))
    assert list(site.root("host").iterdir()) == []
    site.wait_for_processes()
    ckpt.close()
    with pytest.raises(tierctl.UsageError, match="after close"):
        ckpt.save(4, filled(4))


def test_close_keeps_a_memory_copy_that_is_nowhere_else(site):
    policy = site.policy(host={})
    with tierctl.Checkpointer(policy) as ckpt:
        for step in (1, 2, 3):
            ckpt.save(step, filled(step))
    assert site.steps("host") == [3]
    assert_same(tierctl.load(policy), filled(3))


def test_a_pin_passes_every_rule_and_names_its_checkpoint(site):
    rules = {"every": "100 steps", "keep": {"last": 1}}
    policy = site.policy(host={}, nvme={"keep": {"last": 1}}, lustre=rules)
    with tierctl.Checkpointer(policy) as ckpt:
        for step in range(1, 5):
            ckpt.save(step, filled(step), pin="release" if step == 2 else None)
    assert (site.steps("nvme"), site.steps("lustre")) == ([4], [2, 4])
    assert_same(tierctl.load(policy, "release"), filled(2))


def test_a_tier_without_training_access_is_never_touched(site):
    policy = site.policy(nvme={}, archive={"faulty": True, "promote": "nightly", "training_access": False})
    with site.fault("archive", "Denied") as fault, tierctl.Checkpointer(policy) as ckpt:
        assert ckpt.restore(filled(0)) is None
        ckpt.save(1, filled(1))
    assert not fault.was_hit


def test_save_returns_while_all_storage_is_blocked(site):
    policy = site.policy(host={}, nvme={"faulty": True}, lustre={"faulty": True})
    state = {f"tensor{n}": torch.full((3,), n) for n in range(200)}
    with tierctl.Checkpointer(policy) as ckpt:
        ckpt.save(1, state).wait()
        with site.fault("nvme", "hang"), site.fault("lustre", "hang"):
            for step in (2, 3, 4):
                handle = ckpt.save(step, state)
            handle.wait("host")
            for wait in (handle.wait, ckpt.wait):
                with pytest.raises(tierctl.Timeout, match="step 4"):
                    wait(timeout=0.1)
    assert site.steps("nvme") == site.steps("lustre") == [1, 2, 3, 4]


def test_a_handle_can_be_awaited_on_another_thread_while_saves_go_on(site):
    with (
        tierctl.Checkpointer(site.policy(host={}, nvme={"faulty": True})) as ckpt,
        ThreadPoolExecutor() as pool,
    ):
        with site.fault("nvme", "hang", on="write"):
            waiting = pool.submit(ckpt.save(1, filled(1)).wait, "nvme")
            ckpt.save(2, filled(2)).wait("host")
            assert not waiting.done()
        waiting.result(60)
        assert 1 in site.steps("nvme")


def test_a_signal_handler_cannot_save_during_a_save(site):
    class Interrupting:
        def state_dict(self):
            signal.raise_signal(signal.SIGUSR1)
            return {"value": 1}

        def load_state_dict(self, state):
            raise NotImplementedError

    def handler(*_):
        for call in (lambda: ckpt.save(99, filled(99)), ckpt.wait, first.wait, ckpt.close):
            with pytest.raises(tierctl.Refused, match="during save; a signal handler should only set a flag"):
                call()
            refused.append(call)

    refused, before = [], signal.signal(signal.SIGUSR1, handler)
    try:
        with tierctl.Checkpointer(site.policy(host={}, nvme={})) as ckpt:
            first = ckpt.save(1, filled(1))
            ckpt.save(2, {"thing": Interrupting()})
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert (len(refused), site.steps("nvme")) == (4, [1, 2])
    site.cli("verify")


@pytest.mark.parametrize(
    "arguments",
    [
        {"step": -1},
        {"step": 1.0},
        {"step": True},
        {"state": [1]},
        {"metrics": [1]},
        {"metrics": {"loss": "low"}},
        {"metrics": {"loss": torch.zeros(2)}},
        {"metrics": {1: 1}},
        {"pin": "latest"},
        {"pin": "500"},
    ],
    ids=str,
)
def test_a_bad_argument_is_refused_before_anything_is_written(site, arguments):
    with tierctl.Checkpointer(site.policy(host={}, nvme={})) as ckpt, pytest.raises(tierctl.UsageError):
        ckpt.save(**{"step": 1, "state": filled(1)} | arguments)
    assert not site.root("host").exists() and not site.root("nvme").exists()


def test_a_policy_can_be_a_dict_or_a_policy(site):
    data = {"run": "run", "tiers": [{"name": "disk", "driver": "local", "path": site.root("nvme")}]}
    with tierctl.Checkpointer(data) as ckpt:
        ckpt.save(0, filled(0))
    with tierctl.Checkpointer(tierctl.load_policy(data)) as ckpt:
        assert ckpt.restore(filled(9)).step == 0
