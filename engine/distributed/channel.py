"""Exchanges JSON messages between the ranks of one node, over Unix sockets in the abstract namespace."""

import json
import os
import queue
import socket
import struct
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial
from typing import Any

from tierctl.tiers.util.log import ignoring
from tierctl.tiers.util.threads import try_to_spawn

Message = list[Any]
"""A kind, followed by its arguments."""

CLOSED = "closed"
"""The kind of the last message that a channel delivers."""

_CREDENTIALS = struct.Struct("iII")


class Channel:
    """One end of a connection. It has threads of its own, so a frozen peer blocks no caller."""

    def __init__(self, connection: socket.socket, receive: Callable[["Channel", Message], None]) -> None:
        self._socket = connection
        self._outgoing: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._writing = start(self._write)
        start(partial(self._read, receive))

    def send(self, *message: Any) -> None:
        self._outgoing.put(json.dumps(message).encode() + b"\n")

    def close(self, timeout: float = 0) -> None:
        """Closes the connection, after up to `timeout` seconds for the messages that are not sent yet."""
        self._outgoing.put(b"")
        wait([self._writing], timeout)
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)  # This also closes it in forked children.

    def _write(self) -> None:
        with ignoring(OSError, doing="writing to another rank of this node"):
            while line := self._outgoing.get():
                self._socket.sendall(line, socket.MSG_NOSIGNAL)

    def _read(self, receive: Callable[["Channel", Message], None]) -> None:
        with ignoring(OSError, doing="reading from another rank"), self._socket.makefile("rb") as lines:
            while (line := lines.readline()).endswith(b"\n"):
                receive(self, json.loads(line))
        self.close()
        wait([self._writing])
        self._socket.close()
        receive(self, [CLOSED])


def start(loop: Callable[[], None]) -> Future[None]:
    """Runs a loop on a new thread. Unlike `spawn`, it raises RuntimeError if no thread can start."""
    if running := try_to_spawn(loop):
        return running
    raise RuntimeError("cannot start a thread")


def listen(name: str) -> socket.socket | None:
    """Listens under `name`. Returns None if another process does, or this one may not."""
    listener = socket.socket(socket.AF_UNIX)
    listener.settimeout(None)  # The script may have set a default.
    with ignoring(OSError, doing="listening for the other ranks of this node"):
        listener.bind(f"\0{name}")
        listener.listen(socket.SOMAXCONN)
        return listener
    listener.close()
    return None


def connect(name: str) -> socket.socket | None:
    """Connects to the listener under `name`. Returns None if this user has none."""
    connection = socket.socket(socket.AF_UNIX)
    with ignoring(OSError, doing="connecting to another rank of this node"):
        connection.setblocking(False)
        connection.connect(f"\0{name}")
        if is_same_user(connection):
            connection.setblocking(True)
            return connection
    connection.close()
    return None


def is_same_user(connection: socket.socket) -> bool:
    """Whether the peer runs as this user. An abstract socket has no permissions, so both ends must ask."""
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return bool(_CREDENTIALS.unpack(credentials)[1] == os.geteuid())
