"""Reads the marks of one tier, while another process may be replacing them with a summary."""

from collections.abc import MutableMapping

from tierctl.errors import Error, Missing
from tierctl.tiers import layout
from tierctl.tiers.format.marks import Finish, Mark, Start
from tierctl.tiers.format.summary import Summary, may_be_summary
from tierctl.tiers.parallel_reads import read_all
from tierctl.tiers.tier import Tier

_MAX_PASSES = 3
_LISTED_AT_ONCE = 100
"""A folder with more start and finish marks may be listed in several calls, between which it can change."""


def read_marks(
    tier: Tier, names: list[str], known: MutableMapping[str, Mark]
) -> tuple[dict[str, Mark], dict[str, Error]]:
    """Return a tier's marks and the errors of the unreadable ones, without those in the tier's summaries.

    `names` is a listing of the marks. If one vanishes, they are listed again to find its summary. New marks
    are added to `known`.
    """
    for _ in range(_MAX_PASSES):
        marks, errors, vanished = _read(tier, names, known)
        if not vanished and sum(map(_may_be_replaced, marks)) <= _LISTED_AT_ONCE:
            break
        before, names = names, tier.mark_names()
        if not vanished and {*filter(_may_be_replaced, before)} <= {*names}:
            break
    for name in {*vanished} & {*names}:  # NFS can show an old listing, which lacks the summary.
        what = tier.describe(f"{layout.MARKS}/{name}")
        errors[name] = Missing(f"{what} is listed, but is gone; try again in a minute")
    return marks, errors


def _read(
    tier: Tier, names: list[str], known: MutableMapping[str, Mark]
) -> tuple[dict[str, Mark], dict[str, Error], list[str]]:
    """Also returns the names of the marks that are gone, and that a summary may have replaced."""
    errors: dict[str, Error] = {}

    def learn(wanted: list[str]) -> None:
        good, bad = read_all(tier, [n for n in wanted if n not in known and n not in errors], tier.mark)
        known.update(good)
        errors.update(bad)

    needed = names
    for name in sorted(filter(may_be_summary, names), reverse=True):
        if name in needed:
            learn([name])
            if isinstance(summary := known.get(name), Summary):
                needed = [other for other in needed if not summary.replaces(other)]
    learn(needed)
    vanished = [
        name for name in needed if name not in known and name not in errors and _may_be_replaced(name)
    ]
    return {name: known[name] for name in needed if name in known}, errors, vanished


def _may_be_replaced(name: str) -> bool:
    return name.startswith((Start.kind, Finish.kind))
