"""Decides which nodes take the copies of parts that were lost with other nodes. Nothing is ever moved."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain

from tierctl.policies.planning.placement import Placement


class Assignment:
    """The parts of one checkpoint that each node is to add to one tier, so that each has `replicas` copies.

    A node first fills up to `replicas` shares. It takes one share more only where that is the only way to get
    a copy, or one in a second domain, and only if it then still has room for the next save.
    """

    def __init__(
        self,
        placement: Placement,
        replicas: int,
        owners: Sequence[int],
        stored: Mapping[int, Sequence[int]],
        room: Mapping[int, float],
    ) -> None:
        """`owners` has, for each part, the node that would restore it. `stored` has the parts of each node
        that has some. `room` has, for each node that can take parts, how many fit.
        """
        self.added = defaultdict[int, list[int]](list)
        """The parts that each node takes."""
        self.short: list[int] = []
        """The parts for which no node has room, and which lack a copy or have all in one domain."""
        self._placement = placement
        self._is_one_domain = len(set(placement.domains)) == 1
        self._replicas = replicas = min(replicas, len(placement.domains))
        share = max(Counter(owners).values())
        self._even: dict[int, float] = {}
        """How many more parts each node takes within `replicas` shares. Full nodes are left out."""
        self._extra: dict[int, float] = {}
        """The same, with one share more."""
        for node, fitting in room.items():
            unused = replicas * share - len(stored.get(node, ()))
            self._even[node] = min(unused, fitting)
            self._extra[node] = min(unused + share, fitting - replicas * share)
            self._take(node, 0)
        for (owner, *holders), parts in _grouped(owners, stored).items():
            self._complete(parts, owner, holders)

    def _complete(self, parts: list[int], owner: int, holders: list[int]) -> None:
        placement = self._placement
        while (is_short := len(holders) < self._replicas) or (
            placement.is_separated and len({placement.domains[node] for node in holders}) == 1
        ):
            usual = [owner, *placement.holders(owner, self._replicas)]
            for free in (self._even, self._extra):
                node = self._choose(chain(usual, free), free, len(parts), holders, any_domain=is_short)
                if node is not None:
                    break
            else:
                self.short += parts
                return
            holders.append(node)
            self.added[node] += parts
            self._take(node, len(parts))

    def _choose(
        self,
        nodes: Iterable[int],
        free: Mapping[int, float],
        count: int,
        holders: list[int],
        any_domain: bool,
    ) -> int | None:
        """The first of `nodes` with room in a domain without a copy, or with `any_domain`, else in any."""
        domains, fallback = self._placement.domains, None
        used = {domains[node] for node in holders}
        for node in nodes:
            if free.get(node, 0) >= count and node not in holders:
                if domains[node] not in used or self._is_one_domain:
                    return node
                fallback = node if any_domain and fallback is None else fallback
        return fallback

    def _take(self, node: int, count: int) -> None:
        for free in (self._even, self._extra):
            free[node] = free.get(node, 0) - count
            if free[node] < 1:
                del free[node]


def _grouped(owners: Sequence[int], stored: Mapping[int, Sequence[int]]) -> dict[tuple[int, ...], list[int]]:
    """Groups the parts by their owner, followed by the nodes that have them."""
    keys = [[owner] for owner in owners]
    for node, parts in stored.items():
        for part in parts:
            keys[part].append(node)
    groups = defaultdict[tuple[int, ...], list[int]](list)
    for part, key in enumerate(keys):
        groups[tuple(key)].append(part)
    return groups
