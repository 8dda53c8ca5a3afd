"""Converts Lightning's checkpoint dict to a state that needs no pickle, and back."""

from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from lightning.fabric.utilities.data import AttributeDict

from tierctl.engine.state.flatten.converters import register
from tierctl.engine.state.flatten.flat_state import FlatState
from tierctl.engine.state.flatten.tree import as_stateful, leaves
from tierctl.errors import Mismatch, Unsupported

KEYS = ("model", "trainer", "resume")
OPTIMIZERS = "optimizers"
"""One more key of a sharded strategy's state. Other strategies leave the optimizers' states in "trainer"."""
IS_SHARDED = "is_sharded"
"""The key of "resume" that is true in such a state."""

# Lightning stores the class of OmegaConf hyperparameters under these keys. `to_checkpoint` recomputes it.
_CLASS_KEYS = {"hparams_type": "hyper_parameters", "datamodule_hparams_type": "datamodule_hyper_parameters"}

_omegaconf = import_module("omegaconf") if find_spec("omegaconf") else None
_CONFIG_ERRORS = (_omegaconf.errors.OmegaConfBaseException,) if _omegaconf else ()


def to_state(checkpoint: dict[str, Any], resume: dict[str, Any]) -> dict[str, Any]:
    """Splits a Lightning checkpoint into the top-level `KEYS` of a tierctl state."""
    others = {key: None if key in _CLASS_KEYS else value for key, value in checkpoint.items()}
    return {"model": others.pop("state_dict"), "trainer": others, "resume": resume}


def to_checkpoint(state: dict[str, Any]) -> dict[str, Any]:
    """Reverses `to_state`."""
    others = state.get("trainer")
    if not (isinstance(others, dict) and "pytorch-lightning_version" in others):
        raise Mismatch("this checkpoint was not saved by Lightning; read it with tierctl.load")
    classes = {key: type(others[of]) for key, of in _CLASS_KEYS.items() if key in others}
    parts = {"state_dict": "model", "optimizer_states": OPTIMIZERS}
    return others | classes | {key: state[stored] for key, stored in parts.items() if stored in state}


def check_hyperparameters(owner: Any) -> None:
    """Refuses hyperparameters that cannot be saved. It runs early, as the first save may be hours away."""
    for name, value in dict(owner.hparams).items() if owner is not None else ():
        try:
            FlatState({name: value})
            if objects := [item for item in leaves(value) if as_stateful(item) is not None]:
                raise Unsupported(f"only the state_dict of a {type(objects[0]).__name__} would be restored")
        except Unsupported as error:
            raise Unsupported(
                f"the hyperparameter {name!r} of {type(owner).__name__} is not plain data; leave it out with "
                f"save_hyperparameters(ignore=[{name!r}]), or call tierctl.register ({error})"
            ) from None
        except _CONFIG_ERRORS as error:
            raise Unsupported(
                f"the hyperparameter {name!r} of {type(owner).__name__} cannot be resolved; fill it in, or "
                f"leave it out with save_hyperparameters(ignore=[{name!r}]) ({str(error).splitlines()[0]})"
            ) from None


register(AttributeDict, dict, AttributeDict, name="lightning.AttributeDict")
if _omegaconf:
    # Interpolations are resolved, because one may refer to a part of the config that is not saved.
    _to_data = partial(_omegaconf.OmegaConf.to_container, resolve=True)
    for _kind in (_omegaconf.DictConfig, _omegaconf.ListConfig):
        register(_kind, _to_data, _omegaconf.OmegaConf.create, name=f"omegaconf.{_kind.__name__}")
