"""A storage writer and a storage reader for torch.distributed.checkpoint (DCP).

Both handle the state dict as a whole and ignore DCP's plans. Its tensors are therefore copied only once, by
the engine, and the result is an ordinary tierctl checkpoint.
"""

import io
import os
import re
from collections.abc import Iterable, Mapping
from functools import partial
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
from tierctl.engine.state.flatten.tree import join
from tierctl.errors import Mismatch, NotFound, UsageError
from tierctl.policies.planning.lineage import LATEST, Name

__all__ = ["Reader", "Writer"]


class _DcpStubs:
    """Stubs for the methods that DCP requires of both a writer and a reader, and tierctl does not need."""

    def prepare_global_plan(self, plans: list[Any]) -> list[Any]:
        return plans

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return False


class Writer(_DcpStubs, StorageWriter, AsyncStager):
    """Saves one checkpoint for `dcp.save` or `dcp.async_save`, which finish once it is sealed on `tier`.

    `tier` defaults to the first tier. `replicated` names the paths whose plain tensors are equal on all
    ranks, as under DDP, so that they are stored only once.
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
        self._save = partial(ckpt.save, step, metrics=metrics, pin=pin)
        self._tier = tier
        self._replicated = Selection(only=replicated or ())
        self._meshes: dict[str, DeviceMesh] = {}

    def stage(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        """Takes the snapshot, and returns an empty state dict for DCP to process in the background."""
        if self.handle:
            raise UsageError(f"this Writer has saved step {self.handle.step}; make one for each save")
        replicas: list[tuple[str, DTensor]] = []
        state = self._with_replicas(_canonical(state_dict), "", replicas)
        self.handle = self._save(annotated(state, self._ckpt, replicas))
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

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        """Does nothing: the Checkpointer is already open."""

    def finish(self, metadata: Metadata, results: list[list[Any]]) -> None:
        """Does nothing: `write_data` has already waited for the seal."""

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        """Ignores `checkpoint_id`, because the step names the checkpoint."""

    def __reduce__(self) -> Any:
        raise UsageError(
            "a tierctl Writer cannot be sent to another process; leave async_checkpointer_type at its "
            "default, since tierctl already copies in a background process"
        )

    def _with_replicas(self, value: Any, path: str, made: list[tuple[str, DTensor]]) -> Any:
        """Wraps the `replicated` tensors in replicated DTensors, and adds those to `made`."""
        if path and not (dist.is_initialized() and self._replicated.touches(path)):
            return value
        if type(value) is dict:
            return {key: self._with_replicas(item, join(path, key), made) for key, item in value.items()}
        if type(value) not in (torch.Tensor, torch.nn.Parameter):
            return value
        if (kind := value.device.type) not in self._meshes:
            assert dist.group.WORLD
            self._meshes[kind] = DeviceMesh.from_group(dist.group.WORLD, kind)
        dtensor = DTensor.from_local(value.detach(), self._meshes[kind], [Replicate()], run_check=False)
        made.append((path, dtensor))
        return dtensor


class Reader(_DcpStubs, StorageReader):
    """Restores a checkpoint for `dcp.load`. Afterwards, `restored` says which one it was."""

    def __init__(self, ckpt: Checkpointer, checkpoint: Name = LATEST, *, skip: Paths = None) -> None:
        self.restored: Restored | None = None
        self._ckpt = ckpt
        self._checkpoint = checkpoint
        self._skip = list(skip) if isinstance(skip, Iterable) and not isinstance(skip, str) else skip

    def read_metadata(self, *args: Any) -> Metadata:
        """Returns metadata that fits any state dict, since the checkpoint is chosen only when it is read."""
        return Metadata(_AnyKey())

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        _require_default(planner, DefaultLoadPlanner, "resolve_tensor", "commit_tensor", "load_bytes")
        assert isinstance(planner, DefaultLoadPlanner)
        if planner.allow_partial_load:
            raise UsageError(
                "allow_partial_load is not supported; name what to leave out with Reader(ckpt, skip=[...])"
            )
        live = planner.original_state_dict
        if not (paths := _leaves(state := _canonical(live), "")):
            raise UsageError("the state dict is empty; tierctl.load reads a checkpoint without a template")
        paths = list(filter(Selection(skip=self._skip).touches, paths))
        self.restored = self._ckpt.restore(state, self._checkpoint, only=paths, skip=self._skip)
        if not self.restored:
            raise NotFound(f'the run "{self._ckpt.policy.run}" is new; check ckpt.has_checkpoint() first')
        _copy_back(live, state, "")
        return _done(None)

    def prepare_local_plan(self, plan: LoadPlan) -> LoadPlan:
        return LoadPlan([])

    def set_up_storage_reader(self, metadata: Metadata, is_coordinator: bool, *args: Any, **kw: Any) -> None:
        """Does nothing: the Checkpointer is already open."""

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        self._checkpoint = self._checkpoint if checkpoint_id is None else str(checkpoint_id)


class _AnyKey(dict[str, Any]):
    """A dict of metadata that claims to have every key."""

    def __contains__(self, key: object) -> bool:
        return True

    def __missing__(self, key: str) -> BytesStorageMetadata:
        return BytesStorageMetadata()


def _canonical(value: Any) -> Any:
    """Turns keys into text, as `dcp.save` does before a writer sees them.

    Optimizer states and tables (dicts of scalars) keep their integer keys.
    """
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
    """Whether all values are scalars, as in a scheduler's milestones."""
    return all(isinstance(item, int | float | str | None) for item in value.values())


def _renumbered(value: Any) -> Any:
    """Turns the keys of a table back into integers if all look like one. `dcp.save` made them text."""
    if type(value) is list:
        return list(map(_renumbered, value))
    if type(value) is not dict:
        return value
    is_numbered = _is_table(value) and all(re.fullmatch("0|-?[1-9][0-9]*", str(key)) for key in value)
    return {int(key) if is_numbered else key: _renumbered(item) for key, item in value.items()}


def _leaves(value: Any, path: str) -> list[str]:
    """The paths to restore: those in the state dict, as in DCP, plus a fresh optimizer's empty state."""
    if type(value) is not dict:
        return [path]
    prefix = f"{path}." if path else ""
    whole = [f"{prefix}state"] if "param_groups" in value and value["state"] == {} else []
    return [*whole, *(leaf for key, item in value.items() for leaf in _leaves(item, f"{prefix}{key}"))]


def _copy_back(live: Any, restored: dict[Any, Any], path: str) -> None:
    """Writes the restored values into `live` under its own keys. Tensors were already filled in place."""
    by_text = {str(key): item for key, item in restored.items()}
    for key, value in list(live.items()):
        inner = f"{path}{key}"
        if isinstance(value, Mapping) and not (value or (key == "state" and "param_groups" in live)):
            continue
        if str(key) not in by_text:
            raise Mismatch(f"the checkpoint has no {inner}; to restore the rest, pass skip=[{inner!r}]")
        if isinstance(value, Mapping) and value and isinstance(by_text[str(key)], dict):
            _copy_back(value, by_text[str(key)], f"{inner}.")
        else:
            live[key] = io.BytesIO(by_text[str(key)]) if isinstance(value, io.BytesIO) else by_text[str(key)]


def _require_default(planner: object, default: type, *methods: str) -> None:
    """Refuses a planner that overrides one of these `methods` of DCP's default planner."""
    if any(getattr(type(planner), name, None) is not getattr(default, name) for name in methods):
        raise UsageError(
            f"{type(planner).__name__} transforms the data, which tierctl does not support; use DCP's "
            "FileSystemWriter inside ckpt.save_dir, and its FileSystemReader inside ckpt.restore_dir"
        )


def _done(result: Any) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_result(result)
    return future
