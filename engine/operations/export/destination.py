"""Checks and fills the folder that an export goes to, which may already hold a config and a tokenizer."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tierctl.engine.storage.atomic_dir import staging_in
from tierctl.errors import UsageError
from tierctl.tiers.drivers.folders import sync_folder

INDEX = "model.safetensors.index.json"
_READ_FIRST = (INDEX, ".metadata")
"""The files that a loader opens first. They are moved into place last."""
_EXPORTED = re.compile(r"model(-[0-9]+-of-[0-9]+)?\.safetensors(\.index\.json)?|\.metadata|.*\.distcp")


def require_no_export(folder: Path) -> None:
    """Refuses a folder that already holds the files of an export."""
    if os.path.lexists(folder) and not folder.is_dir():
        raise UsageError(f"{folder} is not a folder")
    if folder.is_dir() and (found := sorted(filter(_EXPORTED.fullmatch, os.listdir(folder)))):
        more = f" and {len(found) - 1} more of its kind" if found[1:] else ""
        raise UsageError(
            f"{folder} already holds {found[0]}{more}; name another folder, or delete that first"
        )


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """Yields a hidden folder for synced files, which are moved into `folder` if the block succeeds."""
    with staging_in(folder, must_clear=False) as staging:
        yield staging
        require_no_export(folder)
        for name in sorted(os.listdir(staging), key=_READ_FIRST.__contains__):
            if name in _READ_FIRST:
                sync_folder(str(folder))
            os.rename(staging / name, folder / name)
