"""Finds the step at which a source was saved."""

import os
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
    step = contents.step if contents.step is not None else _step_in(files, contents.entries)
    if step is None:
        step = _step_named(files.location, name)
    if step is None and (path := files.local_path(name)):  # It may be a link such as "latest".
        target = os.path.realpath(path)
        step = _step_named(*os.path.split(target)) if name else _step_named(target, "")
    return step


def _step_named(location: str, name: str) -> int | None:
    folder = posixpath.basename(location)
    step = step_stated_in(name or folder)
    return step_stated_in(folder) if step is None and _STEP_FOLDER.fullmatch(folder) else step


def _step_in(files: Files, entries: dict[Any, Any]) -> int | None:
    for value in (entries[key] for key in STEP_KEYS if key in entries):
        value = value.load() if isinstance(value, Deferred) else value
        if isinstance(value, SourceTensor) and value.shape in ((), (1,)):
            value = read_box(files, value, Box.whole(value.shape)).item()
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        if hasattr(value, "__index__") and not isinstance(value, bool) and value >= 0:
            return int(value)
    inner = (
        v for k, v in entries.items() if isinstance(v, dict) and (k == "train_state" or is_wrapper(k, v))
    )
    return next((step for each in inner if (step := _step_in(files, each)) is not None), None)
