"""Builds the C++ tests and the fake CUDA driver. The builds are kept, and shared by test processes."""

import fcntl
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import pytest

SOURCE = Path(__file__).parents[1] / "native"
BUILDS = SOURCE.parents[1] / "build" / "native-tests"
PATH = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])


@dataclass(frozen=True)
class Flavour:
    """One way to compile and run the C++ tests.

    `launcher` is the emulator, and `needs` the programs it takes.
    """

    name: str
    flags: str
    settings: tuple[str, ...] = ()
    launcher: tuple[str, ...] = ()
    needs: tuple[str, ...] = ()

    @cache  # noqa: B019  The flavours are constants.
    def build(self, target):
        """Builds a CMake target, once in each process, and returns the folder that holds it."""
        if absent := [tool for tool in ("cmake", "ninja", *self.needs) if not shutil.which(tool, path=PATH)]:
            pytest.skip(f"needs {' and '.join(absent)}")
        folder = BUILDS / self.name
        folder.mkdir(parents=True, exist_ok=True)
        with open(folder / "lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            settings = [f"-D{setting}" for setting in (f"CMAKE_CXX_FLAGS={self.flags}", *self.settings)]
            _cmake("-G", "Ninja", "-S", SOURCE, "-B", folder, *settings)
            _cmake("--build", folder, "--parallel", "2", "--target", target)
        return folder

    def run(self, *arguments):
        command = [*self.launcher, self.build("engine_tests") / "engine_tests", *arguments]
        return subprocess.run(
            command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=150
        )


def _cmake(*arguments):
    environment = {**os.environ, "PATH": PATH}
    done = subprocess.run(["cmake", *arguments], capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stdout + done.stderr


PLAIN = Flavour("plain", "-O2")
ADDRESS = Flavour("address", "-Og -g1 -fsanitize=address,undefined -fno-sanitize-recover=all")
THREAD = Flavour("thread", "-Og -g1 -fsanitize=thread")
ARM = Flavour(
    "arm",
    "-O2 -DWITHOUT_CUDA_H",
    ("CMAKE_SYSTEM_NAME=Linux", "CMAKE_SYSTEM_PROCESSOR=aarch64", "CMAKE_CXX_COMPILER=aarch64-linux-gnu-g++"),
    launcher=("qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"),
    needs=("aarch64-linux-gnu-g++", "qemu-aarch64"),
)
