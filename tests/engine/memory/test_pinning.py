"""Slots are pinned in the background without holding up a save, and not at all for a job that is ending."""

import signal
import threading
from contextlib import closing

import pytest
import torch

import tierctl
from support import gpus
from support.gpus import driver
from support.waiting import wait_for
from tierctl._native import CHUNK
from tierctl.engine.memory import pool
from tierctl.engine.storage.locate import open_run
from tierctl.tiers.util.threads import spawn

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

TWO_BLOCKS = 257 * CHUNK


def new_pool(site):
    run = open_run(site.policy(host={}))
    return pool.Pool(run.tiers["host"], run.policy.training_tiers[0])


def slots(site):
    return list(site.root("host").glob("run/.pool/*"))


@pytest.mark.parametrize("ending", ["a save", "the job stops", "nothing"])
def test_pinning_pauses_after_a_block_until_the_pool_is_needed(site, monkeypatch, ending):
    if ending != "nothing":
        monkeypatch.setattr(pool, "_PAUSE_FACTOR", 1e12)
        monkeypatch.setattr(pool, "_LONGEST_PAUSE", 600)
    with gpus.installed("fake") as gpu, closing(new_pool(site)) as memory:
        engine = gpu.engine(torch.device("cuda", 0))
        driver("reset")
        prepared = spawn(lambda: memory.prepare(TWO_BLOCKS, engine))
        wait_for(lambda: driver("count", "cuMemHostRegister"), "the first block")
        slot = memory.take(TWO_BLOCKS) if ending == "a save" else None
        if ending == "the job stops":
            memory.stop_preparing()
        prepared.result(60)
        assert driver("count", "cuMemHostRegister") == (2 if ending == "nothing" else 1)
        if slot:
            gpu.pin(slot.arena, engine)
            assert driver("count", "cuMemHostRegister") == 2


def test_a_pool_that_has_stopped_preparing_still_serves_a_save(site):
    with closing(new_pool(site)) as memory:
        memory.stop_preparing()
        memory.prepare(CHUNK, None)
        assert not slots(site)
        assert memory.take(CHUNK).size == CHUNK


@pytest.mark.parametrize(("is_signalled", "count"), [(True, 1), (False, 2)])
def test_the_last_save_of_a_preempted_job_prepares_no_further_slot(site, monkeypatch, is_signalled, count):
    prepare, prepared = pool.Pool.prepare, threading.Event()
    monkeypatch.setattr(pool.Pool, "prepare", lambda *arguments: (prepare(*arguments), prepared.set()))
    with tierctl.Checkpointer(site.policy(save={"on_signal": "SIGUSR1"}, host={}, nvme={})) as ckpt:
        if is_signalled:
            signal.raise_signal(signal.SIGUSR1)
            assert ckpt.due(1) and ckpt.stopping
        ckpt.save(1, {"weights": torch.ones(1000)})
        assert prepared.wait(60)
        assert len(slots(site)) == count
