"""tierctl drill"""

import math
import signal
import sys
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from tierctl.engine.operations.drill.restores import FAILURES, Timed, drill_tiers
from tierctl.engine.storage.run import Run
from tierctl.errors import Frozen, NotFound, UsageError
from tierctl.policies.config.units import format_duration, format_rate, format_size
from tierctl.policies.planning.lineage import LATEST
from tierctl.tools import changes, options, progress, render

if TYPE_CHECKING:
    from tierctl.engine.operations.drill.resume_check import Settings

_FOR_A_COMMAND = ("every", "compare", "rtol", "atol", "skip", "allow_run", "timeout")


def command(
    context: typer.Context,
    words: Annotated[list[str] | None, typer.Argument(metavar="CKPT | -- COMMAND")] = None,
    source: Annotated[str | None, options.tier("--from", "Only this tier.")] = None,
    every: Annotated[
        int, options.whole("--every", metavar="STEPS", least=1, help="How often COMMAND is to save.")
    ] = 5,
    compare: Annotated[int, options.whole("--compare", least=1, help="Checkpoints after the resume.")] = 2,
    rtol: Annotated[float, typer.Option(metavar="R", help="Relative tolerance for floats.")] = 0,
    atol: Annotated[float, typer.Option(metavar="A", help="Absolute tolerance for floats.")] = 0,
    skip: Annotated[
        list[str] | None, typer.Option(metavar="PATH", help="A value that may differ. Repeatable.")
    ] = None,
    allow_run: Annotated[
        list[str] | None, typer.Option(metavar="RUN", help="Another run that COMMAND may open. Repeatable.")
    ] = None,
    timeout: Annotated[str, typer.Option(metavar="TIME", help="For each start of COMMAND.")] = "30m",
    as_json: options.Json = False,
) -> None:
    """Time a verified restore from each tier, against the policy's rto.

    With "-- COMMAND", run that training script in a scratch run instead: stop it, resume it from each
    tier, and compare its later checkpoints with those of an uninterrupted control.
    """
    names, script = _split(words or [])
    if not script:
        for option in (p for p in context.command.params if p.name in _FOR_A_COMMAND):
            if context.params[str(option.name)] not in (option.default, (), []):
                raise UsageError(f'{option.opts[0]} is for a script; add "-- COMMAND"')
        _time_restores(options.run_of(context), names[0] if names else LATEST, source, as_json)
        return
    if not all(0 <= tolerance < math.inf for tolerance in (rtol, atol)):
        raise UsageError("--rtol and --atol take a number that is not negative, like 1e-5")
    run, seconds = options.run_of(context), options.duration("--timeout", timeout)

    from tierctl.engine.operations.drill.compare import Tolerance
    from tierctl.engine.operations.drill.resume_check import Settings

    leeway = Tolerance(rtol, atol, tuple(skip or ()))
    allowed = tuple(options.parsed("--allow-run", name, options.name) for name in allow_run or ())
    _rehearse(run, Settings(script, every, compare, seconds, leeway, allowed), source, as_json)


def _split(words: list[str]) -> tuple[list[str], list[str]]:
    """Into the checkpoint's name and the command. The parser does not tell where "--" stood."""
    script = sys.argv[sys.argv.index("--") + 1 :] if "--" in sys.argv else []
    names = words[: len(words) - len(script)]
    if "--" in sys.argv and (names or not script):
        raise UsageError(
            '"--" takes a command after it and no checkpoint before it, as in: drill -- python train.py'
        )
    if names[1:]:
        raise UsageError('name one checkpoint, or put "--" before a command, as in: drill -- python train.py')
    return names, script


def _time_restores(run: Run, name: str, source: str | None, as_json: bool) -> None:
    with progress.meter() as meter:
        results = drill_tiers(run, name, source, meter)
    if as_json:
        render.as_json({"run": run.policy.run, "tiers": list(map(asdict, results))})
    else:
        render.table(["TIER", "STEP", "BEHIND", "BYTES", "TIME", "RATE", "RTO", "RESULT"], map(_row, results))
    changes.exit_for([result.error for result in results if result.error])
    if not any(result.was_drilled for result in results):
        reasons = "; ".join(f'tier "{result.name}": {result.note}' for result in results)
        can_wait = any(result.result in ("frozen", "overtaken") for result in results)
        raise (Frozen if can_wait else NotFound)(f"nothing was drilled: {reasons}")


def _row(timed: Timed) -> list[object]:
    behind = f"{render.count(timed.steps_behind or 0, 'step')}, {format_duration(timed.seconds_behind or 0)}"
    return [
        timed.name,
        timed.step,
        behind if timed.steps_behind else None,
        timed.bytes and format_size(timed.bytes),
        timed.seconds and format_duration(timed.seconds),
        timed.bytes and timed.seconds and format_rate(timed.bytes / timed.seconds),
        timed.rto and format_duration(timed.rto),
        ": ".join(
            filter(None, [timed.result.upper() if timed.result in FAILURES else timed.result, timed.note])
        ),
    ]


def _exit_once(number: int, _: object) -> None:
    """The same signal again must not cut the cleaning up short."""
    signal.signal(number, lambda *_: None)
    sys.exit(128 + number)


def _rehearse(run: Run, settings: "Settings", source: str | None, as_json: bool) -> None:
    from tierctl.engine.operations.drill.resume_check import rehearse

    for number in (signal.SIGTERM, signal.SIGHUP):  # So that they too leave time to clean up.
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, _exit_once)
    outcome = rehearse(run, settings, source, render.note)
    if as_json:
        render.as_json({"run": run.policy.run, **asdict(outcome)})
    else:
        steps = ", ".join(map(str, outcome.compared_steps))
        rows = (
            [t.name, outcome.resumed_step, steps, t.result.upper() if t.error else t.result]
            for t in outcome.tiers
        )
        render.table(["TIER", "RESUMED", "COMPARED", "RESULT"], rows)
    if output := next(filter(None, [outcome.output, *(tier.output for tier in outcome.tiers)]), None):
        render.note("the script's last lines before its first failure:")
        print(
            *(f"  | {render.plain(line.expandtabs())}" for line in output.split("\n")),
            sep="\n",
            file=sys.stderr,
        )
    changes.exit_for(outcome.failures)
