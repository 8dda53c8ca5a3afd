"""When a save is due."""

from dataclasses import dataclass

from tierctl.policies.units import Interval


@dataclass
class Cadence:
    """A save that is due stays due until it is made. Times are monotonic seconds."""

    every: Interval
    since_time: float
    since_step: int | None = None

    def is_due(self, step: int, now: float) -> bool:
        if self.every.seconds is not None:
            return now - self.since_time >= self.every.seconds
        if self.since_step is None or step < self.since_step:
            self.since_step = max(0, step - 1)
        steps = self.every.steps or 1
        return step // steps > self.since_step // steps

    def reset(self, step: int | None, now: float) -> None:
        self.since_step, self.since_time = step, now
