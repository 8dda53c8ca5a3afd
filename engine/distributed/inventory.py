"""Rank 0's view of a run: its own tiers, and what the other nodes have said lies on theirs."""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from tierctl.engine.distributed.errors import as_error, as_failure
from tierctl.engine.distributed.group import RankGroup
from tierctl.engine.distributed.network import Network
from tierctl.engine.distributed.peers import peer_tiers
from tierctl.engine.storage.run import Run
from tierctl.engine.storage.visibility import require_nothing_left_behind
from tierctl.errors import Error, Missing, Refused, TierError
from tierctl.policies.planning.lineage import Name
from tierctl.tiers.format.manifest import Manifest
from tierctl.tiers.format.marks import Annotation, Mark, Pin, Start, Unpin
from tierctl.tiers.inventory import Inventory, Listing
from tierctl.tiers.tier import Tier
from tierctl.tiers.util.log import log

MoverStatus = dict[str, dict[str, Any]]
"""For each of a node's tiers: the parts that it has of each checkpoint, its marks, and its faults."""


class Leftovers(NamedTuple):
    """Checkpoints and marks that earlier jobs left on the nodes alone."""

    broken: list[str]
    """Some part is on none of this job's nodes."""
    unseen: list[Manifest]
    """Whole, but rank 0's node has nothing of them."""
    marks: list[Mark]
    """The pins and scores that other nodes have, and no shared tier."""


def report_of(listing: Listing) -> dict[str, Any]:
    return {
        "copies": {id: list(copy.parts_here) for id, copy in listing.copies.items()},
        "unreadable": {id: as_failure(error) for id, error in listing.unreadable.items()},
        "marks": list(listing.marks),
        "error": listing.error and str(listing.error),
    }


class Cluster(Run):
    """A node's tier counts as having each checkpoint of which it has a part on any node."""

    def __init__(self, run: Run, ranks: RankGroup, network: Network) -> None:
        super().__init__(run.policy, training=True)
        self.tiers, self.known_marks, self.locations = run.tiers, run.known_marks, run.locations
        self._own = run
        self._ranks = ranks
        self._network = network
        self._reports: list[MoverStatus] = []
        self._manifests: dict[str, Manifest] = {}
        self._elsewhere: dict[str, Listing] = {}
        self._outages: list[str] = []

    def gather_listings(self, call: str, timeout: float | None = None) -> None:
        """Every rank calls it. Later surveys list rank 0's tiers anew, and go by this for the others'."""
        if self._ranks.size > 1:
            self._ranks.collective(call, lambda: self._report(timeout), self.take_in)

    def take_in(self, reports: Iterable[MoverStatus | None]) -> None:
        self._reports = [report for report in reports if report is not None]
        self._manifests, self._outages = {}, []
        self._elsewhere = {name: self._merged(name) for name in self._reports[0]}

    def listing(self, tier: str) -> Listing:
        own = self._own.listing(tier)
        if own.error or not (others := self._elsewhere.get(tier)):
            return own
        return replace(
            own,
            copies={**others.copies, **own.copies},
            unreadable={**others.unreadable, **own.unreadable},
            marks={**others.marks, **own.marks},
        )

    def outages(self, inventory: Inventory) -> list[str]:
        return [*super().outages(inventory), *self._outages]

    def unlisted(self, inventory: Inventory) -> tuple[str, ...]:
        on_nodes = (name for report in self._reports for name, tier in report.items() if tier["error"])
        return tuple(dict.fromkeys([*super().unlisted(inventory), *on_nodes]))

    def is_new(self, inventory: Inventory) -> bool:
        """Raises if the last job's checkpoints may be on nodes that this job does not have."""
        if is_new := super().is_new(inventory):
            require_nothing_left_behind(self.policy, inventory, self._ranks.node_names)
        return is_new

    def resolve(self, inventory: Inventory, name: Name) -> Manifest:
        try:
            return super().resolve(inventory, name)
        except Refused:
            self._publish_starts(inventory)
            raise

    def tiers_of(self, node: int) -> dict[str, Tier]:
        """Another node's own tiers, read over the network."""
        return peer_tiers(self.policy, self._network.clients[node])

    def holdings(self, checkpoint: str) -> list[list[int]]:
        """The parts that each node has."""
        return [
            sorted({part for tier in report.values() for part in tier["copies"].get(checkpoint, ())})
            for report in self._reports
        ]

    def lacking(self, checkpoint: Manifest) -> set[int]:
        """The parts that no node has."""
        return {*range(len(checkpoint.parts))}.difference(*self.holdings(checkpoint.id))

    def leftovers(self, inventory: Inventory) -> Leftovers:
        shared = [inventory[name].marks for name, tier in self.tiers.items() if not tier.driver.per_node]
        elsewhere = {name: mark for each in self._elsewhere.values() for name, mark in each.marks.items()}
        unshared = (mark for name, mark in elsewhere.items() if not any(name in marks for marks in shared))
        found = Leftovers([], [], [mark for mark in unshared if isinstance(mark, Pin | Unpin | Annotation)])
        is_all_seen = not any(tier["error"] for report in self._reports for tier in report.values())
        for id, checkpoint in inventory.checkpoints.items() if self._reports else ():
            if all(self.policy.tier(name).per_node for name in inventory.holders(id)):
                on_nodes = [any(id in tier["copies"] for tier in report.values()) for report in self._reports]
                if any(on_nodes) and is_all_seen and self.lacking(checkpoint):
                    found.broken.append(id)
                elif any(on_nodes) and not on_nodes[0]:
                    found.unseen.append(checkpoint)
        return found

    def _report(self, timeout: float | None) -> MoverStatus | None:
        if not self._ranks.leads_node:
            return None
        names = [name for name, tier in self.tiers.items() if tier.driver.per_node]
        inventory = self._own.list_tiers(timeout, only=names)
        return {name: report_of(inventory[name]) for name in names}

    def _merged(self, name: str) -> Listing:
        """Each manifest and mark is fetched once, from the first node that can give it."""
        holders, mark_holders = defaultdict[str, list[int]](list), defaultdict[str, list[int]](list)
        unreadable: dict[str, Error] = {}
        for node, report in enumerate(self._reports[1:], 1):
            for id in report[name]["copies"]:
                holders[id].append(node)
            for mark in report[name]["marks"]:
                mark_holders[mark].append(node)
            unreadable |= {id: as_error(failure) for id, failure in report[name]["unreadable"].items()}
            if error := report[name]["error"]:
                self._outages.append(f"on the node {self._ranks.node_names[node]}, {error}")
        for id, nodes in holders.items():
            for node in nodes if id not in self._manifests else ():
                try:
                    self._manifests[id] = self._manifest_from(node, name, id).as_saved()
                    break
                except Missing:
                    continue
                except Error as error:
                    unreadable[id] = error
        for mark, nodes in mark_holders.items():
            for node in nodes:
                with suppress(Error):
                    self.known_marks[mark] = self.known_marks.get(mark) or self._peer(node, name).mark(mark)
                    break
        return Listing(
            copies={id: self._manifests[id] for id in holders if id in self._manifests},
            unreadable={id: error for id, error in unreadable.items() if id not in self._manifests},
            marks={mark: self.known_marks[mark] for mark in mark_holders if mark in self.known_marks},
        )

    def _manifest_from(self, node: int, tier: str, id: str) -> Manifest:
        """The mover of an earlier job may have moved the share down since the node reported it."""
        working = [name for name, found in self._reports[node].items() if not found["error"]]
        *higher, lowest = working[working.index(tier) :]
        for name in higher:
            with suppress(Missing):
                return self._peer(node, name).manifest(id)
        return self._peer(node, lowest).manifest(id)

    def _peer(self, node: int, tier: str) -> Tier:
        return self.tiers_of(node)[tier]

    def _publish_starts(self, inventory: Inventory) -> None:
        """Copies both histories' start marks to home, so that a rollback from any machine outranks them."""
        if not inventory[self.home.name].error:
            try:
                self.add_marks(m for m in inventory.marks_lacking_on(self.home.name) if isinstance(m, Start))
            except TierError as error:
                log.debug("%s", error)


@dataclass(frozen=True)
class Choice:
    """The checkpoint that rank 0 chose, and what it knew of the run."""

    checkpoint: Manifest
    inventory: Inventory
    unlisted: tuple[str, ...]
