"""Real drivers that fail on demand. Each fault is a file in a folder, so every process sees it."""

import fnmatch
import json
import os
import secrets
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from support.waiting import wait_for
from tierctl import errors
from tierctl.tiers.driver import Options
from tierctl.tiers.drivers.per_node import LocalDriver, MemoryDriver
from tierctl.tiers.drivers.posix import SharedDriver


class Call(NamedTuple):
    """A driver call that matched a fault."""

    node: str
    operation: str
    name: str
    size: int
    """The bytes that a read gave, or the entries of a listing."""


class Fault:
    """A fault that is in force from its creation until `clear`, or the end of a `with` block.

    `effect` is the name of an error such as "Full", "hang" (until cleared), or a delay in seconds. The effect
    "note" does nothing but record the matching calls in `calls`. The effect "hide" keeps the matching
    files and folders from listings and reads, as a shared file system does when it shows them late.

    `on` is "list", "read", "write", "delete" or "*". It can also be "block" (after each block of a write),
    "got" (after a read) or "listed" (after a listing).

    `name` is a pattern for the file's name below the tier's path, and `node` is one for TIERCTL_NODE.
    """

    def __init__(self, folder, effect, on="*", name="*", node="*"):
        self._path = Path(folder) / f"{secrets.token_hex(4)}.fault"
        draft = self._path.with_suffix(".draft")
        draft.write_text(json.dumps([effect, on, name, node]))
        draft.rename(self._path)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.clear()

    @property
    def was_hit(self):
        return self._path.with_suffix(".hit").exists()

    @property
    def calls(self):
        lines = self._path.with_suffix(".hit").read_text().splitlines() if self.was_hit else []
        return [Call(*json.loads(line)) for line in lines]

    @property
    def count(self):
        """An estimate of the number of matching calls, which does not read them all."""
        return self._path.with_suffix(".hit").stat().st_size // 64 if self.was_hit else 0

    def wait_until_hit(self, timeout=60):
        wait_for(lambda: self.was_hit, "a call that matches the fault", timeout)

    def clear(self):
        self._path.unlink(missing_ok=True)


class FaultyOptions(Options):
    faults: str


class _Faulty:
    """A mixin for a driver that applies the matching faults to each call."""

    options_type = FaultyOptions

    def list(self, folder):
        self._apply_faults("list", folder)
        entries = super().list(folder)
        if hidden := self._hidden():
            entries = [
                e for e in entries if not any(fnmatch.fnmatch(f"{folder}/{e.name}", p) for p in hidden)
            ]
        self._apply_faults("listed", folder, len(entries))
        return entries

    def open(self, name):
        self._apply_faults("read", name)
        if any(fnmatch.fnmatch(name, pattern) for pattern in self._hidden()):
            raise errors.Missing(f"{self.path}/{name} is hidden")
        read_at = super().open(name)

        def read(offset, into):
            self._apply_faults("read", name)
            count = read_at(offset, into)
            self._apply_faults("got", name, count)
            return count

        return read

    def map(self, name):
        self._apply_faults("read", name)
        return super().map(name)

    def write(self, name, stream):
        def blocks():
            for block in stream:
                yield block
                self._apply_faults("block", name)

        self._apply_faults("write", name)
        super().write(name, replace(stream, blocks=blocks()))

    def delete(self, name):
        self._apply_faults("delete", name)
        super().delete(name)

    def _faults(self):
        """Returns the file, effect, operation and pattern of each fault on this node."""
        found = []
        for path in Path(self.options.faults).glob("*.fault"):
            with suppress(FileNotFoundError):
                *fault, node = json.loads(path.read_text())
                if fnmatch.fnmatch(os.environ.get("TIERCTL_NODE", ""), node):
                    found.append((path, *fault))
        return found

    def _hidden(self):
        return [pattern for _, effect, _, pattern in self._faults() if effect == "hide"]

    def _apply_faults(self, operation, name, size=0):
        here = os.environ.get("TIERCTL_NODE", "")
        for path, effect, on, pattern in self._faults():
            matches_operation = on == operation or (on == "*" and operation not in ("block", "got", "listed"))
            if matches_operation and fnmatch.fnmatch(name, pattern) and path.exists():
                with suppress(FileNotFoundError):
                    with open(path.with_suffix(".hit"), "a") as hits:
                        hits.write(json.dumps([here, operation, name, size]) + "\n")
                    _apply(effect, path, f"{self.path}/{name}")


def _apply(effect, path, where):
    if effect == "hang":
        while os.path.exists(path):
            time.sleep(0.01)
    elif effect in ("note", "hide"):
        pass
    elif isinstance(effect, str):
        raise getattr(errors, effect)(f"{where}: injected {effect}")
    else:
        time.sleep(effect)


class FaultyMemory(_Faulty, MemoryDriver):
    pass


class FaultyLocal(_Faulty, LocalDriver):
    def discard(self, name):
        self._apply_faults("delete", name)
        super().discard(name)


class FaultyShared(_Faulty, SharedDriver):
    pass
