"""Makes a live training state the target of a restore, and tracks what a failed restore has overwritten."""

import threading
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from tierctl.engine.distributed.group import RankGroup
from tierctl.engine.load.loader import LoadResult, Restored, Target
from tierctl.engine.state.flatten.parameters import Baseline
from tierctl.engine.state.flatten.selection import Paths, Selection
from tierctl.engine.state.flatten.tree import adapters_in
from tierctl.engine.state.restore.changes import Changes
from tierctl.engine.state.restore.outcome import Outcome
from tierctl.engine.state.restore.restore import restore_into
from tierctl.engine.state.restore.stored_state import StoredState, restore_stored
from tierctl.engine.storage.reader import Reader
from tierctl.errors import Error, Refused
from tierctl.tiers.util.log import log

_REMEDY = "until a restore succeeds; to save it anyway, open a new Checkpointer"


class StateTargets:
    """Makes the targets for a Checkpointer's restores, and remembers which of them failed half-way."""

    def __init__(self, group: RankGroup) -> None:
        self._group = group
        self._partly_overwritten: set[str] = set()
        """The state's top-level keys that may be part old and part new."""
        self.renames: tuple[str, ...] = ()
        """For the next manifest: the digests of the renames that the state has been through."""

    def begin(
        self, state: MutableMapping[Any, Any], call: str, changes: Changes
    ) -> Callable[..., AbstractContextManager[Target[Outcome]]]:
        """Prepares a restore on every rank, also of a new run. Returns `filling` for that restore."""
        for adapter in adapters_in(state):
            adapter.before_restore()
        return partial(self.filling, state, call, changes=changes)

    @contextmanager
    def filling(
        self,
        state: MutableMapping[Any, Any],
        call: str,
        only: Paths = None,
        skip: Paths = None,
        *,
        changes: Changes | None = None,
        is_for_source: bool = False,
    ) -> Iterator[Target[Outcome]]:
        """Yields the target for one `load`. If that succeeds, the keys that it read are intact again."""
        overwritten = threading.Event()
        wanted = Selection(only)
        keys = {str(key) for key in state if wanted.would_touch(str(key))}

        given = replace(changes or Changes(), is_for_source=is_for_source)

        def fill(reader: Reader) -> Outcome:
            return restore_into(
                reader, state, Selection(only, skip), self._group, call, overwritten.set, given
            )

        def fill_stored(stored: StoredState) -> Outcome:
            return restore_stored(
                stored, state, Selection(only, skip), self._group, call, overwritten.set, given
            )

        try:
            yield Target(fill, call, overwritten, fill_stored)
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

    def finish(self, result: LoadResult[Any]) -> tuple[Restored, Baseline | None]:
        """Returns what a restore has loaded, and the baseline for the divergence check of the next save."""
        if not isinstance(outcome := result.value, Outcome):
            return result.restored, None
        lists = {"missing": outcome.missing, "unexpected": outcome.unexpected, "resized": outcome.resized}
        return replace(result.restored, **lists), outcome.baseline

    def require_intact(self) -> None:
        if self._partly_overwritten:
            keys = ", ".join(sorted(self._partly_overwritten))
            raise Refused(
                f"a failed restore has partly overwritten the state ({keys}), so it is not saved {_REMEDY}"
            )
