"""Sizes as people write them, for a policy and for a driver's options alike."""

import re
from decimal import Decimal

NUMBER = r"(?:[0-9][0-9_]*(?:\.[0-9]*)?|\.[0-9]+)(?:e[+-]?[0-9]{1,2})?"
SIZE = re.compile(rf"({NUMBER})\s*(?:([kmgtp])(i?))?(?:b|bytes?)?")
LARGEST = 10**18
"""Of sizes and counts. It fits into 64 bits."""
_MOST_CHARACTERS = 100


def quantity(value: object) -> str:
    """In lower case, and short enough that no arithmetic on its digits takes long."""
    text = "" if isinstance(value, bool) else str(value).strip().lower()
    if len(text) > _MOST_CHARACTERS:
        raise ValueError(f"a quantity has at most {_MOST_CHARACTERS} characters, and this has {len(text)}")
    return text


def parse_size(value: object) -> int:
    """Bytes. GB is 10^9 and GiB is 2^30."""
    match = SIZE.fullmatch(quantity(value))
    if not match:
        raise ValueError(f'"{value}" is not a size; write it like 80GB or 1.5TiB')
    power = "kmgtp".index(match[2]) + 1 if match[2] else 0
    size = int(Decimal(match[1]) * (1024 if match[3] else 1000) ** power)
    if size < 1:
        raise ValueError(f'"{value}" is less than one byte')
    if size > LARGEST:
        raise ValueError(f'"{value}" is too large; a size is at most 1000PB')
    return size
