"""Every answer about a run is the same with and without summaries."""

from datetime import timedelta

import pytest

from support.histories import BEGIN, TIERS, RandomHistory, inventory_of
from tierctl.engine.operations.contents import generations_of
from tierctl.engine.operations.history import node_count
from tierctl.engine.operations.save_stats import job_spans
from tierctl.engine.operations.started_from import source_of
from tierctl.engine.storage.visibility import hidden_tiers, should_have_reached_home
from tierctl.policies.config.schema import Policy
from tierctl.policies.planning.actions import CopyMarks
from tierctl.policies.planning.compaction import MOST_STARTS, next_summary
from tierctl.policies.planning.generations import finish_of, newest_start, unfinished_job
from tierctl.policies.planning.lineage import Lineage
from tierctl.policies.planning.planner import plan
from tierctl.tiers.format.marks import Finish, Receipt, Start
from tierctl.tiers.format.summary import Summary
from tierctl.tiers.layout import Generation

POLICY = Policy.model_validate(
    {
        "run": "run",
        "tiers": [
            {"name": name, "driver": driver, "path": f"/{name}", "keep": {"last": 2}}
            for name, driver in zip(TIERS, ("local", "shared", "shared"), strict=True)
        ],
    }
)
NO_COPIES = dict.fromkeys(TIERS, ())


def answers(inventory):
    lineage, marks = Lineage(inventory), inventory.marks
    checkpoints, start = inventory.checkpoints.values(), newest_start(inventory)
    planned = plan(POLICY, inventory, BEGIN + timedelta(days=100))
    return {
        "history": {mark.name: mark.model_dump_json() for kind in (Start, Finish) for mark in marks.of(kind)},
        "line": (lineage.head, lineage.highest, lineage.latest, list(lineage.live), lineage.continuation()),
        "unseen": (list(lineage.unseen), lineage.conflicts()),
        "passed": [lineage.passed(c, named=True) for c in checkpoints],
        "plan": ([a for a in planned.actions if not isinstance(a, CopyMarks)], planned.kept),
        "newest job": (start, unfinished_job(inventory), node_count(inventory)),
        "its end": (end := finish_of(inventory, start)) and (end.outcome, end.drained),
        "jobs": [(job.start.name, job.until, job.has_failed) for job in job_spans(inventory)],
        "pins": (marks.labels, {pin.name for pin in inventory.lost_pins}),
        "receipts": {receipt.name for receipt in marks.of(Receipt)},
        "hidden": [hidden_tiers(POLICY, inventory, id) for id in (None, *inventory.checkpoints)],
        "at home": [should_have_reached_home(POLICY, inventory, c.id) for c in checkpoints],
        "checkpoints": [
            (marks.metrics(c), marks.is_final(c.id), source_of(inventory, c)) for c in checkpoints
        ],
        "ancestry": [generations_of(inventory, c) for c in checkpoints],
    }


@pytest.mark.parametrize("seeds", [range(15), pytest.param(range(15, 150), marks=pytest.mark.long)])
def test_summaries_change_no_answer(seeds):
    unseen = shortcuts = 0
    for seed in seeds:
        history = RandomHistory(seed)
        assert history.summaries
        for returned in ([], history.returned_marks()):
            copies = history.visible_copies()
            compacted = inventory_of(copies, history.files + returned)
            assert answers(compacted) == answers(inventory_of(copies, history.marks)), seed
            unseen += len(Lineage(compacted).unseen)
            shortcuts += any(summary.abandoned for summary in compacted.marks.summaries)
    assert unseen and shortcuts


def test_few_start_marks_stay_files_and_replaced_ones_are_not_copied_again():
    history = RandomHistory(0, restarts=200, disorder=False)
    starts = [mark for mark in history.files if isinstance(mark, Start | Summary)]
    assert len(starts) <= MOST_STARTS + 1
    lacking = inventory_of(NO_COPIES, history.files + history.marks).marks_lacking_on("archive")
    assert {mark.name for mark in lacking} <= {mark.name for mark in history.files}
    assert lacking[-1] == history.summaries[-1]


def test_a_checkpoint_that_a_rollback_abandoned_is_judged_without_the_history():
    history = RandomHistory(0, restarts=3, disorder=False)
    kept, number = history.checkpoints[-1], 4
    marks = [Start(generation=Generation(number, "0" * 8), line=(), by="rollback", unlisted=(), named=True)]
    marks[0] = marks[0].model_copy(update={"passed": (kept.position,)})
    marks += [
        Start(generation=Generation(n, "0" * 8), line=(), by="job", unlisted=TIERS) for n in range(5, 20)
    ]
    copies = NO_COPIES | {"lustre": [kept]}
    summary = next_summary(inventory_of(copies, marks))
    without_history = summary.model_copy(update={"history": "unreadable"})
    assert not Lineage(inventory_of(copies, [*marks, without_history])).unseen


def test_jobs_on_12500_nodes_add_little_to_a_summary():
    nodes, marks = [f"gpu-node-{n:05d}" for n in range(12_500)], []
    for number in range(1, 25):
        nodes[number * 499] = f"spare-{number}"
        marks.append(Start(generation=Generation(number, "0" * 8), line=(), by="job", nodes=tuple(nodes)))
    summary = next_summary(inventory_of(NO_COPIES, marks))
    assert summary.marks == marks[:20]
    assert len(summary.model_dump_json()) < len(marks[0].model_dump_json()) / 4
