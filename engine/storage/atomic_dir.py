"""A hidden folder within one of the user's, in which files wait until all of them are ready."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tierctl.errors import Error
from tierctl.tiers import layout
from tierctl.tiers.drivers.posix import sync_folder


@contextmanager
def staging_in(folder: Path, *, must_clear: bool) -> Iterator[Path]:
    """What the block moves out is synced. The rest is removed, and so is a new `folder` that stays empty.

    With `must_clear`, it is an error if what a killed process left there cannot be removed.
    """
    staging, absolute = folder / layout.temporary_name(), folder.resolve()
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
        # Not a TierError, which would be taken for a fault of the checkpoint and lead to an older one.
        raise Error(f"cannot write to {folder}: {error.strerror or error}") from error
    finally:
        shutil.rmtree(staging, ignore_errors=True)
        if missing:
            with suppress(OSError):
                folder.rmdir()
