"""Compares the ranks' copies of replicated tensors, which are stored once only if they are equal."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any

from tierctl.engine.distributed.errors import name_ranks
from tierctl.engine.distributed.group import RankGroup
from tierctl.engine.distributed.large_values import Ticket
from tierctl.engine.save.request import SaveRequest
from tierctl.engine.save.shard_agreement import ShardAgreement
from tierctl.engine.state.snapshot.shard_owners import ReplicaDigests
from tierctl.errors import RankFailed
from tierctl.tiers.util.log import log

Scopes = Mapping[str, list[int]]
"""For each set of ranks that share tensors: the number of ranks, and a digest that identifies the tensors."""
GetReplicas = Callable[[], Mapping[str, ReplicaDigests]]
"""Returns this rank's replicas, by the name of their replica group."""


@dataclass
class ReplicaComparison:
    """The comparison for one save. Every rank runs it, even one that has no replicas.

    Each rank sends one digest for each of its replica groups. If those differ, a second collective follows,
    in which one representative of each distinct digest sends the digest of each tensor.
    """

    _group: RankGroup
    _request: SaveRequest
    _shards: ShardAgreement
    _scopes: Scopes
    _reported: set[tuple[int, ...]]
    """The sets of outlier ranks that the job has warned of. New ones are added to it."""
    _outcome: Future[frozenset[int]] = field(default_factory=Future)
    _replicas: Mapping[str, ReplicaDigests] = field(default_factory=dict)
    _classes: dict[str, list[list[int]]] = field(default_factory=dict)
    """On rank 0, for each group that differs: its ranks, split by digest, the largest class first."""

    @property
    def is_done(self) -> bool:
        return self._outcome.done()

    @property
    def has_failed(self) -> bool:
        return self.is_done and self._outcome.exception() is not None

    def result(self, get_replicas: GetReplicas = dict) -> frozenset[int]:
        """Returns the indices of the tensors that each rank must store. Only the first call compares."""
        self.try_result(get_replicas)
        return self._outcome.result()

    def try_result(self, get_replicas: GetReplicas) -> frozenset[int] | None:
        """Like `result`, but returns None for a failure. A later call of `result` raises it."""
        if not self.is_done:
            try:
                unequal = self._compare(get_replicas) if self._group.size > 1 else []
                self._outcome.set_result(frozenset(unequal))
            except Exception as error:
                self._outcome.set_exception(error)
        return None if self.has_failed else self._outcome.result()

    def _compare(self, get_replicas: GetReplicas) -> list[int]:
        def group_digests() -> list[Any]:
            self._replicas = get_replicas()
            return [self._scopes, {name: _digest_of(own) for name, own in self._replicas.items()}]

        answer = self._group.collective(self._request.call, group_digests, self._choose_representatives)
        if isinstance(answer, list):  # Other ranks have Shards, and have sent the digests of their layouts.
            self._shards.exchange(self._request.call, answer)
            return self._compare(get_replicas)
        if not answer:
            return []
        senders = self._group.large_values.fetch(answer)

        def tensor_digests() -> dict[str, Any]:
            """A group's first representative also sends the tensors' paths, for the warning."""
            return {
                name: [own.digests, own.paths if senders[name][0] == self._group.rank else []]
                for name, own in self._replicas.items()
                if self._group.rank in senders.get(name, ())
            }

        unequal = self._group.collective(self._request.call, tensor_digests, self._find_unequal)
        return [own.indices[place] for name, own in self._replicas.items() for place in unequal.get(name, ())]

    def _choose_representatives(self, reports: list[Any]) -> Ticket | list[Ticket] | None:
        """On rank 0: a ticket for one rank of each distinct digest, in each group whose digests differ."""
        if str in map(type, reports):
            return self._shards.choose_senders(reports)
        _require_same_tensors([scopes for scopes, _ in reports])
        groups: dict[str, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
        for rank, (_, digests) in enumerate(reports):
            for name, digest in digests.items():
                groups[name][digest].append(rank)
        for name, classes in groups.items():
            if len(classes) > 1:
                self._classes[name] = sorted(classes.values(), key=len, reverse=True)
        senders = {name: [ranks[0] for ranks in classes] for name, classes in self._classes.items()}
        return self._group.large_values.offer("senders", senders) if senders else None

    def _find_unequal(self, reports: list[dict[str, Any]]) -> dict[str, list[int]]:
        """On rank 0: for each group, the positions of the tensors that differ. Warns of the first one."""
        unequal: dict[str, list[int]] = {}
        examples = []
        for name, classes in self._classes.items():
            by_tensor = list(zip_longest(*(reports[ranks[0]][name][0] for ranks in classes)))
            if by_tensor and None in (last := by_tensor[-1]):
                odd = next(c for c, d in zip(classes, last, strict=True) if (d is None) != (last[0] is None))
                raise RankFailed(
                    f"ranks {classes[0][0]} and {odd[0]} have different tensors tied; give save the same "
                    "model and optimizer on all"
                )
            unequal[name] = [place for place, digests in enumerate(by_tensor) if len(set(digests)) > 1]
            paths = reports[classes[0][0]][name][1]  # Buffers have no path, since they may differ.
            examples += [(paths[place], classes, by_tensor[place]) for place in unequal[name] if paths[place]]
        if examples:
            self._warn(*examples[0])
        return unequal

    def _warn(self, path: str, classes: list[list[int]], digests: Sequence[int]) -> None:
        """Names the ranks that lack a tensor's most common value, once for each set of such ranks."""
        holders: dict[int, list[int]] = defaultdict(list)
        for ranks, digest in zip(classes, digests, strict=True):
            holders[digest] += ranks
        majority, *others = sorted(holders.values(), key=lambda ranks: (-len(ranks), min(ranks)))
        outliers = sorted(rank for ranks in others for rank in ranks)
        if tuple(outliers) not in self._reported:
            self._reported.add(tuple(outliers))
            log.warning(
                "step %d: %s on %s differs from its replica on rank %d, so each rank stores its own copy of "
                "the tensors that differ. Unless the ranks are meant to differ, check for a faulty GPU",
                self._request.step, path, name_ranks(outliers), min(majority),
            )  # fmt: skip


def _digest_of(replicas: ReplicaDigests) -> str:
    return hashlib.blake2b(repr(replicas.digests).encode(), digest_size=8).hexdigest()


def _require_same_tensors(scopes: Sequence[Scopes]) -> None:
    """Raises unless ranks that share tensors list the same ones. Each relies on the others to store some."""
    views: dict[str, dict[tuple[int, ...], list[int]]] = defaultdict(lambda: defaultdict(list))
    for rank, own in enumerate(scopes):
        for scope, view in own.items():
            views[scope][tuple(view)].append(rank)
    for by_view in views.values():
        (members, _), ranks = min(by_view.items(), key=lambda item: len(item[1]))
        if len(ranks) != members:
            raise RankFailed(
                f"the state of {name_ranks(ranks)} has other sharded or replicated tensors than the rest of "
                f"the {members} ranks that share them; give save the same model and optimizer on all"
            )
