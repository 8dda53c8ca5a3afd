"""The small JSON files, manifests and marks, each of which carries its own checksum and version."""

import json
import re
from collections.abc import Callable
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError
from pydantic_core import from_json

from tierctl._native import crc32c
from tierctl.errors import Corrupt, NewerFormat, Unsupported
from tierctl.tiers.format.limits import MAX_DOCUMENT_SIZE

FORMAT = 1
START_SIZE = 64
STORED = "stored"
"""The context of validators for what was read, as against a draft."""

# Every format version starts like this, so that damage is never taken for a newer version.
_START = re.compile(rb'\{"crc32c":"([0-9a-f]{8})",("format":[1-9][0-9]{0,5}[,}])')
_VERSION = re.compile(rb'\{(?:"crc32c":"[0-9a-f]{8}",)?"format": ?([0-9]{1,6})[,}]')


class Model(BaseModel):
    """Unknown keys are carried along, so that a release can add some without a new format version."""

    model_config = ConfigDict(frozen=True, extra="allow", defer_build=True, ser_json_inf_nan="strings")


M = TypeVar("M", bound=BaseModel)


def encode(document: BaseModel) -> bytes:
    body = b'"format":%d,%s\n' % (FORMAT, document.model_dump_json(exclude_none=True)[1:].encode())
    return b'{"crc32c":"%08x",%s' % (crc32c(body), body)


def encode_checked(document: BaseModel, what: str) -> bytes:
    """For what a run depends on: never bytes that a reader would refuse."""
    data = encode(document)
    try:
        decode(type(document), data, what, MAX_DOCUMENT_SIZE)
    except Corrupt as error:
        raise Unsupported(f"{error}, so it was not written") from None
    return data


def decode(kind: type[M], data: bytes, what: str, limit: int | None = None) -> M:
    """Of a document beyond `limit`, the start is enough."""
    if limit is not None and len(data) > limit:
        require_known_format(data, what)
        raise Corrupt(f"{what} is larger than {limit} bytes")
    start = _START.match(data)
    if not start or crc32c(data[start.start(2) :]) != int(start[1], 16):
        raise Corrupt(f"{what} does not match its checksum")
    require_known_format(data, what)
    # This parser bounds the nesting and refuses lone surrogates, so all that it takes can be written again.
    return _validated(kind, from_json, b"{" + data[start.end() :], what)


def parse(kind: type[M], data: bytes, what: str) -> M:
    """For a record, whose checksum is in its manifest, and whose strings need not be valid Unicode."""
    require_known_format(data, what)
    return _validated(kind, json.loads, data, what)


def require_known_format(start: bytes, what: str) -> None:
    """Needs only the first `START_SIZE` bytes of a document or a record."""
    if (found := _VERSION.match(start)) and (version := int(found[1])) > FORMAT:
        raise NewerFormat(f"{what} has format {version}, and this release reads {FORMAT}; upgrade tierctl")


def _validated(kind: type[M], read_json: Callable[[bytes], Any], data: bytes, what: str) -> M:
    try:
        return kind.model_validate(read_json(data), context=STORED)
    except ValidationError as error:
        first = error.errors(include_url=False)[0]
        where = ".".join(map(str, first["loc"]))
        raise Corrupt(f"{what} is not valid: {where:.100}: {first['msg']:.200}") from None
    except Unsupported as error:
        raise Corrupt(f"{what} is not valid: {error}") from None
    except RecursionError:
        raise Corrupt(f"{what} is nested too deeply") from None
    except ValueError as error:
        raise Corrupt(f"{what} is not valid JSON: {error}") from None
