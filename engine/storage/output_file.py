"""Writes one file of a checkpoint to a path outside the tiers."""

import os
from collections.abc import Callable
from pathlib import Path

from tierctl._native import Arena, chunk_checksums
from tierctl.engine.storage.read_ahead import Span
from tierctl.engine.storage.reader import Reader
from tierctl.engine.storage.transfer import Progress
from tierctl.tiers.blocks import BLOCK
from tierctl.tiers.drivers.direct_io import DirectFile
from tierctl.tiers.drivers.mounts import mount_of
from tierctl.tiers.format.manifest import File
from tierctl.tiers.util.threads import for_each


def write_file(reader: Reader, file: File, path: Path, progress: Progress | None = None) -> None:
    """Copy one file of a checkpoint to a new file at `path`, and sync it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    mode = 0o777 if getattr(file, "executable", False) else 0o666
    output = DirectFile(str(path), os.O_RDWR | os.O_CREAT | os.O_EXCL, mode)
    try:
        is_mapped = file.size > BLOCK and mount_of(str(path)).type == "tmpfs"
        write_at = _mapped_writer(output, file.size) if is_mapped else output.write_at

        def copy(span: Span) -> None:
            write_at(span[0], reader.read(file, *span).data)
            if progress:
                progress(span[1])

        spans = reader.spans(0, file.size)
        for_each(copy, spans, min(len(spans), reader.parallelism))
        output.sync()
    finally:
        output.close()


def _mapped_writer(output: DirectFile, size: int) -> Callable[[int, memoryview], object]:
    """Map a tmpfs file with huge pages. `write` would allocate small ones, for one thread at a time."""
    arena = Arena(output.fileno(), size)
    arena.resize(size)
    return lambda offset, data: chunk_checksums(data, memoryview(arena)[offset : offset + len(data)])
