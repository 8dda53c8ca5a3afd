"""Reads many small documents from a tier at once."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from tierctl.errors import Corrupt, Denied, Error, Frozen, Missing, NewerFormat
from tierctl.tiers.tier import Tier
from tierctl.tiers.util.threads import for_each

T = TypeVar("T")


def read_all(
    tier: Tier, names: Sequence[str], read: Callable[[str], T]
) -> tuple[dict[str, T], dict[str, Error]]:
    """Read documents in parallel. Returns the readable ones and the others' errors; skips missing ones."""
    good: dict[str, T] = {}
    bad: dict[str, Error] = {}

    def read_one(name: str) -> None:
        try:
            good[name] = read(name)
            tier.documents_read += 1
        except Missing:
            pass
        except (Corrupt, NewerFormat, Frozen, Denied) as error:
            bad[name] = error

    for_each(read_one, names, min(tier.driver.parallelism, 1 + len(names) // 4))
    return good, bad
