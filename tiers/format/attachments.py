"""Parses `state.attachments` in the first record: the files that a model needs besides its weights.

Each file is a tensor of bytes that the state's tree does not refer to, so a restore never reads it.
"""

from itertools import filterfalse
from typing import Annotated, Any, Literal, TypeVar

from pydantic import AfterValidator, Field

from tierctl.tiers.format.document import Model
from tierctl.tiers.format.manifest import NonNegativeInt

ATTACHED = "(attached)."
"""How the name of an attached tensor begins."""

Kind = Literal["model", "adapter", "preprocessor"]


def is_file_name(name: str) -> bool:
    """Whether `name` is a printable path that stays inside its folder and has no hidden component."""
    return name.isprintable() and all(piece and not piece.startswith(".") for piece in name.split("/"))


def _with_file_names(files: dict[str, Any]) -> dict[str, Any]:
    for name in filterfalse(is_file_name, files):
        raise ValueError(f"{name!r:.100} is not the name of a model's file")
    return files


_Value = TypeVar("_Value")
_ByFileName = Annotated[dict[str, _Value], AfterValidator(_with_file_names)]


class Attachment(Model):
    """The files of a transformers model, of a PEFT model's adapters, or of a tokenizer or processor."""

    kind: str
    """A `Kind`. An export ignores any other."""
    files: _ByFileName[NonNegativeInt] = Field(default_factory=dict)
    """The index of each file's tensor."""
    weights: _ByFileName[dict[str, str | NonNegativeInt]] = Field(default_factory=dict)
    """For each adapter's safetensors file and each name in it: a path in the model, or a tensor's index."""
    omitted: list[str] = Field(default_factory=list)
    """The paths in the model of trained parameters that PEFT puts into no adapter's file."""
    problem: str | None = None
    """Why the files could not be made."""


class _State(Model):
    """The part of a record's `state` that this module parses."""

    attachments: dict[str, Attachment] = Field(default_factory=dict)


class RecordWithAttachments(Model):
    """A record whose attachments are validated. They are keyed by their objects' paths in the state."""

    state: _State
