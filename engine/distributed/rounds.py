"""The keys and requests of one round, in which rank 0 gathers an entry from every rank and answers."""

from collections.abc import Iterable
from typing import Any

from tierctl.engine.distributed.errors import as_failure, call_mismatch, merge_failures
from tierctl.engine.distributed.group import Decide, PerNode
from tierctl.engine.distributed.store import ListReader, Store, poll_interval

_MAX_OLD_ROUNDS = 8
_MAX_POLL_INTERVAL = 2.0
_NODES_PER_KEY = 32
"""Rank 0 needs a request to delete each key, so nodes share the keys of their parts."""

RoundName = int | str
"""A collective's round has a number."""


def send_entries(store: Store, name: RoundName, entries: Iterable[tuple[int, Any]]) -> None:
    """Adds the (rank, entry) pairs of one node to a round, in one request. A pair may be sent again.

    Equal entries are sent once, which spares rank 0 most of its parsing.
    """
    batch: dict[str, tuple[list[int], Any]] = {}
    for rank, entry in entries:
        batch.setdefault(repr(entry), ([], entry))[0].append(rank)
    store.append(_entries_key(name), list(batch.values()))


def has_entries(store: Store, name: RoundName) -> bool:
    return store.has(_entries_key(name))


def delete_entries(store: Store, name: RoundName) -> None:
    store.delete(_entries_key(name))


def _entries_key(name: RoundName) -> str:
    return f"{name}/entries"


class Entries:
    """The entries of one round that rank 0 has read so far."""

    def __init__(self, store: Store, name: RoundName, size: int) -> None:
        self._reader = ListReader(store, _entries_key(name))
        self._size = size
        self._by_rank: dict[int, Any] = {}

    def poll(self) -> list[Any] | None:
        """Returns the entries in rank order, or None until all ranks have sent theirs."""
        for batch in self._reader.read_new():
            for ranks, entry in batch:
                self._by_rank.update(dict.fromkeys(ranks, entry))
        return None if len(self._by_rank) < self._size else [self._by_rank[r] for r in range(self._size)]

    def poll_interval(self, waited: float) -> float:
        """The seconds until the next poll. Long lists are read less often, to leave the store free."""
        return max(poll_interval(waited, 1), min(2 * self._reader.read_seconds, _MAX_POLL_INTERVAL))

    def absent(self) -> list[int]:
        return [rank for rank in range(self._size) if rank not in self._by_rank]


def outcome_key(number: int) -> str:
    return f"{number}/outcome"


def part_key(number: int, node: int) -> str:
    """Holds the parts of a `PerNode` for this node and its neighbours, if the outcome "has parts"."""
    return f"{number}/parts/{node // _NODES_PER_KEY}"


def part_of(parts: list[Any], node: int) -> Any:
    """Picks a node's part from the value under its `part_key`."""
    return parts[node % _NODES_PER_KEY]


def decide_outcome(what: str, entries: list[Any], decide: Decide) -> dict[str, Any]:
    """Returns a collective's decision or failure, given every rank's entry."""
    if any(entry["what"] != what for entry in entries):
        return {"failure": call_mismatch(entry["what"] for entry in entries)}
    if failures := {rank: entry["failure"] for rank, entry in enumerate(entries) if "failure" in entry}:
        return {"failure": merge_failures(failures)}
    try:
        return {"decision": decide([entry["result"] for entry in entries])}
    except Exception as error:
        return {"failure": as_failure(error)}


class Outcomes:
    """Rank 0's outcomes in the store."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._oldest = 0
        self._keys: dict[int, list[str]] = {}

    def publish(self, number: int, outcome: dict[str, Any], *, leaders: bool = False) -> dict[str, Any]:
        """Stores a round's outcome, and returns the value under its `outcome_key`."""
        values: dict[str, Any] = {}
        if isinstance(split := outcome.get("decision"), PerNode):
            for node, part in enumerate(split.parts):
                values.setdefault(part_key(number, node), []).append(part)
            outcome = {"decision": split.common, "has parts": True}
        if leaders and "decision" in outcome:
            outcome = outcome | {"for leaders": True}
        self._store.put_many(values)
        self._store.put(outcome_key(number), outcome)
        self._keys[number] = [outcome_key(number), *values]
        return outcome

    def delete_before(self, number: int, *, is_convenient: bool) -> None:
        """Deletes the rounds that every rank has finished, unless they are few and small and can wait."""
        if is_convenient or number - self._oldest > _MAX_OLD_ROUNDS or self._store.has_large_values:
            for old in range(self._oldest, number):
                delete_entries(self._store, old)
                for key in self._keys.pop(old, []):
                    self._store.delete(key)
            self._oldest = number
