"""Finds the reasons for which each copy stays on its tier. The planner deletes a copy that has none."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, takewhile

from tierctl.policies.config.keep_rules.rule import KEEPS_EVERYTHING, KeepCandidates
from tierctl.policies.config.schema import TierPolicy
from tierctl.policies.planning.context import PlanContext
from tierctl.policies.planning.late_scores import unscored
from tierctl.policies.planning.wanted_copies import NEWEST_DIVERGED, UNSEEN, WantedCopies
from tierctl.tiers import layout
from tierctl.tiers.format.manifest import Manifest

Reasons = Iterator[tuple[str, str]]
"""Pairs of a checkpoint's id and a reason to keep it."""

_UNRELATED = "from an unrelated start of the run"


def reasons_to_keep(context: PlanContext, tier: TierPolicy) -> dict[str, list[str]]:
    """The copies that the policy keeps, with reasons. Copies that are only held for a while are left out."""
    candidates = context.candidates(tier)
    reasons = defaultdict[str, list[str]](list)
    if unconfirmed := context.unconfirmed(tier) & context.inventory[tier.name].copies.keys():
        candidates = replace(
            candidates, checkpoints=[c for c in candidates.checkpoints if c.id not in unconfirmed]
        )
        reasons.update({id: ["not known to be on all nodes"] for id in unconfirmed})
    for id, reason in chain(
        by_rules(tier, candidates),
        _not_yet_replaced(context, tier, candidates),
        _unseen_or_unrelated(context, tier),
        _pins(context, tier),
        _damaged(context, tier),
        _repair_sources(context, tier),
    ):
        reasons[id].append(reason)
    return dict(reasons)


def held_for_later(context: PlanContext, tier: TierPolicy, wanted: WantedCopies) -> dict[str, str]:
    """The copies that a later tier wants, or needs for a repair, and cannot get from a tier in between."""
    held = {}
    remaining = set(context.inventory[tier.name].copies)
    for later in context.below(tier):
        held.update(dict.fromkeys(remaining & wanted[later.name].keys(), f'held for "{later.name}"'))
        remaining -= held.keys()
        if not context.inventory[later.name].error:
            remaining -= context.intact[later.name]
    if not tier.is_memory:  # Only `verify --repair` repairs from a share, or on a `manual` tier.
        for later in context.below(tier):
            for id in remaining & context.inventory[later.name].damaged:
                held.setdefault(id, f'held to repair the copy on "{later.name}"')
    for higher in context.above(tier):  # A copy may have spilled here because the tiers above were full.
        for id in remaining & context.evicted_for[higher.name] & wanted[higher.name].keys():
            if not any(id in context.intact[other.name] for other in context.above(tier)):
                held.setdefault(id, f'held for "{higher.name}"')
    return held


def held_while_there_is_room(context: PlanContext, tier: TierPolicy) -> dict[str, str]:
    """The copies that no rule keeps and no other tier wants, but that may be needed later."""
    return dict(
        chain(
            _awaiting_score(context, tier),
            _awaiting_metric(context, tier),
            _awaiting_read_back(context, tier),
            _diverged(context, tier),
            _unseen_in_memory(context, tier),
            (each for each in base_repair_sources(context, tier).items() if layout.is_id(each[0])),
        )
    )


def base_repair_sources(context: PlanContext, tier: TierPolicy) -> dict[str, str]:
    """For each base that is damaged or gone on another tier, the newest intact copy or weights that need it.

    A base is read through a copy's records, so that copy has to stay too.
    """
    bad = {base: name for name, each in context.inventory.listings.items() for base in each.damaged_bases}
    if tier.is_memory or not bad:
        return {}
    listing = context.inventory[tier.name]
    copies = sorted((*listing.weights_only.values(), *listing.copies.values()), key=lambda c: c.position)
    damaged = listing.with_weights.damaged
    newest = {id: copy.id for copy in copies if copy.id not in damaged for id in copy.components if id in bad}
    return {id: f'held to repair a base on "{bad[base]}"' for base, id in newest.items()}


def held_for_outages(context: PlanContext, tier: TierPolicy) -> dict[str, str]:
    """Holds every copy while a higher shared tier cannot be listed, since its copies may be damaged."""
    for higher in () if tier.per_node else context.above(tier):
        is_hidden = tier.training_access and not higher.training_access  # The mover never sees it.
        if context.inventory[higher.name].error and not (higher.per_node or is_hidden):
            reason = f'held while "{higher.name}" is unreachable'
            return dict.fromkeys(context.inventory[tier.name].copies, reason)
    return {}


def in_use(context: PlanContext, tier: TierPolicy, *, forced: bool = False) -> dict[str, str]:
    """The copies that are under a lease. With `forced`, only the leases that even an eviction respects."""
    reasons = {"read": "being read", "write": "being written", "delete": "being deleted"}
    if not forced:
        reasons |= {"move": "being copied", "hold": "promoted by hand", "archive": "being archived"}
    return {s.checkpoint: reasons[s.purpose] for s in context.leases[tier.name] if s.purpose in reasons}


def why_no_deletions(context: PlanContext, tier: TierPolicy) -> str | None:
    """The reason why nothing may be deleted from the tier, or None if deletions are allowed.

    A mark that is unreadable, or is on an unreachable home tier, could be a pin.
    """
    if context.inventory.unreadable_marks and not tier.is_memory:
        return "a mark of the run cannot be read"
    home = context.policy.home
    if context.inventory[home.name].error and not tier.per_node:
        return f'the home tier "{home.name}" is unreachable'
    return None


def deletion_reason(context: PlanContext, copy: Manifest) -> str:
    """The reason to report for deleting a copy that has no reason to stay."""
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
    """The keep reason of a copy that is held because no checkpoint has `metric` yet."""
    return f"held until a checkpoint has {metric}"


def by_rules(tier: TierPolicy, candidates: KeepCandidates) -> Reasons:
    """The checkpoints that the tier's keep rules pick."""
    for rule in tier.keep_rules:
        yield from ((checkpoint.id, reason) for checkpoint, reason in rule.pick(candidates))


def _not_yet_replaced(context: PlanContext, tier: TierPolicy, candidates: KeepCandidates) -> Reasons:
    """Keeps the copies that no later copy on this tier replaces, whatever the tier's rules are.

    These are the newest live copy; a copy whose step was saved again, until the tier has a live copy at
    least as new as that save; the abandoned copies of the tier's newest generation; and, except in memory,
    the copies from an unrelated start of the run.
    """
    lineage, copies = context.lineage, candidates.checkpoints
    if tier.takes_only_weights and copies and _is_replaced_elsewhere(context, tier, copies[-1]):
        return
    newest_live = next((copy for copy in reversed(copies) if copy.id in lineage.live), None)
    if newest_live and not (tier.rules is None or tier.rules.last):
        yield newest_live.id, "newest on the tier"
    for copy in copies:
        if copy.id in lineage.live:
            continue
        if later_save := lineage.superseding(copy):
            if not newest_live or newest_live.position < later_save.position:
                yield copy.id, "saved again, but the tier has nothing as new"
        elif lineage.is_unrelated(copy) and not tier.is_memory:
            yield copy.id, _UNRELATED
        elif copy.position.generation == copies[-1].position.generation:
            yield copy.id, "abandoned, but the tier has nothing later"


def _is_replaced_elsewhere(context: PlanContext, tier: TierPolicy, copy: Manifest) -> bool:
    """Whether a tier that keeps whole checkpoints, and is as durable as `tier`, has a live one as new."""
    disks = (t for t in context.policy.tiers if not (t.is_memory or t.takes_only_weights))
    others = (t for t in disks if (tier.per_node or not t.per_node) and not context.inventory[t.name].error)
    live = context.lineage.live
    kept = (c for other in others for c in context.candidates(other).checkpoints if c.id in live)
    return not context.lineage.is_unrelated(copy) and any(c.position >= copy.position for c in kept)


def _unseen_or_unrelated(context: PlanContext, tier: TierPolicy) -> Reasons:
    """Keeps the unseen checkpoints, and the diverged ones from an unrelated start, except in memory.

    The keep rules never consider these checkpoints, which would otherwise be deleted without a user's
    decision.
    """
    lineage, copies = context.lineage, context.inventory[tier.name].copies
    for id in () if tier.is_memory else copies.keys() & {*lineage.unseen, *context.diverged}:
        if lineage.is_unrelated(copies[id]):
            yield id, _UNRELATED
        elif id in lineage.unseen:
            yield id, UNSEEN


def _unseen_in_memory(context: PlanContext, tier: TierPolicy) -> Reasons:
    """Holds an unseen checkpoint in memory until a lower tier has it."""
    for id in context.lineage.unseen if tier.is_memory else ():
        if id in context.intact[tier.name] and not context.is_lower_down(id, tier):
            yield id, UNSEEN


def _diverged(context: PlanContext, tier: TierPolicy) -> Reasons:
    """Holds the newest diverged copy until a healthy one reaches its step. A tier without rules holds all."""
    if not context.diverged:
        return
    unconfirmed = context.unconfirmed(tier)
    copies = [copy for copy in context.diverged_candidates(tier).checkpoints if copy.id not in unconfirmed]
    if tier.rules is None:
        yield from ((copy.id, KEEPS_EVERYTHING) for copy in copies)
    elif copies and not context.is_caught_up_with(copies[-1]):
        yield copies[-1].id, NEWEST_DIVERGED


def _awaiting_score(context: PlanContext, tier: TierPolicy) -> Reasons:
    """Holds the copies that a `best` rule may pick once a separate evaluation has scored them."""
    return ((id, f"held until it has {metric}") for id, metric in unscored(context, tier).items())


def _awaiting_metric(context: PlanContext, tier: TierPolicy) -> Reasons:
    """Holds the copies that a rule of this or a later tier may pick once its missing metric appears."""
    if not context.missing_metrics:
        return
    remaining = context.intact[tier.name] - context.diverged - context.unusable
    for other in (tier, *(() if tier.is_memory else context.below(tier))):
        if other is not tier:
            remaining = remaining - context.intact[other.name]
        if other.name in context.missing_metrics and (other is tier or other.promote != "manual"):
            yield from ((id, awaiting(context.missing_metrics[other.name][0])) for id in remaining)
            return


def _awaiting_read_back(context: PlanContext, tier: TierPolicy) -> Reasons:
    """Holds a pin, best or milestone while its lower copy is known only from a receipt.

    `tierctl archive` can read that copy back.
    """
    below = () if tier.per_node else context.below(tier)
    for unlisted in (other for other in below if context.inventory[other.name].error):
        unchecked = context.intact[tier.name] & context.intact[unlisted.name]
        if unchecked := unchecked - context.ids_on(below):
            candidates = context.candidates(unlisted)
            picked = {
                c.id for rule in unlisted.keep_rules if rule.ignores_every for c, _ in rule.pick(candidates)
            }
            irreplaceable = picked.union(context.inventory.marks.labels)
            reason = f'held until the copy on "{unlisted.name}" has been read back'
            yield from ((id, reason) for id in unchecked & irreplaceable)


def _pins(context: PlanContext, tier: TierPolicy) -> Reasons:
    """Keeps a pinned checkpoint until a lower tier has it."""
    for id, labels in context.inventory.marks.labels.items():
        if id in context.inventory[tier.name].copies and not context.is_lower_down(id, tier):
            yield id, f"pinned as {', '.join(labels)}"


def _damaged(context: PlanContext, tier: TierPolicy) -> Reasons:
    """Keeps damaged copies, because most of their bytes are intact and may repair another copy."""
    listing = context.inventory[tier.name]
    kept = set() if tier.is_memory else context.request.damaged & listing.copies.keys()
    if listing.damaged:  # A damaged copy stays for as long as an intact one would.
        candidates = context.candidates(tier, listing.damaged)
        kept |= listing.damaged & {
            id for id, _ in chain(by_rules(tier, candidates), _not_yet_replaced(context, tier, candidates))
        }
    yield from ((id, "damaged") for id in kept)


def _repair_sources(context: PlanContext, tier: TierPolicy) -> Reasons:
    """Keeps the copies that can repair a damaged copy on a higher tier.

    For a damaged copy on a lower tier, `held_for_later` does that.
    """
    listing = context.inventory[tier.name]
    for higher in takewhile(lambda other: other.name != tier.name, context.policy.tiers):
        damaged = set() if higher.is_memory else context.inventory[higher.name].damaged
        for id in (damaged & listing.copies.keys()) - listing.damaged:
            yield id, f'can repair the copy on "{higher.name}"'
