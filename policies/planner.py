"""Decides which copies to make and which to delete. The mover and every command share it."""

from collections.abc import Iterator
from dataclasses import replace
from datetime import datetime

from tierctl.policies import retention
from tierctl.policies.actions import Action, Copy, CopyMarks, Delete, Plan, Sweep
from tierctl.policies.schema import Policy, TierPolicy
from tierctl.policies.situation import Request, Situation
from tierctl.policies.units import format_size
from tierctl.policies.wants import Wants, wants
from tierctl.tiers.inventory import Inventory
from tierctl.tiers.manifest import Manifest
from tierctl.tiers.marks import Receipt


def plan(policy: Policy, inventory: Inventory, now: datetime, request: Request | None = None) -> Plan:
    """Deletions count only copies that are sealed now, so carrying a plan out can lead to another."""
    situation = Situation(policy, inventory, now, request or Request())
    wanted = wants(situation)
    actions: list[Action] = []
    kept: dict[tuple[str, str], list[str]] = {}
    for tier in policy.tiers:
        planner = _TierPlanner(situation, tier, wanted)
        actions += planner.actions()
        kept.update({(tier.name, id): reasons for id, reasons in planner.kept.items()})
    return Plan(actions, kept)


def room_on(tier: TierPolicy, inventory: Inventory) -> float:
    listing = inventory[tier.name]
    free = listing.space.free if listing.space else float("inf")
    return max(0, min(free, tier.capacity - listing.used) if tier.capacity else free)


def no_room(tier: TierPolicy, step: int, size: int, room: float) -> str:
    advice = 'run "tierctl clean"' if tier.per_node else "make room there"
    within = f" within its capacity of {format_size(tier.capacity)}" if tier.capacity else ""
    return (
        f'tier "{tier.name}" is full: step {step} needs {format_size(size)} and {format_size(room)} is free'
        f"{within} at {tier.path}; keep fewer checkpoints on it or {advice}"
    )


class _TierPlanner:
    def __init__(self, situation: Situation, tier: TierPolicy, wanted: Wants) -> None:
        self.situation = situation
        self.request = situation.request
        self.inventory = situation.inventory
        self.tier = tier
        self.listing = self.inventory[tier.name]
        self.wanted = wanted
        self.frozen = retention.why_nothing_goes(situation, tier)
        self.held = retention.held_for_later(situation, tier, wanted)
        self.busy = retention.in_use(situation, tier)
        self.kept = {} if self.listing.error else retention.reasons_to_keep(situation, tier)
        self.only_held = self.held.keys() - self.kept.keys() - self.busy.keys()
        for id, reason in [*self.held.items(), *self.busy.items(), *self._awaited()]:
            if id in self.listing.copies:
                self.kept.setdefault(id, []).append(reason)

    def actions(self) -> list[Action]:
        copies = self._copies()
        if self.listing.error:
            return [*copies]
        deletions = {delete.subject: delete for delete in [*self._unwanted(), *self._released()]}
        room = 0 if self.tier.name in self.request.full else room_on(self.tier, self.inventory)
        room += sum(self.listing.copies[id].footprint for id in deletions if id in self.listing.copies)
        evictions = self._make_room(copies, room)
        deletions.update({delete.subject: delete for delete in evictions})
        for id in deletions:
            self.kept.pop(id, None)
        room = room_on(self.tier, self.inventory) + sum(
            self.listing.copies[id].footprint for id in deletions if id in self.listing.copies
        )
        return [
            *self._marks(needed=bool(copies)),
            *(
                Sweep(id, self.tier.name)
                for id in sorted(self.listing.leftovers - {c.subject for c in copies})
            ),
            *deletions.values(),
            *(self._checked_for_room(copy, room) for copy in copies),
        ]

    def _marks(self, needed: bool) -> Iterator[CopyMarks]:
        """Marks go to home, and down with the checkpoints."""
        is_home = self.tier.name == self.situation.policy.home.name
        if is_home or ((needed or self.listing.copies) and not self.tier.is_memory):
            marks = self.inventory.marks.by_name.items()
            lacking = [
                m for name, m in marks if name not in self.listing.marks and not isinstance(m, Receipt)
            ]
            if lacking:
                yield CopyMarks(tuple(lacking), self.tier.name)

    def _copies(self) -> list[Copy]:
        """Pins first, since they are irreplaceable; then the newest, since a restart needs it."""
        checkpoints, pinned = self.inventory.checkpoints, self.inventory.marks.labels
        reasons = dict(self.wanted[self.tier.name])
        urgent = self.request.vacate if self._refuge() == self.tier.name else None
        if urgent:
            reasons.setdefault(urgent, "its memory is needed")
        order = sorted(reasons, key=lambda id: (id == urgent, id in pinned, checkpoints[id].position))
        return [Copy(checkpoints[id], self.tier.name, reasons[id], id == urgent) for id in reversed(order)]

    def _refuge(self) -> str | None:
        """The next working tier, if the checkpoint that must leave memory is nowhere else."""
        id, (first, *lower) = self.request.vacate, self.situation.policy.training_tiers
        if id is None or id in self.request.damaged or self.inventory.sources(id) != [first.name]:
            return None
        size = self.inventory.checkpoints[id].bytes
        working = [
            t for t in lower if not self.inventory[t.name].error and t.name not in self.request.failing
        ]
        roomy = [tier for tier in working if not tier.capacity or tier.capacity >= size]
        return next((tier.name for tier in roomy or lower), None)

    def _awaited(self) -> Iterator[tuple[str, str]]:
        id = self.request.vacate
        if id and not self.tier.is_memory and id in self.situation.ids_on(self.situation.policy.tiers[:1]):
            yield id, "leaving memory"

    def _unwanted(self) -> Iterator[Delete]:
        copies = self.situation.pool(self.tier).checkpoints
        staying = [copy for copy in copies if copy.id in self.kept]
        for id in sorted(self.listing.copies.keys() - self.kept.keys(), key=self._position):
            if self.frozen:
                self.kept[id] = [self.frozen]
                continue
            reason = (
                "no rule keeps it" if id in self.situation.lineage.live else "abandoned, and no rule keeps it"
            )
            anchors = [(self.tier.name, copy.id) for copy in staying[-1:]]
            yield Delete(id, self.tier.name, reason, (*anchors, *self._next_copy_down(id)))

    def _released(self) -> Iterator[Delete]:
        """Copies that go against the rules, because their space is needed and they are safe below."""
        name, vacate = self.tier.name, self.request.vacate
        if name in self.request.release and not self.frozen:
            for id in sorted(self.listing.copies.keys() - self.busy.keys(), key=self._position):
                if lower := self._next_copy_down(id, skipping=self.request.release):
                    yield Delete(id, name, f'safe on "{lower[0][0]}"', lower)
        if (
            vacate
            and self.tier.is_memory
            and vacate not in retention.in_use(self.situation, self.tier, forced=True)
        ):
            lower = self._next_copy_down(vacate)
            if vacate in self.listing.copies and lower:
                yield Delete(
                    vacate, name, f'its memory is needed, and it is safe on "{lower[0][0]}"', lower, True
                )
            elif (
                vacate in self.listing.unreadable
                or vacate in self.request.damaged & self.listing.copies.keys()
            ):
                yield Delete(vacate, name, "its memory is needed, and it is damaged", forced=True)

    def _make_room(self, copies: list[Copy], room: float) -> list[Delete]:
        """Gives up the oldest held copies, but only if that lets the next checkpoint in."""
        candidates = sorted(self.only_held - self.inventory.marks.labels.keys(), key=self._position)
        if copies:
            need = copies[0].checkpoint.bytes
            candidates = [id for id in candidates if self._position(id) < copies[0].checkpoint.position]
        elif self.request.incoming and self.request.incoming[0] == self.tier.name:
            need = self.request.incoming[1]
        else:
            return []
        evictions = []
        for id in [] if self.frozen else candidates:
            if room >= need:
                break
            room += self.listing.copies[id].footprint
            reason = f"the tier is full, although it is {self.held[id]}"
            evictions.append(Delete(id, self.tier.name, reason, for_room=True))
        return evictions if room >= need else []

    def _checked_for_room(self, copy: Copy, room: float) -> Copy:
        checkpoint: Manifest = copy.checkpoint
        # An interrupted copy already takes up some of what it needs.
        if checkpoint.bytes <= room or (checkpoint.id in self.listing.leftovers and not self.tier.capacity):
            return copy
        return replace(copy, obstacle=no_room(self.tier, checkpoint.step, checkpoint.bytes, room))

    def _next_copy_down(self, id: str, skipping: frozenset[str] = frozenset()) -> tuple[tuple[str, str], ...]:
        lower = (t.name for t in self.situation.below(self.tier) if t.name not in skipping)
        return tuple((name, id) for name in lower if id in self.inventory[name].copies)[:1]

    def _position(self, id: str) -> tuple[object, ...]:
        return self.listing.copies[id].position
