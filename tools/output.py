"""Writes a command's result to a file, which whoever reads it sees whole or not at all."""

import os
from contextlib import suppress
from pathlib import Path

from tierctl.errors import Error, UsageError
from tierctl.tiers.layout import temporary_name


def require_replaceable(path: Path, start: bytes, kind: str) -> None:
    """Before the work, which may be long. A file of that `kind` begins with `start`, in lower case.

    A slip of the shell's completion must not cost the policy, or a checkpoint's file.
    """
    if not path.parent.is_dir():
        raise UsageError(f"cannot write {path}: there is no folder {path.parent}")
    if path.is_file():
        with path.open("rb") as file:
            if file.read(len(start)).lower() not in (b"", start):
                raise UsageError(f"{path} exists and is no {kind}; name another file")


def write_whole(path: Path, text: str) -> None:
    is_special = path.exists() and not path.is_file()  # Such as /dev/stdout, which must not be replaced.
    draft = path if is_special else path.resolve().with_name(temporary_name())
    try:
        draft.write_text(text, encoding="utf-8", errors="backslashreplace")
        if not is_special:
            os.replace(draft, path.resolve())
    except OSError as error:
        if not is_special:
            with suppress(OSError):
                draft.unlink()
        raise Error(f"cannot write {path}: {error.strerror}") from None
