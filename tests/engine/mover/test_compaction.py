"""Old marks are replaced with a summary on real tiers, whatever fails or runs meanwhile."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

import tierctl
from benchmarks.restarted_run import KEPT, count_calls, real_job, restart
from benchmarks.restarts import operations, restarted
from tierctl.engine.mover.compaction import compact
from tierctl.engine.mover.executor import Executor
from tierctl.engine.operations.save_stats import save_stats
from tierctl.engine.storage.journal import read_journal
from tierctl.engine.storage.locate import open_run
from tierctl.engine.storage.new_marks import new_mark_names
from tierctl.policies.planning.actions import CopyMarks
from tierctl.policies.planning.compaction import MOST_STARTS, next_summary
from tierctl.tiers.format.marks import Finish, Start

KEEP = {"keep": {"last": KEPT}}


@pytest.fixture
def policy(site):
    """A run that is due for its first summary."""
    policy = site.policy(nvme=KEEP, lustre=KEEP | {"faulty": True})
    real_job(policy)
    restart(policy, 15, compacts=False)
    return policy


def history(policy, only=None):
    inventory = open_run(policy).list_tiers(only=only)
    assert not inventory.unreadable_marks
    return {mark.name: mark for kind in (Start, Finish) for mark in inventory.marks.of(kind)}


def compact_now(policy):
    run = open_run(policy)
    compact(run, run.list_tiers(), leads=True)


def starts_on(site, tier):
    return len(list(site.root(tier).glob("run/marks/start-*")))


@pytest.mark.slow
def test_ls_open_restore_and_plans_open_no_more_files_after_many_restarts(site):
    few, many = (operations(restarted(site.folder / str(count), count)) for count in (10, 60))
    for name in few:
        before, after = count_calls(few[name]), count_calls(many[name])
        assert before["files"] and all(after[what] <= 1.5 * before[what] for what in before), (name, after)


@pytest.mark.slow
def test_the_next_job_compacts_every_tier_and_the_archive_follows(site, policy):
    site.policy(host={}, nvme=KEEP, lustre=KEEP, archive={"promote": "nightly", "training_access": False})
    site.cli("archive")
    shutil.copytree(site.root("nvme") / "run/marks", site.root("host") / "run/marks")
    before = history(policy)
    real_job(policy)
    site.cli("archive")
    for tier in ("nvme", "lustre", "archive"):
        assert starts_on(site, tier) < MOST_STARTS
        assert before.items() < history(policy, [tier]).items()
    assert not (site.root("host") / "run").exists()
    site.cli("verify")


@pytest.mark.slow
def test_commands_say_the_same_after_a_compaction(site, policy):
    def said():
        run = open_run(policy)
        stats = save_stats(run.policy, run.list_tiers(), read_journal(run, list(run.tiers)))
        assert stats.failures and stats.mtbf_seen
        return stats, site.json("ls"), site.json("show"), site.cli("log").stdout

    before = said()
    compact_now(policy)
    assert starts_on(site, "lustre") < MOST_STARTS
    assert said() == before


def test_a_compaction_that_stops_at_any_point_loses_nothing_and_is_completed(site, policy):
    before, all_starts = history(policy), starts_on(site, "lustre")
    for on, name in (("write", "start-fff*"), ("delete", "start-*")):
        with site.fault("lustre", "Unreachable", on, f"run/marks/{name}") as fault:
            compact_now(policy)
            assert fault.was_hit
        assert starts_on(site, "lustre") >= all_starts
        assert history(policy, ["lustre"]) == before
    compact_now(policy)
    assert starts_on(site, "lustre") < MOST_STARTS
    assert history(policy, ["lustre"]) == before


def test_a_listing_that_a_compaction_overtakes_finds_the_summary(site, policy):
    before, run = history(policy), open_run(policy)
    summary = next_summary(run.list_tiers())
    unwatched = open_run(site.root("lustre") / "run").home
    with ThreadPoolExecutor() as pool:
        with site.fault("lustre", "hang", "listed", "run/marks") as fault:
            listing = pool.submit(history, policy, ["lustre"])
            fault.wait_until_hit()
            unwatched.add_mark(summary)
        assert listing.result() == before


def test_marks_that_an_old_nfs_listing_still_shows_stop_deletions(site, policy, monkeypatch):
    run = open_run(policy)
    names = run.home.mark_names()
    compact_now(policy)
    monkeypatch.setattr(run.home, "mark_names", lambda: names)
    errors = run.list_tiers(only=["lustre"]).unreadable_marks
    assert errors and all("is listed, but is gone" in str(error) for error in errors.values())
    assert not run.list_tiers().unreadable_marks  # The other tier has the summary.


def test_a_summary_postpones_a_deletion_only_if_it_has_marks_that_the_plan_lacked(policy):
    run = open_run(policy)
    inventory, blind = run.list_tiers(), run.list_tiers(only=[])
    compact_now(policy)
    (summary,) = run.list_tiers().marks.summaries
    assert new_mark_names(run.home, inventory) == []
    assert summary.name in new_mark_names(run.home, blind)


def test_a_node_that_returns_with_old_marks_does_not_spread_them(site, policy):
    shutil.copytree(site.root("nvme"), site.folder / "away")
    restart(policy, 10)
    shutil.rmtree(site.root("nvme"))
    (site.folder / "away").rename(site.root("nvme"))
    before, latest = history(policy), tierctl.Run(policy).checkpoint()
    real_job(policy)
    assert tierctl.Run(policy).checkpoint().step == latest.step + 1
    assert max(starts_on(site, "nvme"), starts_on(site, "lustre")) <= MOST_STARTS + 3
    assert before.items() < history(policy).items()


@pytest.mark.slow
def test_a_damaged_summary_is_reported_and_repaired_from_another_tier(site, policy):
    before = history(policy)
    compact_now(policy)
    path = max(site.root("lustre").glob("run/marks/start-fff*"), key=lambda path: path.stat().st_size)
    path.write_bytes(path.read_bytes()[:-10])
    assert history(policy) == before
    assert path.name in site.cli("verify", status=1).stdout
    site.cli("verify", "--repair")
    assert history(policy, ["lustre"]) == before


def test_marks_that_were_summarized_since_the_plan_are_not_copied_one_by_one(site, policy):
    site.wipe("nvme")
    before, run = history(policy), open_run(policy)
    inventory = run.list_tiers()
    compact(run, inventory, leads=True)
    Executor(run).perform(CopyMarks(inventory.marks_lacking_on("nvme"), "nvme"), inventory)
    assert starts_on(site, "nvme") < MOST_STARTS
    assert history(policy, ["nvme"]) == before


def test_other_nodes_make_no_summary_and_take_the_leaders(site, policy):
    run, all_starts = open_run(policy), starts_on(site, "nvme")
    compact(run, run.list_tiers(), leads=False)
    assert starts_on(site, "nvme") == starts_on(site, "lustre") == all_starts
    run.home.add_mark(next_summary(run.list_tiers()))
    with site.fault("lustre", "note", "write") as writes:
        compact(run, run.list_tiers(), leads=False)
        assert not writes.was_hit
    assert starts_on(site, "nvme") == starts_on(site, "lustre") < MOST_STARTS
