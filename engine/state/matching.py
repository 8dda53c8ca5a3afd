"""Matches a saved tree with a live state. Nothing changes until all of it is known to fit."""

from collections import OrderedDict
from collections.abc import Callable, Mapping, MutableMapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from tierctl.engine.state import converters
from tierctl.engine.state.loading import load_optimizer, without_wrappers
from tierctl.engine.state.part import Stored
from tierctl.engine.state.rng import RNG
from tierctl.engine.state.selection import Selection
from tierctl.engine.state.targets import Targets
from tierctl.engine.state.tree import Node, array_bytes, as_stateful, is_dense, join, parameters_of
from tierctl.errors import Mismatch

Build = Callable[[], Any]
"""Called once the tensors are read: loads what must be loaded, and gives the restored value."""

_ABSENT: Any = object()


@dataclass(frozen=True)
class _Context:
    owned: bool = True
    """The live values are the caller's own, as against what some object's `state_dict` handed out."""
    strict: bool = True
    """A live tensor must receive its saved one, and every live tensor and object must have one."""
    device: torch.device | None = None
    like: Tensor | None = None


_LENIENT = _Context(owned=False, strict=False)


def _tag(node: Node) -> str | None:
    return node[0] if isinstance(node, list) else None


def _unwrapped(node: Node) -> Node:
    return node[1] if _tag(node) in ("object", "optimizer") else node


class Matcher:
    def __init__(self, table: list[Stored], targets: Targets, selection: Selection) -> None:
        self._table = table
        self._targets = targets
        self._selection = selection
        self._reused: set[int] = set()
        self._last: list[Build] = []
        self._has_offloading = not all(stored.on_host for stored in table)

    def into(self, tree: Node, state: MutableMapping[Any, Any]) -> Build:
        """What the checkpoint has beyond the keys of `state` is left out, unless `only` names it."""
        saved = self._entries(tree)
        keys = [key for key in {**saved, **state} if self._selection.touches(str(key))]
        self._require_saved([key for key in keys if key not in saved], "")
        chosen = [key for key in keys if key in state or self._selection.names(str(key))]
        builds = {
            key: self.match(saved[key], state.get(key, _ABSENT), str(key), _Context()) for key in chosen
        }
        self._selection.require_all_used()

        def build() -> None:
            for key, value in [(key, build()) for key, build in builds.items()]:
                if state.get(key, _ABSENT) is not value:
                    state[key] = value
            for load in self._last:  # Loading a data loader may draw random numbers.
                load()

        return build

    def alone(self, tree: Node) -> Build:
        build = self.match(tree, _ABSENT, "", _LENIENT)
        self._selection.require_all_used()
        return build

    def match(self, node: Node, live: Any, path: str, context: _Context) -> Build:
        tag = _tag(node)
        if tag in ("tensor", "parameter") and (live is _ABSENT or isinstance(live, Tensor)):
            return self._tensor(node, live, path, context)
        if (stateful := as_stateful(live)) is not None:
            return self._object(node, live, stateful, path)
        if isinstance(live, torch.nn.Parameter) and tag != "custom":
            raise Mismatch(f"{path} is a parameter here, but no tensor in the checkpoint")
        if tag is None:
            return lambda: node
        if tag in ("tensor", "parameter"):
            return self._tensor(node, _ABSENT, path, context)
        if tag in ("object", "optimizer"):
            return self.match(node[1], live, path, context)
        if tag == "array":
            return self._array(node, live, context)
        if tag == "custom":
            return self._converted(node, live, path, context)
        if tag in ("list", "tuple"):
            return self._sequence(node, live, path, context)
        if tag in ("dict", "ordered"):
            return self._mapping(node, live, path, context)
        raise ValueError(f"unknown node {tag!r}")

    def _plain(self, node: Node) -> Any:
        return node if _tag(node) is None else Matcher([], self._targets, Selection()).alone(node)()

    def _entries(self, node: Node) -> dict[Any, Node]:
        return dict(zip(map(self._plain, node[1]), node[2], strict=True))

    def _require_saved(self, absent: list[Any], path: str) -> None:
        if absent:
            names = [join(path, key) for key in absent]
            raise Mismatch(f"the checkpoint has no {_some(names)}; to go on without, pass skip={names[:3]!r}")

    def _tensor(self, node: Node, live: Any, path: str, context: _Context) -> Build:
        stored = self._table[node[1]]
        if context.strict and live is not _ABSENT:
            self._targets.fill(stored, live, path)
            return lambda: live
        device = None if stored.on_host and self._has_offloading else context.device
        tensor = self._targets.provide(stored, None if live is _ABSENT else live, device, context.like)
        if node[0] == "tensor":
            return tensor
        return lambda: tensor() if tensor() is live else torch.nn.Parameter(tensor(), node[2])

    def _array(self, node: Node, live: Any, context: _Context) -> Build:
        stored, dtype, shape = (
            self._table[node[1]],
            converters.numpy_dtype(self._plain(node[2])),
            tuple(node[3]),
        )
        fits = context.owned and isinstance(live, np.ndarray) and (live.dtype, live.shape) == (dtype, shape)
        fits = fits and live.flags.writeable and id(live) not in self._reused
        self._reused.add(id(live))
        in_place = array_bytes(live) if fits and live.flags.c_contiguous else None
        data = self._targets.provide(stored, in_place, torch.device("cpu"))

        def build() -> Any:
            array = data().numpy().view(dtype).reshape(shape) if stored.size else np.empty(shape, dtype)
            if fits and data() is not in_place:
                live[...] = array
            return live if fits else array

        return build

    def _converted(self, node: Node, live: Any, path: str, context: _Context) -> Build:
        converter = converters.by_name.get(node[1])
        if converter is None:
            kind = node[1].removeprefix("user:")
            raise Mismatch(f"{path} is a {kind}; call tierctl.register for that type first, or skip it")
        # What a container of objects or tensors encodes to holds those very objects.
        same_kind = live is not _ABSENT and converters.converter_for(live) is converter
        template, inner = _ABSENT, replace(context, owned=False, strict=False)
        if same_kind and node[1] in ("namedtuple", "namespace", "simple namespace", "defaultdict"):
            template, inner = converter.encode(live), replace(context, owned=False)
        elif same_kind and node[1].startswith("user:"):
            with suppress(Exception):  # A placeholder need not be complete.
                template = converter.encode(live)
        encoded = self.match(node[2], template, path, inner)

        def build() -> Any:
            data = encoded()
            try:
                value = converter.decode(data)
            except Exception as error:
                raise Mismatch(f"{path} cannot be rebuilt: {error}") from error
            if context.strict and isinstance(live, Tensor) and not is_dense(live):
                live.detach().copy_(value)
                return live
            return value

        return build

    def _sequence(self, node: Node, live: Any, path: str, context: _Context) -> Build:
        before = dict(enumerate(live)) if isinstance(live, list | tuple) else {}
        if (
            not before
            and self._selection.is_everything
            and not any(isinstance(item, list) for item in node[1])
        ):
            items: Build = lambda: dict(enumerate(node[1]))  # noqa: E731
        else:
            items = self._children(dict(enumerate(node[1])), before, path, context)
        if node[0] == "tuple":
            return lambda: tuple(items().values())
        result = live if self._may_reuse(live, list, context) else []

        def build() -> list[Any]:
            result[:] = items().values()
            return result

        return build

    def _mapping(self, node: Node, live: Any, path: str, context: _Context) -> Build:
        items = self._children(self._entries(node), live if isinstance(live, Mapping) else {}, path, context)
        return self._assemble(
            node, items, live if self._may_reuse(live, _MAPPINGS[node[0]], context) else None
        )

    def _assemble(self, node: Node, items: Build, into: Any = None) -> Build:
        result: Any = _MAPPINGS[node[0]]() if into is None else into
        versions = self._plain(node[3]) if node[0] == "ordered" else None

        def build() -> Any:
            content = items()
            result.clear()
            result.update(content)
            if versions is not None:
                spelt_out = ((part, {"version": v} if type(v) is int else v) for part, v in versions.items())
                result._metadata = OrderedDict(spelt_out)
            return result

        return build

    def _may_reuse(self, live: Any, kind: type, context: _Context) -> bool:
        """The caller may hold on to a container of its own, but could have used one as two placeholders."""
        reusable = context.owned and type(live) is kind and id(live) not in self._reused
        self._reused.add(id(live))
        return reusable

    def _children(
        self,
        saved: dict[Any, Node],
        live: Mapping[Any, Any],
        path: str,
        context: _Context,
        context_of: Callable[[Any], _Context] | None = None,
    ) -> Build:
        """What is not selected keeps its live value."""
        builds: dict[Any, Build] = {}
        surplus = []
        for key in {**saved, **live}:
            inner = join(path, key)
            if not self._selection.touches(inner):
                if key in live:
                    builds[key] = _constant(live[key])
            elif key in saved:
                chosen = context_of(key) if context_of else context
                builds[key] = self.match(saved[key], live.get(key, _ABSENT), inner, chosen)
            elif context.strict and _holds_state(live[key]):
                surplus.append(key)
        self._require_saved(surplus, path)
        return lambda: {key: build() for key, build in builds.items()}

    def _object(self, node: Node, live: Any, stateful: Any, path: str) -> Build:
        inner = _unwrapped(node)
        is_mapping = _tag(inner) in _MAPPINGS
        if not is_mapping and (inner is node or isinstance(live, torch.nn.Module | Optimizer)):
            raise Mismatch(f"{path} is a {type(live).__name__} here, but no such object in the checkpoint")
        load = stateful.load_state_dict
        if isinstance(live, torch.nn.Module):
            state = self._module(inner, live, path)
        elif isinstance(live, Optimizer):
            state = self._optimizer(node, live, path)
            load = lambda saved: load_optimizer(live, saved)  # noqa: E731
        else:
            template = _ABSENT
            with suppress(Exception):  # An object that has not started may have no state to show.
                template = stateful.state_dict()
            state = self.match(inner, template, path, _LENIENT)

        def apply() -> Any:
            saved = state()
            try:
                load(saved)
            except Exception as error:
                raise Mismatch(f"{path} refused its saved state: {type(error).__name__}: {error}") from error
            return live

        if isinstance(live, RNG) or stateful is not live:
            self._last.append(apply)
            return _constant(live)
        return apply

    def _module(self, node: Node, module: torch.nn.Module, path: str) -> Build:
        live, saved = module.state_dict(), self._entries(node)
        renamed = False
        if saved.keys() != live.keys():
            here = {without_wrappers(key): key for key in live}
            translated = {here.get(without_wrappers(key), key): entry for key, entry in saved.items()}
            if (
                renamed := len(here) == len(live)
                and len(translated) == len(saved)
                and translated.keys() != saved.keys()
            ):
                saved = translated
        unexpected = [join(path, key) for key in saved if key not in live]
        if unexpected := list(filter(self._selection.touches, unexpected)):
            raise Mismatch(
                f"the checkpoint has {_some(unexpected)}, which {path} lacks; to go on without, pass skip="
            )
        self._require_saved(
            [k for k in live if k not in saved and self._selection.touches(join(path, k))], path
        )

        def context_of(key: str) -> _Context:
            is_tensor = isinstance(live[key], Tensor) and not key.endswith("_extra_state")
            if is_tensor and is_dense(live[key]) and _tag(saved[key]) not in ("tensor", "parameter"):
                raise Mismatch(f"{join(path, key)} is an ordinary tensor here, but not in the checkpoint")
            return _Context(owned=False) if is_tensor and is_dense(live[key]) else _LENIENT

        state = self._assemble(["ordered", *node[1:3], node[3] if node[0] == "ordered" else None],
                               self._children(saved, live, path, _LENIENT, context_of))  # fmt: skip

        def build() -> Any:
            result = state()
            if renamed or not hasattr(result, "_metadata"):
                result._metadata = getattr(live, "_metadata", None)
            return result

        return build

    def _optimizer(self, node: Node, optimizer: Optimizer, path: str) -> Build:
        """A fresh optimizer has no state to fill, so that is built anew, beside each parameter."""
        saved, live = self._entries(_unwrapped(node)), optimizer.state_dict()
        if not {"state", "param_groups"} <= saved.keys():
            if "param_groups" in live:
                raise Mismatch(f"{path} is an optimizer here, but not in the checkpoint")
            return self.match(_unwrapped(node), live, path, _LENIENT)
        groups = [self._entries(group) for group in saved["param_groups"][1]]
        numbers = [self._plain(group["params"]) for group in groups]
        counts, counts_here = (
            [len(n) for n in numbers],
            [len(group["params"]) for group in optimizer.param_groups],
        )
        if counts != counts_here:
            raise Mismatch(
                f"{path} has groups of {counts} parameters in the checkpoint and {counts_here} here"
            )
        parameters = parameters_of(optimizer)
        for index, (shape, parameter) in enumerate(
            zip(node[2] if node[0] == "optimizer" else (), parameters, strict=False)
        ):
            if list(parameter.shape) != shape:
                raise Mismatch(
                    f"parameter {index} of {path} has shape {shape} in the checkpoint "
                    f"and {list(parameter.shape)} here"
                )

        parameter_of = dict(zip((number for group in numbers for number in group), parameters, strict=True))
        counts_on_device = {
            number: any(group.get(flag) is True for flag in ("fused", "capturable"))
            for group, members in zip(groups, numbers, strict=True)
            for number in members
        }
        states, inner = self._entries(saved.pop("state")), join(path, "state")
        rest = self._children(saved, {k: v for k, v in live.items() if k != "state"}, path, _LENIENT)
        if not self._selection.touches(inner):
            return lambda: {"state": live["state"], **rest()}
        builds = {}
        for number, entry in states.items():
            before = live["state"].get(number, {})
            if number not in parameter_of or _tag(entry) != "dict":
                builds[number] = self.match(entry, before, join(inner, number), _LENIENT)
                continue
            beside = replace(_LENIENT, device=parameter_of[number].device, like=parameter_of[number])
            contexts = (
                {} if counts_on_device[number] else {"step": replace(_LENIENT, device=torch.device("cpu"))}
            )
            context_of = lambda key, known=contexts, other=beside: known.get(key, other)  # noqa: E731
            builds[number] = self._children(
                self._entries(entry), before, join(inner, number), beside, context_of
            )
        return lambda: {"state": {number: build() for number, build in builds.items()}, **rest()}


_MAPPINGS: dict[str | None, type[dict[Any, Any]]] = {"dict": dict, "ordered": OrderedDict}


def _constant(value: Any) -> Build:
    return lambda: value


def _holds_state(value: Any) -> bool:
    """Whether dropping it would cut something loose from the training that uses it."""
    if isinstance(value, Mapping | list | tuple):
        return any(map(_holds_state, value.values() if isinstance(value, Mapping) else value))
    return isinstance(value, Tensor) or as_stateful(value) is not None


def _some(names: list[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")
