"""Turns Lightning's checkpoint dict into a state that needs no pickle, and back."""

from importlib import import_module
from importlib.util import find_spec
from typing import Any

from lightning.fabric.utilities.data import AttributeDict

from tierctl.engine.state.flatten.converters import register
from tierctl.engine.state.flatten.tree import FlatState, as_stateful, leaves
from tierctl.errors import Mismatch, Unsupported

KEYS = ("model", "trainer", "resume")

# Beside an OmegaConf, Lightning stores its class.
_CLASS_KEYS = {"hparams_type": "hyper_parameters", "datamodule_hparams_type": "datamodule_hyper_parameters"}

_CONFIG_ERRORS = (import_module("omegaconf.errors").OmegaConfBaseException,) if find_spec("omegaconf") else ()


def to_state(checkpoint: dict[str, Any], resume: dict[str, Any]) -> dict[str, Any]:
    rest = {key: None if key in _CLASS_KEYS else value for key, value in checkpoint.items()}
    return {"model": rest.pop("state_dict"), "trainer": rest, "resume": resume}


def to_checkpoint(state: dict[str, Any]) -> dict[str, Any]:
    rest = state.get("trainer")
    if not (isinstance(rest, dict) and "pytorch-lightning_version" in rest):
        raise Mismatch("this checkpoint was not saved by Lightning; read it with tierctl.load")
    classes = {key: type(rest[of]) for key, of in _CLASS_KEYS.items() if key in rest}
    return rest | classes | {"state_dict": state["model"]}


def check_hyperparameters(owner: Any) -> None:
    """At set-up, and not at the first save, which may be hours away."""
    for name, value in dict(owner.hparams).items() if owner is not None else ():
        try:
            FlatState({name: value})
            if objects := [item for item in leaves(value) if as_stateful(item) is not None]:
                raise Unsupported(f"of a {type(objects[0]).__name__}, only the state_dict would come back")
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


def _register_types() -> None:
    register(AttributeDict, dict, AttributeDict, name="lightning.AttributeDict")
    if find_spec("omegaconf"):
        omegaconf = import_module("omegaconf")
        for kind in (omegaconf.DictConfig, omegaconf.ListConfig):
            register(
                kind,
                # A reference may lead out of the part that is saved.
                lambda config: omegaconf.OmegaConf.to_container(config, resolve=True),
                omegaconf.OmegaConf.create,
                name=f"omegaconf.{kind.__name__}",
            )


_register_types()
