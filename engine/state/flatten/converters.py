"""How values that JSON lacks are stored: each type has a name, and functions to plainer data and back."""

import argparse
import base64
import collections
import datetime
import decimal
import enum
import fractions
import pathlib
import struct
import sys
import types
import uuid
import zoneinfo
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from tierctl.errors import UsageError

T = TypeVar("T")


class Converter(NamedTuple):
    name: str
    encode: Callable[[Any], Any]
    decode: Callable[..., Any]
    """Takes what `encode` gave, and then the traits."""
    traits: Callable[[Any], list[Any]] = lambda _: []
    """JSON that describes a value apart from its content, and is known before any tensor is read."""
    is_container: bool = False
    """Whether it encodes to a dict or list of its own items, which are then restored as in any other."""


by_name: dict[str, Converter] = {}
_by_type: dict[type, Converter] = {}
_FUNDAMENTAL = {
    *(type(None), bool, int, float, str, list, tuple, dict, collections.OrderedDict),
    *(np.ndarray, np.memmap, torch.Tensor, torch.nn.Parameter),
}


def register(
    kind: type[T], encode: Callable[[T], Any], decode: Callable[[Any], T], name: str | None = None
) -> None:
    """Make values of exactly the type `kind` savable.

    `encode` turns one into anything that can be saved, tensors included, and `decode` turns that back.
    `name` is what the checkpoint calls the type: by default, the class's own name.
    """
    if not (isinstance(kind, type) and callable(encode) and callable(decode)):
        raise UsageError("register takes a class, a function that encodes it, and one that decodes it")
    if kind in _FUNDAMENTAL:
        raise UsageError(f"a {kind.__name__} is always saved as it is; register a class of your own")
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
    if isinstance(value, np.dtype):
        return by_name["numpy dtype"]
    if isinstance(value, np.generic) and not value.dtype.hasobject:
        return by_name["numpy scalar"]
    return by_name["namedtuple"] if isinstance(value, tuple) and hasattr(value, "_fields") else None


def is_registered(kind: type) -> bool:
    return kind in _by_type


def _add(
    name: str, kind: type | None, encode: Callable[[Any], Any], decode: Callable[..., Any], **more: Any
) -> None:
    by_name[name] = Converter(name, encode, decode, **more)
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


def _encode_enum(member: enum.Enum) -> list[Any]:
    path = _path_of(type(member))
    if _loaded_class(path, enum.Enum) is None:
        raise TypeError(f"a restore could not find the enum {'.'.join(path)}; define it outside any function")
    return [path, member.value]


def _decode_enum(data: list[Any]) -> enum.Enum:
    kind = _loaded_class(data[0], enum.Enum)
    if kind is None:
        raise LookupError(f"the enum {'.'.join(data[0])} is not imported")
    return kind(data[1])  # type: ignore[no-any-return]


def _decode_namedtuple(items: dict[str, Any], *path: str) -> Any:
    kind = _loaded_class(list(path), tuple)
    if kind is None or list(getattr(kind, "_fields", ())) != list(items):
        make: Any = collections.namedtuple
        kind = make(path[1].rpartition(".")[2], items, rename=True)
    return tuple.__new__(kind, items.values())


_FACTORIES = {
    kind.__name__: kind
    for kind in (list, dict, set, int, float, str, bool, tuple, collections.Counter, collections.deque)
}


def _factory_name(value: collections.defaultdict[Any, Any]) -> list[Any]:
    factory = value.default_factory
    if factory is not None and factory not in _FACTORIES.values():
        raise TypeError("its default factory is not a built-in type; save dict(...) of it")
    return [factory and factory.__name__]


def _encode_datetime(value: datetime.datetime) -> list[Any]:
    zone = value.tzinfo.key if isinstance(value.tzinfo, zoneinfo.ZoneInfo) else None
    return [value.isoformat(), zone, value.fold]


def _decode_datetime(data: list[Any]) -> datetime.datetime:
    value = datetime.datetime.fromisoformat(data[0]).replace(fold=data[2])
    return value.replace(tzinfo=zoneinfo.ZoneInfo(data[1])) if data[1] else value


def _encode_bytes(value: bytes | bytearray) -> str | np.ndarray[Any, Any]:
    return (
        base64.b64encode(value).decode() if len(value) < 4096 else np.frombuffer(bytearray(value), np.uint8)
    )


def _decode_bytes(data: str | np.ndarray[Any, Any]) -> bytes:
    return base64.b64decode(data) if isinstance(data, str) else data.tobytes()


def describe_dtype(dtype: np.dtype[Any]) -> Any:
    if dtype.hasobject:
        raise TypeError("an array of Python objects would need pickle; use a list")
    description = np.lib.format.dtype_to_descr(dtype)
    if np.lib.format.descr_to_dtype(description) != dtype:
        raise TypeError(f"numpy could not make the dtype {dtype} again; view it as a built-in one")
    return description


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
    return np.frombuffer(bytearray(memoryview(data[1])), dtype)[0] if dtype.itemsize else dtype.type()


# Only floats that JSON lacks get here, and a NaN has a sign and a payload.
_add(
    "float",
    float,
    lambda x: struct.pack(">d", x).hex(),
    lambda text: struct.unpack(">d", bytes.fromhex(text))[0],
)
_add("int", int, hex, lambda text: int(text, 16))
_add("complex", complex, lambda z: [z.real, z.imag], lambda parts: complex(*parts))
_add("bytes", bytes, _encode_bytes, _decode_bytes)
_add("bytearray", bytearray, _encode_bytes, lambda data: bytearray(_decode_bytes(data)))
_add("set", set, list, set)
_add("frozenset", frozenset, list, frozenset)
_add("range", range, lambda r: [r.start, r.stop, r.step], lambda parts: range(*parts))
_add("slice", slice, lambda s: [s.start, s.stop, s.step], lambda parts: slice(*parts))
_add("deque", collections.deque, list, collections.deque, traits=lambda d: [d.maxlen], is_container=True)
_add("counter", collections.Counter, dict, collections.Counter, is_container=True)
_add(
    "defaultdict",
    collections.defaultdict,
    dict,
    lambda items, factory: collections.defaultdict(factory and _FACTORIES[factory], items),
    traits=_factory_name,
    is_container=True,
)
_add(
    "namedtuple",
    None,
    lambda t: dict(zip(t._fields, t, strict=True)),
    _decode_namedtuple,
    traits=lambda t: _path_of(type(t)),
    is_container=True,
)
_add("enum", None, _encode_enum, _decode_enum)
_add("namespace", argparse.Namespace, vars, lambda d: argparse.Namespace(**d), is_container=True)
_add("simple namespace", types.SimpleNamespace, vars, lambda d: types.SimpleNamespace(**d), is_container=True)
_add("path", pathlib.PosixPath, str, pathlib.PosixPath)
_add("pure path", pathlib.PurePosixPath, str, pathlib.PurePosixPath)
_add("decimal", decimal.Decimal, str, decimal.Decimal)
_add(
    "fraction",
    fractions.Fraction,
    lambda f: [f.numerator, f.denominator],
    lambda parts: fractions.Fraction(parts[0], int(parts[1])),
)
_add("uuid", uuid.UUID, str, uuid.UUID)
_add("datetime", datetime.datetime, _encode_datetime, _decode_datetime)
_add("time", datetime.time, datetime.time.isoformat, datetime.time.fromisoformat)
_add("date", datetime.date, datetime.date.isoformat, datetime.date.fromisoformat)
_add(
    "timedelta",
    datetime.timedelta,
    lambda t: [t.days, t.seconds, t.microseconds],
    lambda parts: datetime.timedelta(*parts),
)
_add("numpy scalar", None, lambda s: [describe_dtype(s.dtype), s.tobytes()], _decode_scalar)
_add("numpy dtype", None, describe_dtype, numpy_dtype)
_add("dtype", torch.dtype, dtype_name, torch_dtype)
_add("device", torch.device, str, torch.device)
_add("size", torch.Size, list, torch.Size)
_add("version", torch.torch_version.TorchVersion, str, torch.torch_version.TorchVersion)
