"""Attaches the config, tokenizer and adapter files of Hugging Face objects to a flattened state.

An export writes them beside the weights. `engine/integrations/pretrained/` makes them, and is imported only
for a state that has such an object.
"""

import sys
from collections.abc import Iterator, Mapping, Sequence
from importlib import import_module
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import DataParallel, Module
from torch.nn.parallel import DistributedDataParallel

from tierctl.engine.state.flatten.classes import ClassTable
from tierctl.engine.state.flatten.flat_state import FlatState
from tierctl.engine.state.flatten.parameters import hints_of
from tierctl.engine.state.flatten.state_adapters import Preprocessor
from tierctl.engine.state.flatten.tree import join
from tierctl.engine.state.flatten.wrappers import PRIVATE_WRAPPERS
from tierctl.tiers.format.attachments import ATTACHED, Kind

_MODELS = ClassTable({("transformers", "PreTrainedModel"): True, ("peft", "PeftModel"): True})


class Description(NamedTuple):
    """What is attached for one object. The fields are those of `Attachment`, with tensors for indices."""

    kind: Kind
    files: Mapping[str, Tensor] = {}
    weights: Mapping[str, Mapping[str, str | Tensor]] = {}
    omitted: Sequence[str] = ()
    problem: str | None = None


def attach_files(flat: FlatState) -> None:
    """Adds the files of the state's models and tokenizers to `flat`. Only one rank calls it."""
    if "transformers" not in sys.modules or not (objects := _objects_in(flat)):
        return
    describe = import_module("tierctl.engine.integrations.pretrained.descriptions").describe
    for path, description in describe(objects).items():
        flat.attachments[path] = _attach(flat, f"{ATTACHED}{path}", description)


def _attach(flat: FlatState, prefix: str, description: Description) -> dict[str, Any]:
    """Adds the description's tensors to `flat`, and returns its entry in the record."""

    def entries(values: Mapping[str, str | Tensor]) -> dict[str, str | int]:
        return {k: v if isinstance(v, str) else flat.add(v, f"{prefix}/{k}") for k, v in values.items()}

    weights = {file: entries(names) for file, names in description.weights.items()}
    return description._asdict() | {"files": entries(description.files), "weights": weights}


def _objects_in(flat: FlatState) -> dict[str, Any]:
    """The outermost Hugging Face models and the preprocessors, by their paths without wrappers."""
    hints = hints_of(flat)
    modules, objects = flat.modules | hints.modules, dict(hints.preprocessors)
    for path, adapter in zip(flat.adapter_paths, flat.adapters, strict=True):
        modules |= {join(path, inner) if inner else path: m for inner, m in adapter.modules().items()}
        if isinstance(adapter, Preprocessor):
            objects[path] = adapter.value
    seen: set[int] = set()
    for path, module in modules.items():
        objects.update(_models_in(module, path, seen))
    return objects


def _models_in(module: Module, path: str, seen: set[int]) -> Iterator[tuple[str, Module]]:
    if _MODELS.get(type(module)):
        yield path, module
    elif id(module) not in seen:
        seen.add(id(module))
        is_wrapper = isinstance(module, DistributedDataParallel | DataParallel)
        for name, child in module._modules.items():
            if child is not None and child._modules:
                inner = path if is_wrapper or name in PRIVATE_WRAPPERS else join(path, name)
                yield from _models_in(child, inner, seen)
