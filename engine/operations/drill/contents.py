"""Compares two checkpoints as a whole: rank by rank, or file by file."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from tierctl.engine.operations.drill.compare import Comparison, Difference, Tolerance, Values
from tierctl.engine.operations.export.foreign import files_of
from tierctl.engine.storage.reader import Reader
from tierctl.errors import Error, UsageError
from tierctl.tiers.format.manifest import File
from tierctl.tiers.util.log import ignoring

_LARGEST_JSON = 64 << 20


def differences(control: Reader, other: Reader, tolerance: Tolerance) -> list[Difference]:
    """The values that differ, in the order in which they were saved."""
    comparison = Comparison(control.checkpoint.step, tolerance)
    found = list(_compare(comparison, control, other))
    if not (found or comparison.count):
        raise UsageError(f"step {control.checkpoint.step} has no value to compare that is not skipped")
    return found


def _compare(comparison: Comparison, control: Reader, other: Reader) -> Iterator[Difference]:
    ours, theirs = Values(control), Values(other)
    count = len(control.checkpoint.parts)
    if _form(control) != _form(other):
        yield Difference(control.checkpoint.step, "the checkpoint", None, None, _form(control), _form(other))
    elif control.checkpoint.kind == "state":
        for rank in range(count):
            yield from comparison.between(ours.part(rank), theirs.part(rank), "", rank if count > 1 else None)
    else:
        files, others = files_of(control), files_of(other)
        for name in files | others:
            pair = _content(ours, files, name), _content(theirs, others, name)
            yield from comparison.between(*pair, "", None)


def _form(reader: Reader) -> str:
    return f"{reader.checkpoint.kind} in {len(reader.checkpoint.parts)} parts"


def _content(values: Values, files: Mapping[str, File], name: str) -> dict[str, Any]:
    """Returns `{name: content}`. A file of an unknown format, or a malformed one, is compared as bytes."""
    if name not in files:
        return {}
    whole = values.file(files[name])
    with ignoring(Error, ValueError, RecursionError, doing=f"parsing {name} for a comparison"):
        if name.endswith(".safetensors"):
            return {name: values.safetensors(name)}
        if name.endswith(".json") and whole.size <= _LARGEST_JSON:
            return {name: json.loads(whole.read(0, whole.size))}
    return {name: whole}
