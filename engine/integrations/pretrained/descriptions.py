"""Serializes each model and preprocessor once, and again only after it has changed."""

import json
import tempfile
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from torch import Tensor
from torch.nn import Module

from tierctl.engine.integrations.pretrained.preprocessors import parts_of
from tierctl.engine.state.flatten.attachments import Description
from tierctl.engine.state.flatten.tree import array_bytes
from tierctl.tiers.format.attachments import Kind, is_file_name
from tierctl.tiers.util.log import log

_SECRETS = frozenset(
    {"token", "use_auth_token", "auth_token", "access_token", "hf_token", "hub_token", "api_key"}
)

_known: WeakKeyDictionary[Any, tuple[object, Description]] = WeakKeyDictionary()
"""Each object's last description, with the fingerprint that the object had then."""


def describe(objects: Mapping[str, Any]) -> dict[str, Description]:
    """Describes the objects by their paths. It leaves out a tokenizer that one of the processors saves."""
    inner = {id(part) for each in objects.values() if not isinstance(each, Module) for part in parts_of(each)}
    return {path: _description_of(value, path) for path, value in objects.items() if id(value) not in inner}


def _description_of(value: Any, path: str) -> Description:
    """Never raises: a checkpoint without these files can still be resumed."""
    kind = kind_of(value)
    before, known = _known.get(value, (None, None))
    try:
        module = import_module(f"{__package__}.{kind}s")  # Only an adapter needs PEFT.
        if known and before == module.fingerprint(value) and not _has_computed_weights(known):
            return known
        with tempfile.TemporaryDirectory(prefix="tierctl-") as folder:
            weights = module.write(value, Path(folder))
            description = Description(kind, _files_in(Path(folder)))
        if weights:
            description = description._replace(weights=weights, omitted=module.omitted(value, weights))
        _known[value] = module.fingerprint(value), description
    except Exception as error:
        description = Description(kind, problem=f"{type(error).__name__}: {error}")
        if not (known and known.problem):
            log.warning("%s is saved without the files that an export needs: %s", path, description.problem)
        _known[value] = None, description
    return description


def kind_of(value: Any) -> Kind:
    if not isinstance(value, Module):
        return "preprocessor"
    is_peft_model = any(base.__name__ == "PeftModel" for base in type(value).__mro__)
    return "adapter" if is_peft_model or getattr(value, "_hf_peft_config_loaded", False) else "model"


def _has_computed_weights(description: Description) -> bool:
    return any(isinstance(each, Tensor) for names in description.weights.values() for each in names.values())


def _files_in(folder: Path) -> dict[str, Tensor]:
    files = {}
    for path in sorted(filter(Path.is_file, folder.rglob("*"))):
        if is_file_name(name := path.relative_to(folder).as_posix()):
            data = _without_secrets(path.read_bytes()) if name.endswith("config.json") else path.read_bytes()
            files[name] = array_bytes(np.frombuffer(bytearray(data), np.uint8))
    return files


def _without_secrets(config: bytes) -> bytes:
    """Drops credentials, since a config or a tokenizer keeps any argument that it does not know."""
    dropped = []

    def keep(items: dict[str, Any]) -> dict[str, Any]:
        secrets = [k for k, v in items.items() if k == "proxies" or (k in _SECRETS and isinstance(v, str))]
        dropped.extend(secrets)
        return {key: value for key, value in items.items() if key not in secrets}

    content = json.loads(config, object_hook=keep)
    return json.dumps(content, indent=2).encode() + b"\n" if dropped else config
