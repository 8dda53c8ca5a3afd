"""Restores a state on all ranks from a source in another tool's format."""

import os
import posixpath
import time
from datetime import datetime, timezone
from typing import Any, TypeVar

from tierctl.engine.distributed.errors import as_error, as_failure
from tierctl.engine.distributed.group import RankGroup
from tierctl.engine.load.loader import LoadResult, Restored, Target
from tierctl.engine.state.sources.files import TIER
from tierctl.engine.state.sources.formats import open_foreign
from tierctl.engine.state.sources.source import Source
from tierctl.errors import NotFound, UsageError
from tierctl.policies.config.load import PolicySource
from tierctl.policies.config.units import format_duration, format_size
from tierctl.policies.planning.lineage import Name, is_latest
from tierctl.tiers.util.log import log

T = TypeVar("T")


def open_on_ranks(source: PolicySource, group: RankGroup, call: str) -> Source | None:
    """Opens `source` on every rank, or returns None on every rank if it is tierctl's own."""
    if not isinstance(source, str | os.PathLike):
        return None
    found: list[Source] = []

    def open_here() -> list[Any] | None:
        if opened := open_foreign(os.fspath(source), share=slice(group.rank, None, group.size)):
            found.append(Source(opened, is_only_rank=group.size == 1))
        return [found[0].step] if found else None

    def require_same(reports: list[Any]) -> None:
        if others := [rank for rank, report in enumerate(reports) if report != reports[0]]:
            raise UsageError(f"the source is not the same checkpoint on rank 0 and on rank {others[0]}")

    group.collective(call, open_here, require_same)
    return found[0] if found else None


def load_foreign(source: Source, group: RankGroup, name: Name, target: Target[T]) -> LoadResult[T]:
    """Reads `source` into `target`. Every rank calls it, and all return or all raise."""
    began, step = time.monotonic(), source.step or 0
    if target.load_stored is None:
        remedy = 'use restore, or add it to the run with "tierctl import"'
        raise UsageError(f"the source {source.location} is not a tierctl checkpoint; {remedy}")
    if not is_latest(name) and str(name) != str(source.step):
        raise NotFound(f"the source {source.location} is one checkpoint, of step {step}, and not {name!r}")
    modified = group.collective(target.call, decide=lambda _: source.modified() or time.time())
    failure = None
    try:
        with group.working(target.call):
            value = target.load_stored(source)
    except Exception as error:
        if group.size == 1:
            raise
        failure = error
    report = [source.bytes_read, target.overwritten.is_set(), failure and as_failure(failure)]
    size, is_overwritten, first_failure = group.collective(target.call, lambda: report, _summarize)
    if is_overwritten:
        target.overwritten.set()
    if first_failure:
        raise failure or as_error(first_failure)
    saved = datetime.fromtimestamp(modified, timezone.utc)
    restored = Restored(step, posixpath.basename(source.location), TIER, {}, saved, source.location)
    result = LoadResult(value, restored, [], None, size, time.monotonic() - began)
    if group.is_first:
        _log(source, result)
    return result


def _summarize(reports: list[Any]) -> list[Any]:
    sizes, overwritten, failures = zip(*reports, strict=True)
    return [sum(sizes), any(overwritten), next(filter(None, failures), None)]


def _log(source: Source, result: LoadResult[Any]) -> None:
    step = "step 0, since it states none," if source.step is None else f"step {source.step}"
    size, seconds = format_size(result.bytes_read), format_duration(result.seconds)
    log.info("restored %s from the source %s: read %s in %s", step, source.location, size, seconds)
    for saved, live in sorted(source.conversions, key=str):
        is_exact = live.itemsize > saved.itemsize
        (log.info if is_exact else log.warning)(
            "the source's weights were converted from %s to %s", saved, live
        )
