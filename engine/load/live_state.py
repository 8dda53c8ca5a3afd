"""Makes a live training state the target of a restore, and tracks what its restores have done to it."""

import logging
import threading
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from tierctl.engine.distributed.group import RankGroup
from tierctl.engine.load.candidates import NewRun
from tierctl.engine.load.loader import LoadResult, Restored, Target
from tierctl.engine.load.weights import weights_filter
from tierctl.engine.state.flatten.parameters import Baseline
from tierctl.engine.state.flatten.selection import Paths, Selection
from tierctl.engine.state.flatten.state_adapters import StateAdapter
from tierctl.engine.state.flatten.tree import adapters_in
from tierctl.engine.state.restore.base_restore import Outcome, Request
from tierctl.engine.state.restore.branches import LiveBranch
from tierctl.engine.state.restore.changes import Changes
from tierctl.engine.state.restore.mismatches import first_few
from tierctl.engine.state.restore.pending_renames import digests_to_record
from tierctl.engine.state.restore.restore import restore_into
from tierctl.engine.state.restore.stored_state import restore_stored
from tierctl.errors import Error, Refused, UsageError
from tierctl.tiers.util.log import log

_REMEDY = "until a restore succeeds; to save it anyway, open a new Checkpointer"
_MAX_LOGGED = 20


class StateTargets:
    """Makes the targets for a Checkpointer's restores, and remembers which of them failed half-way."""

    def __init__(self, group: RankGroup) -> None:
        self.part_size: int | None = None
        """`Outcome.part_size` of the last restore. The next save will probably have that size too."""
        self._group = group
        self._partly_overwritten: set[str] = set()
        """The state's top-level keys that may be part old and part new."""
        self._renamed: dict[str, list[str]] = {}
        """For the digest of each rename that the state has been through, the paths that it may concern."""

    @property
    def renames(self) -> tuple[str, ...]:
        """For the next manifest: the digests of the renames that the state has been through."""
        return tuple(sorted(self._renamed))

    def begin(
        self, state: MutableMapping[Any, Any], call: str, changes: Changes
    ) -> Callable[..., AbstractContextManager[Target[Outcome]]]:
        """Prepares a restore on every rank, also of a new run. Returns `filling` for that restore."""
        adapters = adapters_in(state)
        for adapter in adapters:
            adapter.before_restore()
        if changes.rename or changes.resize:
            changes = self._with_checked_paths(state, f"{call} with rename or resize", changes)
        return partial(self.filling, state, call, changes=changes, adapters=adapters)

    @contextmanager
    def filling(
        self,
        state: MutableMapping[Any, Any],
        call: str,
        only: Paths = None,
        skip: Paths = None,
        *,
        changes: Changes | None = None,
        adapters: Sequence[StateAdapter] = (),
        is_for_source: bool = False,
    ) -> Iterator[Target[Outcome]]:
        """Yields the target for one `load`. If that succeeds, the keys that it read are intact again."""
        overwritten = threading.Event()
        wanted = Selection(only)
        keys = {str(key) for key in state if wanted.would_touch(str(key))}
        given = replace(changes or Changes(), is_for_source=is_for_source)

        recorded: list[str] = []

        def fill(restore: Callable[[Any, Request], Outcome], checkpoint: Any) -> Outcome:
            if not isinstance(state, MutableMapping):
                kind = type(state).__name__
                raise UsageError(f"restore replaces values in the state, so it cannot be a {kind}")
            request = Request(
                state, Selection(only, skip), self._group, call, overwritten.set, given, adapters
            )
            recorded[:] = (outcome := restore(checkpoint, request)).recorded
            return outcome

        load, load_stored = partial(fill, restore_into), partial(fill, restore_stored)
        load_verified = partial(fill, partial(restore_into, verifies_first=given.may_keep_live_values))
        selection = Selection(only, skip)
        weights = weights_filter(None if selection.is_everything else filter(selection.would_touch, keys))
        try:
            yield Target(load, call, overwritten, load_stored, load_verified, weights)
        except NewRun:
            self._note_renames(given)  # Its first checkpoint has the present names.
            raise
        except BaseException as error:
            if overwritten.is_set():
                self._partly_overwritten |= keys
                note = f"the state was partly overwritten, and this Checkpointer refuses to save it {_REMEDY}"
                if isinstance(error, Error):
                    error.args = (f"{error}; {note}",)
                else:
                    log.warning("the restore failed: %s", note)
            raise
        self._partly_overwritten -= keys

        def is_read(path: str) -> bool:
            return path.partition(".")[0] in keys and selection.would_touch(path)

        # What has been read again has been through the renames of this checkpoint only.
        self._renamed = {
            digest: paths for digest, paths in self._renamed.items() if not all(map(is_read, paths))
        }
        self._renamed = dict.fromkeys(recorded, sorted(keys)) | self._renamed
        self._note_renames(given)

    def finish(self, result: LoadResult[Any]) -> tuple[Restored, Baseline | None]:
        """Returns what a restore has loaded, and the baseline for the divergence check of the next save."""
        self.part_size = None
        if not isinstance(outcome := result.value, Outcome):
            return result.restored, None
        self.part_size = outcome.part_size
        if self._group.is_first:
            _log_changes(outcome)
        missing, unexpected, resized = outcome.missing, outcome.unexpected, outcome.resized
        return replace(
            result.restored, missing=missing, unexpected=unexpected, resized=resized
        ), outcome.baseline

    def require_intact(self) -> None:
        if self._partly_overwritten:
            keys = ", ".join(sorted(self._partly_overwritten))
            raise Refused(
                f"a failed restore has partly overwritten the state ({keys}), so it is not saved {_REMEDY}"
            )

    def _note_renames(self, changes: Changes) -> None:
        self._renamed |= {digest: [*rename.values()] for digest, rename in digests_to_record(changes).items()}

    def _with_checked_paths(self, state: MutableMapping[Any, Any], call: str, changes: Changes) -> Changes:
        """Looks up the paths of `rename` and `resize` in every rank's state. Raises for a misspelt one."""
        needed = {"rename": changes.rename.values(), "resize": changes.resize}

        def look_up() -> list[Any]:
            with self._group.in_callers_code():
                root = LiveBranch.of(state)
                found = [
                    path
                    for paths in (changes.rename, *needed.values())
                    for path in paths
                    if root.may_have(path)
                ]
            return [sorted(changes.rename.items()), sorted(changes.resize), found]

        def combine(reports: list[Any]) -> list[str]:
            if any(report[:2] != reports[0][:2] for report in reports):
                raise UsageError(
                    "every rank must pass the same rename and resize, with the paths of all ranks"
                )
            return sorted({path for report in reports for path in report[2]})

        in_state = frozenset(self._group.collective(call, look_up, combine))
        for argument, paths in needed.items():
            if misspelt := [repr(path) for path in paths if path not in in_state]:
                hint = "; it maps saved paths to present ones" if argument == "rename" else ""
                raise UsageError(f"the state has no {first_few(misspelt)}, which {argument} names{hint}")
        return replace(changes, in_state=in_state)


def _log_changes(outcome: Outcome) -> None:
    """Logs in one line how the state differed from the checkpoint. Renames alone lose nothing."""
    lists = {
        "renamed": [f"{old} to {new}" for old, new in outcome.renamed.items()],
        "resized": outcome.resized,
        "missing, and left as they were": outcome.missing,
        "unexpected, and not restored": outcome.unexpected,
    }
    if parts := [f"{label}: {first_few(paths, _MAX_LOGGED)}" for label, paths in lists.items() if paths]:
        level = logging.WARNING if outcome.resized or outcome.missing or outcome.unexpected else logging.INFO
        log.log(level, "the state differs from the checkpoint; %s", "; ".join(parts))
