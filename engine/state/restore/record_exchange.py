"""Divides the reading and merging of a checkpoint's records among the ranks of a job."""

import math
from typing import Any

from tierctl.engine.distributed.group import RankGroup
from tierctl.engine.distributed.large_values import Ticket
from tierctl.engine.state.restore.merge_records import MergedRecord, merge_records
from tierctl.engine.state.restore.shard_index import ShardIndex, explaining_out_of_memory
from tierctl.engine.storage.reader import Reader
from tierctl.tiers.util.gc_pause import collector_paused
from tierctl.tiers.util.threads import pipeline

_MIN_MERGING_RANKS = 128


def parts_to_merge(rank: int, ranks: int, parts: int) -> range:
    """Returns the parts whose records a rank merges. In a large job, most ranks have none.

    Rank 0 merges the results, so about the square root of the parts is the fastest number of merging ranks.
    They are spread over the job, and so read the records of nearby nodes.
    """
    workers = min(ranks, parts, max(_MIN_MERGING_RANKS, math.isqrt(parts)))
    worker, rest = divmod(rank, ranks // workers)
    if rest or worker >= workers:
        return range(0)
    return range(worker * parts // workers, (worker + 1) * parts // workers)


def merged_on_ranks(ranks: RankGroup, what: str, reader: Reader, index: ShardIndex) -> MergedRecord:
    """Returns the merged record of all parts. Every rank calls it."""
    checkpoint = reader.checkpoint

    def merge_own_range() -> list[Any] | None:
        """The first part's number keeps equal results from becoming one object, which merging changes."""
        if not (numbers := parts_to_merge(ranks.rank, ranks.size, len(checkpoint.parts))):
            return None
        records = pipeline(reader.record_bytes, numbers, reader.parallelism)
        with explaining_out_of_memory(checkpoint.step):
            merged = merge_records(map(MergedRecord.of, map(index.read, numbers, records)))
            return [numbers.start, merged.as_json()]

    def merge_ranges(ranges: list[list[Any] | None]) -> Ticket:
        merged = merge_records(MergedRecord.from_json(record) for _, record in filter(None, ranges))
        return ranks.large_values.offer("merged record", merged.as_json())

    with collector_paused():
        ticket = ranks.collective(what, merge_own_range, merge_ranges)
        return MergedRecord.from_json(ranks.large_values.fetch(ticket))
