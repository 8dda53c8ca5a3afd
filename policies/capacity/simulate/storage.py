"""Simulated tiers, and a mover that carries out the real planner's plans on them."""

from collections import Counter
from collections.abc import Generator
from contextlib import suppress
from dataclasses import replace
from datetime import datetime, timedelta
from typing import Any, NamedTuple

import simpy

from tierctl.errors import Unreachable
from tierctl.policies.capacity.history import History, Stay
from tierctl.policies.capacity.scenario import Timing
from tierctl.policies.capacity.simulate.settled import settled_copies
from tierctl.policies.config.schema import Policy, TierPolicy
from tierctl.policies.planning.actions import Action, Copy, CopyMarks, Delete, Plan, after
from tierctl.policies.planning.context import Request
from tierctl.policies.planning.keep_rules import KEEPS_EVERYTHING
from tierctl.policies.planning.planner import plan
from tierctl.tiers.format.manifest import Manifest
from tierctl.tiers.format.marks import Finish
from tierctl.tiers.inventory import Inventory, Listing

Process = Generator[simpy.Event, Any, None]

_RETIRE_EVERY = 32
_DOWN = Listing(error=Unreachable("it is down"))


class _Transfer(NamedTuple):
    checkpoint: str
    source: str
    process: simpy.Process


class Storage:
    """The tiers of all nodes count as one, with the capacity of all. Deleting takes no time."""

    def __init__(self, clock: simpy.Environment, timing: Timing, history: History) -> None:
        self.request = Request()
        self.changed = clock.event()
        self.down: set[str] = set()
        self.listings = {tier.name: Listing() for tier in timing.policy.tiers}
        self.given_up = dict.fromkeys(self.listings, 0)
        """How many copies each tier deleted for room, which were on no other."""
        self.was_full: set[str] = set()
        self._clock = clock
        self._timing = timing
        self._history = history
        self._retired: Counter[str] = Counter()
        self._turns = 0
        self._policy = _as_one_node(timing, self._retired)
        self._tiers = {tier.name: tier for tier in timing.policy.tiers}
        self._seconds = {tier.name: timing.write(tier) for tier in timing.policy.tiers}
        self._sources = {tier.name: timing.source(tier) for tier in timing.policy.tiers}
        self._filled = {tier.name for tier in timing.policy.tiers if tier.promote == "auto"}
        self._transfers: dict[str, _Transfer] = {}
        self._stays: dict[tuple[str, str], Stay] = {}

    @property
    def now(self) -> datetime:
        return self._history.start + timedelta(seconds=self._clock.now)

    @property
    def inventory(self) -> Inventory:
        return Inventory(self.listings | dict.fromkeys(self.down, _DOWN))

    def has_room(self, tier: TierPolicy) -> bool:
        copies = (
            len(self.listings[tier.name].copies) + self._retired[tier.name] + (tier.name in self._transfers)
        )
        return (copies + 1) * self._timing.footprint(tier) <= self._timing.capacity(tier)

    def write(self, copy: Copy, seconds: float) -> Process:
        """An interrupted write leaves nothing, and so does one to a tier that has gone down."""
        tier, checkpoint = copy.tier, copy.checkpoint
        size = self._timing.footprint(self._tiers[tier])
        stay = Stay(tier, checkpoint.id, checkpoint.step, size, copy.reason, self.now)
        self._history.stays.append(stay)
        try:
            yield self._clock.timeout(seconds)
            if tier not in self.down:
                stay.sealed, self._stays[tier, checkpoint.id] = self.now, stay
                self._apply(copy)
        finally:
            if not stay.sealed:
                stay.ended, stay.fate = self.now, "a failure interrupted it"

    def turn(self) -> None:
        """Plan, delete, and start what can start."""
        while True:
            planned = self._plan().actions
            actions = [action for action in planned if self._is_in_scope(action)]
            deleted = [self._delete(action) for action in actions if isinstance(action, Delete)]
            copies = [action for action in actions if isinstance(action, Copy)]
            if not (any(deleted) and any(copy.obstacle for copy in copies)):
                break
        self.was_full |= {copy.tier for copy in copies if copy.obstacle}
        possible = [copy for copy in copies if not copy.obstacle]
        for index, copy in enumerate(possible):
            if copy.tier not in self._transfers and (source := self._source(copy, possible[:index])):
                process = self._clock.process(self._transfer(copy))
                self._transfers[copy.tier] = _Transfer(copy.subject, source, process)
        self._turns += 1
        if self._turns % _RETIRE_EVERY == 0 and not self.down:
            self._retire(planned)
        changed, self.changed = self.changed, self._clock.event()
        changed.succeed()

    def archive(self) -> Process:
        """The nightly job."""
        nightly = {name for name, tier in self._tiers.items() if tier.promote == "nightly"}
        self._filled |= nightly
        self.turn()
        while nightly & self._transfers.keys():
            yield self.changed
        self._filled -= nightly

    def close(self, last: Manifest) -> Process:
        """A job's clean end, and the archive after it."""
        self._apply(
            CopyMarks(
                (Finish(generation=last.position.generation, checkpoint=last.id),), self._policy.home.name
            )
        )
        self.request = Request(
            final=last.id, release=frozenset(n for n, t in self._tiers.items() if t.is_memory)
        )
        self.turn()
        while self._transfers or self.down:
            yield self.changed
        yield from self.archive()
        self.turn()

    def explain_what_stays(self) -> None:
        kept = self._plan().kept
        for place, stay in self._stays.items():
            stay.fate = "; ".join(
                kept.get(place, ["no rule keeps it" if self._tiers[stay.tier].rules else KEEPS_EVERYTHING])
            )

    def lose_node(self) -> None:
        """Without replicas, each copy on the nodes now lacks a part."""
        for name, tier in self._tiers.items():
            if tier.per_node:
                self._cut_off(name)
                if min(tier.replicas, self._timing.scenario.nodes) == 1:
                    for id in [id for holder, id in self._stays if holder == name]:
                        self._remove(Delete(id, name, "a node was lost"))
                    del self._retired[name]
        self._policy = _as_one_node(self._timing, self._retired)
        self.turn()

    def go_down(self, tier: str, seconds: float) -> Process:
        self.down.add(tier)
        self._cut_off(tier)
        self.turn()
        yield self._clock.timeout(seconds)
        self.down.remove(tier)
        self.turn()

    def _plan(self) -> Plan:
        return plan(self._policy, self.inventory, self.now, self.request)

    def _retire(self, planned: list[Action]) -> None:
        """Otherwise each plan would take longer than the one before."""
        settled = settled_copies(self._timing.policy, self.listings, planned)
        for name, listing in self.listings.items():
            self._retired[name] += len(settled & listing.copies.keys())
            self.listings[name] = replace(
                listing, copies={id: c for id, c in listing.copies.items() if id not in settled}
            )
        self._policy = _as_one_node(self._timing, self._retired)

    def _is_in_scope(self, action: Action) -> bool:
        is_urgent = isinstance(action, Copy) and action.urgent
        return (action.tier in self._filled or is_urgent) and action.tier not in self.down

    def _source(self, copy: Copy, earlier: list[Copy]) -> str | None:
        """A disk. Memory only for the first tier that takes the copy, and never for the nightly job."""
        tiers = (
            self._tiers[name] for name, listing in self.listings.items() if copy.subject in listing.copies
        )
        holders = sorted(
            (tier for tier in tiers if tier.name not in self.down), key=lambda tier: tier.is_memory
        )
        usual = self._sources[copy.tier]
        if self._tiers[copy.tier].promote == "nightly" and usual and not usual.per_node and not copy.urgent:
            holders = [tier for tier in holders if not tier.per_node]
        if not holders or (holders[0].is_memory and any(other.subject == copy.subject for other in earlier)):
            return None
        return holders[0].name

    def _transfer(self, copy: Copy) -> Process:
        with suppress(simpy.Interrupt):
            yield from self.write(copy, self._seconds[copy.tier])
        del self._transfers[copy.tier]
        self.turn()

    def _cut_off(self, tier: str) -> None:
        for to, transfer in self._transfers.items():
            if tier in (to, transfer.source):
                transfer.process.interrupt()

    def _delete(self, action: Delete) -> bool:
        place = action.subject, action.tier
        if not action.forced and any(place == transfer[:2] for transfer in self._transfers.values()):
            return False
        self._remove(action)
        if action.for_room:  # Of a tier that is down, the planner cannot know that it has the copy.
            self.given_up[action.tier] += all(
                action.subject not in there.copies for there in self.listings.values()
            )
        return True

    def _remove(self, action: Delete) -> None:
        stay = self._stays.pop((action.tier, action.subject))
        stay.ended, stay.fate = self.now, action.reason
        self._apply(action)
        if action.subject == self.request.evict:
            self.request = replace(self.request, evict=None)

    def _apply(self, action: Action) -> None:
        self.listings[action.tier] = after(self.listings[action.tier], [action])


def _as_one_node(timing: Timing, retired: Counter[str]) -> Policy:
    def pooled(tier: TierPolicy) -> TierPolicy:
        if not tier.capacity:
            return tier
        copies = timing.capacity(tier) / timing.footprint(tier) - retired[tier.name]
        return tier.model_copy(update={"capacity": max(1, round(copies * timing.scenario.bytes))})

    return timing.policy.model_copy(update={"tiers": tuple(map(pooled, timing.policy.tiers))})
