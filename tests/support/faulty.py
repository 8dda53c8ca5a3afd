"""Real drivers with faults on demand. The faults lie in a folder, so they reach every process."""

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
from tierctl.tiers.drivers.posix import LocalDriver, MemoryDriver, SharedDriver


class Call(NamedTuple):
    node: str
    operation: str
    name: str
    size: int
    """The bytes that a read gave, or the entries of a listing."""


class Fault:
    """In force from its creation until `clear`, or the end of a `with` block.

    `effect` is an error's name such as "Full", "hang" (until cleared), or a delay in seconds.
    With "note" nothing happens, but `calls` lists what met it.
    `on` is list, read, write, delete or *; or block, which is after each block of a write;
    or got and listed, which are after a read and a listing.
    `name` is a pattern for the file's name below the tier's path, and `node` one for TIERCTL_NODE.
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
        """About how many calls have met it, without reading them all."""
        return self._path.with_suffix(".hit").stat().st_size // 64 if self.was_hit else 0

    def wait_until_hit(self, timeout=60):
        wait_for(lambda: self.was_hit, "a call to meet the fault", timeout)

    def clear(self):
        self._path.unlink(missing_ok=True)


class FaultyOptions(Options):
    faults: str


class _Faulty:
    options_type = FaultyOptions

    def list(self, folder):
        self._meet("list", folder)
        entries = super().list(folder)
        self._meet("listed", folder, len(entries))
        return entries

    def open(self, name):
        self._meet("read", name)
        read_at = super().open(name)

        def read(offset, into):
            self._meet("read", name)
            count = read_at(offset, into)
            self._meet("got", name, count)
            return count

        return read

    def map(self, name):
        self._meet("read", name)
        return super().map(name)

    def write(self, name, stream):
        def blocks():
            for block in stream:
                yield block
                self._meet("block", name)

        self._meet("write", name)
        super().write(name, replace(stream, blocks=blocks()))

    def delete(self, name):
        self._meet("delete", name)
        super().delete(name)

    def _meet(self, operation, name, size=0):
        here = os.environ.get("TIERCTL_NODE", "")
        for path in Path(self.options.faults).glob("*.fault"):
            with suppress(FileNotFoundError):
                effect, on, pattern, node = json.loads(path.read_text())
                is_meant = on == operation or (on == "*" and operation not in ("block", "got", "listed"))
                if is_meant and fnmatch.fnmatch(name, pattern) and fnmatch.fnmatch(here, node):
                    with open(path.with_suffix(".hit"), "a") as hits:
                        hits.write(json.dumps([here, operation, name, size]) + "\n")
                    _suffer(effect, path, f"{self.path}/{name}")


def _suffer(effect, path, where):
    if effect == "hang":
        while os.path.exists(path):
            time.sleep(0.01)
    elif effect == "note":
        pass
    elif isinstance(effect, str):
        raise getattr(errors, effect)(f"{where}: injected {effect}")
    else:
        time.sleep(effect)


class FaultyMemory(_Faulty, MemoryDriver):
    pass


class FaultyLocal(_Faulty, LocalDriver):
    pass


class FaultyShared(_Faulty, SharedDriver):
    pass
