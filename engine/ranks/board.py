"""torch.distributed's key-value store, as a board on which ranks leave messages for each other."""

import base64
import json
import zlib
from collections.abc import Sequence
from concurrent.futures import wait
from functools import partial
from typing import Any

from tierctl.errors import RankFailed
from tierctl.tiers.threads import spawn


class Board:
    """No call waits for a key: that would hold a lock which NCCL's own use of the store needs."""

    def __init__(self, store: Any, prefix: str, patience: float) -> None:
        self._store = store
        self._prefix = prefix
        self._patience = patience

    def within(self, name: str) -> "Board":
        return Board(self._store, f"{self._prefix}{name}/", self._patience)

    def put(self, key: str, value: Any) -> None:
        self._call("set", self._prefix + key, _encode(value))

    def append(self, key: str, *values: Any) -> None:
        self._call("append", self._prefix + key, b"".join(map(_encode, values)))

    def has(self, key: str) -> bool:
        return bool(self._call("check", [self._prefix + key]))

    def get(self, key: str) -> Any:
        return self.get_many([key])[0]

    def get_many(self, keys: Sequence[str]) -> list[Any]:
        """They must all exist."""
        return list(map(_decode, self._call("multi_get", [self._prefix + key for key in keys])))

    def appended(self, key: str) -> list[Any]:
        return list(map(_decode, self._call("get", self._prefix + key).split())) if self.has(key) else []

    def count(self, key: str, more: int = 0) -> int:
        return int(self._call("add", self._prefix + key, more))

    def delete(self, key: str) -> None:
        self._call("delete_key", self._prefix + key)

    def _call(self, method: str, *arguments: Any) -> Any:
        future = spawn(partial(getattr(self._store, method), *arguments))
        if not wait([future], self._patience).done:
            cause = f"it has not answered for {self._patience:g} s"
        elif error := future.exception():
            cause = str(error).partition("\n")[0]
        else:
            return future.result()
        raise RankFailed(f"rank 0 or its launcher, which holds the job's store, is gone: {cause}")


def pause(waited: float, ranks: int) -> float:
    """Between two looks at the board: short at first, but such that all ranks together leave it room."""
    return max(0.0002 + ranks / 100_000, min(waited / 10, max(0.05, ranks / 10_000)))


def _encode(value: Any) -> bytes:
    return base64.b64encode(zlib.compress(json.dumps(value, separators=(",", ":")).encode(), 1)) + b"\n"


def _decode(data: bytes) -> Any:
    return json.loads(zlib.decompress(base64.b64decode(data)))
