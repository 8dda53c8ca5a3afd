"""`Relay`: makes the store's requests for all ranks of a node, so that the store's load grows with nodes."""

import math
import queue
import socket
import time
from concurrent.futures import wait
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from tierctl.engine.distributed import rounds
from tierctl.engine.distributed.channel import CLOSED, Channel, Message, is_same_user, start
from tierctl.engine.distributed.heartbeat import BEATS_PER_SILENCE
from tierctl.engine.distributed.status import NodeRequests, Status
from tierctl.engine.distributed.store import Store, poll_interval, status_interval
from tierctl.errors import RankFailed

_LINGER = 0.5
"""How long a relay whose own rank has left goes on for the other ranks, which are usually about to leave."""
_BATCHES_KEPT = 4
"""A batch that was sent is remembered, so that the entry of its last rank is not held back."""
_CACHED_VALUES = 2
"""A round has an outcome, and may have a part for this node."""


@dataclass
class _Batch:
    """The entries of one round that have come from this node's ranks."""

    members: set[Channel] = field(default_factory=set)
    unsent: dict[Channel, tuple[int, Any]] = field(default_factory=dict)
    send_at: float = math.inf


class Relay:
    """A thread in one rank of each node. The node's ranks, including that one, each have a `Link` to it.

    It sends a round's entries together, polls once for a value that several ranks await, and passes on
    the job's status.
    """

    def __init__(self, store: Store, rank: int, silence: float, listener: socket.socket | None) -> None:
        """Without a `listener`, the relay serves only its own rank."""
        self._store = store
        self._requests = NodeRequests(store, rank)
        self._silence = silence
        self._listener = listener
        self._inbox: queue.SimpleQueue[tuple[Channel, Message]] = queue.SimpleQueue()
        self._members: set[Channel] = set()
        self._processes: dict[Channel, list[Any]] = {}
        """The rank and process of each member that has not left, even if its connection has ended."""
        self._clients = 1
        """How many relays poll the store."""
        self._batches: dict[rounds.RoundName, _Batch] = {}
        self._reports: dict[str, Any] = {}
        self._reported: dict[str, Any] = {}
        self._beats: dict[int, list[Any]] = {}
        self._awaited: dict[Channel, str] = {}
        self._values: dict[str, str] = {}
        self._status: Status | None = None
        self._left = 0
        self._waiting_since = self._poll_at = self._status_at = self._beat_at = 0.0
        self._stop_at = math.inf

        self.connection, theirs = socket.socketpair()
        """The socket for the link of the relay's own rank."""
        self.connection.setblocking(True)
        self._own = self._serve(theirs)
        self._running = start(self._run)
        if listener:
            start(partial(self._accept, listener))

    def join(self) -> None:
        """Waits for the relay to end, which it does soon after its own rank has closed the link."""
        wait([self._running])

    def _accept(self, listener: socket.socket) -> None:
        with listener, suppress(OSError):  # A rank that gets no answer starts a relay of its own.
            while True:
                connection, _ = listener.accept()
                if is_same_user(connection):
                    self._serve(connection)
                else:
                    connection.close()

    def _serve(self, connection: socket.socket) -> Channel:
        connection.setblocking(True)
        return Channel(connection, self._receive)

    def _receive(self, member: Channel, message: Message) -> None:
        if message[0] == "beat":
            member.send("echo")  # From here, since the relay's thread may be waiting for the store.
        self._inbox.put((member, message))

    def _run(self) -> None:
        try:
            while time.monotonic() < self._stop_at and (self._members or self._stop_at == math.inf):
                self._handle_messages()
                try:
                    self._exchange(time.monotonic())
                except RankFailed as error:
                    self._back_off(str(error))
            with suppress(RankFailed):
                self._send(math.inf)
                self._store.count("left", self._left)
        finally:
            if self._listener:
                with suppress(OSError):
                    self._listener.shutdown(socket.SHUT_RDWR)
            for member in self._members:
                member.close(_LINGER / len(self._members))

    # The ranks' side

    def _handle_messages(self) -> None:
        """Waits until a message comes or a request is due, and handles all messages."""
        times = [self._status_at, self._stop_at, *(batch.send_at for batch in self._batches.values())]
        due = min(*times, self._poll_at if self._keys_to_poll else math.inf)
        with suppress(queue.Empty):
            self._handle(*self._inbox.get(timeout=max(0, due - time.monotonic())))
            while True:
                self._handle(*self._inbox.get_nowait())

    def _handle(self, member: Channel, message: Message) -> None:
        now = time.monotonic()
        match message:
            case ["hello", *process]:
                self._members.add(member)
                self._processes[member] = process
                self._broadcast("neighbours", list(self._processes.values()))
                if self._status:
                    member.send("status", self._status)
            case ["clients", count]:
                self._clients = count
            case ["beat", rank, *_]:
                self._beats[rank] = message[1:]
            case ["entry", name, rank, entry]:
                batch = self._batches.setdefault(name, _Batch())
                batch.members.add(member)
                batch.unsent[member] = rank, entry
                batch.send_at = min(batch.send_at, now + self._status_interval)
            case ["await", key] if key in self._values:
                member.send("value", key, self._values[key])
            case ["await", key]:
                if key not in self._awaited.values():
                    self._waiting_since, self._poll_at = now, now
                self._awaited[member] = key
            case ["cancel"]:
                self._awaited.pop(member, None)
            case ["report", name, value]:
                if self._is_news(name, value):
                    self._reports[name] = self._reported[name] = value
            case ["refresh"]:
                self._status_at = now
            case ["leave"]:
                self._left += 1
                self._processes.pop(member, None)
                self._broadcast("neighbours", list(self._processes.values()))
            case [kind] if kind == CLOSED:
                self._members.discard(member)
                self._awaited.pop(member, None)
                if member is self._own:
                    self._stop_at = now + _LINGER

    def _broadcast(self, *message: Any) -> None:
        for member in self._members:
            member.send(*message)

    def _is_news(self, name: str, value: Any) -> bool:
        """Whether rank 0 needs this report, given the status and this node's earlier reports."""
        known = [self._reported.get(name), getattr(self._status, name, None)]
        if name == "abort":
            return all(value[0] < abort[0] for abort in known if abort)
        return value not in known

    # The store's side

    @property
    def _status_interval(self) -> float:
        return status_interval(self._clients, self._silence)

    @property
    def _keys_to_poll(self) -> set[str]:
        """The keys that ranks await. While a rank's entry is not sent, its round cannot have ended."""
        held = {member for batch in self._batches.values() for member in batch.unsent}
        return {key for member, key in self._awaited.items() if member not in held}

    def _exchange(self, now: float) -> None:
        """Makes the requests that are due."""
        self._send(now)
        if self._beats and now >= self._beat_at:
            self._requests.put_beats(list(self._beats.values()))
            self._beat_at = now + 2 * self._silence / BEATS_PER_SILENCE
        if self._keys_to_poll and now >= self._poll_at:
            self._poll()
        if now >= self._status_at:
            self._read_status()

    def _send(self, now: float) -> None:
        """Sends the reports, and each batch that is complete or has waited long enough."""
        for name, batch in list(self._batches.items()):
            is_complete = batch.members >= self._members
            if batch.unsent and (is_complete or now >= batch.send_at):
                rounds.send_entries(self._store, name, batch.unsent.values())
                batch.unsent, batch.send_at = {}, math.inf
                self._waiting_since = sent = time.monotonic()
                self._poll_at = sent + poll_interval(0, self._clients)
                if self._status and self._status.proposal:
                    self._status_at = self._poll_at
            if not batch.unsent and len(self._batches) > _BATCHES_KEPT:
                del self._batches[name]
        for name, value in list(self._reports.items()):
            self._requests.report(name, value)
            del self._reports[name]

    def _poll(self) -> None:
        for key in self._keys_to_poll:
            if value := self._store.get_encoded(key):
                self._values = dict([*self._values.items(), (key, value)][-_CACHED_VALUES:])
                for member in [member for member, awaited in self._awaited.items() if awaited == key]:
                    member.send("value", key, value)
                    del self._awaited[member]
        now = time.monotonic()
        self._poll_at = now + poll_interval(now - self._waiting_since, self._clients)

    def _read_status(self) -> None:
        if (status := self._requests.read_status()) != self._status:
            self._status = status
            self._broadcast("status", status)
        now, interval = time.monotonic(), self._status_interval
        if status.proposal and not status.abort:  # Training may be waiting for the verdict.
            interval = min(interval, poll_interval(now - self._waiting_since, self._clients))
        self._status_at = now + interval

    def _back_off(self, why: str) -> None:
        """Tells the ranks that the store has failed, and puts off the next requests."""
        self._status = None
        self._broadcast("lost", why)
        self._status_at = self._poll_at = time.monotonic() + self._status_interval
        for batch in self._batches.values():
            batch.send_at = max(batch.send_at, self._status_at)
