"""Brings a source's optimizer state into the form in which a restore matches it with a live optimizer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from tierctl.engine.state.flatten.tree import as_stateful, join, parameters_of
from tierctl.engine.state.restore.context import template_of
from tierctl.engine.state.restore.mismatches import first_few, skippable
from tierctl.engine.state.sources.contents import SourceTensor, mapped
from tierctl.engine.state.sources.positions import in_saved_order
from tierctl.engine.state.sources.weights import Weights, converted

_MEMBERS = ("params", "param_names")
_OPTIONS = frozenset(
    {"foreach", "fused", "capturable", "differentiable", "maximize", "decoupled_weight_decay"}
    | {"amsgrad", "bias_correction"}
)
"""Settings that only some releases or implementations of an algorithm have."""
_SHAPED_LIKE_PARAMETER = ("exp_avg", "exp_avg_sq", "momentum_buffer", "square_avg", "sum")
_Owned = tuple[list[str] | None, Sequence[Tensor | None]]
"""The saved paths of an optimizer's parameters, or None to match by position, and the live parameters."""


@dataclass
class SavedOptimizer:
    """An optimizer's state dict, with what a record has beside it."""

    state_dict: dict[str, Any]
    shapes: list[tuple[int, ...] | None]
    names: list[str] | None
    """The saved path of each parameter, if it is known."""
    parameters: Sequence[Tensor | None]
    """The live parameter that each one goes to, if it is known."""


def fit_optimizer(
    saved: dict[Any, Any], live: Optimizer, models: Sequence[Weights], path: str, *, is_trainers: bool
) -> Any:
    """Returns a `SavedOptimizer`, or `saved` if that has none of the forms of torch's optimizers."""
    if isinstance(own := template_of(live.state_dict), dict) and "param_groups" not in own:
        return saved  # The live one has a form of its own, as torchtitan's container of optimizers does.
    owners = _Owners(live, models)
    if "param_groups" not in saved:
        saved = _unflattened(saved, owners, path) or saved
    groups, state = saved.get("param_groups"), saved.get("state", {})  # DCP leaves out an empty dict.
    if not (isinstance(groups, list) and isinstance(state, dict) and all(map(_is_group, groups))):
        return saved
    keys = [key for group in groups for key in group["params"]]
    state = {str(key): entry for key, entry in state.items()}  # DCP turns the numbers into text.
    if state.keys() - {*map(str, keys)}:
        return saved
    names = [name for group in groups for name in group.get("param_names", group["params"])]
    shapes = [[_shape_of(state.get(str(key))) for key in group["params"]] for group in groups]
    paths, parameters = owners.by_name(names if len(names) == len(keys) else keys) or owners.by_position(
        len(keys), in_saved_order(shapes, live, models, path, is_trainers=is_trainers)
    )
    new_key = dict(zip(keys, paths or range(len(keys)), strict=True))
    entries = [state.get(str(key)) for key in keys]
    state = {
        new_key[key]: owners.in_dtype_of(parameter, entry)
        for key, entry, parameter in zip(keys, entries, parameters, strict=True)
        if entry is not None
    }
    groups = [group | {"params": [new_key[key] for key in group["params"]]} for group in groups]
    state_dict = saved | {"state": state, "param_groups": _with_live_settings(groups, live, path)}
    return SavedOptimizer(state_dict, [shape for group in shapes for shape in group], paths, parameters)


class _Owners:
    """Finds the live parameters to which an optimizer's saved state belongs."""

    def __init__(self, optimizer: Optimizer, models: Sequence[Weights]) -> None:
        self.optimizer = optimizer
        self._parameters = parameters_of(optimizer)
        self._ids = {*map(id, self._parameters)}
        self._models = models

    def named(self, name: str) -> tuple[Weights, Tensor] | None:
        """Returns the model and the parameter of this optimizer that a saved name refers to."""
        found = ((model, model.live_value(model.saved_name(name))) for model in self._models)
        return next(((model, value) for model, value in found if id(value) in self._ids), None)

    def by_name(self, names: list[Any]) -> _Owned | None:
        """Returns None unless the names tell the parameters apart."""
        found = [self.named(name) if isinstance(name, str) else None for name in names]
        if first := next(filter(None, found), None):
            models = [(each or first)[0] for each in found]
            paths = [join(m.path, m.saved_name(name)) for m, name in zip(models, names, strict=True)]
            if len({*paths}) == len(paths):
                return paths, [each and each[1] for each in found]
        return None

    def by_position(self, count: int, reordered: list[Tensor] | None) -> _Owned:
        """`reordered` has the live parameters in the saved order, if that is not their own."""
        if count != len(self._parameters):
            return None, [None] * count
        parameters = reordered or self._parameters
        is_zero = as_stateful(self.optimizer) is not self.optimizer  # Its ranks pick their share by name.
        if not (reordered or is_zero):
            return None, parameters
        known = {key: weight.path for model in self._models for key, weight in model.saved_weights().items()}
        return [known[id(each)] for each in parameters] if self._ids <= known.keys() else None, parameters

    def in_dtype_of(self, parameter: Tensor | None, entry: Any) -> Any:
        """Converts a parameter's state as torch does, but keeps the wider state of an unconverted weight."""
        if parameter is None or not isinstance(entry, dict):
            return entry
        is_converted = any(id(parameter) in model.converted for model in self._models)

        def convert(value: Any) -> Any:
            if isinstance(value, SourceTensor) and (
                is_converted or value.dtype.itemsize <= parameter.itemsize
            ):
                return converted(value, parameter.dtype)
            return value

        return {key: value if key == "step" else mapped(value, convert) for key, value in entry.items()}


def _is_group(group: Any) -> bool:
    if not (isinstance(group, dict) and "params" in group):
        return False
    lists = [group[key] for key in _MEMBERS if key in group]
    return all(isinstance(each, list) and {*map(type, each)} <= {int, str} for each in lists)


def _shape_of(entry: Any) -> tuple[int, ...] | None:
    values = map(entry.get, _SHAPED_LIKE_PARAMETER) if isinstance(entry, dict) else ()
    return next((value.shape for value in values if isinstance(value, SourceTensor)), None)


def _with_live_settings(groups: list[dict[Any, Any]], live: Optimizer, path: str) -> list[dict[Any, Any]]:
    """Checks that the groups are for the live algorithm, and adds the settings that only the live ones have.

    A scheduler keeps some of its own there, such as `initial_lr`.
    """
    needed = getattr(live, "defaults", {}).keys() - _OPTIONS
    if lacking := sorted({name for group in groups for name in needed - group.keys()}):
        problem = f"is {type(live).__name__} here, but the source's optimizer has no {first_few(lacking)}"
        raise skippable(f"{path} {problem}", path)
    if len(groups) != len(live.param_groups):
        return groups
    settings = ({k: v for k, v in group.items() if k not in _MEMBERS} for group in live.param_groups)
    return [ours | theirs for ours, theirs in zip(settings, groups, strict=True)]


def _unflattened(saved: Mapping[Any, Any], owners: _Owners, path: str) -> dict[str, Any] | None:
    """Undoes DCP's `flatten_optimizer_state_dict`, whose keys are like "state.NAME.exp_avg".

    That form has each parameter's settings but no groups, so the parameters are grouped as the live ones are.
    """
    settings: dict[str, dict[str, Any]] = {}
    for key, value in saved.items():
        section, _, rest = str(key).partition(".")
        name, _, setting = rest.rpartition(".")
        if section in ("param_groups", "param_group") and setting not in _MEMBERS:
            settings.setdefault(name, {})[setting] = value
    state: dict[str, Any] = {}
    for key, value in saved.items():
        section, *words = str(key).split(".")
        count = next((n for n in range(len(words) - 1, 0, -1) if ".".join(words[:n]) in settings), 0)
        if section == "state" and count:
            entry = state.setdefault(".".join(words[:count]), {})
            for word in words[count:-1]:
                entry = entry.setdefault(word, {})
            entry[words[-1]] = value
    return {"state": state, "param_groups": _as_live_groups(settings, owners, path)} if settings else None


def _as_live_groups(settings: dict[str, dict[str, Any]], owners: _Owners, path: str) -> list[dict[str, Any]]:
    live_groups = owners.optimizer.param_groups
    group_of = {id(each): index for index, group in enumerate(live_groups) for each in group["params"]}
    members: list[list[str]] = [[] for _ in live_groups]
    others: list[str] = []
    for name in settings:
        found = owners.named(name)
        (members[group_of[id(found[1])]] if found else others).append(name)
    if not any(members):
        raise skippable(
            f"{path} is matched by the names of its parameters, and the state has none of them", path
        )

    def plain(name: str) -> dict[str, Any]:
        return {key: value for key, value in settings[name].items() if not isinstance(value, SourceTensor)}

    for names in members:
        if other := next((name for name in names if plain(name) != plain(names[0])), None):
            problem = f"has {names[0]} and {other} in one group, but the source has other settings for each"
            raise skippable(f"{path} {problem}", path)
    for name in others:  # They are another pipeline stage's, or the model no longer has them.
        alike = (names for names in members if names and plain(names[0]) == plain(name))
        next(alike, next(filter(None, members))).append(name)
    return [
        (settings[names[0]] if names else group) | {"params": names}
        for names, group in zip(members, live_groups, strict=True)
    ]
