"""Presents torchtitan's states so that each rank finds its entries by name, at any layout."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch.nn import Module
from torch.optim import Optimizer
from torchtitan.components.checkpointer import DATALOADER, EMA, MODEL, OPTIMIZER

from tierctl.engine.state.flatten.state_adapters import ByKey, StateAdapter
from tierctl.engine.state.restore.mismatches import require_none_absent


def as_state(states: Mapping[str, Any], model_parts: Sequence[Module]) -> dict[str, Any]:
    """Returns a Checkpointer's state for a checkpoint manager's `states`."""
    state = dict(states)
    state[MODEL] = model_parts[0] if len(model_parts) == 1 else _VirtualStages(states[MODEL])
    for key in state.keys() & {OPTIMIZER, EMA, DATALOADER}:
        state[key] = _NamedEntries(key, states[key])
    return state


class _VirtualStages(StateAdapter):
    """The `ModelWrapper` of a rank with several parts of a pipeline."""

    def __init__(self, wrapper: Any) -> None:
        self._wrapper = wrapper

    def state_dict(self) -> dict[str, Any]:
        return dict(self._wrapper.state_dict())

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._wrapper.load_state_dict(state)


class _NamedEntries(StateAdapter):
    """An object whose entries are named after a parameter or a data-parallel rank, which some ranks lack."""

    def __init__(self, key: str, stateful: Any) -> None:
        self._key, self._stateful = key, stateful

    def state_dict(self) -> dict[str, Any]:
        return ByKey(self._stateful.state_dict())

    def template(self, saved: dict[str, Any], wanted: Callable[[str], bool]) -> dict[str, Any]:
        live = self.state_dict()
        # torchtitan's load_state_dict would accept a parameter without its moments.
        require_none_absent([f"{self._key}.{name}" for name in live if name not in saved])
        return live

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._stateful.load_state_dict(dict(state))

    def optimizers(self) -> Sequence[Optimizer]:
        return list(self._stateful) if self._key == OPTIMIZER else ()
