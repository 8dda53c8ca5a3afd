"""The drain that starts while the snapshot is being taken."""

import os
from datetime import datetime, timezone
from pathlib import Path

import pytest
import torch

import tierctl
from support.waiting import wait_for
from tierctl._native import FileView
from tierctl.engine.mover.early_drain import MIN_SIZE, EarlyDrain, SlotProgress
from tierctl.engine.storage.run import Run
from tierctl.policies.planning.wanted_copies import takes_new_save
from tierctl.tiers.blocks import BLOCK, Block
from tierctl.tiers.driver import Stream
from tierctl.tiers.drivers.direct_io import DirectFile

SIZE = MIN_SIZE + 100


def unnamed_files(site, pid):
    """The files without a name that a process has open on the tier."""
    links = (path for path in Path(f"/proc/{pid}/fd").iterdir() if path.exists())
    return [path for path in links if os.readlink(path).startswith(f"{site.root('nvme')}/run/#")]


def started_file(site, ckpt):
    """Waits until the mover has written the start of a file without a name, and returns its inode."""

    def has_begun(path):
        with open(path, "rb") as file:
            return any(file.read(8))

    pid = ckpt._runtime.mover._process.popen.pid
    return wait_for(lambda: list(filter(has_begun, unnamed_files(site, pid))))[0].stat().st_ino


class Mover:
    """The mover's side of an early drain, with a slot that the test fills."""

    def __init__(self, site, monkeypatch, **disk):
        self.run = Run(tierctl.load_policy(site.policy(host={}, nvme=disk)), training=True)
        self.slot = site.folder / "slot"
        self.slot.write_bytes(os.urandom(SIZE))
        self.drain, self.written = EarlyDrain(self.run), []
        write_at = DirectFile.write_at

        def noting(file, offset, data):
            write_at(file, offset, data)
            self.written.append(offset // BLOCK)

        monkeypatch.setattr(DirectFile, "write_at", noting)

    def report(self, snapshot="a", working=(), **fields):
        self.drain.observe(self.run.list_tiers(), set(working))
        self.drain.update(SlotProgress(snapshot=snapshot, slot=str(self.slot), step=1, size=SIZE, **fields))

    def copy(self, patched=None):
        """Writes the file as the planned copy would, and returns the blocks that this wrote.

        `patched` has the blocks that the reader takes from another copy, by number.
        """
        self.written.clear()
        with open(self.slot, "rb") as slot:
            mapped = memoryview(FileView(slot.fileno()))
        pieces = dict(enumerate(mapped[at : at + BLOCK] for at in range(0, SIZE, BLOCK))) | (patched or {})
        self.run.tiers["nvme"].write("copy/file", Stream(list(map(Block.of, pieces.values())), SIZE))
        assert Path(self.run.tiers["nvme"].locate("copy/file")).read_bytes() == b"".join(pieces.values())
        return sorted(self.written)


def test_the_copy_writes_only_the_blocks_that_were_bad_in_the_slot(site, monkeypatch):
    mover = Mover(site, monkeypatch)
    mover.report(ready=SIZE)
    wait_for(lambda: len(mover.written) == 2)
    mover.report(ready=SIZE, name="copy/file")

    assert mover.copy({1: bytes(BLOCK)}) == [1]
    assert not unnamed_files(site, os.getpid())


def test_the_copy_writes_everything_after_an_early_write_has_failed(site, monkeypatch):
    mover = Mover(site, monkeypatch)
    mover.report(ready=BLOCK)
    wait_for(lambda: mover.written)
    data = mover.slot.read_bytes()
    os.truncate(mover.slot, BLOCK)
    mover.report(ready=SIZE, name="copy/file")
    mover.drain._writing.result()
    mover.slot.write_bytes(data)

    assert mover.copy() == [0, 1, 2, 3, 4]


def test_an_abandoned_snapshot_leaves_nothing_and_reaches_no_copy(site, monkeypatch):
    mover = Mover(site, monkeypatch)
    mover.report(ready=BLOCK)
    wait_for(lambda: mover.written)
    assert unnamed_files(site, os.getpid())
    assert not [path for path in site.root("nvme").rglob("*") if path.is_file()]

    mover.report("b", name="copy/file")

    wait_for(lambda: not unnamed_files(site, os.getpid()))
    assert mover.copy() == [0, 1, 2, 3, 4]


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


@pytest.mark.parametrize("incremental", [False, True])
def test_the_disk_is_written_before_a_lazy_save_is_committed(site, monkeypatch, incremental):
    monkeypatch.setattr("tierctl.engine.state.snapshot.fence._GRACE", 100.0)
    model = torch.nn.Linear(4096, 4096)
    state = {"model": model, "optim": torch.optim.SGD(model.parameters())}
    policy = site.policy(save={"snapshot": "lazy", "incremental": incremental}, host={}, nvme={})
    with tierctl.Checkpointer(policy) as ckpt:
        ckpt.save(1, state)
        ckpt.wait()
        ckpt.save(2, state)
        inode = started_file(site, ckpt)
        assert site.steps("host") == [1]

    assert (site.copies("nvme", 2)[0] / "part-00000.safetensors").stat().st_ino == inode
    site.cli("verify")


def test_the_next_save_reuses_the_slot_of_one_that_failed(site, monkeypatch):
    monkeypatch.setattr("tierctl.engine.state.snapshot.fence._GRACE", 100.0)
    model = torch.nn.Linear(4096, 4096)
    state = {"model": model, "optim": torch.optim.SGD(model.parameters())}
    with tierctl.Checkpointer(site.policy(save={"snapshot": "lazy"}, host={}, nvme={})) as ckpt:
        ckpt.save(1, state)
        ckpt.wait()
        ckpt.save(2, state)
        inode = os.stat(ckpt._runtime.saver.pool._taken.path).st_ino
        started_file(site, ckpt)
        with torch.no_grad():
            model.weight.fill_(3)
        with pytest.raises(tierctl.SaveFailed, match="written to"):
            ckpt.save(3, state)
        ckpt.save(3, state).wait("nvme")

        assert (site.copies("host", 3)[0] / "part-00000.safetensors").stat().st_ino == inode
        wait_for(lambda: not unnamed_files(site, ckpt._runtime.mover._process.popen.pid))
    site.cli("verify")
