"""Provides a hidden staging folder inside a user's folder, where files are kept until all are complete."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tierctl.errors import Error
from tierctl.tiers import layout
from tierctl.tiers.drivers.folders import sync_folder


@contextmanager
def staging_in(folder: Path, *, must_clear: bool) -> Iterator[Path]:
    """Yield a new staging folder in `folder`, and afterwards sync the names that the block moved out of it.

    The staging folder is always removed, and so is a newly created `folder` that stayed empty. With
    `must_clear`, it is an error if a staging folder that a killed process left cannot be removed.
    """
    staging = folder / layout.temporary_name()
    absolute = folder.resolve()
    missing = [each for each in (absolute, *absolute.parents) if not each.exists()]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for leftover in filter(layout.is_temporary, os.listdir(folder)):
            shutil.rmtree(folder / leftover, ignore_errors=not must_clear)
        staging.mkdir()
        yield staging
        sync_folder(str(folder))
        for made in missing:
            sync_folder(str(made.parent))
    except OSError as error:
        # Not a TierError: a restore would take that for a fault of the checkpoint, and try an older one.
        raise Error(f"cannot write to {folder}: {error.strerror or error}") from error
    finally:
        shutil.rmtree(staging, ignore_errors=True)
        if missing:
            with suppress(OSError):
                folder.rmdir()
