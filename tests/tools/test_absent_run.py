"""A command does not report success for a run that does not exist."""

import os

from support.commands import import_step


def test_a_mistyped_url_fails_as_a_mistyped_folder_does(site, s3):
    tier = s3.tier()
    site.policy(archive=tier)
    import_step(site, 1)
    options = {"policy": False, "env": os.environ | {"AWS_ENDPOINT_URL": s3.endpoint}}
    site.cli("-c", f"{tier['path']}/run", "verify", **options)
    for command in ("verify", "ls", "status", "log", "prune", "clean", "promote"):
        done = site.cli("-c", f"{tier['path']}/rnu", command, status=3, **options)
        assert "rnu holds no checkpoints" in done.stderr


def test_a_run_that_has_stored_nothing_fails_verify_and_only_warns_the_scheduled_commands(site):
    site.policy(nvme={}, lustre={}, archive={"promote": "nightly"})
    for command, status in {"verify": 3, "prune": 0, "promote": 0, "archive": 0}.items():
        assert site.cli(command, status=status).stderr.count(str(site.root("lustre") / "run")) == 1
    for command in ("ls", "clean", "check"):
        site.cli(command)
    import_step(site, 1)
    site.cli("rm", 1)
    assert "nothing to verify" in site.cli("verify").stdout
