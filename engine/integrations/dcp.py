"""A storage writer and reader for torch.distributed.checkpoint.

They take the state dict as a whole, so its tensors are copied once, by the engine, and the result
is a checkpoint like any other. DCP's plans go unused.
"""

import io
import os
import re
from collections.abc import Iterable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.checkpoint._nested_dict import unflatten_state_dict
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner, DefaultSavePlanner
from torch.distributed.checkpoint.metadata import BytesStorageMetadata, Metadata
from torch.distributed.checkpoint.planner import LoadPlan, LoadPlanner, SavePlan, SavePlanner
from torch.distributed.checkpoint.staging import AsyncStager
from torch.distributed.checkpoint.storage import StorageReader, StorageWriter
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate
from torch.futures import Future

from tierctl.engine.api.checkpointer import Checkpointer
from tierctl.engine.api.handle import Handle
from tierctl.engine.integrations.dcp_parameters import annotated
from tierctl.engine.load.loader import Restored
from tierctl.engine.state.flatten.selection import Paths, Selection
from tierctl.errors import Mismatch, NotFound, UsageError
from tierctl.policies.planning.lineage import LATEST, Name

__all__ = ["Reader", "Writer"]

_WITH_A_FOLDER = (
    "give DCP's own FileSystemWriter the folder of ckpt.save_dir, and its reader that of restore_dir"
)


class Writer(StorageWriter, AsyncStager):
    """For one `dcp.save` or `dcp.async_save`, which is done once the checkpoint is sealed on `tier`.

    By default that is the first tier. `replicated` are paths whose plain tensors are equal on all
    ranks, as under DDP, and need be stored only once.
    """

    _synchronize_after_execute = False

    def __init__(
        self,
        ckpt: Checkpointer,
        step: int,
        metrics: Mapping[str, Any] | None = None,
        pin: str | None = None,
        *,
        tier: str | None = None,
        replicated: Paths = (),
    ) -> None:
        if tier is not None and tier not in (known.name for known in ckpt.policy.training_tiers):
            raise UsageError(f'the policy has no tier "{tier}" that training can reach')
        self.handle: Handle | None = None
        self._ckpt = ckpt
        self._facts = step, metrics, pin
        self._tier = tier
        self._replicated = Selection(only=replicated or ())
        self._meshes: dict[str, DeviceMesh] = {}
        self._made: list[tuple[str, DTensor]] = []
        """The DTensors that stand for `replicated` tensors, with their paths."""

    def stage(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        """The snapshot. What DCP goes on with in the background is empty."""
        if self.handle:
            raise UsageError(f"this Writer has saved step {self.handle.step}; make one for each save")
        step, metrics, pin = self._facts
        state = annotated(self._marked(_canonical(state_dict), ""), self._ckpt, self._made)
        self._made = []
        self.handle = self._ckpt.save(step, state, metrics, pin)
        return {}

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[list[Any]]:
        _require_default(planner, DefaultSavePlanner, "resolve_data", "lookup_object", "transform_object")
        assert isinstance(planner, DefaultSavePlanner)
        if planner.state_dict or not self.handle:
            flat, paths = planner.state_dict, planner.mappings
            self.stage(_renumbered(unflatten_state_dict(flat, paths)) if planner.flatten_state_dict else flat)
        assert self.handle
        self.handle.wait(self._tier or self.handle.committed().tier)
        return _done([])

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        return SavePlan([], planner_data={})

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        return plans

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        return

    def finish(self, metadata: Metadata, results: list[list[Any]]) -> None:
        return

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        """The step names the checkpoint."""

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return False

    def __reduce__(self) -> Any:
        raise UsageError(
            "a tierctl Writer cannot go to another process, and need not: the mover is one. "
            "Leave async_checkpointer_type as it is"
        )

    def _marked(self, value: Any, path: str) -> Any:
        """With the `replicated` tensors as DTensors that say so."""
        if path and not (dist.is_initialized() and self._replicated.touches(path)):
            return value
        if type(value) is dict:
            return {key: self._marked(item, f"{path}.{key}".lstrip(".")) for key, item in value.items()}
        if type(value) not in (torch.Tensor, torch.nn.Parameter):
            return value
        if (kind := value.device.type) not in self._meshes:
            assert dist.group.WORLD
            self._meshes[kind] = DeviceMesh.from_group(dist.group.WORLD, kind)
        dtensor = DTensor.from_local(value.detach(), self._meshes[kind], [Replicate()], run_check=False)
        self._made.append((path, dtensor))
        return dtensor


class Reader(StorageReader):
    """For `dcp.load`. Afterwards `restored` tells what was loaded."""

    def __init__(self, ckpt: Checkpointer, checkpoint: Name = LATEST, *, skip: Paths = None) -> None:
        self.restored: Restored | None = None
        self._ckpt = ckpt
        self._checkpoint = checkpoint
        self._skip = list(skip) if isinstance(skip, Iterable) and not isinstance(skip, str) else skip

    def read_metadata(self, *args: Any) -> Metadata:
        """Which checkpoint it is to be is known only once it has been read, so this fits any state dict."""
        return Metadata(_AnyKey())

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        _require_default(planner, DefaultLoadPlanner, "resolve_tensor", "commit_tensor", "load_bytes")
        assert isinstance(planner, DefaultLoadPlanner)
        if planner.allow_partial_load:
            raise UsageError(
                "in place of allow_partial_load, name what to leave out: Reader(ckpt, skip=[...])"
            )
        live = planner.original_state_dict
        if not (paths := _leaves(state := _canonical(live), "")):
            raise UsageError("the state dict is empty; tierctl.load reads a checkpoint without a template")
        paths = list(filter(Selection(skip=self._skip).touches, paths))
        self.restored = self._ckpt.restore(state, self._checkpoint, only=paths, skip=self._skip)
        if not self.restored:
            raise NotFound(f'the run "{self._ckpt.policy.run}" is new; ask ckpt.has_checkpoint() first')
        _take_over(live, state, "")
        return _done(None)

    def prepare_local_plan(self, plan: LoadPlan) -> LoadPlan:
        return LoadPlan([])

    def prepare_global_plan(self, plans: list[LoadPlan]) -> list[LoadPlan]:
        return plans

    def set_up_storage_reader(
        self, metadata: Metadata, is_coordinator: bool, *args: Any, **kwargs: Any
    ) -> None:
        return

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        self._checkpoint = self._checkpoint if checkpoint_id is None else str(checkpoint_id)

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return False


class _AnyKey(dict[str, Any]):
    def __contains__(self, key: object) -> bool:
        return True

    def __missing__(self, key: str) -> BytesStorageMetadata:
        return BytesStorageMetadata()


def _canonical(value: Any) -> Any:
    """With text for keys, as `dcp.save` shows them to a writer; but optimizers and tables keep numbers."""
    if type(value) is list:
        return list(map(_canonical, value))
    if isinstance(value, io.BytesIO):
        return value.getvalue()
    if not isinstance(value, Mapping):
        return value
    if _is_table(value) and all(type(key) is int for key in value):
        return dict(value)
    found = {str(key): _canonical(item) for key, item in value.items()}
    if "param_groups" in found and isinstance(state := found.setdefault("state", {}), dict):
        found["state"] = {int(key) if key.isdecimal() else key: item for key, item in state.items()}
    return found


def _is_table(value: Mapping[Any, Any]) -> bool:
    """Such as a scheduler's milestones."""
    return all(isinstance(item, int | float | str | None) for item in value.values())


def _renumbered(value: Any) -> Any:
    """`dcp.save` has turned every key into text. Those of a table that all read as numbers were numbers."""
    if type(value) is list:
        return list(map(_renumbered, value))
    if type(value) is not dict:
        return value
    is_numbered = _is_table(value) and all(re.fullmatch("0|-?[1-9][0-9]*", str(key)) for key in value)
    return {int(key) if is_numbered else key: _renumbered(item) for key, item in value.items()}


def _leaves(value: Any, path: str) -> list[str]:
    """DCP loads what the state dict has, and no more. But a fresh optimizer's empty state is to be filled."""
    if type(value) is not dict:
        return [path]
    prefix = f"{path}." if path else ""
    whole = [f"{prefix}state"] if "param_groups" in value and value["state"] == {} else []
    return [*whole, *(leaf for key, item in value.items() for leaf in _leaves(item, f"{prefix}{key}"))]


def _take_over(live: Any, restored: dict[Any, Any], path: str) -> None:
    """Tensors have been filled in place; the rest goes back under the caller's own keys."""
    by_text = {str(key): item for key, item in restored.items()}
    for key, value in list(live.items()):
        inner = f"{path}{key}"
        if isinstance(value, Mapping) and not (value or (key == "state" and "param_groups" in live)):
            continue
        if str(key) not in by_text:
            raise Mismatch(f"the checkpoint has no {inner}; to go on without, pass skip=[{inner!r}]")
        if isinstance(value, Mapping) and value and isinstance(by_text[str(key)], dict):
            _take_over(value, by_text[str(key)], f"{inner}.")
        else:
            live[key] = io.BytesIO(by_text[str(key)]) if isinstance(value, io.BytesIO) else by_text[str(key)]


def _require_default(planner: object, default: type, *methods: str) -> None:
    if any(getattr(type(planner), name, None) is not getattr(default, name) for name in methods):
        raise UsageError(
            f"{type(planner).__name__} changes the data, which tierctl cannot follow; {_WITH_A_FOLDER}"
        )


def _done(result: Any) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_result(result)
    return future
