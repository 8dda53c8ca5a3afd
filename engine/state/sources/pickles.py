"""Loads other tools' pickles with an allow-list, so that a file cannot run code."""

import argparse
import dataclasses
import datetime
import io
import os
import pathlib
import pickle
import re
import threading
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import IO, Any

import numpy as np
import torch

from tierctl.engine.state.sources.files import other_format
from tierctl.errors import Corrupt, Error, Refused

ZIP_MAGIC = b"PK\x03\x04"
"""How a file from `torch.save` begins, unless it has the format of releases before 1.6."""
PICKLE_MAGIC = b"\x80"

_FORBIDDEN = re.compile(r"GLOBAL (\S+) (?:was not an allowed global|whose module)")


def load_torch_file(path: str | os.PathLike[str], name: str | None = None) -> Any:
    """Loads a file from `torch.save` onto the CPU. Its tensors are mapped, and are read when they are used.

    `name` is what errors call the file. Raises as `load_torch` does.
    """
    name = name or os.fspath(path)
    with _explaining(name), open(path, "rb") as file:
        is_zip = _require_torch_file(file, name)
        with ALLOW_LIST.in_torch():
            return torch.load(os.fspath(path), "cpu", weights_only=True, mmap=is_zip)


def load_torch(file: IO[bytes], name: str, device: str = "cpu") -> Any:
    """Loads what `torch.save` wrote to a seekable `file`, which errors call `name`.

    It allows what `weights_only` allows, and the plain data that checkpoints often hold: numpy's arrays,
    paths, dates and namespaces.

    Raises:
        Refused: The pickle names any other class or function.
        Corrupt: The file is empty, truncated or of another format.
    """
    with _explaining(name):
        _require_torch_file(file, name)
        with ALLOW_LIST.in_torch():
            return torch.load(file, device, weights_only=True, mmap=False)


def load_pickle(data: bytes, name: str, allowed: Mapping[str, Any]) -> Any:
    """Loads a plain pickle that may name only what is in `allowed`, by "module.name".

    A pickle can assign to the attributes of whatever it names, so it gets subclasses and wrappers.
    """

    @cache
    def find(path: str) -> Any:
        if path not in allowed:
            raise Refused(f"{_not_allowed(name, path)}; load it with its own tool, and save it again")
        found = allowed[path]
        if isinstance(found, type) and dataclasses.is_dataclass(found):
            return type(found.__name__, (found,), {})
        return (lambda *arguments: found(*arguments)) if callable(found) else found

    class Unpickler(pickle.Unpickler):
        """Finds classes and functions only in the allow-list."""

        def find_class(self, module: str, qualified_name: str) -> Any:
            return find(f"{module}.{qualified_name}")

    with _explaining(name):
        if not data.startswith(PICKLE_MAGIC):
            raise other_format(name, data, "a pickle")
        return Unpickler(io.BytesIO(data)).load()


class _AllowList:
    """Extends torch's allow-list, which is global, for as long as any thread is loading a file."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._loads = 0
        self._added: Any = None

    @contextmanager
    def in_torch(self) -> Iterator[None]:
        with self._lock:
            if not self._loads:
                # Leaving `safe_globals` removes its entries, also those that the program had added itself.
                own = set(torch.serialization.get_safe_globals())
                self._added = torch.serialization.safe_globals([e for e in _plain_data() if e not in own])
                self._added.__enter__()
            self._loads += 1
        try:
            yield
        finally:
            with self._lock:
                self._loads -= 1
                if not self._loads:
                    self._added.__exit__(None, None, None)


ALLOW_LIST = _AllowList()


@cache
def _plain_data() -> list[Any]:
    """The entries that are added to torch's allow-list: a class, or a substitute with the name it takes."""
    new_array, new_scalar = np.empty(0).__reduce__()[0], np.float64().__reduce__()[0]
    numpy_modules = ("numpy.core.multiarray", "numpy._core.multiarray")
    lightning_modules = (
        "lightning.fabric.utilities.data",
        "lightning.pytorch.utilities.parsing",
        "lightning_fabric.utilities.data",
        "pytorch_lightning.utilities.parsing",
    )
    return [
        *(argparse.Namespace, io.BytesIO, datetime.date, datetime.datetime, datetime.timedelta),
        *(datetime.timezone, torch.torch_version.TorchVersion, np.ndarray, np.dtype),
        *{type(np.dtype(code)) for code in np.typecodes["All"] if code != "O"},
        *((new_array, f"{module}._reconstruct") for module in numpy_modules),
        *((new_scalar, f"{module}.scalar") for module in numpy_modules),
        *((pathlib.PosixPath, f"{module}.PosixPath") for module in ("pathlib", "pathlib._local")),
        *((OrderedDict, f"{module}.AttributeDict") for module in lightning_modules),
    ]


def _require_torch_file(file: IO[bytes], name: str) -> bool:
    """Raises unless the file begins as one from `torch.save` does. Returns whether it is a zip archive."""
    start = file.read(16)
    file.seek(0)
    if not start.startswith((ZIP_MAGIC, PICKLE_MAGIC)):
        raise other_format(name, start, "a file from torch.save")
    return start.startswith(ZIP_MAGIC)


def _not_allowed(name: str, path: str) -> str:
    return f"{name} is a pickle that names {path!r:.200}, which is not allowed since it could run code"


@contextmanager
def _explaining(name: str) -> Iterator[None]:
    """Turns whatever a damaged pickle makes its loader raise into an error with the file and the cause."""
    try:
        yield
    except (Error, MemoryError):
        raise
    except OSError as error:
        if error.filename:
            raise Error(f"cannot read {name}: {error.strerror}") from None
        raise Corrupt(f"{name} is truncated or damaged: {error}") from None
    except Exception as error:
        text = str(error)
        if forbidden := _FORBIDDEN.search(text):
            remedy = "if you trust the file, pass that to torch.serialization.add_safe_globals first"
            raise Refused(f"{_not_allowed(name, forbidden[1])}; {remedy}") from None
        if "TorchScript" in text:
            raise Refused(f"{name} is a TorchScript program; save its state_dict() instead") from None
        if "central directory" in text:
            raise Corrupt(f"{name} is truncated: the directory at the end of its archive is absent") from None
        # torch surrounds the cause with advice to turn the allow-list off.
        cause = text.rpartition("WeightsUnpickler error:")[2].strip().partition("\n")[0]
        problem = "is truncated, damaged or of another format"
        raise Corrupt(f"{name} {problem}: {cause or type(error).__name__!s:.200}") from None
