"""Moves a wanted checkpoint elsewhere before a full tier evicts it, and reports those that were lost."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from datetime import datetime

from tierctl.policies.config.schema import Policy, TierPolicy
from tierctl.policies.planning.actions import Action, Copy, CopyMarks, Delete, Plan
from tierctl.policies.planning.context import PlanContext, Request
from tierctl.policies.planning.room import no_room, room_on
from tierctl.policies.planning.wanted_copies import ON_ITS_WAY, WantedCopies, wanted_copies
from tierctl.policies.planning.weights import WeightsView, context_for_weights
from tierctl.tiers import layout
from tierctl.tiers.format.manifest import Manifest
from tierctl.tiers.format.marks import Annotation, Eviction
from tierctl.tiers.inventory import Inventory, Listing


def with_spills(context: PlanContext, wanted: WantedCopies, plan: Plan) -> Plan:
    """Postpones each eviction of a wanted checkpoint until it is on another tier, if any has room.

    Also sets `Delete.wanted_by`.
    """
    spills = _Spills(context, wanted, plan)
    for action in plan.actions:
        if isinstance(action, Delete) and any(action.subject in ids for ids in wanted.values()):
            spills.review(action)
    return Plan(spills.actions, spills.kept)


def with_spills_of_weights(whole: PlanContext, view: WeightsView, plan: Plan) -> Plan:
    """Does the same for the weights that a plan evicts, alone or as part of a checkpoint in memory."""
    evictions = [action for action in plan.actions if isinstance(action, Delete) and action.for_room]
    if not evictions:
        return plan
    spills = _SpillsOfWeights(whole, view, plan)
    for action in evictions:
        spills.review(action)
    return Plan(spills.actions, spills.kept)


class _Spills:
    """A plan that is being revised, one deletion at a time."""

    def __init__(self, context: PlanContext, wanted: WantedCopies, plan: Plan) -> None:
        self.actions = list(plan.actions)
        self.kept = dict(plan.kept)
        self._context = context
        self._inventory = context.inventory
        self._wanted = wanted

    def review(self, deletion: Delete) -> None:
        """Makes one deletion of a wanted checkpoint safe, drops it, or records which tiers will lack it."""
        id, context = deletion.subject, self._context
        if deletion not in self.actions or self._inventory.checkpoints[id].diverged:
            return
        tier = context.policy.tier(deletion.tier)
        wanting = [t for t in context.policy.tiers if id in self._wanted[t.name] and t is not tier]
        revised = deletion
        if not deletion.for_room:
            wanting = [t for t in wanting if self._would_miss(id, t)]
        elif wanting:
            reason = f'held for "{wanting[-1].name}"'
            if holder := self._other_holder(deletion):
                self._retain(id, holder, reason)
                revised = replace(deletion, relies_on=(*deletion.relies_on, (holder, id)))
            elif self._spill(id, tier) or (self._can_wait(tier) and self._is_long_term(id, wanting)):
                self._retain(id, tier.name, reason)
                return
        if names := tuple(t.name for t in wanting if id not in context.evicted_for[t.name]):
            revised = replace(revised, wanted_by=names)
        self._revise(deletion, revised)

    def _revise(self, deletion: Delete, revised: Delete) -> None:
        self.actions[self.actions.index(deletion)] = revised

    def _would_miss(self, id: str, tier: TierPolicy) -> bool:
        """Whether a rule other than `last` wants the checkpoint on `tier`, and no higher tier keeps it."""
        if any((higher.name, id) in self.kept for higher in self._context.above(tier)):
            return False
        return id in self._context.long_term_picks(tier, self._wanted[tier.name])

    def _is_long_term(self, id: str, tiers: list[TierPolicy]) -> bool:
        """Whether a rule other than `last` wants the checkpoint. A tier without rules does not count."""
        return any(t.rules and id in self._context.long_term_picks(t, self._wanted[t.name]) for t in tiers)

    def _can_wait(self, tier: TierPolicy) -> bool:
        """Whether the checkpoints for which a node's disk needs room can stay in that node's memory."""
        request, pinned = self._context.request, self._inventory.marks.labels
        arriving = (a.subject for a in self.actions if isinstance(a, Copy) and a.tier == tier.name)
        is_urgent = request.evict or request.incoming or any(id in pinned for id in arriving)
        return tier.per_node and self._context.policy.tiers[0].is_memory and not is_urgent

    def _other_holder(self, deletion: Delete) -> str | None:
        """Another working disk tier that has the checkpoint and is not evicting it."""
        id, context = deletion.subject, self._context
        evicting = {a.tier for a in self._deletions(id) if a.for_room}
        disks = (t.name for t in context.policy.tiers if not t.is_memory and t.name not in evicting)
        holders = [name for name in disks if id in context.intact[name] and not self._inventory[name].error]
        return max(holders, key=lambda name: (name, id) in self.kept, default=None)

    def _retain(self, id: str, tier: str, reason: str) -> None:
        for deletion in self._deletions(id):
            if deletion.tier == tier:
                self.actions.remove(deletion)
        self.kept.setdefault((tier, id), [reason])

    def _deletions(self, id: str) -> list[Delete]:
        return [action for action in self.actions if isinstance(action, Delete) and action.subject == id]

    def _spill(self, id: str, full: TierPolicy) -> bool:
        """Plans a copy to the best tier that has room, and returns whether there is one."""
        context = self._context
        tiers = [t for t in context.working(context.policy.training_tiers) if not t.is_memory]
        tiers.sort(key=lambda t: (id not in self._wanted[t.name], t.promote == "manual", t.per_node))
        for tier in tiers:
            listing = self._inventory[tier.name]
            if id in listing.copies or id in listing.unreadable:
                continue
            reason = self._wanted[tier.name].get(id, f'tier "{full.name}" is full')
            copy = Copy.to(tier, self._inventory, id, reason, urgent=True)
            size = copy.bytes_lacking(listing)
            if self._can_make(copy, full) and size <= self._spare_room(tier, id):
                room = room_on(tier, self._inventory)
                obstacle = no_room(tier, copy.checkpoint.step, size, room) if size > room else None
                self._put_first(replace(copy, makes_room_on=full.name, obstacle=obstacle))
                return True
        return False

    def _can_make(self, copy: Copy, full: TierPolicy) -> bool:
        """Whether a spill from the tier `full` can be relied on, given which nodes must take part."""
        request = self._context.request
        if not request.cluster:
            return not copy.needs_all_nodes
        shares = self._inventory.shares.values()
        if any(0 in (s.held or ()) and s.position.generation == request.cluster.generation for s in shares):
            return True  # This is rank 0's node, whose mover acts on the shared tiers.
        if copy.per_node:
            return full.per_node
        # This node cannot tell whether that mover's writes fail, so no save waits for it.
        is_awaited = request.evict or request.incoming
        is_automatic = self._context.policy.tier(copy.tier).promote == "auto"
        return is_automatic and copy.subject in self._wanted[copy.tier] and not is_awaited

    def _spare_room(self, tier: TierPolicy, id: str) -> float:
        """The room on `tier` after the mover's other planned copies and deletions there."""
        room, listing = room_on(tier, self._inventory), self._inventory[tier.name]
        for action in (a for a in self.actions if a.tier == tier.name and a.subject != id):
            if isinstance(action, Copy) and (action.urgent or tier.promote == "auto"):
                room -= action.bytes_lacking(listing)
            elif isinstance(action, Delete) and tier.promote == "auto" and not action.for_room:
                room += listing.copies[action.subject].own_bytes if action.subject in listing.copies else 0
        return room

    def _put_first(self, copy: Copy) -> None:
        """Inserts `copy` ahead of its tier's other copies, and after the run's marks."""
        replaced = {(Copy.kind, copy.subject), (CopyMarks.kind, CopyMarks.subject)}
        actions = [a for a in self.actions if a.tier != copy.tier or (a.kind, a.subject) not in replaced]
        copies = (i for i, a in enumerate(actions) if isinstance(a, Copy) and a.tier == copy.tier)
        index = next(copies, len(actions))
        lacking = self._inventory.marks_lacking_on(copy.tier)
        marks: list[Action] = [CopyMarks(lacking, copy.tier, urgent=True)] if lacking else []
        self.actions = [*actions[:index], *marks, copy, *actions[index:]]


class _SpillsOfWeights(_Spills):
    """A plan whose evictions of weights are being revised. Weights have their own ids here."""

    def __init__(self, whole: PlanContext, view: WeightsView, plan: Plan) -> None:
        wanted = {
            tier: {layout.weights_id(id): why for id, why in reasons.items()}
            for tier, reasons in view.wanted.items()
        }
        super().__init__(replace(whole, inventory=whole.inventory.with_weights), wanted, plan)
        self._view = view

    def review(self, deletion: Delete) -> None:
        id = layout.weights_id(deletion.subject)
        wanting = [name for name, ids in self._wanted.items() if id in ids and name != deletion.tier]
        copy = self._inventory[deletion.tier].copies.get(deletion.subject)
        if not (wanting and copy and deletion in self.actions) or copy.diverged:
            return
        if copy.is_weights_only:
            super().review(deletion)
            for revised in (each for each in self._deletions(id) if each.tier == deletion.tier):
                holders = tuple(place for place in revised.relies_on if place[1] == id)
                self._revise(revised, replace(revised, read_back=(*revised.read_back, *holders)))
        elif copy.joined:
            wanted_by = tuple(dict.fromkeys([*deletion.wanted_by, *wanting]))
            self._revise(deletion, replace(deletion, wanted_by=wanted_by))

    def _is_long_term(self, id: str, tiers: list[TierPolicy]) -> bool:
        in_view = [self._view.context.policy.tier(tier.name) for tier in tiers]
        return self._view.is_long_term(layout.checkpoint_of(id), in_view)


def eviction_mark(deletion: Delete, inventory: Inventory) -> Annotation:
    """The mark that records a deletion with `wanted_by`."""
    copy = inventory.with_weights.checkpoints[deletion.subject].as_saved()
    eviction = Eviction(
        tier=deletion.tier,
        wanted_by=deletion.wanted_by,
        manifest=copy.model_copy(update={"id": copy.checkpoint_id, "parts": copy.parts[:1]}),
        weights_only=copy.is_weights_only or None,
    )
    return Annotation(checkpoint=copy.checkpoint_id, metrics={}, revision=0, eviction=eviction)


@dataclass(frozen=True)
class Loss:
    """A checkpoint of which no copy is left, although a tier's rules would still keep it or its weights."""

    checkpoint: Manifest
    evicted_from: str
    wanted_by: tuple[str, ...]
    reported: bool
    """Whether `archive` has failed for it already."""
    weights_only: bool = False
    """Whether those tiers want only the weights."""

    def __str__(self) -> str:
        tiers = " and ".join(f'"{name}"' for name in self.wanted_by)
        what, it = ("the weights of step", "them") if self.weights_only else ("step", "it")
        return (
            f"{what} {self.checkpoint.step} ({self.checkpoint.id}) did not reach {tiers}, and no copy is "
            f'left: tier "{self.evicted_from}" was full and evicted {it}; give that tier more room'
        )


def losses(policy: Policy, inventory: Inventory, now: datetime) -> list[Loss]:
    """The lost checkpoints and weights, oldest first: those that a tier would want but for their eviction."""
    notes = sorted(inventory.marks.of(Annotation), key=lambda note: note.time)
    evictions = [
        (n.time, n.eviction) for n in notes if n.eviction and n.checkpoint not in inventory.checkpoints
    ]
    first = next((name for name, listing in inventory.listings.items() if not listing.error), None)
    if not evictions or first is None:
        return []
    without_evictions = inventory.with_listing(first, _before(inventory[first], (e for _, e in evictions)))
    context = PlanContext(policy, without_evictions, now, Request())
    # A tier that cannot be listed may have the copy, unless its receipts say otherwise.
    known = [t for t in policy.tiers if not (inventory[t.name].error and t.training_access)]
    whole = _never_received(context, known)
    weights = {}
    if policy.keeps_weights:
        weights = _never_received(context_for_weights(context), [t for t in known if t.keep_weights])
    reported = {note.checkpoint: note.time for note in notes if note.loss_reported}
    found = []
    for id, (time, eviction) in {each[1].manifest.id: each for each in evictions}.items():
        has_weights = layout.weights_id(id) in inventory.with_weights.checkpoints
        if names := whole.get(id) or (() if has_weights else weights.get(id)):
            # The loss of the whole checkpoint may have been reported while its weights were still there.
            is_reported = id in reported and (reported[id] >= time or not eviction.weights_only)
            found.append(Loss(eviction.manifest, eviction.tier, names, is_reported, id not in whole))
    return sorted(found, key=lambda loss: loss.checkpoint.position)


def _before(listing: Listing, evictions: Iterable[Eviction]) -> Listing:
    """The listing with the evicted copies added."""
    copies, weights = dict(listing.copies), dict(listing.weights)
    for eviction in evictions:
        copy, id = eviction.manifest, layout.weights_id(eviction.manifest.id)
        if not eviction.weights_only:
            copies[copy.id] = copy
        if copy.weights:
            weights[id] = copy.model_copy(update={"id": id})
    return replace(listing, copies=copies, weights=weights)


def _never_received(context: PlanContext, tiers: list[TierPolicy]) -> dict[str, tuple[str, ...]]:
    """For each evicted checkpoint, those of `tiers` whose own rules want it."""
    wanted, found = wanted_copies(context), dict[str, tuple[str, ...]]()
    for tier in tiers:
        for id, reason in wanted[tier.name].items():
            if id in context.evicted_for[tier.name] and not reason.startswith(ON_ITS_WAY):
                found[id] = (*found.get(id, ()), tier.name)
    return found
