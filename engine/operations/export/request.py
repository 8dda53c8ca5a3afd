"""The options of an export. This module does not import torch, so that bad usage fails at once."""

from dataclasses import dataclass
from enum import Enum

from tierctl.errors import UsageError

SHARD_SIZE = 5 * 10**9
FLOATS = {
    "bfloat16": ("bf16",),
    "float16": ("fp16", "f16", "half"),
    "float32": ("fp32", "f32", "float"),
    "float64": ("fp64", "f64", "double"),
    "float8_e4m3fn": (),
    "float8_e5m2": (),
}
"""The dtypes that can be cast to one another, with their other spellings."""


class Format(str, Enum):
    """The formats that an export can have."""

    safetensors = "safetensors"
    dcp = "dcp"


@dataclass(frozen=True)
class Request:
    """The options of one export."""

    format: Format
    key: str
    """The path to export, or empty for the whole state."""
    dtype: str | None
    shard_size: int
    skip: tuple[str, ...]
    rank: int | None
    strips_prefixes: bool
    tensors_only: bool
    """Whether to write the tensors under their saved names, without the files for `from_pretrained`."""


def parse_dtype(text: str) -> str:
    word = text.strip().lower().removeprefix("torch.")
    for name, spellings in FLOATS.items():
        if word == name or word in spellings:
            return name
    raise UsageError(f'--dtype: "{text}" is not one of {", ".join(FLOATS)}')
