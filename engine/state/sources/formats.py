"""Tells from a path or a URL which format a source has, and reads its contents."""

import os
from typing import NamedTuple

from tierctl.engine.state.sources import dcp_folder, model_folder
from tierctl.engine.state.sources.contents import Contents
from tierctl.engine.state.sources.files import Files, LocalFiles, RemoteFiles, split_query
from tierctl.engine.state.sources.pickles import PICKLE_MAGIC, ZIP_MAGIC
from tierctl.engine.state.sources.safetensors_file import START_SIZE, is_safetensors, read_safetensors
from tierctl.engine.state.sources.torch_file import read_torch_checkpoint
from tierctl.engine.storage.directory import step_stated_in
from tierctl.errors import Corrupt, Error, Missing, NotFound, PolicyError, TierError, UsageError
from tierctl.policies.config.load import load_policy
from tierctl.tiers import layout
from tierctl.tiers.util.log import ignoring
from tierctl.tiers.util.urls import split_last

_POLICY_SUFFIXES = (".yaml", ".yml")
_MAX_POLICY_SIZE = 1 << 20
_WEIGHT_SUFFIXES = (".safetensors", model_folder.INDEX_SUFFIX, ".pt", ".pth", ".ckpt", ".bin", ".tar")
_FORMATS = "a tierctl run, a DCP folder, a Trainer checkpoint, safetensors or a file from torch.save"


class Opened(NamedTuple):
    """A source in another tool's format."""

    files: Files
    name: str
    """The file that was named as the source, or an empty string if the folder was."""
    contents: Contents


def open_foreign(location: str, share: slice) -> Opened | None:
    """Opens a source, or returns None if it is tierctl's own: a policy, a run or one checkpoint's folder.

    `share` selects this rank's part of the checks that the ranks divide among them.
    """
    if not location:  # As from an unset variable. It must not stand for the working directory.
        raise UsageError("the source is an empty string; pass a path, a URL or None")
    if split_query(location)[0].endswith(_POLICY_SUFFIXES):
        return None
    files, name, names = _find_url(location) if "://" in location else _find_path(location)
    if name and (path := files.local_path(name)) and not os.path.isfile(path):
        return None  # Only a policy can come through a pipe.
    if name == dcp_folder.METADATA:
        name, names = "", [name]
    contents = _read_file(files, name) if name else _read_folder(files, names, share)
    return contents and Opened(files, name, contents)


def _find_path(location: str) -> tuple[Files, str, list[str]]:
    """Returns a file's folder and name, or a folder and the names in it."""
    path = os.path.abspath(os.path.expanduser(location))
    folder = LocalFiles(path)
    if folder.call("", lambda: os.path.isdir(path)):
        return folder, "", folder.names()
    files, name = LocalFiles(os.path.dirname(path)), os.path.basename(path)
    try:
        files.size(name)
    except Missing:
        raise NotFound(f"the source {path} does not exist") from None
    return files, name, []


def _find_url(url: str) -> tuple[Files, str, list[str]]:
    """Like `_find_path`. A name's suffix decides only what is tried first: a .ckpt can be a folder too."""
    folder = RemoteFiles(url)
    address, query = split_query(url)
    parent, name = split_last(address)

    def as_folder() -> tuple[Files, str, list[str]] | None:
        return (folder, "", names) if (names := folder.names()) else None

    def as_file() -> tuple[Files, str, list[str]] | None:
        if not parent.partition("://")[2]:
            return None
        files = RemoteFiles(parent + query)
        files.read(name, 0, min(1, files.size(name)))  # A folder may have a size, but has no bytes.
        return files, name, []

    is_named_like_file = name.endswith((*_WEIGHT_SUFFIXES, dcp_folder.METADATA))
    likely, unlikely = (as_file, as_folder) if is_named_like_file else (as_folder, as_file)
    failure: Error = NotFound(f"the source {folder.location} does not exist, or is empty")
    try:
        if found := likely():
            return found
    except TierError as error:
        failure = failure if isinstance(error, Missing) else error
    with ignoring(TierError, doing=f"opening the source {folder.location}"):
        if found := unlikely():
            return found
    raise failure


def _read_file(files: Files, name: str) -> Contents | None:
    if name.endswith(dcp_folder.DATA_SUFFIX):
        raise NotFound(f"the source {files.describe(name)} is one file of a DCP checkpoint; name its folder")
    start = files.read(name, 0, min(files.size(name), START_SIZE))
    if is_safetensors(start):
        return read_safetensors(files, name)
    if start.startswith((ZIP_MAGIC, PICKLE_MAGIC)):
        return read_torch_checkpoint(files, name)
    if name.endswith(_WEIGHT_SUFFIXES):
        return model_folder.read_weights(files, name)
    problem = f"the source {files.describe(name)} is {f'not {_FORMATS}' if start else 'empty'}"
    if not (start and (path := files.local_path(name)) and files.size(name) <= _MAX_POLICY_SIZE):
        raise Corrupt(problem)
    try:
        load_policy(path)  # A policy's file may have any name.
    except PolicyError as error:
        raise PolicyError(f"{problem}; as a policy: {error}") from None
    return None


def _read_folder(files: Files, names: list[str], share: slice) -> Contents | None:
    if dcp_folder.METADATA in names:
        return dcp_folder.read_dcp(files, share=share)
    if any(name.endswith(dcp_folder.DATA_SUFFIX) for name in names):
        problem = f"{files.describe(dcp_folder.METADATA)} is absent, and DCP writes it last"
        raise Corrupt(f"{problem}, so the checkpoint is incomplete")
    if weights := next((name for name in model_folder.WEIGHTS if name in names), None):
        return model_folder.read_model_folder(files, names, weights, share)
    if any(layout.is_id(name) or name in (layout.MARKS, layout.MANIFEST) for name in names):
        return None
    for suffix in (model_folder.INDEX_SUFFIX, ".safetensors"):
        found = [name for name in names if name.endswith(suffix)]
        if shard := next((name for name in found if "-of-" in name), None):
            raise Corrupt(
                f"{files.describe(shard)} is a shard without an index; the checkpoint is incomplete"
            )
        if len(found) == 1:
            return model_folder.read_model_folder(files, names, found[0], share)
    raise _no_checkpoint(files, names)


def _no_checkpoint(files: Files, names: list[str]) -> NotFound:
    if not names:
        return NotFound(f"the source {files.location} is an empty folder")
    steps = {name: step for name in names if (step := step_stated_in(name)) is not None}
    inner = max(steps, key=steps.__getitem__) if steps else None
    inner = inner or next((name for name in names if name.endswith((".safetensors", ".ckpt"))), None)
    advice = (
        f"name one checkpoint in it, such as {inner!r}" if inner else "it has no weights under a usual name"
    )
    return NotFound(f"the source {files.location} is not {_FORMATS}; {advice}")
