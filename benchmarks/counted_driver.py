"""Drivers that log their requests to a file, so that those of a mover can be counted too."""

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from tierctl.tiers.driver import ReadAt
from tierctl.tiers.drivers import ENTRY_POINTS
from tierctl.tiers.drivers.per_node import LocalDriver
from tierctl.tiers.drivers.posix import SharedDriver


class Usage(NamedTuple):
    """What one process has asked of one tier."""

    requests: int
    bytes_read: int


def _log(driver: SharedDriver, requests: int, size: int) -> None:
    with open(f"{driver.path}.{os.getpid()}", "a") as log:
        log.write(f"{requests} {size}\n")


def _logged(method: Callable[..., Any]) -> Callable[..., Any]:
    def call(driver: SharedDriver, *arguments: Any) -> Any:
        _log(driver, 1, 0)
        return method(driver, *arguments)

    return call


class CountedShared(SharedDriver):
    """The driver "shared", with a log for each process beside the tier's folder."""

    list = _logged(SharedDriver.list)
    write = _logged(SharedDriver.write)
    delete = _logged(SharedDriver.delete)
    stat = _logged(SharedDriver.stat)
    modified = _logged(SharedDriver.modified)
    sync = _logged(SharedDriver.sync)
    tidy = _logged(SharedDriver.tidy)

    def open(self, name: str) -> ReadAt:
        _log(self, 1, 0)
        read_at = super().open(name)

        def read(offset: int, into: memoryview) -> int:
            _log(self, 0, size := read_at(offset, into))
            return size

        return read


class CountedLocal(CountedShared, LocalDriver):
    """The same for the driver "local"."""


def register(folder: Path) -> None:
    """Installs the plug-ins "counted-shared" and "counted-local", for this process and its movers."""
    (info := folder / "counted-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: counted\nVersion: 1\n")
    lines = (f"counted-{kind.lower()} = {__name__}:Counted{kind}\n" for kind in ("Shared", "Local"))
    (info / "entry_points.txt").write_text(f"[{ENTRY_POINTS}]\n{''.join(lines)}")
    sys.path.append(str(folder))


def usage(tier: Path, process: int) -> Usage:
    log = Path(f"{tier}.{process}")
    numbers = list(map(int, log.read_text().split())) if log.exists() else []
    return Usage(sum(numbers[::2]), sum(numbers[1::2]))
