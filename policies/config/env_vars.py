"""Expands environment variables in a policy's plain data, and enforces the limits on its size."""

import os
import re
from collections.abc import Mapping
from functools import partial
from typing import Any

from tierctl.policies.config.fields import Invalid
from tierctl.policies.config.yaml_text import MAX_DEPTH, MAX_NODES, TOO_MUCH, Place
from tierctl.tiers.util.urls import secrets_in

MAX_SIZE = 1 << 20
"""The limit on a file's bytes, and on all its text with aliases and variables expanded."""
MAX_TEXT = 4096
"""The limit on one key or value. Values under `options`, such as a private key, may be longer."""
MAX_LINKS = 8
"""The limit on the links of a chained URL."""

_VARIABLE = re.compile(r"\$\$|\$\{([^}]*)(\}?)|\$([A-Za-z_]\w*)")


class Expansion:
    """Expands one policy. It checks the YAML reader's limits again, since a dict may even contain itself."""

    def __init__(self) -> None:
        self.secrets: set[str] = set()
        """The secrets in the URLs seen so far, which error messages must not quote."""
        self._nodes = self._size = 0

    def expand(self, value: Any, place: Place = ()) -> Any:
        """Returns a copy of `value` with variables expanded. Raises Invalid."""
        self._nodes += 1
        if self._nodes > MAX_NODES or len(place) > MAX_DEPTH:
            raise Invalid(TOO_MUCH, *place[:1])
        if isinstance(value, Mapping):
            return {
                self._key(key, item, place): self.expand(item, (*place, key)) for key, item in value.items()
            }
        if type(value) in (list, tuple):
            return [self.expand(item, (*place, index)) for index, item in enumerate(value)]
        if isinstance(value, str):
            return self._text(value, place)
        if isinstance(value, bytes | bytearray):  # pydantic would decode them after the checks on text.
            raise Invalid("expected text, but found bytes", *place)
        if isinstance(value, int) and value.bit_length() > 128:
            raise Invalid("the number is too large; none is more than 1e18", *place)
        if "options" in place and not isinstance(value, int | float | os.PathLike | None):
            raise Invalid(
                f"options go to the mover as plain data, which {type(value).__name__} is not", *place
            )
        return value

    def _key(self, key: Any, value: Any, place: Place) -> Any:
        if not isinstance(key, str):
            if "options" in place and isinstance(key, int):
                return self.expand(key, place)
            raise Invalid(f"a key is text, not {type(key).__name__}", *place)
        self._count_characters(len(key), place)
        _require_unicode(key, place)
        _require_short(key, place)
        if value is not None:
            return key
        if ":" in key:  # Without the key, since the rest of it may be a password.
            raise Invalid("put a plain space after the colon of each key", *place)
        if key[:1].isdecimal():
            raise Invalid(f'a comma ends a value, so "{key}" stands alone; write 1000 or 1.5', *place, key)
        if "keep" in place:  # Ignoring a half-written rule would delete copies.
            raise Invalid(f'"{key}" has no value; give it one, or remove it', *place, key)
        return key

    def _text(self, text: str, place: Place) -> str:
        self._count_characters(len(text), place)
        text = _VARIABLE.sub(partial(self._variable, place), text)
        _require_unicode(text, place)
        if "options" not in place:
            _require_short(text, place)
            self.secrets |= secrets_in(text)
        return text

    def _variable(self, place: Place, match: re.Match[str]) -> str:
        if match[0] == "$$":
            return "$"
        if match[3]:  # Left as it is, $NAME would silently become a folder beside the policy.
            name = "NAME" if _may_be_secret(match.string, place) else match[3]
            raise Invalid(f"write ${{{name}}} for the variable, or $$ for a dollar sign", *place)
        name, has_default, default = match[1].partition(":-")
        if not match[2] or not name.isidentifier():
            shown = "${..." if _may_be_secret(match.string, place) else match[0]
            raise Invalid(f'"{shown}" is not a variable; write ${{NAME}}, or $$ for a dollar sign', *place)
        if value := os.environ.get(name):
            self._count_characters(len(value), place)
            return value
        if has_default:
            return default
        # An empty variable counts as unset: "${SCRATCH}/ckpt" would otherwise mean /ckpt.
        raise Invalid(f"the variable {name} is not set; export it, or write ${{{name}:-default}}", *place)

    def _count_characters(self, characters: int, place: Place) -> None:
        self._size += characters
        if self._size > MAX_SIZE:
            raise Invalid("a policy is at most 1 MiB, aliases and variables included", *place)


def _may_be_secret(text: str, place: Place) -> bool:
    return "options" in place or "@" in text


def _require_short(text: str, place: Place) -> None:
    if len(text) > MAX_TEXT:
        raise Invalid(f"a key or value has at most {MAX_TEXT} characters, and this has {len(text)}", *place)
    if text.count("://") > MAX_LINKS:
        raise Invalid(f"a value chains at most {MAX_LINKS} URLs", *place)


def _require_unicode(text: str, place: Place) -> None:
    if re.search("[\ud800-\udfff]", text):
        raise Invalid("the text is not Unicode; if it comes from a variable, set LC_ALL=C.UTF-8", *place)
