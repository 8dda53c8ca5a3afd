"""Deletes a checkpoint's copies on request. It ignores the keep rules, but respects pins and readers."""

import time
from collections.abc import Iterable
from contextlib import suppress

from tierctl.engine.operations.context import CommandContext
from tierctl.engine.storage.weights_only import weights_left
from tierctl.errors import Corrupt, Error, NewerFormat, NotFound, Refused
from tierctl.policies.planning.actions import Delete, after
from tierctl.policies.planning.lineage import Lineage, is_latest
from tierctl.policies.planning.tasks import Postponed
from tierctl.tiers import layout
from tierctl.tiers.format.leases import LASTING
from tierctl.tiers.inventory import Inventory, Listing
from tierctl.tiers.tier import Tier
from tierctl.tiers.util.log import log

_READER_TIMEOUT = 5.0


def plan_removal(context: CommandContext, name: str, only: str | None) -> list[Delete]:
    """Returns the deletions of the named checkpoint's copies: all of them, or that on the tier `only`.

    They include its weights, and a base that no other checkpoint needs. The fastest tier comes first, so
    that no mover recreates a deleted copy from one above it.
    """
    run, inventory = context.run, context.inventory
    tiers = list(run.tiers) if only is None else [run.tier(only).name]
    context.require_home()
    for error in inventory.unreadable_marks.values():
        raise Refused(f"nothing is deleted while a mark, which may be a pin, is unreadable: {error}")
    if only is not None and (outage := inventory[only].error):
        raise outage

    id = _identify(context, name)
    whole, weights = _holders(context, id), _holders(context, layout.weights_id(id))
    holders = [tier for tier in run.tiers if tier in whole or tier in weights]
    targets = [tier for tier in tiers if tier in holders and not inventory[tier].error]
    if only is not None and not targets:
        raise NotFound(f'tier "{only}" has no copy of {id}; it is on {", ".join(holders)}')

    subject = id if whole and (only is None or only in whole) else layout.weights_id(id)
    if subject == id or not whole:  # A pin that has a whole copy needs no further copy of its weights.
        _refuse_if_pinned(context, subject, only)
    context.require_tiers(tiers)
    relies_on = _what_stays(context, subject, targets) or _what_stays(context, layout.weights_id(id), targets)
    deletions = {tier: _deletions(context, id, tier, relies_on) for tier in targets}
    _refuse_if_last_good_base(inventory, deletions)
    return [deletion for tier in targets for deletion in deletions[tier]]


def remove(context: CommandContext, deletions: list[Delete]) -> None:
    """Performs the deletions in order, and stops at the first that fails."""
    for deletion in deletions:
        try:
            if not context.dry_run:
                _clear_leases(context.run.tiers[deletion.tier], deletion.subject)
            context.perform(deletion)
        except Error as error:
            if isinstance(error, Postponed) and layout.is_base_id(deletion.subject):
                log.warning("%s", error)  # A new copy may need the base. If none does, a prune deletes it.
                continue
            context.fail(error)
            return


def _holders(context: CommandContext, id: str) -> list[str]:
    """The tiers that have a checkpoint or weights, even with a damaged manifest."""
    copies = context.inventory.with_weights.copies
    return [tier for tier in context.run.tiers if id in copies[tier] or _has_bad_manifest(context, tier, id)]


def _intact(inventory: Inventory, id: str, *, with_shares: bool) -> list[str]:
    """The listed tiers whose copy is not known to be damaged."""
    listings = ((tier, inventory[tier]) for tier in inventory.sources(id))
    return [
        t for t, each in listings if id not in each.damaged and (with_shares or not each.copies[id].is_share)
    ]


def _refuse_if_pinned(context: CommandContext, subject: str, only: str | None) -> None:
    inventory, id = context.inventory.with_weights, layout.checkpoint_of(subject)
    lowest = (_intact(inventory, subject, with_shares=False) or _holders(context, subject))[-1:]
    if (labels := inventory.marks.labels.get(id)) and (only is None or only in lowest):
        what = id if only is None else f"this is the lowest copy of {id}, which"
        advice = f'run "tierctl unpin LABEL --only {id}" first'
        raise Refused(f"{what} is pinned as {', '.join(labels)}; {advice}")


def _refuse_if_last_good_base(inventory: Inventory, deletions: dict[str, list[Delete]]) -> None:
    """Raises Refused if other checkpoints could no longer be repaired after these deletions."""

    def intact_components(listings: Iterable[Listing]) -> set[str]:
        both = (listing.with_weights for listing in listings)
        copies = (copy for each in both for id, copy in each.copies.items() if id not in each.damaged)
        return {id for copy in copies for id in copy.components}

    left = {tier: after(listing, deletions.get(tier, [])) for tier, listing in inventory.listings.items()}
    lost = intact_components(inventory.listings.values()) - intact_components(left.values())
    for tier, listing in left.items():
        for base in lost.intersection(listing.damaged_bases):
            raise Refused(
                f'no good copy of {base} would be left for other checkpoints, since the one on "{tier}" is '
                'damaged; run "tierctl verify --repair" first'
            )


def _what_stays(context: CommandContext, id: str, targets: list[str]) -> tuple[tuple[str, str], ...]:
    """The lowest intact copy outside `targets`, if any. Raises Refused if only damaged ones would stay."""
    inventory = context.inventory.with_weights
    intact, whole = (_intact(inventory, id, with_shares=each) for each in (True, False))
    staying = [tier for tier in inventory.sources(id) if tier not in targets]
    damaged = [tier for tier in staying if tier not in intact]
    if damaged and not any(tier in whole for tier in staying):
        raise Refused(
            f'no good copy of {id} would be left, since the one on "{damaged[-1]}" is damaged; '
            f'run "tierctl verify --repair {id}" first, or leave out --from to delete them all'
        )
    return tuple((tier, id) for tier in staying if tier in intact)[-1:]


def _deletions(
    context: CommandContext, id: str, tier: str, relies_on: tuple[tuple[str, str], ...]
) -> list[Delete]:
    """Deletes a checkpoint from one tier, then its weights, and then a base that only those needed."""
    listing = context.inventory[tier]
    folders = [id] if tier in _holders(context, id) else []
    folders += {layout.weights_id(id)} & listing.components
    deletions = [Delete(folder, tier, "removed by hand", relies_on) for folder in folders]
    bases = sorted({*after(listing, deletions).unneeded_bases} - {*listing.unneeded_bases})
    return deletions + [Delete(base, tier, "no other checkpoint needs it") for base in bases]


def _identify(context: CommandContext, name: str) -> str:
    """Returns the id that `name` means, also for a copy with a damaged manifest, which is never pruned."""
    lineage = Lineage(context.inventory)
    newest, healthy = lineage.latest, lineage.latest_healthy
    if is_latest(name) and newest and healthy and newest.diverged:
        raise Refused(
            f'step {newest.step} has diverged, so "latest" is the healthy step {healthy.step}; '
            f'name the one to delete, as in "tierctl rm {newest.step}"'
        )
    with suppress(NotFound):
        return lineage.find(name, weights_left(context.inventory).values()).checkpoint_id
    for tier, listing in context.inventory.with_weights.listings.items():
        for id in listing.unreadable:
            names = id, layout.checkpoint_of(id), str(layout.parse_id(id)[0])
            if name in names and _has_bad_manifest(context, tier, id):
                return layout.checkpoint_of(id)
    return context.find(name).id


def _has_bad_manifest(context: CommandContext, tier: str, id: str) -> bool:
    """Whether the copy's manifest is damaged, rather than another run's or a later release's."""
    if id not in context.inventory[tier].with_weights.unreadable:
        return False
    try:
        context.run.tiers[tier].manifest(id)
    except (Corrupt, NewerFormat) as error:
        return isinstance(error, Corrupt)
    return False


def _clear_leases(tier: Tier, id: str) -> None:
    """Removes the copy's "hold" and "archive" leases, and briefly waits for its readers."""
    tier.remove_leases(id, "hold")
    tier.remove_leases(id, "archive")
    tier.wait_for_leases(id, lambda lease: lease.purpose not in LASTING, time.monotonic() + _READER_TIMEOUT)
