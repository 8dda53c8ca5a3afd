"""One Checkpointer for a whole file of tests that care about the state, and not about its tiers."""

import itertools
import shutil
import tempfile
from pathlib import Path

import pytest

import tierctl


class Shelf:
    """Saves states under increasing steps, and restores the last one."""

    def __init__(self, folder):
        self.folder = folder
        tier = {"name": "nvme", "driver": "local", "path": str(folder / "nvme"), "keep": {"last": 1}}
        self.policy = {"run": "run", "tiers": [tier]}
        self.checkpointer = tierctl.Checkpointer(self.policy)
        self._steps = itertools.count()

    def begin(self, state):
        self._handle = self.checkpointer.save(next(self._steps), state)

    def save(self, state):
        self.begin(state)
        self.checkpointer.wait()

    def restore(self, state, **options):
        try:
            assert self.checkpointer.restore(state, **options).step == self._handle.step
        except tierctl.Error as error:
            if "partly overwritten" in str(error):  # That Checkpointer saves no more.
                self.checkpointer.close()
                self.checkpointer = tierctl.Checkpointer(self.policy)
            raise
        return state

    def load(self, keys=None):
        return tierctl.load(self.policy, self._handle.step, keys=keys)

    def round_trip(self, value, placeholder=None):
        self.save({"value": value})
        return self.restore({"value": placeholder})["value"]

    @property
    def part(self):
        (path,) = self.folder.glob(f"nvme/run/step-{self._handle.step:08d}-*/*.safetensors")
        return path


def shelf_fixture():
    """Makes a module-wide Shelf fixture. Its tier is on tmpfs, where a sync costs nothing."""

    @pytest.fixture(scope="module")
    def shelf():
        folder = Path(tempfile.mkdtemp(prefix="tierctl-test-", dir="/dev/shm"))
        try:
            shelf = Shelf(folder)
            try:
                yield shelf
            finally:
                shelf.checkpointer.close()
        finally:
            shutil.rmtree(folder)

    return shelf
