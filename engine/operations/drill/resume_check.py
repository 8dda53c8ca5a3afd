"""Checks that a training script which resumes from each tier continues as if it had never stopped.

The script first runs without interruption, as the control. Each resumed run is compared with that.
"""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from tierctl.engine.operations.drill.compare import Difference, Tolerance, differences
from tierctl.engine.operations.drill.launcher_guard import LauncherGuard
from tierctl.engine.operations.drill.scratch import Scratch
from tierctl.engine.operations.drill.script import ScriptResult, run_script
from tierctl.engine.storage.journal import Event, Journal
from tierctl.engine.storage.run import Run
from tierctl.errors import Error, UsageError
from tierctl.policies.config.drill_override import DRILL_VARIABLE, DrillOverride
from tierctl.policies.config.units import format_duration
from tierctl.tiers.format.manifest import Manifest

Saved = dict[int, Manifest]
"""The checkpoints that one start of the script has saved, by step."""
Result = Literal["ok", "differs", "nondeterministic", "not_restored", "failed"]


@dataclass(frozen=True)
class Settings:
    """The options of `tierctl drill -- COMMAND`."""

    command: Sequence[str]
    every: int
    compared: int
    """How many checkpoints after the resumed one are compared."""
    timeout: float
    tolerance: Tolerance
    allowed_runs: tuple[str, ...]


@dataclass(frozen=True)
class Resumed:
    """The result of the resume from one tier. The field names are keys of `drill --json`."""

    name: str
    result: Result = "ok"
    difference: Difference | None = None
    error: str | None = None
    output: str | None = None
    """The script's last lines, if it failed."""


@dataclass
class Outcome:
    """The result of the whole check. The field names are keys of `drill --json`."""

    resumed_step: int | None = None
    compared_steps: list[int] = field(default_factory=list)
    tiers: list[Resumed] = field(default_factory=list)
    error: str | None = None
    """Why the control failed, if it did."""
    output: str | None = None

    @property
    def failures(self) -> list[str]:
        return [error for error in (self.error, *(tier.error for tier in self.tiers)) if error]


class _ScriptFailed(Error):
    """A start of the script did not save what the check needs."""

    def __init__(self, message: str, ended: ScriptResult, result: Result = "failed") -> None:
        super().__init__(message)
        self.result = result
        self.output = ended.output


def check_resume(run: Run, settings: Settings, only: str | None, notify: Callable[[str], None]) -> Outcome:
    """Runs the check in a scratch run. Of the real run, only the journal changes.

    `notify` gets a message before each start of the script.
    """
    if only is not None and run.policy.tier(run.tier(only).name).takes_only_weights:
        raise UsageError(f'tier "{only}" takes only weights, from which no script can resume; name another')
    whole = [name for name in run.tiers if not run.policy.tier(name).takes_only_weights]
    tiers = whole if only is None else [run.tier(only).name]
    outcome = Outcome()
    began = time.monotonic()
    try:
        with Scratch(run.policy, settings.every) as scratch:
            check = _ResumeCheck(run, scratch, settings, notify)
            outcome.resumed_step, *outcome.compared_steps = check.make_control()
            outcome.tiers = [check.resume_from(tier) for tier in tiers]
    except UsageError:
        raise
    except Error as error:
        outcome.error, outcome.output = str(error), getattr(error, "output", None)
    # The journal omits the command, whose arguments may contain a secret.
    reason = f"a script, resumed from {', '.join(tiers)}"
    failure = "; ".join(outcome.failures) or None
    journal = Journal(run)
    journal.record(Event(action="drill", seconds=time.monotonic() - began, reason=reason, error=failure))
    journal.flush()
    return outcome


class _ResumeCheck:
    """Runs the control and the resumes.

    Each resume starts from the control's own checkpoint, so the script need not seed its initial state.
    """

    def __init__(self, run: Run, scratch: Scratch, settings: Settings, notify: Callable[[str], None]) -> None:
        self._real_home = run.home
        self._scratch = scratch
        self._settings = settings
        self._notify = notify
        allowed = settings.allowed_runs
        self._override = DrillOverride(run=run.policy.run, scratch=scratch.policy, allowed=allowed)
        self._control: Saved = {}
        self._noise: set[str] | None = None

    def make_control(self) -> list[int]:
        """Runs the control, and returns the steps of its checkpoints.

        It waits for one more checkpoint than it needs, since a step may be saved twice.
        """
        self._notify("running without interruption, as the control")
        count = 1 + self._settings.compared
        saved, ended = self._start("the control", lambda saved: len(saved) > count)
        if len(saved) < 2:
            raise _ScriptFailed(_why_too_few(saved), ended)
        self._control = dict(list(saved.items())[:count])
        self._scratch.store_controls(self._control.values())
        return list(self._control)

    def resume_from(self, tier: str) -> Resumed:
        """Resumes the control's first checkpoint from `tier`, and compares the later ones."""
        first, *later = self._control
        self._notify(f"resuming step {first} from {tier}")
        what = f'the resume of step {first} from tier "{tier}"'
        try:
            self._scratch.leave_only(self._control[first], tier)
            saved = self._run_through_control_steps(what, self._control[first])
            found = next(filter(None, (self._differences(saved[step]) for step in later)), None)
            return self._diagnose(Resumed(tier), what, found) if found else Resumed(tier)
        except _ScriptFailed as error:
            return Resumed(tier, error.result, error=str(error), output=error.output)
        except UsageError:
            raise
        except Error as error:
            return Resumed(tier, "failed", error=f"{what} failed: {error}")

    def _diagnose(self, resumed: Resumed, what: str, found: list[Difference]) -> Resumed:
        """Decides whether the resume is wrong or the script is nondeterministic.

        A value that also differs between two controls is no evidence of a wrong resume.
        """
        try:
            noise = self._noisy_paths()
        except _ScriptFailed as error:
            message = f"{what} differs from the control: {found[0]}; the cause is unknown, since {error}"
            return replace(resumed, result="differs", difference=found[0], error=message, output=error.output)
        if wrong := [difference for difference in found if difference.path not in noise]:
            message = (
                f"{what} is wrong: {wrong[0]}{_others(wrong)}. Two uninterrupted starts match here, so "
                "something that training depends on, such as the data position, is not saved or not restored"
            )
            return replace(resumed, result="differs", difference=wrong[0], error=message)
        message = (
            f"{what} cannot be judged: {found[0]}{_others(found)}. The script is not deterministic even "
            "without a resume; seed it, allow for noise with --rtol and --atol, or --skip what must differ"
        )
        return replace(resumed, result="nondeterministic", difference=found[0], error=message)

    def _noisy_paths(self) -> set[str]:
        """The paths at which a second control differs from the first."""
        if self._noise is None:
            self._notify("running a second control, to see whether the script is deterministic")
            self._scratch.wipe()
            saved = self._run_through_control_steps("the second control", None)
            self._noise = {d.path for step in list(self._control)[1:] for d in self._differences(saved[step])}
        return self._noise

    def _differences(self, checkpoint: Manifest) -> list[Difference]:
        with (
            self._scratch.read_control(self._control[checkpoint.step]) as control,
            self._scratch.read(checkpoint) as other,
        ):
            return differences(control, other, self._settings.tolerance)

    def _run_through_control_steps(self, what: str, resumed: Manifest | None) -> Saved:
        later = list(self._control)[1:]
        saved, ended = self._start(what, lambda saved: max(saved, default=0) > later[-1], resumed)
        if not saved.keys() >= {*later}:
            raise _ScriptFailed(
                f"{what} saved {_steps(list(saved))}, where the control saved {_steps(later)}; the script "
                "must continue after the restored step, and save by ckpt.due(step) or by steps of its own",
                ended,
            )
        return saved

    def _start(
        self, what: str, is_enough: Callable[[Saved], bool], resumed: Manifest | None = None
    ) -> tuple[Saved, ScriptResult]:
        """Runs the script until `is_enough` holds for what it has saved. Raises _ScriptFailed."""
        scratch, timeout = self._scratch, self._settings.timeout

        def has_enough() -> bool:
            if saved := scratch.saved(resumed):
                guard.release()
            return is_enough(saved)

        with LauncherGuard(self._real_home) as guard:
            if self._control:  # The control has shown that this command reaches the scratch run.
                guard.release()
            ended = run_script(self._settings.command, self._override, has_enough, timeout, guard)
            saved = scratch.saved(resumed)
            if not saved and (ended.lost_variable or guard.launcher):
                if not ended.status and not ended.lost_variable:
                    guard.extend()
                raise _ScriptFailed(f"{what} saved nothing: {_why_outside(guard.launcher)}", ended)
        so_far = f"having saved {_steps(list(saved))}"
        if resumed and ended.started_over:
            advice = "the script started over; it must call restore before it trains"
            raise _ScriptFailed(f"{what} never happened: {advice}", ended, "not_restored")
        if ended.timed_out:
            stopped = f"{what} was stopped after {format_duration(timeout)}, {so_far}"
            raise _ScriptFailed(f"{stopped}; raise --timeout, or have it save sooner", ended)
        if ended.status and not is_enough(saved):
            if "is full" in ended.output:
                so_far += "; a drill needs room for about eight checkpoints, whatever keep says"
            raise _ScriptFailed(f"{what} ended with status {ended.status}, {so_far}", ended)
        return saved, ended


def _why_outside(launcher: str | None) -> str:
    """Explains a script that ran outside the drill, because of a launcher or a cleared environment."""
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
    """Summarises the further differences by top-level key, where a data loader or a generator stands out."""
    paths = [*dict.fromkeys(difference.path for difference in found)][1:]
    keys = ", ".join([*dict.fromkeys(path.partition(".")[0] for path in paths)][:8])
    return f" (and {len(paths)} more, in {keys})" if paths else ""
