"""The power fails after each system call of real saves and commands; `powercut` has the method."""

import re
import tempfile
from collections import defaultdict
from functools import cache
from pathlib import Path

import pytest
from faults.powercut import stories
from faults.powercut.inspection import Broken
from faults.powercut.purposes import purposes
from faults.powercut.replay import Replay, Unmodelled
from faults.powercut.story import Story
from faults.powercut.strace import hexadecimal, parse

pytestmark = pytest.mark.slow

ALWAYS_NEEDED = {"bytes", "the name of a manifest", "the name of a record", "the removal of a manifest"}
NEEDED_UNLESS_SYNCED_AGAIN = {
    "the name of a folder",
    "the name of a mark",
    "the name of data",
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
"""What comes back or goes missing without these is harmless, but a driver knows no kinds of files."""


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    with tempfile.TemporaryDirectory(prefix="tierctl-test-", dir="/dev/shm") as memory:
        yield cache(lambda tell: tell(tmp_path_factory.mktemp("story"), Path(tempfile.mkdtemp(dir=memory))))


@pytest.fixture
def story(site):
    """Of a program that works in the folder `disk`, and is not tierctl."""
    story = Story(site.folder, site.memory, ["disk"])
    story.act = lambda program: story.run(f"disk = {str(site.folder / 'disks/disk')!r}\n{program}")
    return story


@pytest.mark.parametrize("tell", [stories.four_tiers, stories.no_memory_tier])
def test_no_cut_shows_a_broken_copy_or_loses_what_was_acknowledged(recorded, tell):
    story = recorded(tell)
    loaded = set()
    for promise, images in story.check():
        if promise.step >= 2:  # Step 1 may be a folder.
            weights = story.inspector.latest(images)["weights"]
            assert weights.min() == weights.max() >= promise.step
            loaded.add(int(weights[0]))
    assert 2 in loaded


@pytest.mark.parametrize(
    "tell", [stories.killed_after_making_a_folder, stories.killed_after_renaming_the_manifest]
)
def test_what_a_killed_process_left_unsynced_is_synced_before_it_counts(recorded, tell):
    recorded(tell).check()


def test_removing_any_one_fsync_is_noticed_unless_it_is_known_to_be_spare(recorded):
    story, needed, spare = recorded(stories.four_tiers), defaultdict(list), defaultdict(list)
    story.check()
    for place in story.syncs:
        try:
            story.check(without=place)
            verdict = spare
        except Broken:
            verdict = needed
        for purpose in purposes(story.steps, place):
            verdict[purpose].append(f"{place}: {story.steps[place]}")
    assert {*needed} >= ALWAYS_NEEDED | {"the name of a folder", "the name of a mark"}
    known = NEEDED_UNLESS_SYNCED_AGAIN | NEVER_NEEDED
    assert not {purpose: syncs for purpose, syncs in spare.items() if purpose not in known}


@pytest.mark.parametrize("omitted", ["bytes", "the name of data"])
def test_a_folders_files_need_their_syncs_although_they_are_only_linked(recorded, omitted):
    story = recorded(stories.no_memory_tier)
    place = next(
        place
        for place in story.syncs
        if "/files/model" in story.steps[place].path and omitted in purposes(story.steps, place)
    )
    with pytest.raises(Broken, match="weights"):
        story.check(without=place)


def test_a_cut_keeps_any_of_the_unsynced_changes_and_all_of_the_synced(story):
    story.act("""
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
    assert story.disks["disk"].images_after_a_cut() == {
        frozenset([(name, content), *old])
        for name in ("draft", "new")
        for content in (b"", b"\0", b"x")
        for old in ([], [("old", b"x")])
    }


def test_syncing_a_file_and_its_folder_does_not_keep_the_folders_name(story):
    story.act("""
os.mkdir(disk + "/a")
os.fsync(os.open(disk + "/a/b", os.O_CREAT))
os.fsync(os.open(disk + "/a", os.O_RDONLY))
""")
    assert story.disks["disk"].images_after_a_cut() == {frozenset(), frozenset([("a", None), ("a/b", b"")])}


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
def test_a_call_that_the_model_does_not_know_is_refused(story, call):
    with pytest.raises(Unmodelled):
        story.act(f"file = os.open(disk + '/a', os.O_RDWR | os.O_CREAT); {call}")


def test_a_replay_that_differs_from_the_real_folder_is_refused(story, site):
    (site.folder / "disks/disk/unrecorded").touch()
    with pytest.raises(AssertionError, match="unrecorded"):
        story.act("pass")


def replayed(trace):
    replay = Replay("/disks", ["d"])
    replay.follow(parse(re.sub(r"/disks[\w/]*", lambda path: hexadecimal(path[0]), trace).splitlines()))
    return replay.disks["d"]


def test_an_fsync_does_not_cover_what_another_thread_did_after_it_began():
    disk = replayed("""1 fsync(3</disks/d> <unfinished ...>
2 mkdir("/disks/d/a", 0777) = 0
1 <... fsync resumed>) = 0""")
    assert frozenset() in disk.images_after_a_cut()


def test_a_call_is_replayed_after_the_one_that_it_rests_on_whichever_strace_saw_end_first():
    disk = replayed("""1 mkdir("/disks/d/a", 0777 <unfinished ...>
2 mkdir("/disks/d/a/b", 0777) = 0
1 <... mkdir resumed>) = 0""")
    assert disk.image() == {("a", None), ("a/b", None)}
