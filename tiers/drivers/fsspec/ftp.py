"""The backend for FTP servers."""

import ftplib
import posixpath
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime, timezone
from types import SimpleNamespace
from typing import Any, TypeVar

from tierctl.tiers.driver import Entry, Stream
from tierctl.tiers.drivers.fsspec.backend import Backend, pieces_of
from tierctl.tiers.util.log import log

R = TypeVar("R")


class Ftp(Backend):
    """The backend for FTP.

    It uses fsspec's connection but not its listings, which report a failure as an empty folder.
    """

    def require_anchor(self) -> None:
        if self.anchor.strip("/"):
            self._access(self.anchor, lambda: self.fs.ftp.cwd(self.anchor))

    def entries(self, folder: str) -> list[Entry]:
        return self._access(folder, lambda: self._entries(folder))

    def size(self, path: str) -> int:
        return int(self._access(path, lambda: self._binary().size(path)))

    def modified(self, path: str) -> float:
        stamp = self._access(path, lambda: self.fs.ftp.sendcmd(f"MDTM {path}"))[4:18]
        return datetime.strptime(stamp, "%Y%m%d%H%M%S").replace(tzinfo=timezone.utc).timestamp()

    def read(self, path: str, offset: int, into: memoryview) -> int:
        wanted, done = min(len(into), self.size(path) - offset), 0
        if wanted <= 0:
            return 0
        with self._access(path, lambda: self._binary().transfercmd(f"RETR {path}", offset or None)) as data:
            while done < wanted:
                if not (count := data.recv_into(into[done:wanted])):
                    raise ConnectionError("the reply broke off")
                done += count
        with suppress(ftplib.error_temp):  # Closing ends a range early, which the server reports as an error.
            self.fs.ftp.voidresp()
        return done

    def upload(self, path: str, stream: Stream) -> None:
        pieces = pieces_of(stream)
        try:
            self.fs.ftp.storbinary(f"STOR {path}", SimpleNamespace(read=lambda _: next(pieces, b"")))
        except ConnectionError:
            self.fs.ftp.voidresp()  # Raises the server's reason for hanging up, such as a full disk.
            raise

    def delete(self, path: str) -> None:
        self._access(path, lambda: self.fs.ftp.delete(path))

    def _binary(self) -> Any:
        """The connection, switched to binary mode. Each listing leaves it in text mode."""
        self.fs.ftp.voidcmd("TYPE I")
        return self.fs.ftp

    def _entries(self, folder: str) -> list[Entry]:
        try:
            kinds = {
                name: attributes.get("type", "").lower() for name, attributes in self.fs.ftp.mlsd(folder)
            }
        except ftplib.error_perm as error:
            if not str(error).startswith(("500", "502")):
                raise
            return self._entries_without_mlsd(folder)
        return [Entry(name, kind == "dir") for name, kind in kinds.items() if kind not in ("cdir", "pdir")]

    def _entries_without_mlsd(self, folder: str) -> list[Entry]:
        lines: list[str] = []
        self.fs.ftp.cwd(folder)
        self.fs.ftp.retrlines("LIST -a", lines.append)
        rows = [row for line in lines if len(row := line.split(maxsplit=8)) == 9]
        if lines and not rows and not lines[0].startswith("total"):
            raise OSError("the server has neither MLSD nor listings in the style of Unix")
        return [Entry(row[8], row[0][0] == "d") for row in rows if row[8] not in (".", "..")]

    def _access(self, path: str, command: Callable[[], R], attempts: int = 4) -> R:
        """Run a command on `path`, and raise FileNotFoundError if the path does not exist.

        FTP has one code for "absent" and "forbidden", so the parent's listing is used to tell them apart. A
        listed name may have just been recreated, so only a repeated refusal counts as forbidden.
        """
        try:
            return command()
        except ftplib.error_perm as error:
            parent, name = posixpath.split(path)
            is_absent = "no such file" in str(error).lower()
            if name and (is_absent or name not in {entry.name for entry in self.entries(parent)}):
                raise FileNotFoundError(path) from None
            if attempts == 1:
                raise
        log.debug("retrying a command that the FTP server refused for %s", path)
        return self._access(path, command, attempts - 1)
