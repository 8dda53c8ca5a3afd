"""moto freezes objects as Glacier does, and thaws them at once; the proxy makes that take its time."""

import subprocess

import pytest

import tierctl
from support.commands import listed, restored_step, save_steps
from support.proxy import Proxy
from support.s3 import MINIO
from support.waiting import wait_for

pytestmark = pytest.mark.skipif(bool(MINIO), reason="MinIO has no Glacier")


class Glacier:
    def __init__(self):
        self.thaws = []
        self.is_slow = True

    def __call__(self, exchange):
        if exchange.method == "POST" and "?restore" in exchange.path:
            self.thaws.append(exchange.path)
            exchange.refusal = (409, "RestoreAlreadyInProgress") if self.is_slow else None


@pytest.fixture
def glacier(site, s3):
    """Steps 1 and 2 are in it, and on the disk."""
    with Proxy(s3.endpoint) as proxy:
        proxy.meddle = Glacier()
        tier = s3.tier(storage_class="GLACIER", promote="nightly", endpoint_url=proxy.endpoint)
        proxy.meddle.tier = tier
        site.policy(nvme={}, archive=tier)
        save_steps(site, [1, 2])
        assert "before it could be read back" in site.cli("archive").stderr  # moto compares no checksum.
        yield proxy.meddle


@pytest.mark.parametrize("command", [["restore", "--to", "out"], ["promote", "2", "--to", "nvme"]])
def test_a_command_starts_the_thaw_says_how_long_it_takes_and_succeeds_later(site, glacier, command):
    site.cli("rm", "2", "--from", "nvme")
    said = site.cli(*command, status=75).stderr
    assert 'step 2 is frozen on tier "archive"' in said and "3 h to 5 h" in said and "--wait" in said
    assert glacier.thaws and all("step-00000002" in p and ".safetensors" in p for p in glacier.thaws)
    assert not (site.folder / "out").exists() and listed(site)[2] == ["archive"]

    glacier.thaws.clear()
    with subprocess.Popen(site.command(*command, "--wait"), cwd=site.folder) as waiting:
        wait_for(lambda: len(glacier.thaws) >= 2, "a second look at the thaw")
        glacier.is_slow = False
    assert waiting.returncode == 0
    assert tierctl.load(site.folder / "out" if "out" in command else site.copies("nvme", 2)[0])["step"] == 2


def test_training_passes_over_a_frozen_checkpoint_only_if_its_warm_copy_is_damaged(site, glacier, caplog):
    site.flip("nvme", 2)
    assert restored_step(site) == 1
    assert "using step 1" in caplog.text and not glacier.thaws
    site.cli("rm", "2", "--from", "nvme")
    with pytest.raises(tierctl.Frozen, match=r"step 2 is frozen .* under way"):
        restored_step(site)
    assert glacier.thaws


def test_verify_thaws_only_if_asked_to_and_reports_stay_whole(site, glacier):
    site.wipe("nvme")
    assert [finding["state"] for finding in site.json("verify", status=75)["findings"]] == ["frozen"] * 2
    assert site.json("show")["tensors"] and not glacier.thaws
    glacier.is_slow = False
    site.cli("verify", "--thaw", status=75)
    site.cli("verify")


def test_prune_tells_of_the_minimum_storage_time_and_spares_a_copy_that_is_thawing(site, glacier):
    site.policy(nvme={"keep": {"last": 1}}, archive=glacier.tier | {"keep": {"last": 1}})
    said = site.cli("prune", "--dry-run").stderr
    assert said.count("minimum storage time of 90 d") == 1 and '"archive"' in said
    site.cli("restore", "1", "--from", "archive", "--to", "out", status=75)
    site.cli("prune")
    assert listed(site)[1] == ["archive"]
    assert "minimum storage time" in site.cli("rm", "1").stderr
