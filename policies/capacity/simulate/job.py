"""A simulated training job."""

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from random import Random

import simpy

from tierctl.policies.capacity.history import History, Stall
from tierctl.policies.capacity.scenario import Timing
from tierctl.policies.capacity.simulate.lifetimes import SAVED, Save
from tierctl.policies.capacity.simulate.storage import Process, Storage
from tierctl.policies.config.schema import TierPolicy
from tierctl.policies.planning.actions import Copy
from tierctl.policies.planning.context import Request
from tierctl.policies.planning.lineage import Lineage
from tierctl.tiers.format.manifest import Base, Line, Manifest, Metrics, Weights
from tierctl.tiers.layout import Generation, Position, base_id, checkpoint_id

_NOISE = 0.01
_BASE = base_id("0" * 64)


class Job:
    """Trains, saves, and after each failure resumes from the latest checkpoint. Times are in seconds."""

    def __init__(
        self,
        clock: simpy.Environment,
        timing: Timing,
        storage: Storage,
        history: History,
        restart: float,
        noise: Random,
    ) -> None:
        self.progress = 0.0
        """How long the model in memory has been trained."""
        self.spent = dict.fromkeys(("training", "restarting"), 0.0)
        self.losses: list[float] = []
        """The progress that each restart lost."""
        self.restores: Counter[str] = Counter()
        self.fresh_starts = 0
        """How often a failure left none of the saved checkpoints."""
        self._clock = clock
        self._timing = timing
        self._storage = storage
        self._history = history
        self._restart = restart
        self._noise = noise
        self._position = Position(Generation(1, "0" * 8), 0)
        self._line: Line = ()
        self._progress_of: dict[str, float] = {}
        self._last: Manifest | None = None
        self._committing = timing.committing
        self._stall = timing.stall
        self._template = _template_of(timing)
        self._metrics_read = [metric for tier in timing.policy.tiers for metric in tier.all_keep_metrics]

    def run(self, seconds: float) -> Process:
        """Train for `seconds`, and then close. A SimPy interrupt is a failure."""
        interval = self._timing.interval
        is_up = True
        while self._clock.now < seconds:
            with suppress(simpy.Interrupt):
                if not is_up:
                    with self._spending("restarting", seconds):
                        yield from self._recover()
                while self._clock.now < seconds:
                    with self._spending("training", seconds):
                        yield self._clock.timeout(min(interval, seconds - self._clock.now))
                    if (until := self._save_to_memory_only(interval, seconds)) is None:
                        yield from self._save()
                    else:
                        yield self._clock.timeout(until - self._clock.now)
            is_up = False
        if self._last:
            yield from self._storage.close(self._last)

    @contextmanager
    def _spending(self, activity: str, end: float) -> Iterator[None]:
        """Count the block's time towards an activity, up to the run's `end`."""
        began = min(self._clock.now, end)
        try:
            yield
        finally:
            seconds = min(self._clock.now, end) - began
            self.spent[activity] += seconds
            self.progress += seconds if activity == "training" else 0

    def _save_to_memory_only(self, interval: float, end: float) -> float | None:
        """Makes this save and the next ones at once, while they stay in memory and nothing else happens.

        Returns the time at which the last one ends, or None if this save needs the planner.
        """
        storage, last, now = self._storage, self._last, self._clock.now
        if not (last and self._position.sequence) or (served := storage.intervals_served()) is None:
            return None
        end, progress, training = min(end, self._clock.peek()), self.progress, self.spent["training"]
        saves, step, until = list[Save](), last.step, None
        while (sealed := now + self._stall) < end:
            previous, step, began = step, self._step_at(progress), storage.date(now)
            if step == previous or storage.memory_only.intervals(step, began) != served:
                break
            self.progress, self.spent["training"], until = progress, training, sealed
            saves.append(Save(self._next_id(step), step, began, storage.date(sealed)))
            self._history.stalls.append(Stall(began, step, sealed - now))
            now = sealed + interval
            progress, training = progress + (now - sealed), training + (now - sealed)
        if saves:
            storage.replace_in_memory(saves, self._as_last_checkpoint)
        return until

    def _as_last_checkpoint(self, save: Save) -> Manifest:
        self._last = self._new_checkpoint(save.id, save.step, save.began)
        return self._last

    def _save(self) -> Process:
        storage, began = self._storage, self._clock.now
        step = self._step_at(self.progress)
        checkpoint = self._new_checkpoint(self._next_id(step), step, storage.now)
        try:
            while not (tier := self._tier_with_room()):
                yield storage.changed
        finally:
            storage.request = Request()
        seconds = self._stall if tier is self._committing else self._timing.save(tier)
        yield from storage.write(Copy(checkpoint, tier.name, SAVED), seconds)
        self._history.stalls.append(Stall(checkpoint.time, checkpoint.step, self._clock.now - began))
        self._last = checkpoint
        storage.run_scheduler()

    def _tier_with_room(self) -> TierPolicy | None:
        """The tier to save to, or None to wait. A save waits for memory, but skips a full or dead disk."""
        storage, tiers = self._storage, self._timing.policy.training_tiers
        working = [tier for tier in tiers[tiers.index(self._committing) :] if tier.name not in storage.down]
        for tier in working:
            if not storage.has_room(tier):
                can_spill = tier.is_memory and any(map(storage.has_room, working[1:]))
                oldest = next(iter(storage.listings[tier.name].copies), None) if tier.is_memory else None
                incoming = None if can_spill else (tier.name, storage.next_size(tier))
                if storage.request != (request := Request(evict=oldest, incoming=incoming)):
                    storage.request = request
                    storage.run_scheduler()
            if storage.has_room(tier):
                return tier
            if tier.is_memory:
                break
            storage.was_full.add(tier.name)
        return None

    def _step_at(self, progress: float) -> int:
        return math.ceil(round(progress / self._timing.scenario.step_time, 3))

    def _next_id(self, step: int) -> str:
        """Names the next checkpoint, and notes the progress that it has."""
        self._position = Position(self._position.generation, self._position.sequence + 1)
        id = checkpoint_id(step, self._position)
        self._progress_of[id] = self.progress
        return id

    def _new_checkpoint(self, id: str, step: int, time: datetime) -> Manifest:
        own = {"id": id, "step": step, "time": time, "line": self._line, "metrics": self._metrics(step)}
        return self._template.model_copy(update=own)

    def _metrics(self, step: int) -> Metrics:
        """Makes up the metrics that the keep rules read. Scores improve at a falling rate, with noise."""
        found: Metrics = {name: step * growth for name, growth in self._timing.scenario.per_step.items()}
        metrics = self._metrics_read
        for name in (name for name, kind in metrics if kind == "counter"):
            found.setdefault(name, 0)  # Otherwise the tier would hold every copy until it appears.
        for name, kind in metrics:
            if kind != "counter":
                loss = (1 + step) ** -0.1 * self._noise.gauss(1, _NOISE)
                found.setdefault(name, loss if kind == "min" else 1 - loss)
        return found

    def _recover(self) -> Process:
        storage = self._storage
        yield self._clock.timeout(self._restart)
        while not self._can_restore(latest := Lineage(storage.inventory).latest):
            yield storage.changed
        progress = self._progress_of[latest.id] if latest else 0.0
        self.losses.append(self.progress - progress)
        self.fresh_starts += bool(self._last and not latest)
        self.progress = progress
        self._last = latest
        self._position = Position(Generation(self._position.generation.number + 1, "0" * 8), 0)
        self._line = self._line_through(latest) if latest else ()
        if latest:
            tier = self._timing.policy.tier(storage.inventory.sources(latest.id)[0])
            yield self._clock.timeout(self._timing.restore(tier, after_loss=storage.lost_nodes > 0))
            self.restores[tier.name] += 1
        storage.lost_nodes = 0

    def _can_restore(self, latest: Manifest | None) -> bool:
        """Whether the job can start. It waits out an outage that may hide a checkpoint.

        Without an outage, someone is assumed to fetch a checkpoint that training cannot reach.
        """
        reachable = {tier.name for tier in self._timing.policy.training_tiers}
        holders = self._storage.inventory.sources(latest.id) if latest else []
        return not reachable.isdisjoint(holders) or reachable.isdisjoint(self._storage.down)

    def _line_through(self, checkpoint: Manifest) -> Line:
        """The next generation's line. It omits generations with no copy left, which slow the planner."""
        listings = self._storage.listings.values()
        present = {
            copy.position.generation for listing in listings for copy in listing.with_weights.copies.values()
        }
        root, *later = (*checkpoint.line, checkpoint.position)
        return (root, *(position for position in later if position.generation in present))


def _template_of(timing: Timing) -> Manifest:
    """The fields that all of the job's manifests share."""
    policy, (base, weights, rest) = timing.policy, timing.sections
    return Manifest.model_construct(
        run=policy.run,
        base=Base.model_construct(id=_BASE, bytes=base) if base else None,
        weights=Weights.model_construct(paths=policy.weights, bytes=weights, rest_bytes=rest)
        if policy.keeps_weights
        else None,
        bytes=timing.scenario.bytes,
        parts=(),
    )
