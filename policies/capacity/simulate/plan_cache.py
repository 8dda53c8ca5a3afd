"""A scheduler that reuses a plan when the tiers are again as they were, only with later checkpoints."""

from collections.abc import Hashable, Mapping
from dataclasses import replace
from datetime import datetime
from functools import lru_cache
from itertools import repeat
from operator import contains, eq

from tierctl.policies.capacity.simulate.shortcuts import CALENDAR_RULES, picks_by_age
from tierctl.policies.config.schema import Policy
from tierctl.policies.planning.actions import Action, Copy, Delete
from tierctl.policies.planning.cadence import interval_of
from tierctl.policies.planning.context import Request
from tierctl.policies.planning.lineage import Lineage
from tierctl.policies.planning.scheduler import Scheduler
from tierctl.tiers.format.manifest import Manifest
from tierctl.tiers.inventory import Inventory

_NO_REQUEST = Request()
_MOST_PLANS = 2048


class CachingScheduler(Scheduler):
    """Calls the planner once for each arrangement of checkpoints on the tiers.

    Rules that pick by age see only the checkpoints' order, and which of them share a calendar period or an
    interval of a tier's `every`. So a steady run repeats a few arrangements.
    """

    def __init__(self, policy: Policy, inventory: Inventory) -> None:
        super().__init__(policy, inventory, inventory.listings, retries=False)
        self._is_possible = all(map(picks_by_age, policy.tiers))
        self._limited = [tier.name for tier in policy.tiers if tier.capacity]
        self._plans: dict[Hashable, tuple[list[str], list[Action]]] = {}
        """For each arrangement, the ids that it had, oldest first, and their plan."""
        rules = [(tier.name, rule) for tier in policy.tiers for rule in tier.all_keep_rules]
        periods = [rule.period_of for _, rule in rules if isinstance(rule, CALENDAR_RULES)]
        self._dated = {name for name, rule in rules if isinstance(rule, CALENDAR_RULES)}
        """The tiers for which a copy's reason may name a date, and so cannot be reused."""
        intervals, zone = [tier.every for tier in policy.tiers if tier.every], policy.zone

        @lru_cache(4096)
        def place_in_time(step: int, time: datetime) -> tuple[float, ...]:
            numbers = (interval_of(every, step, time, zone) for every in intervals)
            return step, *numbers, *(period_of(time.astimezone(zone)) for period_of in periods)

        self._place_in_time = place_in_time

    def _plan(self, date: datetime, request: Request) -> list[Action]:
        if not self._is_possible or request != _NO_REQUEST or (arrangement := self._arrangement()) is None:
            return super()._plan(date, request)
        checkpoints = self.inventory.with_weights.checkpoints
        if known := self._plans.get(arrangement):
            renamed = dict(zip(known[0], checkpoints, strict=True))
            actions = [_renamed(action, renamed, checkpoints) for action in known[1]]
            copies = (a for a in actions if isinstance(a, Copy) and a.tier in self._dated)
            if not any(map(self._scope.allows, copies)):
                return actions
        actions = super()._plan(date, request)
        if all(isinstance(a, Delete) or (isinstance(a, Copy) and not a.obstacle) for a in actions):
            if len(self._plans) == _MOST_PLANS:
                self._plans.clear()
            self._plans[arrangement] = list(checkpoints), actions
        return actions

    def _arrangement(self) -> Hashable | None:
        """All that the plan depends on. None during an outage, after the job, or with an abandoned copy."""
        inventory = self.inventory.with_weights
        listings = inventory.listings.values()
        if any(listing.error or listing.marks for listing in listings):
            return None
        on_line, tiers = Lineage(inventory).on_line, [listing.copies for listing in listings]
        found: list[Hashable] = [len(listing.components) for listing in listings]
        found += [self.inventory[name].used for name in self._limited]
        previous: tuple[float, ...] = ()
        for id, checkpoint in inventory.checkpoints.items():
            if not on_line(checkpoint.position):
                return None
            numbers = self._place_in_time(checkpoint.step, checkpoint.time)
            shared, holders = map(eq, numbers, previous), map(contains, tiers, repeat(id))
            found.append((checkpoint.is_weights_only, *shared, *holders))
            previous = numbers
        return tuple(found)


def _renamed(action: Action, ids: Mapping[str, str], checkpoints: Mapping[str, Manifest]) -> Action:
    def places(old: tuple[tuple[str, str], ...]) -> tuple[tuple[str, str], ...]:
        return tuple((tier, ids.get(id, id)) for tier, id in old)

    if isinstance(action, Copy):
        return replace(action, checkpoint=checkpoints[ids[action.subject]])
    assert isinstance(action, Delete)
    subject = ids.get(action.subject, action.subject)  # A base keeps its id.
    return replace(
        action, subject=subject, relies_on=places(action.relies_on), read_back=places(action.read_back)
    )
