"""Deletes a checkpoint's copies on request. It ignores the keep rules, but respects pins and readers."""

import time
from contextlib import suppress

from tierctl.engine.operations.context import CommandContext
from tierctl.errors import Corrupt, Error, NewerFormat, NotFound, Refused
from tierctl.policies.planning.actions import Delete
from tierctl.policies.planning.lineage import Lineage, is_latest
from tierctl.tiers import layout
from tierctl.tiers.format.leases import LASTING
from tierctl.tiers.tier import Tier

_READER_TIMEOUT = 5.0


def plan_removal(context: CommandContext, name: str, only: str | None) -> list[Delete]:
    """Returns the deletions of the named checkpoint's copies: all of them, or that on the tier `only`.

    The fastest tier comes first, so that no mover recreates a deleted copy from one above it.
    """
    run, inventory = context.run, context.inventory
    tiers = list(run.tiers) if only is None else [run.tier(only).name]
    context.require_home()
    for error in inventory.unreadable_marks.values():
        raise Refused(f"nothing is deleted while a mark, which may be a pin, is unreadable: {error}")
    if only is not None and (outage := inventory[only].error):
        raise outage

    id = _identify(context, name)
    holders = [
        tier for tier in run.tiers if id in inventory.copies[tier] or _has_bad_manifest(context, tier, id)
    ]
    targets = [tier for tier in tiers if tier in holders and not inventory[tier].error]
    if only is not None and not targets:
        raise NotFound(f'tier "{only}" has no copy of {id}; it is on {", ".join(holders)}')

    intact = [tier for tier in inventory.sources(id) if id not in inventory[tier].damaged]
    whole = [tier for tier in intact if not inventory[tier].copies[id].is_share]
    if (labels := inventory.marks.labels.get(id)) and (only is None or (whole or holders)[-1] == only):
        what = id if only is None else f"this is the lowest copy of {id}, which"
        advice = f'run "tierctl unpin LABEL --only {id}" first'
        raise Refused(f"{what} is pinned as {', '.join(labels)}; {advice}")
    context.require_tiers(tiers)

    staying = [tier for tier in inventory.sources(id) if tier not in targets]
    damaged = [tier for tier in staying if tier not in intact]
    if damaged and not any(tier in whole for tier in staying):
        raise Refused(
            f'no good copy of {id} would be left, since the one on "{damaged[-1]}" is damaged; '
            f'run "tierctl verify --repair {id}" first, or leave out --from to delete them all'
        )
    relies_on = tuple((tier, id) for tier in staying if tier in intact)[-1:]
    return [Delete(id, tier, "removed by hand", relies_on) for tier in targets]


def remove(context: CommandContext, deletions: list[Delete]) -> None:
    """Performs the deletions in order, and stops at the first that fails."""
    for deletion in deletions:
        try:
            if not context.dry_run:
                _clear_leases(context.run.tiers[deletion.tier], deletion.subject)
            context.perform(deletion)
        except Error as error:
            context.fail(error)
            return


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
        return lineage.find(name).id
    for tier, listing in context.inventory.listings.items():
        for id in listing.unreadable:
            if name in (id, str(layout.parse_id(id)[0])) and _has_bad_manifest(context, tier, id):
                return id
    return context.find(name).id


def _has_bad_manifest(context: CommandContext, tier: str, id: str) -> bool:
    """Whether the copy's manifest is damaged, rather than another run's or a later release's."""
    if id not in context.inventory[tier].unreadable:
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
