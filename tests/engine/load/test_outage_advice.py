"""What a job says and does around an outage, and that following its advice costs no work."""

import pytest

import tierctl
from support.commands import restored_step, save_steps
from support.training import filled

LAST = {"keep": {"last": 1}}


def test_a_restore_from_below_an_empty_home_tier_says_that_later_work_may_be_hidden(site, caplog):
    site.policy(host={}, lustre=LAST, archive={"promote": "nightly"})
    save_steps(site, [100])
    site.cli("archive")
    assert restored_step(site) == 100 and not caplog.text

    site.wipe("host", "lustre")
    assert restored_step(site, 100) == 100 and not caplog.text
    assert restored_step(site) == 100
    (warning,) = caplog.messages
    assert f"{site.root('lustre')}/run" in warning and "not mounted" in warning


def test_giving_up_unseen_checkpoints_does_not_stop_the_running_job(site):
    site.policy(nvme=LAST, lustre={"faulty": True, **LAST})
    with tierctl.Checkpointer(site.policy_file) as ckpt:
        ckpt.save(1, filled(1), pin="old").wait()
        ckpt.save(500, filled(500)).wait()
    site.wipe("nvme")
    with tierctl.Checkpointer(site.policy_file) as ckpt:
        with site.fault("lustre", "Unreachable", "read", "*/step-00000500-*/part-*"):
            assert ckpt.restore(filled(0)).step == 1
        ckpt.save(2, filled(2)).wait()
        assert "tierctl rollback latest" in site.cli("status", status=1).stderr
        assert len(site.json("rollback", "latest", "--yes")["abandoned"]) == 1
        site.cli("status")
        ckpt.save(3, filled(3)).wait()
    assert site.steps("lustre") == [1, 3]

    site.cli("rollback", "latest", "--yes")
    assert site.json("status")["job"] == "rolled back"


@pytest.mark.slow
def test_wait_and_close_do_not_wait_for_a_hung_nightly_tier(site, monkeypatch):
    monkeypatch.setattr("tierctl.engine.save.generation.LISTING_TIMEOUT", 1.0)
    archive = {"promote": "nightly", "faulty": True, "timeout": "1h"}
    site.policy({"timeout": "30s"}, nvme=LAST, lustre=LAST, archive=archive)
    with site.fault("archive", "hang"):
        with tierctl.Checkpointer(site.policy_file) as ckpt:
            ckpt.save(1, filled(1))
            ckpt.wait(timeout=30)
            ckpt.save(2, filled(2))
        site.wait_for_processes()
    assert site.steps("nvme") == [2] and 2 in site.steps("lustre")


def test_a_run_on_one_disk_is_warned_of_changed_keep_rules(site, caplog):
    site.policy(host={}, nvme={"keep": {"last": 3}})
    save_steps(site, [1, 2, 3])
    assert restored_step(site) == 3 and not caplog.text

    site.policy(host={}, nvme=LAST)
    save_steps(site, [4], resume=True)
    assert restored_step(site) == 4
    (warning,) = caplog.messages
    assert 'deletes steps 1, 2 from "nvme"' in warning
