"""Writes a transformers model's config files, as `save_pretrained` does but without changing the model."""

import copy
import json
from pathlib import Path
from typing import Any

from transformers.dynamic_module_utils import custom_object_save

from tierctl.engine.integrations.pretrained.settings import settings_of


def fingerprint(model: Any) -> object:
    """A value that changes when the files would."""
    return settings_of([model.config, getattr(model, "generation_config", None)])


def write(model: Any, folder: Path) -> None:
    """Writes the configs, and the code of a model that is not part of transformers. An export sets dtype."""
    kind, config = own_class(model), copy.deepcopy(model.config)
    config.architectures = [kind.__name__]
    for each in (object.__new__(kind), config):
        if each._auto_class is not None:
            custom_object_save(each, folder, config=config)
    _write_config(config, folder / "config.json", without="transformers_weights")
    if model.can_generate():
        _write_config(model.generation_config, folder / "generation_config.json", without="compile_config")


def own_class(model: Any) -> Any:
    """The model's class, without the subclass that `fully_shard` or `replicate` has put in its place."""
    return next(
        kind
        for kind in type(model).__mro__
        if not any(base.__module__.startswith("torch.distributed.") for base in kind.__mro__)
    )


def _write_config(config: Any, path: Path, without: str) -> None:
    """Unlike the config's own `save_pretrained`, this does not refuse settings that loading accepts."""
    content = json.loads(config.to_json_string(use_diff=True))
    content.pop(without, None)
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
