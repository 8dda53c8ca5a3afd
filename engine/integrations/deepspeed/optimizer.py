"""Presents the state of the torch optimizer inside an engine by parameter name, whatever its partitions."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from tierctl._native import advise_huge_pages
from tierctl.engine.integrations.deepspeed.checks import unsupported
from tierctl.engine.integrations.deepspeed.cpu_adam import is_cpu_adam, replay_bias_correction
from tierctl.engine.integrations.deepspeed.partitions import Partition, Piece
from tierctl.errors import Mismatch
from tierctl.tiers.util.log import log

_ALIKE = {"FusedAdam", "DeepSpeedCPUAdam"}
"""These keep the same state. DeepSpeed chooses between them by whether the optimizer is offloaded."""
_MEMBERS = ("params", "param_names")
_SCALARS = ("mu_product", "eta", "mu")
"""The scalar state of torch's optimizers, which for a scalar parameter has the shape of the moments."""


@dataclass
class _Buffer:
    """A tensor of optimizer state that has a value for each element of a partition."""

    tensor: Tensor
    restored: list[Piece] = field(default_factory=list)
    """The pieces that the restore fills. The rest, such as padding, becomes zero."""

    def zero_the_rest(self) -> Tensor:
        end = 0
        for piece in self.restored:
            if piece.span is None:
                return self.tensor
            self.tensor[end : piece.span.start].zero_()
            end = piece.span.stop
        (self.tensor[end:] if end else self.tensor).zero_()
        return self.tensor


class OptimizerState:
    """The groups and the state of an optimizer. `names` has each parameter's name, by its id."""

    def __init__(self, optimizer: Optimizer, partitions: list[Partition], names: Mapping[int, str]) -> None:
        self._optimizer, self._partitions, self._names = optimizer, partitions, names
        self._kind = type(optimizer).__name__
        self._buffers: list[dict[str, _Buffer]] | None = None
        """For each partition, the tensors that a restore fills. None if it leaves the state out."""

    def state_dict(self) -> dict[str, Any]:
        if not all(isinstance(key, Tensor) for key in self._optimizer.state):
            raise unsupported(f"a {self._kind}, which keeps state that belongs to no parameter")
        groups: list[dict[str, Any]] = [
            _settings_of(g) | {"params": []} for g in self._optimizer.param_groups
        ]
        state: dict[str, dict[str, Any]] = {}
        for partition in self._partitions:
            names = [self._name_of(piece) for piece in partition.pieces]
            groups[partition.group]["params"] += names
            for key, value in self._optimizer.state.get(partition.master, {}).items():
                is_elementwise = _is_elementwise(key, value, partition.master.shape)
                if partition.is_flat and not (is_elementwise or _is_scalar(value)):
                    raise unsupported(f"a {self._kind}, whose {key} cannot be divided among the parameters")
                for name, piece in zip(names, partition.pieces, strict=True):
                    state.setdefault(name, {})[key] = piece.shard(value) if is_elementwise else value
        return {"class": self._kind, "groups": groups, "state": state}

    def template(self, saved: dict[str, Any], wanted: Callable[[str], bool]) -> dict[str, Any]:
        """Returns the Shards to fill. An optimizer that has not stepped yet gets new tensors.

        If the restore selects the state of only some parameters, that of the others starts from zero.
        """
        self._require_same_groups(saved, wanted)
        self._buffers = [] if wanted("state") else None
        if self._buffers is None:
            return {}
        state = {
            name: {key: value for key, value in entries.items() if wanted(f"state.{name}.{key}")}
            for name, entries in saved["state"].items()
        }
        shards: dict[str, dict[str, Any]] = {}
        for partition in self._partitions:
            self._buffers.append(buffers := {})
            for key, dtype in self._elementwise_keys(partition, state).items():
                buffer = buffers[key] = _Buffer(self._tensor_for(partition.master, key, dtype))
                for piece in partition.pieces:
                    if key in state.get(name := self._name_of(piece), ()):
                        shards.setdefault(name, {})[key] = piece.shard(buffer.tensor)
                        buffer.restored.append(piece)
        return {"state": shards}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for group, settings in zip(self._optimizer.param_groups, state.get("groups", ()), strict=False):
            group.update(_settings_of(settings or {}))
        if self._buffers is None:
            return
        for partition, buffers in zip(self._partitions, self._buffers, strict=True):
            values = self._other_values(partition, state.get("state", {}), buffers)
            values |= {key: buffer.zero_the_rest() for key, buffer in buffers.items()}
            self._optimizer.state.pop(partition.master, None)
            if values:
                self._optimizer.state[partition.master] = values
        if is_cpu_adam(self._optimizer):
            replay_bias_correction(self._optimizer)

    def _name_of(self, piece: Piece) -> str:
        return self._names[id(piece.parameter)]

    def _tensor_for(self, master: Tensor, key: str, dtype: torch.dtype) -> Tensor:
        """Returns the live tensor of that entry if it fits, and otherwise a new one."""
        live = self._optimizer.state.get(master, {}).get(key)
        if isinstance(live, Tensor) and (live.shape, live.dtype) == (master.shape, dtype):
            return live
        tensor = torch.empty_like(master, dtype=dtype, requires_grad=False)
        if tensor.is_cpu:
            advise_huge_pages(tensor.data_ptr(), tensor.nbytes)  # Page faults cost more than the copy.
        return tensor

    def _require_same_groups(self, saved: dict[str, Any], wanted: Callable[[str], bool]) -> None:
        if saved["class"] != self._kind and {saved["class"], self._kind} != _ALIKE:
            raise _mismatch(f"the optimizer is {saved['class']} in the checkpoint and {self._kind} here")
        pieces = [(piece, each.group) for each in self._partitions for piece in each.pieces]
        here = {self._name_of(piece): f"group {index}" for piece, index in pieces}
        there = {name: f"group {i}" for i, group in enumerate(saved["groups"]) for name in group["params"]}
        # Frozen parameters do not count, since only ZeRO 0 in fp32 keeps them in their groups.
        trained = [self._name_of(piece) for piece, _ in pieces if piece.parameter.requires_grad]
        for name in (*saved["state"], *trained):
            before, now = there.get(name, "no group"), here.get(name, "no group")
            if before != now and wanted(f"state.{name}"):
                raise _mismatch(f"the optimizer has {name} in {before} in the checkpoint and in {now} here")

    def _elementwise_keys(self, partition: Partition, saved: dict[str, Any]) -> dict[str, torch.dtype]:
        """Returns the dtype of each saved entry that has a value for each element of the partition."""
        dtypes, others = {}, set()
        for piece in partition.pieces:
            name = self._name_of(piece)
            for key, value in saved.get(name, {}).items():
                if _is_elementwise(key, value, piece.shape):
                    dtypes[key] = value.dtype
                elif partition.is_flat and not _is_scalar(value):
                    saved_as = (
                        f"has shape {list(value.shape)}" if isinstance(value, Tensor) else "is no tensor"
                    )
                    here = f"{list(piece.shape)} is needed here"
                    raise _mismatch(f"the {key} of {name} {saved_as} in the checkpoint, and {here}")
                else:
                    others.add(key)
        return {key: dtype for key, dtype in dtypes.items() if key not in others}

    def _other_values(
        self, partition: Partition, state: dict[str, Any], buffers: Mapping[str, _Buffer]
    ) -> dict[str, Any]:
        """Returns the entries that are not elementwise, like the step. A flat buffer has each only once."""
        entries = [state.get(self._name_of(piece), {}) for piece in partition.pieces]
        steps = [float(entry.get("step", 0)) for entry in entries]
        # A count of 0 is no loss: FusedAdam counts only for the last parameter of a group.
        if (fewest := min(filter(None, steps), default=0)) != max(steps):
            log.warning(
                "%s had taken %d optimizer steps, but this ZeRO stage has one count for its group, now %d",
                self._name_of(partition.pieces[steps.index(fewest)]), fewest, max(steps),
            )  # fmt: skip
        group = self._optimizer.param_groups[partition.group]
        is_on_device = group.get("fused") or group.get("capturable")
        values = {key: value for key, value in entries[steps.index(max(steps))].items() if key not in buffers}
        if self._kind in _ALIKE and "step" in values:  # In a source, torch's Adam has a tensor there.
            values["step"] = int(values["step"])
        for key, value in values.items():
            if isinstance(value, Tensor):  # It is copied, since the parameters of a flat buffer shared it.
                stays_on_host = value.is_cpu and not value.ndim and not is_on_device
                values[key] = value.to("cpu" if stays_on_host else partition.master.device, copy=True)
        return values


def _settings_of(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in _MEMBERS}


def _is_elementwise(key: str, value: Any, shape: torch.Size) -> bool:
    is_scalar = key == "step" or (key in _SCALARS and not shape)
    return isinstance(value, Tensor) and value.shape == shape and not is_scalar


def _is_scalar(value: Any) -> bool:
    return value.numel() == 1 if isinstance(value, Tensor) else isinstance(value, int | float | None)


def _mismatch(problem: str) -> Mismatch:
    return Mismatch(f'{problem}; to restore the weights alone, select them, as in only=["model.weights"]')
