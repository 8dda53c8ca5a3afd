"""The mover and the trainer as processes, either of which may be killed."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import tierctl
from support.machine import cached_bytes
from support.training import assert_same, filled
from support.waiting import wait_for
from tierctl.engine.distributed.group import RankGroup
from tierctl.engine.mover.client import MoverClient
from tierctl.engine.mover.protocol import MoverRequest, decode
from tierctl.engine.storage.journal import Event
from tierctl.engine.storage.run import Run
from tierctl.policies.config.load import load_policy
from tierctl.tiers.drivers.mounts import DISK_TYPES, mount_of
from tierctl.tiers.layout import Generation, Position, checkpoint_id

pytestmark = pytest.mark.slow

LAST = {"keep": {"last": 1}}
TWO_SAVES = """
    import sys, time, tierctl
    from support.training import filled
    ckpt = tierctl.Checkpointer(sys.argv[1])
    ckpt.save(10, filled(10, 5_000_000)).wait()
    ckpt.save(20, filled(20, 5_000_000))
    time.sleep(150)
"""


def halfway_through(site, tier, step):
    return site.fault(tier, "hang", on="block", name=f"run/step-{step:08d}-*.safetensors")


def test_the_mover_outlives_a_killed_trainer_finishes_and_exits(site):
    policy = site.policy(host={}, nvme={"faulty": True, **LAST}, lustre={})
    with halfway_through(site, "nvme", 20) as fault, site.spawn(TWO_SAVES, start_new_session=True) as trainer:
        fault.wait_until_hit()
        os.killpg(trainer.pid, signal.SIGKILL)
    site.wait_for_processes()
    assert [site.steps(tier) for tier in ("host", "nvme", "lustre")] == [[20], [20], [10, 20]]
    assert not (site.root("host") / "run" / ".pool").exists()
    assert_same(tierctl.load(policy), filled(20, 5_000_000))


def test_a_write_that_is_killed_costs_no_earlier_checkpoint_and_blocks_no_later_one(site):
    policy = site.policy(lustre={"faulty": True, **LAST})
    with halfway_through(site, "lustre", 20) as fault, site.spawn(TWO_SAVES, forked=True) as trainer:
        try:
            fault.wait_until_hit()
            site.cli("prune")
            assert any(site.root("lustre").glob("run/step-00000020-*/*"))
        finally:
            for process in site.processes():
                process.suspend()
            for process in site.processes():
                process.kill()
        trainer.wait()
    assert [checkpoint["step"] for checkpoint in site.json("ls")] == [10]
    with tierctl.Checkpointer(policy) as ckpt:
        ckpt.restore(state := filled(0, 5_000_000))
        assert_same(state, filled(10, 5_000_000))
        ckpt.save(20, filled(20))
    assert list(site.root("lustre").glob("run/step-*")) == site.copies("lustre", 20)


def test_a_killed_mover_is_started_again_and_redoes_its_copy(site, caplog):
    with tierctl.Checkpointer(site.policy(host={}, nvme={"faulty": True})) as ckpt:
        with halfway_through(site, "nvme", 1) as fault:
            ckpt.save(1, filled(1))
            fault.wait_until_hit()
            (mover,) = site.processes()
            mover.kill()
        wait_for(lambda: site.steps("nvme") == [1], "the new mover's copy")
    assert "started again" in caplog.text
    assert sorted(os.listdir(site.copies("nvme")[0])) == [
        "manifest.json",
        "part-00000.json",
        "part-00000.safetensors",
    ]


@pytest.mark.fresh_mover
def test_a_mover_that_cannot_run_is_an_error_and_not_a_hang(site, monkeypatch):
    monkeypatch.setattr(sys, "executable", "/bin/false")
    policy = site.policy(host={}, nvme={})
    with pytest.raises(tierctl.SaveFailed, match="keeps dying"), tierctl.Checkpointer(policy) as ckpt:
        ckpt.save(1, filled(1))
    assert site.steps("host") == [1]


def test_a_stopped_mover_does_not_stop_training(site):
    with tierctl.Checkpointer(site.policy(host={}, nvme=LAST)) as ckpt:
        ckpt.save(0, filled(0)).wait()
        (mover,) = site.processes()
        mover.suspend()
        try:
            for step in range(1, 201):
                ckpt.save(step, filled(step))
        finally:
            mover.resume()
    assert site.steps("nvme") == [200]


def test_a_signal_to_the_whole_job_still_lets_it_save_and_close(site):
    program = """
        import signal, sys, threading, tierctl
        from support.training import filled
        stop = threading.Event()
        signal.signal(signal.SIGTERM, lambda *_: stop.set())
        with tierctl.Checkpointer(sys.argv[1]) as ckpt:
            ckpt.save(1, filled(1))
            while not stop.wait(0.01):
                pass
            ckpt.save(2, filled(2))
    """
    policy = site.policy(host={}, nvme={"faulty": True})
    with site.spawn(program, forked=True, start_new_session=True, stderr=subprocess.STDOUT) as trainer:
        with halfway_through(site, "nvme", 1) as fault:
            fault.wait_until_hit()
            for process in site.processes():
                process.terminate()
        assert (trainer.communicate(timeout=100)[0], trainer.returncode) == ("", 0)
    assert site.processes() == []
    assert_same(tierctl.load(policy), filled(2))


def test_a_script_that_ends_without_closing_has_its_save_completed(site):
    site.policy(host={}, nvme={})
    site.run("import sys, tierctl; tierctl.Checkpointer(sys.argv[1]).save(1, {'step': 1})")
    assert (site.steps("nvme"), site.processes()) == ([1], [])


@pytest.mark.fresh_mover
def test_the_mover_has_a_low_priority_and_loads_neither_torch_nor_the_working_directory(site, monkeypatch):
    (site.folder / "secrets.py").write_text("raise SystemExit('a file of the user')")
    monkeypatch.chdir(site.folder)
    monkeypatch.setattr(sys, "path", [path for path in sys.path if path])
    with tierctl.Checkpointer(site.policy(host={}, nvme={})) as ckpt:
        ckpt.save(1, filled(1)).wait()
        (mover,) = site.processes()
        assert mover.nice() == min(19, os.nice(0) + 10)
        assert os.getpgid(mover.pid) != os.getpgid(0)
        assert not any("libtorch" in mapping.path for mapping in mover.memory_maps())


@pytest.mark.fresh_mover
@pytest.mark.skipif(not Path("/proc/self/autogroup").exists(), reason="this kernel has no autogroups")
def test_the_movers_session_has_a_normal_priority_once_the_job_closes(site):
    ckpt = tierctl.Checkpointer(site.policy(host={}, nvme={"faulty": True}))
    with site.fault("nvme", "hang", on="write") as fault:
        ckpt.save(1, filled(1))
        fault.wait_until_hit()
        (session,) = (Path(f"/proc/{mover.pid}/autogroup") for mover in site.processes())
        assert session.read_text().endswith(" nice 10\n")
        with pytest.raises(tierctl.Timeout):
            ckpt.close(timeout=0.2)
        wait_for(lambda: session.read_text().endswith(" nice 0\n"), "the mover to raise its priority")


def test_the_drain_does_not_fill_the_page_cache(site):
    if mount_of(str(site.folder)).type not in DISK_TYPES:
        pytest.skip("the temporary folder is not on a disk")
    with tierctl.Checkpointer(site.policy(host={}, nvme={}, lustre={})) as ckpt:
        ckpt.save(1, state := filled(1, 16_000_001))
        ckpt.wait()
    with tierctl.Checkpointer(site.policy_file) as ckpt:
        assert ckpt.restore(state).tier == "nvme"
    for tier in ("nvme", "lustre"):
        assert cached_bytes(site.copies(tier)[0] / "part-00000.safetensors") < 4 << 20


@pytest.mark.fresh_mover
def test_a_restarted_mover_is_told_the_newest_checkpoint_on_all_nodes_for_each_tier(site, monkeypatch):
    recorder = site.folder / "recorder"
    recorder.write_text(f'#!/bin/sh\nexec cat > "{site.folder}/$$.received"\n')
    recorder.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(recorder))

    def requests_of_movers():
        """The first two lines are the policy and the setup."""
        return [path.read_bytes().split(b"\n")[2:-1] for path in site.folder.glob("*.received")]

    older, newer = (Position(Generation(1, "0123abcd"), sequence) for sequence in (1, 2))
    run = Run(load_policy(site.policy(host={}, nvme={})), training=True)
    client, event = MoverClient(run, RankGroup()), Event(action="save")
    try:
        client.committed("host", event, incoming=None, whole={"nvme": checkpoint_id(20, newer)})
        client.committed(
            "host", event, incoming=None, whole=dict.fromkeys(run.tiers, checkpoint_id(10, older))
        )
        client.committed("host", event, incoming=None, whole={})
        wait_for(lambda: list(map(len, requests_of_movers())) == [3], "the first mover's requests")
        (first,) = site.processes()
        first.kill()
        wait_for(lambda: sorted(map(len, requests_of_movers())) == [1, 3], "the second mover's request")
    finally:
        client.close(10)
    (line,) = min(requests_of_movers(), key=len)
    request = decode(MoverRequest, line)
    assert request.whole == {"host": older, "nvme": newer}
    assert [event.action for event in request.events] == ["move"]
