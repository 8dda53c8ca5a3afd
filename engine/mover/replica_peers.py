"""Reads each node's failure domain, and tells each node whose replicas it stores."""

import os
from typing import Any

from tierctl.engine.distributed.group import PerNode, RankGroup
from tierctl.engine.distributed.network import Network
from tierctl.engine.distributed.store_group import OPENING
from tierctl.policies.config.schema import Policy
from tierctl.policies.planning.placement import Placement
from tierctl.tiers.util.log import log


def failure_domain() -> str | None:
    """The label of the nodes that may fail together with this one, or None if the site gives none.

    Slurm's address lists the switches from the top down, or the node's block, and then the node. A node's
    name may contain dots, so the pattern tells where it begins.
    """
    if label := os.environ.get("TIERCTL_FAILURE_DOMAIN", "").strip():
        return label
    levels = os.environ.get("SLURM_TOPOLOGY_ADDR_PATTERN", "").count(".")
    return ".".join(os.environ.get("SLURM_TOPOLOGY_ADDR", "").split(".")[:levels]) or None


def replicated_tiers(policy: Policy, ranks: RankGroup) -> dict[str, int]:
    """The tiers on which this job stores each part on several nodes, each with its `replicas`."""
    tiers = policy.training_tiers if ranks.node_count > 1 else ()
    return {tier.name: tier.replicas for tier in tiers if tier.replicas > 1}


def place_replicas(policy: Policy, ranks: RankGroup, network: Network) -> tuple[Placement | None, Any]:
    """Returns the placement, which only rank 0 gets, and this node's `MoverSetup.peers` as JSON.

    Every rank calls this. Each node learns only of its own peers.
    """
    if not (tiers := replicated_tiers(policy, ranks)):
        return None, {}
    placement = None

    def decide(domains: list[str | None]) -> PerNode:
        nonlocal placement
        placement = placed = Placement([domains[node[0]] for node in ranks.nodes])
        if shortcoming := placed.shortcoming(min(tiers.values())):
            log.warning("%s", shortcoming)

        def peers(node: int, replicas: int) -> list[Any]:
            return [(network.mover_addresses[n], ranks.nodes[n]) for n in placed.peers(node, replicas)]

        nodes = range(ranks.node_count)
        return PerNode(None, [{tier: peers(node, n) for tier, n in tiers.items()} for node in nodes])

    _, own = ranks.collective(OPENING, failure_domain, decide)
    return placement, own
