"""Rank 0's view of a run: its own tiers, merged with the listings of the other nodes' tiers."""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple, TypedDict, TypeVar

from tierctl.engine.distributed.errors import Failure, as_error, as_failure
from tierctl.engine.distributed.group import RankGroup
from tierctl.engine.distributed.network import Network
from tierctl.engine.distributed.peers import peer_tiers
from tierctl.engine.storage.run import Run
from tierctl.engine.storage.visibility import require_overlap_with_previous_job
from tierctl.errors import Error, Missing, Refused, TierError
from tierctl.policies.planning.lineage import Name
from tierctl.tiers import layout
from tierctl.tiers.format.manifest import Manifest
from tierctl.tiers.format.marks import Annotation, Mark, Pin, Start, Unpin
from tierctl.tiers.inventory import Inventory, Listing
from tierctl.tiers.tier import Tier
from tierctl.tiers.util.log import ignoring, log

T = TypeVar("T")


class TierSummary(TypedDict):
    """The listing of one tier on one node, reduced to the JSON that is sent to rank 0."""

    copies: dict[str, list[int]]
    """The parts that the tier has of each checkpoint, and of each one's weights."""
    unreadable: dict[str, Failure]
    marks: list[str]
    error: str | None


NodeSummary = dict[str, TierSummary]


class Leftovers(NamedTuple):
    """Checkpoints and marks that earlier jobs left only on per-node tiers."""

    broken: list[str]
    """The checkpoints and weights with a part that none of this job's nodes has."""
    unseen: list[Manifest]
    """The complete checkpoints of which rank 0's node has no part, or their weights if only those are."""
    marks: list[Mark]
    """The pins and annotations that are on other nodes but on no shared tier."""


def summarize(listing: Listing) -> TierSummary:
    listing = listing.with_weights
    return TierSummary(
        copies={id: list(copy.parts_here) for id, copy in listing.copies.items()},
        unreadable={id: as_failure(error) for id, error in listing.unreadable.items()},
        marks=list(listing.marks),
        error=str(listing.error) if listing.error else None,
    )


def _by_kind(found: dict[str, T]) -> tuple[dict[str, T], dict[str, T]]:
    """Divides entries by their ids into those of checkpoints and those of weights."""
    weights = {id: each for id, each in found.items() if layout.is_weights_id(id)}
    return {id: each for id, each in found.items() if id not in weights}, weights


class Cluster(Run):
    """A `Run` whose per-node tiers list every checkpoint that has a part on any node of the job."""

    def __init__(self, run: Run, ranks: RankGroup, network: Network) -> None:
        super().__init__(run.policy, training=True)
        self.tiers, self.known_marks, self.locations = run.tiers, run.known_marks, run.locations
        self._own = run
        self._ranks = ranks
        self._network = network
        self._nodes: list[NodeSummary] = []
        self._manifests: dict[str, Manifest] = {}
        self._other_nodes: dict[str, Listing] = {}
        """For each per-node tier, the merged listing of all nodes but rank 0's."""

    def gather_listings(self, call: str, timeout: float | None = None) -> None:
        """Sends each node's listings to rank 0. Every rank calls this.

        Later calls of `listing` read rank 0's tiers again, and reuse these results for the other nodes.
        """
        if self._ranks.size > 1:
            self._ranks.collective(call, lambda: self._list_own_node(timeout), self.merge_summaries)

    def merge_summaries(self, summaries: Iterable[NodeSummary | None]) -> None:
        """Stores what the ranks have sent. A rank that does not lead its node sends None."""
        self._nodes = [summary for summary in summaries if summary is not None]
        self._manifests = {}
        self._other_nodes = {tier: self._merged_listing(tier) for tier in self._nodes[0]}

    def listing(self, tier: str) -> Listing:
        own = self._own.listing(tier)
        if own.error or not (others := self._other_nodes.get(tier)):
            return own
        return replace(
            own,
            copies={**others.copies, **own.copies},
            unreadable={**others.unreadable, **own.unreadable},
            weights={**others.weights, **own.weights},
            unreadable_weights={**others.unreadable_weights, **own.unreadable_weights},
            marks={**others.marks, **own.marks},
        )

    def outages(self, inventory: Inventory) -> list[str]:
        names = self._ranks.node_names
        on_nodes = (f"on the node {names[node]}, {error}" for node, _, error in self._errors() if node)
        return [*super().outages(inventory), *on_nodes]

    def unlisted(self, inventory: Inventory) -> tuple[str, ...]:
        return tuple(dict.fromkeys([*super().unlisted(inventory), *(tier for _, tier, _ in self._errors())]))

    def is_new(self, inventory: Inventory) -> bool:
        """Whether the run is new. Raises if the last job's checkpoints may be on nodes outside this job."""
        if is_new := super().is_new(inventory):
            require_overlap_with_previous_job(self.policy, inventory, self._ranks.node_names)
        return is_new

    def resolve(self, inventory: Inventory, name: Name) -> Manifest:
        try:
            return super().resolve(inventory, name)
        except Refused:
            # Two histories conflict. Once the home tier has both start marks, any rollback outranks both.
            if not inventory[self.home.name].error:
                lacking = inventory.marks_lacking_on(self.home.name)
                with ignoring(TierError, doing="copying start marks to the home tier"):
                    self.add_marks(mark for mark in lacking if isinstance(mark, Start))
            raise

    def tiers_of(self, node: int) -> dict[str, Tier]:
        """Returns another node's per-node tiers, which are read over the network."""
        return peer_tiers(self.policy, self._network.clients[node])

    def parts_by_node(self, checkpoint: str) -> list[list[int]]:
        """Returns the parts of a checkpoint that each node has."""
        return [
            sorted({part for tier in node.values() for part in tier["copies"].get(checkpoint, ())})
            for node in self._nodes
        ]

    def missing_parts(self, checkpoint: Manifest) -> set[int]:
        """Returns the parts of a checkpoint that no node has."""
        return {*range(len(checkpoint.parts))}.difference(*self.parts_by_node(checkpoint.id))

    def leftovers(self, inventory: Inventory) -> Leftovers:
        """Finds the checkpoints and marks that earlier jobs left only on per-node tiers."""
        shared = [inventory[name].marks for name, tier in self.tiers.items() if not tier.driver.per_node]
        elsewhere = {name: mark for each in self._other_nodes.values() for name, mark in each.marks.items()}
        unshared = (mark for name, mark in elsewhere.items() if not any(name in marks for marks in shared))
        found = Leftovers([], [], [mark for mark in unshared if isinstance(mark, Pin | Unpin | Annotation)])
        has_errors, inventory = bool(self._errors()), inventory.with_weights
        for id, checkpoint in inventory.checkpoints.items():
            if all(self.policy.tier(name).per_node for name in inventory.holders(id)):
                on_nodes = [any(id in tier["copies"] for tier in node.values()) for node in self._nodes]
                if any(on_nodes) and not has_errors and self.missing_parts(checkpoint):
                    found.broken.append(id)
                elif any(on_nodes) and not on_nodes[0]:
                    found.unseen.append(checkpoint)
        whole = {checkpoint.id for checkpoint in found.unseen if not checkpoint.is_weights_only}
        unseen = [each for each in found.unseen if each.id in whole or each.checkpoint_id not in whole]
        return found._replace(unseen=unseen)

    def _errors(self) -> list[tuple[int, str, str]]:
        """The node, the tier and the error of each listing that failed."""
        tiers = ((node, *each) for node, summary in enumerate(self._nodes) for each in summary.items())
        return [(node, name, tier["error"]) for node, name, tier in tiers if tier["error"]]

    def _list_own_node(self, timeout: float | None) -> NodeSummary | None:
        if not self._ranks.leads_node:
            return None
        names = [name for name, tier in self.tiers.items() if tier.driver.per_node]
        inventory = self._own.list_tiers(timeout, only=names)
        return {name: summarize(inventory[name]) for name in names}

    def _merged_listing(self, tier: str) -> Listing:
        """Lists a tier across the other nodes. Each manifest and mark is fetched only once."""
        holders, mark_holders = defaultdict[str, list[int]](list), defaultdict[str, list[int]](list)
        unreadable: dict[str, Error] = {}
        for node, summary in enumerate(self._nodes[1:], 1):
            for id in summary[tier]["copies"]:
                holders[id].append(node)
            for name in summary[tier]["marks"]:
                mark_holders[name].append(node)
            unreadable |= {id: as_error(failure) for id, failure in summary[tier]["unreadable"].items()}
        for id, nodes in holders.items():
            while nodes and id not in self._manifests:
                try:
                    self._fetch_manifest(nodes.pop(0), tier, id)
                except Error as error:
                    log.debug("the manifest of %s could not be read from another node: %s", id, error)
                    unreadable[id] = error
        for name, nodes in mark_holders.items():
            while nodes and name not in self.known_marks:
                with ignoring(Error, doing=f"reading the mark {name} from another node"):
                    self.known_marks[name] = self.tiers_of(nodes.pop(0))[tier].mark(name)
        copies, weights = _by_kind({id: self._manifests[id] for id in holders if id in self._manifests})
        errors, of_weights = _by_kind({id: e for id, e in unreadable.items() if id not in self._manifests})
        return Listing(
            copies=copies,
            unreadable=errors,
            weights=weights,
            unreadable_weights=of_weights,
            marks={name: self.known_marks[name] for name in mark_holders if name in self.known_marks},
        )

    def _fetch_manifest(self, node: int, tier: str, id: str) -> None:
        """Reads a manifest from another node into the cache.

        It also tries the tiers below `tier`, since an earlier job's mover may have moved the share down.
        """
        working = [name for name, summary in self._nodes[node].items() if not summary["error"]]
        for name in working[working.index(tier) :]:
            with suppress(Missing):
                self._manifests[id] = self.tiers_of(node)[name].manifest(id).as_saved()
                return


@dataclass(frozen=True)
class Choice:
    """The checkpoint that rank 0 chose to restore, and what rank 0 knew of the run at that time."""

    checkpoint: Manifest
    inventory: Inventory
    unlisted: tuple[str, ...]
