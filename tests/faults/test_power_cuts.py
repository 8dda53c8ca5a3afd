"""Simulates a power cut after each system call of real saves and commands. See `powercut`."""

import re
import tempfile
from collections import defaultdict
from functools import cache
from pathlib import Path

import pytest
from faults.powercut import scenarios
from faults.powercut.inspection import PromiseBroken
from faults.powercut.purposes import purposes
from faults.powercut.replay import Replay, Unmodelled
from faults.powercut.scenario import Scenario
from faults.powercut.strace import hexadecimal, parse

pytestmark = pytest.mark.slow

ALWAYS_NEEDED = {"bytes", "the name of a manifest", "the removal of a manifest"}
NEEDED_UNLESS_SYNCED_AGAIN = {
    "the name of a folder",
    "the name of a mark",
    "the name of data",
    "the name of a record",
    "the name of the policy",
    "the name of a lease",
}
"""The next file in the same folder syncs it again, which a driver cannot foresee."""
NEVER_NEEDED = {
    "nothing new",  # A process cannot know that another has synced the folder.
    "an empty file",  # The model has no inodes that are half made.
    "the name of a journal page",
    "the removal of a lease",
    "the removal of a folder",
    "the removal of a record",
    "the removal of data",
    "the removal of scratch",
}
"""Omitting these is harmless, but a driver cannot tell one kind of file from another."""


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    """A function that records a scenario once for the whole module."""
    with tempfile.TemporaryDirectory(prefix="tierctl-test-", dir="/dev/shm") as memory:
        yield cache(
            lambda record_scenario: record_scenario(
                tmp_path_factory.mktemp("scenario"), Path(tempfile.mkdtemp(dir=memory))
            )
        )


@pytest.fixture
def scenario(site):
    """A scenario for testing the model itself, with plain programs that work in the folder `disk`."""
    scenario = Scenario(site.folder, site.memory, ["disk"])
    scenario.run_on_disk = lambda program: scenario.run(
        f"disk = {str(site.folder / 'disks/disk')!r}\n{program}"
    )
    return scenario


@pytest.mark.parametrize(
    "record_scenario",
    [scenarios.four_tiers, scenarios.no_memory_tier, scenarios.early_drain, scenarios.components],
)
def test_no_cut_shows_a_broken_copy_or_loses_what_was_acknowledged(recorded, record_scenario):
    scenario = recorded(record_scenario)
    loaded = set()
    for promise, images in scenario.check():
        if promise.step >= 2:  # Step 1 may be a folder.
            weights = scenario.inspector.latest(images)["weights"]
            assert weights.min() == weights.max() >= promise.step
            loaded.add(int(weights[0]))
    assert 2 in loaded


@pytest.mark.parametrize(
    "record_scenario", [scenarios.killed_after_making_a_folder, scenarios.killed_after_renaming_the_manifest]
)
def test_what_a_killed_process_left_unsynced_is_synced_before_it_counts(recorded, record_scenario):
    recorded(record_scenario).check()


def test_removing_any_one_fsync_is_noticed_unless_it_is_known_to_be_redundant(recorded):
    scenario, needed, redundant = recorded(scenarios.four_tiers), defaultdict(list), defaultdict(list)
    scenario.check()
    for index in scenario.syncs:
        try:
            scenario.check(without=index)
            verdict = redundant
        except PromiseBroken:
            verdict = needed
        for purpose in purposes(scenario.steps, index):
            verdict[purpose].append(f"{index}: {scenario.steps[index]}")
    assert {*needed} >= ALWAYS_NEEDED | {"the name of a folder", "the name of a mark", "the name of a record"}
    known = NEEDED_UNLESS_SYNCED_AGAIN | NEVER_NEEDED
    assert not {purpose: syncs for purpose, syncs in redundant.items() if purpose not in known}


@pytest.mark.parametrize("omitted", ["bytes", "the name of data"])
def test_a_folders_files_need_their_syncs_although_they_are_only_linked(recorded, omitted):
    scenario = recorded(scenarios.no_memory_tier)
    index = next(
        index
        for index in scenario.syncs
        if "/files/model" in scenario.steps[index].path and omitted in purposes(scenario.steps, index)
    )
    with pytest.raises(PromiseBroken, match="weights"):
        scenario.check(without=index)


def test_a_file_that_was_written_before_it_had_a_name_needs_its_sync(recorded):
    scenario = recorded(scenarios.early_drain)
    (index,) = (index for index in scenario.syncs if "/#" in scenario.steps[index].path)
    with pytest.raises(PromiseBroken):
        scenario.check(without=index)


def test_a_cut_keeps_any_of_the_unsynced_changes_and_all_of_the_synced(scenario):
    scenario.run_on_disk("""
def sync(name):
    os.fsync(os.open(disk + name, os.O_RDONLY))

for name in ("/old", "/draft"):
    with open(disk + name, "w") as file:
        file.write("x")
sync("/old")
sync("")
os.rename(disk + "/draft", disk + "/new")
os.unlink(disk + "/old")
""")
    assert scenario.disks["disk"].images_after_a_cut() == {
        frozenset([(name, content), *old])
        for name in ("draft", "new")
        for content in (b"", b"\0", b"x")
        for old in ([], [("old", b"x")])
    }


def test_syncing_a_file_and_its_folder_does_not_keep_the_folders_name(scenario):
    scenario.run_on_disk("""
os.mkdir(disk + "/a")
os.fsync(os.open(disk + "/a/b", os.O_CREAT))
os.fsync(os.open(disk + "/a", os.O_RDONLY))
""")
    assert scenario.disks["disk"].images_after_a_cut() == {
        frozenset(),
        frozenset([("a", None), ("a/b", b"")]),
    }


@pytest.mark.parametrize(
    "call",
    [
        "os.symlink('elsewhere', disk + '/link')",
        "os.writev(file, [b'x'])",
        "os.fdatasync(file)",
        "os.ftruncate(file, 1); import mmap; mmap.mmap(file, 1)",
        "os.write(os.dup(file), b'x')",
        "os.mkdir(disk + '/b'); os.rename(disk + '/a', disk + '/b/a')",
        "os.chdir(disk)",
    ],
)
def test_a_call_that_the_model_does_not_know_is_refused(scenario, call):
    with pytest.raises(Unmodelled):
        scenario.run_on_disk(f"file = os.open(disk + '/a', os.O_RDWR | os.O_CREAT); {call}")


def test_a_replay_that_differs_from_the_real_folder_is_refused(scenario, site):
    (site.folder / "disks/disk/unrecorded").touch()
    with pytest.raises(AssertionError, match="unrecorded"):
        scenario.run_on_disk("pass")


def replayed(trace):
    replay = Replay("/disks", ["d"])
    replay.apply_calls(parse(re.sub(r"/disks[\w/]*", lambda path: hexadecimal(path[0]), trace).splitlines()))
    return replay.disks["d"]


def test_an_fsync_does_not_cover_what_another_thread_did_after_it_began():
    disk = replayed("""1 fsync(3</disks/d> <unfinished ...>
2 mkdir("/disks/d/a", 0777) = 0
1 <... fsync resumed>) = 0""")
    assert frozenset() in disk.images_after_a_cut()


def test_a_call_is_replayed_after_the_one_that_it_depends_on_whichever_strace_saw_end_first():
    disk = replayed("""1 mkdir("/disks/d/a", 0777 <unfinished ...>
2 mkdir("/disks/d/a/b", 0777) = 0
1 <... mkdir resumed>) = 0""")
    assert disk.image() == {("a", None), ("a/b", None)}
