"""Converters between values that JSON cannot represent and plain data. Their names are stored in records."""

import argparse
import base64
import dataclasses
import decimal
import enum
import io
import pathlib
import struct
import sys
import types
import uuid
import zoneinfo
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from collections.abc import Callable
from datetime import date, datetime, time, timedelta
from fractions import Fraction
from functools import cache, partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from tierctl.engine.state.flatten.state_adapters import ByKey
from tierctl.errors import UsageError
from tierctl.tiers.format.shards import BY_KEY

T = TypeVar("T")


class Converter(NamedTuple):
    """Encodes values of one type as simpler data, and decodes them again."""

    name: str
    encode: Callable[[Any], Any]
    decode: Callable[..., Any]
    """Takes the result of `encode`, followed by the traits."""
    traits: Callable[[Any], list[Any]] = lambda _: []
    """Returns JSON that describes a value apart from its content.

    A restore can check the traits before it reads any tensor.
    """
    is_container: bool = False
    """Whether a value encodes to a dict or list of its own items, which are restored like any others."""


by_name: dict[str, Converter] = {}
_by_type: dict[type, Converter] = {}
_FUNDAMENTAL = {
    *(type(None), bool, int, float, str, list, tuple, dict, OrderedDict),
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
    if dataclasses.is_dataclass(kind := type(value)) and kind.__new__ is object.__new__:
        return by_name["dataclass"]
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


def loaded_class(path: list[str], base: type) -> Any:
    """Returns the subclass of `base` with that module and name, or None.

    It looks only in modules that are imported already, since stored bytes must never cause an import.
    """
    found: Any = sys.modules.get(path[0])
    for name in path[1].split("."):
        found = getattr(found, "__dict__", {}).get(name)
    return found if isinstance(found, type) and issubclass(found, base) else None


def _encode_enum(member: enum.Enum) -> list[Any]:
    path = _path_of(type(member))
    if loaded_class(path, enum.Enum) is None:
        raise TypeError(f"a restore could not find the enum {'.'.join(path)}; define it outside any function")
    return [path, member.value]


def _decode_enum(data: list[Any]) -> enum.Enum:
    kind = loaded_class(data[0], enum.Enum)
    if kind is None:
        raise LookupError(f"the enum {'.'.join(data[0])} is not imported")
    return kind(data[1])  # type: ignore[no-any-return]


def _encode_namedtuple(value: Any) -> dict[str, Any]:
    return dict(zip(value._fields, value, strict=True))


def _decode_namedtuple(items: dict[str, Any], *path: str) -> Any:
    """Rebuilds a named tuple. If its class is not imported or has other fields, a new class is made."""
    kind = loaded_class(list(path), tuple)
    if kind is None or list(getattr(kind, "_fields", ())) != list(items):
        make: Any = namedtuple
        kind = make(path[1].rpartition(".")[2], items, rename=True)
    return tuple.__new__(kind, items.values())


def attributes_of(instance: Any) -> dict[str, Any]:
    """Returns a dataclass instance's fields, and any other attributes that it has been given."""
    names = (field.name for field in dataclasses.fields(instance))
    return {name: getattr(instance, name) for name in names if hasattr(instance, name)} | getattr(
        instance, "__dict__", {}
    )


def with_attributes(instance: T, attributes: dict[str, Any]) -> T:
    """Sets attributes, also of a frozen dataclass."""
    for name, value in attributes.items():
        object.__setattr__(instance, name, value)
    return instance


def loaded_dataclass(*path: Any) -> Any:
    kind = loaded_class(list(path), object) if list(map(type, path)) == [str, str] else None
    return kind if kind and dataclasses.is_dataclass(kind) else None


def _decode_dataclass(attributes: dict[str, Any], *path: str) -> Any:
    """Rebuilds an instance without calling its code. If its class is not imported, it becomes a namespace."""
    kind = loaded_dataclass(*path)
    return with_attributes(object.__new__(kind) if kind else types.SimpleNamespace(), attributes)


def _decode_stream(data: list[Any]) -> io.BytesIO:
    stream = io.BytesIO(data[0])
    stream.seek(data[1])
    return stream


_FACTORIES = {kind.__name__: kind for kind in (list, dict, set, int, float, str, bool, tuple, Counter, deque)}


def _factory_name(value: defaultdict[Any, Any]) -> list[Any]:
    factory = value.default_factory
    if factory is not None and factory not in _FACTORIES.values():
        raise TypeError("its default factory is not a built-in type; save dict(...) of it")
    return [factory and factory.__name__]


def _decode_defaultdict(items: dict[Any, Any], factory: str | None) -> defaultdict[Any, Any]:
    return defaultdict(_FACTORIES[factory] if factory else None, items)


def _encode_datetime(value: datetime) -> list[Any]:
    zone = value.tzinfo.key if isinstance(value.tzinfo, zoneinfo.ZoneInfo) else None
    return [value.isoformat(), zone, value.fold]


def _decode_datetime(data: list[Any]) -> datetime:
    value = datetime.fromisoformat(data[0]).replace(fold=data[2])
    return value.replace(tzinfo=zoneinfo.ZoneInfo(data[1])) if data[1] else value


def _encode_bytes(value: bytes | bytearray) -> str | np.ndarray[Any, Any]:
    if len(value) < 4096:
        return base64.b64encode(value).decode()
    return np.frombuffer(bytearray(value), np.uint8)


def _decode_bytes(data: str | np.ndarray[Any, Any]) -> bytes:
    return base64.b64decode(data) if isinstance(data, str) else data.tobytes()


def describe_dtype(dtype: np.dtype[Any]) -> Any:
    """Returns a numpy dtype as plain data, which `numpy_dtype` decodes."""
    if dtype.hasobject:
        raise TypeError("an array of Python objects would need pickle; use a list")
    description = np.lib.format.dtype_to_descr(dtype)
    if np.lib.format.descr_to_dtype(description) != dtype:
        raise TypeError(f"numpy could not recreate the dtype {dtype} on restore; view it as a built-in one")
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


@cache
def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _decode_scalar(data: list[Any]) -> Any:
    dtype = numpy_dtype(data[0])
    return np.frombuffer(bytearray(memoryview(data[1])), dtype)[0] if dtype.itemsize else dtype.type()


# Only NaNs and infinities get here. They are stored as bits, which keeps a NaN's sign and payload.
_DOUBLE = struct.Struct(">d")
_add("float", float, lambda x: _DOUBLE.pack(x).hex(), lambda text: _DOUBLE.unpack(bytes.fromhex(text))[0])
_add("int", int, hex, lambda text: int(text, 16))
_add("complex", complex, lambda z: [z.real, z.imag], lambda parts: complex(*parts))
_add("bytes", bytes, _encode_bytes, _decode_bytes)
_add("bytearray", bytearray, _encode_bytes, lambda data: bytearray(_decode_bytes(data)))
_add("bytes stream", io.BytesIO, lambda stream: [stream.getvalue(), stream.tell()], _decode_stream)
_add("set", set, list, set)
_add("frozenset", frozenset, list, frozenset)
_add("range", range, lambda r: [r.start, r.stop, r.step], lambda parts: range(*parts))
_add("slice", slice, lambda s: [s.start, s.stop, s.step], lambda parts: slice(*parts))
_add("enum", None, _encode_enum, _decode_enum)
_add("path", pathlib.PosixPath, str, pathlib.PosixPath)
_add("pure path", pathlib.PurePosixPath, str, pathlib.PurePosixPath)
_add("decimal", decimal.Decimal, str, decimal.Decimal)
_add("fraction", Fraction, lambda f: [f.numerator, f.denominator], lambda f: Fraction(f[0], int(f[1])))
_add("uuid", uuid.UUID, str, uuid.UUID)
_add("datetime", datetime, _encode_datetime, _decode_datetime)
_add("time", time, time.isoformat, time.fromisoformat)
_add("date", date, date.isoformat, date.fromisoformat)
_add("timedelta", timedelta, lambda t: [t.days, t.seconds, t.microseconds], lambda parts: timedelta(*parts))
_add("numpy scalar", None, lambda s: [describe_dtype(s.dtype), s.tobytes()], _decode_scalar)
_add("numpy dtype", None, describe_dtype, numpy_dtype)
_add("dtype", torch.dtype, dtype_name, torch_dtype)
_add("device", torch.device, str, torch.device)
_add("size", torch.Size, list, torch.Size)
_add("version", torch.torch_version.TorchVersion, str, torch.torch_version.TorchVersion)

_add_container = partial(_add, is_container=True)
_add_container(BY_KEY, ByKey, dict, dict)
_add_container("deque", deque, list, deque, traits=lambda d: [d.maxlen])
_add_container("counter", Counter, dict, Counter)
_add_container("defaultdict", defaultdict, dict, _decode_defaultdict, traits=_factory_name)
_add_container("namedtuple", None, _encode_namedtuple, _decode_namedtuple, traits=lambda t: _path_of(type(t)))
_add_container("dataclass", None, attributes_of, _decode_dataclass, traits=lambda d: _path_of(type(d)))
_add_container("namespace", argparse.Namespace, vars, lambda d: argparse.Namespace(**d))
_add_container("simple namespace", types.SimpleNamespace, vars, lambda d: types.SimpleNamespace(**d))
