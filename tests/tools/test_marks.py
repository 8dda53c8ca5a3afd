"""`tierctl pin`, `unpin`, `annotate` and `rollback`."""

import pytest
import torch

import tierctl
from support.commands import import_step, listed, on_terminal, restored_step, save_steps, stored
from support.training import filled
from support.waiting import wait_for

LAST = {"keep": {"last": 1}}


def test_a_pin_goes_to_the_last_tier_and_stays_until_it_is_unpinned(site):
    site.policy(lustre=LAST, archive=LAST | {"promote": "nightly"})
    for step in (1, 2):
        import_step(site, step)
    assert "tierctl archive" in site.cli("pin", 1, "release 1").stdout
    site.cli("prune")
    site.cli("archive")
    assert listed(site) == {2: ["lustre", "archive"], 1: ["archive"]}
    assert site.json("show", "release 1")["step"] == 1

    site.wipe("lustre")
    site.cli("prune")
    assert site.steps("archive") == [1, 2]
    site.cli("unpin", "release 1")
    site.cli("prune")
    assert site.steps("archive") == [2]


def test_a_running_job_honours_a_pin_from_the_command(site):
    site.policy(host={}, nvme=LAST, lustre=LAST)
    with tierctl.Checkpointer(site.policy_file) as ckpt:
        ckpt.save(1, filled(1)).wait()
        site.cli("pin", "latest", "v1")
        for step in (2, 3):
            ckpt.save(step, filled(step)).wait()
    assert site.steps("lustre") == [1, 3] and restored_step(site, "v1") == 1


def test_a_pin_that_races_a_prune_either_holds_or_fails(site):
    site.policy(lustre=LAST | {"faulty": True})
    for step in (1, 2):
        import_step(site, step)
    with site.fault("lustre", "hang", on="delete", name="*/manifest.json") as fault:
        pruning = site.start("prune")
        fault.wait_until_hit()
        pinning = site.start("pin", 1, "late")
        wait_for(lambda: list(site.root("lustre").glob("run/leases/*_read_*")), "the pin's lease")
    assert (pruning.wait(), pinning.wait()) == (0, 3)

    import_step(site, 3)
    with site.fault("lustre", "hang", on="write", name="*_delete_*") as fault:
        pruning = site.start("prune")
        fault.wait_until_hit()
        site.cli("pin", 2, "early")
    assert pruning.wait() == 0 and site.steps("lustre") == [2, 3]


def test_a_label_is_neither_moved_nor_mistaken_for_another_name(site):
    site.policy(lustre={})
    for step in (1, 2):
        import_step(site, step)
    site.cli("pin", 1, "v1")
    before = stored(site)
    assert "already" in site.cli("pin", 1, "v1").stdout
    assert "unpin it first" in site.cli("pin", 2, "v1", status=1).stderr
    for label in ("latest", "500", "", "a\nb"):
        site.cli("pin", 2, label, status=2)
    assert 'did you mean "v1"' in site.cli("unpin", "V1", status=3).stderr
    assert stored(site) == before


def test_a_label_on_two_forms_of_a_step_can_be_taken_from_one(site):
    site.policy(lustre=LAST)
    save_steps(site, [1])
    site.cli("pin", 1, "start")
    for _ in range(2):
        with tierctl.Checkpointer(site.policy_file) as ckpt:
            ckpt.restore(state := filled(0), 1)
            ckpt.save(2, state, pin="v2")
    earlier, later = sorted(entry["id"] for entry in site.json("ls") if entry["step"] == 2)
    save_steps(site, [3], resume=True)
    assert f"{earlier}, {later}" in site.cli("unpin", "v2", "--only", 2, status=3).stderr
    assert f"--only {earlier}" in site.cli("rm", earlier, "--yes", status=1).stderr
    site.cli("unpin", "v2", "--only", earlier)
    site.cli("prune")
    assert {entry["id"]: entry["pins"] for entry in site.json("ls") if entry["step"] == 2} == {later: ["v2"]}


@pytest.mark.parametrize("pair", ["loss", "=1", "loss=", "loss=good", "a\nb=1"])
def test_a_metric_is_a_name_and_a_number(site, pair):
    site.policy(lustre={})
    assert "metric" in site.cli("annotate", 1, "good=1", pair, status=2).stderr


def test_training_after_a_rollback_writes_the_steps_again(site):
    site.policy(save={"every": "10 steps"}, host={}, nvme={}, lustre={})
    save_steps(site, range(10, 101, 10))
    assert len(site.json("rollback", 40)["abandoned"]) == 6
    with tierctl.Checkpointer(site.policy_file) as ckpt:
        for step in range(ckpt.restore(filled(0)).step + 1, 71):
            if ckpt.due(step):
                ckpt.save(step, filled(-step))
    assert [entry["step"] for entry in site.json("ls") if entry["live"]] == [70, 60, 50, 40, 30, 20, 10]
    assert [tierctl.load(site.policy_file, name)["step"] for name in ("latest", 60, 50)] == [-70, -60, -50]


def test_a_step_saved_again_comes_back_new_from_every_tier(site, s3):
    site.policy(host={}, nvme={}, lustre={}, archive=s3.tier())
    with tierctl.Checkpointer(site.policy_file) as ckpt:
        ckpt.save(20, filled(1)).wait()
        ckpt.save(20, filled(2)).wait()
        for tier in ("host", "nvme", "lustre", "archive"):
            site.cli("restore", 20, "--from", tier, "--to", f"from-{tier}")
            assert torch.equal(tierctl.load(site.folder / f"from-{tier}")["weights"], filled(2)["weights"])


def test_the_fallback_after_a_rollback_is_never_an_abandoned_checkpoint(site, caplog):
    keep = {"keep": {"last": 2}}
    site.policy(nvme=keep, lustre=keep)
    save_steps(site, [100, 5000])
    site.cli("pin", 100, "good")
    site.cli("pin", 5000, "kept although abandoned")
    site.cli("rollback", "good")
    save_steps(site, [200, 300], resume=True)
    site.cli("prune")
    for tier in ("nvme", "lustre"):
        site.flip(tier, 300)
    assert site.steps("lustre") == [100, 200, 300, 5000]
    assert restored_step(site) == 200 and "using step 200" in caplog.text


def test_a_rollback_deletes_nothing_and_can_be_undone(site):
    site.policy(lustre={})
    save_steps(site, [1, 2, 3])
    site.cli("rollback", 1)
    assert restored_step(site) == 1 and "3 (abandoned)" in site.cli("ls").stdout
    site.cli("rollback", 3)
    assert restored_step(site) == 3 and all(entry["live"] for entry in site.json("ls"))


def test_a_rollback_stops_the_running_job_from_saving(site):
    site.policy(host={}, lustre={})
    with pytest.raises(tierctl.Replaced, match="rollback"), tierctl.Checkpointer(site.policy_file) as ckpt:
        for step in (1, 2):
            ckpt.save(step, filled(step)).wait()
        site.cli("rollback", 1)
        for step in range(3, 1000):
            ckpt.save(step, filled(step))
    assert restored_step(site) == 1


@pytest.mark.parametrize(("command", "step"), [("rollback", 1), ("rm", 2)])
def test_a_terminal_is_asked_first(site, command, step):
    site.policy(lustre={})
    for saved in (1, 2):
        import_step(site, saved)
    before = stored(site)
    for answer in ("n\n", "\n", "\x04"):
        status, shown = on_terminal(site, command, step, typing=answer)
        assert status == 1 and "[y/N]" in shown and stored(site) == before
    assert on_terminal(site, command, step, typing="y\n")[0] == 0
    assert site.json("show")["step"] == 1
    status, shown = on_terminal(site, command, 1, "--yes")
    assert status == 0 and "[y/N]" not in shown
