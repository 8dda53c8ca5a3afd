"""Parses the long `line` of a manifest or a start mark in pieces that are cached.

A line has an entry for each restart, and nearly all of it is the same in every document of a run.
"""

from functools import cache, lru_cache

from pydantic import BaseModel, TypeAdapter, ValidationError

from tierctl.tiers.layout import Generation, Position

_KEY, _BETWEEN, _END = b',"line":[[[', b"],[[", b"]]"
_PIECE_SIZE = 1024
_PLACEHOLDER_JSON = b'[[0,"cut"],0]'
_PLACEHOLDER = (Position(Generation(0, "cut"), 0),)


def cut_out(data: bytes) -> tuple[bytes, tuple[Position, ...]] | None:
    """Return the JSON with a placeholder for its line, and that line. None if it has no long, valid line."""
    if (key := data.find(_KEY)) < 0:
        return None
    first = key + len(_KEY) - len(b"[[")
    end = data.find(_END, first) + 1
    if end - first < _PIECE_SIZE:
        return None
    line, start = list[Position](), first
    try:
        while start < end:
            stop = data.find(_BETWEEN, start + _PIECE_SIZE, end) + 1 or end
            line += _parse(data[start:stop])
            start = stop + 1
    except ValidationError:
        return None  # The parser of the whole document says what is wrong.
    return data[:first] + _PLACEHOLDER_JSON + data[end:], tuple(line)


def put_back(document: BaseModel, line: tuple[Position, ...]) -> bool:
    """Replace the placeholder in a new document, or in one within it. Returns whether it was in a field."""
    fields = vars(document)
    if fields.get("line") == _PLACEHOLDER:
        fields["line"] = line
        return True
    return any(put_back(inner, line) for inner in fields.values() if isinstance(inner, BaseModel))


@lru_cache(maxsize=1024)
def _parse(entries: bytes) -> tuple[Position, ...]:
    return _adapter().validate_json(b"[%s]" % entries)


@cache
def _adapter() -> TypeAdapter[tuple[Position, ...]]:
    return TypeAdapter(tuple[Position, ...])
