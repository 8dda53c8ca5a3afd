"""Decides which copies to make and which to delete. The mover and every command share it."""

import math
from bisect import bisect_left
from collections.abc import Container, Iterable, Iterator
from dataclasses import replace
from datetime import datetime
from functools import cached_property
from itertools import accumulate

from tierctl.policies import retention
from tierctl.policies.actions import Action, Copy, CopyMarks, Delete, Plan, Replicate, Sweep
from tierctl.policies.read_back import with_read_backs
from tierctl.policies.schema import Policy, TierPolicy
from tierctl.policies.situation import Request, Situation
from tierctl.policies.units import format_size
from tierctl.policies.wants import Wants, wants
from tierctl.tiers.inventory import Inventory, Listing
from tierctl.tiers.manifest import Manifest
from tierctl.tiers.urls import without_password

_Places = tuple[tuple[str, str], ...]
"""Copies, each as (tier, checkpoint)."""


def plan(policy: Policy, inventory: Inventory, now: datetime, request: Request | None = None) -> Plan:
    """No action counts on another's success, so carrying a plan out can lead to a further one."""
    situation = Situation(policy, inventory, now, request or Request())
    wanted = wants(situation)
    actions: list[Action] = []
    kept: dict[tuple[str, str], list[str]] = {}
    dependable: dict[str, set[str]] = {}
    for tier in reversed(policy.tiers):  # A deletion may rely only on lower copies that stay.
        planner = _TierPlanner(situation, tier, wanted, dependable)
        actions[:0] = planner.actions()
        kept.update({(tier.name, id): reasons for id, reasons in planner.kept.items()})
        dependable = {tier.name: planner.dependable, **dependable}
    return Plan(with_read_backs(situation, wanted, actions), kept)


def room_on(tier: TierPolicy, inventory: Inventory) -> float:
    return _room(tier, inventory[tier.name])


def _room(tier: TierPolicy, listing: Listing) -> float:
    free = listing.space.free if listing.space else math.inf
    return max(0, min(free, tier.capacity - listing.used) if tier.capacity else free)


def no_room(tier: TierPolicy, step: int, size: int, room: float) -> str:
    advice = 'run "tierctl clean"' if tier.per_node else "make room there"
    within = f" within its capacity of {format_size(tier.capacity)}" if tier.capacity else ""
    return (
        f'tier "{tier.name}" is full: step {step} needs {format_size(size)} and {format_size(room)} is free'
        f"{within} at {without_password(tier.path)}; keep fewer checkpoints on it or {advice}"
    )


class _TierPlanner:
    def __init__(self, situation: Situation, tier: TierPolicy, wanted: Wants, lower: dict[str, set[str]]):
        """`lower` has the dependable copies of each tier below, the nearest first."""
        self.situation = situation
        self.request = situation.request
        self.inventory = situation.inventory
        self.tier = tier
        self.listing = self.inventory[tier.name]
        self.wanted = wanted[tier.name]
        self.lower = lower
        self.frozen = retention.why_nothing_goes(situation, tier)
        self.held = {} if self.frozen else retention.held_for_outages(situation, tier)
        self.held |= retention.held_for_later(situation, tier, wanted)
        self.busy = retention.in_use(situation, tier) | self._leaving_memory()
        self.kept = {} if self.listing.error else retention.reasons_to_keep(situation, tier)
        self.only_held = self.held.keys() - self.kept.keys() - self.busy.keys()
        for id, reason in [*self.held.items(), *self.busy.items()]:
            if id in self.listing.copies:
                self.kept.setdefault(id, []).append(reason)
        if self.frozen:
            self.kept |= {id: [self.frozen] for id in self.listing.copies if id not in self.kept}
        self.dependable = self.kept.keys() & situation.counted[tier.name]

    def actions(self) -> list[Action]:
        """Takes out of `kept` what has to go in spite of its reasons."""
        copies = self._copies()
        if self.listing.error:
            return [*copies]
        deletions = {d.subject: d for d in [*self._unwanted(), *self._released(), *self._vacated()]}
        deletions |= {d.subject: d for d in self._evictions(copies, deletions)}
        for id in deletions:
            self.kept.pop(id, None)
        return [
            *self._marks(needed=bool(copies)),
            *self._sweeps(copies),
            *deletions.values(),
            *self._checked_for_room(copies),
            *self._replicas(),
        ]

    # What comes

    def _marks(self, needed: bool) -> Iterator[CopyMarks]:
        """Marks go to home, and down with the checkpoints."""
        is_home = self.tier.name == self.situation.policy.home.name
        takes_marks = is_home or ((needed or self.listing.copies) and not self.tier.is_memory)
        if takes_marks and (lacking := self.inventory.marks_lacking_on(self.tier.name)):
            yield CopyMarks(lacking, self.tier.name)

    def _copies(self) -> list[Copy]:
        """Pins first, since they are irreplaceable; then the newest, since a restart needs it."""
        checkpoints, pinned = self.inventory.checkpoints, self.inventory.marks.labels
        reasons, urgent = dict(self.wanted), {}
        if self._refuge() == self.tier.name and self.request.vacate:
            urgent[self.request.vacate] = "its memory is needed"
        if self._haven() == self.tier.name and self.request.rescue:
            urgent[self.request.rescue] = "it must outlive its nodes"
        reasons = urgent | reasons
        order = sorted(reasons, key=lambda id: (id in urgent, id in pinned, checkpoints[id].position))
        copies = (Copy.to(self.tier, self.inventory, id, reasons[id], id in urgent) for id in reversed(order))
        return [copy for copy in copies if self.request.crew or not copy.needs_all_nodes]

    def _replicas(self) -> Iterator[Replicate]:
        crew = self.request.crew
        parts = (
            tuple(p for partner in crew.partners[: self.tier.replicas - 1] for p in partner) if crew else ()
        )
        for copy in reversed(self._oldest_first(self.kept)) if crew and parts else ():
            if crew and copy.held and copy.spare is None and copy.position.generation == crew.generation:
                yield Replicate(copy.id, self.tier.name, parts)

    def _haven(self) -> str | None:
        """The first working tier that all nodes see, if the checkpoint to rescue is on none."""
        shared = [tier for tier in self.situation.policy.training_tiers if not tier.per_node]
        holders = self.inventory.sources(self.request.rescue) if self.request.rescue else []
        if not holders or any(tier.name in holders for tier in shared):
            return None
        return next((tier.name for tier in self._working(shared) or shared), None)

    def _working(self, tiers: list[TierPolicy]) -> list[TierPolicy]:
        return [t for t in tiers if not self.inventory[t.name].error and t.name not in self.request.failing]

    def _refuge(self) -> str | None:
        """The next working tier, if the checkpoint that must leave memory is nowhere else."""
        id, (first, *lower) = self.request.vacate, self.situation.policy.training_tiers
        if id is None or id in self.situation.unusable:
            return None
        if [t for t in self.inventory.sources(id) if id not in self.inventory[t].damaged] != [first.name]:
            return None
        sizes = {tier.name: Copy.to(tier, self.inventory, id, "").size for tier in lower}
        roomy = [t for t in self._working(lower) if not t.capacity or t.capacity >= sizes[t.name]]
        return next((tier.name for tier in roomy or lower), None)

    def _checked_for_room(self, copies: list[Copy]) -> Iterator[Copy]:
        """Planned deletions make no room yet: they may fail, or be someone else's to carry out."""
        room = _room(self.tier, self.listing)
        for copy in copies:
            size = self._need(copy)
            # An interrupted copy already takes up some of what it needs.
            if size <= room or (copy.subject in self.listing.leftovers and not self.tier.capacity):
                room = max(0, room - size)
                yield copy
            else:
                yield replace(copy, obstacle=no_room(self.tier, copy.checkpoint.step, size, room))

    def _need(self, copy: Copy) -> int:
        return copy.size * (self.tier.replicas if copy.outcome.is_share else 1)

    # What goes

    def _sweeps(self, copies: list[Copy]) -> list[Sweep]:
        """Spares what a copy will go on from, and the last files of a pin that has lost its manifest."""
        if self.frozen or not self.listing.leftovers:
            return []
        spared = {copy.subject for copy in copies}
        if not self.tier.is_memory:
            spared |= self.listing.unclaimed & {pin.checkpoint for pin in self.inventory.lost_pins}
        leftovers = sorted(self.listing.leftovers - spared)
        return [Sweep(id, self.tier.name, self.listing.why_left(id)) for id in leftovers]

    def _unwanted(self) -> Iterator[Delete]:
        for copy in self._oldest_first(self.listing.copies.keys() - self.kept.keys()):
            reason = retention.why_it_goes(self.situation, copy)
            relies_on = (*self._anchor, *self._next_copy_down(copy.id))
            yield Delete(copy.id, self.tier.name, reason, relies_on, could_repair=self._repairable(copy.id))

    def _released(self) -> Iterator[Delete]:
        if self.tier.name in self.request.release and not self.frozen:
            for copy in self._oldest_first(self.listing.copies.keys() - self.busy.keys()):
                if lower := self._next_copy_down(copy.id, skipping=self.request.release):
                    yield Delete(copy.id, self.tier.name, f'safe on "{lower[0][0]}"', lower)

    def _vacated(self) -> Iterator[Delete]:
        id, name = self.request.vacate, self.tier.name
        if not (id and self.tier.is_memory) or id in retention.in_use(self.situation, self.tier, forced=True):
            return
        if id in self.listing.copies and (lower := self._next_copy_down(id)):
            yield Delete(id, name, f'its memory is needed, and it is safe on "{lower[0][0]}"', lower, True)
        elif id in self.listing.unreadable or (id in self.situation.unusable and id in self.listing.copies):
            yield Delete(id, name, "its memory is needed, and it is damaged", forced=True)

    def _leaving_memory(self) -> dict[str, str]:
        id, first = self.request.vacate, self.situation.policy.tiers[0]
        is_leaving = id in self.inventory[first.name].copies and not self.tier.is_memory
        rescued = {self.request.rescue: "rescued"} if self.request.rescue and not self.tier.per_node else {}
        return rescued | ({id: "leaving memory"} if id and is_leaving else {})

    def _evictions(self, copies: list[Copy], going: Iterable[str]) -> list[Delete]:
        """Gives up the oldest held copies, but only if that lets a newer or a pinned checkpoint in."""
        pinned = self.inventory.marks.labels
        needs: list[tuple[int, Manifest | None]] = [
            (self._need(copy), None if copy.subject in pinned else copy.checkpoint) for copy in copies
        ]
        if self.request.incoming and self.request.incoming[0] == self.tier.name:
            needs.append((self.request.incoming[1], None))
        if self.frozen or not needs:
            return []
        going = {id for id in going if id in self.listing.copies}
        room = self._room_to_expect(max(size for size, _ in needs), going)
        held = self._oldest_first(self.only_held - pinned.keys() - going)
        room_without = list(accumulate((copy.footprint for copy in held), initial=room))
        for size, newcomer in needs:
            count = bisect_left(room_without, size)
            if count == 0:  # Once it is in, the rules may free more.
                return []
            if count <= len(held) and not (newcomer and newcomer.position < held[count - 1].position):
                return [self._eviction(copy.id) for copy in held[:count]]
        return []

    def _eviction(self, id: str) -> Delete:
        reason, higher = f"the tier is full, although it is {self.held[id]}", self._repairable(id)
        return Delete(id, self.tier.name, reason, self._anchor, for_room=True, could_repair=higher)

    def _room_to_expect(self, largest_need: int, going: set[str]) -> float:
        """Once what goes anyway has gone."""
        refused = self.tier.name in self.request.full
        # Leftovers are of unknown size, so the free space is not believed until a write has failed.
        listing = (
            replace(self.listing, space=None) if self.listing.leftovers and not refused else self.listing
        )
        room = _room(self.tier, listing)
        if refused and room >= largest_need:  # A quota, which the listing does not show.
            room = 0
        return room + sum(listing.copies[id].footprint for id in going)

    @cached_property
    def _anchor(self) -> _Places:
        """The newest copy that stays, and the newest live one, for which older ones are given up."""
        staying = self._oldest_first(self.dependable - self.only_held - self.request.damaged)
        live = [copy for copy in staying if copy.id in self.situation.lineage.live]
        return tuple(dict.fromkeys((self.tier.name, copy.id) for copy in [*live[-1:], *staying[-1:]]))

    def _next_copy_down(self, id: str, skipping: Container[str] = ()) -> _Places:
        for name, dependable in self.lower.items():
            if id in dependable and name not in skipping:
                return ((name, id),)
        return ()

    def _repairable(self, id: str) -> tuple[str, ...]:
        """No node's disk but home: one that hangs must not hold up the tiers that stand in for it."""
        if id in self.listing.damaged:
            return ()
        home = self.situation.policy.home.name
        higher = (t.name for t in self.situation.above(self.tier) if not t.per_node or t.name == home)
        return tuple(name for name in higher if id in self.inventory[name].copies)

    def _oldest_first(self, ids: Iterable[str]) -> list[Manifest]:
        return sorted((self.listing.copies[id] for id in ids), key=lambda copy: copy.position)
