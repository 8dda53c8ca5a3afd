"""Finds the work that the planner can be spared, because its outcome is known. Long runs stay fast that way.

Tests compare whole simulations with and without these shortcuts.
"""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from datetime import datetime

from tierctl.policies.capacity.scenario import Timing
from tierctl.policies.config.keep_rules.calendar import Daily, Hourly, Monthly, Weekly
from tierctl.policies.config.keep_rules.last import Last
from tierctl.policies.config.keep_rules.rule import Everything
from tierctl.policies.config.schema import Policy, TierPolicy
from tierctl.policies.planning.actions import Action, Copy
from tierctl.policies.planning.cadence import interval_of
from tierctl.policies.planning.lineage import Lineage
from tierctl.tiers import layout
from tierctl.tiers.inventory import Inventory, Listing

CALENDAR_RULES = (Hourly, Daily, Weekly, Monthly)
_OLDER_SHOWN = 4


def picks_by_age(tier: TierPolicy) -> bool:
    """Whether the tier's rules obey its `every`, and read neither metrics nor the clock."""
    return all(isinstance(rule, (Last, Everything, *CALENDAR_RULES)) for rule in tier.all_keep_rules)


class MemoryOnlySaves:
    """Recognises the saves that no tier below memory takes, since each has a copy from its `every` interval.

    For such a save, the planner only deletes the oldest copy in memory.
    """

    def __init__(self, timing: Timing, planned: Policy) -> None:
        """`planned` is the policy as the simulation's scheduler has it."""
        memory, *lower = planned.tiers
        self.kept = (memory.rules and memory.rules.last) or 0
        """How many copies stay in memory."""
        self._memory, self._zone = memory.name, planned.zone
        self._filled = [tier for tier in lower if tier.promote == "auto"]
        self._is_possible = (
            memory.is_memory
            and [type(rule) for rule in memory.keep_rules] == [Last]
            and (self.kept + 1) * timing.footprint(timing.policy.tiers[0])
            <= timing.capacity(timing.policy.tiers[0])
            and all(map(picks_by_age, lower))
            and all(tier.every for tier in self._filled)
            # Otherwise a nightly tier would pick from memory.
            and [tier.promote for tier in lower[:1]] == ["auto"]
        )

    def intervals_served(self, inventory: Inventory, planned: Iterable[Action]) -> list[float] | None:
        """The `intervals` of a save that stays in memory. None if the planner must see the next save."""
        if not self._is_possible:
            return None
        in_memory = inventory[self._memory].copies
        for copy in (action for action in planned if isinstance(action, Copy)):
            if copy.obstacle or copy.checkpoint.checkpoint_id in in_memory:
                return None
        live = Lineage(inventory).live
        if len(in_memory) > self.kept or not in_memory.keys() <= live.keys():
            return None
        served = []
        for tier in self._filled:
            copies = inventory[tier.name].copies
            if not (newest := next((c for c in reversed(live.values()) if c.id in copies), None)):
                return None
            assert tier.every
            served.append(interval_of(tier.every, newest.step, newest.time, self._zone))
        return served

    def intervals(self, step: int, time: datetime) -> list[float]:
        """The interval of each tier's `every` that a save belongs to."""
        return [interval_of(tier.every, step, time, self._zone) for tier in self._filled if tier.every]


def archives_by_day(policy: Policy, listings: Mapping[str, Listing]) -> dict[str, Listing]:
    """The listings of the tiers that only the nightly job reaches, without their old copies.

    By day, a plan depends only on what such a tier wants from the others. Copies that are older than all of
    theirs do not change that, except the last few, which may be of the same day, week or month.
    """
    trimmed = [t.name for t in policy.tiers if not t.training_access and t.rules and picks_by_age(t)]
    others = (listing.with_weights.copies for name, listing in listings.items() if name not in trimmed)
    oldest = min((copy.position for copies in others for copy in copies.values()), default=None)
    if len(trimmed) != 1 or oldest is None:
        return {}
    listing, hidden = listings[trimmed[0]], set[str]()
    for copies in (listing.copies, listing.weights_only):
        older = sorted((c for c in copies.values() if c.position < oldest), key=lambda c: c.position)
        hidden.update(id for c in older[:-_OLDER_SHOWN] for id in (c.id, layout.weights_id(c.id)))
    return {trimmed[0]: without(listing, hidden)}


def without(listing: Listing, folders: set[str]) -> Listing:
    return replace(
        listing,
        copies={id: copy for id, copy in listing.copies.items() if id not in folders},
        weights={id: copy for id, copy in listing.weights.items() if id not in folders},
        components=listing.components - folders,
    )
