"""Writes the check's report, as Markdown, from whatever results the stages have recorded."""

import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

from benchmarks.gpu_check.settings import Settings
from benchmarks.gpu_check.stages import Outcome, Stage
from benchmarks.harness import Table, Target, ms

BARE_COPY, EAGER, LAZY = "limit: copy_ to pinned memory", "tierctl", "tierctl, lazy"
DCP, TORCH_SAVE, CUFILE = "dcp.async_save, cached stager", "torch.save", "cuFile, to disk"
PINNING, DRAINING = "while a slot is reserved and pinned", "while a checkpoint drains to disk"
_NOTES = ("tests", "resume", "state", "NUMA", "cuFile")
_LINES_OF_A_LOG = 60


def targets(results: Mapping[str, Any]) -> list[Target]:
    """Returns the targets whose figures were measured. The lazy one needs DCP's stall for the best peer."""
    eager, lazy, bare, dcp, torch_save = (
        results.get(f"{name}/stall") for name in (EAGER, LAZY, BARE_COPY, DCP, TORCH_SAVE)
    )
    found = []
    if eager and bare:
        found.append(Target("eager stall ÷ the bare copy", eager / bare, 1.1))
    if lazy and dcp:
        found.append(Target("lazy stall ÷ the best peer's", lazy / min(dcp, torch_save or dcp), 0.025))
    return found


def problems(settings: Settings, outcomes: Sequence[Outcome]) -> list[str]:
    """Returns the failed stages and the missed targets. With --rehearse, the targets are not checked."""
    judged = [] if settings.rehearsal else targets(settings.results())
    failed = [f"{outcome.stage.title}: {outcome.failure}" for outcome in outcomes if outcome.failure]
    return failed + [f"{target.what}: missed" for target in judged if not target.is_met]


def render(settings: Settings, outcomes: Sequence[Outcome], stages: Sequence[Stage]) -> str:
    results = settings.results()
    found = problems(settings, outcomes) + [f"{stage.title}: not run" for stage in stages[len(outcomes) :]]
    parts: list[object] = [
        "# GPU check: a rehearsal on the CPU, which says nothing about a GPU"
        if settings.rehearsal
        else "# GPU check",
        "\n".join(f"- **{problem}**" for problem in found) or "Everything passed.",
        "## Machine",
        "\n".join(f"- {name}: {value}" for name, value in results.get("machine", {}).items()),
        "## Stages",
        Table(["", "s", "result"], [_row_of(outcome) for outcome in outcomes]),
        "\n".join(f"- {name}: {results[name]}" for name in _NOTES if name in results),
        "## Saving and restoring, in ms",
        "Saves and restores use memory, unless the row or the column names the disk.",
        _table(
            results,
            [BARE_COPY, EAGER, LAZY, DCP, TORCH_SAVE, CUFILE],
            ["stall", "first stall", "wait at the fence", "until on disk", "restore", "restore from disk"],
        ),
        "## Training steps, in ms",
        _table(
            results,
            [PINNING, DRAINING],
            ["usual step", "median step", "longest step", "timed for", "lost in all"],
        ),
        "## Targets" + ", which a rehearsal need not meet" * settings.rehearsal,
        Table(["", "measured", "target", "met"], [target.row() for target in targets(results)]),
    ]
    for outcome in outcomes:
        if outcome.failure:
            end = outcome.log.read_text(errors="replace").splitlines()[-_LINES_OF_A_LOG:]
            parts += [f"## The end of {outcome.log.name}", textwrap.indent("\n".join(end), "    ")]
    return "\n\n".join(map(str, filter(None, parts))) + "\n"


def _row_of(outcome: Outcome) -> list[str]:
    return [outcome.stage.title, f"{outcome.seconds:.0f}", outcome.failure or "passed"]


def _table(results: Mapping[str, Any], rows: Sequence[str], columns: Sequence[str]) -> Table:
    cells = [[row, *(ms(results.get(f"{row}/{column}", 0)) for column in columns)] for row in rows]
    return Table(["", *columns], cells)
