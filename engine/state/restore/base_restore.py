"""The steps of a restore that do not depend on how the checkpoint is stored."""

from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Callable, Collection, MutableMapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any, NamedTuple

import torch
from torch.nn import Module

from tierctl.engine.distributed.group import RankGroup
from tierctl.engine.state.flatten import deepspeed
from tierctl.engine.state.flatten.parameters import Baseline
from tierctl.engine.state.flatten.selection import Selection
from tierctl.engine.state.flatten.state_adapters import StateAdapter
from tierctl.engine.state.flatten.tree import MAPPINGS, Node, as_stateful, tag_of, weights_in
from tierctl.engine.state.restore.branches import LiveBranch, SavedBranch
from tierctl.engine.state.restore.broadcast import Proposal, matching_groups
from tierctl.engine.state.restore.changes import Changes
from tierctl.engine.state.restore.context import ABSENT
from tierctl.engine.state.restore.differences import (
    EXEMPT,
    MISSING,
    REPLACED,
    RESIZED,
    UNEXPECTED,
    Difference,
)
from tierctl.engine.state.restore.explanation import explain
from tierctl.engine.state.restore.matching import Matcher
from tierctl.engine.state.restore.pending_renames import is_swap, linked_groups, pending_renames
from tierctl.engine.state.restore.plan import Plan
from tierctl.engine.state.restore.renaming import Renaming
from tierctl.engine.state.restore.report_exchange import judge_on_rank_0
from tierctl.engine.state.restore.requests import ReadRequest
from tierctl.engine.state.restore.reshard import OnOverwrite
from tierctl.engine.state.restore.targets import HostState, Targets
from tierctl.engine.state.restore.verdict import Report, Verdict
from tierctl.engine.state.snapshot.file_layout import StoredTensor
from tierctl.errors import Corrupt, Mismatch, TierError, UsageError
from tierctl.tiers.format.record import BaseHints

Agreement = dict[str, Any]
"""Rank 0's decision: the "groups" that broadcast, and the lists of `Outcome` that are not empty."""


@dataclass(frozen=True)
class Request:
    """What to restore into. Every rank has one, with the same arguments."""

    state: MutableMapping[Any, Any] | None
    """None to create a new tree."""
    selection: Selection
    ranks: RankGroup = field(default_factory=RankGroup)
    what: str = ""
    """The name of the call, for errors."""
    on_overwrite: OnOverwrite = lambda: None
    """After an error, the state is untouched unless this was called."""
    changes: Changes = field(default_factory=Changes)
    adapters: Sequence[StateAdapter] = ()
    """The adapters of the objects in the state."""


class Outcome(NamedTuple):
    """The result of filling a state. The lists are as in `Restored`, and are the same on all ranks."""

    baseline: Baseline
    missing: list[str]
    unexpected: list[str]
    resized: list[str]
    renamed: dict[str, str]
    """The entries of `rename` that were applied."""
    recorded: Collection[str]
    """The digests of the renames that the checkpoint had been through."""
    base: BaseHints | None = None
    """What this rank's part says about the choice of the base."""
    part_size: int | None = None
    """The size of this rank's part, if it has the same layout as when it saved."""


class BaseRestore(ABC):
    """One rank's side of a restore: it plans the reads, reads, broadcasts, and then loads the objects.

    No rank changes its state until every rank's state is known to fit.
    """

    def __init__(self, request: Request, recorded: Collection[str] = ()) -> None:
        self._request, self._recorded = request, recorded
        self._state, self._ranks, self._selection = request.state, request.ranks, request.selection
        self._renaming = Renaming({})
        self._plan: Plan

    @abstractmethod
    def _agree_on_plans(self) -> Agreement:
        """Sets `_plan` on every rank."""

    def _before_reads(self, requests: list[ReadRequest]) -> None:  # noqa: B027
        """Called on every rank, while the state is still untouched."""

    @abstractmethod
    def _read(self, requests: list[ReadRequest]) -> None: ...

    @abstractmethod
    def _baseline(self) -> Baseline:
        """Called once the tensors have been read."""

    def run(self) -> Any:
        """Returns the `Outcome` for a live state, or the new tree."""
        collective, what = self._ranks.collective, self._request.what
        agreement = self._agree_on_plans()
        plan, groups, changes = self._plan, agreement["groups"], self._request.changes
        self._before_reads(requests := plan.broadcasts.accept(groups))
        try:
            collective(what, lambda: self._read(requests))
        except (Corrupt, TierError):
            # An older checkpoint may not cover all that was overwritten, so the replicas must stay equal.
            if groups and changes.may_keep_live_values:
                self._broadcast()
            raise
        if groups:
            self._broadcast()
        tensors = [request.tensor for request in plan.requests if not request.tensor.is_inference()]
        torch.autograd.graph.increment_version(tensors)
        if collective(what, self._load, any):  # A module's own loading code has left out some keys.
            agreement = self._agree(plan.report)
        if self._state is None:
            return self._result
        lists = (agreement.get(name, []) for name in ("missing", "unexpected", "resized"))
        return Outcome._make((self._result, *lists, dict(self._renaming.entries), self._recorded, None, None))

    def _choose_renames(self, tree: Node) -> None:
        """Decides which entries of `rename` apply. `tree` must have what all the ranks saved."""
        is_saved = SavedBranch(ABSENT, self._with_plain_weights(tree)).has
        changes, is_first = self._request.changes, self._ranks.is_first
        try:
            self._renaming = Renaming(pending_renames(changes, self._recorded, is_saved, warns=is_first))
        except UsageError:  # Inside an adapter, no other spelling would help.
            Renaming(changes.rename).require_outside_adapters(LiveBranch.of(self._state or {}))
            raise

    def _match(
        self,
        tree: Node,
        table: list[StoredTensor],
        selection: Selection,
        optional: Collection[str] = (),
        **flags: bool,
    ) -> Plan:
        """Sets `_plan`, which is not placed yet. The arguments are as for `Matcher`, with saved paths."""
        vars(self).pop("_plan", None)  # Frees the new tensors of an earlier plan.
        state, renaming, replaced = self._state, self._renaming, list[str]()
        tree = self._with_plain_weights(tree)
        if renaming.entries and state is not None:
            with self._ranks.in_callers_code():
                tree, replaced = renaming.apply(tree, LiveBranch.of(state))
            optional = set(map(renaming.present, optional))
        targets = Targets(on_host=state is None or isinstance(state, HostState))
        has_swap = any(map(is_swap, linked_groups(renaming.entries)))
        matcher = Matcher(
            table, targets, selection, optional, self._request.changes, has_swap=has_swap, **flags
        )
        matcher.differences += (
            Difference(REPLACED, path) for path in replaced if selection.would_touch(path)
        )
        self._plan = Plan(matcher, tree, state, self._ranks)
        return self._plan

    def _plan_whole(self, tree: Node, table: list[StoredTensor], selection: Selection) -> Report:
        """Plans from a tree that has the whole checkpoint."""
        self._choose_renames(tree)
        self._match(tree, table, selection).place(self._managed)
        return self._plan.report()

    def _agree(self, report: Callable[[], Report]) -> Agreement:
        """Has rank 0 judge the ranks' reports. Every rank raises the same error if the state does not fit.

        The result is empty if the ranks that have doubts must plan again.
        """
        decision = judge_on_rank_0(self._ranks, self._request.what, report, self._judge)
        if "mismatch" in decision:
            raise Mismatch(**decision["mismatch"]) from self._plan.matcher.cause
        return decision

    def _judge(self, reports: list[Report], ranks: list[list[int]], proposals: list[Proposal]) -> Agreement:
        verdict = Verdict(reports, ranks, self._request.changes)
        if verdict.has_moved:
            return {}
        if verdict.misspelt and not any(difference.is_final for difference in verdict.ranks_of):
            raise UsageError(
                f"neither the state nor the checkpoint has {', '.join(map(repr, verdict.misspelt))}"
            )
        if not verdict.is_allowed:
            return {"mismatch": explain(verdict, self._renaming, self._selection.skipped)}
        return {
            "groups": matching_groups(proposals),
            "missing": verdict.paths(MISSING, EXEMPT),
            "unexpected": verdict.paths(UNEXPECTED, REPLACED),
            "resized": verdict.paths(RESIZED),
        }

    def _with_plain_weights(self, tree: Node) -> Node:
        """Where a module is restored from a framework's object, gives the weights the module's paths."""
        if self._state is None or not self._request.changes.are_given or tag_of(tree) not in MAPPINGS:
            return tree
        modules = [key for key, value in self._state.items() if isinstance(as_stateful(value), Module)]
        nodes = [
            weights_in(node) if key in modules else node for key, node in zip(tree[1], tree[2], strict=True)
        ]
        return [*tree[:2], nodes, *tree[3:]]

    def _broadcast(self) -> None:
        if any(request.is_live for request in self._plan.requests):
            self._request.on_overwrite()
        self._ranks.collective(self._request.what, self._plan.broadcasts.run)

    def _load(self) -> bool:
        """Passes the tensors that were read to the objects. Returns whether that showed more differences."""
        plan, count = self._plan, len(self._plan.differences)
        plan.matcher.targets.require_equal_doubles()
        baseline = None if self._state is None else self._baseline()
        self._request.on_overwrite()
        with self._ranks.in_callers_code():
            tree = plan.build()
            for adapter in self._request.adapters:
                adapter.after_restore(self._was_read)
        self._result = baseline or tree
        return len(plan.differences) > count

    def _was_read(self, tensor: torch.Tensor) -> bool:
        starts, begin = self._read_addresses, tensor.data_ptr()
        return bisect_left(starts, begin) < bisect_left(starts, begin + tensor.nbytes)

    @cached_property
    def _read_addresses(self) -> list[int]:
        return sorted(request.tensor.data_ptr() for request in self._plan.requests)

    @cached_property
    def _managed(self) -> Callable[[], set[int]]:
        """The search for DeepSpeed's engines is slow, and so is done at most once for all the plans."""
        return cache(deepspeed.managed_addresses)
