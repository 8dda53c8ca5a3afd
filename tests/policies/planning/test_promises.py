"""Searches for an order of events in which the scheduler loses a checkpoint or resumes the wrong one.

TIERCTL_TEST_EXAMPLES makes the search longer, and random.
"""

import os

import pytest
from hypothesis import Phase

from support.promises import Run, search
from tierctl.policies.config.keep_rules.best import BestOf
from tierctl.policies.planning import planner, retention
from tierctl.policies.planning.context import PlanContext
from tierctl.policies.planning.lineage import Lineage


def test_no_order_of_events_breaks_a_promise():
    examples = os.environ.get("TIERCTL_TEST_EXAMPLES")
    search(Run, int(examples or 100), derandomize=not examples)


def nothing(*_, **__):
    return {}


FAULTS = {
    "pins are ignored": (retention, "_pins", nothing),
    "leases are ignored": (retention, "in_use", nothing),
    "nothing is held for a later tier": (retention, "held_for_later", nothing),
    "the newest copy is not kept": (retention, "_not_yet_replaced", nothing),
    "home being down is ignored": (retention, "why_no_deletions", nothing),
    "best picks nothing": (BestOf, "pick", nothing),
    "divergence is ignored": (PlanContext, "diverged", set()),
    "a rollback changes nothing": (Lineage, "on_line", lambda *_: True),
    "every tier looks full": (planner._TierPlanner, "_room_to_expect", lambda *_: 0),
}


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.parametrize("fault", FAULTS)
def test_the_search_finds_a_fault_that_is_put_into_the_planner(fault, monkeypatch):
    monkeypatch.setattr(*FAULTS[fault])
    with pytest.raises(AssertionError):
        search(Run, 1000, derandomize=True, phases=[Phase.generate])
