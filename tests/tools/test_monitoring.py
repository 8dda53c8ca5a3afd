"""`tierctl status --prometheus`, and the alerts and the dashboard that use its metrics."""

import configparser
import json
import os
import re
import shlex
import shutil
import subprocess
import time
from datetime import datetime, timedelta, timezone
from pathlib import Path

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from support.commands import import_step, save_steps
from support.drives import Drives
from support.prometheus import scraping
from support.ranks import node_policy, results_of
from support.waiting import wait_for
from tierctl.engine.operations.counters import Counters
from tierctl.engine.storage.journal import Event, Journal
from tierctl.engine.storage.locate import open_run
from tierctl.tools.metrics import HELP

pytestmark = pytest.mark.slow

ROOT = Path(__file__).resolve().parents[2]
MONITORING = ROOT / "configs" / "monitoring"
HOSTILE = "a\"} 1 #é{{x}}'<b>,$(ü)"
HOUR, DAY = timedelta(hours=1), timedelta(days=1)


@pytest.fixture(autouse=True)
def drives(site, monkeypatch):
    return Drives(site.folder, monkeypatch)


class Metrics:
    def __init__(self, text):
        self.samples = [
            sample for family in text_string_to_metric_families(text) for sample in family.samples
        ]

    def __call__(self, name, **labels):
        """Returns the value of the one sample with this name and these labels, or None."""
        found = [
            s.value
            for s in self.samples
            if s.name == f"tierctl_{name}" and labels.items() <= s.labels.items()
        ]
        assert len(found) <= 1
        return found[0] if found else None


def printed(site, *arguments, **options):
    return Metrics(site.cli("status", "--prometheus", *arguments, **options).stdout)


def written(site, *arguments, name="run.prom", **options):
    assert not site.cli("status", "--prometheus", "--to", name, *arguments, **options).stdout
    return Metrics((site.folder / name).read_text())


def record(site, *events):
    journal = Journal(open_run(site.policy_file))
    for event in events:
        journal.record(event)
    journal.flush(60)


def on(node):
    return {"env": os.environ | {"TIERCTL_NODE": node}}


def promtool(*arguments, **options):
    done = subprocess.run(["/usr/bin/promtool", *arguments], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_metrics_match_status(site):
    site.policy({"every": "10 steps"}, host={}, lustre={"keep": {"last": 1}, "rto": "1m"})
    save_steps(site, [1, 2])
    record(site, Event(action="drill", tier="lustre", seconds=3), Event(action="drill", error="it differs"))
    metrics, status = printed(site), site.json("status")
    lustre, log = status["tiers"][1], site.json("log", "--tier", "lustre")
    assert (
        metrics("job_state", state="finished") == 1 and metrics("latest_step") == metrics("saves_total") == 2
    )
    assert metrics("save_stall_seconds_total") > metrics("last_save_stall_seconds") > 0
    assert metrics("save_cost_seconds") == status["pacing"]["cost_seconds"]
    assert metrics("save_interval_seconds") > 0 and status["pacing"]["interval_seconds"] is None
    saved = datetime.fromisoformat(lustre["newest"]["time"]).timestamp()
    expected = {
        "tier_newest_timestamp_seconds": saved, "tier_used_bytes": lustre["bytes"], "tier_copies": 1,
        "copies_total": 2, "errors_total": 0, "tier_lag_seconds": 0,
        "drill_duration_seconds": 3, "drill_success": 1, "rto_seconds": 60,
        "copied_bytes_total": sum(event["bytes"] for event in log if event["action"] == "copy"),
    }  # fmt: skip
    assert {name: metrics(name, tier="lustre") for name in expected} == expected
    assert [
        s.value for s in metrics.samples if s.name == "tierctl_drill_success" and "tier" not in s.labels
    ] == [0]
    assert (lustre["last_drill"]["seconds"], status["last_drill"]["error"]) == (3, "it differs")
    assert re.search(r"3 s \(rto 60 s\)\n.*script: .*failed", site.cli("status").stdout)


def test_a_new_run_has_counters_at_zero_and_no_age(site):
    site.policy()
    metrics = written(site)
    assert (
        metrics("saves_total")
        == metrics("errors_total", tier="nvme")
        == metrics("tier_copies", tier="nvme")
        == 0
    )
    assert metrics("tier_newest_timestamp_seconds") is metrics("last_save_timestamp_seconds") is None
    assert time.time() >= metrics("status_timestamp_seconds") > 0 and not site.root("lustre").exists()


@pytest.mark.parametrize(
    ("effect", "name", "up"), [("Unreachable", "*", 0), ("hang", "*", 0), ("hang", "*journal*", 1)]
)
def test_counters_do_not_fall_while_home_is_down_or_hung(site, effect, name, up):
    site.policy(nvme={}, lustre={"faulty": True})
    import_step(site, 1)
    assert written(site)("copies_total", tier="lustre") == 1
    with site.fault("lustre", effect, name=name):
        metrics = written(site, "--timeout", "2s" if up else "0.5s")
        assert (metrics("tier_up", tier="lustre"), metrics("tier_copies", tier="lustre")) == (up, up or None)
        assert metrics("copies_total", tier="lustre") == 1
        assert printed(site, "--timeout", "0.2s")("copies_total", tier="lustre") is None
    import_step(site, 2)
    assert written(site)("copies_total", tier="lustre") == 2


def test_errors_and_damage_are_counted(site):
    site.policy(lustre={}, archive={"promote": "nightly", "faulty": True})
    import_step(site, 1)
    with site.fault("archive", "Full", on="write", name="*/weights"):
        site.cli("archive", status=1)
    record(site, Event(action="save", error="step 2 was sealed on no tier"))
    metrics = written(site, "--max-age", "archive=1h", status=1)
    assert metrics("errors_total", tier="archive") == metrics("tier_pending_copies", tier="archive") == 1
    assert metrics("failed_saves_total") == 1 and metrics("last_error_timestamp_seconds", tier="archive")
    site.flip("lustre", 1, "manifest.json", at=-5)
    assert written(site)("tier_damaged_copies", tier="lustre") == 1


def test_only_the_pages_that_may_have_grown_are_read_again(site):
    site.policy(lustre={"faulty": True})
    run, now = open_run(site.policy_file), datetime.now(timezone.utc)
    record(site, *[Event(action="save", tier="lustre", stall=1, time=now)] * 410)
    quiet = Journal(run)

    def fail():
        quiet.record(Event(action="copy", tier="lustre", error="full", time=now - 2 * DAY))
        quiet.flush(60)

    def look(counters, time):
        with site.fault("lustre", "note", on="read") as reads:
            counters = counters.updated(run, ["lustre"], time, None)
        return counters, (
            len({call.name for call in reads.calls}),
            counters.of("").saves,
            counters.of("lustre").errors,
        )

    fail()
    counters, seen = look(Counters.empty(run), now)
    assert seen == (4, 410, 1) and len(counters.recent) < 100
    fail()
    counters, seen = look(counters, now)
    assert seen == (1, 410, 1)
    assert look(counters, now + HOUR)[1] == (2, 410, 2)


def test_stored_counters_are_used_unless_they_are_damaged_or_another_runs(site):
    site.policy(lustre={})
    import_step(site, 1)
    written(site)
    (site.folder / "run.ledger").write_text("{")
    assert "read again" in site.cli("status", "--prometheus", "--to", "run.prom").stderr
    shutil.rmtree(site.root("lustre") / "run" / "journal")
    assert written(site)("copies_total") == 1
    site.policy(run="other", lustre={})
    assert written(site)("copies_total") == 0


def test_a_training_node_does_not_contact_a_tier_that_training_cannot_reach(site):
    site.policy(lustre={}, archive={"promote": "nightly", "training_access": False, "faulty": True})
    save_steps(site, [1])
    site.cli("archive")
    with site.fault("archive", "note") as calls:
        metrics = printed(site)
    assert not calls.was_hit and metrics("tier_up", tier="archive") is None
    assert metrics("tier_newest_step", tier="archive") == metrics("tier_copies", tier="archive") == 1
    assert printed(site, **on("login"))("tier_up", tier="archive") == 1


def test_wear_is_projected_from_the_drives_past_and_the_runs_rate(site, drives):
    site.policy(lustre={})
    import_step(site, 1)
    size, now = site.json("status")["tiers"][0]["bytes"], datetime.now(timezone.utc)
    ages = (30 * DAY, 3 * HOUR, 2 * HOUR, HOUR)
    record(site, *(Event(action="copy", tier="lustre", checkpoint=str(age), time=now - age) for age in ages))
    drives.mount(drives.stack("md0", [drives.disk("nvme0n1"), drives.disk("nvme1n1")], "raid0"))
    drives.log("smartctl", "nvme0n1", data_units_written=10, critical_warning=2)

    good, refusing = site.json("status", "--until", "100d")["drives"]
    per_hour = 0.1 * (size / 2) / 5_120_000
    assert good["projected_wear"] == pytest.approx(0.1 + 2400 * per_hour, rel=1e-3)
    assert good["life_left_seconds"] == pytest.approx(3600 * 0.9 / per_hour, rel=1e-3)
    assert refusing["smart"] is None and "Permission denied" in refusing["error"]
    shown = site.cli("status").stdout
    assert re.search(r"nvme0n1 +lustre +10% .* 97% +41 C +warning: temperature\nnvme1n1 .*denied", shown)

    metrics = printed(site, "--until", (now + 100 * DAY).isoformat())
    assert metrics("drive_projected_wear_ratio") == pytest.approx(good["projected_wear"], rel=1e-3)
    assert (metrics("drive_up", drive="nvme1n1"), metrics("drive_warning", warning="temperature")) == (0, 1)
    assert printed(site, "--until", "2001-01-01")("drive_projected_wear_ratio") == 0.1
    drives.log("smartctl", "nvme0n1", percentage_used=0)
    assert printed(site, "--until", "1d")("drive_projected_wear_ratio") is None
    shutil.rmtree(drives.bin)
    assert site.json("status")["drives"] == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--prometheus --json", "choose one"),
        ("--to run.prom", "add --prometheus"),
        ("--prometheus --to absent/run.prom", "no folder"),
        ("--prometheus --to run.prom --until soon", "neither a date"),
        ("--timeout 5", "not a duration"),
    ],
)
def test_bad_usage_leaves_the_file_alone(site, arguments, message):
    site.policy()
    (site.folder / "run.prom").write_text("old")
    assert message in site.cli("status", *arguments.split(), status=2).stderr
    assert (site.folder / "run.prom").read_text() == "old"


def test_the_systemd_job_writes_a_file_for_its_policy(site):
    site.policy(lustre={})
    unit = configparser.ConfigParser(interpolation=None)
    unit.read(MONITORING / "tierctl-metrics@.service")
    command = re.sub("/shared/policies|/var/lib/prometheus/node-exporter", ".", unit["Service"]["ExecStart"])
    site.cli(*shlex.split(command.replace("%i", "run"))[1:], policy=False)
    assert Metrics((site.folder / "tierctl-run.prom").read_text())("tier_up") == 1


def test_each_metric_is_documented_and_each_that_a_rule_uses_exists():
    documented = re.findall(r"`([a-z_]+)[`{]", (ROOT / "docs" / "monitoring.md").read_text())
    assert HELP.keys() <= set(documented)
    assert set(re.findall(r"tierctl_(\w+)", (MONITORING / "alerts.yaml").read_text())) <= HELP.keys()


def test_promtool_accepts_the_rules_and_sees_each_alert_fire():
    promtool("check", "rules", "--lint-fatal", MONITORING / "alerts.yaml")
    promtool("test", "rules", MONITORING / "alerts.test.yaml")
    rules, tests = (yaml.safe_load((MONITORING / f"alerts{kind}.yaml").read_text()) for kind in ("", ".test"))
    fired = {
        check["alertname"]
        for test in tests["tests"]
        for check in test["alert_rule_test"]
        if check["exp_alerts"]
    }
    assert fired == {rule["alert"] for group in rules["groups"] for rule in group["rules"]}


def test_prometheus_answers_the_dashboard_for_many_nodes_and_runs(site, drives):
    drives.mount(drives.disk("nvme0n1", partition=1))
    drives.log("nvme", "nvme0n1")
    textfiles = site.folder / "textfiles"
    textfiles.mkdir()

    def write(node, name):
        metrics = written(site, "--until", "30d", name=f"textfiles/{name}.prom", **on(node))
        promtool("check", "metrics", input=(textfiles / f"{name}.prom").read_text())
        return metrics

    site.policy(run=HOSTILE, **{HOSTILE: {"driver": "shared"}})
    import_step(site, 1)
    write("back\\slash\n", "hostile")
    node_policy(site, host={}, nvme={"rto": "1m"}, lustre={})
    nodes = ("a", "b", "login")
    for node in nodes:
        write(node, node)
    with scraping(textfiles, site.folder) as query:
        program = """
            with tierctl.Checkpointer(policy) as ckpt:
                for step in (1, 2):
                    ckpt.save(step, {"own": torch.full((1000,), rank)}).wait()
        """
        results_of(site, "ab", program)
        wait_for(lambda: len(site.processes()) <= 2, "all but the two servers to end")
        record(site, Event(action="drill", tier="nvme", seconds=2))
        *_, login = [write(node, node) for node in nodes]
        assert login("tier_up", tier="nvme") is None and login("drill_success", tier="nvme") == 1
        wait_for(lambda: len(query("tierctl_saves_total == 2")) == len(nodes), "the new files to be scraped")

        dashboard = json.loads((MONITORING / "dashboard.json").read_text())
        panels = {panel["title"]: panel["targets"] for panel in dashboard["panels"] if panel["type"] != "row"}
        for target in (target for targets in panels.values() for target in targets):
            assert query(target["expr"].replace("$run", "run")), target["expr"]
        metric, label = re.findall(r"\w+", dashboard["templating"]["list"][1]["query"])[1:]
        assert {labels[label] for labels, _ in query(metric)} == {"run", HOSTILE}
        assert query(f"tierctl_tier_copies{{tier={json.dumps(HOSTILE)}}} == 1")
        assert query("node_textfile_scrape_error == 0")

        both = sum(entry["bytes"] for entry in site.json("ls"))
        for expression in (panels["Used, on all nodes"][0]["expr"], 'tierctl_copied_bytes_total{run="run"}'):
            by_tier = {labels["tier"]: value for labels, value in query(expression.replace("$run", "run"))}
            assert by_tier["nvme"] == by_tier["lustre"] == both
