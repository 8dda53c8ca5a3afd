"""Checks and fills the folder that an export goes to, which may already hold a config and a tokenizer."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from tierctl.engine.storage.atomic_dir import staging_in
from tierctl.errors import UsageError
from tierctl.tiers.drivers.folders import sync_folder

INDEX = "model.safetensors.index.json"
_READ_FIRST = (INDEX, ".metadata")
"""The files that a loader opens first. They are moved into place last."""
_EXPORTED = re.compile(
    r"(adapter_)?model(-[0-9]+-of-[0-9]+)?\.safetensors(\.index\.json)?|\.metadata|.*\.distcp"
)


def require_no_export(folder: Path) -> None:
    """Refuses a folder that already holds the files of an export."""
    if os.path.lexists(folder) and not folder.is_dir():
        raise UsageError(f"{folder} is not a folder")
    if folder.is_dir() and (found := sorted(filter(_EXPORTED.fullmatch, os.listdir(folder)))):
        more = f" and {len(found) - 1} more of its kind" if found[1:] else ""
        raise _in_the_way(folder, f"{found[0]}{more}")


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """Yields a hidden folder for synced files, which are moved into `folder` if the block succeeds."""
    with staging_in(folder, must_clear=False) as staging:
        yield staging
        require_no_export(folder)
        names = [path.relative_to(staging) for path in staging.rglob("*") if path.is_file()]
        _require_free(folder, names)
        for name in sorted(names, key=_turn):
            if str(name) in _READ_FIRST:
                sync_folder(str(folder))
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            os.rename(staging / name, folder / name)
            for inner in name.parents[:-1]:
                sync_folder(str(folder / inner))


@contextmanager
def synced(path: Path) -> Iterator[BinaryIO]:
    """Creates a file, and syncs it to disk at the end of the block."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path, "xb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


def _turn(name: Path) -> tuple[bool, bool]:
    """Orders the weights after the other files, so that a folder that has them is complete."""
    return str(name) in _READ_FIRST, bool(_EXPORTED.fullmatch(str(name)))


def _require_free(folder: Path, names: Iterable[Path]) -> None:
    """Refuses to replace a file, or to write through a link, which could lead out of the folder."""
    for name in names:
        if os.path.lexists(folder / name):
            raise _in_the_way(folder, str(name))
        for inner in name.parents[:-1]:
            if (folder / inner).is_symlink() or (folder / inner).is_file():
                raise _in_the_way(folder, f"{inner}, which is not a plain folder")


def _in_the_way(folder: Path, what: str) -> UsageError:
    return UsageError(f"{folder} already holds {what}; name another folder, or delete that first")
