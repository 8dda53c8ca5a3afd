"""Tells a URL's secrets from the part that may be shown."""

import re
from urllib.parse import unquote

_PASSWORD = re.compile(r"(://[^/:]*):([^/]*)@")
_QUERY = re.compile(r"(://[^?]*)\?(\w+=(?:(?!::).)*)")


def without_password(url: str) -> str:
    """Also without a query, which is where a signed URL has its token."""
    return _QUERY.sub(r"\1", _PASSWORD.sub(r"\1@", url))


def secrets_in(url: str) -> set[str]:
    found = {match[2] for pattern in (_PASSWORD, _QUERY) for match in pattern.finditer(url)}
    return {spelling for secret in found if secret for spelling in (secret, unquote(secret))}


def split_last(url: str) -> tuple[str, str]:
    """The parent's URL and the last name. In a chain, the first link with a path is the one that has it."""
    links = url.split("::") if re.match(r"\w+(://[^\[]*?)?::", url) else [url]
    index = next((index for index, link in enumerate(links) if link.partition("://")[2]), 0)
    links[index], _, name = links[index].rstrip("/").rpartition("/")
    if links[index].endswith((":/", "://")):
        links[index] += "/"
    return "::".join(links), name
