"""Decides which nodes store the replicas of each node's parts, so that they are in other failure domains."""

from collections import Counter
from collections.abc import Sequence
from functools import cached_property


class Placement:
    """Orders a job's nodes in a ring, domain by domain, and spaces each node's copies evenly around it.

    Every node therefore stores the same number of shares. A node's copies are all in different domains if no
    domain is larger than that spacing, and in at least two if none has more than half of the nodes.
    """

    def __init__(self, domains: Sequence[str | None]) -> None:
        """`domains` has each node's label. The nodes without one count as one domain."""
        self.domains = domains
        first = {domain: node for node, domain in reversed(list(enumerate(domains)))}
        self._ring = sorted(range(len(domains)), key=lambda node: first[domains[node]])
        self._places = {node: place for place, node in enumerate(self._ring)}

    def holders(self, node: int, replicas: int) -> list[int]:
        """The other nodes that store this node's parts on a tier with `replicas`."""
        return self._around(node, replicas, direction=1)

    def peers(self, node: int, replicas: int) -> list[int]:
        """The other nodes whose parts this node stores on a tier with `replicas`."""
        return self._around(node, replicas, direction=-1)

    @cached_property
    def is_separated(self) -> bool:
        """Whether every node has a replica outside its domain."""
        return 2 * max(Counter(self.domains).values()) <= len(self.domains)

    def shortcoming(self, replicas: int) -> str | None:
        """Says why the loss of a domain may lose parts. A job without any label has nothing to report."""
        sizes, count = Counter(self.domains), len(self.domains)
        if sizes[None] == count:
            return None
        if sizes[None]:
            return (
                f"{sizes[None]} of the job's {count} nodes name no failure domain, so their replicas may be "
                "in their own rack; set TIERCTL_FAILURE_DOMAIN on every node"
            )
        [(largest, size)] = sizes.most_common(1)
        members = (node for node, domain in enumerate(self.domains) if domain == largest)
        exposed = sum(all(self.domains[h] == largest for h in self.holders(n, replicas)) for n in members)
        if not exposed:
            return None
        return (
            f"{size} of the job's {count} nodes are in the failure domain {largest!r}, so {exposed} of them "
            "have no replica outside it; to survive its loss, give no domain more than half of the nodes"
        )

    def _around(self, node: int, replicas: int, direction: int) -> list[int]:
        count = len(self._ring)
        copies = min(replicas, count)
        offsets = (index * count // copies for index in range(1, copies))
        return [self._ring[(self._places[node] + direction * offset) % count] for offset in offsets]
