"""A wrapper around torch.distributed's key-value store that adds JSON values, large values and a timeout."""

import base64
import copy
import json
import secrets
import time
import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import wait
from functools import partial
from typing import Any

from tierctl.errors import RankFailed
from tierctl.tiers.util.gc_pause import collector_paused
from tierctl.tiers.util.threads import spawn

_PIECE = 4 << 20
"""A TCPStore drops a connection that sends it more than 8 MiB at once. Its replies may have any size."""
_KEYS_PER_REQUEST = 1024
_LARGE = "*"
"""The placeholder for a large value. The value itself is stored under its key with this suffix."""
_ABSENT = b"?"
"""No encoded value equals this."""
_MIN_WAIT = 1.0
"""The minimum wait for a reply, in case this process itself was suspended for longer than the timeout."""


class Store:
    """JSON values of any size under text keys. Every method raises RankFailed if the store does not reply.

    No method waits for a key, because that would hold a lock that NCCL needs for its own use of the store.
    """

    def __init__(self, store: Any, prefix: str, timeout: float) -> None:
        self._connection = _Connection(store, timeout)
        self._call = self._connection.call
        self._prefix = prefix
        self._large: set[str] = set()

    @property
    def is_silent(self) -> bool:
        """Whether a call has timed out, and still has no reply."""
        return self._connection.is_silent

    @property
    def prefix(self) -> str:
        return self._prefix

    @property
    def has_large_values(self) -> bool:
        return bool(self._large)

    def namespace(self, name: str) -> "Store":
        """Returns a view of the keys under the prefix `name`, on the same connection."""
        inner = copy.copy(self)
        inner._prefix, inner._large = f"{self._prefix}{name}/", set()
        return inner

    def put(self, key: str, value: Any) -> None:
        """Sets a key. A key with a large value may be set only once, and only this rank may delete it."""
        if len(data := _encode(value)) > _PIECE:
            self._large.add(key)
            for piece in _pieces(data):
                self._call("append", self._prefix + key + _LARGE, piece)
            data = _LARGE.encode()
        self._call("set", self._prefix + key, data)

    def put_many(self, values: Mapping[str, Any]) -> None:
        """Sets several keys, with few requests."""
        small = []
        for key, value in values.items():
            if len(data := _encode(value)) > _PIECE:
                self.put(key, value)
            else:
                small.append((self._prefix + key, data))
        for start in range(0, len(small), _KEYS_PER_REQUEST):
            keys, encoded = zip(*small[start : start + _KEYS_PER_REQUEST], strict=True)
            self._call("multi_set", list(keys), list(encoded))

    def append(self, key: str, value: Any) -> None:
        """Appends a value to the list under `key`.

        Other ranks append at the same time, so each piece of a value is a line of its own: `TAG:piece`, or
        `TAG.piece` for the last one. The tag tells the pieces of different values apart.
        """
        *earlier, last = _pieces(_encode(value))
        tag = secrets.token_hex(8).encode() if earlier else b""
        for piece in earlier:
            self._call("append", self._prefix + key, b"%s:%s\n" % (tag, piece))
        self._call("append", self._prefix + key, b"%s.%s\n" % (tag, last))

    def has(self, key: str) -> bool:
        return bool(self._call("check", [self._prefix + key]))

    def get(self, key: str) -> Any:
        """Returns the key's value, or None if it has none."""
        text = self.get_encoded(key)
        return None if text is None else decode(text)

    def get_encoded(self, key: str) -> str | None:
        """Like `get`, but leaves the value for `decode`."""
        if (data := self._read(key)) == _LARGE.encode():
            data = self._read(key + _LARGE)
        return data.decode() or None

    def get_many(self, keys: Sequence[str]) -> list[Any]:
        """Reads several keys in one call. All of them must exist."""
        found = self._call("multi_get", [self._prefix + key for key in keys])
        return [
            decode(self._call("get", self._prefix + key + _LARGE) if data == _LARGE.encode() else data)
            for key, data in zip(keys, found, strict=True)
        ]

    def appended(self, key: str) -> list[Any]:
        """Returns the list under `key`, without the values that are still being appended."""
        return ListReader(self, key).read_new()

    def count(self, key: str, more: int = 0) -> int:
        """Adds `more` to a counter, and returns its new value."""
        return int(self._call("add", self._prefix + key, more))

    def delete(self, key: str) -> None:
        self._call("delete_key", self._prefix + key)
        if key in self._large:
            self._large.remove(key)
            self._call("delete_key", self._prefix + key + _LARGE)

    def _read(self, key: str) -> bytes:
        """Returns the key's bytes, or none, in one request. torch's `get` takes two, and waits for the key.

        A `compare_set` that does not match changes nothing. It returns the value, or else what it expected.
        """
        data: bytes = self._call("compare_set", self._prefix + key, _ABSENT, _ABSENT)
        return b"" if data == _ABSENT else data


class ListReader:
    """Reads a list that other ranks are appending to, and decodes each value only once."""

    def __init__(self, store: Store, key: str) -> None:
        self._store = store
        self._key = key
        self._offset = 0
        self._begun = defaultdict[bytes, list[bytes]](list)
        self.read_seconds = 0.0
        """How long the last request took. The store sends the whole list each time."""

    def read_new(self) -> list[Any]:
        began = time.monotonic()
        data = self._store._read(self._key)
        self.read_seconds = time.monotonic() - began
        lines, self._offset = data[self._offset :].split(), len(data)
        return self._decoded(lines)

    @collector_paused()
    def _decoded(self, lines: list[bytes]) -> list[Any]:
        values = []
        for line in lines:
            tag, is_last, piece = line.partition(b".")
            if is_last:
                values.append(decode(b"".join([*self._begun.pop(tag, []), piece])))
            else:
                tag, _, piece = line.partition(b":")
                self._begun[tag].append(piece)
        return values


class _Connection:
    """Calls the store with a timeout, which counts from the oldest call that has had no reply.

    A dead store therefore costs a rank one timeout in total, not one for each thread or for each of the
    messages that a failing rank still sends.
    """

    def __init__(self, store: Any, timeout: float) -> None:
        self._timeout = timeout
        self._store = store
        self._unanswered: dict[object, float] = {}
        self._answered = time.monotonic()
        self._has_timed_out = False

    @property
    def is_silent(self) -> bool:
        return self._has_timed_out and bool(self._unanswered)

    def call(self, method: str, *arguments: Any) -> Any:
        cause = f"it has not answered for {self._timeout:g} s"
        if not self.is_silent:
            self._has_timed_out = False
            self._unanswered[call := object()] = began = time.monotonic()
            future = spawn(partial(self._send, call, method, arguments))
            since = max(self._answered, min(self._unanswered.copy().values(), default=began))
            left = since + self._timeout - began
            if not wait([future], max(left, min(self._timeout, _MIN_WAIT))).done:
                self._has_timed_out = True
            elif error := future.exception():
                cause = str(error).partition("\n")[0]
            else:
                return future.result()
        raise RankFailed(f"rank 0 or its launcher, which holds the job's store, is gone: {cause}")

    def _send(self, call: object, method: str, arguments: tuple[Any, ...]) -> Any:
        try:
            result = getattr(self._store, method)(*arguments)
            self._answered, self._has_timed_out = time.monotonic(), False
            return result
        finally:
            del self._unanswered[call]


def poll_interval(waited: float, clients: int) -> float:
    """The seconds between two polls for a value. It grows with the wait, and with the clients that poll."""
    shortest = min(0.0002 + clients / 12_500, 4.0)  # About as long as a round of that many nodes takes.
    return max(shortest, min(waited / 10, max(0.05, clients / 10_000)))


def status_interval(clients: int, silence: float) -> float:
    """The seconds between two reads of the job's status, which go on for as long as the job does."""
    return min(max(0.2, clients / 5_000), silence / 12)


def _pieces(data: bytes) -> Iterator[bytes]:
    return (data[start : start + _PIECE] for start in range(0, len(data), _PIECE))


def _encode(value: Any) -> bytes:
    text = json.dumps(value, separators=(",", ":")).encode()
    # For a short text, setting up zlib's usual 256 KiB takes ten times as long as compressing.
    packer = zlib.compressobj(1, wbits=12, memLevel=4) if len(text) < 1 << 14 else zlib.compressobj(1)
    return base64.b64encode(packer.compress(text) + packer.flush())


def decode(data: bytes | str) -> Any:
    return json.loads(zlib.decompress(base64.b64decode(data)))
