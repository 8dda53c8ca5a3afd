"""`Link`: one rank's connection to its node's `Relay`, and what the rank has learnt through it."""

import hashlib
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from tierctl.engine.distributed.channel import CLOSED, Channel, Message, connect, listen
from tierctl.engine.distributed.heartbeat import BEATS_PER_SILENCE, Beats
from tierctl.engine.distributed.relay import Relay
from tierctl.engine.distributed.rounds import RoundName
from tierctl.engine.distributed.status import Status
from tierctl.engine.distributed.store import Store
from tierctl.tiers.format.leases import is_running, node_name, this_process
from tierctl.tiers.util.log import log

_MAX_MISSED_ECHOES = BEATS_PER_SILENCE // 4
_ENTRIES_KEPT = 4
_CONNECT_TRIES = 3
_FLUSH_TIMEOUT = 1.0


class Link:
    """Sends a rank's messages to the store through the relay. No method waits for either.

    The first rank of a node to open its link runs the relay. Ranks in different network namespaces cannot
    see each other's sockets, so each namespace gets its own. If the relay's rank leaves, dies or freezes,
    each other rank starts a relay for itself, and repeats the messages that may have been lost.
    """

    def __init__(self, store: Store, rank: int, size: int, silence: float) -> None:
        self.status = Status()
        self.beats = Beats()
        self.lost: str | None = None
        """Why the relay cannot reach the store, while it cannot."""
        self.changed = threading.Condition()
        """Guards the link's state, and is notified of each message."""
        self._store = store
        self._rank = rank
        self._silence = silence
        self._on_status: Callable[[Status], None] = lambda _: None
        self._values: dict[str, str | None] = {}
        self._entries: deque[Message] = deque(maxlen=_ENTRIES_KEPT)
        self._neighbours: list[tuple[int, str]] = []
        """The rank and process of each that has joined the relay, and not left."""
        hello = ["hello", rank, this_process()]
        self._standing: dict[str, Message] = {"hello": hello, "clients": ["clients", size]}
        """The last message on each subject. A new relay needs these and the last entries."""
        self._missed_echoes = 0
        self._is_closed = False
        self._relay: Relay | None = None
        with self.changed:
            self._open("tierctl-" + hashlib.sha256(f"{store.prefix} {node_name()!a}".encode()).hexdigest())

    def subscribe(self, on_status: Callable[[Status], None]) -> None:
        """Calls `on_status` now and at each change, with `changed` held."""
        with self.changed:
            self._on_status = on_status
            on_status(self.status)

    def set_node_count(self, count: int) -> None:
        self._send_standing("clients", ["clients", count])

    def send_entry(self, name: RoundName, entry: Any) -> None:
        with self.changed:
            self._channel.send(*(message := ["entry", name, self._rank, entry]))
            self._entries.append(message)

    def report(self, field: str, value: Any) -> None:
        """See `NodeRequests.report`."""
        self._send_standing(field, ["report", field, value])

    def refresh(self) -> None:
        """Makes the relay read the status now."""
        self._channel.send("refresh")

    def beat(self, number: int, is_busy: bool) -> None:
        """Sends a heartbeat, and replaces a relay that has not answered the last few."""
        with self.changed:
            if self._missed_echoes >= _MAX_MISSED_ECHOES:
                self._replace_relay()
            self._missed_echoes += 1
            self._send_standing("beat", ["beat", self._rank, number, is_busy])

    def dead_neighbours(self) -> list[int]:
        """The node's ranks that have ended without leaving, of those whose processes this rank can see."""
        return [rank for rank, process in self._neighbours if is_running(process) is False]

    @contextmanager
    def awaiting(self, key: str) -> Iterator[Callable[[], str | None]]:
        """Has the relay poll for a key. Yields a function that returns the encoded value once it has come."""
        self._values[key] = None
        self._send_standing("await", ["await", key])
        try:
            yield lambda: self._values[key]
        finally:
            with self.changed:
                del self._standing["await"]
                if not self._values.pop(key):
                    self._channel.send("cancel")

    def close(self) -> None:
        """Sends what is left, and waits for this rank's relay to end, if it has one."""
        with self.changed:
            self._is_closed = True
            self._channel.send("leave")
            self.changed.notify_all()
        self._channel.close(_FLUSH_TIMEOUT)
        if self._relay:
            self._relay.join()

    def _open(self, name: str | None) -> None:
        """Runs or joins the relay that has this name. Without a name, runs one for this rank alone."""
        listener = connection = None
        self._has_shared_relay = name is not None
        for _ in range(_CONNECT_TRIES):
            if not name or (listener := listen(name)) or (connection := connect(name)):
                break
            time.sleep(0.05)  # Another rank may have bound the name, and be about to listen.
        if not connection:
            self._relay = Relay(self._store, self._rank, self._silence, listener)
            connection = self._relay.connection
        self._channel = Channel(connection, self._receive)
        for message in (*self._standing.values(), *self._entries):
            self._channel.send(*message)

    def _replace_relay(self) -> None:
        if not (self._relay or self._is_closed):
            log.debug("rank %d has lost its node's relay, and now uses the store itself", self._rank)
            self._channel.close()
            try:
                self._open(None)
            except (OSError, RuntimeError) as error:
                self.lost = f"rank {self._rank} has lost its node's relay, and cannot start one: {error}"

    def _send_standing(self, subject: str, message: Message) -> None:
        with self.changed:
            self._standing[subject] = message
            self._channel.send(*message)

    def _receive(self, channel: Channel, message: Message) -> None:
        with self.changed:
            if channel is not self._channel:
                return
            match message:
                case ["echo"]:
                    self._missed_echoes = 0
                case ["value", key, value] if key in self._values:
                    self._values[key] = value
                case ["status", fields]:
                    self.status, self.lost = Status.from_json(fields), None
                    self.beats.record(0, self.status.beat, is_busy=self.status.is_busy)
                    self._on_status(self.status)
                case ["neighbours", ranks] if self._has_shared_relay:
                    self._neighbours = ranks
                case ["lost", why]:
                    self.lost = why
                case [kind] if kind == CLOSED:
                    self._replace_relay()
            self.changed.notify_all()
