"""Wraps each checkpointer in one interface. A peer's files are synced on a background thread."""

import os
import shutil
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

import tierctl
from benchmarks.states import State, state_dicts

warnings.filterwarnings("ignore", module="torch")

Finish = Callable[[], object] | None
Write = Callable[[State, Path], Finish]
"""A write returns once training may continue. An asynchronous one returns a function that waits for it."""
CACHED_DCP, EAGER, LAZY = "dcp.async_save, cached stager", "tierctl", "tierctl, lazy"


class Saver(ABC):
    """The interface to a checkpointer. Each implementation deletes older checkpoints in the background."""

    @abstractmethod
    def save(self, state: State) -> None: ...

    @abstractmethod
    def wait_until_synced(self) -> None: ...

    @abstractmethod
    def wait_until_idle(self) -> None: ...

    def fence(self) -> None:
        return

    def close(self) -> None:
        self.wait_until_idle()


class Tierctl(Saver):
    def __init__(self, policy: dict[str, Any]) -> None:
        self.ckpt = tierctl.Checkpointer(policy)
        self._step = 0

    def save(self, state: State) -> None:
        self._step += 1
        self._handle = self.ckpt.save(self._step, state)

    def wait_until_synced(self) -> None:
        self._handle.wait("disk")

    def wait_until_idle(self) -> None:
        self.ckpt.wait()

    def fence(self) -> None:
        self.ckpt.fence()

    def close(self) -> None:
        self.ckpt.close()


class Peer(Saver):
    def __init__(self, folder: Path, write: Write) -> None:
        self._folder = folder
        self._write = write
        self._step = 0
        self._background = ThreadPoolExecutor(1)
        self._synced: Future[None] = self._background.submit(lambda: None)
        self._finish: Finish = None

    @property
    def path(self) -> Path:
        return self._folder / str(self._step)

    def save(self, state: State) -> None:
        if self._finish:  # The previous save may still be using the staging memory.
            self._finish()
        previous = self.path
        self._step += 1
        self.path.mkdir(parents=True)
        self._finish = self._write(state, self.path)
        self._synced = self._background.submit(_sync, self._finish, self.path)
        self._background.submit(shutil.rmtree, previous, ignore_errors=True)

    def wait_until_synced(self) -> None:
        self._synced.result()

    def wait_until_idle(self) -> None:
        self._background.submit(self.wait_until_synced).result()


def _sync(finish: Finish, folder: Path) -> None:
    if finish:
        finish()
    for path in [*folder.rglob("*"), folder]:
        descriptor = os.open(path, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)


def torch_save(state: State, folder: Path) -> None:
    torch.save(state_dicts(state), folder / "state.pt")


def dcp_save(state: State, folder: Path) -> None:
    dcp.save(state_dicts(state), checkpoint_id=folder, no_dist=True)


def dcp_async_save(state: State, folder: Path, stager: DefaultStager | None = None) -> Finish:
    saving: Any = dcp.async_save(state_dicts(state), checkpoint_id=folder, async_stager=stager, no_dist=True)
    return saving.result


def cached_stager() -> DefaultStager:
    gpu = torch.cuda.is_available()
    options = StagingOptions(
        use_pinned_memory=gpu, use_shared_memory=gpu, use_async_staging=False, use_non_blocking_copy=gpu
    )
    return DefaultStager(options)
