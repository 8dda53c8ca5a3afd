"""Removes passwords and tokens from URLs and messages, and splits URLs."""

import os
import re
from collections.abc import Iterable
from urllib.parse import unquote

_PROTOCOLS_WITH_USER = frozenset(
    {"ftp", "ftps", "sftp", "ssh", "smb", "hdfs", "webhdfs", "abfs", "abfss", "az", "wasb", "wasbs", "oci"}
)
"""The protocols in which a user name precedes the @. In any other, the text before the @ may be a token."""

_LINK_END = r"::(?:\w{1,32}::){0,8}\w{1,32}://"
_IN_LINK = rf"(?:(?!{_LINK_END}).)*"
_USER = re.compile(rf"\b(\w+)://((?:(?!{_LINK_END})[^/])*)@")
_QUERY = re.compile(r"(://[^?]*)\?([\w.%-]+=(?:(?!::).)*)")
_WEB_QUERY = re.compile(r"(https?://[^?#\s]*)[?#]((?:(?!::)\S)+)", re.I)
# "user:12/34@host" also reads as a port and a path, and "TOK/EN@host" as a host and a path.
_AMBIGUOUS = re.compile(
    rf"(https?://|://(?=(?:\[[^\]]*\]|[^/:\[])*(?!{_LINK_END}):))([^/?#]*[/?#]{_IN_LINK}@{_IN_LINK})",
    re.I,
)
_SECRET_VARIABLE = re.compile(r"(^|_)(SECRET|PASSWORD|TOKEN|KEY)(_|$)", re.I)


def require_unambiguous(url: str) -> None:
    """Raise ValueError if the URL's secrets cannot be told apart from its host and path."""
    # A URL parser would split credentials with brackets or "::", and quote the pieces in its error.
    if _AMBIGUOUS.search(url) or any(re.search(r"[][]|::", user) for _, user in _USER.findall(url)):
        raise ValueError(
            'a password or token with / ? # [ ] or :: cannot be in a URL; give it under "options". '
            'If the @ belongs to the path, give the password and the port under "options"'
        )


def without_password(url: str) -> str:
    """Remove a URL's password, a token in place of the user, and the query, which may be a signature."""
    url = _USER.sub(_without_credentials, _AMBIGUOUS.sub(r"\1***", url))
    return _QUERY.sub(r"\1", _WEB_QUERY.sub(r"\1", url))


def secrets_in(url: str) -> set[str]:
    """The strings that `without_password` removes, both as written and percent-decoded."""
    found = {match[2] for pattern in (_AMBIGUOUS, _QUERY, _WEB_QUERY) for match in pattern.finditer(url)}
    for protocol, user in _USER.findall(url):
        name, _, password = user.partition(":")
        found |= {password} if protocol.lower() in _PROTOCOLS_WITH_USER else {name, password}
    return {spelling for secret in found if secret for spelling in (secret, unquote(secret))}


def censored(text: str, secrets: Iterable[str]) -> str:
    """Mask `secrets` in `text` with ***, and also the values of environment variables named like secrets."""
    # A short value in such a variable is an ordinary word, such as "true".
    from_environment = (v for name, v in os.environ.items() if _SECRET_VARIABLE.search(name) and len(v) >= 8)
    spellings = {
        form for s in (*secrets, *from_environment) for form in (s, s.strip(), repr(s)[1:-1], ascii(s)[1:-1])
    }
    for secret in sorted(filter(None, spellings), key=len, reverse=True):
        if len(secret) > 3:
            text = text.replace(secret, "***")
        else:  # Only as a whole word, or it would replace letters of ordinary words.
            text = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", "***", text)
    return text


def _without_credentials(match: re.Match[str]) -> str:
    protocol, name = match[1], match[2].partition(":")[0]
    return f"{protocol}://{name}@" if protocol.lower() in _PROTOCOLS_WITH_USER else f"{protocol}://"


def split_last(url: str) -> tuple[str, str]:
    """Split a URL into its parent and its last name.

    In a chained fsspec URL ("a::b://path"), the first link that has a path is split.
    """
    links = url.split("::") if re.match(r"\w+(://[^\[]*?)?::", url) else [url]
    index = next((index for index, link in enumerate(links) if link.partition("://")[2]), 0)
    links[index], _, name = links[index].rstrip("/").rpartition("/")
    if links[index].endswith((":/", "://")):
        links[index] += "/"
    return "::".join(links), name
