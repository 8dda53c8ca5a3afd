"""A deletion first checks the copy that it relies on, although nobody has found that damaged yet."""

import os
from dataclasses import replace
from datetime import datetime, timezone
from types import SimpleNamespace

import pytest

import tierctl
from support.commands import import_step, listed, restored_step, save_steps
from support.proxy import CRC32C, Proxy
from support.ranks import node_policy, results_of, steps_on
from support.s3 import MINIO, bucket_of
from support.training import filled
from support.waiting import wait_for
from tierctl.engine.mover import read_back
from tierctl.engine.mover.executor import Executor
from tierctl.engine.storage.locate import open_run
from tierctl.policies.planning.actions import Delete
from tierctl.policies.planning.context import Request
from tierctl.policies.planning.planner import plan
from tierctl.policies.planning.tasks import Postponed

LAST = {"keep": {"last": 1}}
TENSORS = "part-00000.safetensors"


def bytes_read(fault):
    return sum(call.size for call in fault.calls)


def planned_release(run):
    inventory, request = run.list_tiers(), Request(release=frozenset({"nvme"}))
    actions = plan(run.policy, inventory, datetime.now(timezone.utc), request).actions
    [deletion] = (action for action in actions if isinstance(action, Delete))
    return deletion, inventory


@pytest.mark.parametrize("compress", ["none", "zstd"])
def test_a_pins_shared_copy_is_repaired_before_the_local_one_expires(site, caplog, compress):
    site.policy(nvme=LAST, lustre=LAST | {"compress": compress})
    with tierctl.Checkpointer(site.policy_file) as ckpt:
        ckpt.save(1, filled(1, 100_000), pin="v1").wait()
        site.flip("lustre", 1, TENSORS if compress == "none" else f"compressed/{TENSORS}", at=5)
        ckpt.save(2, filled(2)).wait()
    assert listed(site)[1] == ["lustre"] and "it was repaired" in caplog.text
    site.cli("verify")


def test_clean_checks_the_sizes_of_a_copy_that_only_last_keeps_and_reads_only_the_latest(site):
    site.policy(nvme={"keep": {"last": 3}}, lustre={"keep": {"last": 3}, "faulty": True})
    save_steps(site, [1, 2, 3])
    os.truncate(site.copies("lustre", 1)[0] / TENSORS, 0)
    site.flip("lustre", 3)
    with site.fault("lustre", "note", "got", "*/step-00000002-*/part-*") as reads:
        site.cli("clean")
    assert not reads.calls and not site.steps("nvme")
    site.cli("verify")
    assert restored_step(site, 1) == 1


def test_the_good_copy_stays_if_the_other_cannot_be_repaired(site):
    site.policy(nvme={}, lustre={"faulty": True})
    save_steps(site, [1])
    site.flip("lustre", 1)
    with site.fault("lustre", "Denied", "write", "*/part-*"):
        said = site.cli("clean", status=1).stderr
    assert (
        'step 1 on tier "lustre" is damaged and could not be repaired' in said and "verify --repair" in said
    )
    assert site.steps("nvme") == [1] and "is damaged" in site.cli("ls").stderr
    site.cli("verify", "--repair")
    site.cli("clean")
    assert not site.steps("nvme")


def test_an_older_checkpoint_stays_if_the_one_that_replaces_it_is_cut_short(site):
    site.policy(lustre=LAST)
    for step in (1, 2):
        import_step(site, step)
    os.truncate(site.copies("lustre", 2)[0] / "files" / "weights", 1)
    assert "could not be repaired" in site.cli("prune", status=1).stderr
    assert site.steps("lustre") == [1, 2]


def test_a_copy_that_changes_after_its_read_back_is_read_again(site):
    site.policy(nvme={}, lustre={"faulty": True})
    save_steps(site, [1])
    run = open_run(site.policy_file)
    executor, (deletion, inventory) = Executor(run), planned_release(run)
    executor.read_back(deletion, inventory)
    with site.fault("lustre", "note", "got", f"*/{TENSORS}") as reads:
        executor.read_back(deletion, inventory)
    assert not reads.calls
    site.flip("lustre", 1)
    assert executor.read_backs.changed_copy(deletion, inventory)
    executor.perform(deletion, inventory)
    assert listed(site) == {1: ["lustre"]}
    site.cli("verify")


def test_using_a_cached_read_back_does_not_extend_its_life(site, monkeypatch):
    site.policy(nvme={}, lustre={"faulty": True})
    save_steps(site, [1])
    run = open_run(site.policy_file)
    executor, (deletion, inventory) = Executor(run), planned_release(run)

    def is_read_at(seconds):
        monkeypatch.setattr(read_back, "time", SimpleNamespace(monotonic=lambda: seconds))
        with site.fault("lustre", "note", "got", f"*/{TENSORS}") as reads:
            executor.read_back(deletion, inventory)
        return bool(reads.calls)

    assert [is_read_at(seconds) for seconds in (0, 400, 800, 1200)] == [True, False, True, False]


def test_of_two_deleters_that_rely_on_each_other_one_gives_way(site):
    site.policy(nvme={}, lustre={})
    save_steps(site, [1])
    run = open_run(site.policy_file)
    deletion, inventory = planned_release(run)
    with run.home.leased(deletion.subject, "delete"), pytest.raises(Postponed, match="is being deleted"):
        Executor(run).perform(deletion, inventory)
    assert site.steps("nvme") == [1]


def test_a_copy_stays_if_the_one_on_the_nodes_disk_was_found_damaged_meanwhile(site):
    site.policy(nvme={}, lustre={})
    save_steps(site, [1, 2])
    run = open_run(site.policy(nvme={"keep": {"last": 2}}, lustre=LAST))
    inventory = run.list_tiers()
    [deletion] = plan(run.policy, inventory, datetime.now(timezone.utc)).actions
    site.flip("nvme", 1)
    site.cli("verify", status=1)
    with pytest.raises(Postponed, match='can repair the copy on "nvme"'):
        Executor(run).perform(deletion, inventory)


def test_a_nodes_disk_that_hangs_only_postpones_the_deletion(site):
    site.policy(nvme={}, lustre={})
    save_steps(site, [1, 2])
    run = open_run(site.policy(nvme={"keep": {"last": 2}, "faulty": True}, lustre=LAST))
    inventory = run.list_tiers()
    [deletion] = plan(run.policy, inventory, datetime.now(timezone.utc)).actions
    with site.fault("nvme", "hang"), pytest.raises(Postponed, match="does not answer"):
        Executor(run).perform(deletion, inventory)
    Executor(run).perform(deletion, inventory)
    assert site.steps("lustre") == [2]


def test_a_deletion_that_a_save_waits_for_repairs_a_copy_found_damaged_meanwhile(site):
    site.policy(nvme={}, lustre={})
    save_steps(site, [1])
    run = open_run(site.policy_file)
    deletion, inventory = planned_release(run)
    site.flip("lustre", 1)
    site.cli("verify", status=1)
    Executor(run).perform(replace(deletion, forced=True, read_back=()), inventory)
    assert listed(site) == {1: ["lustre"]} and site.cli("ls").stderr == ""
    site.cli("verify")


def test_a_slow_read_back_holds_up_no_save(site):
    site.policy(host={}, nvme=LAST, lustre=LAST | {"faulty": True})
    with tierctl.Checkpointer(site.policy_file) as ckpt:
        ckpt.save(1, filled(1), pin="v1").wait()
        with site.fault("lustre", "hang", "read", f"*/step-00000001-*/{TENSORS}") as reading:
            ckpt.save(2, filled(2)).wait("lustre")
            reading.wait_until_hit()
            ckpt.save(3, filled(3)).wait("nvme")
            assert 1 in site.steps("nvme")
    assert site.steps("nvme") == [3]


def test_memory_for_one_checkpoint_has_each_read_back_once_and_before_the_next_save(site):
    site.policy(host={"capacity": "6MB"}, lustre=LAST | {"faulty": True})
    with tierctl.Checkpointer(site.policy_file) as ckpt:
        reads = site.fault("lustre", "note", "got", f"*/step-00000001-*/{TENSORS}")
        ckpt.save(1, filled(1, 1_000_000)).wait()
        size = (site.copies("lustre", 1)[0] / TENSORS).stat().st_size
        wait_for(lambda: bytes_read(reads) >= size, "the read-back")
        ckpt.save(2, filled(2, 1_000_000)).wait()
    assert bytes_read(reads) == size


@pytest.mark.parametrize("storage_class", [None, pytest.param("GLACIER", marks=pytest.mark.moto)])
def test_a_stores_checksum_replaces_the_read_and_nothing_is_thawed(site, s3, storage_class):
    def check_and_keep(exchange):
        exchange.compare(CRC32C)
        if CRC32C in exchange.headers and (storage_class or not MINIO):  # moto keeps it only then.
            exchange.headers["x-amz-sdk-checksum-algorithm"] = "CRC32C"

    with Proxy(s3.endpoint) as proxy:
        proxy.on_request = check_and_keep
        bucket = s3.tier(endpoint_url=proxy.endpoint, promote="nightly", storage_class=storage_class)
        site.policy(lustre=LAST, archive=bucket)
        for step in (1, 2):
            import_step(site, step)
        site.cli("promote", 1, "--to", "archive")
        site.cli("promote", 2, "--to", "archive")
        [_, key] = sorted(key for key in s3.keys(bucket) if key.endswith("/weights"))
        s3.client.put_object(Bucket=bucket_of(bucket), Key=key, Body=b"checkpoint-X")
        import_step(site, 3)
        proxy.seen.clear()
        assert "it was repaired" in site.cli("prune").stderr
        reads = {e.path.split("-g")[0][-1] for e in proxy.seen if e.method == "GET" and "/weights" in e.path}
        assert reads == {"2"} and not any("?restore" in exchange.path for exchange in proxy.seen)
        assert site.steps("lustre") == [3]


@pytest.mark.slow
def test_each_node_reads_back_and_repairs_its_own_parts(site):
    node_policy(site, nvme={}, lustre={"faulty": True})
    results_of(site, "ab", "with tierctl.Checkpointer(policy) as ckpt: ckpt.save(1, filled(rank))")
    for part in (0, 1):
        site.flip("lustre", 1, f"part-0000{part}.safetensors")
    with site.fault("lustre", "note", "got", "*.safetensors") as reads:
        for node in "ab":
            site.cli("clean", env=os.environ | {"TIERCTL_NODE": node})
    assert {(call.node, call.name[-13]) for call in reads.calls} == {("a", "0"), ("b", "1")}
    assert steps_on(site, "nvme", "a") == steps_on(site, "nvme", "b") == []
    site.cli("verify")
