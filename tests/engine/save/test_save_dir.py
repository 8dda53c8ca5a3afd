"""Folders that other code writes and reads."""

import os
import signal

import pytest

import tierctl
from support.commands import import_step, tree, write_folder
from support.ranks import node_policy, outcomes_of, results_of, wipe_node
from support.training import filled
from tierctl.engine.storage.directory import Folder

pytestmark = pytest.mark.slow

BIG = os.urandom(17 << 20)


def save(site, step=1, size=None, **files):
    """Returns the folder's path."""
    with tierctl.Checkpointer(site.policy_file) as ckpt, ckpt.save_dir(step, size=size) as path:
        write_folder(path, **files)
    return path


def restored(site, checkpoint="latest"):
    with tierctl.Checkpointer(site.policy_file) as ckpt, ckpt.restore_dir(checkpoint) as path:
        found = path and tree(path)
    assert not (path and path.exists())
    return ckpt.restored, found


@pytest.mark.parametrize("tier", ["nvme", "lustre", "archive"])
def test_a_folder_goes_down_the_tiers_and_comes_back_from_each(site, tier):
    site.policy(host={}, nvme={}, lustre={}, archive={"compress": "zstd"})
    assert restored(site) == (None, None)
    with tierctl.Checkpointer(site.policy_file) as ckpt, ckpt.save_dir(5, {"loss": 0.5}, "v1") as path:
        assert path.is_relative_to(site.root("host"))
        write_folder(path, weights=BIG, inner__empty=b"")
        (path / "nothing here").mkdir()
        expected = tree(path)
    site.wipe(*{"host", "nvme", "lustre", "archive"} - {tier})
    found, files = restored(site, "v1")
    assert (found.step, found.tier, found.metrics, files) == (5, tier, {"loss": 0.5}, expected)
    assert not list(site.folder.rglob("step-00000000-*"))


def test_a_block_that_fails_or_writes_nothing_leaves_nothing(site):
    site.policy(host={}, nvme={})
    with tierctl.Checkpointer(site.policy_file) as ckpt:
        with pytest.raises(ZeroDivisionError), ckpt.save_dir(1) as path:
            write_folder(path)
            raise ZeroDivisionError
        assert not path.exists()
        with pytest.raises(tierctl.SaveFailed, match="nothing was written"), ckpt.save_dir(2):
            pass
        with ckpt.save_dir(3) as path, pytest.raises(tierctl.Refused, match="leave its block"):
            write_folder(path)
            ckpt.wait()
    assert site.steps("nvme") == [3]


def test_memory_is_used_within_its_capacity(site):
    site.policy(host={"capacity": "30MB"}, nvme={})
    places = []
    with tierctl.Checkpointer(site.policy_file) as ckpt:
        for step, copies in enumerate([1, 1, 1, 2, 2], 1):
            with ckpt.save_dir(step) as path:
                places.append("host" if path.is_relative_to(site.root("host")) else "nvme")
                assert not (places[-1] == "host" and site.steps("host"))
                write_folder(path, **dict.fromkeys("ab"[:copies], BIG))
        ckpt.wait()
        assert 4 not in site.steps("host")
    assert places == ["nvme", "host", "host", "host", "nvme"] and site.steps("nvme") == [1, 2, 3, 4, 5]


def test_the_size_chooses_the_tier_and_none_with_room_is_an_error(site):
    site.policy(host={"capacity": "1MB"}, nvme={"capacity": "10MB"})
    assert save(site, 1, "1kB").is_relative_to(site.root("host"))
    assert save(site, 2, "5MB").is_relative_to(site.root("nvme"))
    with pytest.raises(tierctl.Full, match='"nvme" is full'):
        save(site, 3, "50MB")


@pytest.mark.s3
def test_a_policy_without_folders_uses_the_temporary_one(site, s3):
    site.policy(archive=s3.tier())
    assert not save(site, weights=b"abc").exists()
    assert restored(site)[1] == {"weights": b"abc"}


def test_links_are_stored_as_their_bytes(site):
    site.policy(nvme={})
    outside = write_folder(site.folder / "outside", soft=b"soft", hard=b"hard")
    with tierctl.Checkpointer(site.policy_file) as ckpt, ckpt.save_dir(1) as path:
        (path / "soft").symlink_to(outside / "soft")
        os.link(outside / "hard", path / "hard")
    write_folder(outside, soft=b"later", hard=b"later")
    assert restored(site)[1] == {"soft": b"soft", "hard": b"hard"}


LATE_CHANGES = {
    "grown": lambda file: file.write_bytes(b"half and the rest"),
    "shrunk": lambda file: file.write_bytes(b""),
    "removed": lambda file: file.unlink(),
}


@pytest.mark.parametrize("change", LATE_CHANGES)
@pytest.mark.parametrize("before", ["checksummed", "is_only_link", "require_same_bytes"])
def test_a_file_that_changes_after_the_block_fails_the_checkpoint_the_same_way_at_each_stage(
    site, monkeypatch, before, change
):
    step = getattr(Folder, before)

    def change_first(folder, *arguments):
        LATE_CHANGES[change](path / "weights")
        return step(folder, *arguments)

    monkeypatch.setattr(Folder, before, change_first)
    ckpt = tierctl.Checkpointer(site.policy(nvme={}))
    with ckpt.save_dir(1) as path:
        write_folder(path, weights=b"half")
    sign = "shrunk" if (before, change) == ("checksummed", "shrunk") else "changed"
    sign = "vanished" if change == "removed" else sign
    with pytest.raises(tierctl.SaveFailed, match=f"weights has {sign}; finish writing within the block"):
        ckpt.close()
    assert site.steps("nvme") == []


def test_damage_is_read_from_a_lower_tier_or_else_an_older_folder_is_used(site, caplog):
    site.policy(nvme={}, lustre={})
    save(site, 1, weights=b"old")
    save(site, 2, weights=BIG, newer=b"")
    site.flip("nvme", 2, "files/weights")
    assert restored(site)[1]["weights"] == BIG
    site.flip("lustre", 2, "files/weights")
    assert restored(site)[1] == {"weights": b"old"} and "using step 1" in caplog.text


def test_saving_within_restore_dir_and_rewriting_its_small_files_does_no_harm(site):
    site.policy(host={}, nvme={"keep": {"last": 2}})
    import_step(site, 1)
    with tierctl.Checkpointer(site.policy_file) as ckpt, ckpt.restore_dir() as old:
        (old / "weights").write_bytes(b"scribbled")
        with ckpt.save_dir(2) as path:
            write_folder(path)
    assert site.steps("nvme") == [1, 2]
    site.cli("verify")


def test_the_two_kinds_of_checkpoint_name_each_others_call(site):
    site.policy(nvme={})
    save(site)
    with tierctl.Checkpointer(site.policy_file) as ckpt:
        with pytest.raises(tierctl.UsageError, match="use restore_dir"):
            ckpt.restore(filled(0))
        ckpt.save(2, filled(2))
        with pytest.raises(tierctl.UsageError, match="call restore"), ckpt.restore_dir():
            pass


def test_what_a_killed_job_had_half_written_is_deleted(site):
    site.policy(host={}, nvme={})
    program = """
        import os, sys, tierctl
        with tierctl.Checkpointer(sys.argv[1]).save_dir(1) as path:
            (path / "half").write_text("half")
            os.kill(os.getpid(), 9)
    """
    site.run(program, forked=True, status=-signal.SIGKILL)
    assert restored(site) == (None, None) and list(site.root("host").rglob("half"))
    save(site)
    assert not list(site.root("host").rglob("half"))


WRITE = """
    with tierctl.Checkpointer(policy) as ckpt, ckpt.save_dir(1) as path:
        time.sleep(rank / 10)
        (path / f"rank-{rank}").write_text(str(rank))
        if rank != 1:
            (path / "config").write_text(config.format(rank=rank))
"""
READ = """
    with tierctl.Checkpointer(policy) as ckpt, ckpt.restore_dir() as path:
        time.sleep(rank / 10)
        result = {file.name: file.read_text() for file in path.iterdir()}
"""


@pytest.mark.parametrize(
    "tiers",
    [{"host": {}, "lustre": {}}, {"nvme": {"replicas": 2}}, {"lustre": {}}],
    ids=["gathered", "from a replica", "written together"],
)
def test_every_rank_gets_what_all_nodes_wrote(site, tiers):
    node_policy(site, **tiers)
    results_of(site, "aab", WRITE, config="same")
    wipe_node(site, "b")
    expected = {"config": "same", "rank-0": "0", "rank-1": "1", "rank-2": "2"}
    assert results_of(site, "ac", READ) == [expected] * 2


def test_one_name_for_different_files_on_two_nodes_is_an_error(site):
    node_policy(site, nvme={})
    for outcome in outcomes_of(site, "aab", WRITE, config="{rank}"):
        assert "each wrote a different config" in str(outcome.error)
