"""Detects files whose own headers show that they are incomplete, whichever machine is writing them.

It reads only headers and indexes. A file that it cannot parse counts as complete.
"""

import json
import os
import zipfile
from collections.abc import Collection
from typing import IO

from tierctl.tiers.util.log import ignoring

_MAX_JSON_SIZE = 100_000_000
_UNPARSABLE = (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError)
_TORCH_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt")


def sign_of_truncation(folder: str, names: Collection[str]) -> str | None:
    """Describe the first incomplete file, or return None. `names` are all the files of the folder."""
    for name in names:
        if name.endswith((".safetensors", ".index.json", *_TORCH_SUFFIXES)):
            path = os.path.join(folder, name)
            with ignoring(*_UNPARSABLE, doing=f"reading the header of {path}"), open(path, "rb") as file:
                if name.endswith(".index.json"):
                    shards = json.loads(file.read(_MAX_JSON_SIZE))["weight_map"].values()
                    wanted = {os.path.normpath(os.path.join(os.path.dirname(name), s)) for s in shards}
                    if absent := wanted.difference(names):
                        return f"{name} lists {min(absent)}, which is not there"
                elif _is_short_safetensors(file) if name.endswith(".safetensors") else _is_short_zip(file):
                    return f"{name} is cut short"
    return None


def _is_short_safetensors(file: IO[bytes]) -> bool:
    size, start = os.fstat(file.fileno()).st_size, file.read(9)
    length = int.from_bytes(start[:8], "little")
    if start[8:] != b"{" or length > _MAX_JSON_SIZE:
        return not size
    if size < 8 + length:
        return True
    header = json.loads(b"{" + file.read(length - 1))
    ends = (entry["data_offsets"][1] for key, entry in header.items() if key != "__metadata__")
    return bool(size < 8 + length + max(ends, default=0))


def _is_short_zip(file: IO[bytes]) -> bool:
    """Whether a zip archive, as `torch.save` writes, lacks the directory at its end."""
    return file.read(4) == b"PK\x03\x04" and not zipfile.is_zipfile(file)
