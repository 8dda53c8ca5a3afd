"""The commands that only inspect a run."""

from datetime import datetime, timedelta, timezone

import tierctl
from support.commands import import_step, save_steps
from support.training import filled, new_state, train


def hours_ago(hours):
    return ["--time", (datetime.now(timezone.utc) - timedelta(hours=hours)).isoformat()]


def test_ls_gives_the_newest_first(site):
    site.policy(nvme={"keep": {"last": 1}}, lustre={})
    assert "no checkpoints yet" in site.cli("ls").stdout
    save_steps(site, [9, 10], metrics=[{"loss": 0.5}, {"loss": float("nan")}])
    newest, older = site.json("ls")
    assert (newest["step"], newest["tiers"], newest["metrics"]) == (10, ["nvme", "lustre"], {"loss": None})
    assert (older["id"], older["pins"]) == (site.copies("lustre", 9)[0].name, [])
    assert older["bytes"] >= 4000 and datetime.fromisoformat(older["time"]) <= datetime.now(timezone.utc)


def test_show_gives_files_tensors_lineage_and_copies(site):
    site.policy(nvme={}, lustre={})
    state = new_state()
    for step in (1, 2):
        with tierctl.Checkpointer(site.policy_file) as ckpt:
            ckpt.restore(state)
            train(state)
            ckpt.save(step, state)
    shown = site.json("show")
    assert [(link["by"], link["step"]) for link in shown["lineage"]] == [("job", 1), ("job", 2)]
    assert [copy["path"] for copy in shown["copies"]] == [
        str(site.copies(t, 2)[0]) for t in ("nvme", "lustre")
    ]
    [file] = shown["files"]
    assert (site.copies("nvme", 2)[0] / file["name"]).stat().st_size == file["bytes"]
    assert {"name": "model.2.weight", "dtype": "float32", "shape": [1, 32]} in shown["tensors"]
    assert "model.2.weight" in site.cli("show").stdout


def test_show_says_where_the_copies_are_although_none_can_be_read(site):
    site.policy(lustre={})
    import_step(site, 1)
    site.flip("lustre", 1, "part-00000.json")
    assert str(site.copies("lustre")[0]) in site.cli("show", status=1).stdout


def test_status_gives_age_lag_and_the_last_error(site):
    site.policy(lustre={}, archive={"promote": "nightly", "faulty": True})
    import_step(site, 1, *hours_ago(5))
    site.cli("archive")
    import_step(site, 2, *hours_ago(2))
    with site.fault("archive", "Full", on="write", name="*/weights"):
        site.cli("archive", status=1)

    lustre, archive = site.json("status")["tiers"]
    assert (lustre["newest"]["step"], lustre["lag_seconds"], lustre["last_error"]) == (2, 0, None)
    assert [round(archive[key] / 3600) for key in ("age_seconds", "lag_seconds")] == [5, 3]
    assert archive["pending"] == 1 and 0 < archive["free"] <= archive["total"]
    assert "injected Full" in archive["last_error"]["message"] and not archive["last_error"]["recovered"]
    site.cli("archive")
    assert "(recovered)" in site.cli("status").stdout


def test_max_age_makes_status_a_health_check(site):
    site.policy(nvme={}, lustre={}, archive={"promote": "nightly", "faulty": True})
    assert "no checkpoint" in site.cli("status", "--max-age", "1h", status=1).stderr
    import_step(site, 1, *hours_ago(2))
    site.cli("status", "--max-age", "3h")
    assert "2 h old" in site.cli("status", "--max-age", "1h", status=1).stderr
    assert not site.json("status", "--max-age", "3h", "--max-age", "archive=1d", status=1)["healthy"]
    with site.fault("archive", "Unreachable"):
        site.cli("status", "--max-age", "3h", status=1)
        assert "unreachable now" in site.cli("status").stdout
    site.cli("status", "--max-age", "3", status=2)


def test_a_fresh_copy_on_the_node_alone_is_not_healthy(site):
    site.policy(nvme={})
    save_steps(site, [1])
    site.cli("status", "--max-age", "1h")
    site.policy(nvme={}, lustre={})
    site.cli("status", "--max-age", "1h", status=1)


def test_status_tells_a_running_job_from_a_finished_one(site):
    site.policy(lustre={})
    with tierctl.Checkpointer(site.policy_file) as ckpt:
        ckpt.save(1, filled(1)).wait()
        assert site.json("status")["job"] == "running"
    assert site.json("status")["job"] == "finished"


def test_the_log_has_every_copy_and_deletion_with_its_reason(site):
    site.policy(host={}, lustre={"keep": {"last": 1}})
    save_steps(site, [1, 2])
    site.cli("pin", 2, "v2")
    events = [(e["action"], e["step"], e["reason"]) for e in site.json("log", "--tier", "lustre")]
    assert events == [("copy", 1, "last 1"), ("copy", 2, "last 1"), ("delete", 1, "no rule keeps it")]
    assert {event["step"] for event in site.json("log", 1)} == {1}
    assert [event["action"] for event in site.json("log", "v2", "-n", 1)] == ["pin"]
