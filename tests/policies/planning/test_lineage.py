"""Which checkpoints off the live line were left on purpose, and which a job could not see."""

from datetime import datetime, timezone

import pytest

from tierctl.errors import Refused
from tierctl.policies.planning.lineage import Lineage, line_through
from tierctl.tiers import layout
from tierctl.tiers.format.manifest import Manifest
from tierctl.tiers.format.marks import Start
from tierctl.tiers.inventory import Inventory, Listing


class History:
    def __init__(self):
        self.starts, self.saved = [], {}

    def job(self, *steps, after=None, passing=None, diverged=None, by="job", unlisted=(), **fields):
        generation = layout.Generation(len(self.starts) + 1, "0" * 8)
        line = line_through(self.saved[after]) if after else ()
        passed = (self.saved[passing].position,) if passing else None
        start = Start(generation=generation, line=line, by=by, unlisted=unlisted, passed=passed, **fields)
        self.starts.append(start)
        for sequence, step in enumerate(steps, 1):
            id = layout.checkpoint_id(step, layout.Position(generation, sequence))
            fields = {"time": datetime.now(timezone.utc), "line": line, "diverged": diverged}
            self.saved[step] = Manifest(run="run", id=id, step=step, bytes=1, parts=(), **fields)
        return self

    @property
    def lineage(self):
        copies, marks = {c.id: c for c in self.saved.values()}, {s.name: s for s in self.starts}
        return Lineage(Inventory({"lustre": Listing(copies, marks=marks), "archive": Listing()}))

    @property
    def unseen(self):
        return [checkpoint.step for checkpoint in self.lineage.unseen.values()]


@pytest.mark.parametrize(
    ("knowledge", "unseen"),
    [
        ({"unlisted": ("lustre",)}, [300, 500]),
        ({"unlisted": ("lustre",), "named": True}, [300, 500]),
        ({"unlisted": ("lustre",), "named": True, "passing": 300}, [500]),
        ({"unlisted": ("lustre",), "passing": 500}, [300, 500]),
        ({"unlisted": ("archive",), "passing": 500}, []),
        ({"passing": 500}, []),
        ({"named": True}, []),
        ({"unlisted": None}, []),
    ],
    ids=[
        "an outage", "named in an outage", "named past what it saw", "a good copy may have been hidden",
        "only the archive was down", "skipped as damaged", "named", "an earlier release",
    ],
)  # fmt: skip
def test_only_what_a_job_could_not_see_is_unseen(knowledge, unseen):
    assert History().job(100, 300, 500).job(900, after=100, **knowledge).unseen == unseen


def test_later_jobs_release_nothing_and_a_rollback_does():
    run = History().job(100, 500).job(110, 120, after=100, unlisted=("lustre",))
    assert run.job(900, after=120).job(111, after=110, passing=900, named=True).unseen == [500]
    assert run.job(after=111, by="rollback", named=True).unseen == []


def test_work_that_was_only_on_another_node_counts_until_the_run_has_caught_up():
    run = History().job(100, 130).job(110, after=100)
    assert run.unseen == [130] and "could not see step 130" in run.lineage.conflicts()[0]
    assert run.job(140, after=110).lineage.conflicts() == []


def test_unrelated_histories_need_a_choice_unless_an_earlier_release_wrote_both():
    for first, second in (((), ()), (None, ()), ((), None)):
        with pytest.raises(Refused, match=r"step 500 .* step 4 "):
            History().job(500, unlisted=first).job(4, unlisted=second).lineage.find("latest")
    assert (
        History().job(500, unlisted=None).job(4, unlisted=None).job(5, after=4).lineage.find("latest").step
        == 5
    )


def test_a_diverged_save_of_a_step_does_not_replace_the_healthy_one():
    run = History().job(10)
    healthy = run.saved[10]
    run.job(10, after=10, diverged="model.weight").saved["healthy"] = healthy
    assert run.lineage.find("latest") == run.lineage.find(10) == healthy
