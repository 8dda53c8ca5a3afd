"""Sets a job, its failures and the nightly archive going, and sums up how the run went."""

from collections import Counter
from dataclasses import dataclass
from datetime import datetime, timedelta, timezone
from random import Random

import simpy

from tierctl.policies.capacity.history import History, Incident
from tierctl.policies.capacity.scenario import DAY, Timing
from tierctl.policies.capacity.simulate.job import Job
from tierctl.policies.capacity.simulate.storage import Process, Storage
from tierctl.policies.config.units import format_duration

_MONDAY_MORNING = datetime(2026, 1, 5, 9)
_FIRST_NIGHT = 17.5 * 3600
"""From then until 02:30."""


@dataclass(frozen=True)
class Hazards:
    """Failures depend on these and the MTBF alone, so that every policy meets the same ones."""

    seed: int = 0
    node_share: float = 0.3
    """Of the job's failures, those that also lose a node's memory and disk."""
    restart: float = 300.0
    """From a failure until the restore begins."""
    tier_mtbf: float | None = None
    """Between outages of each shared tier."""
    outage: float = 3600.0


@dataclass(frozen=True)
class Outcome:
    """In seconds. Useful, lost, saving and restarting add up to the run's length."""

    useful: float
    lost: float
    saving: float
    restarting: float
    worst_loss: float
    failures: Counter[str]
    restores: Counter[str]
    """How many came from each tier."""
    fresh_starts: int
    given_up: dict[str, int]
    was_full: set[str]
    history: History

    @property
    def goodput(self) -> float:
        return self.useful / (self.useful + self.lost + self.saving + self.restarting)


def simulate(timing: Timing, hazards: Hazards) -> Outcome:
    """The scenario must have `days`."""
    return _Play(timing, hazards).run()


class _Play:
    def __init__(self, timing: Timing, hazards: Hazards) -> None:
        assert timing.scenario.days
        start = _MONDAY_MORNING.replace(tzinfo=timing.policy.zone).astimezone(timezone.utc)
        self._timing = timing
        self._hazards = hazards
        self._length = timing.scenario.days * DAY
        self._clock = simpy.Environment()
        self._history = History([tier.name for tier in timing.policy.tiers], start, start)
        self._storage = Storage(self._clock, timing, self._history)
        self._failures: Counter[str] = Counter()

    def run(self) -> Outcome:
        clock, storage, policy = self._clock, self._storage, self._timing.policy
        job = Job(clock, self._timing, storage, self._history, self._hazards.restart, self._dice("metrics"))
        running = clock.process(job.run(self._length))
        if mtbf := self._timing.mtbf:
            clock.process(self._fail(running, mtbf))
        for tier in policy.tiers:
            if self._hazards.tier_mtbf and not tier.per_node:
                clock.process(self._take_down(tier.name, self._hazards.tier_mtbf))
        if any(tier.promote == "nightly" for tier in policy.tiers):
            clock.process(self._archive())
        clock.run()
        self._history.end = max(storage.now, self._history.start + timedelta(seconds=self._length))
        storage.explain_what_stays()
        restarting = job.spent["restarting"]
        return Outcome(
            useful=job.progress,
            lost=sum(job.losses),
            saving=self._length - job.spent["training"] - restarting,  # With a wait that never ended.
            restarting=restarting,
            worst_loss=max(job.losses, default=0.0),
            failures=self._failures,
            restores=job.restores,
            fresh_starts=job.fresh_starts,
            given_up=storage.given_up,
            was_full=storage.was_full,
            history=self._history,
        )

    def _dice(self, purpose: str) -> Random:
        return Random(f"{self._hazards.seed} {purpose}")

    def _fail(self, job: simpy.Process, mtbf: float) -> Process:
        dice = self._dice("job")
        while self._clock.now + (pause := dice.expovariate(1 / mtbf)) < self._length:
            yield self._clock.timeout(pause)
            job.interrupt()
            if dice.random() < self._hazards.node_share:
                self._note("node", "a node was lost")
                self._storage.lose_node()
            else:
                self._note("process", "a process failed")

    def _take_down(self, tier: str, mtbf: float) -> Process:
        dice, outage = self._dice(f"tier {tier}"), self._hazards.outage
        while self._clock.now + (pause := dice.expovariate(1 / mtbf)) < self._length:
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
