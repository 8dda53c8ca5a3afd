"""Refuses a path under a mount point that is configured on this machine but not mounted.

Writing there would fill the local disk, and reading there would make the run look new.
"""

import glob
import math
import os
import re
import time
from collections.abc import Iterator

from tierctl.errors import Unreachable
from tierctl.tiers.drivers.mounts import is_under, mount_above, unescape
from tierctl.tiers.util.log import ignoring

IGNORE_VARIABLE = "TIERCTL_IGNORE_MOUNTS"
"""Lists mount points, separated by colons, that are treated as plain folders."""

_FSTAB = "/etc/fstab"
_UNITS = ("/etc/systemd/system/*.*mount", "/etc/systemd/system/*.target.*/*.*mount")
_AUTOFS_MASTERS = ("/etc/auto.master", "/etc/autofs/auto.master", "/etc/auto.master.d/*.autofs")
_RECHECK_AFTER = 1.0


class MountCheck:
    """Checks that the file system of one folder is mounted. A folder under no mount point is checked once."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._confirmed = -math.inf
        # Not a cached_property: before Python 3.12 all instances share its lock, so a dead mount blocks all.
        self._expected: tuple[str, str, str] | None = None

    def require(self, *, fresh: bool = False) -> None:
        """Raise Unreachable if it is not mounted. Unless `fresh`, a success in the last second is reused."""
        real, point, source = self._expected = self._expected or self._find_expected()
        if not point or (not fresh and time.monotonic() < self._confirmed + _RECHECK_AFTER):
            return
        if not _is_mounted(real, point):
            with ignoring(OSError, doing="triggering the automounter"):
                os.stat(os.path.join(real, "."))
            if not _is_mounted(real, point):
                self._confirmed = -math.inf
                raise Unreachable(
                    f"{self._path} is not mounted: {source} has a mount point at {point}. Mount it; or, to "
                    f"use the plain folder there, set {IGNORE_VARIABLE}={point}"
                )
        self._confirmed = time.monotonic()

    def _find_expected(self) -> tuple[str, str, str]:
        """The real path, the deepest mount point above it or "", and the file that configures that point."""
        real = os.path.realpath(self._path)
        points = list(_configured_points())
        if (mount := mount_above(real)).type == "autofs":  # Its map may come from LDAP or NIS.
            points.append((mount.path, "autofs"))
        ignored = {os.path.normpath(p) for p in os.environ.get(IGNORE_VARIABLE, "").split(":") if p} | {"/"}
        # Resolve only the mount points above the path, since any other may be a dead mount.
        above = (
            (os.path.realpath(point), source)
            for point, source in points
            if point not in ignored and (is_under(real, point) or is_under(self._path, point))
        )
        found = [(point, source) for point, source in above if is_under(real, point) and point not in ignored]
        return real, *max(found, key=lambda entry: len(entry[0]), default=("", ""))


def _is_mounted(real: str, point: str) -> bool:
    """Whether `point` is mounted. A mount below it counts too, since a container may get only a subtree."""
    mount = mount_above(real)
    return mount.type != "autofs" and is_under(mount.path, point)


def _configured_points() -> Iterator[tuple[str, str]]:
    """Yield each configured mount point, with the file that names it."""
    for point, source in (*_from_fstab(), *_from_units(), *_from_autofs()):
        if point.startswith("/"):
            yield "/" + os.path.normpath(point).lstrip("/"), source


def _from_fstab() -> Iterator[tuple[str, str]]:
    for fields in map(str.split, _lines(_FSTAB)):
        if len(fields) > 1 and fields[2:3] not in (["swap"], ["ignore"]):
            yield unescape(fields[1]), _FSTAB


def _from_units() -> Iterator[tuple[str, str]]:
    """The points in systemd units. tmpfs is skipped: container images have a tmp.mount that never starts."""
    for unit in _files(_UNITS):
        settings = dict(re.findall(r"(?m)^(Where|Type)\s*=\s*(.*)", "\n".join(_lines(unit))))
        if settings.get("Type") != "tmpfs":
            yield settings.get("Where", "").replace("%%", "%"), unit


def _from_autofs() -> Iterator[tuple[str, str]]:
    """The points in autofs maps. The point "/-" refers to a direct map, whose keys are the mount points."""
    for master in _files(_AUTOFS_MASTERS):
        for point, table, *_ in (fields for fields in map(str.split, _lines(master)) if len(fields) > 1):
            if point == "/-":
                direct = os.path.join("/etc", table.removeprefix("file:"))
                yield from ((line.split()[0], direct) for line in _lines(direct))
            elif table != "-null":
                yield point, master


def _files(patterns: tuple[str, ...]) -> list[str]:
    return [path for pattern in patterns for path in sorted(glob.glob(pattern))]


def _lines(path: str) -> list[str]:
    """The lines of a file without comments and blanks. A file that cannot be read has none."""
    try:
        with open(path, errors="surrogateescape") as file:
            lines = file.read().replace("\\\n", " ").split("\n")
    except OSError:
        return []
    return [line for line in map(str.strip, lines) if line[:1] not in "#;"]
