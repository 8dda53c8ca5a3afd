"""Hands a large value from rank 0 to other ranks, such as the digests of all parts of a checkpoint.

If every node of a large job read such a value from the store, the store would send gigabytes. So the nodes
form a tree, and each asks its parent, which in turn asks its own parent if it lacks the value.
"""

import base64
import hashlib
import json
import threading
import zlib
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from tierctl.engine.distributed.rpc import Client
from tierctl.engine.distributed.store import Store
from tierctl.errors import RankFailed, Unreachable
from tierctl.tiers.util.log import log

FAN_OUT = 32
"""The most nodes that ask one node. A job with no more nodes than this needs no tree."""
_MAX_INLINE = 1024

Ticket = dict[str, Any]
"""Small JSON that stands for a value in the decision of a collective."""


def parent_of(node: int) -> int:
    return max(node - 1, 0) // FAN_OUT


class LargeValues:
    """The large values of a small job, whose tickets contain them. A large job has a `LargeValueTree`."""

    def offer(self, topic: str, value: Any) -> Ticket:
        """On rank 0: returns a ticket for a JSON value. It is valid until the next offer of that topic."""
        return {"value": value}

    def fetch(self, ticket: Ticket) -> Any:
        return ticket["value"]


class LargeValueTree(LargeValues):
    """Passes values down a tree of nodes. Each rank keeps the last value that it fetched of each topic."""

    def __init__(self, store: Store) -> None:
        """Each value is also in `store`, for the ranks whose `source` does not answer."""
        self.source: Client | None = None
        """The leader of the parent node or, on a rank that is no leader, that of its own node."""
        self._store = store
        self._held: dict[str, tuple[str, bytes]] = {}
        """The digest and the compressed JSON of each topic."""
        self._locks = defaultdict[str, threading.Lock](threading.Lock)

    @property
    def methods(self) -> dict[str, Callable[..., Any]]:
        """What a node's leader serves over RPC."""
        return {"large value": lambda *ticket: memoryview(self._bytes_of(*ticket))}

    def offer(self, topic: str, value: Any) -> Ticket:
        if len(text := json.dumps(value, separators=(",", ":")).encode()) <= _MAX_INLINE:
            return super().offer(topic, value)
        digest, earlier = hashlib.blake2b(text, digest_size=16).hexdigest(), self._held.get(topic)
        if not earlier or earlier[0] != digest:
            data = zlib.compress(text, 1)
            self._store.put(_key(topic, digest), base64.b64encode(data).decode())
            self._held[topic] = digest, data
            if earlier:
                self._store.delete(_key(topic, earlier[0]))
        return {"held": [topic, digest, len(self._held[topic][1])]}

    def fetch(self, ticket: Ticket) -> Any:
        if "held" not in ticket:
            return super().fetch(ticket)
        return json.loads(zlib.decompress(self._bytes_of(*ticket["held"])))

    def _bytes_of(self, topic: str, digest: str, size: int) -> bytes:
        with self._locks[topic]:
            if self._held.get(topic, [None])[0] != digest:
                self._held[topic] = digest, self._download(topic, digest, size)
            return self._held[topic][1]

    def _download(self, topic: str, digest: str, size: int) -> bytes:
        if source := self.source:
            try:
                source.call("large value", topic, digest, size, into=memoryview(data := bytearray(size)))
                return bytes(data)
            except Unreachable as error:
                log.debug("reading from the store from now on: %s", error)
                self.source = None
            finally:
                source.close()  # An idle connection would hold a thread there.
        if (text := self._store.get(_key(topic, digest))) is None:
            raise RankFailed(f"rank 0 has gone on to a later call, and no longer has the {topic}")
        return base64.b64decode(text)


def _key(topic: str, digest: str) -> str:
    return f"{topic}/{digest}"
