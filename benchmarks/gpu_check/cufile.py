"""The stage that times cuFile, NVIDIA's library for GPUDirect Storage, on the same state and disk."""

import os
from itertools import accumulate
from pathlib import Path

from benchmarks.gpu_check.model import Training
from benchmarks.gpu_check.report import CUFILE
from benchmarks.gpu_check.settings import Settings
from benchmarks.gpu_check.timings import time_restore, timed
from benchmarks.harness import set_cache

_ALIGNMENT = 4096


def time_cufile(settings: Settings) -> None:
    """Writes and reads each tensor, with no checksum. Training would be blocked for the whole write."""
    path = settings.disk / "tensors"
    try:
        from torch.cuda.gds import GdsFile

        path.touch()
        file = GdsFile(str(path), os.O_RDWR)
    except (ImportError, OSError, RuntimeError) as error:
        settings.record("cuFile", f"not available: {error}")
        return
    has_module = Path("/proc/driver/nvidia-fs").exists()
    settings.record("cuFile", "nvidia-fs is loaded" if has_module else "nvidia-fs is not loaded")

    training = Training(settings)
    storages = [tensor.untyped_storage() for tensor in training.tensors()]
    *offsets, size = accumulate((s.nbytes() + -s.nbytes() % _ALIGNMENT for s in storages), initial=0)

    def write() -> None:
        os.posix_fallocate(file.fd, 0, size)
        for storage, offset in zip(storages, offsets, strict=True):
            file.save_storage(storage, offset)

    def read() -> None:
        for storage, offset in zip(storages, offsets, strict=True):
            file.load_storage(storage, offset)

    settings.record(f"{CUFILE}/stall", stall := timed(write))
    settings.record(f"{CUFILE}/until on disk", stall + timed(lambda: os.fsync(file.fd)))
    set_cache(settings.disk, warm=False)
    settings.record(f"{CUFILE}/restore from disk", time_restore(training, read, training.digest()))
