"""Derives what each played rank contributes to a collective from what rank 0 contributes."""

import zlib
from array import array
from collections.abc import Callable
from typing import Any, NamedTuple

from benchmarks.crowd.job import PER_NODE, Job, name_of, ranks_of
from tierctl.engine.save.coordinator import RankReady
from tierctl.engine.state.restore import region_tables
from tierctl.engine.state.restore.record_exchange import parts_to_merge

_SHARES = RankReady._fields.index("shares")


class Cue(NamedTuple):
    """Tells the players that rank 0 has done its work for a collective."""

    number: int
    what: str
    work: str
    """The qualified name of the function that did the work."""
    result: Any
    digests: list[tuple[int, int]]
    """Those of the first parts' records, which are the only ones that are read."""
    are_nodes_new: bool
    """Whether the played nodes have no checkpoints."""


def result_of(job: Job, cue: Cue, rank: int) -> Any:
    derive = _DERIVED.get(cue.work)
    return derive(job, cue, rank) if derive else cue.result


def require_all_played(works: set[str]) -> None:
    """Raises if a function in `_DERIVED` never ran. Under a new name, its ranks would all send the same."""
    if absent := _DERIVED.keys() - works:
        raise RuntimeError(f"no collective ran {sorted(absent)}; update the names in {__file__}")


def _leaders_only(derive: Callable[[Cue, int], Any]) -> Callable[[Job, Cue, int], Any]:
    return lambda job, cue, rank: None if rank % PER_NODE else derive(cue, rank // PER_NODE)


def _endpoint(cue: Cue, node: int) -> list[Any]:
    """Rank 0 asks node 1 for manifests, and so answers for it. Nobody calls the other addresses."""
    _, host, *ports = cue.result
    return [name_of(node), host if node == 1 else f"127.1.{node >> 8}.{node & 255}", *ports]


def _listing(cue: Cue, node: int) -> dict[str, Any]:
    def summary(own: dict[str, Any]) -> dict[str, Any]:
        if cue.are_nodes_new:
            return own | {"copies": {}, "marks": []}
        return own | {"copies": {id: list(ranks_of(node)) for id in own["copies"]}}

    return {tier: summary(own) for tier, own in cue.result.items()}


def _ready(job: Job, cue: Cue, rank: int) -> list[Any]:
    ready = list(cue.result)
    if rank % PER_NODE:
        ready[_SHARES] = None
    return ready


def _written(job: Job, cue: Cue, rank: int) -> list[Any]:
    size, _, *rest, stall, findings = cue.result
    checksum = zlib.crc32(b"%d" % rank)
    digest = cue.digests[rank] if rank < len(cue.digests) else (size, checksum)
    return [*digest, *rest, round(stall * (1 + checksum / 2**32), 6), findings]


def _merged_range(job: Job, cue: Cue, rank: int) -> list[Any] | None:
    if not (parts := parts_to_merge(rank, job.ranks, job.ranks)):
        return None
    record, boxes = cue.result[1], {}
    for key, text in record["boxes"].items():
        size = region_tables.unpacked(key, text)[3:5]
        table = array("q", [number for part in parts for number in (part, part, 0, *size)])
        boxes[key] = region_tables.packed(key, table)
    return [parts.start, record | {"boxes": boxes}]


_DERIVED: dict[str, Callable[[Job, Cue, int], Any]] = {
    "node_name": lambda job, cue, rank: name_of(rank // PER_NODE),
    "Network.open.<locals>.serve": _leaders_only(_endpoint),
    "Cluster.gather_listings.<locals>.<lambda>": _leaders_only(_listing),
    "Committer._plan.<locals>.<lambda>": _ready,
    "_Attempt._write": _written,
    "merged_on_ranks.<locals>.merge_own_range": _merged_range,
    "Runtime.drain.<locals>.drain_this_node": _leaders_only(lambda cue, node: cue.result),
}
"""For the collectives in which ranks differ. In the others, each rank sends what rank 0 does."""
