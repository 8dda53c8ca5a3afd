"""Deletes one checkpoint's copies by hand, whatever the keep rules say. Pins and readers still count."""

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


def choose(operator: CommandContext, name: str, only: str | None) -> list[Delete]:
    """Fastest tier first, so that no mover makes a copy again from one that is about to go."""
    run, inventory = operator.run, operator.inventory
    tiers = list(run.tiers) if only is None else [run.tier(only).name]
    operator.require_home()
    for error in inventory.unreadable_marks.values():
        raise Refused(f"nothing is deleted while a pin could be hiding: {error}")
    if only is not None and (outage := inventory[only].error):
        raise outage

    id = _identify(operator, name)
    holders = [tier for tier in run.tiers if id in inventory.copies[tier] or _is_damaged(operator, tier, id)]
    doomed = [tier for tier in tiers if tier in holders and not inventory[tier].error]
    if only is not None and not doomed:
        raise NotFound(f'tier "{only}" has no copy of {id}; it is on {", ".join(holders)}')

    sound = [tier for tier in inventory.sources(id) if id not in inventory[tier].damaged]
    whole = [tier for tier in sound if not inventory[tier].copies[id].is_share]
    if (labels := inventory.marks.labels.get(id)) and (only is None or (whole or holders)[-1] == only):
        what = id if only is None else f"this is the lowest copy of {id}, which"
        advice = f'run "tierctl unpin LABEL --only {id}" first'
        raise Refused(f"{what} is pinned as {', '.join(labels)}; {advice}")
    operator.require_tiers(tiers)

    staying = [tier for tier in inventory.sources(id) if tier not in doomed]
    damaged = [tier for tier in staying if tier not in sound]
    if damaged and not any(tier in whole for tier in staying):
        raise Refused(
            f'no good copy of {id} would be left, since the one on "{damaged[-1]}" is damaged; '
            f'run "tierctl verify --repair {id}" first, or leave out --from to delete them all'
        )
    relies_on = tuple((tier, id) for tier in staying if tier in sound)[-1:]
    return [Delete(id, tier, "removed by hand", relies_on) for tier in doomed]


def remove(operator: CommandContext, deletions: list[Delete]) -> None:
    for deletion in deletions:
        try:
            if not operator.dry_run:
                _make_way(operator.run.tiers[deletion.tier], deletion.subject)
            operator.perform(deletion)
        except Error as error:
            operator.fail(error)
            return


def _identify(operator: CommandContext, name: str) -> str:
    """A copy whose manifest is damaged is never pruned, so this is the way to be rid of it."""
    lineage = Lineage(operator.inventory)
    newest, healthy = lineage.latest, lineage.latest_healthy
    if is_latest(name) and newest and healthy and newest.diverged:
        raise Refused(
            f'step {newest.step} has diverged, so "latest" is the healthy step {healthy.step}; '
            f'name the one to delete, as in "tierctl rm {newest.step}"'
        )
    with suppress(NotFound):
        return lineage.find(name).id
    for tier, listing in operator.inventory.listings.items():
        for id in listing.unreadable:
            if name in (id, str(layout.parse_id(id)[0])) and _is_damaged(operator, tier, id):
                return id
    return operator.find(name).id


def _is_damaged(operator: CommandContext, tier: str, id: str) -> bool:
    """As against another run's, or a later release's."""
    if id not in operator.inventory[tier].unreadable:
        return False
    try:
        operator.run.tiers[tier].manifest(id)
    except (Corrupt, NewerFormat) as error:
        return isinstance(error, Corrupt)
    return False


def _make_way(tier: Tier, id: str) -> None:
    tier.lift(id, "hold")
    tier.lift(id, "archive")
    tier.wait_for_leases(id, lambda lease: lease.purpose not in LASTING, time.monotonic() + _READER_TIMEOUT)
