"""Decides which copies to make and which to delete. The mover and every command share it."""

from bisect import bisect_left
from collections.abc import Collection, Container, Iterable, Iterator, Mapping
from dataclasses import replace
from datetime import datetime
from functools import cached_property

from tierctl.policies.config.schema import Policy, TierPolicy
from tierctl.policies.planning import retention
from tierctl.policies.planning.actions import Action, Copy, CopyMarks, Delete, Plan, Replicate, Sweep
from tierctl.policies.planning.context import PlanContext, Request
from tierctl.policies.planning.eviction import with_spills, with_spills_of_weights
from tierctl.policies.planning.read_back import with_read_backs
from tierctl.policies.planning.room import no_room, room_in
from tierctl.policies.planning.urgent import urgent_copies, urgent_targets
from tierctl.policies.planning.wanted_copies import ON_ITS_WAY, WantedCopies, wanted_copies
from tierctl.policies.planning.weights import Needs, WeightsView
from tierctl.tiers import layout
from tierctl.tiers.format.manifest import Manifest
from tierctl.tiers.inventory import Inventory
from tierctl.tiers.layout import Position

_Places = tuple[tuple[str, str], ...]
"""Copies, each as (tier, checkpoint)."""


def plan(policy: Policy, inventory: Inventory, now: datetime, request: Request | None = None) -> Plan:
    """Plans the actions that bring the tiers in line with the policy.

    No action relies on another's success, so a new plan may find more to do once this one is carried out.
    """
    context = PlanContext(policy, inventory, now, request or Request())
    wanted = wanted_copies(context)
    has_weights = any(each.with_weights is not each for each in inventory.listings.values())
    if not (policy.keeps_weights or has_weights):
        return _plan(context, wanted, {})
    view = WeightsView(context, wanted)
    whole = _plan(context, view.wanted_whole, view.needs_of_weights())
    needs = view.needs_of_checkpoints(whole)
    for tier in policy.tiers:  # The view shows no bases.
        sources = retention.base_repair_sources(context, tier).items()
        held = {layout.checkpoint_of(id): why for id, why in sources if layout.is_weights_id(id)}
        needs[tier.name] = needs[tier.name]._replace(held=held)
    weights = _plan(view.context, view.wanted, needs)
    return with_spills_of_weights(context, view, view.merged(whole, weights))


def _plan(context: PlanContext, wanted: WantedCopies, needs: Mapping[str, Needs]) -> Plan:
    """Plans the checkpoints, or the weights, of every tier."""
    actions: list[Action] = []
    kept: dict[tuple[str, str], list[str]] = {}
    dependable: dict[str, set[str]] = {}
    for tier in reversed(context.policy.tiers):  # A deletion may rely only on lower copies that stay.
        planner = _TierPlanner(context, tier, wanted, dependable, needs.get(tier.name, Needs()))
        actions[:0] = planner.actions()
        kept.update({(tier.name, id): reasons for id, reasons in planner.kept.items()})
        dependable = {tier.name: planner.dependable, **dependable}
    planned = with_spills(context, wanted, Plan(actions, kept))
    return Plan(with_read_backs(context, wanted, planned.actions), planned.kept)


class _TierPlanner:
    """Plans the actions of one tier, after all the tiers below it have been planned."""

    def __init__(
        self,
        context: PlanContext,
        tier: TierPolicy,
        wanted: WantedCopies,
        lower: dict[str, set[str]],
        needs: Needs,
    ):
        """`lower` has, for each lower tier from the nearest on, the intact copies that stay there."""
        self.context = context
        self.request = context.request
        self.inventory = context.inventory
        self.tier = tier
        self.listing = self.inventory[tier.name]
        self.wanted = wanted[tier.name]
        self.lower = lower
        self.why_no_deletions = retention.why_no_deletions(context, tier)
        self.held = {} if self.why_no_deletions else retention.held_for_outages(context, tier)
        self.held_for_later = {**needs.held, **retention.held_for_later(context, tier, wanted)}
        self.needs = needs
        self.held |= self.held_for_later
        self.all_wanted = wanted
        self.busy = retention.in_use(context, tier) | self._leaving_memory()
        self.kept = {} if self.listing.error else retention.reasons_to_keep(context, tier)
        for id, reason in needs.kept.items():
            self.kept.setdefault(id, []).append(reason)
        for id, reason in retention.held_while_there_is_room(context, tier).items():
            if id not in self.kept:
                self.held.setdefault(id, reason)
        self.only_held = self.held.keys() - self.kept.keys() - self.busy.keys()
        for id, reason in [*self.held.items(), *self.busy.items()]:
            if id in self.listing.copies:
                self.kept.setdefault(id, []).append(reason)
        if self.why_no_deletions:
            self.kept |= {id: [self.why_no_deletions] for id in self.listing.copies if id not in self.kept}
        self.dependable = self.kept.keys() & context.intact[tier.name]

    def actions(self) -> list[Action]:
        """Returns the tier's actions, and removes from `kept` the copies that they delete."""
        copies = self._copies()
        if self.listing.error:
            return [*copies]
        deletions = {
            d.subject: d for d in [*self._unwanted(), *self._released(), *self._evicted_from_memory()]
        }
        deletions |= {d.subject: d for d in self._evictions(copies, deletions)}
        for id in deletions:
            self.kept.pop(id, None)
        return [
            *self._marks(needed=bool(copies)),
            *self._sweeps(copies),
            *self._lost_manifests(),
            *deletions.values(),
            *self._unneeded_bases(copies),
            *self._checked_for_room(copies),
            *self._replicas(),
        ]

    # Copies

    def _marks(self, needed: bool) -> Iterator[CopyMarks]:
        """Marks always go to the home tier, and to every disk tier that has or takes checkpoints."""
        is_home = self.tier.name == self.context.policy.home.name
        takes_marks = is_home or ((needed or self.listing.copies) and not self.tier.is_memory)
        if takes_marks and (lacking := self.inventory.marks_lacking_on(self.tier.name)):
            yield CopyMarks(lacking, self.tier.name)

    def _copies(self) -> list[Copy]:
        """The copies to make: urgent ones, then healthy pins, which are irreplaceable, then the newest."""
        checkpoints, pinned = self.inventory.checkpoints, self.inventory.marks.labels
        urgent = urgent_copies(self.context, self.tier)
        reasons = urgent | self.wanted

        def priority(id: str) -> tuple[bool, bool, bool, Position]:
            return id in urgent, not checkpoints[id].diverged, id in pinned, checkpoints[id].position

        order = sorted(reasons, key=priority, reverse=True)
        copies = (Copy.to(self.tier, self.inventory, id, reasons[id], id in urgent) for id in order)
        possible = [copy for copy in copies if self.request.cluster or not copy.needs_all_nodes]
        return [copy for copy in possible if not self._would_be_evicted_again(copy, possible)]

    def _would_be_evicted_again(self, copy: Copy, planned: list[Copy]) -> bool:
        """Whether `copy` is only for a later tier, was evicted before, and would leave no room for a save."""
        if copy.urgent or not copy.reason.startswith(ON_ITS_WAY) or self.tier.per_node:
            return False
        if not any(copy.subject in ids for ids in self.context.evicted_for.values()):
            return False
        ahead = sum(other.size for other in planned[: planned.index(copy)])
        return ahead + copy.size * (1 if self.request.final else 2) > room_in(self.tier, self.listing)

    def _replicas(self) -> Iterator[Replicate]:
        if not (cluster := self.request.cluster):
            return
        parts = tuple(cluster.peer_parts.get(self.tier.name, ()))
        for copy in reversed(self._oldest_first(self.kept)) if parts else ():
            if copy.held and copy.spare is None and copy.position.generation == cluster.generation:
                yield Replicate(copy.id, self.tier.name, parts)
        # Once the job has saved to this tier, the other nodes may delete what a rebuild would read.
        has_saved = any(c.position.generation == cluster.generation for c in self.listing.copies.values())
        if not (has_saved or self.context.is_of_weights):
            yield from (rebuild for rebuild in cluster.rebuilds if rebuild.tier == self.tier.name)

    def _checked_for_room(self, copies: list[Copy]) -> Iterator[Copy]:
        """Sets `obstacle` on the copies that do not fit.

        Planned deletions do not count as room yet: they may fail, or be left to another process.
        """
        room = room_in(self.tier, self.listing)
        for copy in copies:
            size = self._bytes_needed(copy)
            # An interrupted copy already takes up some of what it needs.
            if size <= room or (copy.subject in self.listing.leftovers and not self.tier.capacity):
                room = max(0, room - size)
                yield copy
            else:
                yield replace(copy, obstacle=no_room(self.tier, copy.checkpoint.step, size, room))

    def _bytes_needed(self, copy: Copy) -> int:
        return copy.bytes_lacking(self.listing) * (self.tier.replicas if copy.outcome.is_share else 1)

    # Deletions

    def _sweeps(self, copies: list[Copy]) -> list[Sweep]:
        """Removes leftovers, except those that a copy will resume from, and a lost pin's last files."""
        if self.why_no_deletions or not self.listing.leftovers:
            return []
        spared = {copy.subject for copy in copies}
        unsealed = filter(layout.is_weights_id, self.listing.leftovers - self.listing.weights.keys())
        spared.update(filter(self.listing.needing, unsealed), self.listing.unneeded_bases)
        if not self.tier.is_memory:
            lost = {pin.checkpoint for pin in self.inventory.lost_pins}
            spared |= {id for id in self.listing.unclaimed if layout.checkpoint_of(id) in lost}
        leftovers = sorted(self.listing.leftovers - spared)
        return [Sweep(id, self.tier.name, self.listing.leftover_reason(id)) for id in leftovers]

    def _lost_manifests(self) -> Iterator[Sweep]:
        for id, manifest in sorted(self.listing.unsealed_weights.items()):
            if not self.busy.keys() & {id, manifest.checkpoint_id}:
                yield Sweep(id, self.tier.name, "its manifest is lost, and is written again", manifest)

    def _unneeded_bases(self, copies: list[Copy]) -> Iterator[Delete]:
        """Deletes the bases that no copy needs. Those of this plan's deletions are left to the next plan."""
        arriving = {id for copy in copies for id in copy.outcome.components}
        for id in () if self.why_no_deletions else self.listing.unneeded_bases:
            if id not in arriving and id not in self.busy:
                yield Delete(id, self.tier.name, "no checkpoint needs it")

    def _unwanted(self) -> Iterator[Delete]:
        """Deletes the copies that have no reason to stay."""
        for copy in self._oldest_first(self.listing.copies.keys() - self.kept.keys()):
            reason = retention.deletion_reason(self.context, copy)
            relies_on = (*self._successors, *self._next_copy_down(copy.id))
            if copy.diverged:
                relies_on += self._newest_staying(self.dependable & self.context.diverged)
            yield Delete(copy.id, self.tier.name, reason, relies_on, could_repair=self._repairable(copy.id))

    def _released(self) -> Iterator[Delete]:
        """Deletes the copies that are safe on a lower tier, if the request releases this tier."""
        if self.tier.name in self.request.release and not self.why_no_deletions:
            for copy in self._oldest_first(self.listing.copies.keys() - self.busy.keys()):
                if lower := self._next_copy_down(copy.id, skipping=self.request.release):
                    yield Delete(copy.id, self.tier.name, f'safe on "{lower[0][0]}"', lower)

    def _evicted_from_memory(self) -> Iterator[Delete]:
        """Deletes the checkpoint whose memory a save needs, once it is safe elsewhere or is of no use."""
        id, name = self.request.evict, self.tier.name
        if not (id and self.tier.is_memory) or id in retention.in_use(self.context, self.tier, forced=True):
            return
        if id in self.listing.copies and (lower := self._next_copy_down(id)):
            yield Delete(id, name, f'its memory is needed, and it is safe on "{lower[0][0]}"', lower, True)
        elif id in self.listing.unreadable or (id in self.context.unusable and id in self.listing.copies):
            yield Delete(id, name, "its memory is needed, and it is damaged", forced=True)
        elif id in self.listing.copies and id in self.context.diverged:
            lower_tiers = urgent_targets(self.context, id, self.context.policy.training_tiers[1:])
            if not (self.context.working(lower_tiers) or id in self.inventory.marks.labels):
                yield Delete(id, name, "its memory is needed, and it diverged", forced=True, for_room=True)

    def _leaving_memory(self) -> dict[str, str]:
        """Holds the copies on disk that an eviction from memory or a flush relies on."""
        id, first = self.request.evict, self.context.policy.tiers[0]
        is_leaving = id in self.inventory[first.name].copies and not self.tier.is_memory
        flushed = {self.request.flush: "rescued"} if self.request.flush and not self.tier.per_node else {}
        return flushed | ({id: "leaving memory"} if id and is_leaving else {})

    def _evictions(self, copies: list[Copy], deleting: Iterable[str]) -> list[Delete]:
        """Deletes held copies, but only if that makes room for a newer, healthier or pinned checkpoint.

        Diverged copies are evicted first, and those that a later tier waits for last, of which the very last
        are those that it wants for a rule other than `last`. Within each group, the oldest is evicted first,
        and whole checkpoints before weights. Weights whose checkpoint is still here wait for the next plan.
        """
        pinned = self.inventory.marks.labels
        # The bytes needed, each with the checkpoint that needs them. With None, any held copy may be evicted.
        needs: list[tuple[int, Manifest | None]] = []
        for copy in copies:
            is_healthy_pin = copy.subject in pinned and copy.subject not in self.context.diverged
            needs.append((self._bytes_needed(copy), None if is_healthy_pin else copy.checkpoint))
        if self.request.incoming and self.request.incoming[0] == self.tier.name:
            needs.append((self.request.incoming[1], None))
        needs += [(self._bytes_needed(copy), copy.checkpoint) for copy in self.needs.arriving]
        if self.why_no_deletions or not needs:
            return []
        deleting = {id for id in deleting if id in self.listing.copies}
        room = self._room_to_expect(max(size for size, _ in needs))
        held = self._oldest_first(self.only_held - pinned.keys() - deleting)
        later = [tier for tier in self.context.below(self.tier) if held and tier.rules]
        long_term = {id for t in later for id in self.context.long_term_picks(t, self.all_wanted[t.name])}
        ranks = {copy.id: (copy.id in self.held_for_later, copy.id in long_term) for copy in held}
        ranks |= {id: (each.is_awaited, each.is_long_term) for id, each in self.needs.held_weights.items()}
        held += sorted((self.listing.weights[id] for id in self.needs.held_weights), key=lambda c: c.position)
        held.sort(key=lambda copy: (not copy.diverged, ranks[copy.id]))
        for size, arriving in needs:
            if size <= room + self._freed_by(deleting):  # Once that copy is made, the rules may free more.
                return []
            evictable = [copy for copy in held if not arriving or _worth(copy) < _worth(arriving)]
            ids = [*deleting, *(copy.id for copy in evictable)]
            counts = range(len(deleting), len(ids) + 1)
            count = bisect_left(counts, size - room, key=lambda count: self._freed_by(ids[:count]))
            if count <= len(evictable):
                needed = self.listing.weights.keys() - self.listing.weights_only.keys()
                return [self._eviction(copy) for copy in evictable[:count] if copy.id not in needed]
        return []

    def _eviction(self, copy: Manifest) -> Delete:
        held = self.needs.held_weights[copy.id].reason if copy.is_weights_only else self.held[copy.id]
        why = "it diverged" if copy.diverged else f"it is {held}"
        reason = f"the tier is full, {'and' if copy.diverged else 'although'} {why}"
        higher = self._repairable(copy.id)
        return Delete(copy.id, self.tier.name, reason, self._successors, for_room=True, could_repair=higher)

    def _freed_by(self, ids: Collection[str]) -> int:
        """The bytes that deleting these copies frees, once the components that do not stay have followed."""
        if not self.listing.components:
            return sum(self.listing.copies[id].footprint for id in ids)
        weights = {*self.listing.weights_only, *map(layout.weights_id, ids)} - self.needs.weights
        return self.listing.freed_by(weights.union(ids))

    def _room_to_expect(self, largest_need: int) -> float:
        """The room that the tier has without any deletion."""
        refused = self.tier.name in self.request.full
        # Leftovers are of unknown size, so the reported free space is ignored until a write has failed.
        is_uncertain = (self.listing.leftovers or self.listing.unneeded_bases) and not refused
        listing = replace(self.listing, space=None) if is_uncertain else self.listing
        room = room_in(self.tier, listing)
        if refused and room >= largest_need:  # A quota, which the listing does not show.
            room = 0
        return room

    @cached_property
    def _successors(self) -> _Places:
        """The copies that replace the deleted ones: the newest kept healthy copy, and the newest live one."""
        staying = self.dependable - self.only_held - self.request.damaged - self.context.diverged
        live = staying & self.context.lineage.live.keys()
        return tuple(dict.fromkeys(self._newest_staying(live) + self._newest_staying(staying)))

    def _newest_staying(self, ids: set[str]) -> _Places:
        return tuple((self.tier.name, copy.id) for copy in self._oldest_first(ids)[-1:])

    def _next_copy_down(self, id: str, skipping: Container[str] = ()) -> _Places:
        """The nearest lower copy that stays, if there is one."""
        for name, dependable in self.lower.items():
            if id in dependable and name not in skipping:
                return ((name, id),)
        return ()

    def _repairable(self, id: str) -> tuple[str, ...]:
        """The higher disk tiers whose copy this tier's copy could repair."""
        if id in self.listing.damaged:
            return ()
        higher = (tier.name for tier in self.context.above(self.tier) if not tier.is_memory)
        return tuple(name for name in higher if id in self.inventory[name].copies)

    def _oldest_first(self, ids: Iterable[str]) -> list[Manifest]:
        return sorted((self.listing.copies[id] for id in ids), key=lambda copy: copy.position)


def _worth(checkpoint: Manifest) -> tuple[bool, Position]:
    """A sort key that ranks healthy checkpoints above diverged ones, and then newer above older."""
    return not checkpoint.diverged, checkpoint.position
