"""Decides which entry of a source belongs to each top-level key of a live state.

An entry with the key's own name is taken first. Weights, optimizers, schedulers and loss scalers are then
paired by their kind, since every tool has its own names for them.
"""

from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

from torch import Tensor
from torch.amp import GradScaler
from torch.nn import Module
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from tierctl.engine.state.flatten.rng import RNG
from tierctl.engine.state.flatten.state_adapters import Preprocessor, StateAdapter
from tierctl.engine.state.flatten.tree import as_stateful, leaves
from tierctl.engine.state.shards.shard import Shard
from tierctl.engine.state.sources.contents import Deferred, SourceTensor, values_in

Kind = Literal["weights", "optimizer", "scheduler", "scaler"]
Renamed = Callable[[str], str]
"""Returns the present path for a saved path, by the restore's `rename`."""

_WEIGHT_NAMES = ("model", "state_dict", "model_state_dict", "model_state", "module", "net", "weights")
"""The usual names of the trained weights, which tell them from others such as an average."""
_NAMED_KINDS: dict[Any, Kind] = {"optimizer": "optimizer", "scheduler": "scheduler", "scaler": "scaler"}


class Pairing(NamedTuple):
    """A source's entries, under the names by which a restore knows them."""

    entries: dict[Any, Any]
    absent: list[Any]
    """The live keys that may stay as they are: they hold no weights, and the source has nothing like them."""


def pair(
    entries: Mapping[Any, Any], state: Mapping[Any, Any], renamed: Renamed, kinds: Mapping[Any, Kind]
) -> Pairing:
    """Gives the entries the live state's keys. An entry that `renamed` moves keeps its saved name.

    `kinds` has the kinds of the live values whose class does not show it.
    """
    present = {str(key) for key in state}
    found = _unwrapped(entries, lambda key: renamed(str(key)) in present)
    for key in [key for key in found if isinstance(state.get(key), RNG)]:
        del found[key]  # It would give every rank the generators of the one that saved them.
    moved_to = {new for key in found if (new := renamed(str(key))) != str(key)}
    found = {key: value for key, value in found.items() if renamed(str(key)) != key or key not in moved_to}
    taken = {renamed(str(key)) for key in found}
    wanting = {
        key: kinds.get(key) or _live_kind(value) for key, value in state.items() if str(key) not in taken
    }
    spare = _by_kind({key: value for key, value in found.items() if renamed(str(key)) not in present})
    for kind, candidates in spare.items():
        keys = [key for key, wanted in wanting.items() if wanted == kind]
        for key, (value, names) in _assigned(kind, keys, candidates):
            for name in names:
                found.pop(name, None)
            found[key] = value
            del wanting[key]
    absent = [
        key
        for key, kind in wanting.items()
        if kind not in spare and (key in kinds or not has_weights(state[key]))
    ]
    return Pairing(found, absent)


def has_weights(live: Any) -> bool:
    """Whether a live value is or holds a model or its tensors, which must never stay unloaded by default."""

    def is_weights(value: Any) -> bool:
        if isinstance(value, Tensor):
            return value.requires_grad or (value.is_floating_point() and value.ndim > 0)
        if isinstance(value, Module):
            return next(value.parameters(), None) is not None
        if isinstance(stateful := as_stateful(value), StateAdapter) or isinstance(value, Shard):
            return not isinstance(stateful, Preprocessor)
        attributes = getattr(value, "__dict__", {}).values() if stateful else ()
        return any(is_weights(each) for each in attributes if isinstance(each, Module))

    return any(map(is_weights, leaves(live)))


def is_wrapper(key: Any, value: Any, is_wanted: Callable[[Any], bool] = lambda _: False) -> bool:
    """Whether an entry holds a whole training state, as the "app" of DCP's tutorial does."""
    if is_wanted(key) or not isinstance(value, dict) or key in _WEIGHT_NAMES:
        return False
    inner = (item for name, item in value.items() if name in _WEIGHT_NAMES or is_wanted(name))
    return any(_saved_kind("", item) == "weights" for item in inner)


class _Candidate(NamedTuple):
    """A value of the source, and the top-level names that it consists of."""

    value: Any
    names: list[Any]


def _unwrapped(entries: Mapping[Any, Any], is_wanted: Callable[[Any], bool]) -> dict[Any, Any]:
    wrappers = [key for key, value in entries.items() if is_wrapper(key, value, is_wanted)]
    outer = {key: value for key, value in entries.items() if key not in wrappers}
    if len(wrappers) != 1 or any(_saved_kind(key, outer.get(key)) == "weights" for key in _WEIGHT_NAMES):
        return dict(entries)
    return {**entries[wrappers[0]], **outer}


def _by_kind(entries: Mapping[Any, Any]) -> dict[Kind | None, list[_Candidate]]:
    """Groups entries by their kind. Tensors at the top level count as one model, unless another is there."""
    found: dict[Kind | None, list[_Candidate]] = {}
    for key, value in entries.items():
        for item in value if isinstance(value, list) else [value]:  # Lightning lists its optimizers.
            if kind := _saved_kind(key, item):
                found.setdefault(kind, []).append(_Candidate(item, [key]))
    named = [each for each in found.get("weights", ()) if each.names[0] in _WEIGHT_NAMES]
    loose = {
        k: v for k, v in entries.items() if isinstance(v, SourceTensor) or str(k).endswith("_extra_state")
    }
    if named:
        found["weights"] = named
    elif loose and ("weights" not in found or any("." in str(key) for key in loose)):
        found["weights"] = [_Candidate(loose, [*loose])]
    return found


def _assigned(
    kind: Kind | None, keys: list[Any], candidates: list[_Candidate]
) -> list[tuple[Any, _Candidate]]:
    """Pairs live keys with candidates of their kind, or returns nothing if that would be a guess."""
    if kind == "weights" and len(keys) > 1:
        keys = [key for key in keys if str(key).partition(".")[0] in (*_WEIGHT_NAMES, "accelerator")]
    is_one_list = kind != "weights" and all(each.names == candidates[0].names for each in candidates)
    if len(keys) == len(candidates) and (len(keys) == 1 or is_one_list):
        return list(zip(keys, candidates, strict=True))
    return []


def _live_kind(value: Any) -> Kind | None:
    if isinstance(value, Optimizer):
        return "optimizer"
    if isinstance(value, LRScheduler):
        return "scheduler"
    if isinstance(value, GradScaler):
        return "scaler" if value.is_enabled() else None
    return "weights" if has_weights(value) and not isinstance(value, Tensor | Shard) else None


def _saved_kind(key: Any, value: Any) -> Kind | None:
    if isinstance(value, Deferred):
        return _NAMED_KINDS.get(key)
    is_named_so = "optim" in str(key).lower()
    if is_named_so and isinstance(value, dict) and has_tensors(value):
        return "optimizer"  # Also in a form that no live optimizer takes, which is then an error.
    if not isinstance(value, dict):
        return None
    if any(str(name).startswith(("param_groups", "param_group.")) for name in value):
        return "optimizer"
    if "last_epoch" in value:
        return "scheduler"
    if "_growth_tracker" in value:
        return "scaler"
    tensors = (item for item in value.values() if isinstance(item, SourceTensor))
    return "weights" if any(tensor.shape and tensor.dtype.is_floating_point for tensor in tensors) else None


def has_tensors(saved: Any) -> bool:
    return any(isinstance(value, SourceTensor) for value in values_in(saved))
