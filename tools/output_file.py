"""Writes a command's result to a file atomically, so that a reader never sees half of it."""

import os
from pathlib import Path

from tierctl.errors import Error, UsageError
from tierctl.tiers.layout import temporary_name
from tierctl.tiers.util.log import ignoring


def require_replaceable(path: Path, start: bytes, kind: str) -> None:
    """Raises UsageError unless `path` is new, empty, or a file of that `kind`, which begins with `start`.

    A wrong tab completion must not overwrite the policy or a checkpoint's file. Call this before the
    command's work, which may be slow. `start` must be in lower case.
    """
    if path.is_dir():
        raise UsageError(f"{path} is a folder; name a file")
    if not path.parent.is_dir():
        raise UsageError(f"cannot write {path}: there is no folder {path.parent}")
    if path.is_file():
        with path.open("rb") as file:
            if file.read(len(start)).lower() not in (b"", start):
                raise UsageError(f"{path} exists and is not {kind}; name another file")


def write(path: Path, text: str) -> None:
    """Replaces a regular file by renaming. A special one, such as /dev/stdout, is written in place."""
    is_special = path.exists() and not path.is_file()
    target = path if is_special else path.resolve().with_name(temporary_name())
    try:
        target.write_text(text, encoding="utf-8", errors="backslashreplace")
        if not is_special:
            os.replace(target, path.resolve())
    except OSError as error:
        if not is_special:
            with ignoring(OSError, doing="removing a temporary file"):
                target.unlink()
        raise Error(f"cannot write {path}: {error.strerror}") from None
