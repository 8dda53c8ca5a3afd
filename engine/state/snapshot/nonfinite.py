"""The bit patterns of NaNs and infinities in each floating dtype, for the copy engine to count."""

from typing import NamedTuple

import torch


class FloatFormat(NamedTuple):
    """Identifies the NaNs and infinities among numbers of `width` bytes.

    A number is non-finite if `bits & mask == pattern`, where `bits` is its 16 highest bits or its only byte.
    The two parts of a complex number count as two numbers.
    """

    width: int
    mask: int
    pattern: int


ALWAYS_FINITE = FloatFormat(0, 0, 0)

_FLOAT64 = FloatFormat(8, 0x7FF0, 0x7FF0)
_FLOAT32 = FloatFormat(4, 0x7F80, 0x7F80)
_FLOAT16 = FloatFormat(2, 0x7C00, 0x7C00)
_BY_NAME = {
    "float64": _FLOAT64,
    "float32": _FLOAT32,
    "float16": _FLOAT16,
    "bfloat16": FloatFormat(2, 0x7F80, 0x7F80),
    "complex128": _FLOAT64,
    "complex64": _FLOAT32,
    "complex32": _FLOAT16,
    "float8_e5m2": FloatFormat(1, 0x7C, 0x7C),
    # The rest have no infinity. In the "fnuz" types, the one NaN takes the place of negative zero.
    "float8_e4m3fn": FloatFormat(1, 0x7F, 0x7F),
    "float8_e4m3fnuz": FloatFormat(1, 0xFF, 0x80),
    "float8_e5m2fnuz": FloatFormat(1, 0xFF, 0x80),
    "float8_e8m0fnu": FloatFormat(1, 0xFF, 0xFF),
    "float4_e2m1fn_x2": ALWAYS_FINITE,
}

FORMATS = {getattr(torch, name): format for name, format in _BY_NAME.items() if hasattr(torch, name)}
