"""`tierctl bench`, and the files that commands write."""

import pytest

import tierctl
from support.commands import tree
from support.s3 import MINIO
from support.training import filled

pytestmark = pytest.mark.slow


def test_each_tier_is_measured_and_left_as_it_was(site, s3):
    archive = s3.tier(storage_class=None if MINIO else "GLACIER", compress="zstd")
    site.policy(host={"capacity": "8MB"}, nvme={}, archive=archive)
    tiers = site.json("bench", "--size", "20MB")["tiers"]
    assert [(tier["name"], tier["bytes"]) for tier in tiers] == [
        ("host", 2e6),
        ("nvme", 20e6),
        ("archive", 20e6),
    ]
    assert all(tier[key] > 0 for tier in tiers for key in ("write_rate", "read_rate", "seal_seconds"))
    assert not s3.keys(archive) and not list(site.root("host").iterdir()) + list(site.root("nvme").iterdir())


@pytest.mark.parametrize("command", [["bench"], ["status", "--prometheus"], ["report"]])
def test_a_result_replaces_its_own_kind_of_file_and_no_other(site, command):
    policy = site.policy(nvme={"capacity": "1MB"}).read_text()
    assert "name another file" in site.cli(*command, "--to", "run.yaml", status=2).stderr
    assert site.policy_file.read_text() == policy
    for _ in range(2):
        site.cli(*command, "--to", "result")


def test_a_tier_that_fails_stops_neither_the_others_nor_a_job(site):
    with tierctl.Checkpointer(site.policy(nvme={"faulty": True}, lustre={})) as ckpt:
        ckpt.save(1, filled(1)).wait()
        copies = [tree(copy) for tier in ("nvme", "lustre") for copy in site.copies(tier)]
        with site.fault("nvme", "Full", "write", "*.safetensors"):
            nvme, lustre = site.json("bench", "--size", "1MB", status=1)["tiers"]
        assert '"nvme"' in nvme["error"] and not nvme["write_rate"] and lustre["read_rate"]
        assert [
            tree(copy) for tier in ("nvme", "lustre") for copy in site.root(tier).glob("run/step-*")
        ] == copies
        ckpt.save(2, filled(2))
    assert site.steps("lustre") == [1, 2]
