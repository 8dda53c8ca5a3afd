"""Files that a later release wrote are refused with a message that says so, and are never changed."""

import os
import re
import shutil
from contextlib import suppress

import pytest
from fuzz.forging import content_of, rewrite, signed
from release import stored_run

import tierctl
from support.commands import tree, write_folder
from support.forking import run_command
from support.training import filled
from tierctl.engine.storage.run import Run
from tierctl.policies.config.load import load_policy
from tierctl.tiers.format.document import FORMAT
from tierctl.tiers.format.leases import Lease
from tierctl.tiers.format.limits import MAX_DOCUMENT_SIZE

NEWER = FORMAT + 1
UPGRADE_MESSAGE = f"has format {NEWER}, and this release reads {FORMAT}; upgrade tierctl"
DOCUMENTS = {
    "manifest": "step-00000025-*/manifest.json",
    "record": "step-00000025-*/part-00000.json",
    "mark": "marks/unpin-*",
}


def rewrite_in_newer_format(site, document):
    """Gives every copy of that document a newer format, and returns the folder of the last one."""
    for path in sorted(site.folder.glob(f"*/run/{DOCUMENTS[document]}")):
        rewrite(path, content_of(path), NEWER)
    return path.parent


def run_unchecked(site, *arguments):
    return run_command(list(map(str, ["-c", site.policy_file, *arguments])), site.folder)


@pytest.mark.parametrize("document", DOCUMENTS)
def test_no_reader_skips_a_newer_document_or_reports_damage(site, document):
    stored_run.copy_to(site)
    rewrite_in_newer_format(site, document)
    with pytest.raises(tierctl.NewerFormat, match=UPGRADE_MESSAGE):
        tierctl.load(site.policy_file)
    with (
        tierctl.Checkpointer(site.policy_file) as ckpt,
        pytest.raises(tierctl.NewerFormat, match=UPGRADE_MESSAGE),
    ):
        ckpt.restore({})
    for command in (["show", 25], ["verify"], ["restore", "--to", "out"], ["export", "--to", "out"]):
        done = site.cli(*command, status=1)
        assert UPGRADE_MESSAGE in done.stdout + done.stderr
        assert not re.search("damaged|checksum", done.stdout + done.stderr)
    if document != "record":
        assert UPGRADE_MESSAGE in site.cli("ls").stderr
        assert UPGRADE_MESSAGE in site.json("status", "--max-age", "100000h", status=1)["problems"][0]


@pytest.mark.parametrize(
    "name", ["step-00000025-g4.1-0123abcd/manifest.json", "marks/start-0123456789abcdef.json"]
)
def test_a_run_with_only_newer_files_does_not_look_like_a_new_run(site, name):
    site.policy(lustre={})
    write_folder(site.root("lustre") / "run", **{name: signed({"anything": 1}, NEWER)})
    assert UPGRADE_MESSAGE in site.cli("ls", status=1).stderr
    with tierctl.Checkpointer(site.policy_file) as ckpt:
        with pytest.raises(tierctl.NewerFormat, match=UPGRADE_MESSAGE):
            ckpt.restore({})
        with pytest.raises((tierctl.NewerFormat, tierctl.Refused)):
            ckpt.save(1, {})
    assert site.steps("lustre") in ([], [25])


def test_no_generation_begins_beside_a_newer_mark(site):
    stored_run.copy_to(site)
    marks = rewrite_in_newer_format(site, "mark")
    before = tree(marks)
    folder = write_folder(site.folder / "step-50")
    for command in (["rollback", 20, "--yes"], ["import", folder, "--settle", 0]):
        assert UPGRADE_MESSAGE in site.cli(*command, status=1).stderr
    assert tree(marks) == before


@pytest.mark.parametrize("document", ["manifest", "record"])
def test_no_command_and_no_mover_touches_a_newer_copy(site, document):
    """The copy is on a node's tier, no rule keeps it, and it has a lower copy and an expired delete lease."""
    stored_run.copy_to(site)
    site.policy(nvme={"keep": {"last": 1}}, lustre={})
    (below,) = site.copies("lustre", 25)
    copy = shutil.copytree(below, site.root("nvme") / "run" / below.name)
    path = copy / os.path.basename(DOCUMENTS[document])
    rewrite(path, content_of(path), NEWER)
    (copy / "part-00000.safetensors").write_bytes(b"laid out in a new way")
    write_folder(copy.parent / "leases", **{Lease(copy.name, "delete", 0).name: b""})
    before = tree(copy)

    with suppress(tierctl.Error), tierctl.Checkpointer(site.policy_file) as ckpt:
        ckpt.restore({}, 20)
        ckpt.save(40, filled(40)).wait()
    assert 40 in site.steps("nvme")
    for command in (
        ["verify", "--repair"], ["promote", 25, "--to", "nvme"], ["prune"], ["archive"], ["clean"],
        ["rm", 25, "--from", "nvme", "--yes"], ["rm", 25, "--yes"],
    ):  # fmt: skip
        assert run_unchecked(site, *command).returncode != 2
        assert tree(copy) == before, command


def test_nothing_is_pruned_beside_a_newer_mark_nor_is_that_written_over(site):
    stored_run.copy_to(site, lustre={"keep": {"last": 1}})
    newer = write_folder(
        site.root("lustre") / "run/marks", **{"novel-0123456789abcdef.json": signed({"anything": 1}, NEWER)}
    )
    before = tree(newer)
    for command in (["prune"], ["verify", "--repair"], ["archive"], ["rm", 30, "--yes"]):
        run_unchecked(site, *command)
    assert site.steps("lustre") == [20, 25, 30] and tree(newer) == before
    (newer / "novel-0123456789abcdef.json").unlink()
    site.cli("prune")
    assert site.steps("lustre") == [25]


def test_even_a_direct_deletion_spares_a_newer_manifest_that_outgrows_our_limit(site):
    stored_run.copy_to(site)
    (copy,) = site.copies("lustre", 25)
    rewrite(copy / "manifest.json", {"more": "x" * MAX_DOCUMENT_SIZE}, NEWER)
    with pytest.raises(tierctl.NewerFormat, match=UPGRADE_MESSAGE):
        Run(load_policy(site.policy_file)).home.erase(copy.name)
    assert 25 in site.steps("lustre")
