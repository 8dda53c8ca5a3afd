"""Why each copy on a tier stays. One without a reason goes."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, takewhile

from tierctl.policies.config.schema import TierPolicy
from tierctl.policies.planning.context import PlanContext
from tierctl.policies.planning.keep_rules import (
    KEEPS_EVERYTHING,
    NEWEST_DIVERGED,
    UNSEEN,
    KeepCandidates,
    rules_of,
)
from tierctl.policies.planning.wanted_copies import WantedCopies
from tierctl.tiers.format.manifest import Manifest

Reasons = Iterator[tuple[str, str]]

_UNRELATED = "from an unrelated start of the run"


def reasons_to_keep(context: PlanContext, tier: TierPolicy) -> dict[str, list[str]]:
    """What the policy itself keeps, as against what is only held for a later tier."""
    pool, reasons = context.pool(tier), defaultdict[str, list[str]](list)
    if unconfirmed := context.unconfirmed(tier) & context.inventory[tier.name].copies.keys():
        pool = replace(pool, checkpoints=[c for c in pool.checkpoints if c.id not in unconfirmed])
        reasons.update({id: ["not known to be on all nodes"] for id in unconfirmed})
    for id, reason in chain(
        _rules(tier, pool),
        _order(context, tier, pool),
        _off_line(context, tier),
        _pins(context, tier),
        _damaged(context, tier),
        _menders(context, tier),
    ):
        reasons[id].append(reason)
    return dict(reasons)


def held_for_later(context: PlanContext, tier: TierPolicy, wanted: WantedCopies) -> dict[str, str]:
    """The copies that a later tier wants or has damaged, and that no tier between could give it."""
    held = {}
    remaining = set(context.inventory[tier.name].copies)
    for later in context.below(tier):
        held.update(dict.fromkeys(remaining & wanted[later.name].keys(), f'held for "{later.name}"'))
        remaining -= held.keys()
        if not context.inventory[later.name].error:
            remaining -= context.counted[later.name]
    if not tier.is_memory:  # Nothing but `verify --repair` mends from a share, or on a `manual` tier.
        for later in context.below(tier):
            for id in remaining & context.inventory[later.name].damaged:
                held.setdefault(id, f'held to repair the copy on "{later.name}"')
    for higher in context.above(tier):  # It was sent here because the tiers above had no room.
        for id in remaining & context.evicted_for[higher.name] & wanted[higher.name].keys():
            if not any(id in context.counted[other.name] for other in context.above(tier)):
                held.setdefault(id, f'held for "{higher.name}"')
    return held


def held_while_there_is_room(context: PlanContext, tier: TierPolicy) -> dict[str, str]:
    """The copies that no rule keeps and no other tier wants, but that may yet be needed."""
    return dict(
        chain(
            _unscored(context, tier),
            _unchecked(context, tier),
            _diverged(context, tier),
            _unseen_in_memory(context, tier),
        )
    )


def held_for_outages(context: PlanContext, tier: TierPolicy) -> dict[str, str]:
    """A higher shared tier that cannot be listed may have any of these copies damaged."""
    for higher in () if tier.per_node else context.above(tier):
        is_hidden = tier.training_access and not higher.training_access  # The mover never sees it.
        if context.inventory[higher.name].error and not (higher.per_node or is_hidden):
            reason = f'held while "{higher.name}" is unreachable'
            return dict.fromkeys(context.inventory[tier.name].copies, reason)
    return {}


def in_use(context: PlanContext, tier: TierPolicy, *, forced: bool = False) -> dict[str, str]:
    reasons = {"read": "being read", "write": "being written", "delete": "being deleted"}
    if not forced:
        reasons |= {"move": "being copied", "hold": "promoted by hand", "archive": "being archived"}
    return {s.checkpoint: reasons[s.purpose] for s in context.leases[tier.name] if s.purpose in reasons}


def why_nothing_goes(context: PlanContext, tier: TierPolicy) -> str | None:
    """A pin could hide in what cannot be read."""
    if context.inventory.unreadable_marks and not tier.is_memory:
        return "a mark of the run cannot be read"
    home = context.policy.home
    if context.inventory[home.name].error and not tier.per_node:
        return f'the home tier "{home.name}" is unreachable'
    return None


def why_it_goes(context: PlanContext, copy: Manifest) -> str:
    """For a copy that has no reason to stay."""
    if copy.id in context.inventory.marks.labels:
        return f'pinned, but safe on "{context.inventory.holders(copy.id)[-1]}"'
    if copy.id in context.request.damaged:
        return "damaged"
    if copy.id in context.unusable:
        return "a lost node had the rest of it"
    if copy.diverged:
        return "diverged, and no rule counts it"
    if copy.id in context.lineage.live:
        return "no rule keeps it"
    return f"{'saved again' if context.lineage.superseding(copy) else 'abandoned'}, and no rule keeps it"


def awaiting(metric: str) -> str:
    """The reason for which a copy stays while no checkpoint has that metric."""
    return f"held until a checkpoint has {metric}"


def _rules(tier: TierPolicy, pool: KeepCandidates) -> Reasons:
    for rule in rules_of(tier.rules):
        yield from ((checkpoint.id, reason) for checkpoint, reason in rule.pick(pool))


def _order(context: PlanContext, tier: TierPolicy, pool: KeepCandidates) -> Reasons:
    """Whatever its rules, a tier gives up a copy only for one that comes after it."""
    lineage, copies = context.lineage, pool.checkpoints
    newest_live = next((copy for copy in reversed(copies) if copy.id in lineage.live), None)
    if newest_live and not (tier.rules is None or tier.rules.last):
        yield newest_live.id, "newest on the tier"
    for copy in copies:
        if copy.id in lineage.live:
            continue
        if later_form := lineage.superseding(copy):
            if not newest_live or newest_live.position < later_form.position:
                yield copy.id, "saved again, but the tier has nothing as new"
        elif lineage.is_unrelated(copy) and not tier.is_memory:
            yield copy.id, _UNRELATED
        elif copy.position.generation == copies[-1].position.generation:
            yield copy.id, "abandoned, but the tier has nothing later"


def _off_line(context: PlanContext, tier: TierPolicy) -> Reasons:
    """The checkpoints that are in no pool, and that only a user may give up."""
    lineage, copies = context.lineage, context.inventory[tier.name].copies
    for id in () if tier.is_memory else copies.keys() & {*lineage.unseen, *context.diverged}:
        if lineage.is_unrelated(copies[id]):
            yield id, _UNRELATED
        elif id in lineage.unseen:
            yield id, UNSEEN


def _unseen_in_memory(context: PlanContext, tier: TierPolicy) -> Reasons:
    for id in context.lineage.unseen if tier.is_memory else ():
        if id in context.counted[tier.name] and not context.is_lower_down(id, tier):
            yield id, UNSEEN


def _diverged(context: PlanContext, tier: TierPolicy) -> Reasons:
    if not context.diverged:
        return
    unconfirmed = context.unconfirmed(tier)
    copies = [copy for copy in context.diverged_pool(tier).checkpoints if copy.id not in unconfirmed]
    if tier.rules is None:
        yield from ((copy.id, KEEPS_EVERYTHING) for copy in copies)
    elif copies and not context.is_caught_up_with(copies[-1]):
        yield copies[-1].id, NEWEST_DIVERGED


def _unscored(context: PlanContext, tier: TierPolicy) -> Reasons:
    """A rule whose metric is misspelt or late, here or on a later tier, could yet pick any of these."""
    if not context.missing_metrics:
        return
    remaining = context.counted[tier.name] - context.diverged - context.unusable
    for other in (tier, *(() if tier.is_memory else context.below(tier))):
        if other is not tier:
            remaining = remaining - context.counted[other.name]
        if other.name in context.missing_metrics and (other is tier or other.promote != "manual"):
            yield from ((id, awaiting(context.missing_metrics[other.name][0])) for id in remaining)
            return


def _unchecked(context: PlanContext, tier: TierPolicy) -> Reasons:
    """No pin, best or milestone is left to a copy known only by its receipt. `archive` can read that."""
    below = () if tier.per_node else context.below(tier)
    for hidden in (other for other in below if context.inventory[other.name].error):
        unchecked = context.counted[tier.name] & context.counted[hidden.name]
        if unchecked := unchecked - context.ids_on(below):
            pool, rules = (
                context.pool(hidden),
                (rule for rule in rules_of(hidden.rules) if rule.passes_every),
            )
            unique = {
                *context.inventory.marks.labels,
                *(c.id for rule in rules for c, _ in rule.pick(pool)),
            }
            reason = f'held until the copy on "{hidden.name}" has been read back'
            yield from ((id, reason) for id in unchecked & unique)


def _pins(context: PlanContext, tier: TierPolicy) -> Reasons:
    for id, labels in context.inventory.marks.labels.items():
        if id in context.inventory[tier.name].copies and not context.is_lower_down(id, tier):
            yield id, f"pinned as {', '.join(labels)}"


def _damaged(context: PlanContext, tier: TierPolicy) -> Reasons:
    """Most of its bytes are good, and may yet mend another copy."""
    listing = context.inventory[tier.name]
    kept = set() if tier.is_memory else context.request.damaged & listing.copies.keys()
    if listing.damaged:  # For as long as it would stay if it were whole.
        pool = context.pool(tier, listing.damaged)
        kept |= listing.damaged & {id for id, _ in chain(_rules(tier, pool), _order(context, tier, pool))}
    yield from ((id, "damaged") for id in kept)


def _menders(context: PlanContext, tier: TierPolicy) -> Reasons:
    """A damaged copy on a lower tier is wanted there again, and so needs no reason of its own here."""
    listing = context.inventory[tier.name]
    for higher in takewhile(lambda other: other.name != tier.name, context.policy.tiers):
        damaged = set() if higher.is_memory else context.inventory[higher.name].damaged
        for id in (damaged & listing.copies.keys()) - listing.damaged:
            yield id, f'can repair the copy on "{higher.name}"'
