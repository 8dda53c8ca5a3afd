"""The HTML page about a run or a simulation, and the history behind it."""

import os
import re
import shutil
import subprocess
from datetime import datetime, timedelta, timezone
from html.parser import HTMLParser
from itertools import pairwise
from zoneinfo import ZoneInfo

import pytest

from support.commands import import_step, save_steps, stored
from support.ranks import node_policy, results_of
from tierctl.engine.operations.history import build_history
from tierctl.engine.storage.journal import Event, Journal
from tierctl.engine.storage.locate import open_run
from tierctl.tiers.layout import Generation, Position, checkpoint_id
from tierctl.tools.report import pages
from tierctl.tools.report.axes import WIDTH, TimeAxis
from tierctl.tools.report.from_run import content_of_run

pytestmark = pytest.mark.slow

NOON = datetime(2026, 3, 1, 12, tzinfo=timezone.utc)
SIMULATE = ("simulate", "--bytes", "1GB", "--days", "2", "--mtbf", "5h")
VOID = {"meta", "img"}


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.html, self.elements, self.texts, self._open = html, [], [], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))
        if tag not in VOID:
            self._open.append(len(self.texts))
            self.texts.append([tag, ""])

    def handle_endtag(self, tag):
        self._open.pop()
        self.handle_data(" ")

    def handle_data(self, data):
        for index in self._open[2:]:
            self.texts[index][1] += data

    def all(self, tag):
        return [" ".join(text.split()) for name, text in self.texts if name == tag]

    def row(self, pattern):
        [row] = [row for row in self.all("tr") if re.search(pattern, row)]
        return row

    def figure(self, name):
        return next(text for text in self.all("div")[1:] if text.startswith(name)).removeprefix(f"{name} ")

    def shapes(self, style):
        return [found["d"] for tag, found in self.elements if tag == "path" and found["class"] == style]


def report(site, **options):
    site.cli("report", "--to", "report.html", **options)
    return Page((site.folder / "report.html").read_text())


def record(site, *events):
    journal = Journal(open_run(site.policy_file))
    for event in events:
        journal.record(event)
    journal.flush()


def fates(site, tier, **options):
    return {c["step"]: c["fate"] for c in site.json("report", **options)["copies"] if c["tier"] == tier}


def event(action, step, tier, seconds_in, **fields):
    id, time = (
        checkpoint_id(step, Position(Generation(1, "0" * 8), step)),
        NOON + timedelta(seconds=seconds_in),
    )
    return Event(action=action, checkpoint=id, tier=tier, time=time, **fields)


def test_a_run_shows_where_each_copy_is_and_why_it_was_kept_or_deleted(site):
    site.policy(timezone="Asia/Tokyo", nvme={"keep": {"last": 1}, "capacity": "20kB"}, lustre={})
    save_steps(site, [1, 2, 3], metrics=[{"loss": 3}, {"loss": 2}, {"loss": 1}])
    site.cli("pin", 1, "first")
    site.cli("rm", 2, "--yes")
    site.cli("rollback", 1, "--yes")
    before, page = stored(site), report(site)
    assert stored(site) == before

    [pinned] = site.copies("lustre", 1)
    saved = datetime.fromisoformat(site.json("show", 1)["time"]).astimezone(ZoneInfo("Asia/Tokyo"))
    assert page.row("^1 first").startswith(f"1 first {saved:%Y-%m-%d %H:%M:%S} loss=3")
    assert f"pinned as first {pinned}" in page.row(re.escape(pinned.name))
    assert page.row("^3 abandoned") and page.row("^nvme no rule keeps it 2 ")
    assert page.row("^lustre removed by hand 1 ") and page.figure("Latest step").startswith("1 saved")
    assert len(page.shapes("kept")) == len(site.copies("nvme") + site.copies("lustre")) == 3
    assert len(page.shapes("gone")) == 3 and page.shapes("rollback") and len(page.shapes("capacity")) == 1
    assert not page.all("script") and "estimates" not in page.html

    stalls = [entry["stall"] for entry in site.json("log") if entry["action"] == "save"]
    assert [stall["seconds"] for stall in site.json("report")["stalls"]] == stalls and len(stalls) == 3


def test_a_new_run_and_an_imported_one(site):
    site.policy(lustre={})
    page = report(site)
    assert page.figure("Latest step") == "– no checkpoints yet" and page.figure("Last drill").startswith(
        "never"
    )
    import_step(site, 7)
    page = report(site)
    assert page.figure("Imports").startswith("1 ") and str(site.copies("lustre")[0]) in page.row("^7 ")
    assert "Stalls" not in page.all("h2")


def test_a_tier_that_is_down_is_not_taken_for_empty(site):
    site.policy(lustre={"faulty": True}, archive={"faulty": True})
    save_steps(site, [1, 2])
    site.cli("pin", 1, "first")
    site.cli("rm", 1, "--from", "lustre", "--yes")
    with site.fault("archive", "Unreachable"):
        page = report(site)
        assert page.row("^1 first .* archive .* out of sight")
        assert page.row("^archive unreachable 2 2 ") and any("injected" in text for text in page.all("p"))
        assert fates(site, "archive") == {1: "out of sight", 2: "out of sight"}
        with site.fault("lustre", "Unreachable"):
            assert report(site, status=1).figure("Latest step").startswith("unknown")


def test_the_inventory_overrules_the_journal(site):
    site.policy(lustre={})
    save_steps(site, [1, 2, 3])
    shutil.rmtree(site.copies("lustre", 1)[0])
    first, second, _ = site.json("report")["copies"]
    assert (first["ended"], first["fate"]) == (second["began"], "the journal does not say")
    assert "lacks the beginning or the end of 1 copy" in report(site).html
    shutil.rmtree(site.root("lustre") / "run" / "journal")
    assert [(c["step"], c["ended"]) for c in site.json("report")["copies"]] == [(2, None), (3, None)]


def test_what_a_job_does_after_the_listing_is_no_gap(site):
    run = open_run(site.policy(lustre={}))
    late = [event("save", 1, "lustre", 5, bytes=10)]
    assert not build_history(run.policy, run.list_tiers(), late, {}, NOON).stays
    assert build_history(run.policy, run.list_tiers(), late, {}, NOON + timedelta(hours=1)).stays


def test_a_login_node_shows_the_nodes_tiers_as_the_journal_has_them(site):
    node_policy(site, host={}, nvme={"keep": {"last": 1}}, lustre={})
    program = """
        with tierctl.Checkpointer(policy) as ckpt:
            for step in (1, 2):
                ckpt.save(step, {"own": torch.full((1000,), rank)}).wait()
        result = None
    """
    results_of(site, "ab", program)
    assert fates(site, "nvme") == {1: "no rule keeps it", 2: "out of sight"}
    assert report(site).row("^nvme not visible 1 2 ")
    inside = {"env": os.environ | {"TIERCTL_NODE": "b"}}
    assert fates(site, "nvme", **inside)[2] == "last 1"
    assert {c["bytes"] for c in site.json("report", **inside)["copies"]} == {site.json("ls")[0]["bytes"]}


def test_a_crash_is_marked_as_status_counts_it(site):
    site.policy(lustre={})
    program = """
        import os, sys, tierctl
        tierctl.Checkpointer(sys.argv[1]).save(1, {"x": 1}).wait()
        os._exit(9)
    """
    site.run(program, status=9, forked=True)
    site.wait_for_processes()
    assert report(site).row("1 the job the job crashed")
    save_steps(site, [2])
    assert len(site.json("report")["failures"]) == site.json("status")["pacing"]["failures"] == 1


def test_each_tier_shows_its_last_drill_against_its_limit(site):
    site.policy(host={}, nvme={"rto": "10s"}, lustre={"rto": "10s"}, archive={})
    record(
        site,
        event("drill", 5, "nvme", 0, error="long ago"),
        event("drill", 6, "lustre", 1, seconds=30, bytes=2000),
        event("drill", 6, "nvme", 2, seconds=3, bytes=2000),
    )
    page = report(site)
    assert page.row("^nvme passed").endswith("6 2 kB 3 s 10 s") and page.row("^lustre too slow")
    assert page.row("^archive not drilled") and "long ago" not in page.html
    assert page.figure("Last drill").startswith("too slow") and page.figure("Failures").startswith("0 ")
    record(site, event("drill", 6, None, 3, error="loader.position differs"))
    assert report(site).row("^the training script failed .* loader.position differs")


def test_no_password_reaches_the_page(site):
    url = "ftp://ann:hunter2@127.0.0.1:1/ckpt"
    site.policy(lustre={}, archive={"driver": "fsspec", "path": url, "promote": "manual"})
    site.cli(*SIMULATE, "--report", "simulated.html")
    simulated = (site.folder / "simulated.html").read_text()
    assert "ftp://ann@127.0.0.1:1/ckpt/run" in simulated and "hunter2" not in simulated
    site.policy(lustre={})
    record(site, Event(action="drill", error=f"the script could not open {url}"))
    page = report(site)
    assert page.row("could not open ftp://ann@") and "hunter2" not in page.html


def test_50_000_saves_make_a_small_page_that_hides_no_peak(site):
    run, journal = open_run(site.policy(nvme={}, lustre={})), []
    for step in range(1, 50_001):
        size, stall = (9 * 10**9, 77) if step == 31_416 else (10**9, 1 + step % 7 / 10)
        journal += [
            event("save", step, "nvme", step * 60, bytes=size, stall=stall),
            event("delete", step, "nvme", step * 60 + 30, reason="no rule keeps it"),
        ]
        if step % 5 == 0:
            journal.append(event("copy", step, "lustre", step * 60 + 40, error=f"step {step} timed out"))
    page = Page(pages.single(content_of_run(run, run.list_tiers(), journal, NOON + timedelta(days=99))))
    assert len(page.html) < 500_000 and "Left out: 49,500 more." in page.html
    assert "peak 9 GB" in page.all("small") and any(
        "step 31,416" in t and "77 s" in t for t in page.all("title")
    )
    assert page.row("10,000 lustre copy failed: step 50000 timed out")


@pytest.mark.parametrize("seconds", [0, 0.3, 300, 86_400, 76 * 86_400, 4000 * 86_400])
@pytest.mark.parametrize("zone", ["UTC", "Asia/Kathmandu", "America/New_York"])
def test_the_time_axis_has_a_few_labels_in_order(seconds, zone):
    start = datetime(2026, 3, 8, 1, 2, 3, tzinfo=timezone.utc)  # New York's clocks are about to change.
    axis = TimeAxis(start, start + timedelta(seconds=seconds), ZoneInfo(zone))
    assert 2 <= len(axis.ticks) <= 10 and all(0 <= tick.at <= WIDTH for tick in axis.ticks)
    assert all(b.at - a.at > 70 and a.label != b.label for a, b in pairwise(axis.ticks))


def test_the_height_of_a_bar_shows_its_number_of_failures(site):
    run = open_run(site.policy(lustre={}))
    journal = [event("copy", 1, "lustre", 0, error=f"cause {cause}") for cause in "abcd"]
    journal += [event("copy", 2, "lustre", 600, error="cause a")] * 2
    page = Page(pages.single(content_of_run(run, run.list_tiers(), journal, NOON + timedelta(days=1))))
    four, two = (re.match(r"M\d+ (\d+)V(-?\d+)", path).groups() for path in page.shapes("failure")[:2])
    assert (four, two) == (("24", "0"), ("24", "12"))


def test_a_day_begins_at_the_policys_midnight():
    zone = ZoneInfo("America/New_York")
    axis = TimeAxis(NOON + timedelta(days=3), NOON + timedelta(days=10), zone)
    assert (round(axis.x(datetime(2026, 3, 10, tzinfo=zone)), 1), "Mar 10") in axis.ticks


def test_simulate_writes_a_page_beside_its_usual_output(site):
    site.policy(nvme={"keep": {"last": 2}}, lustre={"keep": {"daily": 5}})
    [result] = site.json(*SIMULATE, "--report", "one.html")
    assert [result] == site.json(*SIMULATE)
    page = Page((site.folder / "one.html").read_text())
    assert page.figure("Goodput").startswith(f"{result['goodput']:.2%}") and page.shapes("failure")
    assert "Last drill" not in page.all("h2")

    results = site.json(
        *SIMULATE, "--every", ",".join(f"{n}h" for n in range(1, 10)), "--report", "many.html"
    )
    page, best = Page((site.folder / "many.html").read_text()), max(results, key=lambda r: r["goodput"])
    assert f"every {best['every']} best goodput {best['goodput']:.2%}" in page.row("best goodput")
    assert page.all("h2").count("Occupancy") == 8 and "Only the 8" in page.html


def test_a_bad_destination_is_refused_and_nothing_is_lost(site):
    policy = site.policy(lustre={}).read_text()
    assert "--to report.html" in site.cli("report", status=2).stderr
    for command in (("report", "--to"), (*SIMULATE, "--report")):
        for target, message in (
            ("run.yaml", "is not an HTML page"),
            (".", "is a folder"),
            ("a/b", "no folder a"),
        ):
            assert message in site.cli(*command, target, status=2).stderr
    assert site.policy_file.read_text() == policy


def in_chromium(site, name):
    """The page as the browser built it, and what its console said."""
    chromium = shutil.which("chromium")
    assert chromium, "install Debian's chromium"
    profile = site.folder / f"profile-{name}"
    profile.mkdir()
    flags = [
        "--headless",
        "--disable-gpu",
        "--disable-quic",
        "--no-first-run",
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-sync",
        "--enable-logging=stderr",
        "--dump-dom",
    ] + ["--no-sandbox"] * (os.geteuid() == 0)
    command = [chromium, *flags, f"--user-data-dir={profile}", (site.folder / name).as_uri()]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True)
    return done.stdout, [line for line in done.stderr.splitlines() if ":CONSOLE" in line]


def test_chromium_shows_hostile_names_as_text(site):
    run, tier, label, metric = (
        f"""{what}"'><img src=x onerror=alert(1)>&amp;{{{{6+1}}}}"""
        for what in ("run", "tier", "pin", "metric")
    )
    error = "</title></svg></td><script>document.body.remove()</script><!--"
    site.policy(run=run, **{tier: {"driver": "shared", "path": str(site.root("lustre"))}})
    save_steps(site, [1], metrics=[{metric: 1}])
    site.cli("pin", 1, label)
    record(site, Event(action="copy", tier=tier, error=f"{error}\u202e"), Event(action="drill", error=error))
    written = report(site)

    html, console = in_chromium(site, "report.html")
    page = Page(html)
    assert not console  # Where it would say that the Content-Security-Policy has blocked something.
    assert [tag for tag, _ in page.elements if tag != "tbody"] == [tag for tag, _ in written.elements]
    assert not [tag for tag, found in page.elements if tag in ("img", "script") or "onerror" in found]
    assert page.all("h1") == [run] and tier in page.all("b") and label in page.all("span")
    assert f"{metric}=1" in page.all("small") and {error, f"copy failed: {error}\\u202e"} <= {*page.all("td")}
    assert any(error in tooltip for tooltip in page.all("title"))

    # Even markup that got past the escaping would not run.
    (site.folder / "unescaped.html").write_text(written.html.replace("<footer>", f"<footer>{error}-->"))
    html, console = in_chromium(site, "unescaped.html")
    assert "<h1>" in html and "Content Security Policy" in console[0]
