"""What a training loop calls."""

import atexit
import operator
import threading
import time
from collections.abc import Iterator, Mapping, MutableMapping
from concurrent.futures import wait
from contextlib import contextmanager, suppress
from datetime import datetime, timezone
from functools import partial
from typing import Any, SupportsIndex

from tierctl.engine.cleanup import tidy_node_tier
from tierctl.engine.guard import Guard
from tierctl.engine.handle import Deadline, Handle
from tierctl.engine.job import Job
from tierctl.engine.landing import Facts, Landed
from tierctl.engine.mover_link import MoverLink
from tierctl.engine.reader import Reader
from tierctl.engine.resume import Restored, is_latest, is_new_run, read_from, resume, why_stranded
from tierctl.engine.run import Run, log
from tierctl.engine.saver import Saver
from tierctl.engine.state.restore import restore_into
from tierctl.engine.state.selection import Paths, Selection
from tierctl.engine.state.tree import has_optimizer, require_mapping
from tierctl.errors import Error, Refused, Replaced, SaveFailed, Timeout, UsageError
from tierctl.policies.cadence import Cadence
from tierctl.policies.lineage import LATEST, Name
from tierctl.policies.load import PolicySource, load_policy
from tierctl.tiers.manifest import Metrics
from tierctl.tiers.marks import Finish, Start, check_label
from tierctl.tiers.threads import spawn

_MOVER_EXIT_PATIENCE = 10.0


class Checkpointer:
    """Saves and restores one run's training state. Use it in a `with` block, or call `close`."""

    def __init__(self, policy: PolicySource) -> None:
        self.policy = load_policy(policy)
        self.stopping = False
        """Whether the last save answered a signal to stop."""
        self._run = Run(self.policy, training=True)
        self._job = Job(self._run)
        self._mover = MoverLink(self.policy)
        self._saver = Saver(self._run, self._job, self._mover)
        self._cadence = Cadence(self.policy.save.every, time.monotonic())
        self._lock = threading.Lock()
        self._guard = Guard()
        self._closed = False
        self._closes_at_exit = False
        self._to_warm_up: Mapping[Any, Any] | None = None
        self._last: Handle | None = None
        self._last_is_accounted_for = True
        self._last_landed: Landed | None = None
        self._stranded: str | None = None

    def __enter__(self) -> "Checkpointer":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None or (isinstance(error, SystemExit) and not error.code):
            self.close()
        else:
            self._close_after_failure()

    def restore(
        self,
        state: MutableMapping[Any, Any],
        checkpoint: Name = LATEST,
        only: Paths = None,
        skip: Paths = None,
        source: PolicySource | None = None,
    ) -> Restored | None:
        """Fill the objects and tensors of `state` in place, and replace its plain values.

        Returns None for a new run. `only` and `skip` take paths such as "model" or "model.head".
        `source` is another run, whose `checkpoint` is used only while this run has none; `only` and
        `skip` then describe that start, and do not apply once this run resumes from its own.
        """
        require_mapping(state)
        with self._exclusively("restore"):
            self._saver.lower_fence()
            with suppress(Error):  # It was logged, and the next save, wait or close raises it.
                self._await_landing(None)
            run, inventory = self._run, self._run.survey()
            self._to_warm_up = state
            is_new = is_new_run(run, inventory)
            if source is not None and not is_new:
                source, checkpoint, only, skip = None, LATEST, None, None
            if source is None and is_new and is_latest(checkpoint):
                if inventory.marks.of(Start):
                    log.warning('the run "%s" has saved before, but no checkpoint is left', self.policy.run)
                return None

            # Each checkpoint that is tried goes through them anew.
            only, skip = (list(paths) if isinstance(paths, Iterator) else paths for paths in (only, skip))

            def use(reader: Reader) -> None:
                restore_into(reader, state, Selection(only, skip))

            if source is None:
                _, restored, manifest = resume(run, inventory, checkpoint, use)
                self._job.restored(manifest, inventory, as_latest=is_latest(checkpoint))
                self._stranded = why_stranded(self.policy, inventory, manifest)
            else:
                _, restored = read_from(source, checkpoint, use)
                self._job.restored(None, inventory, as_latest=False)
            self._cadence.reset(restored.step if source is None else None, time.monotonic())
            if only is None and has_optimizer(state):  # A job that only evaluates needs no pool.
                self._warm_up()
            return restored

    def due(self, step: int) -> bool:
        """Whether the policy's `save.every` asks for a save now."""
        due = self._cadence.is_due(step, time.monotonic())
        if self._to_warm_up is not None and not due and not self._closed:
            self._warm_up()
        return due

    def save(
        self,
        step: SupportsIndex,
        state: Mapping[Any, Any],
        metrics: Mapping[str, Any] | None = None,
        pin: str | None = None,
    ) -> Handle:
        """Capture `state` as it is now. The rest happens in the background.

        `metrics` are numbers for the keep rules and for people; `pin` is a label that keeps the
        checkpoint for good. Raises if the checkpoint before this one was sealed nowhere.
        """
        label = None if pin is None else check_label(pin)
        facts = Facts(_as_step(step), datetime.now(timezone.utc), _as_metrics(metrics), label)
        with self._exclusively("save"):
            self._to_warm_up = None
            self._saver.lower_fence()
            if not self._last_is_accounted_for:
                try:
                    self._await_landing(None)
                finally:
                    self._last_is_accounted_for = True
            self._job.admit(facts.step)
            self._raise_if_replaced()
            self._close_at_exit()
            landing = self._saver.save(facts, state)
            self._last = Handle(facts.step, landing, self._run, self._mover, self._saver.fence, self._guard)
            self._last_is_accounted_for = False
            self._cadence.reset(facts.step, time.monotonic())
            return self._last

    def fence(self) -> None:
        """Wait until a lazy snapshot no longer reads the state. An optimizer's step does so by itself."""
        if fence := self._saver.fence:
            fence.wait()

    def wait(self, timeout: float | None = None) -> None:
        """Block until every save is on every `auto` tier that takes it, and the keep rules are applied."""
        with self._exclusively("wait"):
            if self._last:
                deadline = Deadline(timeout)
                self._await_landing(deadline.left)
                self._settle(deadline)

    def close(self, timeout: float | None = None) -> None:
        """Send the last checkpoint to every `auto` tier, apply the keep rules, and free the memory tier."""
        self._close(Deadline(timeout), clean=True)

    def _close_at_exit(self) -> None:
        if not self._closes_at_exit:
            self._closes_at_exit = True
            atexit.register(self._close_after_failure)

    def _close_after_failure(self) -> None:
        """The saves are still carried through, but the memory copy stays for a quick restart."""
        try:
            self._close(Deadline(None), clean=False)
        except Error as error:
            log.warning("%s", error)

    def _close(self, deadline: Deadline, *, clean: bool) -> None:
        if self._closed or self._guard.is_forked:
            return
        with self._exclusively("close"):
            self._closed, self._to_warm_up = True, None
            atexit.unregister(self._close_after_failure)
            patience = _MOVER_EXIT_PATIENCE
            try:
                if self._last:
                    self._finish(deadline, clean)
                elif self._stranded:
                    log.warning("%s", self._stranded)
            except Timeout:
                patience = 0
                raise
            finally:
                self._mover.stop(patience)
                self._saver.close()
            if self._last and clean:
                self._tidy_memory()

    def _tidy_memory(self) -> None:
        first, *lower = self.policy.training_tiers
        keeper = next((self._run.tiers[tier.name] for tier in lower if tier.promote == "auto"), None)
        if first.is_memory and keeper:
            with suppress(Error):
                tidy_node_tier(self._run, first.name, keeper.mark_names())

    def _finish(self, deadline: Deadline, clean: bool) -> None:
        lost = None
        try:
            self._saver.lower_fence()
            self._await_landing(deadline.left)
        except (SaveFailed, Refused, Replaced) as error:
            lost = error
        if landed := self._last_landed:
            wait([spawn(partial(self._record_finish, landed, clean))], deadline.left)
            try:
                self._settle(deadline, final=landed.manifest.id)
                if clean and not lost and self.policy.tiers[0].is_memory:
                    self._settle(deadline, release=True)
            except SaveFailed as error:
                raise SaveFailed(f"{lost}; {error}") if lost else error from None
        if lost:
            raise lost

    def _record_finish(self, last: Landed, clean: bool) -> None:
        generation, id = last.manifest.position.generation, last.manifest.id
        try:
            self._run.tiers[last.tier].add_mark(
                Finish(generation=generation, checkpoint=id if clean else None)
            )
        except Error as error:
            log.warning("the end of the job could not be recorded: %s", error)

    def _await_landing(self, timeout: float | None) -> None:
        if self._last:
            self._last_landed = self._last.landed(timeout)

    def _settle(self, deadline: Deadline, **orders: Any) -> None:
        assert self._last_landed
        last = self._last_landed.manifest
        serial = self._mover.order(afresh=True, **orders)
        report = self._mover.wait(
            lambda report: report.is_settled(serial),
            f"step {last.step} to be moved",
            deadline.left,
        )
        self._raise_if_replaced()
        if failures := [*report.failures, *filter(None, [report.blind, report.damaged.get(last.id)])]:
            raise SaveFailed("; ".join(failures))

    def _raise_if_replaced(self) -> None:
        start = self._job.start
        if start and self._mover.report.replaced == list(start.generation):
            raise self._job.replaced()

    def _warm_up(self) -> None:
        state, self._to_warm_up = self._to_warm_up, None
        if state is not None:
            self._close_at_exit()
            with suppress(Exception):  # Whatever is wrong with the state, `save` will say.
                self._saver.warm_up(state)

    @contextmanager
    def _exclusively(self, method: str) -> Iterator[None]:
        with self._guard.entering(method), self._lock:
            if self._closed:
                raise UsageError(f"{method} was called after close")
            yield


def _as_step(step: Any) -> int:
    with suppress(TypeError):
        if not isinstance(step, bool) and 0 <= operator.index(step) < 10**18:
            return operator.index(step)
    raise UsageError(f"a step is a whole number of at least 0, not {step!r:.60}")


def _as_metrics(metrics: Mapping[str, Any] | None) -> Metrics:
    if not isinstance(metrics, Mapping | None):
        raise UsageError(f'metrics are a dict, like {{"loss": loss}}, not a {type(metrics).__name__}')
    numbers: Metrics = {}
    for name, value in (metrics or {}).items():
        with suppress(AttributeError, RuntimeError, ValueError):
            value = value.item()
        if not (isinstance(name, str) and name.isprintable() and isinstance(value, int | float)):
            raise UsageError(f"a metric is a printable name with one number; {name!r} is {value!r:.60}")
        numbers[name] = int(value) if isinstance(value, int) else float(value)
    return numbers
