"""`archive` as several tasks that divide the files of each copy."""

import json
import os
import random
import subprocess
from collections import Counter
from urllib.parse import urlsplit

import pytest

import tierctl
from support import s3 as s3_support
from support.commands import import_step, listed, stored, tree, write_folder
from support.proxy import CRC32C, Proxy
from support.ranks import node_policy, results_of
from support.waiting import wait_for
from tierctl.engine.operations.archive_tasks import Task

pytestmark = pytest.mark.slow

NIGHTLY = {"promote": "nightly", "keep": {"daily": 30}}
WATCHED = NIGHTLY | {"faulty": True}
LAST = {"keep": {"last": 1}}
FILES = {f"shard{n}": random.Random(n).randbytes(1000) * (100 * n) for n in range(1, 13)}


def import_files(site, step=1, files=FILES):
    folder = write_folder(site.folder / "out" / f"checkpoint-{step}", **files)
    site.cli("import", folder, "--settle", "0", "--time", f"2026-05-01T{step:02}:00Z")
    return folder


def start(site, task):
    """As srun would, and on a node named after the task."""
    number, count = task.split("/")
    slurm = {"SLURM_PROCID": number, "SLURM_STEP_NUM_TASKS": count, "TIERCTL_NODE": f"n{number}"}
    return site.start("archive", "--json", env=os.environ | slurm, stdout=subprocess.PIPE)


def reports_of(tasks):
    reports = [json.loads(task.communicate(timeout=120)[0])[0] for task in tasks]
    assert [task.returncode for task in tasks] == [0] * len(tasks)
    return reports


def data_calls(fault):
    return [call for call in fault.calls if "/shard" in call.name]


def assert_archived(site, folder):
    site.cli("restore", "--from", "archive", "--to", site.folder / "back")
    assert tree(site.folder / "back") == tree(folder)
    assert not [path for tier in ("lustre", "archive") for path in site.root(tier).glob("run/leases/*")]
    assert not [*site.root("archive").glob("run/*/notes/*"), *site.root("archive").rglob("*.tmp")]


def expire_claims(site):
    for path in site.folder.glob("*/run/leases/*_archive_*"):
        id, purpose, _, *rest = path.name.split("_")
        path.rename(path.with_name("_".join([id, purpose, "1", *rest])))


@pytest.mark.parametrize("compress", ["none", "zstd"])
def test_tasks_at_once_write_and_read_back_each_file_once(site, compress):
    site.policy(lustre={}, archive=WATCHED | {"compress": compress})
    folder = import_files(site)
    with site.fault("archive", "note", "write") as writes, site.fault("archive", "note", "got") as reads:
        with site.fault("archive", "hang", "block", "*/shard*") as gate:
            tasks = [start(site, f"{number}/3") for number in range(3)]
            wait_for(lambda: len({call.node for call in gate.calls}) == 3, "all to be writing at once")
        reports = reports_of(tasks)
    written = data_calls(writes)
    assert len(written) == len({call.name for call in written}) >= len(FILES)
    assert {(c.node, c.name) for c in written} <= {(c.node, c.name) for c in reads.calls}
    loads = Counter()
    for node, name in {(call.node, call.name.rpartition("/")[2]) for call in written}:
        loads[node] += len(FILES[name])
    assert max(loads.values()) < 1.1 * min(loads.values())
    assert any(action["action"] == "copy" for report in reports for action in report["actions"])
    assert_archived(site, folder)


@pytest.mark.parametrize("store_checks", [True, False])
def test_tasks_at_once_put_each_object_once(site, s3, store_checks):
    def on_request(exchange):
        if store_checks:
            exchange.compare(CRC32C)
        elif exchange.method == "PUT":  # moto checks nothing, but its ETag would show what has arrived.
            exchange.hidden_header = "etag"

    with Proxy(s3.endpoint) as proxy:
        proxy.on_request, cold = on_request, s3.tier(endpoint_url=proxy.endpoint, **NIGHTLY)
        site.policy(lustre={}, archive=cold)
        folder = import_files(site)
        reports_of([start(site, f"{number}/3") for number in range(3)])
        data = [
            (e.method, urlsplit(e.path).path.rpartition("/")[2]) for e in proxy.seen if "/shard" in e.path
        ]
        assert Counter(name for method, name in data if method == "PUT") == dict.fromkeys(FILES, 1)
        is_checked = store_checks or s3_support.MINIO
        assert {name for method, name in data if method == "GET"} == (set() if is_checked else {*FILES})
        assert not [key for key in s3.keys(cold) if "/notes/" in key or "/leases/" in key]
        assert_archived(site, folder)


def test_tasks_in_turn_finish_what_the_first_chose_and_only_then_prune(site):
    site.policy(lustre=LAST, archive=WATCHED)
    folder = import_files(site)
    with site.fault("archive", "note", "write") as writes:
        assert "waits for other tasks" in site.cli("archive", "--task", "2/3").stdout
        import_files(site, 2)  # Later on the same day, so a plan made now would take it instead.
        site.cli("prune")
        assert site.json("ls")[1]["stays"] == {"lustre": ["being archived"]}
        [report] = site.json("archive", "--task", "0/3")
        assert [copy["tier"] for copy in report["unfinished"]] == ["archive"] and not site.steps("archive")
        site.cli("archive", "--task", "1/3")
    assert listed(site) == {2: ["lustre"], 1: ["archive"]}
    assert len(data_calls(writes)) == len(FILES)
    assert_archived(site, folder)


def test_a_plain_archive_finishes_after_a_task_has_died_and_trusts_no_unchecked_file(site):
    site.policy(lustre={}, archive=WATCHED)
    folder = import_files(site)
    with site.fault("archive", "hang", "read", "*/shard*") as reading_back:
        doomed = start(site, "0/3")
        reading_back.wait_until_hit()
        doomed.kill()
        doomed.communicate()
    unchecked = sorted(site.root("archive").glob("run/*/files/shard*"))
    unchecked[0].write_bytes(bytes(unchecked[0].stat().st_size))
    reports_of([start(site, "1/3"), start(site, "2/3")])
    assert len(list(site.root("archive").glob("run/*/files/shard*"))) == len(FILES)
    assert listed(site) == {1: ["lustre"]}
    with site.fault("archive", "note", "write") as writes, site.fault("archive", "note", "got") as reads:
        site.cli("archive")
    assert [call.name.rpartition("/")[2] for call in data_calls(writes)] == [unchecked[0].name]
    assert {call.name.rpartition("/")[2] for call in data_calls(reads)} == {path.name for path in unchecked}
    assert_archived(site, folder)


def test_a_task_that_fails_says_so_and_can_be_run_again(site):
    site.policy(lustre={}, archive=WATCHED)
    folder = import_files(site)
    site.cli("archive", "--task", "0/2")
    with site.fault("archive", "Full", "write", "*/shard*"):
        assert 'did not reach tier "archive"' in site.cli("archive", "--task", "1/2", status=1).stderr
    assert "failed to copy" in site.cli("log").stdout
    site.cli("archive", "--task", "1/2")
    assert_archived(site, folder)


def test_the_same_task_twice_at_once_writes_once(site):
    site.policy(lustre={}, archive=WATCHED)
    import_files(site)
    with site.fault("archive", "note", "write") as writes:
        with site.fault("archive", "hang", "block", "*/shard*"):
            twins = [start(site, "0/2")]
            wait_for(lambda: any(site.root("archive").glob("run/leases/*_write_*")), "the first to arrive")
            twins.append(start(site, "0/2"))
            wait_for(lambda: len([*site.root("archive").glob("run/leases/*_write_*")]) == 2, "both to arrive")
        reports_of(twins)
    assert len(data_calls(writes)) == len({call.name for call in data_calls(writes)}) == len(FILES) // 2


@pytest.mark.parametrize("still_wanted", [True, False])
def test_an_unfinished_copy_is_not_left_for_ever(site, still_wanted):
    site.policy(lustre=LAST, archive=WATCHED)
    folder = import_files(site)
    site.cli("archive", "--task", "0/2")
    expire_claims(site)
    if not still_wanted:
        folder = import_files(site, 2)
    with site.fault("archive", "note", "write") as writes:
        site.cli("archive")
    assert len(data_calls(writes)) == len(FILES) // (2 if still_wanted else 1)
    assert len(list(site.root("archive").glob("run/step-*"))) == len(site.steps("lustre")) == 1
    assert_archived(site, folder)


def test_a_damaged_source_is_never_sealed_and_gives_way_to_an_older_one(site):
    site.policy(lustre={}, archive=NIGHTLY)
    import_files(site)
    import_files(site, 2)
    site.flip("lustre", 2, "files/shard7")
    tasks = [site.start("archive", "--task", f"{n}/2").wait() for n in range(2)]
    assert sorted(tasks) == [0, 1] and not site.steps("archive")
    assert "shard7" in site.cli("archive", status=1).stderr
    assert site.steps("archive") == [1]


def test_more_tasks_than_files_and_odd_names(site):
    site.policy(lustre={}, archive=NIGHTLY)
    folder = import_files(site, files={"50% ä": b"1"})
    before = stored(site)
    assert "would send" in site.cli("archive", "--task", "1/4", "--dry-run").stdout and stored(site) == before
    for number in range(4):
        site.cli("archive", "--task", f"{number}/4")
    assert_archived(site, folder)


def test_the_parts_of_many_ranks_are_divided(site):
    node_policy(site, host={}, lustre=LAST, archive=WATCHED | {"compress": "zstd"})
    program = """
        with tierctl.Checkpointer(policy) as ckpt:
            ckpt.save(1, {"own": torch.full((100_000,), rank)})
    """
    results_of(site, "aabb", program)
    with site.fault("archive", "note", "write", "*/compressed/*") as writes:
        reports_of([start(site, "0/2"), start(site, "1/2")])
    assert Counter(call.node for call in writes.calls) == {"n0": 2, "n1": 2}
    assert tierctl.load(site.root("archive") / "run", rank=3)["own"].eq(3).all()


def test_a_lone_command_in_a_batch_script_does_everything(site):
    site.policy(lustre={}, archive=NIGHTLY)
    import_step(site, 1)
    batch = {
        "SLURM_PROCID": "0",
        "SLURM_NTASKS": "8",
        "SLURM_ARRAY_TASK_ID": "1",
        "SLURM_ARRAY_TASK_COUNT": "4",
    }
    site.cli("archive", env=os.environ | batch)
    assert site.steps("archive") == [1]
    assert "0/4" in site.cli("archive", "--task", "4/4", status=2).stderr


@pytest.mark.parametrize(
    ("variables", "task"),
    [
        ({}, "0/1"),
        ({"PROCID": "0", "NTASKS": "8", "STEP_NUM_TASKS": "2", "STEP_ID": "0"}, "0/2"),
        ({"PROCID": "0", "NTASKS": "8", "STEP_ID": "3"}, "0/8"),
        ({"PROCID": "5", "NTASKS": "8"}, "5/8"),
        ({"PROCID": "0", "NTASKS": "8", "STEP_ID": "4294967290"}, "0/1"),
        ({"PROCID": "0", "STEP_NUM_TASKS": "8", "PTY_PORT": "40000"}, "0/1"),
    ],
)
def test_only_srun_makes_a_task_one_of_many(variables, task):
    assert str(Task.under_slurm({f"SLURM_{name}": value for name, value in variables.items()})) == task
