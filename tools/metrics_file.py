"""Writes the file that the node exporter's textfile collector reads, and stores the counters beside it."""

from pathlib import Path

from tierctl.engine.operations.counters import Counters
from tierctl.engine.storage.run import Run
from tierctl.errors import Error
from tierctl.tiers.format import document
from tierctl.tools import output_file, render


class MetricsFile:
    """The target of `status --prometheus --to`. Beside NAME.prom, the counters are stored in NAME.ledger."""

    def __init__(self, path: Path) -> None:
        output_file.require_replaceable(path, b"# help ", "a file of metrics")
        self._path = path
        # A path with another suffix may be /dev/stdout, beside which nothing can be stored.
        self._counters = path.with_suffix(".ledger") if path.suffix == ".prom" else None
        if not self._counters:
            render.warning(f"the textfile collector will not read {path}: its name does not end in .prom")

    def read_counters(self, run: Run) -> Counters:
        """Returns the stored counters, or empty ones if they are missing, unreadable or from another run."""
        stored = empty = Counters.empty(run)
        try:
            if self._counters and self._counters.exists():
                stored = document.decode(Counters, self._counters.read_bytes(), str(self._counters))
        except (Error, OSError) as error:
            render.warning(f"{error}; the whole journal is read again")
        return stored if stored.home == empty.home else empty

    def write(self, text: str, counters: Counters) -> None:
        """Writes the counters and then the metrics, so that stored counters never lag scraped ones."""
        try:
            if self._counters:
                output_file.write(self._counters, document.encode(counters).decode())
        except Error as error:
            render.warning(error)
        output_file.write(self._path, text)
