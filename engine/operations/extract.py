"""Reads a checkpoint outside a training job, and writes its verified files to a folder."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from tierctl.engine.distributed.group import RankGroup
from tierctl.engine.load.candidates import LoadOptions
from tierctl.engine.load.loader import Restored, Target, load
from tierctl.engine.load.weights import WeightsFilter
from tierctl.engine.mover.executor import Meter
from tierctl.engine.storage.atomic_dir import staging_in
from tierctl.engine.storage.output_file import write_file
from tierctl.engine.storage.reader import Reader
from tierctl.engine.storage.run import Run
from tierctl.engine.storage.thaw import once_thawed
from tierctl.engine.storage.transfer import Progress
from tierctl.errors import UsageError
from tierctl.tiers import layout
from tierctl.tiers.drivers.folders import sync_folder
from tierctl.tiers.format import document

T = TypeVar("T")


def read_checkpoint(
    run: Run,
    name: str,
    tier: str | None,
    use: Callable[[Reader], T],
    *,
    wait: bool,
    dry_run: bool,
    weights: WeightsFilter | None = None,
) -> tuple[Restored, T]:
    """Calls `use` with a reader of the named checkpoint, and returns the checkpoint and what `use` returned.

    It falls back like any restore, but starts a thaw rather than use an older checkpoint. With `wait`, it
    waits for that thaw. `weights` is as in `Target`.
    """
    options = LoadOptions(tier=tier, prefers_thaw=True)
    target = Target(use, weights=weights)
    result = once_thawed(lambda: load(run, RankGroup(), name, target, options), wait=wait)
    result.log_warnings()
    if not dry_run:
        result.log_restore()
    return result.restored, result.value


def require_empty(folder: Path) -> None:
    """Raises UsageError unless `folder` is absent or empty, apart from what a killed extraction left."""
    if os.path.lexists(folder) and not folder.is_dir():
        raise UsageError(f"{folder} is not a folder")
    if folder.is_dir() and not all(map(layout.is_temporary, os.listdir(folder))):
        raise UsageError(f"{folder} is not empty; name a new folder, or empty this one first")


def extract(reader: Reader, folder: Path, meter: Meter) -> None:
    """Writes the checkpoint into `folder`. Nothing appears there until every file is verified and synced.

    An imported checkpoint is written as its original tree, and a saved state as a folder for `tierctl.load`.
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
        for file in [record.joined] if record.joined else record.files:
            write_file(reader, file, staging / file.name, progress)
        _write_small(staging / layout.record_name(part), data)
    manifest = checkpoint.as_saved().model_copy(update={"joined": checkpoint.version > 1 or None})
    _write_small(staging / layout.MANIFEST, document.encode(manifest))


def _write_small(path: Path, data: bytes) -> None:
    with open(path, "xb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
