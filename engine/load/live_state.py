"""Makes a live training state the target of a restore, and tracks what a failed restore has overwritten."""

import threading
from collections.abc import Iterator, MutableMapping
from contextlib import contextmanager
from typing import Any

from tierctl.engine.distributed.group import RankGroup
from tierctl.engine.load.loader import Target
from tierctl.engine.state.flatten.parameters import Baseline
from tierctl.engine.state.flatten.selection import Paths, Selection
from tierctl.engine.state.restore.restore import restore_into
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

    @contextmanager
    def filling(
        self, state: MutableMapping[Any, Any], call: str, only: Paths = None, skip: Paths = None
    ) -> Iterator[Target[Baseline]]:
        """Yields the target for one `load`. If that succeeds, the keys that it read are intact again."""
        overwritten = threading.Event()
        wanted = Selection(only)
        keys = {str(key) for key in state if wanted.would_touch(str(key))}

        def fill(reader: Reader) -> Baseline:
            return restore_into(reader, state, Selection(only, skip), self._group, call, overwritten.set)

        try:
            yield Target(fill, call, overwritten)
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

    def require_intact(self) -> None:
        if self._partly_overwritten:
            keys = ", ".join(sorted(self._partly_overwritten))
            raise Refused(
                f"a failed restore has partly overwritten the state ({keys}), so it is not saved {_REMEDY}"
            )
