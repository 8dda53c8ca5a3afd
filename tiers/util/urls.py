"""Tells a URL's secrets from the part that may be shown."""

import os
import re
from collections.abc import Iterable
from urllib.parse import unquote

_NAMING = frozenset(
    {"ftp", "ftps", "sftp", "ssh", "smb", "hdfs", "webhdfs", "abfs", "abfss", "az", "wasb", "wasbs", "oci"}
)
"""The protocols in which a name stands before the @. In any other, that may be a token."""

_LINK_END = r"::(?:\w{1,32}::){0,8}\w{1,32}://"
_IN_LINK = rf"(?:(?!{_LINK_END}).)*"
_USER = re.compile(rf"\b(\w+)://((?:(?!{_LINK_END})[^/])*)@")
_QUERY = re.compile(r"(://[^?]*)\?([\w.%-]+=(?:(?!::).)*)")
_WEB_QUERY = re.compile(r"(https?://[^?#\s]*)[?#]((?:(?!::)\S)+)", re.I)
# Nothing tells "user:12/34@host" from a port and a path, nor "TOK/EN@host" from a host and a path.
_UNCLEAR = re.compile(
    rf"(https?://|://(?=(?:\[[^\]]*\]|[^/:\[])*(?!{_LINK_END}):))([^/?#]*[/?#]{_IN_LINK}@{_IN_LINK})",
    re.I,
)
_SECRET_VARIABLE = re.compile(r"(^|_)(SECRET|PASSWORD|TOKEN|KEY)(_|$)", re.I)


def require_clear(url: str) -> None:
    """ValueError where the secrets could not be left out without losing the place."""
    # A parser would cut the others apart, and quote the pieces in its complaint.
    if _UNCLEAR.search(url) or any(re.search(r"[][]|::", user) for _, user in _USER.findall(url)):
        raise ValueError(
            'a password or token with / ? # [ ] or :: cannot be in a URL; give it under "options". '
            "If the @ belongs to the path, give the password and the port there"
        )


def without_password(url: str) -> str:
    """Also without a token in the user's place, and without a query, where a signed URL has its own."""
    url = _USER.sub(_name_only, _UNCLEAR.sub(r"\1***", url))
    return _QUERY.sub(r"\1", _WEB_QUERY.sub(r"\1", url))


def secrets_in(url: str) -> set[str]:
    found = {match[2] for pattern in (_UNCLEAR, _QUERY, _WEB_QUERY) for match in pattern.finditer(url)}
    for protocol, user in _USER.findall(url):
        name, _, password = user.partition(":")
        found |= {password} if protocol.lower() in _NAMING else {name, password}
    return {spelling for secret in found if secret for spelling in (secret, unquote(secret))}


def censored(text: str, secrets: Iterable[str]) -> str:
    """For a message that may quote them. Also without those that lie in the environment."""
    # A short one there is some ordinary word, such as "true".
    ambient = (v for name, v in os.environ.items() if _SECRET_VARIABLE.search(name) and len(v) >= 8)
    spellings = {form for s in (*secrets, *ambient) for form in (s, s.strip(), repr(s)[1:-1], ascii(s)[1:-1])}
    for secret in sorted(filter(None, spellings), key=len, reverse=True):
        if len(secret) > 3:
            text = text.replace(secret, "***")
        else:  # It would otherwise blot out the letters of ordinary words.
            text = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", "***", text)
    return text


def _name_only(match: re.Match[str]) -> str:
    protocol, name = match[1], match[2].partition(":")[0]
    return f"{protocol}://{name}@" if protocol.lower() in _NAMING else f"{protocol}://"


def split_last(url: str) -> tuple[str, str]:
    """The parent's URL and the last name. In a chain, the first link with a path is the one that has it."""
    links = url.split("::") if re.match(r"\w+(://[^\[]*?)?::", url) else [url]
    index = next((index for index, link in enumerate(links) if link.partition("://")[2]), 0)
    links[index], _, name = links[index].rstrip("/").rpartition("/")
    if links[index].endswith((":/", "://")):
        links[index] += "/"
    return "::".join(links), name
