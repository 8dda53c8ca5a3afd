"""Applies `keep_weights`, by showing the planner a run's weights as if they were its checkpoints.

In that view, each tier's `keep_weights` takes the place of its `keep`. So every rule, hold and check that
applies to checkpoints applies to weights too.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from tierctl.policies.config.schema import Policy, TierPolicy, keep_nothing
from tierctl.policies.planning import retention
from tierctl.policies.planning.actions import Action, Copy, CopyMarks, Delete, Plan, Replicate
from tierctl.policies.planning.context import PlanContext, Request
from tierctl.policies.planning.room import no_room, room_in
from tierctl.policies.planning.wanted_copies import ON_ITS_WAY, WantedCopies, wanted_copies
from tierctl.tiers import layout
from tierctl.tiers.format.leases import NEVER, Lease
from tierctl.tiers.format.manifest import Manifest
from tierctl.tiers.format.run_marks import RunMarks
from tierctl.tiers.inventory import Inventory, Listing

WEIGHTS_STAY = "; its weights stay"
"""The end of the reason for a deletion that reduces a checkpoint to its weights."""


class HeldWeights(NamedTuple):
    """Why weights stay on a tier whose own rules do not keep them."""

    reason: str
    is_awaited: bool
    """Whether another tier wants them."""
    is_long_term: bool
    """Whether it wants them for a rule other than `last`."""


class Needs(NamedTuple):
    """What the plan of one tier's checkpoints and the plan of its weights require of each other."""

    kept: Mapping[str, str] = {}
    """Further copies that stay, with the reasons."""
    held: Mapping[str, str] = {}
    """Further copies that stay while there is room."""
    weights: frozenset[str] = frozenset()
    """The ids of the weights that stay if their checkpoints are deleted."""
    held_weights: Mapping[str, HeldWeights] = {}
    """Those of `weights` that a full tier may evict."""
    arriving: Sequence[Copy] = ()
    """The copies of weights that the tier's own rules want, newest first."""


def policy_for_weights(policy: Policy) -> Policy:
    """The policy with each tier's `keep_weights` as its `keep`. A tier that keeps everything still does."""

    def for_weights(tier: TierPolicy) -> TierPolicy:
        keep = tier.keep_weights or (tier.rules and keep_nothing())
        return tier.model_copy(update={"keep": keep, "keep_weights": None})

    return policy.model_copy(update={"tiers": tuple(map(for_weights, policy.tiers))})


def _as_checkpoints(copies: Mapping[str, Manifest]) -> dict[str, Manifest]:
    """The weights among `copies`, by their checkpoints' ids, and the checkpoints that have none apart."""
    plain = dict.fromkeys(("base", "weights"))
    return {
        copy.checkpoint_id: copy.model_copy(update=plain | {"id": copy.checkpoint_id})
        for copy in copies.values()
        if copy.is_weights_only or not copy.weights
    }


def _listing_of_weights(listing: Listing) -> Listing:
    both = listing.with_weights
    hidden = {id for id, copy in listing.copies.items() if copy.weights and not copy.joined}
    leases = [each for each in listing.leases if each.checkpoint not in hidden and each.purpose != "damage"]
    leases += [Lease(id, "damage", NEVER) for id in both.damaged - hidden]
    return Listing(
        copies=_as_checkpoints(both.copies),
        unreadable={layout.checkpoint_of(id): error for id, error in listing.unreadable_weights.items()},
        leases=tuple(replace(each, checkpoint=layout.checkpoint_of(each.checkpoint)) for each in leases),
        marks=listing.marks,
        unreadable_marks=listing.unreadable_marks,
        error=listing.error,
    )


@dataclass(frozen=True)
class _InventoryOfWeights(Inventory):
    """An inventory in which weights have their checkpoints' ids, so that pins and metrics apply to them."""

    whole: Inventory = field(default_factory=lambda: Inventory({}))

    @cached_property
    def marks(self) -> RunMarks:
        return self.whole.marks

    @cached_property
    def copies(self) -> dict[str, Mapping[str, Manifest]]:
        receipts = self.whole.with_weights.copies
        listings = self.listings.items()
        return {
            tier: _as_checkpoints(receipts[tier]) if each.error else each.copies for tier, each in listings
        }


def context_for_weights(whole: PlanContext) -> PlanContext:
    """The view of the weights. It has no room to consider: `WeightsView` does that for the real tiers."""
    listings = {tier: _listing_of_weights(listing) for tier, listing in whole.inventory.listings.items()}
    policy = policy_for_weights(whole.policy)
    tiers = tuple(tier.model_copy(update={"capacity": None}) for tier in policy.tiers)
    asked = whole.request
    cluster = asked.cluster and replace(asked.cluster, broken=_in_view(whole, asked.cluster.broken))
    request = Request(
        asked.final, release=asked.release, damaged=_in_view(whole, asked.damaged), cluster=cluster
    )
    inventory = _InventoryOfWeights(listings, whole=whole.inventory)
    return PlanContext(policy.model_copy(update={"tiers": tiers}), inventory, whole.now, request, True)


def _in_view(whole: PlanContext, unusable: frozenset[str]) -> frozenset[str]:
    """The checkpoints whose weights are unusable, given the unusable checkpoints and weights."""
    return frozenset(layout.checkpoint_of(id) for id in unusable if not _has_weights_apart(whole, id))


def _has_weights_apart(context: PlanContext, id: str) -> bool:
    """Whether `id` is a checkpoint whose weights can be kept and copied without the rest."""
    copy = context.inventory.with_weights.checkpoints.get(layout.weights_id(id)) if layout.is_id(id) else None
    return bool(copy and copy.weights and not copy.weights.absent)


class WeightsView:
    """Prepares the plan of a run's weights, and merges it with the plan of its checkpoints.

    A checkpoint that was saved without a weights component is kept and copied whole for its weights.
    """

    def __init__(self, whole: PlanContext, wanted: WantedCopies) -> None:
        """`wanted` has the checkpoints that each tier wants whole."""
        self._whole = whole
        self.context = context_for_weights(whole)
        self.wanted: WantedCopies = {}
        """The weights that each tier wants, and does not get with a whole copy."""
        self.wanted_whole: WantedCopies = {}
        for name, reasons in wanted_copies(self.context).items():
            tier = whole.policy.tier(name)
            own = {
                id: why
                for id, why in reasons.items()
                if id not in wanted[name] and self._takes(tier, id, why)
            }
            self.wanted[name] = own
            inseparable = {id: f"{why}, for its weights" for id, why in own.items() if not self._is_apart(id)}
            self.wanted_whole[name] = wanted[name] | inseparable

    def _is_apart(self, id: str) -> bool:
        return _has_weights_apart(self._whole, id)

    def _takes(self, tier: TierPolicy, id: str, reason: str) -> bool:
        """A tier without `keep_weights` takes weights to pass them on, or as all that is left of a pin."""
        inventory = self._whole.inventory
        is_pinned = id in inventory.marks.labels and id not in inventory.checkpoints
        return bool(tier.keep_weights) or is_pinned or reason.startswith(f'{ON_ITS_WAY} "')

    def needs_of_weights(self) -> dict[str, Needs]:
        """For the plan of the checkpoints: the whole copies that stay because their weights do."""
        tiers = zip(self._whole.policy.tiers, self.context.policy.tiers, strict=True)
        return {real.name: self._needs_on(real, tier) for real, tier in tiers}

    def _needs_on(self, real: TierPolicy, tier: TierPolicy) -> Needs:
        """`tier` is the view's form of the tier `real`."""
        context, listing = self.context, self._whole.inventory[tier.name]
        picked = dict(retention.by_rules(tier, context.candidates(tier))) if real.keep_weights else {}
        awaited = retention.held_for_later(context, tier, self.wanted)
        held = awaited if tier.is_memory else retention.held_while_there_is_room(context, tier) | awaited
        inseparable = {
            id
            for id in listing.copies
            if layout.weights_id(id) not in listing.weights or not self._is_apart(id)
        }
        kept = {id: f"{why}, for its weights" for id, why in picked.items() if id in inseparable}
        kept |= {c.checkpoint_id: "its weights have no manifest" for c in listing.unsealed_weights.values()}
        staying = {*retention.reasons_to_keep(context, tier), *retention.in_use(context, tier)}
        staying |= context.inventory.marks.labels.keys() & held.keys()
        evictable = retention.held_for_outages(context, tier) | held
        long_term = {id for id in awaited if self.is_long_term(id, context.below(tier))}
        return Needs(
            kept=kept,
            held={id: why for id, why in held.items() if id in inseparable},
            weights=frozenset(map(layout.weights_id, staying.union(evictable))),
            held_weights={
                layout.weights_id(id): HeldWeights(why, id in awaited, id in long_term)
                for id, why in evictable.items()
                if id not in staying and layout.weights_id(id) in listing.weights
            },
            arriving=self._arriving(real),
        )

    def is_long_term(self, id: str, tiers: Sequence[TierPolicy]) -> bool:
        """Whether one of these tiers wants that checkpoint's weights for a rule other than `last`."""
        ruled = (self.context.policy.tier(tier.name) for tier in tiers if tier.rules)
        return any(id in self.context.long_term_picks(tier, self.wanted[tier.name]) for tier in ruled)

    def _arriving(self, tier: TierPolicy) -> list[Copy]:
        inventory = self._whole.inventory.with_weights
        copies = (
            Copy.to(tier, inventory, layout.weights_id(id), why)
            for id, why in self.wanted[tier.name].items()
            if self._is_apart(id) and not why.startswith(ON_ITS_WAY)
        )
        possible = (copy for copy in copies if self._whole.request.cluster or not copy.needs_all_nodes)
        return sorted(possible, key=lambda copy: copy.checkpoint.position, reverse=True)

    def needs_of_checkpoints(self, whole: Plan) -> dict[str, Needs]:
        """For the plan of the weights: those that stay because their checkpoints do."""
        kept: dict[str, dict[str, str]] = {tier.name: {} for tier in self.context.policy.tiers}
        for tier, id in whole.kept:
            if id in self.context.inventory[tier].copies:
                kept[tier][id] = "its checkpoint stays"
        return {tier: Needs(kept=reasons) for tier, reasons in kept.items()}

    def merged(self, whole: Plan, weights: Plan) -> Plan:
        """One plan with the real ids. On each tier, deletions come first, and checkpoints before weights."""
        inventory = self._whole.inventory
        kept = {(tier, layout.weights_id(id)): reasons for (tier, id), reasons in weights.kept.items()}
        kept = {(tier, id): reasons for (tier, id), reasons in kept.items() if id in inventory[tier].weights}
        evicted = {(action.tier, action.subject) for action in whole.actions if isinstance(action, Delete)}
        kept = {place: reasons for place, reasons in kept.items() if place not in evicted}
        actions: list[Action] = []
        for tier in self._whole.policy.tiers:
            own = [self._with_outcome(action, kept) for action in whole.actions if action.tier == tier.name]
            planned = [action for action in weights.actions if action.tier == tier.name]
            marks = [] if any(isinstance(action, CopyMarks) for action in own) else planned
            actions += [action for action in marks if isinstance(action, CopyMarks)]
            actions += [*self._deletions(tier, planned, kept), *own, *self._copies(tier, planned, own)]
            actions += self._replicas(tier, planned)
        return Plan(actions, {**whole.kept, **kept})

    def _with_outcome(self, action: Action, kept: Mapping[tuple[str, str], list[str]]) -> Action:
        if isinstance(action, Delete) and (action.tier, layout.weights_id(action.subject)) in kept:
            return replace(action, reason=action.reason + WEIGHTS_STAY)
        return action

    def _deletions(
        self, tier: TierPolicy, planned: list[Action], kept: dict[tuple[str, str], list[str]]
    ) -> Iterator[Delete]:
        """Weights are deleted only by a plan that no longer sees their checkpoint on the tier."""
        listing = self._whole.inventory[tier.name]
        for action in planned:
            if (
                isinstance(action, Delete)
                and (id := layout.weights_id(action.subject)) in listing.weights_only
            ):
                if listing.needing(id):
                    kept[tier.name, id] = ["its checkpoint may be on the tier"]
                    continue
                relies_on, read_back = (
                    tuple(map(self._real, each)) for each in (action.relies_on, action.read_back)
                )
                repairable = tuple(t for t in action.could_repair if id in self._whole.inventory[t].weights)
                yield replace(
                    action, subject=id, relies_on=relies_on, read_back=read_back, could_repair=repairable
                )

    def _replicas(self, tier: TierPolicy, planned: list[Action]) -> Iterator[Replicate]:
        """The replicas of a whole checkpoint include its weights."""
        alone = self._whole.inventory[tier.name].weights_only
        for action in planned:
            if isinstance(action, Replicate) and (id := layout.weights_id(action.subject)) in alone:
                yield replace(action, subject=id)

    def _real(self, place: tuple[str, str]) -> tuple[str, str]:
        tier, id = place
        return tier, layout.weights_id(id) if self._is_apart(id) else id

    def _copies(self, tier: TierPolicy, planned: list[Action], own: list[Action]) -> Iterator[Copy]:
        inventory, listing = self._whole.inventory.with_weights, self._whole.inventory[tier.name]
        whole = {action.subject: action for action in own if isinstance(action, Copy) and not action.obstacle}
        room = room_in(tier, listing) - sum(copy.bytes_lacking(listing) for copy in whole.values())
        if (incoming := self._whole.request.incoming) and incoming[0] == tier.name:
            room -= incoming[1]
        for action in planned:
            if isinstance(action, Copy) and self._is_apart(action.subject) and action.subject not in whole:
                copy = Copy.to(tier, inventory, layout.weights_id(action.subject), action.reason)
                if self._would_be_evicted_again(copy, room):
                    continue
                if (size := copy.bytes_lacking(listing)) > room:
                    copy = replace(copy, obstacle=no_room(tier, copy.checkpoint.step, size, max(0, room)))
                else:
                    room -= size
                yield copy

    def _would_be_evicted_again(self, copy: Copy, room: float) -> bool:
        """Whether `copy` is only for a later tier, was evicted before, and would leave no room for a save."""
        weights, listing = copy.checkpoint, self._whole.inventory[copy.tier]
        was_evicted = any(weights.checkpoint_id in ids for ids in self.context.evicted_for.values())
        if not (was_evicted and copy.reason.startswith(ON_ITS_WAY) and weights.weights):
            return False
        save = 0 if self._whole.request.final else weights.weights.bytes + weights.weights.rest_bytes
        return copy.bytes_lacking(listing) + save > room
