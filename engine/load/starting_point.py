"""Finds where a job starts: at its own run's checkpoint, at a source, or from scratch."""

import os
from concurrent.futures import wait
from contextlib import AbstractContextManager
from difflib import get_close_matches
from functools import partial
from typing import Any

from tierctl.engine.distributed.group import RankGroup
from tierctl.engine.load.candidates import LoadOptions, NewRun
from tierctl.engine.load.foreign_source import load_foreign, open_on_ranks
from tierctl.engine.load.loader import LoadResult, Restored, Target, load
from tierctl.engine.storage.locate import open_source
from tierctl.engine.storage.run import LISTING_TIMEOUT, Run
from tierctl.errors import NotFound, TierError
from tierctl.policies.config.load import PolicySource
from tierctl.policies.planning.lineage import LATEST, Name, is_latest
from tierctl.tiers import layout
from tierctl.tiers.format.marks import Start
from tierctl.tiers.tier import Tier
from tierctl.tiers.util.log import ignoring, log
from tierctl.tiers.util.threads import spawn
from tierctl.tiers.util.urls import without_password

TargetContext = AbstractContextManager[Target[Any]]
"""A context manager that wraps one call of the loader, and yields its target."""

_SEARCH_TIMEOUT = 2.0
_MAX_SUGGESTIONS = 3
_MIN_SIMILARITY = 0.75


def name_of_restore(checkpoint: Name, source: PolicySource | None) -> str:
    """The name of a restore's collectives. It names the checkpoint, so ranks that disagree get an error."""
    name = LATEST if is_latest(checkpoint) else checkpoint
    return f"a restore of {name}" + ("" if source is None else " with a source")


class StartingPoint:
    """Loads a Checkpointer's checkpoints. All ranks make the same calls, and rank 0 logs the outcome."""

    def __init__(self, run: Run, group: RankGroup) -> None:
        self._run = run
        self._group = group
        self._has_warned = False
        self.source: str | None = None
        """Describes what the last `load` has read, if that was a source. It holds no password."""

    def load(
        self, name: Name, source: PolicySource | None, target: TargetContext, resume_target: TargetContext
    ) -> tuple[LoadResult[Any] | None, bool]:
        """Loads a checkpoint. Returns the result, and whether the checkpoint is this run's.

        The result is None for a start from scratch. With a `source`, the run's own latest checkpoint has
        priority, and is loaded into `resume_target`.
        """
        call = name_of_restore(name, source)
        self.source = None
        with self._group.working(call):
            try:
                if source is None:
                    return self._load(self._run, name, target), True
                return self._load(self._run, LATEST, resume_target), True
            except NewRun as error:
                if source is None and not is_latest(name):
                    raise NotFound(str(error)) from None
            self._warn_of_new_run()
            if source is None:
                return None, False
            result, description = self._load_source(source, name, target, call)
            self.source = description.encode(errors="replace").decode()  # A path need not be valid Unicode.
            return result, False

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

    def _load(self, run: Run, name: Name, target: TargetContext) -> LoadResult[Any]:
        with target as opened:
            result = load(run, self._group, name, opened, LoadOptions(waits_for_tiers=True))
        result.log_warnings()
        if self._group.is_first:
            result.log_restore("" if run is self._run else f'from the run "{result.restored.run}"')
        return result

    def _load_source(
        self, source: PolicySource, name: Name, target: TargetContext, call: str
    ) -> tuple[LoadResult[Any], str]:
        """Returns the result, and a description of the source."""
        if foreign := open_on_ranks(source, self._group, call):
            with target as opened:
                return load_foreign(foreign, self._group, name, opened), foreign.location
        runs: list[Run] = []
        self._group.collective(call, lambda: runs.append(open_source(source)))
        try:
            result = self._load(runs[0], name, target)
        except NewRun as error:
            raise NotFound(f'the source "{runs[0].policy.run}" is empty: {error}') from None
        return result, _describe_run(source, result.restored)

    def _warn_of_new_run(self) -> None:
        """Warns once that the run is new, since a typo in its name or in a tier's path looks the same."""
        if self._group.is_first and not self._has_warned:
            self._has_warned = True
            log.warning("%s", _describe_new_run(self._run))


def _describe_run(source: PolicySource, restored: Restored) -> str:
    """Names a checkpoint of another run, and the path or URL under which that run was given."""
    checkpoint = f'{restored.id} of the run "{restored.run}"'
    if not isinstance(source, str | os.PathLike):
        return checkpoint
    given = os.fspath(source)
    location = without_password(given) if "://" in given else os.path.abspath(os.path.expanduser(given))
    return f"{location} ({checkpoint})"


def _describe_new_run(run: Run) -> str:
    """Says where the run was looked for, and which runs there have similar names."""
    searches = [spawn(partial(_similar_runs, tier)) for tier in run.tiers.values()]
    wait(searches, _SEARCH_TIMEOUT)
    names = sorted({name for search in searches if search.done() for name in search.result()})
    places = ", ".join(without_password(tier.locate()) for tier in run.tiers.values())
    has_saved = any(isinstance(mark, Start) for mark in list(run.known_marks.values()))
    verdict = "has saved before, but no checkpoint is left" if has_saved else "is new: there is no checkpoint"
    similar = ", ".join(f'"{name}"' for name in names[:_MAX_SUGGESTIONS])
    hint = f"; runs there with similar names: {similar}" if names else ""
    return f'the run "{run.policy.run}" {verdict} in {places}{hint}'


def _similar_runs(tier: Tier) -> list[str]:
    def entries(folder: str) -> list[str]:
        return [e.name for e in tier.watchdog.call(partial(tier.driver.list, folder)) if e.is_folder]

    # A user may have access to their own run's folder alone.
    with ignoring(TierError, doing="looking for runs with similar names"):
        others = [name for name in entries("") if name != tier.run]
        lowered = {name.lower() for name in others}
        close = get_close_matches(tier.run.lower(), lowered, _MAX_SUGGESTIONS, _MIN_SIMILARITY)
        return [name for name in others if name.lower() in close and any(map(layout.is_id, entries(name)))]
    return []
