"""Makes a framework's own loader read an imported checkpoint with the allow-list.

Checking the files beforehand is not enough: a loader may open other files, or parse the same ones otherwise.
"""

import dataclasses
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

from tierctl.engine.state.sources.contents import loaded
from tierctl.engine.state.sources.dcp_folder import METADATA, load_metadata, read_dcp
from tierctl.engine.state.sources.files import LocalFiles
from tierctl.engine.state.sources.pickles import ALLOW_LIST, load_torch_file

_WEIGHTS_ONLY = {"TORCH_FORCE_WEIGHTS_ONLY_LOAD": "1", "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD": "0"}
"""With these variables, `torch.load` ignores `weights_only=False`, which DCP passes."""


@contextmanager
def restricted_loading(*paths: Path) -> Iterator[None]:
    """Within the block, `torch.load` and DCP unpickle only what the allow-list has, in every thread.

    `paths` are the files from `torch.save` and the DCP folders that the block needs. Each rank checks them
    first, so that all ranks raise the same error, which names the file.
    """
    from torch.distributed.checkpoint.filesystem import FileSystemReader

    for path in paths:
        if (path / METADATA).exists():
            loaded(read_dcp(LocalFiles(str(path)), share=slice(0)).entries)
        else:
            load_torch_file(path)
    with (
        ALLOW_LIST.in_torch(),
        patch.dict(os.environ, _WEIGHTS_ONLY),
        patch.object(FileSystemReader, "read_metadata", _read_metadata),
    ):
        yield


def _read_metadata(reader: Any) -> Any:
    """Replaces DCP's method. It takes no rank, so DCP does not fall back to a rank's own metadata file."""
    return _with_base_classes(load_metadata(LocalFiles(str(reader.path))))


def _with_base_classes(value: Any) -> Any:
    """Copies the metadata into DCP's own dataclasses, which are never equal to their subclasses."""
    if dataclasses.is_dataclass(value):
        result: Any = object.__new__(type(value).__mro__[1])
        vars(result).update(_with_base_classes(vars(value)))
        return result
    if type(value) is dict:
        return {_with_base_classes(key): _with_base_classes(item) for key, item in value.items()}
    return list(map(_with_base_classes, value)) if type(value) is list else value
