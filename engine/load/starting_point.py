"""Finds where a job starts: at its own run's checkpoint, at another run's, or from scratch."""

from collections.abc import Callable
from concurrent.futures import wait
from contextlib import AbstractContextManager
from difflib import get_close_matches
from functools import partial
from typing import TypeVar

from tierctl.engine.distributed.group import RankGroup
from tierctl.engine.load.candidates import LoadOptions, NewRun
from tierctl.engine.load.loader import LoadResult, Target, load
from tierctl.engine.storage.locate import open_source
from tierctl.engine.storage.run import LISTING_TIMEOUT, Run
from tierctl.errors import NotFound, TierError
from tierctl.policies.config.load import PolicySource
from tierctl.policies.planning.lineage import LATEST, Name, is_latest
from tierctl.tiers import layout
from tierctl.tiers.format.marks import Start
from tierctl.tiers.tier import Tier
from tierctl.tiers.util.log import log
from tierctl.tiers.util.threads import spawn
from tierctl.tiers.util.urls import without_password

T = TypeVar("T")
OpenTarget = Callable[[bool], AbstractContextManager[Target[T]]]
"""Gives the target of one `load`. It is told whether the caller's `only` and `skip` apply, as they do not
once a run with a `source` has checkpoints of its own."""

_SEARCH_TIMEOUT = 2.0
_MOST_NAMED = 3
_LEAST_SIMILARITY = 0.75


def name_of_restore(checkpoint: Name, source: PolicySource | None) -> str:
    """For the collectives, so that ranks which ask for different things fail."""
    name = LATEST if is_latest(checkpoint) else checkpoint
    return f"a restore of {name}" + ("" if source is None else " with a source")


class StartingPoint:
    """Every rank calls its methods alike. Rank 0 logs one warning if the run is new."""

    def __init__(self, run: Run, group: RankGroup) -> None:
        self._run = run
        self._group = group
        self._has_warned = False

    def load(
        self, name: Name, source: PolicySource | None, target: OpenTarget[T]
    ) -> tuple[LoadResult[T] | None, bool]:
        """Returns the result, or None for a start from scratch; and whether it is the run's own."""
        call = name_of_restore(name, source)
        with self._group.working(call):
            try:
                return self._load(self._run, name if source is None else LATEST, target(source is None)), True
            except NewRun as error:
                if source is None and not is_latest(name):
                    raise NotFound(str(error)) from None
            self._warn_of_new_run()
            if source is None:
                return None, False
            opened: list[Run] = []
            self._group.collective(call, lambda: opened.append(open_source(source)))
            try:
                return self._load(opened[0], name, target(True)), False
            except NewRun as error:
                raise NotFound(f'the source "{opened[0].policy.run}" is empty: {error}') from None

    def has_checkpoint(self) -> bool:
        def is_new(_: object) -> bool:
            inventory = self._run.list_tiers(nightly_timeout=LISTING_TIMEOUT)
            if not inventory.checkpoints and self._run.unanswered(inventory):
                inventory = self._run.list_tiers()
            if found := self._run.is_new(inventory):
                self._warn_of_new_run()
            return found

        self._run.gather_listings(call := "has_checkpoint")
        return not self._group.collective(call, decide=is_new)

    def _load(self, run: Run, name: Name, target: AbstractContextManager[Target[T]]) -> LoadResult[T]:
        with target as opened:
            result = load(run, self._group, name, opened, LoadOptions(waits_for_tiers=True))
        result.log_warnings()
        return result

    def _warn_of_new_run(self) -> None:
        """A typo in the run's name or a tier's path looks just like a new run."""
        if self._group.is_first and not self._has_warned:
            self._has_warned = True
            log.warning("%s", _describe_new_run(self._run))


def _describe_new_run(run: Run) -> str:
    """Says where the run was looked for, and which runs there have similar names."""
    searches = [spawn(partial(_similar_runs, tier)) for tier in run.tiers.values()]
    wait(searches, _SEARCH_TIMEOUT)
    names = sorted({name for search in searches if search.done() for name in search.result()})
    places = ", ".join(without_password(tier.locate()) for tier in run.tiers.values())
    has_saved = any(isinstance(mark, Start) for mark in list(run.known_marks.values()))
    verdict = "has saved before, but no checkpoint is left" if has_saved else "is new: there is no checkpoint"
    similar = ", ".join(f'"{name}"' for name in names[:_MOST_NAMED])
    hint = f"; runs there with similar names: {similar}" if names else ""
    return f'the run "{run.policy.run}" {verdict} in {places}{hint}'


def _similar_runs(tier: Tier) -> list[str]:
    def entries(folder: str) -> list[str]:
        return [e.name for e in tier.watchdog.call(partial(tier.driver.list, folder)) if e.is_folder]

    try:
        others = [name for name in entries("") if name != tier.run]
        close = get_close_matches(
            tier.run.lower(), {n.lower() for n in others}, _MOST_NAMED, _LEAST_SIMILARITY
        )
        return [name for name in others if name.lower() in close and any(map(layout.is_id, entries(name)))]
    except TierError as error:  # A user may have access to their own run's folder alone.
        log.debug("%s", error)
        return []
