"""The keys and requests of one round, in which rank 0 gathers an entry from every rank and answers."""

from collections.abc import Iterable
from typing import Any

from tierctl.engine.distributed.store import Store

RoundName = int | str
"""A collective's round has a number."""


def send_entries(store: Store, name: RoundName, entries: Iterable[tuple[int, Any]]) -> None:
    """Adds the (rank, entry) pairs of one node to a round, in two requests. A pair may be sent again."""
    batch = list(entries)
    store.append(f"{name}/entries", batch)
    store.count(f"{name}/count", len(batch))


def count_entries(store: Store, name: RoundName) -> int:
    """How many entries were sent, including those that were sent again."""
    return store.count(f"{name}/count")


def read_entries(store: Store, name: RoundName) -> dict[int, Any]:
    return {rank: entry for batch in store.appended(f"{name}/entries") for rank, entry in batch}


def all_entries(store: Store, name: RoundName, size: int) -> list[Any] | None:
    """Returns the entries in rank order, or None until all `size` ranks have sent theirs."""
    if count_entries(store, name) < size or len(entries := read_entries(store, name)) < size:
        return None
    return [entries[rank] for rank in range(size)]


def absent_ranks(store: Store, name: RoundName, size: int) -> list[int]:
    return sorted({*range(size)} - read_entries(store, name).keys())


def delete_entries(store: Store, name: RoundName) -> None:
    store.delete(f"{name}/entries")
    store.delete(f"{name}/count")


def outcome_key(number: int) -> str:
    return f"{number}/outcome"


def leaders_key(number: int) -> str:
    """Holds the outcome, if the value under `outcome_key` only says that it is "for leaders"."""
    return f"{number}/for leaders"


def part_key(number: int, node: int) -> str:
    """Holds a list with the node's part of a `PerNode`, if the outcome says that it "has parts"."""
    return f"{number}/part/{node}"
