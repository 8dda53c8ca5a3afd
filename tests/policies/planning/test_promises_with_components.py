"""Searches for an order of events that breaks a promise in a run with bases and `keep_weights`."""

import json
import os
import sys

import pytest
from hypothesis import Phase
from hypothesis import strategies as st
from hypothesis.stateful import initialize, invariant, rule

from support.promises import KEEP, Run, policies, search
from support.world import World
from tierctl.policies.planning import weights
from tierctl.policies.planning.actions import Copy, Delete
from tierctl.policies.planning.eviction import losses
from tierctl.tiers.inventory import Listing
from tierctl.tiers.layout import checkpoint_of, is_base_id, is_component_id, weights_id


@st.composite
def policies_with_weights(draw):
    tiers = json.loads(draw(policies()))
    for name, tier in tiers.items():
        if name != "host" and draw(st.booleans()):
            tier["keep_weights"] = draw(KEEP) | draw(st.sampled_from([{}, {"daily": 999}]))
    return json.dumps(tiers)


class RunWithComponents(Run):
    @initialize(
        policy=policies_with_weights(),
        incremental=st.booleans(),
        losses=st.lists(st.integers(0, 5), max_size=5),
    )
    def begin(self, policy, incremental, losses):
        self.start(World(policy, incremental=incremental), losses)

    @rule(base=st.integers(0, 2), losses=st.lists(st.integers(0, 5), min_size=1, max_size=3))
    def change_the_base(self, base, losses):
        self.world.base = base
        self.train(losses, hours=20)

    def check(self, action, seen):
        if not is_component_id(action.subject):
            super().check(action, seen)
        elif isinstance(action, Copy):
            assert action.subject in self.world.view().with_weights.checkpoints, "copied from nothing sealed"
        elif isinstance(action, Delete):
            assert not seen[action.tier].needing(action.subject), "a needed component was to be deleted"
            if not is_base_id(action.subject):
                self.check_deletion_of_weights(action, seen)

    def check_what_no_race_may_break(self, action, seen):
        if not is_component_id(action.subject):
            super().check_what_no_race_may_break(action, seen)

    def check_deletion_of_weights(self, action, seen):
        id, tier = checkpoint_of(action.subject), self.world.tiers[action.tier]
        rules = self.world.policy.tier(action.tier).keep_weights
        if not rules or self.saved[id].diverged or action.tier in self.may_be_freed:
            return
        others = self.healthy(map(checkpoint_of, tier.weights.keys() - {action.subject}))
        assert not rules.milestones or self.is_no_first_milestone(id, others), "a milestone's weights went"
        if rules.best and not self.world.down and self.loss[id] is not None:
            scores = (self.loss[other] for other in others)
            assert any(s is not None and s <= self.loss[id] for s in scores), "the best weights went"
        newer = [other for other in others if self.saved[other].position > self.saved[id].position]
        if id in self.line(seen):
            assert len(newer) >= (rules.last or 0), "some of the last weights went"

    def is_no_first_milestone(self, id, others):
        step = self.saved[id].step
        return step % 4 or not step or any(self.saved[other].step == step for other in others)

    @invariant()
    def no_sealed_copy_lacks_a_component_and_each_counts_once(self):
        for name, tier in self.world.tiers.items():
            sealed = [*tier.copies.values(), *tier.weights.values()]
            present = {*filter(is_base_id, tier.components), *tier.weights}
            sizes = {id: size for copy in sealed for id, size in copy.components.items()}
            assert sizes.keys() <= present, f"a copy on {name} lacks a component"
            sizes |= {copy.id: copy.bytes - sum(copy.components.values()) for copy in sealed}
            assert tier.used == sum(sizes.values())

    def teardown(self):
        """Once all is well again, every day has its weights or a reported loss, and no component is spare."""
        if not hasattr(self, "world") or sys.exc_info()[0]:
            return
        super().teardown()
        world = self.world
        for name, tier in world.tiers.items():
            needed = {id for c in (*tier.copies.values(), *tier.weights.values()) for id in c.components}
            assert tier.components <= needed | tier.weights.keys(), f"{name} has a base that nothing needs"
        last = [tier for tier in world.policy.tiers if tier.promote != "manual"][-1]
        is_thinned = any(tier.every and tier.every.steps for tier in world.policy.tiers)
        if last.keep_weights and last.keep_weights.daily == 999 and not is_thinned:
            stored = [
                id for id in self.healthy(self.saved) if weights_id(id) in world.tiers[last.name].weights
            ]
            days = {self.saved[id].time.date() for id in stored}
            days |= {loss.checkpoint.time.date() for loss in losses(world.policy, world.view(), world.now)}
            expected = {self.saved[id].time.date() for id in self.healthy(self.saved)}
            assert days == expected, "a day's weights are missing, and no loss is reported"


@pytest.mark.slow
def test_no_order_of_events_breaks_a_promise():
    examples = os.environ.get("TIERCTL_TEST_EXAMPLES")
    search(RunWithComponents, int(examples or 60), derandomize=not examples)


FAULTS = {
    "nothing needs a component": (Listing, "needing", lambda *_: []),
    "no base is deleted": (Listing, "unneeded_bases", []),
    "keep_weights is ignored": (weights, "policy_for_weights", lambda policy: policy),
}


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.parametrize("fault", FAULTS)
def test_the_search_finds_a_fault_that_is_put_into_the_planner(fault, monkeypatch):
    monkeypatch.setattr(*FAULTS[fault])
    with pytest.raises(AssertionError):
        search(RunWithComponents, 1000, derandomize=True, phases=[Phase.generate])
