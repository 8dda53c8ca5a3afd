"""The fsspec driver. It pools connections, and removes secrets from error messages."""

import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from ftplib import error_perm
from typing import Any, TypeVar

from pydantic import Field

from tierctl.errors import Error, Missing, TierError, Unreachable
from tierctl.tiers.blocks import Block
from tierctl.tiers.driver import Driver, Entry, Options, Stat, Stream
from tierctl.tiers.drivers.fsspec.backend import Backend
from tierctl.tiers.drivers.fsspec.failures import kind_of
from tierctl.tiers.drivers.fsspec.protocols import adapt
from tierctl.tiers.layout import temporary_name
from tierctl.tiers.util.log import ignoring, log
from tierctl.tiers.util.urls import censored, require_unambiguous, secrets_in, without_password

R = TypeVar("R")
_Pool = list[Backend]

_FOLDER_ATTEMPTS = 8
_CACHES = ("simplecache", "filecache", "blockcache", "cached")
_CACHE_LINK = re.compile(rf"(?:^|(?<=::))(?:{'|'.join(_CACHES)})(?:://)?::")


class FsspecOptions(Options):
    """The keys that an fsspec tier has in the policy."""

    options: dict[str, Any] = Field(
        default_factory=dict, repr=False, description="For fsspec's file system. Give secrets as ${VAR}."
    )


class FsspecDriver(Driver):
    """The driver for fsspec URLs. Each call gets its own connection, unless the backend is thread-safe."""

    options_type = FsspecOptions
    options: FsspecOptions
    parallelism = 4  # Servers for FTP and SFTP allow a user few connections.

    def __init__(self, path: str, options: FsspecOptions) -> None:
        super().__init__(without_password(path), options)
        self._url = path
        # One pool per process: a forked child must neither use its parent's connections nor close them.
        self._idle: defaultdict[int, _Pool] = defaultdict(list)

    @classmethod
    def resolve(cls, path: str, base: str) -> str:
        if "://" not in path:
            raise ValueError("this driver takes a URL, like sftp://host/ckpt; a folder needs driver shared")
        require_unambiguous(path)
        path = re.sub(r"(?:^|(?<=::))\w+(?=://)", lambda protocol: protocol[0].lower(), path)
        return re.sub(r"(?<=[^/:])/+$", "", path)

    def list(self, folder: str) -> Sequence[Entry]:
        with suppress(Missing):
            return self._call(folder, lambda backend, path: backend.entries(path))
        return []

    def read(self, name: str, offset: int, into: memoryview) -> int:
        return self._call(name, lambda backend, path: backend.read(path, offset, into)) if len(into) else 0

    def write(self, name: str, stream: Stream) -> None:
        sent: int | None = None
        temporary_file = posixpath.join(posixpath.dirname(name), temporary_name())
        in_place = False

        def counted() -> Iterator[Block]:
            nonlocal sent
            sent = 0
            for block in stream:
                sent += len(block.data)
                yield block

        def publish(backend: Backend, path: str) -> None:
            nonlocal in_place
            source = replace(stream, blocks=counted())
            if in_place := backend.writes_in_place:
                backend.upload(path, source)
                return
            backend.require_anchor()
            for attempts_left in reversed(range(_FOLDER_ATTEMPTS)):
                try:
                    backend.make_folder(posixpath.dirname(path))
                    backend.upload(temporary := backend.path(temporary_file), source)
                    break
                except (OSError, error_perm) as error:
                    # Another writer may have created the folder at the same moment, or removed it.
                    if sent is not None or not attempts_left:
                        raise
                    log.debug("retrying the write of %s: %s", self._locate(name), self._censor(error))
            if (stored := backend.size(temporary)) != sent:
                raise OSError(f"only {stored} of {sent} bytes arrived")
            stream.alive()
            backend.move(temporary, path)

        try:
            self._call(name, publish, may_repeat=lambda: sent is None)
        except BaseException:
            if sent is not None and not in_place:
                with ignoring(TierError, doing="removing the file of a failed write"):
                    self.delete(temporary_file)
            raise

    def delete(self, name: str) -> None:
        with suppress(Missing):
            self._call(name, lambda backend, path: backend.delete(path))

    def modified(self, name: str) -> float | None:
        return self._call(name, lambda backend, path: backend.modified(path))

    def stat(self, name: str) -> Stat:
        return Stat(self._call(name, lambda backend, path: backend.size(path)))

    def sync(self, folder: str) -> None:
        self._call(folder, lambda backend, path: backend.sync(path))

    def tidy(self, folder: str) -> None:
        self._call(folder, lambda backend, path: backend.tidy(path))

    def region(self) -> str | None:
        return self._call("", lambda backend, path: backend.region(path))

    def inspect(self) -> Sequence[str]:
        warnings = []
        if _CACHE_LINK.search(self._url):
            warnings.append("the cache in its URL is not used, since it would hide what the storage holds")
        if re.search(r"(^|::)memory://", self._url):
            warnings.append("memory:// is lost when the process ends; use driver memory")
        elif not self._call("", lambda backend, _: backend.has_atomic_move):
            warnings.append("its backend cannot rename, so a crash can leave a partial file")
        return warnings

    def _call(
        self, name: str, call: Callable[[Backend, str], R], may_repeat: Callable[[], bool] = lambda: True
    ) -> R:
        """Run `call` with a connection and the backend's path for `name`, and translate its errors.

        Servers close idle connections, so a call that fails on a pooled connection is retried on a new one,
        if `may_repeat()` is true.
        """
        idle = self._idle[os.getpid()]
        try:
            if backend := _acquire(idle):
                try:
                    return self._use(backend, idle, name, call)
                except Error:
                    raise
                except Exception as error:
                    if kind_of(error) is not Unreachable or not may_repeat():
                        raise
                    log.debug("retrying %s on a new connection: %s", self._locate(name), self._censor(error))
                    idle.clear()
            backend = self._connect()
            if backend.is_thread_safe and not idle:
                idle.append(backend)
            return self._use(backend, idle, name, call)
        except (Error, MemoryError):
            raise
        except Exception as error:
            # The cause is dropped, since its text may contain a secret.
            raise kind_of(error)(f"{self._locate(name)}: {self._censor(error)}") from None

    def _use(self, backend: Backend, idle: _Pool, name: str, call: Callable[[Backend, str], R]) -> R:
        """Run `call`, and return the connection to the pool.

        A connection that failed is dropped instead, since it may be in the middle of a reply.
        """
        try:
            result = call(backend, backend.path(name))
        except FileNotFoundError:
            try:
                backend.require_anchor()
            except FileNotFoundError:
                advice = "create it if the URL is right"
                raise Unreachable(f'{self.path}: "{backend.anchor}" does not exist; {advice}') from None
            _release(backend, idle)
            raise Missing(f"{self._locate(name)}: no such file") from None
        _release(backend, idle)
        return result

    def _connect(self) -> Backend:
        from fsspec.core import url_to_fs

        url = _CACHE_LINK.sub("", self._url)
        settings = {key: deepcopy(item) for key, item in self.options.options.items() if key not in _CACHES}
        for protocol in re.findall(r"::(\w+)://", url):
            settings[protocol] = {**settings.get(protocol, {}), "skip_instance_cache": True}
        try:
            return adapt(*url_to_fs(url, **settings | {"skip_instance_cache": True}))
        except ImportError as error:
            module = (getattr(error.__cause__ or error, "name", None) or "").partition(".")[0]
            # A module and its package can differ in name; fsspec's own advice names the package.
            command = f' ("pip install {module}")' if module and module in str(error) else ""
            raise Unreachable(f"{self.path}: a package is missing: {error}{command}") from None
        except FileNotFoundError as error:  # A key file or an archive is missing, not the requested file.
            raise Unreachable(f"{self.path}: cannot connect: {self._censor(error)}") from None

    def _locate(self, name: str) -> str:
        return without_password(f"{self.path}/{name}".rstrip("/"))  # A source's name may have a signature.

    def _censor(self, error: Exception) -> str:
        """An error's type and text, without any secret from the URL, the options or fsspec's settings."""
        from fsspec.config import conf  # Its files and its FSSPEC_* variables.

        secrets = [*secrets_in(self._url), *_strings_in([self.options.options, conf])]
        text = censored(without_password(str(error)), secrets)
        return f"{type(error).__name__}: {text}".removesuffix(": ")


def _acquire(idle: _Pool) -> Backend | None:
    """Take an idle connection from the pool, if it has one. A thread-safe one stays in the pool."""
    with suppress(IndexError):
        return backend if (backend := idle[-1]).is_thread_safe else idle.pop()
    return None


def _release(backend: Backend, idle: _Pool) -> None:
    if not backend.is_thread_safe:
        idle.append(backend)


def _strings_in(value: object) -> Iterator[str]:
    if isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _strings_in(item)
    elif value is not None and not isinstance(value, bool):
        yield str(value)
