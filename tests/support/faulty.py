"""Real drivers with faults on demand. The faults lie in a folder, so they reach every process."""

import fnmatch
import json
import os
import secrets
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from support.waiting import wait_for
from tierctl import errors
from tierctl.tiers.driver import Options
from tierctl.tiers.drivers.posix import LocalDriver, MemoryDriver, SharedDriver


class Fault:
    """In force from its creation until `clear`, or the end of a `with` block.

    `effect` is an error's name such as "Full", "hang" (until cleared), or a delay in seconds.
    `on` is list, read, write, delete or *; or block, which is after each block of a write.
    `name` is a pattern for the file's name below the tier's path.
    """

    def __init__(self, folder, effect, on="*", name="*"):
        self._path = Path(folder) / f"{secrets.token_hex(4)}.fault"
        draft = self._path.with_suffix(".draft")
        draft.write_text(json.dumps([effect, on, name]))
        draft.rename(self._path)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.clear()

    @property
    def was_hit(self):
        return self._path.with_suffix(".hit").exists()

    def wait_until_hit(self):
        wait_for(lambda: self.was_hit, "a call to meet the fault")

    def clear(self):
        self._path.unlink(missing_ok=True)


class FaultyOptions(Options):
    faults: str


class _Faulty:
    options_type = FaultyOptions

    def list(self, folder):
        self._meet("list", folder)
        return super().list(folder)

    def open(self, name):
        self._meet("read", name)
        read_at = super().open(name)

        def read(offset, into):
            self._meet("read", name)
            return read_at(offset, into)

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

    def _meet(self, operation, name):
        for path in Path(self.options.faults).glob("*.fault"):
            with suppress(FileNotFoundError):
                effect, on, pattern = json.loads(path.read_text())
                if (on == operation or (on == "*" and operation != "block")) and fnmatch.fnmatch(
                    name, pattern
                ):
                    path.with_suffix(".hit").touch()
                    _suffer(effect, path, f"{self.path}/{name}")


def _suffer(effect, path, where):
    if effect == "hang":
        while os.path.exists(path):
            time.sleep(0.01)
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
