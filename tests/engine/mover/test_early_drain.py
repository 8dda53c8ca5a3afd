"""The drain that starts while the snapshot is being taken."""

import os
from datetime import datetime, timezone
from pathlib import Path

import psutil
import pytest
import torch

import tierctl
from support.waiting import wait_for
from tierctl.engine.mover.early_drain import MIN_SIZE, EarlyDrain, SlotProgress
from tierctl.engine.storage.run import Run
from tierctl.policies.planning.wanted_copies import takes_new_save
from tierctl.tiers.blocks import BLOCK, Block
from tierctl.tiers.driver import Stream
from tierctl.tiers.drivers.direct_io import DirectFile


def unnamed_files(site, pid):
    """The files without a name that a process has open on the tier."""
    links = (path for path in Path(f"/proc/{pid}/fd").iterdir() if path.exists())
    return [path for path in links if os.readlink(path).startswith(f"{site.root('nvme')}/run/#")]


class Mover:
    """The mover's side of an early drain, with a slot that the test fills."""

    def __init__(self, site, monkeypatch, **disk):
        self.run = Run(tierctl.load_policy(site.policy(host={}, nvme=disk)), training=True)
        self.slot = site.folder / "slot"
        self.slot.write_bytes(os.urandom(MIN_SIZE + 100))
        self.drain, self.written = EarlyDrain(self.run), []
        write_at = DirectFile.write_at

        def noting(file, offset, data):
            write_at(file, offset, data)
            self.written.append(offset // BLOCK)

        monkeypatch.setattr(DirectFile, "write_at", noting)

    def report(self, snapshot="a", working=(), **fields):
        progress = SlotProgress(snapshot=snapshot, slot=str(self.slot), step=1, size=MIN_SIZE + 100, **fields)
        self.drain.update(progress, self.run.list_tiers(), set(working))

    def copy(self, data):
        """Writes the file as the planned copy would, and returns the blocks that this wrote."""
        self.written.clear()
        blocks = [Block.of(data[at : at + BLOCK]) for at in range(0, len(data), BLOCK)]
        self.run.tiers["nvme"].write("copy/file", Stream(blocks, len(data)))
        assert Path(self.run.tiers["nvme"].locate("copy/file")).read_bytes() == data
        return sorted(self.written)


def test_the_copy_keeps_the_early_blocks_that_have_its_checksums(site, monkeypatch):
    mover = Mover(site, monkeypatch)
    mover.report(ready=3 * BLOCK + 5)
    wait_for(lambda: len(mover.written) == 3)
    mover.report(ready=3 * BLOCK + 5, name="copy/file")
    data = bytearray(mover.slot.read_bytes())
    data[BLOCK + 7] ^= 1

    assert mover.copy(data) == [1, 3, 4]


def test_an_abandoned_snapshot_leaves_nothing_and_reaches_no_copy(site, monkeypatch):
    mover = Mover(site, monkeypatch)
    mover.report(ready=BLOCK)
    wait_for(lambda: mover.written)
    assert unnamed_files(site, os.getpid())
    assert not [path for path in site.root("nvme").rglob("*") if path.is_file()]

    mover.report("b", name="copy/file")

    wait_for(lambda: not unnamed_files(site, os.getpid()))
    assert mover.copy(mover.slot.read_bytes()) == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(
    ("disk", "working"),
    [
        ({}, ["nvme"]),
        ({"capacity": "50MB"}, []),
        ({"bandwidth": "1GB/s"}, []),
        ({"promote": "manual"}, []),
        ({"keep": {"daily": 3}}, []),
    ],
)
def test_no_file_is_started_that_could_be_in_the_way_or_wasted(site, monkeypatch, disk, working):
    mover = Mover(site, monkeypatch, **disk)
    mover.report(ready=BLOCK, working=working)

    assert mover.drain._writing is None


def test_a_tier_with_an_interval_is_expected_to_take_one_save_of_each(site):
    policy = tierctl.load_policy(site.policy(host={}, nvme={"every": "10 steps"}))
    with tierctl.Checkpointer(policy) as ckpt:
        ckpt.save(11, {"x": 1})
    listing, now = Run(policy).listing("nvme"), datetime.now(timezone.utc)

    assert [takes_new_save(policy, policy.tiers[1], listing, step, now) for step in (19, 20)] == [False, True]


def test_the_disk_is_written_before_a_lazy_save_is_committed(site, monkeypatch):
    monkeypatch.setattr("tierctl.engine.state.snapshot.fence._GRACE", 100.0)
    model = torch.nn.Linear(4096, 4096)
    state = {"model": model, "optim": torch.optim.SGD(model.parameters())}
    with tierctl.Checkpointer(site.policy(save={"snapshot": "lazy"}, host={}, nvme={})) as ckpt:
        ckpt.save(1, state)
        ckpt.wait()
        mover = psutil.Process(ckpt._runtime.mover._process.popen.pid)
        ckpt.save(2, state)
        inode = wait_for(lambda: unnamed_files(site, mover.pid))[0].stat().st_ino
        assert site.steps("host") == [1]

    assert (site.copies("nvme", 2)[0] / "part-00000.safetensors").stat().st_ino == inode
    site.cli("verify")
