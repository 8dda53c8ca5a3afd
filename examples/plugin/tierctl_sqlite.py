"""A tierctl driver that keeps a whole tier in one SQLite file, for disks that limit the file count."""

import posixpath
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager

from tierctl.errors import Denied, Full, Missing, Unreachable
from tierctl.tiers.driver import Driver, Entry, Options, Stream
from tierctl.tiers.layout import temporary_name


class SqliteOptions(Options):
    lock_wait: float = 30  # Seconds to wait for another connection's transaction.


class SqliteDriver(Driver):
    """Stores each file as rows of (name, start, data). A row with start -1 lets an empty file exist."""

    options_type = SqliteOptions
    per_node = True  # SQLite's locks are not safe on a network file system.

    def list(self, folder: str) -> Sequence[Entry]:
        with self._transaction() as db:  # "0" is the character after "/".
            query = "SELECT DISTINCT name FROM blocks WHERE name > ? AND name < ?"
            rows = db.execute(query, (f"{folder}/", f"{folder}0")).fetchall()
        below = (name[len(folder) + 1 :].partition("/") for (name,) in rows)
        return sorted({Entry(first, bool(slash)) for first, slash, _ in below})

    def read(self, name: str, offset: int, into: memoryview) -> int:
        query = """SELECT start, data FROM blocks WHERE name = ? AND start < ?
                   AND (start < 0 OR start + length(data) > ?) ORDER BY start"""
        with self._transaction() as db:
            rows = db.execute(query, (name, offset + len(into), offset)).fetchall()
        if not rows:
            raise Missing(f"{self.path} has no {name}")
        done = 0
        for start, data in rows[1:]:
            piece = memoryview(data)[offset + done - start :][: len(into) - done]
            into[done : done + len(piece)] = piece
            done += len(piece)
        return done

    def write(self, name: str, stream: Stream) -> None:
        # Each block has its own transaction, so other calls can run in between. If the process is killed,
        # tierctl later deletes the temporary file.
        temporary = posixpath.join(posixpath.dirname(name), temporary_name())
        size = 0
        try:
            for block in stream:
                with self._transaction() as db:
                    db.execute("INSERT INTO blocks VALUES (?, ?, ?)", (temporary, size, block.data))
                size += len(block.data)
            with self._transaction() as db:
                db.execute("DELETE FROM blocks WHERE name = ?", (name,))
                db.execute("UPDATE blocks SET name = ? WHERE name = ?", (name, temporary))
                db.execute("INSERT INTO blocks VALUES (?, -1, x'')", (name,))  # Marks the file as existing.
                stream.alive()
        except BaseException:
            self.delete(temporary)
            raise

    def delete(self, name: str) -> None:
        with self._transaction() as db:
            db.execute("DELETE FROM blocks WHERE name = ?", (name,))

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        try:  # A connection for each call, since calls come from many threads.
            with closing(sqlite3.connect(self.path, self.options.lock_wait)) as db, db:
                db.execute("CREATE TABLE IF NOT EXISTS blocks (name, start, data, PRIMARY KEY (name, start))")
                yield db
        except sqlite3.Error as error:
            kind = Full if "is full" in str(error) else Denied if "readonly" in str(error) else Unreachable
            raise kind(f"{self.path}: {error}") from error
