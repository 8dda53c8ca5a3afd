"""What `ls`, `show`, `status` and `archive` say of divergence, lost copies, failed jobs and edited rules."""

import logging

import pytest
import torch

import tierctl
from support.commands import import_step, save_steps
from tierctl.engine.storage.locate import open_run
from tierctl.tiers.format.marks import Finish, Start

NIGHTLY = {"promote": "nightly", "keep": {"daily": 30}}


def metric(site, name):
    lines = site.cli("status", "--prometheus").stdout.splitlines()
    [value] = [float(line.split()[-1]) for line in lines if line.startswith(f"tierctl_{name}{{")]
    return value


def warnings(caplog, about):
    return [
        r.getMessage() for r in caplog.records if r.levelno >= logging.WARNING and about in r.getMessage()
    ]


def test_a_diverged_run_keeps_its_healthy_checkpoints_and_is_not_healthy(site):
    site.policy(host={}, nvme={"keep": {"last": 2}}, lustre={"keep": {"last": 3}}, archive=NIGHTLY)
    state = {"model": torch.nn.Linear(4, 4)}
    with tierctl.Checkpointer(site.policy_file) as ckpt:
        for step in range(1, 9):
            if step == 4:
                assert site.json("status", "--max-age", "1h")["diverged"] is None
                with torch.no_grad():
                    state["model"].weight[0, 0] = float("nan")
            ckpt.save(step, state).wait()
    site.cli("archive")
    tiers = [site.steps(tier) for tier in ("host", "nvme", "lustre", "archive")]
    assert tiers == [[], [2, 3, 8], [1, 2, 3, 8], [3]]
    assert {entry["step"]: entry["diverged"] for entry in site.json("ls")} == {
        8: True,
        3: False,
        2: False,
        1: False,
    }
    assert "8 (diverged)" in site.cli("ls").stdout and "NaN/inf: model.weight" in site.cli("show", 8).stdout
    assert "step 8 diverged" in site.cli("status").stdout
    status = site.json("status", "--max-age", "1h", status=1)
    assert (status["latest"]["step"], status["tiers"][2]["newest"]["step"], status["healthy"]) == (
        3,
        3,
        False,
    )
    assert (status["diverged"]["step"], metric(site, "diverged")) == (8, 1)


def test_memory_for_two_keeps_the_last_healthy_checkpoint_while_diverged_ones_pass(site):
    site.policy(host={"capacity": "2.5MB"}, nvme={"keep": {"last": 1}})
    model = torch.nn.Linear(500, 500)
    with tierctl.Checkpointer(site.policy_file) as ckpt:
        for step in (1, 2, 3, 4):
            ckpt.save(step, {"model": model}).wait()
            torch.nn.init.constant_(model.bias, float("nan"))
        assert site.steps("host") == [1, 4]
    assert site.steps("nvme") == [1, 4]


def fill_lustre(site, **more):
    """Three milestones pass through a tier with room for two checkpoints, while no archive job runs."""
    restricted = NIGHTLY | {"training_access": False}
    site.policy(
        **more,
        lustre={"capacity": "1MB", "keep": {"last": 1}},
        archive=restricted | {"keep": {"milestones": {"step": 1}}},
    )
    save_steps(site, [1, 2, 3], size=100_000)


def test_a_copy_that_was_given_up_fails_status_and_fails_archive_once(site):
    fill_lustre(site, host={})
    status = site.json("status", status=1)
    [loss] = status["lost"]
    assert (loss["step"], loss["evicted_from"], loss["wanted_by"]) == (1, "lustre", ["archive"])
    assert not status["healthy"] and metric(site, "lost_checkpoints") == 1
    site.cli("archive", "--dry-run", status=1)
    [report] = site.json("archive", status=1)
    assert report["lost"] == [loss] and "step 1" in report["failures"][0] and site.steps("archive") == [2, 3]
    assert site.json("archive")[0]["lost"] == [loss | {"reported": True}]
    assert "lost earlier: step 1" in site.cli("status", "--max-age", "1h").stdout


def test_it_is_not_given_up_while_another_tier_has_room(site):
    fill_lustre(site, host={}, nvme={"keep": {"last": 1}})
    assert site.json("status")["lost"] == []
    site.cli("archive")
    assert site.steps("archive") == [1, 2, 3]


@pytest.mark.parametrize(
    ("outcomes", "state", "failures", "exit_status"),
    [(["preempted"], "preempted", 0, 0), (["failed", "finished"], "failed", 1, 1), ([None], "failed", 1, 0)],
    ids=["preempted", "close raised", "an earlier release, which may have been preempted"],
)
def test_the_state_of_a_job_is_its_outcome(site, outcomes, state, failures, exit_status):
    site.policy(lustre={})
    import_step(site, 1)
    run = open_run(site.policy_file)
    [start] = run.list_tiers().marks.of(Start)
    run.home.add_mark(start.model_copy(update={"by": "job"}))
    for outcome in outcomes:
        run.home.add_mark(Finish(generation=start.generation, outcome=outcome))
    status = site.json("status", "--max-age", "1h", status=exit_status)
    assert (status["job"], status["pacing"]["failures"]) == (state, failures)


@pytest.mark.parametrize(
    ("name", "expected_warnings"), [("val_los", 1), ("val_loss", 0)], ids=["misspelt", "late"]
)
def test_a_metric_that_no_checkpoint_has_holds_the_best_and_only_a_misspelt_one_warns(
    site, caplog, name, expected_warnings
):
    site.policy(lustre={"keep": {"last": 1, "best": {"metric": name, "mode": "min"}}})
    scores = [{"val_loss" if expected_warnings else "loss": value} for value in (1, 2, 3)]
    save_steps(site, [1, 2, 3], metrics=scores)
    assert site.steps("lustre") == [1, 2, 3]
    assert ['did you mean "val_loss"?' in text for text in warnings(caplog, "keep rule")] == [
        True
    ] * expected_warnings
    site.cli("annotate", 1, f"{name}=1")
    site.cli("annotate", 2, f"{name}=9")
    site.cli("prune")
    assert site.steps("lustre") == [1, 3]


def test_one_warning_says_what_changed_keep_rules_delete(site, caplog):
    site.policy(nvme={"keep": {"last": 2}}, lustre={"keep": {"last": 4}})
    save_steps(site, [1, 2, 3, 4])
    site.policy(nvme={"keep": {"last": 3}}, lustre={"keep": {"last": 5}})
    assert not site.cli("prune").stderr
    site.policy(nvme={"keep": {"last": 2}}, lustre={"keep": {"last": 2}})
    assert 'deletes steps 1, 2 from "lustre"' in site.cli("prune", "--dry-run").stderr
    for step in (5, 6):
        save_steps(site, [step], resume=True)
    assert ['deletes steps 1, 2 from "lustre"' in text for text in warnings(caplog, "keep rules")] == [True]


def test_status_fails_for_two_unrelated_histories_until_one_is_chosen(site):
    site.policy(lustre={"keep": {"last": 1}})
    save_steps(site, [500])
    hidden = site.root("lustre").rename(site.folder / "unmounted")
    save_steps(site, [4])
    for path in sorted(hidden.rglob("*")):
        if path.is_file() and not (to := site.root("lustre") / path.relative_to(hidden)).exists():
            to.parent.mkdir(parents=True, exist_ok=True)
            path.rename(to)
    site.cli("prune")
    error = site.cli("status", status=1).stderr
    assert error.count("two unrelated histories") == 1 and "tierctl rollback" in error
    assert site.steps("lustre") == [4, 500] and metric(site, "unseen_checkpoints") == 1
    site.cli("rollback", 500)
    assert site.json("status")["healthy"]


def test_a_copy_that_is_known_to_be_damaged_is_not_fresh(site):
    site.policy(lustre={})
    import_step(site, 1)
    open_run(site.policy_file).home.note_damage(site.copies("lustre")[0].name)
    problems = " ".join(site.json("status", "--max-age", "1h", status=1)["problems"])
    assert "there is no checkpoint" in problems and "every copy of step-00000001" in problems
