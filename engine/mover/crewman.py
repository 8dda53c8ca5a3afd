"""What a mover does differently when its job has many nodes. With one, it does nothing."""

import time
from functools import partial

from tierctl.engine.distributed.heartbeat import silence_for
from tierctl.engine.distributed.peers import peer_tiers
from tierctl.engine.distributed.rpc import Address, Client
from tierctl.engine.mover.executor import Executor
from tierctl.engine.mover.part_uploader import PartUploader
from tierctl.engine.mover.protocol import MoverRequest
from tierctl.engine.mover.replication import ReplicaPeer, ReplicaServer
from tierctl.engine.mover.workers import Mover
from tierctl.engine.storage.run import Run
from tierctl.engine.storage.transfer import Progress
from tierctl.policies.planning.actions import Copy
from tierctl.policies.planning.context import ClusterState
from tierctl.tiers import layout
from tierctl.tiers.format.manifest import Manifest
from tierctl.tiers.layout import Generation

_SHARES_REPORTED = 16


class Crewman:
    """The mover of node 0 leads. The others only list the shared tiers, and answer its calls."""

    def __init__(self, run: Run, mover: Mover, executor: Executor, progress: Progress) -> None:
        self._run = run
        self._mover = mover
        self._executor = executor
        self._progress = progress
        self._crew: ClusterState | None = None
        self._leads: bool | None = None
        self._couriers: dict[str, PartUploader] = {}
        self._lending: ReplicaServer | None = None

    def may_act_on(self, tier: str) -> bool:
        """Before its first orders, a mover does not know whether it leads."""
        return bool(self._leads) or self._run.tiers[tier].driver.per_node

    @property
    def is_needed(self) -> bool:
        """Whether the leader or a partner may yet call, or is being answered."""
        newest = {tier: shares[-1].id for tier in self._run.tiers if (shares := self._own_shares(tier))}
        if self._lending and self._lending.is_needed(newest):
            return True
        return any(
            courier.is_busy
            or (
                courier.is_expecting
                and time.monotonic() - courier.heard_at < self._run.tiers[name].driver.timeout
            )
            for name, courier in self._couriers.items()
        )

    def obey(self, orders: MoverRequest) -> ClusterState | None:
        self._leads = orders.node == 0
        if orders.nodes == 1:
            return None
        if self._crew is None:
            self._sign_on(orders)
        generation = (
            Generation(int(orders.generation[0]), str(orders.generation[1])) if orders.generation else None
        )
        self._executor.generation = generation
        for courier in self._couriers.values():
            courier.generation = generation
        whole = dict(self._crew.whole) if self._crew else {}
        for tier, id in orders.whole.items():
            position = layout.parse_id(id)[1]
            whole[tier] = max(position, whole.get(tier, position))
        self._crew = ClusterState(
            generation, whole, frozenset(orders.broken), [parts for _, parts in orders.partners]
        )
        return self._crew

    def look_ahead(self) -> None:
        """This mover's plan is much like the leader's, and so tells when a call is coming."""
        for name, courier in self._couriers.items():
            is_auto = self._run.policy.tier(name).promote == "auto"
            courier.expect(
                frozenset(c.subject for c in self._gatherings() if c.tier == name and (is_auto or c.urgent))
            )

    def orphan(self) -> None:
        if self._lending:
            self._lending.expect_requests()
        for courier in self._couriers.values():
            courier.wake()

    def shares(self) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for tier in self._run.policy.training_tiers if self._crew else ():
            damaged, shares = self._mover.inventory[tier.name].damaged, self._own_shares(tier.name)
            if done := [c.id for c in shares if (tier.replicas == 1 or c.spare) and c.id not in damaged]:
                found[tier.name] = done[-_SHARES_REPORTED:]
        return found

    def needs_rescue(self) -> str | None:
        evict = self._mover.request.evict
        return next((c.subject for c in self._gatherings() if c.urgent and c.subject == evict), None)

    def _own_shares(self, tier: str) -> list[Manifest]:
        """This job's, oldest first."""
        copies, generation = self._mover.inventory[tier].copies.values(), self._executor.generation
        ours = (copy for copy in copies if copy.held and copy.position.generation == generation)
        return sorted(ours, key=lambda copy: copy.position)

    def _gatherings(self) -> list[Copy]:
        planned = self._mover.beyond if self._couriers else ()
        return [action for action in planned if isinstance(action, Copy) and action.needs_all_nodes]

    def _sign_on(self, orders: MoverRequest) -> None:
        policy, executor = self._run.policy, self._executor
        executor.leads_nodes = bool(self._leads)
        executor.journal.failures_only = not self._leads
        for address, parts in orders.partners:
            client = Client(Address(*address), silence_for(policy.save.timeout))
            tiers = [*reversed(peer_tiers(policy, client).values())]
            executor.partners = [*executor.partners, ReplicaPeer(client, tiers, parts)]
        if orders.lending:
            self._lending = ReplicaServer(self._run, orders.lending[0], orders.lending[1], orders.nodes)
        for name, tier in self._run.tiers.items():
            if not self.may_act_on(name):
                relist = partial(self._mover.post, partial(self._relist, name))
                self._couriers[name] = PartUploader(self._run, tier, relist, self._progress)

    def _relist(self, tier: str) -> None:
        self._mover.stale.add(tier)
