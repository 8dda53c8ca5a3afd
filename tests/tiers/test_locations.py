"""Two tiers on one location are refused before anything is deleted, and copies of a run are not."""

import shutil

import pytest

import tierctl
from support.commands import import_step, tree
from support.machine import run_with_mount, run_without_privileges
from tierctl.engine.mover.executor import Executor
from tierctl.engine.storage.locate import open_run
from tierctl.policies.planning.actions import Delete
from tierctl.tiers.inventory import Inventory

LAST = {"keep": {"last": 1}}
BOTH = r'tiers "lustre" and "archive" are both at'


def store_two_steps(site, **tier):
    site.policy(lustre=tier)
    for step in (1, 2):
        import_step(site, step)


def test_a_folder_and_its_file_url_are_refused_before_they_exist(site):
    site.policy(lustre={}, archive={"driver": "fsspec", "path": f"file://{site.root('lustre')}"})
    with pytest.raises(tierctl.PolicyError, match=BOTH):
        tierctl.load_policy(site.policy_file)


def test_a_bind_mount_is_refused(site):
    site.policy(lustre={}, archive={})
    for tier in ("lustre", "archive"):
        site.root(tier).mkdir()
    program = """
        import sys, tierctl
        try:
            tierctl.load_policy(sys.argv[1])
        except tierctl.PolicyError as error:
            print(error)
    """
    assert (
        BOTH in run_with_mount(site, f"--bind {site.root('lustre')} {site.root('archive')}", program).stdout
    )


def test_a_folder_and_its_server_are_refused_by_commands_jobs_and_deletions(site, ftp):
    folder = {"path": str(ftp.root / "ckpt")}
    both = {"lustre": folder | LAST, "archive": {"driver": "fsspec", "path": ftp.url("ckpt")}}
    site.policy(**both)
    assert BOTH in site.cli("check", status=2).stderr
    with pytest.raises(tierctl.PolicyError, match=BOTH):
        tierctl.Checkpointer(site.policy_file)
    assert tree(ftp.root / "ckpt") == {}

    store_two_steps(site, **folder)
    site.policy(**both)
    before = tree(ftp.root)
    for command in (["prune"], ["archive"], ["clean"], ["rm", 1, "--from", "lustre"], ["ls"], ["status"]):
        assert BOTH in site.cli(*command, status=2).stderr
    with pytest.raises(tierctl.PolicyError, match=BOTH):
        tierctl.Checkpointer(site.policy_file)
    assert tree(ftp.root) == before

    run = open_run(site.policy_file)  # As a mover does, which lists each tier by itself.
    inventory = Inventory({name: run.listing(name) for name in run.tiers})
    first = next(iter(inventory.checkpoints))
    with pytest.raises(tierctl.PolicyError, match=BOTH):
        Executor(run).perform(Delete(first, "lustre", "no rule keeps it"), inventory)
    assert run.home.has(first)


@pytest.mark.parametrize("driver", ["s3", "fsspec"])
def test_one_bucket_behind_two_endpoints_is_refused(site, s3, driver):
    bucket, endpoint = s3.tier(), {"endpoint_url": s3.endpoint.replace("127.0.0.1", "localhost")}
    store_two_steps(site, **bucket)
    second = {"driver": driver, "path": bucket["path"]} | (
        endpoint if driver == "s3" else {"options": endpoint}
    )
    site.policy(lustre=bucket | LAST, archive=second)
    before = s3.keys(bucket)
    assert BOTH in site.cli("prune", status=2).stderr
    assert s3.keys(bucket) == before


def test_a_run_that_was_copied_with_its_times_to_a_new_tier_is_pruned_under_any_name(site, ftp):
    store_two_steps(site)
    shutil.copytree(site.root("lustre"), ftp.root / "ckpt")
    renamed = {"driver": "shared", "path": str(site.root("lustre"))}
    site.policy(renamed=renamed | LAST, lustre={"driver": "fsspec", "path": ftp.url("ckpt")})
    before = tree(ftp.root), tree(site.root("lustre"))
    assert site.cli("ls").stderr == ""
    assert (tree(ftp.root), tree(site.root("lustre"))) == before
    assert "warning" not in site.cli("prune").stderr
    assert site.steps("lustre") == [2] and len(list(ftp.root.glob("ckpt/run/*/manifest.json"))) == 2


def test_a_reader_without_write_access_lists_both_tiers(site, ftp):
    store_two_steps(site)
    shutil.copytree(site.root("lustre"), ftp.root / "ckpt")
    site.policy(lustre={}, archive={"driver": "fsspec", "path": ftp.url("ckpt")})
    (site.root("lustre") / "run").chmod(0o555)
    ftp.fault("full")
    program = """
        import sys
        from tierctl.engine.storage.locate import open_run
        print(*(len(listing.copies) for listing in open_run(sys.argv[1]).list_tiers().listings.values()))
    """
    done = run_without_privileges(site, program)
    assert (done.stdout, done.stderr) == ("2 2\n", "")
