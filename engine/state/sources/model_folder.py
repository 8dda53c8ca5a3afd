"""Reads a folder in Hugging Face's layout: a model's weights, and what a Trainer has saved beside them."""

import json
import posixpath
import re
from collections.abc import Collection
from functools import partial
from typing import Any

import numpy as np

from tierctl.engine.state.sources.contents import Contents, Deferred, unreadable_optimizer
from tierctl.engine.state.sources.dcp_folder import read_dcp
from tierctl.engine.state.sources.files import Files
from tierctl.engine.state.sources.safetensors_file import read_safetensors
from tierctl.engine.state.sources.torch_file import read_torch_checkpoint, read_torch_dict
from tierctl.errors import Corrupt
from tierctl.tiers.util.threads import pipeline

INDEX_SUFFIX = ".index.json"
_SHARDED_MODEL, _SHARDED_OPTIMIZER = "pytorch_model_fsdp_0", "optimizer_0"
"""The DCP folders that a Trainer writes under FSDP."""
WEIGHTS = (
    *("model.safetensors", f"model.safetensors{INDEX_SUFFIX}", "pytorch_model.bin"),
    *(f"pytorch_model.bin{INDEX_SUFFIX}", "pytorch_model_fsdp.bin", _SHARDED_MODEL),
)
"""The names that the weights can have, in order of preference."""
_TRAINER_STATE, _ARGUMENTS, _RNG = "trainer_state.json", "training_args.bin", "rng_state.pth"
_OTHER_STATES = {
    "optimizer": ("optimizer.pt", "optimizer.bin", _SHARDED_OPTIMIZER),
    "scheduler": ("scheduler.pt", "scheduler.bin"),
    "scaler": ("scaler.pt",),
}
_OTHER_OPTIMIZER = re.compile(r"^global_step[0-9]+$|optim.*\.(pt|pth|bin)")
"""An optimizer's state in DeepSpeed's folder, or in files for each rank."""


def read_model_folder(files: Files, names: Collection[str], weights: str, share: slice) -> Contents:
    """Reads the folder whose files are `names`, and whose weights are in the file `weights`."""

    def read_state(key: str, name: str) -> Any:
        if name in (_SHARDED_MODEL, _SHARDED_OPTIMIZER):
            entries = read_dcp(files, name, share=share).entries
            return entries.get(key, entries)
        return read_torch_dict(files, name)

    step = _trainer_step(files, names)
    model = Contents(read_state("model", weights), weights) if weights == _SHARDED_MODEL else None
    model = model or read_weights(files, weights)
    entries: dict[str, Any] = {"model": model.entries}
    for key, candidates in _OTHER_STATES.items():
        if name := next((name for name in candidates if name in names), None):
            entries[key] = Deferred(partial(read_state, key, name))
    if "optimizer" not in entries and (other := next(filter(_OTHER_OPTIMIZER.search, names), None)):
        entries["optimizer"] = unreadable_optimizer(files.describe(other))
    elif step is not None and ("optimizer" in entries) != ("scheduler" in entries):  # A Trainer saves both.
        absent = "scheduler" if "optimizer" in entries else "optimizer"
        entries[absent] = Deferred(partial(_refuse_absent, files, absent))
    if step is None:
        return model._replace(entries=entries)
    rng = Deferred(partial(_read_rng, files)) if _RNG in names else None
    return Contents(entries, _TRAINER_STATE, step, rng, is_trainers=True)


def read_weights(files: Files, name: str) -> Contents:
    """Reads a safetensors file, an index, or a file from `torch.save`, whichever its name says."""
    if name.endswith(INDEX_SUFFIX):
        return _read_index(files, name)
    return (read_safetensors if name.endswith(".safetensors") else read_torch_checkpoint)(files, name)


def _read_index(files: Files, name: str) -> Contents:
    shard_of = _read_json(files, name).get("weight_map")
    if not (isinstance(shard_of, dict) and shard_of and {*map(type, shard_of.values())} == {str}):
        raise Corrupt(f'{files.describe(name)} is not an index of weights: it lacks a valid "weight_map"')

    def read_shard(shard: str) -> Contents:
        files.require_listed(shard, name)
        if shard.endswith(INDEX_SUFFIX):
            raise Corrupt(f"{files.describe(name)} names {shard!r}, which is not a file of weights")
        return read_weights(files, shard)

    names = sorted({*shard_of.values()})
    shards = dict(zip(names, pipeline(read_shard, names, files.parallelism), strict=True))
    for key, shard in shard_of.items():
        if key not in shards[shard].entries:
            raise Corrupt(f"{files.describe(shard)} lacks {key!r}, although {name} says that it is there")
    entries = {key: shards[shard].entries[key] for key, shard in shard_of.items()}
    return Contents(entries, name, shards[names[0]].step)


def _trainer_step(files: Files, names: Collection[str]) -> int | None:
    """Returns the step of a Trainer's checkpoint, or None for any other folder."""
    if _TRAINER_STATE in names:
        step = _read_json(files, _TRAINER_STATE).get("global_step")
        if type(step) is not int or step < 0:
            raise Corrupt(f'{files.describe(_TRAINER_STATE)} lacks a valid "global_step"')
        return step
    is_named_so = re.fullmatch(r"(tmp-)?checkpoint-[0-9]+", posixpath.basename(files.location))
    if _ARGUMENTS in names and (is_named_so or "optimizer.pt" in names):
        problem = f"{files.describe(_TRAINER_STATE)} is absent, and a Trainer writes it last"
        raise Corrupt(f"{problem}, so the checkpoint is incomplete; for the weights alone, name their file")
    return None


def _refuse_absent(files: Files, key: str) -> None:
    problem = f"{files.describe(_OTHER_STATES[key][0])} is absent, so the checkpoint is incomplete"
    raise Corrupt(f"{problem}; to start without the {key}'s state, pass its key in skip=")


def _read_json(files: Files, name: str) -> dict[str, Any]:
    data = files.read(name)
    try:
        content = json.loads(data)
    except (ValueError, RecursionError) as error:
        problem = f"is truncated, or is not JSON: {error}" if data else "is empty"
        raise Corrupt(f"{files.describe(name)} {problem}") from None
    return content if isinstance(content, dict) else {}


def _read_rng(files: Files) -> dict[str, Any]:
    """Returns the generators of a Trainer with one process in the form that `tierctl.RNG` has for them."""
    saved = read_torch_dict(files, _RNG)
    try:
        version, words, gauss = saved["python"]
        python = [version, np.array(words, np.uint32), gauss]
        state = {"python": python, "numpy": saved["numpy"], "torch": saved["cpu"]}
    except (LookupError, OverflowError, TypeError, ValueError) as error:
        raise Corrupt(f"{files.describe(_RNG)} is not a Trainer's: {type(error).__name__}: {error}") from None
    if (cuda := saved.get("cuda")) is not None:
        state["cuda"] = cuda if isinstance(cuda, list) else [cuda]
    return state
