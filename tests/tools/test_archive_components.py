"""`archive` and the drivers, for a run with a shared base and with weights."""

import json
import os
import subprocess

import pytest
import torch

import tierctl
from support.components import bases, bytes_on, listing_of, restored_values, steps_of_weights, train
from support.ftp import FtpServer
from support.lfs import Lfs

pytestmark = pytest.mark.slow

INCREMENTAL = {"incremental": True}
LAST = {"keep": {"last": 1}}
AGEING = LAST | {"keep_weights": {"last": 3}}
NIGHTLY = {"promote": "nightly"}
BOTH_FORMS = ["none", "zstd"]


def requests(proxy, method, *texts):
    return [each for each in proxy.seen if each.method == method and all(t in each.path for t in texts)]


def copied(report):
    return [event["bytes"] for event in report[0]["actions"] if event["action"] == "copy"]


def assert_has(site, saved, whole, weights=()):
    torch.testing.assert_close(restored_values(site.policy_file, whole), saved[whole], rtol=0, atol=0)
    for step in weights:
        loaded = tierctl.load(site.policy_file, step, keys=["model"])["model"]
        assert len(loaded) == 4 and all(t.equal(saved[step][f"model.{k}"]) for k, t in loaded.items())


@pytest.mark.parametrize("compress", ["none", pytest.param("zstd", marks=pytest.mark.long)])
@pytest.mark.parametrize(
    "driver", ["ftp", *(pytest.param(name, marks=pytest.mark.long) for name in ("file", "lustre"))]
)
def test_a_driver_stores_one_base_and_ages_checkpoints(site, request, monkeypatch, driver, compress):
    root, tier = site.root("archive"), {"driver": "lustre"}
    if driver == "lustre":
        (lfs := Lfs(site.folder / "bin")).install()
        monkeypatch.setenv("PATH", f"{lfs.folder}:{os.environ['PATH']}")
    elif driver == "file":
        tier = {"driver": "fsspec", "path": f"file://{root}"}
    else:
        (folder := site.folder / "ftp").mkdir()
        request.addfinalizer((ftp := FtpServer(folder)).stop)
        root, tier = ftp.root / "ckpt", {"driver": "fsspec", "path": ftp.url("ckpt")}
    policy = site.policy(INCREMENTAL, nvme=LAST, archive=tier | AGEING | {"compress": compress})
    saved = train(policy, [1])
    written = {path: path.stat().st_mtime_ns for path in root.glob("run/base-*/**/part-*")}
    saved |= train(policy, [2])
    assert {path: path.stat().st_mtime_ns for path in root.glob("run/base-*/**/part-*")} == written != {}
    assert len(list(root.glob("run/step-*"))) == 1
    site.wipe("nvme")
    assert_has(site, saved, 2, [1])


@pytest.mark.parametrize("forms", [BOTH_FORMS, BOTH_FORMS[::-1]], ids="-".join)
def test_checkpoints_with_one_base_may_differ_in_compression(site, forms):
    saved = {}
    for step, compress in enumerate(forms, 1):
        saved |= train(site.policy(INCREMENTAL, lustre=AGEING | {"compress": compress}), [step])
    assert len(bases(site, "lustre")) == 1
    assert_has(site, saved, 2, [1])
    site.cli("verify")


@pytest.mark.parametrize("compress", BOTH_FORMS)
def test_a_second_checkpoint_on_s3_neither_sends_nor_fetches_the_base(site, s3, proxy, compress):
    archive = s3.tier(endpoint_url=proxy.endpoint, compress=compress)
    policy = site.policy(INCREMENTAL, lustre={}, archive=archive | NIGHTLY)
    saved = train(policy, [1])
    site.cli("archive")
    saved |= train(policy, [2])
    proxy.seen.clear()
    (planned,), (reported,) = copied(site.json("archive", "--dry-run")), copied(site.json("archive"))
    sent = sum(int(each.headers["content-length"]) for each in requests(proxy, "PUT", "/part-"))
    assert planned == reported and (sent == reported if compress == "none" else sent < reported < 1.3e6)
    assert not requests(proxy, "PUT", "/base-")
    fetched = [each.path for each in requests(proxy, "GET", "/base-", "/part-")]
    assert all("/indexes/" in path for path in fetched) and len(requests(proxy, "HEAD", "/base-")) <= 2
    site.wipe("lustre")
    assert_has(site, saved, 2)


@pytest.mark.long
@pytest.mark.moto(reason="MinIO has no Glacier")
@pytest.mark.parametrize("compress", BOTH_FORMS)
def test_a_frozen_base_is_shared_and_aged_untouched_and_a_thaw_covers_what_is_read(site, s3, proxy, compress):
    archive = s3.tier(endpoint_url=proxy.endpoint, compress=compress, storage_class="GLACIER")
    policy = site.policy(INCREMENTAL, lustre=LAST, archive=archive | AGEING | NIGHTLY)
    saved = train(policy, [1])
    site.cli("archive")
    saved |= train(policy, [2])
    proxy.seen.clear()
    said = site.cli("archive").stderr
    assert said.count("minimum storage time") == 1 and "deleting step-00000001" in said
    assert not requests(proxy, "PUT", "/base-") + requests(proxy, "POST", "?restore")
    assert not [
        each for method in ("GET", "PUT") for each in requests(proxy, method, "-00000001-", ".safetensors")
    ]
    site.wipe("lustre")
    site.cli("export", 1, "--to", site.folder / "out", "--wait")
    thawed = {each.path.split("/")[4].partition("-g")[0] for each in requests(proxy, "POST", "?restore")}
    assert {name[:5] if name.startswith("base") else name for name in thawed} == {"base-", "weights-00000001"}


@pytest.mark.moto(reason="MinIO has no Glacier")
def test_promoting_to_a_tier_that_has_the_base_leaves_the_base_frozen(site, s3, proxy):
    archive = s3.tier(endpoint_url=proxy.endpoint, storage_class="GLACIER")
    saved = train(site.policy(INCREMENTAL, lustre=LAST, archive=archive), [1, 2])
    site.cli("promote", 1, "--to", "lustre", "--wait")
    assert requests(proxy, "POST", "?restore") and not requests(proxy, "POST", "?restore", "/base-")
    assert_has(site, saved, 1)


@pytest.mark.long
@pytest.mark.moto(reason="MinIO has no Glacier")
def test_the_early_deletion_of_each_component_is_warned_of(site, s3):
    archive = s3.tier(storage_class="GLACIER") | NIGHTLY | LAST | {"keep_weights": {"last": 1}}
    policy = site.policy(INCREMENTAL, lustre=LAST, archive=archive)
    train(policy, [1])
    site.cli("archive")
    train(policy, [2], before_save=lambda step, state: state["model"]["base"].weight.add_(1))
    said = site.cli("archive").stderr + site.cli("archive").stderr
    assert all(f"deleting {name}" in said for name in ("step-00000001", "weights-00000001", "base-"))


def test_a_base_that_lustre_has_released_is_neither_written_nor_restored(site, monkeypatch):
    (lfs := Lfs(site.folder / "bin")).install()
    monkeypatch.setenv("PATH", f"{lfs.folder}:{os.environ['PATH']}")
    policy = site.policy(INCREMENTAL, nvme={}, lustre={"driver": "lustre"} | NIGHTLY)
    train(policy, [1])
    site.cli("archive")
    lfs.release(part := bases(site, "lustre")[0] / "part-00000.safetensors")
    inode = part.stat().st_ino
    train(policy, [2])
    site.cli("archive")
    assert site.steps("lustre") == [1, 2] and part.stat().st_ino == inode and not lfs.calls("hsm_restore")


@pytest.mark.parametrize(
    "at_once", [True, pytest.param(False, marks=pytest.mark.long)], ids=["at once", "in turn"]
)
@pytest.mark.parametrize("rules", [{}, {"keep_weights": {"last": 3}}], ids=["whole", "weights"])
def test_tasks_divide_copies_that_share_a_base(site, rules, at_once):
    policy = site.policy(INCREMENTAL, lustre=LAST, archive=NIGHTLY | rules | {"faulty": True})
    saved, sizes = {}, []
    writes = site.fault("archive", "note", "write", "*/part-*")
    for step in (1, 2):
        saved |= train(policy, [step])
        tasks = []
        for number in range(2):
            tasks.append(site.start("archive", "--json", "--task", f"{number}/2", stdout=subprocess.PIPE))
            if not at_once:
                tasks[-1].wait(60)
        reports = [json.loads(task.communicate(timeout=60)[0]) for task in tasks]
        assert [task.returncode for task in tasks] == [0, 0]
        sizes.append(max(size for report in reports for size in copied(report)))
    assert len({call.name for call in writes.calls}) == len(writes.calls)
    assert sum(sizes) == bytes_on(site, "archive") == listing_of(site, "archive").used
    assert (site.steps("archive"), steps_of_weights(site, "archive")) == (
        ([], [1, 2]) if rules else ([1, 2], [])
    )
    assert not [*site.folder.glob("*/run/leases/*_archive_*"), *site.root("archive").glob("run/*/notes")]
    site.cli("verify")


@pytest.mark.parametrize("task", [[], ["--dry-run"]], ids=["real", "dry"])
def test_one_night_with_several_checkpoints_counts_the_base_once(site, task):
    train(site.policy(INCREMENTAL, lustre={}, archive=NIGHTLY), [1, 2, 3])
    assert sum(copied(site.json("archive", *task))) == bytes_on(site, "lustre")


def test_receipts_of_weights_let_training_delete_its_own(site):
    archive = NIGHTLY | {"training_access": False, "keep_weights": {"last": 9}}
    policy = site.policy(INCREMENTAL, lustre=LAST, archive=archive)
    train(policy, [1, 2])
    assert steps_of_weights(site, "lustre") == [1, 2]
    site.cli("archive")
    train(policy, [3])
    assert (steps_of_weights(site, "archive"), steps_of_weights(site, "lustre")) == ([1, 2], [3])
