"""How values that JSON lacks are stored: each type has a name, and functions to plainer data and back."""

import argparse
import base64
import collections
import datetime
import decimal
import enum
import fractions
import pathlib
import sys
import types
import uuid
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from tierctl.errors import UsageError

T = TypeVar("T")


class Converter(NamedTuple):
    name: str
    encode: Callable[[Any], Any]
    decode: Callable[[Any], Any]


by_name: dict[str, Converter] = {}
_by_type: dict[type, Converter] = {}


def register(
    kind: type[T], encode: Callable[[T], Any], decode: Callable[[Any], T], name: str | None = None
) -> None:
    """Make values of exactly the type `kind` savable.

    `encode` turns one into anything that can be saved, tensors included, and `decode` turns that back.
    `name` is what the checkpoint calls the type: by default, the class's own name.
    """
    if not (isinstance(kind, type) and callable(encode) and callable(decode)):
        raise UsageError("register takes a class, a function that encodes it, and one that decodes it")
    name = f"user:{name or kind.__qualname__}"
    for other, converter in _by_type.items():
        if converter.name == name and _path_of(other) != _path_of(kind):
            raise UsageError(f"{other} is registered under that name already; pass another name=")
    _add(name, kind, encode, decode)


def converter_for(value: Any) -> Converter | None:
    if converter := _by_type.get(type(value)):
        return converter
    if isinstance(value, enum.Enum):
        return by_name["enum"]
    if isinstance(value, np.generic) and not value.dtype.hasobject:
        return by_name["numpy scalar"]
    return by_name["namedtuple"] if isinstance(value, tuple) and hasattr(value, "_fields") else None


def is_registered(kind: type) -> bool:
    return kind in _by_type


def _add(name: str, kind: type | None, encode: Callable[[Any], Any], decode: Callable[[Any], Any]) -> None:
    by_name[name] = Converter(name, encode, decode)
    if kind:
        _by_type[kind] = by_name[name]


def _path_of(kind: type) -> list[str]:
    return [kind.__module__, kind.__qualname__]


def _loaded_class(path: list[str], base: type) -> Any:
    """Stored bytes never cause an import, and can only name a subclass of `base`."""
    found: Any = sys.modules.get(path[0])
    for name in path[1].split("."):
        found = getattr(found, "__dict__", {}).get(name)
    return found if isinstance(found, type) and issubclass(found, base) else None


def _decode_enum(data: list[Any]) -> enum.Enum:
    kind = _loaded_class(data[0], enum.Enum)
    if kind is None:
        raise LookupError(f"the enum {'.'.join(data[0])} is not imported")
    return kind(data[1])  # type: ignore[no-any-return]


def _decode_namedtuple(data: list[Any]) -> Any:
    path, fields, items = data
    kind = _loaded_class(path, tuple)
    if list(getattr(kind, "_fields", ())) != fields or kind is None:
        make: Any = collections.namedtuple
        kind = make(path[1].rpartition(".")[2], fields, rename=True)
    return tuple.__new__(kind, items)


_FACTORIES = {kind.__name__: kind for kind in (list, dict, set, int, float, str, bool, tuple)}


def _encode_defaultdict(value: collections.defaultdict[Any, Any]) -> list[Any]:
    factory = value.default_factory
    if factory is not None and factory not in _FACTORIES.values():
        raise TypeError("its default factory is not a built-in type; save dict(...) of it")
    return [factory and factory.__name__, dict(value)]


def _encode_bytes(value: bytes | bytearray) -> str | np.ndarray[Any, Any]:
    return (
        base64.b64encode(value).decode() if len(value) < 4096 else np.frombuffer(bytearray(value), np.uint8)
    )


def _decode_bytes(data: str | np.ndarray[Any, Any]) -> bytes:
    return base64.b64decode(data) if isinstance(data, str) else data.tobytes()


def numpy_dtype(description: Any) -> np.dtype[Any]:
    dtype: np.dtype[Any] = np.lib.format.descr_to_dtype(description)
    if dtype.hasobject:
        raise ValueError("an array of Python objects would need pickle")
    return dtype


def torch_dtype(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise LookupError(f"this version of torch has no dtype {name}")
    return dtype


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _decode_scalar(data: list[Any]) -> Any:
    dtype = numpy_dtype(data[0])
    return np.frombuffer(data[1], dtype)[0] if dtype.itemsize else dtype.type()


_add("float", float, repr, float)
_add("int", int, hex, lambda text: int(text, 16))
_add("complex", complex, lambda z: [z.real, z.imag], lambda parts: complex(*parts))
_add("bytes", bytes, _encode_bytes, _decode_bytes)
_add("bytearray", bytearray, _encode_bytes, lambda data: bytearray(_decode_bytes(data)))
_add("set", set, list, set)
_add("frozenset", frozenset, list, frozenset)
_add("range", range, lambda r: [r.start, r.stop, r.step], lambda parts: range(*parts))
_add("slice", slice, lambda s: [s.start, s.stop, s.step], lambda parts: slice(*parts))
_add("deque", collections.deque, lambda d: [list(d), d.maxlen], lambda parts: collections.deque(*parts))
_add("counter", collections.Counter, dict, collections.Counter)
_add(
    "defaultdict",
    collections.defaultdict,
    _encode_defaultdict,
    lambda data: collections.defaultdict(data[0] and _FACTORIES[data[0]], data[1]),
)
_add("namedtuple", None, lambda t: [_path_of(type(t)), list(t._fields), list(t)], _decode_namedtuple)
_add("enum", None, lambda member: [_path_of(type(member)), member.value], _decode_enum)
_add("namespace", argparse.Namespace, vars, lambda fields: argparse.Namespace(**fields))
_add("simple namespace", types.SimpleNamespace, vars, lambda fields: types.SimpleNamespace(**fields))
_add("path", pathlib.PosixPath, str, pathlib.PosixPath)
_add("pure path", pathlib.PurePosixPath, str, pathlib.PurePosixPath)
_add("decimal", decimal.Decimal, str, decimal.Decimal)
_add(
    "fraction",
    fractions.Fraction,
    lambda f: [f.numerator, f.denominator],
    lambda parts: fractions.Fraction(*parts),
)
_add("uuid", uuid.UUID, str, uuid.UUID)
_add("datetime", datetime.datetime, datetime.datetime.isoformat, datetime.datetime.fromisoformat)
_add("date", datetime.date, datetime.date.isoformat, datetime.date.fromisoformat)
_add(
    "timedelta",
    datetime.timedelta,
    lambda t: [t.days, t.seconds, t.microseconds],
    lambda parts: datetime.timedelta(*parts),
)
_add("numpy scalar", None, lambda s: [np.lib.format.dtype_to_descr(s.dtype), s.tobytes()], _decode_scalar)
_add("dtype", torch.dtype, dtype_name, torch_dtype)
_add("device", torch.device, str, torch.device)
_add("size", torch.Size, list, torch.Size)
_add("version", torch.torch_version.TorchVersion, str, torch.torch_version.TorchVersion)
