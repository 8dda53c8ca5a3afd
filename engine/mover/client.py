"""`MoverClient`: everything that a rank asks of its node's mover."""

import threading
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import wait
from functools import partial
from typing import Any

from tierctl.engine.distributed.group import RankGroup
from tierctl.engine.distributed.large_values import parent_of
from tierctl.engine.distributed.network import Network
from tierctl.engine.distributed.peers import PeerServer
from tierctl.engine.distributed.store_group import StoreGroup
from tierctl.engine.mover.confirmations import Confirmations
from tierctl.engine.mover.copy_waits import CopyWaits, raise_failures
from tierctl.engine.mover.events import EventQueue, forwarder, receive
from tierctl.engine.mover.memory_waits import MemoryWaits
from tierctl.engine.mover.process import MoverProcess
from tierctl.engine.mover.protocol import Message, MoverSetup, MoverStatus, RebuildOrder
from tierctl.engine.mover.replica_peers import place_replicas
from tierctl.engine.storage.journal import Event, OnEvent
from tierctl.engine.storage.run import Run
from tierctl.errors import RankFailed, Replaced, SaveFailed, Timeout, Unreachable, UsageError
from tierctl.policies.planning.placement import Placement
from tierctl.tiers import layout
from tierctl.tiers.layout import Generation, Position
from tierctl.tiers.util.deadline import Deadline
from tierctl.tiers.util.log import ignoring
from tierctl.tiers.util.threads import spawn

_TIMEOUT_GRACE = 0.5
"""How long past a timeout a rank waits for another rank's reply, since that reply explains the timeout."""
_FORWARDING_TIMEOUT = 1.0


class MoverClient:
    """Sends requests to the node's mover, and waits for their results.

    Only the rank that leads a node has a mover, but any rank may call any method. On the other ranks,
    `evict` and `wait_for` go to the leader over RPC, and the remaining requests do nothing.
    """

    def __init__(self, run: Run, ranks: RankGroup, on_event: OnEvent | None = None) -> None:
        self.network = Network()
        self.events = EventQueue(on_event if ranks.is_first else None)
        """On rank 0, the events for `on_event`. Other nodes send theirs there. The caller closes it."""
        self.is_drained = False
        """Whether the job has closed with all its saves on their tiers. The caller sets it."""
        self.placement: Placement | None = None
        """On rank 0 of a job that has replicas: where they go."""
        self._run = run
        self._ranks = ranks
        self._set_up(MoverSetup())
        self._generation: Generation | None = None
        self._confirmations: Confirmations | None = None
        self._sending = threading.Lock()
        self._rpc_methods: dict[str, Callable[..., Any]] = {
            "read": PeerServer(run).read,
            "event": partial(receive, self.events),
            "evict": lambda *arguments: self._memory_waits.evict(*arguments),
            "flush": self.flush,
            "wait": lambda *arguments: self._copy_waits.wait(*arguments),
        }

    def connect(self, ranks: StoreGroup) -> None:
        """Connects the nodes of a job to each other. Every rank calls this, before any request."""
        self.network.open(ranks, self._rpc_methods)
        self.placement, peers = place_replicas(self._run.policy, ranks, self.network)
        listener = self.network.mover_listener
        served = (listener.fileno(), self.network.clients[0].address.secret) if peers and listener else None
        setup = MoverSetup(node=ranks.node, nodes=ranks.node_count, peers=peers, listener=served)
        if ranks.leads_node and not ranks.is_first:
            self.events = forwarder(self.network.clients[0])
        self._set_up(setup)
        if peers and ranks.leads_node:
            self._confirmations = Confirmations(ranks, self._process, self._confirm)

    def close(self, timeout: float) -> None:
        """Waits up to `timeout` for the mover to exit. If it has work left, it continues and exits later."""
        if self._confirmations:
            self._confirmations.stop()
        self._process.stop(timeout)
        self.network.close()

    # These read the mover's last status, and do not block.

    @property
    def shares(self) -> dict[str, list[str]] | None:
        """`MoverStatus.shares`, or None on a rank that does not lead its node."""
        return self._process.status.shares if self._ranks.leads_node else None

    def is_copying_to(self, tiers: Collection[str]) -> bool:
        """Whether a copy to one of these tiers may be under way. Failed copies do not count."""
        process, status = self._process, self._process.status
        is_pending = any(copy.tier in tiers and not copy.failure for copy in status.pending)
        return process.popen is not None and (status.serial < process.request.serial or is_pending)

    def raise_if_replaced(self) -> None:
        if self._generation and self._process.status.replaced == self._generation:
            raise replaced(self._run)

    # Requests that do not block

    def start_generation(self, generation: Generation, broken: list[str]) -> None:
        """Sends the job's new generation to the mover.

        Call this before the start mark is written, or the mover would mistake that for a competing writer's.
        """
        self._generation = generation
        self._send(generation=generation, broken=broken)

    def forget_generation(self) -> None:
        """Clears the job's generation. Call this after a restore, since the next save starts a new one."""
        self._generation = None

    def committed(self, tier: str, event: Event, *, incoming: int | None, whole: Mapping[str, str]) -> None:
        """Announces a checkpoint that was sealed on `tier`. `MoverRequest` explains the other arguments."""
        self._send(event, commit_tier=tier, incoming=incoming, whole=whole, flush=None)
        if self._confirmations and event.checkpoint and self._run.policy.tier(tier).replicas > 1:
            self._confirmations.watch(tier, event.checkpoint)

    def save_failed(self, event: Event) -> None:
        """Asks the mover to record the failure in the journal, and to delete the files that the save left."""
        self._send(event)

    def record(self, event: Event) -> None:
        """Records an event that all ranks have. It is stored once the job saves or rebuilds replicas."""
        if self._ranks.is_first:
            self._process.record(event)

    def notify(self, message: Message) -> None:
        """Sends a hint to the mover, if one is running."""
        self._process.notify(message)

    def flush(self, id: str) -> None:
        """Asks the mover to copy a checkpoint to the first working shared tier, whatever the policy says."""
        self._send(flush=id)

    def hand_over(self, id: str, *, flush: bool) -> None:
        """Tells the mover the job's last checkpoint. With `flush`, its copy to a shared tier comes first."""
        if flush:
            self._send(final=id, flush=id, flush_only=True)
        else:
            self._send(final=id)

    def retry(self) -> None:
        """Asks the mover to list the tiers again, and to retry what has failed."""
        self._send(retry=True)

    def rebuild(self, orders: list[RebuildOrder]) -> None:
        """Asks the mover to fetch these parts, and to serve its own to the other nodes."""
        self._send(rebuilds=orders)

    # Requests that block

    def wait_for_rebuild(self, deadline: Deadline) -> None:
        """Like `drain`, for a job that has not saved."""
        if self._ranks.leads_node:
            status = self._wait_until_idle("the replicas to be rebuilt", deadline, lambda: False)
            raise_failures(*(copy.failure for copy in status.pending))

    def drain(self, id: str, deadline: Deadline, *, whole: Mapping[str, str] | None = None) -> None:
        """Waits until the mover has done all that it can, and raises SaveFailed if any of it failed.

        `id` is the job's newest checkpoint.
        """
        self._drain(id, deadline, whole=whole or {})

    def finish(self, id: str, deadline: Deadline) -> None:
        """Like `drain`, for a job that is closing and has `id` as its last checkpoint."""
        self._drain(id, deadline, final=id, flush_only=False)

    def release_memory(self, id: str, deadline: Deadline) -> None:
        """Like `drain`, and also frees the memory tier of every checkpoint that a lower tier has."""
        self._drain(id, deadline, release=True)

    def wait_for_flush(self, id: str, deadline: Deadline) -> None:
        """Like `drain`, but returns as soon as a shared tier has the checkpoint. Only rank 0 waits."""
        if self._ranks.is_first:
            self._drain(id, deadline, [t.name for t in self._run.policy.training_tiers if not t.per_node])

    def make_room(self, tier: str, size: int) -> None:
        """Waits for the mover's deletions on a tier that is too full for a save. Failures are ignored."""
        serial = self._send(commit_tier=tier, incoming=size, retry=True)
        with ignoring(Timeout, SaveFailed, doing=f'making room on tier "{tier}"'):
            self._process.wait(lambda now: now.serial >= serial and tier not in now.working, "room", None)

    def evict(self, residents: list[str], step: int) -> None:
        """Waits until one of `residents` has left memory, to make room for the save of `step`.

        `residents` is in the order of eviction. The mover evicts the first, once a lower tier has it.
        """
        self._call(self._ranks.node, "evict", residents, step)

    def wait_for(self, id: str, committed_tier: str, tier: str | None, deadline: Deadline) -> None:
        """Waits until a checkpoint is sealed on `tier`, or if that is None, on all tiers that take it."""
        if self._process.is_stopped and not self._ranks.is_first:
            if tier is None and self.is_drained:
                return
            raise UsageError("after close, only rank 0 still knows which tiers a checkpoint has reached")
        if tier == committed_tier:
            return
        timeout = deadline.left
        call = partial(self._call, self._ranks.node, "wait", id, tier, False, timeout)
        if timeout is None or self._ranks.is_first:
            call()
        elif not wait([reply := spawn(call)], timeout + _TIMEOUT_GRACE).done:
            raise Timeout(
                f"gave up waiting for step {layout.parse_id(id)[0]} after {round(timeout, 1):g} s: rank 0, "
                "or the first rank of this node, does not answer"
            )
        else:
            reply.result()

    def _set_up(self, setup: MoverSetup) -> None:
        run, ranks = self._run, self._ranks

        def send(**changes: Any) -> int:
            return self._send(generation=self._generation, **changes)

        self._process = process = MoverProcess(run.policy, setup, self.events.put)
        self._copy_waits = CopyWaits(run.policy, process, None if ranks.is_first else self._wait_on_parent)
        flush = partial(self._call, 0, "flush")
        self._memory_waits = MemoryWaits(run, ranks, process, send, flush, self.raise_if_replaced)

    def _send(
        self, event: Event | None = None, whole: Mapping[str, str] | None = None, **changes: Any
    ) -> int:
        """Sends a request if this rank has a mover. Only rank 0 sends `event`, which all ranks have."""
        if not self._ranks.leads_node:
            return 0
        with self._sending:
            changes["whole"] = self._newest_whole(whole or {})
            return self._process.send(event if self._ranks.is_first else None, **changes)

    def _confirm(self, whole: Mapping[str, str]) -> None:
        """Tells the mover what all nodes have, unless it knows. A needless request would undo a drain."""
        with self._sending:
            if (newest := self._newest_whole(whole)) != self._process.request.whole:
                self._process.send(whole=newest)

    def _newest_whole(self, whole: Mapping[str, str]) -> dict[str, Position]:
        """Adds these checkpoint ids to the request's `whole`, keeping the newer for each tier."""
        known = self._process.request.whole
        found = {tier: layout.parse_id(id)[1] for tier, id in whole.items()}
        return known | {tier: max(position, known.get(tier, position)) for tier, position in found.items()}

    def _call(self, node: int, method: str, *arguments: Any) -> None:
        """Runs one of `_rpc_methods` on the leader of `node`, which is node 0, this node or its parent."""
        if node == self._ranks.node and self._ranks.leads_node:
            self._rpc_methods[method](*arguments)
            return
        try:
            self.network.clients[node].call(method, *arguments)
        except Unreachable as error:
            leaders = {0: "rank 0", self._ranks.node: f"rank {self._ranks.node_ranks[0]}"}
            raise RankFailed(f"{leaders.get(node, 'another rank')} has ended or failed: {error}") from None

    def _drain(self, id: str, deadline: Deadline, until: Collection[str] = (), **changes: Any) -> None:
        """Sends a request, and waits until the mover is idle or `id` is on one of the tiers in `until`."""
        if not self._ranks.leads_node:
            return

        def has_arrived() -> bool:
            return not self._process.tiers_with(id).isdisjoint(until)

        what = f"step {layout.parse_id(id)[0]} to be moved"
        status = self._wait_until_idle(what, deadline, has_arrived, **changes)
        self.raise_if_replaced()
        if not has_arrived():
            raise_failures(*status.failures, status.listing_error, status.damaged.get(id))

    def _wait_until_idle(
        self, what: str, deadline: Deadline, is_enough: Callable[[], bool], **changes: Any
    ) -> MoverStatus:
        serial = self._send(retry=True, **changes)

        def is_done(status: MoverStatus) -> bool:
            if status.is_drained(serial) or is_enough():
                return True
            self._ranks.raise_if_lost()
            return False

        status = self._process.wait(is_done, what, deadline.left)
        if not self._ranks.is_first:  # Rank 0 may close as soon as this node has drained.
            self.events.flush(_FORWARDING_TIMEOUT)
        return status

    def _wait_on_parent(self, *arguments: Any) -> None:
        self._call(parent := parent_of(self._ranks.node), "wait", *arguments)
        self.network.clients[parent].close()  # An idle connection would hold a thread there.


def replaced(run: Run, by: str = "another job or a rollback") -> Replaced:
    """The error for a job whose run has been taken over by a higher generation."""
    return Replaced(
        f'{by} has taken over the run "{run.policy.run}", so this job\'s checkpoints no longer '
        "count; stop it, or call restore to go on from the run's latest checkpoint"
    )
