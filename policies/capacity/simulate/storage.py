"""Simulated tiers, on which the real scheduler's tasks take simulated time."""

from collections.abc import Callable, Generator, Sequence
from dataclasses import replace
from datetime import datetime, timedelta
from typing import Any, NamedTuple

import simpy

from tierctl.errors import Full, Unreachable
from tierctl.policies.capacity.history import History
from tierctl.policies.capacity.scenario import Timing
from tierctl.policies.capacity.simulate.lifetimes import SAVED, Lifetimes, Save
from tierctl.policies.capacity.simulate.plan_cache import CachingScheduler
from tierctl.policies.capacity.simulate.retire import retired
from tierctl.policies.capacity.simulate.shortcuts import MemoryOnlySaves, archives_by_day
from tierctl.policies.config.keep_rules.rule import KEEPS_EVERYTHING
from tierctl.policies.config.schema import TierPolicy
from tierctl.policies.planning.actions import Action, Copy, CopyMarks, Delete, after
from tierctl.policies.planning.context import Request
from tierctl.policies.planning.planner import plan
from tierctl.policies.planning.scope import Scope
from tierctl.policies.planning.tasks import Batch, Postponed, Result
from tierctl.tiers import layout
from tierctl.tiers.format.manifest import Manifest
from tierctl.tiers.format.marks import Finish
from tierctl.tiers.inventory import Inventory, Listing

Process = Generator[simpy.Event, Any, None]

_RETIRE_EVERY = 32
_DOWN = Listing(error=Unreachable("it is down"))


class _Transfer(NamedTuple):
    """A copy that is being made."""

    checkpoint: str
    source: str
    bytes: int
    process: simpy.Process


class Storage:
    """The tiers of a simulated run. One scheduler does the work of the movers and of the nightly job.

    A per-node tier is modelled as one tier with the capacity of all nodes. Only copying takes time.
    """

    def __init__(self, clock: simpy.Environment, timing: Timing, history: History) -> None:
        self.request = Request()
        self.changed = clock.event()
        self.down: set[str] = set()
        self.listings: dict[str, Listing] = {tier.name: Listing() for tier in timing.policy.tiers}
        self.given_up = dict.fromkeys(self.listings, 0)
        """How many copies each tier deleted for room although no other tier had them."""
        self.was_full: set[str] = set()
        self.lost_nodes = 0
        """How many nodes were lost since the last restore, and so have neither shares nor replicas."""
        self._clock = clock
        self._timing = timing
        self._history = history
        self._scheduler_runs = 0
        self._policy = timing.as_one_node()
        self._scheduler = CachingScheduler(self._policy, self.inventory)
        self._tiers = {tier.name: tier for tier in timing.policy.tiers}
        self._rates = {t.name: timing.speed(t).write / timing.replicas(t) for t in timing.policy.tiers}
        self._nightly = frozenset(tier.name for tier in timing.policy.tiers if tier.promote == "nightly")
        self._from_shared = {
            name
            for name in self._nightly
            if (source := timing.source(self._tiers[name])) and not source.per_node
        }
        """The nightly tiers whose job runs on a machine that cannot read the nodes' tiers."""
        self._is_night = False
        self._day_scope = replace(Scope.promote(self._policy), urgent=frozenset(self.listings))
        self._transfers: dict[str, _Transfer] = {}
        self._lifetimes = Lifetimes(timing, history)
        self._archives_by_day: dict[str, Listing] = {}
        self._left_memory: Manifest | None = None
        """The copy in memory that a newer one replaced last."""
        self.memory_only = MemoryOnlySaves(timing, self._policy)

    @property
    def now(self) -> datetime:
        return self.date(self._clock.now)

    def date(self, seconds: float) -> datetime:
        return self._history.start + timedelta(0, seconds)

    @property
    def inventory(self) -> Inventory:
        return Inventory(self.listings | dict.fromkeys(self.down, _DOWN))

    @property
    def _planned_inventory(self) -> Inventory:
        """The inventory that the scheduler gets."""
        trimmed = {} if self._is_night else self._archives_by_day
        return Inventory(self.listings | trimmed | dict.fromkeys(self.down, _DOWN))

    def intervals_served(self) -> list[float] | None:
        """The `memory_only.intervals` of a save that may go to `replace_in_memory`. None if no save may."""
        scheduler = self._scheduler
        if self.down or any(self._tiers[each.source].is_memory for each in self._transfers.values()):
            return None
        planned = [*scheduler.todo, *scheduler.out_of_scope, *scheduler.running]
        return self.memory_only.intervals_served(self._planned_inventory, planned)

    def replace_in_memory(self, saves: Sequence[Save], manifest_of: Callable[[Save], Manifest]) -> None:
        """Take saves that stay in memory, without planning. Only the last few get a manifest."""
        name, kept = self._policy.tiers[0].name, self.memory_only.kept
        staying = self._lifetimes.rotate(name, saves, self._timing.scenario.bytes, kept)
        new = (self._manifest_of(Copy(manifest_of(save), name, SAVED)) for save in saves[-kept - 1 :])
        copies = {**self.listings[name].copies, **{copy.id: copy for copy in new}}
        self.listings[name] = replace(self.listings[name], copies={id: copies.pop(id) for id in staying})
        self._left_memory = next(reversed(copies.values()), self._left_memory)

    def next_size(self, tier: TierPolicy) -> int:
        """The bytes that one more checkpoint adds to the tier, without replicas."""
        has_base = any(map(layout.is_base_id, self.listings[tier.name].components))
        return self._timing.scenario.bytes - has_base * self._timing.sections.base

    def has_room(self, tier: TierPolicy) -> bool:
        """Whether one more checkpoint fits."""
        arriving = transfer.bytes if (transfer := self._transfers.get(tier.name)) else 0
        needed = self.listings[tier.name].used + arriving + self.next_size(tier)
        return needed * self._timing.replicas(tier) <= self._timing.capacity(tier)

    def write(self, copy: Copy, seconds: float) -> Process:
        """Make a copy. An interrupted write leaves nothing, and so does one to a tier that has gone down."""
        tier, manifest = copy.tier, self._manifest_of(copy)
        stay = self._lifetimes.begin(tier, manifest, copy.reason, self.now)
        try:
            yield self._clock.timeout(seconds)
            if tier not in self.down:
                self._lifetimes.seal(stay, self.now)
                self._apply(copy, manifest)
        finally:
            if not stay.sealed:
                stay.ended, stay.fate = self.now, "a failure interrupted it"

    def run_scheduler(self) -> None:
        """Execute the scheduler's tasks until only copies are running, and then trigger `changed`."""
        scheduler, must_plan = self._scheduler, True
        while must_plan:
            scheduler.start_from(self._planned_inventory, self._clock.now)
            scheduler.update(self._night_scope() if self._is_night else self._day_scope, self.request)
            must_plan = False
            for batch in scheduler.next(self._clock.now, self.now):
                assert isinstance(batch, Batch)  # Listings are always fresh, and nothing is damaged.
                if result := self._execute(batch):
                    scheduler.finished(batch, result, self._clock.now)
                    self.listings[batch.tier] = scheduler.inventory[batch.tier]
                    # Planning is slow, so plan again only if the tier has actions left.
                    must_plan |= len(result.done) < sum(a.tier == batch.tier for a in scheduler.todo)
                    # Only a later plan deletes the components of a deleted copy.
                    must_plan |= bool(result.done and self.listings[batch.tier].components)
        self.was_full |= {a.tier for a in scheduler.todo if isinstance(a, Copy) and a.obstacle}
        self._scheduler_runs += 1
        if self._scheduler_runs % _RETIRE_EVERY == 0 and not self.down:
            self.listings |= retired(self._policy, self.listings, [*scheduler.todo, *scheduler.out_of_scope])
        changed, self.changed = self.changed, self._clock.event()
        changed.succeed()

    def archive(self) -> Process:
        """Run the nightly job."""
        self._is_night = True
        self.run_scheduler()
        while self._nightly & self._transfers.keys():
            yield self.changed
        self._is_night = False
        self._archives_by_day = archives_by_day(self._policy, self.listings)

    def close(self, last: Manifest) -> Process:
        """End the job cleanly, and run the nightly job once more."""
        finish = Finish(generation=last.position.generation, checkpoint=last.id)
        self._apply(CopyMarks((finish,), self._policy.home.name))
        memory = frozenset(tier.name for tier in self._policy.tiers if tier.is_memory)
        self.request = Request(final=last.id, release=memory)
        self.run_scheduler()
        while self._transfers or self.down:
            yield self.changed
        yield from self.archive()
        self.run_scheduler()

    def explain_what_stays(self) -> None:
        """Set the `fate` of each remaining copy to the reasons for which it is kept."""
        kept = plan(self._policy, self.inventory, self.now, self.request).kept
        for place, stay in self._lifetimes.current.items():
            otherwise = "no rule keeps it" if self._tiers[stay.tier].rules else KEEPS_EVERYTHING
            stay.fate = "; ".join(kept.get(place, [otherwise]))

    def lose_node(self) -> None:
        """Delete the copies on per-node tiers that now lack a part, because no replica of it is left.

        Nodes that are lost before the same restore are taken to hold each other's replicas.
        """
        self.lost_nodes += 1
        for name, tier in self._tiers.items():
            if tier.per_node:
                self._interrupt_transfers(name)
                if self._timing.replicas(tier) <= self.lost_nodes:
                    while ids := [id for holder, id in self._lifetimes.current if holder == name]:
                        self._record_deletion(Delete(ids[0], name, "a node was lost"))
                    self.listings[name] = Listing()
                else:
                    self._lose_unreplicated(tier)
                self._scheduler.try_again([name])
        self.run_scheduler()

    def _lose_unreplicated(self, tier: TierPolicy) -> None:
        since = self.date(self._clock.now - self._timing.replication(tier))
        for id in self._lifetimes.sealed_since(tier.name, since):
            for folder in (id, layout.weights_id(id)):
                self._record_deletion(deletion := Delete(folder, tier.name, "a node was lost"))
                self._apply(deletion)
        # The scheduler sees no replicas, and so has deleted a copy that real nodes keep until they have them.
        if (older := self._left_memory) and tier.is_memory and self._lifetimes.revive(older.id, since):
            self._apply(Copy(older, tier.name, SAVED), older)

    def go_down(self, tier: str, seconds: float) -> Process:
        self.down.add(tier)
        self._interrupt_transfers(tier)
        self.run_scheduler()
        yield self._clock.timeout(seconds)
        self.down.remove(tier)
        self.run_scheduler()

    def _night_scope(self) -> Scope:
        """The day's scope and the nightly tiers, which get only the checkpoints that their job can read."""
        readable = [name for name, tier in self._tiers.items() if not tier.per_node and name not in self.down]
        copies = {name: listing.with_weights.copies for name, listing in self.listings.items()}
        hidden = {
            id
            for name, tier in self._tiers.items()
            for id in (copies[name] if tier.per_node else ())
            if id != self.request.evict and not any(id in copies[other] for other in readable)
        }
        return replace(
            Scope.everything_on(self._day_scope.copies | self._nightly),
            urgent=self._day_scope.urgent,
            skipped_copies=frozenset((tier, id) for tier in self._from_shared for id in hidden),
        )

    def _execute(self, batch: Batch) -> Result | None:
        """Execute a batch. Returns None if it started a copy, which reports its own result when it ends."""
        for index, action in enumerate(batch.actions):
            if isinstance(action, Copy):
                return self._start_transfer(batch, action)
            if isinstance(action, Delete):
                if self._is_being_read(action) and not action.forced:
                    return Result(Postponed("it is being copied"), batch.actions[:index])
                if self._tiers[action.tier].is_memory:
                    self._left_memory = self.listings[action.tier].copies.get(action.subject)
                self._record_deletion(action)
        return Result(done=batch.actions)

    def _is_being_read(self, action: Delete) -> bool:
        """Memory has a checkpoint and its weights in one file, so a copy of either holds both."""
        ids = [each.checkpoint for each in self._transfers.values() if each.source == action.tier]
        return action.subject in (
            map(layout.checkpoint_of, ids) if self._tiers[action.tier].is_memory else ids
        )

    def _manifest_of(self, copy: Copy) -> Manifest:
        is_joined = self._tiers[copy.tier].is_memory and copy.checkpoint.version > 1
        return copy.outcome.model_copy(update={"joined": True}) if is_joined else copy.outcome

    def _start_transfer(self, batch: Batch, copy: Copy) -> Result | None:
        """Start a copy, preferably from a disk, and for the nightly job from a shared tier."""
        holders = [self._tiers[name] for name in self.inventory.with_weights.sources(copy.subject)]
        if copy.obstacle or not holders:
            return Result(Full(copy.obstacle) if copy.obstacle else Postponed("its source was deleted"))
        avoids_nodes = copy.tier in self._from_shared and not copy.urgent
        source = min(holders, key=lambda tier: (avoids_nodes and tier.per_node, tier.is_memory))
        size = copy.bytes_lacking(self.listings[copy.tier])
        process = self._clock.process(self._transfer(batch, copy, size / self._rates[copy.tier]))
        self._transfers[copy.tier] = _Transfer(copy.subject, source.name, size, process)
        return None

    def _transfer(self, batch: Batch, copy: Copy, seconds: float) -> Process:
        try:
            yield from self.write(copy, seconds)
            self._scheduler.finished(batch, Result(done=batch.actions), self._clock.now)
        except simpy.Interrupt:
            self._scheduler.finished(batch, Result(Postponed("it was interrupted")), self._clock.now)
            self._scheduler.try_again([copy.tier])
        # Nothing here waits for a retry's delay, so a deletion that this copy held up is tried again now.
        self._scheduler.try_again([self._transfers.pop(copy.tier).source])
        self.run_scheduler()

    def _interrupt_transfers(self, tier: str) -> None:
        for to, transfer in self._transfers.items():
            if tier in (to, transfer.source):
                transfer.process.interrupt()

    def _record_deletion(self, action: Delete) -> None:
        self._lifetimes.end(action.tier, action.subject, action.reason, self.now)
        if action.subject == self.request.evict:
            self.request = replace(self.request, evict=None)
        # The planner cannot know whether a tier that is down has the copy, so look at all tiers.
        if action.for_room and not any(
            (tier, action.subject) in self._lifetimes.current for tier in self._tiers
        ):
            self.given_up[action.tier] += 1

    def _apply(self, action: Action, sealed: Manifest | None = None) -> None:
        self.listings[action.tier] = after(self.listings[action.tier], [action], sealed)
