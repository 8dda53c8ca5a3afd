"""Shows whether a training script that resumes from each tier goes on as if it had never stopped."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from tierctl.engine.operations.drill.compare import Difference, Tolerance
from tierctl.engine.operations.drill.contents import differences
from tierctl.engine.operations.drill.notice import Notice
from tierctl.engine.operations.drill.scratch import Scratch
from tierctl.engine.operations.drill.script import Ending, run_script
from tierctl.engine.storage.journal import Event, Journal
from tierctl.engine.storage.run import Run
from tierctl.errors import Error, UsageError
from tierctl.policies.config.drill_override import DRILL_VARIABLE, DrillOverride
from tierctl.policies.config.units import format_duration
from tierctl.tiers.format.manifest import Manifest

Saved = dict[int, Manifest]
Result = Literal["ok", "differs", "nondeterministic", "not_restored", "failed"]


@dataclass(frozen=True)
class Settings:
    command: Sequence[str]
    every: int
    compared: int
    """How many checkpoints after the one that is resumed."""
    timeout: float
    leeway: Tolerance
    allowed_runs: tuple[str, ...]


@dataclass(frozen=True)
class Resumed:
    name: str
    result: Result = "ok"
    difference: Difference | None = None
    error: str | None = None
    output: str | None = None
    """The script's last lines, if it failed."""


@dataclass
class Outcome:
    resumed_step: int | None = None
    compared_steps: list[int] = field(default_factory=list)
    tiers: list[Resumed] = field(default_factory=list)
    error: str | None = None
    """Why there is no control."""
    output: str | None = None

    @property
    def failures(self) -> list[str]:
        return [error for error in (self.error, *(tier.error for tier in self.tiers)) if error]


class _ScriptFailed(Error):
    def __init__(self, message: str, ending: Ending, result: Result = "failed") -> None:
        super().__init__(message)
        self.result = result
        self.output = ending.output


def rehearse(run: Run, settings: Settings, only: str | None, tell: Callable[[str], None]) -> Outcome:
    """Of the real run, only the journal changes. `tell` hears of each start of the script."""
    tiers = list(run.tiers) if only is None else [run.tier(only).name]
    outcome, began = Outcome(), time.monotonic()
    try:
        with Scratch(run.policy, settings.every) as scratch:
            rehearsal = _Rehearsal(run, scratch, settings, tell)
            outcome.resumed_step, *outcome.compared_steps = rehearsal.make_control()
            outcome.tiers = [rehearsal.resume_from(tier) for tier in tiers]
    except UsageError:
        raise
    except Error as error:
        outcome.error, outcome.output = str(error), getattr(error, "output", None)
    # Without the command, whose arguments may hold a secret.
    reason = f"a script, resumed from {', '.join(tiers)}"
    failure = "; ".join(outcome.failures) or None
    journal = Journal(run)
    journal.record(Event(action="drill", seconds=time.monotonic() - began, reason=reason, error=failure))
    journal.flush()
    return outcome


class _Rehearsal:
    """Each resume starts from the control's own checkpoint, so a script need not seed its start."""

    def __init__(self, run: Run, scratch: Scratch, settings: Settings, tell: Callable[[str], None]) -> None:
        self._real_home = run.home
        self._scratch = scratch
        self._settings = settings
        self._tell = tell
        self._diversion = DrillOverride(
            run=run.policy.run, scratch=scratch.policy, allowed=settings.allowed_runs
        )
        self._control: Saved = {}
        self._noise: set[str] | None = None

    def make_control(self) -> list[int]:
        """Returns its steps. The script runs on to one more, since it may save a step twice."""
        self._tell("running the control")
        count = 1 + self._settings.compared
        saved, ending = self._start("the control", lambda saved: len(saved) > count)
        if len(saved) < 2:
            raise _ScriptFailed(_why_too_few(saved), ending)
        self._control = dict(list(saved.items())[:count])
        self._scratch.shelve(self._control.values())
        return list(self._control)

    def resume_from(self, tier: str) -> Resumed:
        first, *later = self._control
        self._tell(f"resuming step {first} from {tier}")
        what = f'the resume of step {first} from tier "{tier}"'
        try:
            self._scratch.leave_only(self._control[first], tier)
            saved = self._start_as_far_as_control(what, self._control[first])
            found = next(filter(None, (self._differences(saved[step]) for step in later)), None)
            return self._diagnose(Resumed(tier), what, found) if found else Resumed(tier)
        except _ScriptFailed as error:
            return Resumed(tier, error.result, error=str(error), output=error.output)
        except UsageError:
            raise
        except Error as error:
            return Resumed(tier, "failed", error=f"{what} failed: {error}")

    def _diagnose(self, resumed: Resumed, what: str, found: list[Difference]) -> Resumed:
        """A value that differs between two uninterrupted starts says nothing about the resume."""
        try:
            noise = self._noisy_paths()
        except _ScriptFailed as error:
            message = f"{what} differs from the control: {found[0]}; the cause is unknown, since {error}"
            return replace(resumed, result="differs", difference=found[0], error=message, output=error.output)
        if wrong := [difference for difference in found if difference.path not in noise]:
            message = (
                f"{what} is wrong: {wrong[0]}{_others(wrong)}. Two uninterrupted starts agree on this, so "
                "something that training depends on, such as the data position, is not saved or not restored"
            )
            return replace(resumed, result="differs", difference=wrong[0], error=message)
        message = (
            f"{what} cannot be judged: {found[0]}{_others(found)}. The script is not deterministic even "
            "without a resume; seed it, allow for noise with --rtol and --atol, or --skip what must differ"
        )
        return replace(resumed, result="nondeterministic", difference=found[0], error=message)

    def _noisy_paths(self) -> set[str]:
        if self._noise is None:
            self._tell("running a second control, to see whether the script is deterministic")
            self._scratch.wipe()
            saved = self._start_as_far_as_control("the second control", None)
            self._noise = {d.path for step in list(self._control)[1:] for d in self._differences(saved[step])}
        return self._noise

    def _differences(self, checkpoint: Manifest) -> list[Difference]:
        with (
            self._scratch.reading_shelved(self._control[checkpoint.step]) as control,
            self._scratch.reading(checkpoint) as other,
        ):
            return differences(control, other, self._settings.leeway)

    def _start_as_far_as_control(self, what: str, resumed: Manifest | None) -> Saved:
        later = list(self._control)[1:]
        saved, ending = self._start(what, lambda saved: max(saved, default=0) > later[-1], resumed)
        if not saved.keys() >= {*later}:
            raise _ScriptFailed(
                f"{what} saved {_steps(list(saved))}, where the control saved {_steps(later)}; the script "
                "must go on after the restored step, and save by ckpt.due(step) or by steps of its own",
                ending,
            )
        return saved

    def _start(
        self, what: str, is_enough: Callable[[Saved], bool], resumed: Manifest | None = None
    ) -> tuple[Saved, Ending]:
        scratch, timeout = self._scratch, self._settings.timeout

        def has_enough() -> bool:
            if saved := scratch.saved(resumed):
                notice.withdraw()
            return is_enough(saved)

        with Notice(self._real_home) as notice:
            if self._control:  # The control has shown that this command reaches the scratch run.
                notice.withdraw()
            ending = run_script(self._settings.command, self._diversion, has_enough, timeout, notice)
            saved = scratch.saved(resumed)
            if not saved and (ending.lost_variable or notice.launcher):
                if not ending.status and not ending.lost_variable:
                    notice.outlast()
                raise _ScriptFailed(f"{what} saved nothing: {_why_outside(notice.launcher)}", ending)
        so_far = f"having saved {_steps(list(saved))}"
        if resumed and ending.started_over:
            advice = "the script started over; it must call restore before it trains"
            raise _ScriptFailed(f"{what} never happened: {advice}", ending, "not_restored")
        if ending.is_late:
            advice = "raise --timeout, or have it save sooner"
            raise _ScriptFailed(
                f"{what} was stopped after {format_duration(timeout)}, {so_far}; {advice}", ending
            )
        if ending.status and not is_enough(saved):
            advice = "; a drill needs room for about eight checkpoints, whatever keep says" * (
                "is full" in ending.output
            )
            raise _ScriptFailed(f"{what} ended with status {ending.status}, {so_far}{advice}", ending)
        return saved, ending


def _why_outside(launcher: str | None) -> str:
    if launcher:
        return (
            f"the command runs {launcher}, and what that starts is outside the drill, so no job was let into "
            f"the real run meanwhile. Run the drill where the script runs, inside {launcher}"
        )
    return (
        f"the command removes {DRILL_VARIABLE} from the script's environment, as env -i and sudo do, so the "
        "script was refused the real run. Pass the variable on, or run the drill inside the wrapper"
    )


def _why_too_few(saved: Saved) -> str:
    if saved:
        return f"the control saved only {_steps(list(saved))}, too few to compare; lower --every"
    return (
        "the control ended without saving to the scratch run; the script must save through tierctl, in the "
        "foreground, on this machine, and with the environment that it is given"
    )


def _steps(steps: list[int]) -> str:
    listed = ", ".join(map(str, steps[:8])) + (", ..." if steps[8:] else "")
    return f"step{'s' * (len(steps) > 1)} {listed}" if steps else "nothing"


def _others(found: list[Difference]) -> str:
    """By their top keys, where a data loader or a generator stands out beside the weights that it moved."""
    paths = [*dict.fromkeys(difference.path for difference in found)][1:]
    keys = ", ".join([*dict.fromkeys(path.partition(".")[0] for path in paths)][:8])
    return f" (and {len(paths)} more, in {keys})" if paths else ""
