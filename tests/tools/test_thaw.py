"""moto freezes objects as Glacier does, and thaws them at once; the proxy makes that take its time."""

import pytest

import tierctl
from support.commands import import_step, listed, restored_step, save_steps, stored
from support.proxy import Proxy, override_exchanges
from support.waiting import wait_for
from tierctl.engine.storage.locate import open_run

pytestmark = [pytest.mark.slow, pytest.mark.moto(reason="MinIO has no Glacier")]


class Glacier:
    """Records the requests to thaw, and while `is_slow` answers that they are still under way."""

    def __init__(self):
        self.thaws = []
        self.is_slow = True

    def __call__(self, exchange):
        if exchange.method == "POST" and "?restore" in exchange.path:
            self.thaws.append(exchange.path)
            exchange.refusal = (409, "RestoreAlreadyInProgress") if self.is_slow else None


@pytest.fixture
def glacier(site, s3):
    """A frozen archive tier. Steps 1 and 2 are on it, and on nvme."""
    with Proxy(s3.endpoint) as proxy:
        proxy.on_request = Glacier()
        tier = s3.tier(storage_class="GLACIER", promote="nightly", endpoint_url=proxy.endpoint)
        proxy.on_request.tier = tier
        site.policy(nvme={}, archive=tier)
        save_steps(site, [1, 2])
        assert site.cli("archive").stderr == ""  # moto's ETags verify what cannot be read back.
        yield proxy.on_request


@pytest.mark.parametrize("command", [["restore", "--to", "out"], ["promote", "2", "--to", "nvme"]])
def test_a_command_starts_the_thaw_says_how_long_it_takes_and_succeeds_later(site, glacier, command):
    site.cli("rm", "2", "--from", "nvme")
    said = site.cli(*command, status=75).stderr
    assert 'step 2 is frozen on tier "archive"' in said and "3 h to 5 h" in said and "--wait" in said
    assert glacier.thaws and all("step-00000002" in p and ".safetensors" in p for p in glacier.thaws)
    assert not (site.folder / "out").exists() and listed(site)[2] == ["archive"]

    glacier.thaws.clear()
    with site.start(*command, "--wait", cwd=site.folder) as waiting:
        wait_for(lambda: len(glacier.thaws) >= 2, "a second poll of the thaw")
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


def test_restore_thaws_the_latest_though_an_older_checkpoint_is_warm(site, glacier):
    site.flip("nvme", 2)
    assert "step 2 is frozen" in site.cli("restore", "--to", "out", status=75).stderr
    assert glacier.thaws and not (site.folder / "out").exists()


def test_a_repair_from_a_frozen_copy_starts_its_thaw(site, glacier):
    site.flip("nvme", 2)
    assert "a thaw would be needed" in site.cli("verify", "2", "--repair", "--dry-run", status=1).stderr
    assert not glacier.thaws
    done = site.cli("verify", "2", "--repair", status=75)
    assert "3 h to 5 h" in done.stdout and "only a frozen copy can repair" in done.stderr and glacier.thaws
    glacier.is_slow = False
    site.cli("promote", "2", "--to", "nvme", "--wait")
    site.cli("verify", "2")


def test_a_damaged_copy_is_repaired_though_it_is_frozen(site, glacier):
    open_run(site.policy_file).tiers["archive"].note_damage(site.copies("nvme", 2)[0].name)
    findings = site.json("verify", "2", "--repair")["findings"]
    assert [finding["state"] for finding in findings] == ["ok", "repaired"]
    assert site.cli("ls").stderr == "" and not glacier.thaws


def put_below(site, glacier, promote):
    """A tier that wants step 2, which is then only in the glacier."""
    site.wipe("nvme")
    site.policy(archive=glacier.tier, lustre={"promote": promote, "keep": {"last": 1}})


def test_a_bare_promote_thaws_its_only_source(site, glacier):
    put_below(site, glacier, "auto")
    done = site.cli("promote", "--json", status=75)
    assert "3 h to 5 h" in done.stderr and "--wait" in done.stderr and '"failures": []' in done.stdout
    assert glacier.thaws and site.steps("lustre") == []
    glacier.is_slow = False
    site.cli("promote", "--wait")
    assert site.steps("lustre") == [2]


def test_archive_starts_no_thaw_and_names_the_command_that_does(site, glacier):
    put_below(site, glacier, "nightly")
    remedy = site.cli("archive", status=1).stderr.partition("run: tierctl ")[2].splitlines()[0]
    assert not glacier.thaws
    glacier.is_slow = False
    site.cli(*remedy.split(), "--wait")
    site.cli("archive")
    assert site.steps("lustre") == [2]


@pytest.mark.parametrize("command", [["restore", "--to", "out"], ["promote", "--to", "lustre"], ["promote"]])
def test_a_dry_run_says_that_a_thaw_would_be_needed(site, glacier, command):
    site.policy(nvme={}, archive=glacier.tier, lustre={})
    assert "thaw" not in site.cli(*command, "--dry-run").stderr
    put_below(site, glacier, "auto")
    before, said = stored(site), site.cli(*command, "--dry-run").stderr
    assert 'step 2 is frozen on tier "archive", so a thaw would be needed' in said
    assert not glacier.thaws and stored(site) == before


@pytest.fixture
def careless(s3):
    """A store that compares no checksum, and whose ETags say nothing."""
    with Proxy(s3.endpoint) as proxy:
        proxy.on_request = override_exchanges(
            lambda exchange: exchange.method == "PUT", added_headers={"etag": "opaque"}
        )
        yield proxy


def test_no_data_is_sent_to_freeze_unchecked(site, s3, careless):
    tier = s3.tier(storage_class="GLACIER", promote="nightly", endpoint_url=careless.endpoint)
    site.policy(lustre={}, archive=tier)
    import_step(site, 1)
    assert "remove storage_class" in site.json("check", status=1)["tiers"][1]["error"]
    assert "remove storage_class" in site.cli("archive", status=1).stderr
    assert listed(site) == {1: ["lustre"]} and not any(e.puts("/weights") for e in careless.seen)


def test_a_job_seals_nothing_that_freezes_unchecked(site, s3, careless):
    site.policy(nvme={}, archive=s3.tier(storage_class="GLACIER", endpoint_url=careless.endpoint))
    with (
        pytest.raises(tierctl.SaveFailed, match="remove storage_class"),
        tierctl.Checkpointer(site.policy_file) as ckpt,
    ):
        ckpt.save(1, {"step": 1})
    assert listed(site) == {1: ["nvme"]}


def test_an_unchecked_copy_that_freezes_unforeseen_is_not_sealed(site, s3, careless):
    def freeze(exchange, be_careless=careless.on_request):
        be_careless(exchange)
        if exchange.method == "GET" and "/weights" in exchange.path:
            exchange.refusal = (403, "InvalidObjectState")

    tier = s3.tier(promote="nightly", endpoint_url=careless.endpoint)
    site.policy(lustre={}, archive=tier)
    import_step(site, 1)
    careless.on_request = freeze
    assert "a class that can be read at once" in site.cli("archive", status=1).stderr
    assert listed(site) == {1: ["lustre"]} and not any("/weights" in key for key in s3.keys(tier))
