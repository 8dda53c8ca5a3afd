"""The restore loop: rank 0 chooses a checkpoint, all ranks read it, and a failure leads to the next."""

import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field
from datetime import datetime
from functools import partial
from typing import Any, Generic, TypeVar

from tierctl.engine.distributed.errors import as_error, as_failure
from tierctl.engine.distributed.group import RankGroup
from tierctl.engine.distributed.inventory import Choice
from tierctl.engine.distributed.peers import PeerDriver
from tierctl.engine.load.candidates import Candidate, Candidates, LoadOptions, NewRun, Rejection
from tierctl.engine.load.read_plan import open_planned, plan_reads
from tierctl.engine.load.weights import WeightsFilter
from tierctl.engine.storage.journal import Event
from tierctl.engine.storage.log_lines import log_event
from tierctl.engine.storage.reader import Reader
from tierctl.engine.storage.run import Run
from tierctl.engine.storage.weights_only import OnlyWeights
from tierctl.errors import Corrupt, Denied, Error, Frozen, Mismatch, TierError, Unreachable
from tierctl.policies.planning.lineage import Name
from tierctl.tiers.format.manifest import Metrics
from tierctl.tiers.util.log import log

T = TypeVar("T")
_Message = dict[str, Any]
"""What the ranks exchange, as JSON."""


@dataclass(frozen=True)
class Restored:
    """The checkpoint that `Checkpointer.restore` or `restore_dir` has loaded.

    Attributes:
        step: The step at which it was saved. Training continues with the next one.
        id: Its unique name, which `restore` and the commands accept.
        tier: The tier from which most of its bytes were read.
        metrics: The metrics that were given to `save`, and any that were added since.
        time: When `save` was called, in UTC.
        run: The run to which it belongs. It differs from the policy's run if it came from `source`.
        tags: The tags that were given to `save`.
        missing: The paths that the state has and the checkpoint lacks. They have kept their values.
        unexpected: The paths that the checkpoint has and the state lacks, other than top-level keys.
        resized: The paths of the tensors of which `resize` has filled the overlap.
    """

    step: int
    id: str
    tier: str
    metrics: Metrics
    time: datetime
    run: str
    tags: dict[str, str] = field(default_factory=dict)
    missing: list[str] = field(default_factory=list)
    unexpected: list[str] = field(default_factory=list)
    resized: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Target(Generic[T]):
    """What a checkpoint is read into: a live state, a new tree, a folder or an export."""

    load: Callable[[Reader], T]
    """Called on every rank, for each checkpoint that is tried."""
    call: str = "a restore"
    """The name of the collectives, which must be the same on all ranks."""
    overwritten: threading.Event = field(default_factory=threading.Event)
    """`load` sets it before it changes a live state. After a failure it is set on all ranks or none."""
    load_stored: Callable[[Any], T] | None = None
    """Like `load`, for a `StoredState`. None if the target cannot take a checkpoint of another format."""
    load_verified: Callable[[Reader], T] | None = None
    """Replaces `load` if a fallback may not cover all that a failed `load` has overwritten."""
    weights: WeightsFilter | None = None
    """None if `load` needs whole checkpoints. Otherwise it raises `OnlyWeights` if weights are too little."""


@dataclass(frozen=True)
class LoadResult(Generic[T]):
    """The outcome of `load`. `value` is what the target returned."""

    value: T
    restored: Restored
    warnings: list[str]
    choice: Choice | None
    """What rank 0 knew of the run when it chose the checkpoint. The other ranks have None."""
    bytes_read: int
    """The bytes of data that all ranks read from this checkpoint."""
    seconds: float

    def log_warnings(self) -> None:
        for warning in self.warnings:
            log.warning("%s", warning)

    def log_restore(self, reason: str = "") -> None:
        """Logs the restore at INFO. One rank calls it."""
        event = partial(Event, action="restore", checkpoint=self.restored.id, tier=self.restored.tier)
        log_event(event(bytes=self.bytes_read, seconds=self.seconds, reason=reason))


def load(
    run: Run, group: RankGroup, name: Name, target: Target[T], options: LoadOptions | None = None
) -> LoadResult[T]:
    """Reads the named checkpoint into `target`; for "latest", an older one if that cannot be read.

    Every rank of `group` calls it, and all return or all raise. Raises `NewRun` for a new run.
    """
    with group.working(target.call):
        return _Loop(
            run, group, target, Candidates(run, name, options or LoadOptions(), target.weights)
        ).run()


@dataclass
class _Loop(Generic[T]):
    """One call of `load`. Each pass has two collectives: rank 0 chooses, and then checks the ranks' reads."""

    _run: Run
    _group: RankGroup
    _target: Target[T]
    _candidates: Candidates
    _current: tuple[Candidate, Reader] | None = None
    """On rank 0: the candidate that is being tried, and the reader that holds its leases."""

    def run(self) -> LoadResult[T]:
        began = time.monotonic()
        outcome: _Message = {"must_list": True}
        while "restored" not in outcome:
            if outcome["must_list"]:
                self._run.gather_listings(self._target.call)
            with ExitStack() as leases:
                outcome = self._group.collective(self._target.call, decide=lambda _: self._choose(leases))
                if "new_run" in outcome:
                    raise NewRun(outcome["new_run"])
                if "plan" in outcome:
                    outcome = self._attempt(outcome["plan"], verifies_first=outcome["verifies_first"])
        return self._result(outcome, seconds=time.monotonic() - began)

    def _attempt(self, plan: _Message | None, *, verifies_first: bool) -> _Message:
        """Reads the candidate on this rank, and returns rank 0's decision. A single rank needs no plan."""
        group, call = self._group, self._target.call
        load = (verifies_first and self._target.load_verified) or self._target.load
        reader, failure = None, None
        try:
            with group.working(call), ExitStack() as stack:
                if plan is None:
                    assert self._current
                    reader = self._current[1]
                else:
                    reader = stack.enter_context(open_planned(self._run, group, plan))
                self._value: T = load(reader)
        except Exception as error:
            if group.size == 1 and not isinstance(error, Corrupt | TierError | OnlyWeights):
                raise
            failure = error
        report = _report(reader, failure) | {"overwritten": self._target.overwritten.is_set()}
        outcome: _Message = group.collective(call, lambda: report, self._judge)
        if outcome["overwritten"]:
            self._target.overwritten.set()
        if "fatal" in outcome:
            if isinstance(failure, Mismatch) and as_failure(failure) == outcome["fatal"]:
                raise failure  # A copy would lack its attributes.
            raise as_error(outcome["fatal"]) from failure
        if reader and "restored" in outcome:
            reader.warn_of_faults()
        return outcome

    def _result(self, outcome: _Message, seconds: float) -> LoadResult[T]:
        fields, choice = outcome["restored"], None
        if self._current:
            read, inventory = self._current[0].checkpoint, self._candidates.inventory
            checkpoint = inventory.checkpoints.get(read.checkpoint_id, read)
            choice = Choice(checkpoint, inventory, self._candidates.unlisted())
        restored = Restored(**fields | {"time": datetime.fromisoformat(fields["time"])})
        return LoadResult(self._value, restored, outcome["warnings"], choice, outcome["bytes"], seconds)

    # On rank 0

    def _choose(self, leases: ExitStack) -> _Message:
        """Leases the next candidate and returns its read plan, or else says why there is none yet."""
        try:
            candidate = self._candidates.next()
        except NewRun as new:
            return {"new_run": str(new)}
        if candidate is None:
            return {"must_list": True}
        same_base = self._candidates.same_base(candidate)
        reader = Reader(*candidate, mapped=True, unsealed=self._run.is_one_folder, same_base=same_base)
        self._current = candidate, leases.enter_context(reader)
        try:
            plan = plan_reads(self._run, self._group, reader) if self._group.size > 1 else None
        except (Corrupt, TierError) as error:
            return self._judge([_report(reader, error)])
        verifies_first = self._candidates.has_fallback_of_other_size(candidate.checkpoint)
        return {"plan": plan, "verifies_first": verifies_first}

    def _judge(self, reports: list[_Message]) -> _Message:
        """Turns the ranks' reports into one outcome: "fatal", "must_list" for a new try, or "restored"."""
        assert self._current
        candidate, leader_reader = self._current
        outcome = {"overwritten": any(report.get("overwritten") for report in reports)}
        errors = [as_error(report["failure"]) for report in reports if report["failure"]]
        needs_more = any(report["needs_more"] for report in reports)
        if needs_more and self._candidates.try_whole(candidate.checkpoint):
            return outcome | {"must_list": False}
        if fatal := [error for error in errors if not isinstance(error, Corrupt | TierError)]:
            return outcome | {"fatal": as_failure(fatal[0])}
        if errors:
            rejection = _rejection(candidate, errors[0], [*reports, _report(leader_reader, None)])
            return outcome | {"must_list": self._candidates.reject(rejection)}
        served = Counter[str]()
        for report in reports:
            for name, size in report["served"].items():
                served[name] += size
        checkpoint = candidate.checkpoint
        tier = max((tier.name for tier in candidate.tiers), key=served.__getitem__)
        metrics = dict(self._candidates.inventory.marks.metrics(checkpoint))
        tags = dict(checkpoint.tags or {})
        restored = Restored(
            checkpoint.step, checkpoint.checkpoint_id, tier, metrics, checkpoint.time, checkpoint.run, tags
        )
        return outcome | {
            "restored": asdict(restored) | {"time": restored.time.isoformat()},
            "warnings": self._candidates.warnings(checkpoint),
            "bytes": served.total(),
        }


def _report(reader: Reader | None, failure: Exception | None) -> _Message:
    """One rank's report of an attempt: its error, and the bytes served and the fault of each tier."""
    served, faults = Counter[str](), []
    for tier in reader.tiers if reader else ():
        assert reader
        name = tier.driver.tier if isinstance(tier.driver, PeerDriver) else tier.name  # As in the policy.
        served[name] += reader.served[tier.name]
        if fault := reader.faults.get(tier.name):
            faults.append([name, as_failure(fault)[0]])
    report = {"failure": as_failure(failure) if failure else None, "served": served, "faults": faults}
    return report | {"needs_more": isinstance(failure, OnlyWeights)}


def _rejection(candidate: Candidate, error: Error, reports: list[_Message]) -> Rejection:
    """Summarizes why the ranks could not read the candidate. A fault is a tier name and an error class."""
    faults = [fault for report in reports for fault in report["faults"]]
    is_only_frozen = all(kind == Frozen.__name__ for _, kind in faults)
    unreachable = {tier for tier, kind in faults if kind in (Unreachable.__name__, Denied.__name__)}
    if not unreachable and not isinstance(error, Corrupt | Frozen):  # No copy has been shown to be bad.
        unreachable = {tier.name for tier in candidate.tiers}
    return Rejection(candidate, error, is_only_frozen, frozenset(unreachable))
