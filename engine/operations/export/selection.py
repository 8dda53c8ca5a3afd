"""Selects the leaves and the model files of an export, in a saved state or in another tool's folder."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from tierctl.engine.operations.export.foreign import files_of, foreign_weights
from tierctl.engine.operations.export.foreign_model_files import adapter_keys, files_beside
from tierctl.engine.operations.export.leaves import Leaf, dotted, leaves_of, weights_key, within
from tierctl.engine.operations.export.model_files import Attachments, ModelFiles
from tierctl.engine.operations.export.request import Format, Request
from tierctl.engine.operations.export.source import Source, saved_state
from tierctl.engine.storage.reader import Reader


class Selected(NamedTuple):
    """What a request selects in a checkpoint. The request's key is the one that was found."""

    source: Source
    request: Request
    leaves: list[Leaf]
    model: ModelFiles


def select(reader: Reader, request: Request) -> Selected:
    return (_select_in_state if reader.checkpoint.kind == "state" else _select_in_folder)(reader, request)


def _select_in_state(reader: Reader, request: Request) -> Selected:
    source = saved_state(reader, request.rank)
    attached = Attachments(source)
    key, everything = request.key, leaves_of(source, as_dcp=request.format is Format.dcp)
    if request.format is not Format.dcp:
        key = weights_key(source.tree, key)
        outermost = [path for path in attached.models if "." not in path]
        if key == "model" and len(outermost) == 1 and not any(leaf.is_under(key) for leaf in everything):
            key = outermost[0]
    skip = [path for path in request.skip if path not in attached.preprocessors]
    leaves = _leaves_under(key, everything, skip, reader)
    model = ModelFiles()
    if leaves and not request.tensors_only:
        name = leaves[0].name_within(key, bare=True)
        model = attached.files_for(dotted(leaves[0].bare).removesuffix(f".{name}"), request.skip)
    return Selected(source, replace(request, key=key), leaves, model)


def _select_in_folder(reader: Reader, request: Request) -> Selected:
    found = files_of(reader)
    adapters = [] if request.tensors_only else list(adapter_keys(found, request.key))
    source = foreign_weights(reader, found, adapters or [request.key])
    everything = leaves_of(source, as_dcp=request.format is Format.dcp)
    leaves = _leaves_under("" if adapters else request.key, everything, request.skip, reader)
    model = ModelFiles() if request.tensors_only else files_beside(source, found, request.key)
    return Selected(source, request, leaves, model)


def _leaves_under(key: str, everything: list[Leaf], skip: Sequence[str], reader: Reader) -> list[Leaf]:
    for path in skip:  # Raises if it is misspelt.
        within(everything, path, reader.checkpoint.step)
    selected = within(everything, key, reader.checkpoint.step)
    return [leaf for leaf in selected if not any(map(leaf.is_under, skip))]
