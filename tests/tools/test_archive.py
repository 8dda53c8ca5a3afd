import os

import tierctl
from support.commands import import_step, listed, save_steps
from support.training import filled
from support.waiting import wait_for

NIGHTLY = {"promote": "nightly", "keep": {"daily": 30}}


def import_days(site, days):
    for day in days:
        for hour in (10, 20):
            import_step(site, 100 * day + hour, "--time", f"2026-05-{day:02}T{hour}:00Z")


def test_missed_nights_are_caught_up_with_one_upload_a_day(site, s3):
    site.policy(lustre={"keep": {"last": 1}}, archive=s3.tier(**NIGHTLY))
    import_days(site, [1, 2, 3])
    site.cli("prune")
    assert site.steps("lustre") == [120, 220, 320]
    [report] = site.json("archive")
    assert sorted(a["step"] for a in report["actions"] if a["action"] == "copy") == [120, 220, 320]
    assert listed(site) == {320: ["lustre", "archive"], 220: ["archive"], 120: ["archive"]}
    assert site.json("archive")[0]["actions"] == []


def test_it_goes_on_past_a_policy_that_fails_and_says_so(site):
    files = []
    for run, archive in (("down", {"path": str(site.folder / "no/mount")}), ("up", {})):
        site.policy(run=run, lustre={}, archive=NIGHTLY | archive)
        import_step(site, 1)
        files.append(site.policy_file.rename(site.folder / f"{run}.yaml").name)
    done = site.cli("archive", "absent.yaml", *files, policy=False, status=1)
    assert [line.split()[-1] for line in done.stdout.splitlines()[-3:]] == ["FAILED", "FAILED", "ok"]
    assert "absent.yaml" in done.stderr and "mount it" in done.stderr
    assert site.steps("archive") == [1] and site.steps("lustre") == [1, 1]


def test_two_at_once_upload_once(site):
    site.policy(lustre={"keep": {"last": 1}}, archive=NIGHTLY | {"faulty": True})
    import_days(site, [1, 2])
    with site.fault("archive", "hang", on="block", name="*/weights") as fault:
        first = site.start("archive")
        fault.wait_until_hit()
        second = site.start("archive")
        wait_for(lambda: len(list(site.root("archive").glob("run/leases/*_write_*"))) == 2, "both to arrive")
    assert (first.wait(), second.wait()) == (0, 0)
    assert listed(site) == {220: ["lustre", "archive"], 120: ["archive"]}
    site.cli("verify")


def test_it_is_safe_beside_a_running_trainer(site):
    last = {"keep": {"last": 1}}
    site.policy(host={}, nvme=last, lustre=last, archive=last | {"promote": "nightly"})
    step = 0
    with tierctl.Checkpointer(site.policy_file) as ckpt:
        for _ in range(3):
            job = site.start("archive")
            while job.poll() is None:
                step += 1
                ckpt.save(step, filled(step)).wait()
            assert job.returncode == 0
    assert site.steps("archive")
    site.cli("archive")
    assert listed(site) == {step: ["nvme", "lustre", "archive"]}
    site.cli("verify")


def test_a_killed_job_leaves_no_copy_and_the_next_night_makes_it(site):
    site.policy(lustre={}, archive=NIGHTLY | {"faulty": True})
    import_step(site, 1)
    with site.fault("archive", "hang", on="block", name="*/weights") as fault:
        job = site.start("archive")
        fault.wait_until_hit()
        job.kill()
        job.wait()
    assert listed(site) == {1: ["lustre"]}
    site.cli("archive")
    site.cli("verify", 1, "--from", "archive")
    assert not list(site.root("archive").rglob("*.tmp"))


def test_the_archive_can_be_read_when_all_else_is_gone(site):
    site.policy(lustre={}, archive=NIGHTLY)
    save_steps(site, [1])
    site.cli("pin", 1, "v1")
    site.cli("archive")
    policy = tierctl.load_policy(site.policy_file)
    site.policy_file.unlink()
    site.wipe("lustre")
    folder = site.root("archive") / "run"
    assert tierctl.load_policy(folder / "policy.yaml") == policy
    for source in (folder, folder / "policy.yaml"):
        assert site.json("ls", "-c", source, policy=False)[0]["pins"] == ["v1"]
        assert tierctl.load(source, "v1")["step"] == 1


def test_training_learns_of_an_archive_that_it_cannot_reach(site):
    closed = NIGHTLY | {"training_access": False, "faulty": True}
    site.policy(lustre={"keep": {"last": 1}}, archive=closed)
    save_steps(site, [1])
    site.cli("archive")
    with site.fault("archive", "Denied") as fault:
        with tierctl.Checkpointer(site.policy_file) as ckpt:
            ckpt.restore(filled(0))
            ckpt.save(2, filled(2))
        assert site.steps("lustre") == [2] and not fault.was_hit


def test_the_stored_policy_follows_edits_and_opens_from_s3(site, s3):
    tier = s3.tier(promote="nightly")
    site.policy(lustre={}, archive=tier)
    import_step(site, 1)
    site.cli("archive")
    site.policy(lustre={"keep": {"last": 5}}, archive=tier)
    site.cli("archive")
    site.cli("import", "-c", site.root("lustre") / "run", "out/checkpoint-1", "--step", 2, policy=False)
    assert tierctl.load_policy(site.root("lustre") / "run/policy.yaml") == tierctl.load_policy(
        site.policy_file
    )
    environment = os.environ | {"AWS_ENDPOINT_URL": s3.endpoint}
    entries = site.json("ls", "-c", f"{tier['path']}/run/policy.yaml", policy=False, env=environment)
    assert entries[-1]["stays"]["lustre"] == ["last 5"]
