"""Parses sizes such as "80GB", for the policy and for the options of drivers."""

import re
from decimal import Decimal

NUMBER = r"(?:[0-9][0-9_]*(?:\.[0-9]*)?|\.[0-9]+)(?:e[+-]?[0-9]{1,2})?"
SIZE = re.compile(rf"({NUMBER})\s*(?:([kmgtp])(i?))?(?:b|bytes?)?")
LARGEST = 10**18
"""The largest size or count that is accepted. It fits into 64 bits."""
_MAX_CHARACTERS = 100


def quantity(value: object) -> str:
    """Return a value as lower-case text. Long text is refused, since arithmetic on it would be slow."""
    text = "" if isinstance(value, bool) else str(value).strip().lower()
    if len(text) > _MAX_CHARACTERS:
        raise ValueError(f"a quantity has at most {_MAX_CHARACTERS} characters, and this has {len(text)}")
    return text


def parse_size(value: object) -> int:
    """Return a size in bytes, or raise ValueError. GB is 10^9 and GiB is 2^30."""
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
