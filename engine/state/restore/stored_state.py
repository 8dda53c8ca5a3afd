"""Restores a live state from a checkpoint of another format, which is presented as a tree and a table."""

from collections.abc import Callable, MutableMapping
from typing import Any, NamedTuple, Protocol

from tierctl.engine.distributed.group import RankGroup
from tierctl.engine.state.flatten.parameters import Baseline
from tierctl.engine.state.flatten.selection import Selection
from tierctl.engine.state.flatten.tree import Node, adapters_in
from tierctl.engine.state.flatten.wrappers import without_wrappers
from tierctl.engine.state.restore.broadcast import Broadcasts, matching_groups
from tierctl.engine.state.restore.changes import Changes
from tierctl.engine.state.restore.matching import Matcher
from tierctl.engine.state.restore.outcome import Outcome
from tierctl.engine.state.restore.reshard import OnOverwrite
from tierctl.engine.state.restore.targets import ReadRequest, Targets
from tierctl.engine.state.snapshot.file_layout import StoredTensor


class StoredTree(NamedTuple):
    """A checkpoint's content. Tied tensors have the same index in `table`."""

    tree: Node
    table: list[StoredTensor]
    absent: list[str]
    """The live paths that the format cannot be expected to have. They are missing even if `strict`."""


class StoredState(Protocol):
    """A checkpoint of whole tensors, which every rank sees alike."""

    def tree_for(
        self, state: MutableMapping[Any, Any], selection: Selection, renamed: Callable[[str], str]
    ) -> StoredTree:
        """Returns the content under its saved paths. `renamed` gives the present path for a saved one."""

    def read(self, requests: list[ReadRequest], on_overwrite: OnOverwrite) -> None:
        """Fills each request's tensor, which may be a view, with the request's box of the saved tensor."""


def restore_stored(
    stored: StoredState,
    state: MutableMapping[Any, Any],
    selection: Selection,
    ranks: RankGroup,
    what: str,
    on_overwrite: OnOverwrite,
    changes: Changes,
) -> Outcome:
    """Like `restore_into`, for a `StoredState`."""
    found: dict[str, Any] = {}
    targets = Targets(on_host=False)

    def plan() -> Any:
        tree, table, found["absent"] = stored.tree_for(state, selection, str)
        found["names"] = frozenset(without_wrappers(each.name) for each in table)
        found["build"] = Matcher(table, targets, selection.skipping(found["absent"])).into(tree, state)
        found["broadcasts"] = Broadcasts(targets.place(), ranks)
        return found["broadcasts"].proposal()

    def load() -> None:
        on_overwrite()
        found["broadcasts"].run()
        found["build"]()
        for adapter in adapters_in(state):
            adapter.after_restore(lambda _: True)

    groups = ranks.collective(what, plan, matching_groups)
    ranks.collective(what, lambda: stored.read(found["broadcasts"].accept(groups), on_overwrite))
    ranks.collective(what, load)
    return Outcome(Baseline(frozenset(), (), frozenset(), found["names"]), found["absent"], [], [], {})
