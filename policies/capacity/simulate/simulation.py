"""Simulates a whole run, with its failures and its nightly archive, and sums up the outcome."""

from collections import Counter
from dataclasses import dataclass
from datetime import datetime, timedelta, timezone
from random import Random

import simpy

from tierctl.policies.capacity.history import History, Incident
from tierctl.policies.capacity.scenario import DAY, FailureModel, Timing
from tierctl.policies.capacity.simulate.job import Job
from tierctl.policies.capacity.simulate.storage import Process, Storage
from tierctl.policies.config.units import format_duration

_MONDAY_MORNING = datetime(2026, 1, 5, 9)
_FIRST_NIGHT = 17.5 * 3600
"""The seconds from Monday morning until 02:30, when the nightly job runs."""


@dataclass(frozen=True)
class Outcome:
    """How a simulated run went. The first four fields are seconds, and add up to the run's length."""

    useful: float
    lost: float
    saving: float
    restarting: float
    worst_loss: float
    failures: Counter[str]
    restores: Counter[str]
    """How many restores each tier served."""
    fresh_starts: int
    given_up: dict[str, int]
    was_full: set[str]
    history: History

    @property
    def goodput(self) -> float:
        return self.useful / (self.useful + self.lost + self.saving + self.restarting)


def simulate(timing: Timing, failure_model: FailureModel) -> Outcome:
    """Simulate a run. Its scenario must have `days`."""
    return _Simulation(timing, failure_model).run()


class _Simulation:
    """Starts the SimPy processes of one run: the job, its failures, tier outages and the archive."""

    def __init__(self, timing: Timing, failure_model: FailureModel) -> None:
        assert timing.scenario.days
        start = _MONDAY_MORNING.replace(tzinfo=timing.policy.zone).astimezone(timezone.utc)
        self._timing = timing
        self._failure_model = failure_model
        self._length = timing.scenario.days * DAY
        self._clock = simpy.Environment()
        self._history = History([tier.name for tier in timing.policy.tiers], start, start)
        self._storage = Storage(self._clock, timing, self._history)
        self._failures: Counter[str] = Counter()

    def run(self) -> Outcome:
        clock, storage, policy = self._clock, self._storage, self._timing.policy
        job = Job(
            clock, self._timing, storage, self._history, self._failure_model.restart, self._random("metrics")
        )
        running = clock.process(job.run(self._length))
        if mtbf := self._timing.mtbf:
            clock.process(self._fail_job(running, mtbf))
        for tier in policy.tiers:
            if self._failure_model.tier_mtbf and not tier.per_node:
                clock.process(self._take_down(tier.name, self._failure_model.tier_mtbf))
        if any(tier.promote == "nightly" for tier in policy.tiers):
            clock.process(self._archive())
        clock.run()
        self._history.end = max(storage.now, self._history.start + timedelta(seconds=self._length))
        storage.explain_what_stays()
        restarting = job.spent["restarting"]
        return Outcome(
            useful=job.progress,
            lost=sum(job.losses),
            saving=self._length - job.spent["training"] - restarting,  # Includes an unfinished save.
            restarting=restarting,
            worst_loss=max(job.losses, default=0.0),
            failures=self._failures,
            restores=job.restores,
            fresh_starts=job.fresh_starts,
            given_up=storage.given_up,
            was_full=storage.was_full,
            history=self._history,
        )

    def _random(self, purpose: str) -> Random:
        """A generator for each purpose, so that one kind of event does not shift the others."""
        return Random(f"{self._failure_model.seed} {purpose}")

    def _fail_job(self, job: simpy.Process, mtbf: float) -> Process:
        random = self._random("job")
        while self._clock.now + (pause := random.expovariate(1 / mtbf)) < self._length:
            yield self._clock.timeout(pause)
            job.interrupt()
            if random.random() < self._failure_model.node_share:
                self._note("node", "a node was lost")
                self._storage.lose_node()
            else:
                self._note("process", "a process failed")

    def _take_down(self, tier: str, mtbf: float) -> Process:
        random = self._random(f"tier {tier}")
        outage = self._failure_model.outage
        while self._clock.now + (pause := random.expovariate(1 / mtbf)) < self._length:
            yield self._clock.timeout(pause)
            self._note("tier", f"down for {format_duration(outage)}", tier)
            yield from self._storage.go_down(tier, outage)

    def _archive(self) -> Process:
        while self._clock.now + (pause := DAY - (self._clock.now - _FIRST_NIGHT) % DAY) < self._length:
            yield self._clock.timeout(pause)
            yield from self._storage.archive()

    def _note(self, kind: str, what: str, tier: str | None = None) -> None:
        self._failures[kind] += 1
        self._history.incidents.append(Incident(self._storage.now, what, tier))
