"""The command `tierctl drill`."""

import math
import signal
import sys
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from tierctl.engine.operations.drill.restores import FAILURES, TimedRestore, drill_tiers
from tierctl.engine.storage.run import Run
from tierctl.errors import Frozen, NotFound, UsageError
from tierctl.policies.config.units import format_duration, format_rate, format_size, parse_duration
from tierctl.policies.planning.lineage import LATEST
from tierctl.tools import changes, options, progress, render

if TYPE_CHECKING:  # That module imports torch.
    from tierctl.engine.operations.drill.resume_check import Settings

_SCRIPT_OPTIONS = ("every", "compare", "rtol", "atol", "skip", "allow_run", "timeout")
_WORDS = "A checkpoint (default: latest), or a training script's command line."
_Repeatable = list[str] | None


def command(
    ctx: typer.Context,
    words: Annotated[list[str] | None, typer.Argument(metavar="CKPT | -- COMMAND", help=_WORDS)] = None,
    source: Annotated[str | None, options.tier("--from", "Test only this tier.")] = None,
    every: Annotated[int, options.positive("--every", "Make COMMAND save every N steps.")] = 5,
    compare: Annotated[int, options.positive("--compare", "Compare N checkpoints after the resume.")] = 2,
    rtol: Annotated[float, typer.Option(metavar="R", help="Relative tolerance for floats.")] = 0,
    atol: Annotated[float, typer.Option(metavar="A", help="Absolute tolerance for floats.")] = 0,
    skip: Annotated[_Repeatable, typer.Option(metavar="PATH", help="A value to ignore. Repeatable.")] = None,
    allow_run: Annotated[
        _Repeatable, typer.Option(metavar="RUN", help="Another run that COMMAND may open. Repeatable.")
    ] = None,
    timeout: Annotated[str, typer.Option(metavar="TIME", help="Time limit for each run of COMMAND.")] = "30m",
    as_json: options.Json = False,
) -> None:
    """Time a restore from each tier, or test that a script resumes.

    Without "-- COMMAND", it times a verified restore from each tier and compares that with the policy's
    rto (recovery time objective). With "-- COMMAND", it runs that training script in a scratch run, stops
    it, resumes it from each tier, and compares its later checkpoints with those of an uninterrupted run.

    Examples:
      tierctl drill
      tierctl drill 500 --from lustre
      tierctl drill --every 10 -- python train.py
    """
    names, script = _split(words or [])
    if not script:
        for option in (p for p in ctx.command.params if p.name in _SCRIPT_OPTIONS):
            if ctx.params[str(option.name)] not in (option.default, (), []):
                raise UsageError(f'{option.opts[0]} is for a script; add "-- COMMAND"')
        return _time_restores(options.run_of(ctx), names[0] if names else LATEST, source, as_json)
    if not all(0 <= tolerance < math.inf for tolerance in (rtol, atol)):
        raise UsageError("--rtol and --atol take a number that is not negative, like 1e-5")
    run = options.run_of(ctx)
    seconds = options.parsed("--timeout", timeout, parse_duration)

    from tierctl.engine.operations.drill.compare import Tolerance
    from tierctl.engine.operations.drill.resume_check import Settings

    allowed = tuple(options.parsed("--allow-run", name, options.parse_name) for name in allow_run or ())
    settings = Settings(script, every, compare, seconds, Tolerance(rtol, atol, tuple(skip or ())), allowed)
    return _test_script(run, settings, source, as_json)


def _split(words: list[str]) -> tuple[list[str], list[str]]:
    """Splits the arguments into the checkpoint's name and the script. Typer does not say where "--" was."""
    script = sys.argv[sys.argv.index("--") + 1 :] if "--" in sys.argv else []
    names, example = words[: len(words) - len(script)], "as in: drill -- python train.py"
    if "--" in sys.argv and (names or not script):
        raise UsageError(f'"--" takes a command after it and no checkpoint before it, {example}')
    if names[1:]:
        raise UsageError(f'name one checkpoint, or put "--" before a command, {example}')
    return names, script


def _time_restores(run: Run, name: str, source: str | None, as_json: bool) -> None:
    with progress.meter() as meter:
        results = drill_tiers(run, name, source, meter)
    if as_json:
        render.as_json({"run": run.policy.run, "tiers": list(map(asdict, results))})
    else:
        render.table(["TIER", "STEP", "BEHIND", "BYTES", "TIME", "RATE", "RTO", "RESULT"], map(_row, results))
    changes.exit_if_failed([result.error for result in results if result.error])
    if not any(result.was_drilled for result in results):
        reasons = "; ".join(f'tier "{result.name}": {result.note}' for result in results)
        can_wait = any(result.result in ("frozen", "overtaken") for result in results)
        raise (Frozen if can_wait else NotFound)(f"nothing was drilled: {reasons}")


def _row(timed: TimedRestore) -> list[object]:
    behind = f"{render.count(timed.steps_behind or 0, 'step')}, {format_duration(timed.seconds_behind or 0)}"
    result = timed.result.upper() if timed.result in FAILURES else timed.result
    return [
        timed.name,
        timed.step,
        behind if timed.steps_behind else None,
        timed.bytes and format_size(timed.bytes),
        timed.seconds and format_duration(timed.seconds),
        timed.bytes and timed.seconds and format_rate(timed.bytes / timed.seconds),
        timed.rto and format_duration(timed.rto),
        f"{result}: {timed.note}" if timed.note else result,
    ]


def _exit_once(number: int, _: object) -> None:
    """Exits on a signal, and ignores repeats of it so that they do not interrupt the cleanup."""
    signal.signal(number, lambda *_: None)
    sys.exit(128 + number)


def _test_script(run: Run, settings: "Settings", source: str | None, as_json: bool) -> None:
    from tierctl.engine.operations.drill.resume_check import check_resume

    for number in (signal.SIGTERM, signal.SIGHUP):  # By default they would end the process without cleanup.
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, _exit_once)
    outcome = check_resume(run, settings, source, render.note)
    if as_json:
        render.as_json({"run": run.policy.run, **asdict(outcome)})
    else:
        steps = outcome.resumed_step, ", ".join(map(str, outcome.compared_steps))
        rows = ([t.name, *steps, t.result.upper() if t.error else t.result] for t in outcome.tiers)
        render.table(["TIER", "RESUMED", "COMPARED", "RESULT"], rows)
    if output := next(filter(None, [outcome.output, *(tier.output for tier in outcome.tiers)]), None):
        render.note("the script's last lines before its first failure:")
        for line in output.split("\n"):
            print(f"  | {render.plain(line.expandtabs())}", file=sys.stderr)
    changes.exit_if_failed(outcome.failures)
