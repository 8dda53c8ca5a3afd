"""Tags are checked before a save, and stay with their checkpoint."""

import json
import os

import pytest

import tierctl
from support.commands import stored, write_folder
from support.ranks import node_policy, results_of
from support.training import filled

TAGS = {"wandb": "3k9x", "größe": "", "note": "two\nlines \x1b[2J"}


def test_tags_reach_every_tier_the_commands_and_a_restore(site):
    policy, tags = site.policy(host={}, nvme={}, lustre={}, archive={"promote": "nightly"}), dict(TAGS)
    with tierctl.Checkpointer(policy) as ckpt:
        ckpt.save(1, filled(1))
        ckpt.save(2, filled(2), tags=tags)
        tags.clear()
    site.cli("archive")
    for tier in ("nvme", "lustre", "archive"):
        assert json.loads((site.copies(tier, 2)[0] / "manifest.json").read_text())["tags"] == TAGS
    assert "tags" not in json.loads((site.copies("lustre", 1)[0] / "manifest.json").read_text())
    assert [entry["tags"] for entry in site.json("ls")] == [TAGS, {}]
    assert site.json("show")["tags"] == TAGS
    shown = site.cli("show").stdout
    assert "3k9x" in shown and r"two\nlines \x1b[2J" in shown and "\x1b" not in shown
    site.wipe("nvme", "lustre")
    with tierctl.Checkpointer(policy) as ckpt:
        assert ckpt.restore(filled(0)).tags == TAGS


def test_a_folder_has_tags_up_to_the_limits(site):
    tags = {f"{number:0128}": "\0" * 4096 for number in range(64)}
    with tierctl.Checkpointer(site.policy(lustre={})) as ckpt:
        with ckpt.save_dir(1, tags=tags) as path:
            write_folder(path)
        with ckpt.restore_dir():
            assert ckpt.restored.tags == tags


@pytest.mark.parametrize(
    ("tags", "cause"),
    [
        (["baseline"], "tags are a dict of texts"),
        ("", "tags are a dict of texts"),
        ({"epoch": 3}, '"epoch" must be text, not int; convert it'),
        ({"wandb": None}, '"wandb" must be text, not NoneType; leave it out'),
        ({1: "a"}, "a tag's name is 1 to 128 printable characters, not 1"),
        ({" ": "a"}, "a tag's name"),
        ({"a\n": "a"}, "a tag's name"),
        ({"a" * 129: "a"}, "a tag's name"),
        ({"a": "a" * 4097}, '"a" has 4097 characters, and the limit is 4096'),
        ({"path": os.fsdecode(b"a\xff")}, '"path" is not valid Unicode at character 1'),
        ({str(number): "" for number in range(65)}, "at most 64 tags, not 65"),
    ],
)
def test_bad_tags_are_refused_before_anything_is_stored(site, tags, cause):
    with tierctl.Checkpointer(site.policy(lustre={})) as ckpt:
        before = stored(site)
        with pytest.raises(tierctl.UsageError, match=cause):
            ckpt.save(1, filled(1), tags=tags)
        with pytest.raises(tierctl.UsageError, match=cause), ckpt.save_dir(1, tags=tags):
            pass
        assert stored(site) == before


@pytest.mark.slow
def test_every_rank_restores_the_tags_of_rank_0(site):
    node_policy(site, nvme={})
    program = """
        with tierctl.Checkpointer(policy) as ckpt:
            ckpt.save(1, {"rank": rank}, tags={"wandb": "3k9x"} if rank == 0 else None)
            result = ckpt.restore({"rank": None}).tags
    """
    assert results_of(site, "ab", program) == [{"wandb": "3k9x"}] * 2
