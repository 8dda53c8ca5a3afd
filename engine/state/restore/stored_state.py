"""Restores a live state from a checkpoint of another format, which is presented as a tree and a table."""

from collections.abc import Callable, MutableMapping
from typing import Any, NamedTuple, Protocol

from tierctl.engine.state.flatten.parameters import Baseline
from tierctl.engine.state.flatten.selection import Selection
from tierctl.engine.state.flatten.tree import Node
from tierctl.engine.state.flatten.wrappers import without_wrappers
from tierctl.engine.state.restore.base_restore import Agreement, BaseRestore, Outcome, Request
from tierctl.engine.state.restore.differences import EXEMPT, Difference
from tierctl.engine.state.restore.renaming import Renaming
from tierctl.engine.state.restore.requests import ReadRequest
from tierctl.engine.state.restore.reshard import OnOverwrite
from tierctl.engine.state.restore.verdict import Report
from tierctl.engine.state.snapshot.file_layout import StoredTensor
from tierctl.errors import Mismatch
from tierctl.tiers.util.gc_pause import collector_paused


class StoredTree(NamedTuple):
    """A checkpoint's content. Tied tensors have the same index in `table`."""

    tree: Node
    table: list[StoredTensor]
    absent: list[str]
    """The live paths that the format cannot be expected to have. They are missing even if `strict`."""
    unfit: dict[str, Mismatch]
    """The errors of the live paths for which the content is known not to fit."""


class StoredState(Protocol):
    """A checkpoint of whole tensors, which every rank sees alike."""

    def tree_for(
        self, state: MutableMapping[Any, Any], selection: Selection, renamed: Callable[[str], str]
    ) -> StoredTree:
        """Returns the content under its saved paths. `renamed` gives the present path for a saved one."""

    def read(self, requests: list[ReadRequest], on_overwrite: OnOverwrite) -> None:
        """Fills each request's tensor, which may be a view, with the request's box of the saved tensor."""


def restore_stored(stored: StoredState, request: Request) -> Outcome:
    """Like `restore_into`, for a `StoredState`."""
    outcome: Outcome = _StoredRestore(stored, request).run()
    return outcome


class _StoredRestore(BaseRestore):
    def __init__(self, stored: StoredState, request: Request) -> None:
        super().__init__(request)
        self._stored = stored

    def _agree_on_plans(self) -> Agreement:
        return self._agree(self._plan_from_tree)

    def _plan_from_tree(self) -> Report:
        assert self._state is not None
        renamed = Renaming(self._request.changes.rename).present
        with collector_paused():
            tree, table, absent, unfit = self._stored.tree_for(self._state, self._selection, renamed)
            self._plan_whole(tree, table, self._selection.skipping([*absent, *unfit]))
        for path, error in unfit.items():
            self._plan.matcher.note_error(error, path)
        self._plan.differences.extend(Difference(EXEMPT, path) for path in absent)
        return self._plan.report()

    def _read(self, requests: list[ReadRequest]) -> None:
        self._stored.read(requests, self._request.on_overwrite)

    def _baseline(self) -> Baseline:
        """The values were never checked. At the first save, an infinity is a mask and a NaN is not."""
        names = (self._renaming.present(stored.name) for stored in self._plan.matcher.table)
        return Baseline(frozenset(), (), frozenset(), frozenset(map(without_wrappers, names)))
