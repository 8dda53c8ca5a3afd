"""Finds the files that `from_pretrained` needs among the attachments of a saved state."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial

import torch

from tierctl.engine.operations.export.source import Source
from tierctl.engine.state.flatten.tree import join
from tierctl.engine.state.restore.mismatches import first_few
from tierctl.engine.state.snapshot.file_layout import StoredTensor
from tierctl.errors import Corrupt, Unsupported, UsageError
from tierctl.tiers import layout
from tierctl.tiers.format import document
from tierctl.tiers.format.attachments import Attachment, RecordWithAttachments
from tierctl.tiers.util.log import log

Files = dict[str, Callable[[], bytes]]
"""Each file's reader, by its name. Nothing is read for a dry run, since that could start a thaw."""


@dataclass
class ModelFiles:
    """What makes an export a folder for Hugging Face's loaders."""

    configs: Files = field(default_factory=dict)
    tokenizer: Files = field(default_factory=dict)
    """The files of a tokenizer or processor, which must not be mixed with those of another."""
    adapters: dict[str, dict[str, str | StoredTensor]] = field(default_factory=dict)
    """For each adapter's weights file and each name in it: a leaf's path, or a tensor outside the tree."""


class Attachments:
    """The attachments of a saved state. A checkpoint without Hugging Face objects has none."""

    def __init__(self, source: Source) -> None:
        reader = source.reader
        self._source, self._step = source, reader.checkpoint.step
        self._what = f"{reader.checkpoint.id}/{layout.record_name(0)}"
        data = reader.record_bytes(0)
        found = document.parse(RecordWithAttachments, data, self._what).state.attachments
        self._table = source.index.read(0, data).table if found else []
        self.models = {path: each for path, each in found.items() if each.kind in ("model", "adapter")}
        self.preprocessors = {path: each for path, each in found.items() if each.kind == "preprocessor"}

    def files_for(self, key: str, skip: tuple[str, ...]) -> ModelFiles:
        """The files for the weights at `key`, which is a path without wrappers."""
        if (model := self.models.get(key)) is None:
            if inner := [path for path in self.models if path.startswith(f"{key}.")]:
                log.warning(
                    '"%s" is not a Hugging Face model; for from_pretrained, use --key %r', key, inner[0]
                )
            return ModelFiles(tokenizer=self._tokenizer_for(key, skip) if key == "model" else {})
        if model.problem and model.kind == "adapter":
            raise Unsupported(
                f"step {self._step} has no adapter files for {key}: {model.problem!r}; "
                "--tensors-only gives its tensors under their saved names"
            )
        if model.omitted:
            problem = "%r was trained too, but is no part of an adapter; --tensors-only includes it"
            log.warning(problem, first_few(model.omitted))
        adapters = {
            file: {n: join(key, at) if isinstance(at, str) else self._stored(at) for n, at in names.items()}
            for file, names in model.weights.items()
        }
        return ModelFiles(self._files_of(key, model), self._tokenizer_for(key, skip), adapters)

    def _tokenizer_for(self, key: str, skip: tuple[str, ...]) -> Files:
        """The files of the nearest preprocessors that are not skipped."""
        files: Files = {}
        owners: dict[str, str] = {}
        for path in self._nearest_preprocessors(key):
            if any(f"{path}.".startswith(f"{skipped}.") for skipped in skip):
                continue
            own = self._files_of(path, self.preprocessors[path])
            if name := min(own.keys() & files.keys(), default=None):
                raise UsageError(
                    f"both {owners[name]!r} and {path!r} of step {self._step} have a {name}; "
                    "leave one of them out with --skip"
                )
            files |= own
            owners |= dict.fromkeys(own, path)
        return files

    def _nearest_preprocessors(self, key: str) -> list[str]:
        """Those in the innermost container around `key` that has any, or else those beside no other model."""
        containers = {path: path[: path.rfind(".") + 1] for path in self.preprocessors}
        if around := [container for container in containers.values() if key.startswith(container)]:
            return [path for path, container in containers.items() if container == max(around, key=len)]
        return [path for path, at in containers.items() if not any(m.startswith(at) for m in self.models)]

    def _files_of(self, path: str, attachment: Attachment) -> Files:
        if attachment.problem:
            log.warning("step %d was saved without the files of %r: %r", self._step, path, attachment.problem)
        stored: Mapping[str, StoredTensor] = {n: self._stored(i) for n, i in attachment.files.items()}
        return {name: partial(self._read, tensor) for name, tensor in stored.items()}

    def _stored(self, index: int) -> StoredTensor:
        if index >= len(self._table) or self._table[index].sharding:
            raise Corrupt(f"{self._what} is not valid: an attachment refers to no tensor of its own")
        return self._table[index]

    def _read(self, stored: StoredTensor) -> bytes:
        [tensor] = self._source.tensors([stored._replace(dtype=torch.uint8, shape=(stored.size,))])
        return tensor.numpy().tobytes()
