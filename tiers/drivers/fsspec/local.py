"""The backend for file:// URLs."""

import os
from typing import Any

from tierctl.tiers.drivers.folders import sync_folder
from tierctl.tiers.drivers.fsspec.backend import Backend
from tierctl.tiers.drivers.mount_points import MountCheck


class Local(Backend):
    """The backend for local files. It adds the mount check, and the syncs that fsspec never makes."""

    def __init__(self, fs: Any, root: str) -> None:
        super().__init__(fs, root)
        self._mount = MountCheck(root)

    def path(self, name: str) -> str:
        self._mount.require()
        return super().path(name)

    def require_anchor(self) -> None:
        self._mount.require(fresh=True)
        super().require_anchor()

    def move(self, source: str, target: str) -> None:
        os.rename(source, target)
        self.sync(os.path.dirname(target))

    def sync(self, folder: str) -> None:
        sync_folder(folder)
        while len(folder) > max(1, len(self.anchor)):  # Any ancestor may be new.
            sync_folder(folder := os.path.dirname(folder))

    def delete(self, path: str) -> None:
        super().delete(path)
        sync_folder(os.path.dirname(path))

    def _finish(self, file: Any) -> None:
        file.flush()
        os.fsync(file.fileno())
        file.close()
