"""Lets a framework's object take a source, by presenting it as the model and the optimizer inside it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from tierctl.engine.state.flatten.state_adapters import StateAdapter
from tierctl.engine.state.flatten.tree import as_stateful, join
from tierctl.engine.state.sources.pairing import Kind


class Parts(ABC):
    """The ordinary objects inside a framework's object, each of which is paired with an entry of a source."""

    def __init__(self, live: dict[str, Any], kinds: Mapping[str, Kind] | None = None) -> None:
        self.live = live
        """The objects, by their paths in the adapter's state dict."""
        self.kinds = kinds or {}
        """The kinds of those whose class does not show it."""

    @abstractmethod
    def joined(self, saved: dict[str, Any], step: int) -> dict[str, Any]:
        """Returns the adapter's state dict, given the source's values for some of the paths."""


class SplitState:
    """A live state in which each framework's object is replaced by its parts, under their whole paths."""

    def __init__(self, state: Mapping[Any, Any], entries: Mapping[Any, Any]) -> None:
        self.values: dict[Any, Any] = {}
        self.kinds: dict[Any, Kind] = {}
        self._parts: dict[Any, Parts] = {}
        for key, value in state.items():
            self._add(key, value, entries.get(key))

    def joined(self, values: dict[Any, Any], step: int) -> dict[Any, Any]:
        """Returns the source's values, with those of each object's parts in the form of its adapter."""
        values = dict(values)
        for key, parts in reversed(self._parts.items()):  # An engine comes before its Accelerator.
            saved = {path: values.pop(join(key, path)) for path in parts.live if join(key, path) in values}
            values[key] = parts.joined(saved, step)
        return values

    def _add(self, key: Any, value: Any, saved: Any) -> None:
        adapter = as_stateful(value)
        is_split = isinstance(adapter, StateAdapter) and not _has_the_form_of(adapter, saved)
        if not (is_split and (parts := adapter.parts())):
            self.values[key] = value
            return
        self._parts[key] = parts
        self.kinds |= {join(key, path): kind for path, kind in parts.kinds.items()}
        for path, part in parts.live.items():
            self._add(join(key, path), part, None)


def _has_the_form_of(adapter: StateAdapter, saved: Any) -> bool:
    """Whether the source has the adapter's own state dict, as an export of all of a checkpoint does."""
    return isinstance(saved, dict) and (adapter.weights or "").partition(".")[0] in saved
