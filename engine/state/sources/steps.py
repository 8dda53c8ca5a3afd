"""Finds the step at which a source was saved."""

import posixpath
import re
from typing import Any

from tierctl.engine.state.shards.boxes import Box
from tierctl.engine.state.sources.contents import Deferred, SourceTensor
from tierctl.engine.state.sources.files import Files
from tierctl.engine.state.sources.formats import Opened
from tierctl.engine.state.sources.pairing import is_wrapper
from tierctl.engine.state.sources.reading import read_box
from tierctl.engine.storage.directory import step_stated_in

STEP_KEYS = ("global_step", "global_steps", "step", "iteration", "iter_num", "iter")
_STEP_FOLDER = re.compile(r"(global_?)?(step|iter|checkpoint|ckpt)[-_=]?[0-9]+", re.I)
"""The name of a folder that holds one checkpoint. A run's folder may have its length in its name."""


def step_of(opened: Opened) -> int | None:
    """Returns the step that the source states in its content, or else in its name."""
    files, name, contents = opened
    folder = posixpath.basename(files.location)
    step = contents.step if contents.step is not None else _step_in(files, contents.entries)
    if step is None:
        step = step_stated_in(name or folder)
    if step is None and _STEP_FOLDER.fullmatch(folder):
        step = step_stated_in(folder)
    return step


def _step_in(files: Files, entries: dict[Any, Any]) -> int | None:
    for value in (entries[key] for key in STEP_KEYS if key in entries):
        value = value.load() if isinstance(value, Deferred) else value
        if isinstance(value, SourceTensor) and value.shape in ((), (1,)):
            value = read_box(files, value, Box.whole(value.shape)).item()
        if hasattr(value, "__index__") and not isinstance(value, bool) and value >= 0:
            return int(value)
    inner = (
        v for k, v in entries.items() if isinstance(v, dict) and (k == "train_state" or is_wrapper(k, v))
    )
    return next((step for each in inner if (step := _step_in(files, each)) is not None), None)
