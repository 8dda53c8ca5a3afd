"""Writes a checkpoint's verified files to a folder of the user's."""

import os
from pathlib import Path

from tierctl.engine.mover.executor import Meter
from tierctl.engine.storage.atomic_dir import staging_in
from tierctl.engine.storage.directory import write_file
from tierctl.engine.storage.reader import Reader
from tierctl.engine.storage.transfer import Progress
from tierctl.errors import UsageError
from tierctl.tiers import layout
from tierctl.tiers.drivers.posix import sync_folder
from tierctl.tiers.format import document


def require_empty(folder: Path) -> None:
    """What a killed extraction left there does not count."""
    if os.path.lexists(folder) and not folder.is_dir():
        raise UsageError(f"{folder} is not a folder")
    if folder.is_dir() and not all(map(layout.is_temporary, os.listdir(folder))):
        raise UsageError(f"{folder} is not empty; name a new folder, or empty this one first")


def extract(reader: Reader, folder: Path, meter: Meter) -> None:
    """Another tool's files come back as their tree; a saved state as a folder for `tierctl.load`.

    Nothing shows in `folder` until all is checked and synced.
    """
    require_empty(folder)
    checkpoint = reader.checkpoint
    with staging_in(folder, must_clear=True) as staging:
        with meter(f"step {checkpoint.step} -> {folder}", checkpoint.bytes) as progress:
            _write_all(reader, staging, progress)
        tree = staging / layout.FILES if checkpoint.kind == "files" else staging
        for inner, _, _ in os.walk(tree):
            sync_folder(inner)
        for name in sorted(os.listdir(tree), key=lambda name: name == layout.MANIFEST):
            os.rename(tree / name, folder / name)


def _write_all(reader: Reader, staging: Path, progress: Progress | None) -> None:
    checkpoint = reader.checkpoint
    for part in range(len(checkpoint.parts)):
        data = reader.record_bytes(part)
        record = reader.parse_record(part, data)
        for name in record.empty_folders:
            (staging / name).mkdir(parents=True, exist_ok=True)
        for file in record.files:
            write_file(reader, file, staging / file.name, progress)
        _write_small(staging / layout.record_name(part), data)
    _write_small(staging / layout.MANIFEST, document.encode(checkpoint.as_saved()))


def _write_small(path: Path, data: bytes) -> None:
    with open(path, "xb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
