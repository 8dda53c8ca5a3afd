"""Writes a PEFT model's adapter configs, and finds the tensors of each adapter's weights file.

One rank does this alone, so nothing here may run a collective.
"""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel, get_peft_model_state_dict
from torch import Tensor

from tierctl.engine.integrations.pretrained.embeddings import saves_embeddings
from tierctl.engine.integrations.pretrained.models import own_class
from tierctl.engine.integrations.pretrained.settings import settings_of
from tierctl.engine.state.flatten.wrappers import without_private_wrappers
from tierctl.engine.state.shards.local import is_dtensor
from tierctl.errors import Unsupported
from tierctl.tiers.format.attachments import is_file_name

Weights = dict[str, str | Tensor]
"""For each name in an adapter's file: a path in the model, or a tensor that PEFT has computed."""

_NEEDS_WHOLE_WEIGHTS = "PEFT computes this adapter's file from whole weights, and the model is sharded"


def fingerprint(model: Any) -> object:
    """A value that changes when the files or the names of the weights would."""
    return settings_of(model.peft_config), _main_adapter(model), saves_embeddings(model)


def write(model: Any, folder: Path) -> dict[str, Weights]:
    """Writes the configs, and returns the content of each weights file.

    The main adapter goes into `folder`, and each other one into a subfolder of its name.
    """
    if any("_fsdp_wrapped_module" in m._modules or "_tp_info" in vars(m) for m in model.modules()):
        raise Unsupported("FSDP1, or tensor parallelism without DTensors, has sharded the adapter")
    files = {}
    for name in list(model.peft_config):
        prefix = "" if name == _main_adapter(model) else f"{name}/"
        if not is_file_name(file := f"{prefix}adapter_model.safetensors"):
            raise Unsupported(f"the adapter {name!r} cannot be the name of a folder")
        with _with_copied_config(model, name) as config:
            files[file] = _weights_of(model, name)
        _write_config(model, config, folder / prefix)
    return files


def omitted(model: Any, files: dict[str, Weights]) -> list[str]:
    """The trainable parameters that belong to no adapter, such as a layer that the user has unfrozen."""
    taken = {origin for weights in files.values() for origin in weights.values() if isinstance(origin, str)}
    trained = (
        without_private_wrappers(path) for path, each in model.named_parameters() if each.requires_grad
    )
    return [
        path for path in trained if path not in taken and model.peft_config.keys().isdisjoint(path.split("."))
    ]


def _main_adapter(model: Any) -> str:
    if "default" in model.peft_config:
        return "default"
    active: list[str] = model.active_adapters if isinstance(model, PeftModel) else model.active_adapters()
    return active[0]


@contextmanager
def _with_copied_config(model: Any, name: str) -> Iterator[Any]:
    """Gives the model a copy of an adapter's config for a while, since PEFT's saving may change it."""
    original = model.peft_config[name]
    model.peft_config[name] = copy.copy(original)
    try:
        yield model.peft_config[name]
    finally:
        model.peft_config[name] = original


def _weights_of(model: Any, name: str) -> Weights:
    """Lets PEFT select and rename the tensors, and recognizes the model's own in the result."""
    config, state = model.peft_config[name], model.state_dict(keep_vars=True)
    named = reversed([*chain(model.named_parameters(), model.named_buffers())])
    paths = {id(tensor): without_private_wrappers(path) for path, tensor in named}
    sharded = {key: value for key, value in state.items() if is_dtensor(value) or hasattr(value, "ds_id")}
    if sharded and (config.is_prompt_learning or config.peft_type == "ADAPTION_PROMPT"):
        raise Unsupported(_NEEDS_WHOLE_WEIGHTS)
    for key, value in sharded.items():  # PEFT would gather a DTensor.
        state[key] = torch.empty(value.shape, device="meta")
        paths[id(state[key])] = paths[id(value)]
    with torch.no_grad(), _evaluating_prompts(model):
        found = get_peft_model_state_dict(model, state, name, save_embedding_layers=saves_embeddings(model))
    if any(tensor.is_meta and id(tensor) not in paths for tensor in found.values()):
        raise Unsupported(_NEEDS_WHOLE_WEIGHTS)
    prefix = "" if isinstance(model, PeftModel) else "base_model.model."
    return {
        prefix + without_private_wrappers(key): paths.get(id(tensor)) or tensor.detach().to("cpu", copy=True)
        for key, tensor in found.items()
    }


@contextmanager
def _evaluating_prompts(model: Any) -> Iterator[None]:
    """Turns off dropout in the prompt encoders, which PEFT runs, so that a save draws no random numbers."""
    encoders = model._modules.get("prompt_encoder")
    training = [module for module in encoders.modules() if module.training] if encoders else []
    for module in training:
        module.training = False
    try:
        yield
    finally:
        for module in training:
            module.training = True


def _write_config(model: Any, config: Any, folder: Path) -> None:
    base = model.get_base_model() if isinstance(model, PeftModel) else model
    kind = own_class(base)
    config.inference_mode = True
    config.base_model_name_or_path = config.base_model_name_or_path or vars(base).get("name_or_path") or None
    mapping = {"base_model_class": kind.__name__, "parent_library": kind.__module__}
    config.save_pretrained(str(folder), auto_mapping_dict=mapping if config.task_type is None else None)
