"""One rank's plan: how a saved tree differs from its state, and where each tensor is read to."""

from collections.abc import Callable, Collection, MutableMapping
from typing import Any

from tierctl.engine.distributed.group import RankGroup
from tierctl.engine.state.flatten import deepspeed
from tierctl.engine.state.flatten.tree import Node
from tierctl.engine.state.restore.broadcast import Broadcasts
from tierctl.engine.state.restore.differences import SPARE, Difference
from tierctl.engine.state.restore.matching import Matcher
from tierctl.engine.state.restore.requests import ReadRequest
from tierctl.engine.state.restore.verdict import Report
from tierctl.errors import Mismatch


class Plan:
    """Matches `tree` with `state`, or with nothing to create a new tree. It changes nothing in the state."""

    def __init__(
        self, matcher: Matcher, tree: Node, state: MutableMapping[Any, Any] | None, ranks: RankGroup
    ) -> None:
        self.matcher = matcher
        self.requests: list[ReadRequest] = []
        self.broadcasts = Broadcasts([], ranks)
        self._ranks = ranks
        with ranks.in_callers_code():
            self.build = matcher.as_new_tree(tree) if state is None else matcher.into(tree, state)

    @property
    def differences(self) -> list[Difference]:
        return self.matcher.differences

    @property
    def is_exact(self) -> bool:
        return not self.matcher.selection.unused and all(d.kind == SPARE for d in self.differences)

    @property
    def has_failed(self) -> bool:
        return any(difference.is_final for difference in self.differences)

    def place(self, managed: Callable[[], set[int]]) -> None:
        """Allocates the new tensors, and prepares the reads. `managed` is as for `reject_targets`."""
        if self.has_failed:
            return
        try:
            requests = self.matcher.targets.place()
            deepspeed.reject_targets(self.matcher.targets.live_tensors(), managed, Mismatch)
        except Mismatch as error:
            self.matcher.note_error(error, "")
        else:
            self.requests, self.broadcasts = requests, Broadcasts(requests, self._ranks)

    def report(self, doubts: Collection[Difference] = ()) -> Report:
        matcher = self.matcher
        loaded = [model for model, is_loaded in matcher.loaded.items() if is_loaded]
        return Report(
            self.broadcasts.proposal(),
            self.differences,
            matcher.taken,
            list(matcher.targets.taken),
            loaded,
            matcher.selection.unused,
            list(doubts),
        )
