"""Finds out, between two saves, when a checkpoint's replicas are complete on all nodes."""

import threading
import time
from collections.abc import Callable, Mapping
from functools import partial

from tierctl.engine.distributed.store import poll_interval
from tierctl.engine.distributed.store_group import StoreGroup
from tierctl.engine.mover.process import MoverProcess
from tierctl.engine.mover.protocol import MoverStatus
from tierctl.errors import Error
from tierctl.tiers.util.log import ignoring
from tierctl.tiers.util.threads import spawn

_MAX_INTERVAL = 10.0


class Confirmations:
    """Counts in the job's store the nodes that have their replicas of the last commit.

    A node keeps the previous checkpoint until then. If it learnt this only from the next commit, memory would
    need room for one more checkpoint, or each save would first have to spill one to disk.
    """

    def __init__(
        self, ranks: StoreGroup, process: MoverProcess, on_whole: Callable[[Mapping[str, str]], None]
    ) -> None:
        """`on_whole` gets a tier and the checkpoint that all nodes have on it."""
        self._ranks = ranks
        self._process = process
        self._on_whole = on_whole
        self._key: str | None = None
        self._is_over = threading.Event()

    def watch(self, tier: str, id: str) -> None:
        """Starts to wait for a new commit in the background, instead of the one before."""
        self.stop()
        self._is_over = threading.Event()
        previous, self._key = self._key, f"replicated/{id}"
        spawn(partial(self._confirm, tier, id, self._key, previous, self._is_over))

    def stop(self) -> None:
        self._is_over.set()

    def _confirm(self, tier: str, id: str, key: str, previous: str | None, is_over: threading.Event) -> None:
        store, nodes = self._ranks.store, self._ranks.node_count

        def is_done(status: MoverStatus) -> bool:
            return is_over.is_set() or id in status.shares.get(tier, ())

        with ignoring(Error, doing="waiting for the other nodes' replicas"):  # The next commit tells too.
            if previous and self._ranks.is_first:
                store.delete(previous)
            self._process.wait(is_done, "the replicas", None)
            if is_over.is_set():
                return
            began, count = time.monotonic(), store.count(key, 1)
            while count < nodes:
                waited = time.monotonic() - began
                if is_over.wait(max(poll_interval(waited, nodes), min(0.01 + waited / 4, _MAX_INTERVAL))):
                    return
                count = store.count(key)
            self._on_whole({tier: id})
