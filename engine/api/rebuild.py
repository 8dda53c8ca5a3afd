"""Has a job's movers rebuild the replicas that were lost with a node, before the job's first save."""

from functools import partial
from typing import Any

from tierctl.engine.distributed.group import PerNode, RankGroup
from tierctl.engine.distributed.inventory import Choice, Cluster
from tierctl.engine.mover.client import MoverClient
from tierctl.engine.mover.protocol import RebuildOrder
from tierctl.engine.mover.rebuild_orders import RebuildPlan, TierShares, list_shares
from tierctl.engine.mover.replica_peers import replicated_tiers
from tierctl.engine.storage.run import LISTING_TIMEOUT, Run
from tierctl.errors import Error
from tierctl.policies.planning.generations import finish_of, newest_start
from tierctl.tiers.format.leases import is_running
from tierctl.tiers.inventory import Inventory
from tierctl.tiers.util.deadline import Deadline
from tierctl.tiers.util.log import ignoring, log

_CALL = "the check of the replicas"


class ReplicaRebuild:
    """Plans the rebuild once, and starts it when the job turns out to train.

    Planning changes nothing, and without missing replicas no mover is started.
    """

    def __init__(self, run: Run, cluster: Cluster, group: RankGroup, mover: MoverClient) -> None:
        self._run = run
        self._cluster = cluster
        self._group = group
        self._mover = mover
        self._is_planned = not replicated_tiers(run.policy, group)
        self._orders: list[RebuildOrder] | None = None
        """This node's orders. None if no node of the job has any."""
        self._has_same_ranks = False
        self._is_started = False

    def plan(self, choice: Choice | None = None) -> None:
        """Finds the missing replicas, after the restore of `choice` if any. Every rank calls this."""
        if self._is_planned:
            return
        self._is_planned = True
        (is_needed, self._has_same_ranks), orders = self._group.collective(
            _CALL, lambda: self._group.leads_node and list_shares(self._run), partial(self._decide, choice)
        )
        self._orders = [RebuildOrder.model_validate(order) for order in orders] if is_needed else None

    def start(self) -> None:
        """Starts what has been planned. It does not block."""
        if self._orders is not None and not self._is_started:
            self._is_started = True
            self._mover.rebuild(self._orders)

    def start_if_resuming(self) -> None:
        """Like `start`, if the restored checkpoint was saved by as many ranks as this job has."""
        if self._has_same_ranks:
            self.start()

    def complete(self, call: str, deadline: Deadline) -> None:
        """Plans and starts the rebuild if that is still to do, and waits for it. Every rank calls this."""
        self.plan()
        self.start()
        self._wait(call, deadline)

    def close(self, deadline: Deadline) -> None:
        """Waits for a rebuild that has started, since a node that exits no longer serves its parts."""
        with ignoring(Error, doing="rebuilding replicas"):  # The mover warns, and the job has saved nothing.
            self._wait("close", deadline)

    def _wait(self, call: str, deadline: Deadline) -> None:
        def wait() -> None:
            if self._is_started:
                self._mover.wait_for_rebuild(deadline)

        if self._orders is not None:
            self._group.within(deadline.left, call, partial(self._group.collective, call, wait))

    def _decide(self, choice: Choice | None, reports: list[Any]) -> PerNode:
        group, mover = self._group, self._mover
        inventory = choice.inventory if choice else self._cluster.list_tiers(LISTING_TIMEOUT)
        if _is_another_job_running(inventory):
            return PerNode([False, False], [[]] * len(group.nodes))
        assert mover.placement
        nodes = [{tier: TierShares(*found) for tier, found in reports[own[0]].items()} for own in group.nodes]
        addresses = mover.network.mover_addresses
        plan = RebuildPlan(self._run.policy, inventory, mover.placement, group.nodes, addresses, nodes)
        for failure in plan.failures:
            log.warning("%s", failure.error)
            mover.record(failure)
        has_same_ranks = choice is not None and len(choice.checkpoint.parts) == group.size
        orders = [[order.model_dump(mode="json") for order in own] for own in plan.orders]
        return PerNode([any(orders), has_same_ranks], orders)


def _is_another_job_running(inventory: Inventory) -> bool:
    """Whether the run's last job is known to be alive. Its own movers then take care of the replicas."""
    start = newest_start(inventory)
    return bool(start and not finish_of(inventory, start) and is_running(start.process or ""))
