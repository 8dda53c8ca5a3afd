"""Encodes and decodes documents: small JSON files with a checksum and a version, such as manifests and marks.

In these functions, `what` names the file in error messages.
"""

import json
import re
from collections.abc import Callable
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError
from pydantic_core import from_json

from tierctl._native import crc32c
from tierctl.errors import Corrupt, NewerFormat, Unsupported
from tierctl.tiers.format import lines
from tierctl.tiers.format.limits import MAX_DOCUMENT_SIZE
from tierctl.tiers.util.gc_pause import collector_paused

FORMAT = 2
"""The highest version that this release reads. Only manifests and records with components have it."""
START_SIZE = 64
"""The version of a document or a record is within this many bytes of its start."""
STORED = "stored"
"""The validation context of a document that was read from storage, as opposed to a new one."""

# Every format version starts like this, so that damage is never mistaken for a newer version.
_START = re.compile(rb'\{"crc32c":"([0-9a-f]{8})",("format":[1-9][0-9]{0,5}[,}])')
_VERSION = re.compile(rb'\{(?:"crc32c":"[0-9a-f]{8}",)?"format": ?([0-9]{1,6})[,}]')


class Model(BaseModel):
    """The base class of stored documents.

    It keeps unknown keys, so a later release can add keys without changing the format version.
    """

    model_config = ConfigDict(frozen=True, extra="allow", defer_build=True, ser_json_inf_nan="strings")

    @property
    def version(self) -> int:
        """The lowest format that can hold this document, so that earlier releases read what they can."""
        return 1


M = TypeVar("M", bound=BaseModel)


@collector_paused()
def encode(document: Model) -> bytes:
    fields = document.model_dump_json(exclude_none=True)[1:].encode()
    body = b'"format":%d,%s\n' % (document.version, fields)
    return b'{"crc32c":"%08x",%s' % (crc32c(body), body)


def encode_checked(document: Model, what: str) -> bytes:
    """Encode a document that a run depends on. Raises Unsupported if a reader would refuse the result."""
    data = encode(document)
    try:
        decode(type(document), data, what, MAX_DOCUMENT_SIZE)
    except Corrupt as error:
        raise Unsupported(f"{error}, so it was not written") from None
    return data


@collector_paused()
def decode(kind: type[M], data: bytes, what: str, limit: int | None = None) -> M:
    """Verify and parse a document, or raise Corrupt or NewerFormat.

    If the document is larger than `limit`, `data` need only be its first `limit + 1` bytes.
    """
    if limit is not None and len(data) > limit:
        require_known_format(data, what)
        raise Corrupt(f"{what} is larger than {limit} bytes")
    start = _START.match(data)
    if not start or crc32c(data[start.start(2) :]) != int(start[1], 16):
        raise Corrupt(f"{what} does not match its checksum")
    require_known_format(data, what)
    fields = b"{" + data[start.end() :]
    # This parser limits nesting and rejects lone surrogates, so whatever it accepts can be encoded again.
    if cut := lines.cut_out(fields):
        rest, line = cut
        if lines.put_back(found := _validated(kind, from_json, rest, what), line):
            return found
    return _validated(kind, from_json, fields, what)


def parse(kind: type[M], data: bytes, what: str) -> M:
    """Parse a record. Its checksum is in the manifest, and its strings need not be valid Unicode."""
    require_known_format(data, what)
    return _validated(kind, json.loads, data, what)


def require_known_format(start: bytes, what: str) -> None:
    """Raise NewerFormat if a later release wrote the document or record that begins with `start`."""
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
