"""The file for the node exporter's textfile collector, and the ledger that lies beside it."""

from pathlib import Path

from tierctl.engine.operations.counters import Counters
from tierctl.engine.storage.run import Run
from tierctl.errors import Error
from tierctl.tiers.format import document
from tierctl.tools import render
from tierctl.tools.output import require_replaceable, write_whole


class Textfile:
    def __init__(self, path: Path) -> None:
        require_replaceable(path, b"# help ", "file of metrics")
        self._path = path
        # Under another name it is no collector's file; it may be /dev/stdout.
        self._ledger = path.with_suffix(".ledger") if path.suffix == ".prom" else None
        if not self._ledger:
            render.warning(
                f"the textfile collector will not read {path}, since its name does not end in .prom"
            )

    def ledger(self, run: Run) -> Counters:
        """The one of the last call, if that was for this run."""
        empty = Counters.empty(run)
        if not (self._ledger and self._ledger.exists()):
            return empty
        try:
            found = document.decode(Counters, self._ledger.read_bytes(), str(self._ledger))
        except (Error, OSError) as error:
            render.warning(f"{error}; the whole journal is read again")
            return empty
        return found if found.home == empty.home else empty

    def replace(self, text: str, ledger: Counters) -> None:
        """The ledger first, so that it never counts less than what has been scraped."""
        try:
            if self._ledger:
                write_whole(self._ledger, document.encode(ledger).decode())
        except Error as error:
            render.warning(error)
        write_whole(self._path, text)
