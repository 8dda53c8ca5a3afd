"""The small JSON files, manifests and marks, each of which carries its own checksum and version."""

import json
import re
from typing import TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from tierctl._native import crc32c
from tierctl.errors import Corrupt, NewerFormat

FORMAT = 1
MAX_SIZE = 16 << 20

# Every format version starts like this, so that damage is never taken for a newer version.
_START = re.compile(rb'\{"crc32c":"([0-9a-f]{8})",("format":([0-9]{1,6})[,}])')


class Model(BaseModel):
    """Unknown keys are carried along, so that a release can add some without a new format version."""

    model_config = ConfigDict(frozen=True, extra="allow", defer_build=True, ser_json_inf_nan="strings")


M = TypeVar("M", bound=BaseModel)


def encode(document: BaseModel) -> bytes:
    body = b'"format":%d,%s\n' % (FORMAT, document.model_dump_json(exclude_none=True)[1:].encode())
    return b'{"crc32c":"%08x",%s' % (crc32c(body), body)


def decode(kind: type[M], data: bytes, what: str) -> M:
    start = _START.match(data)
    if not start or crc32c(data[start.start(2) :]) != int(start[1], 16):
        raise Corrupt(f"{what} does not match its checksum")
    if (version := int(start[3])) > FORMAT:
        raise NewerFormat(f"{what} has format {version}, and this release reads {FORMAT}; upgrade tierctl")
    return parse(kind, b"{" + data[start.end() :], what)


def parse(kind: type[M], data: bytes, what: str) -> M:
    try:
        return kind.model_validate(json.loads(data))
    except ValidationError as error:
        first = error.errors()[0]
        raise Corrupt(f"{what} is not valid: {'.'.join(map(str, first['loc']))}: {first['msg']}") from None
    except (ValueError, RecursionError) as error:
        raise Corrupt(f"{what} is not valid JSON: {error}") from None
