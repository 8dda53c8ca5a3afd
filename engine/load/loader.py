"""The restore loop: rank 0 chooses a checkpoint, all ranks read it, and a failure leads to the next."""

import threading
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field
from datetime import datetime
from typing import Any, Generic, TypeVar

from tierctl.engine.distributed.errors import as_error, as_failure
from tierctl.engine.distributed.group import RankGroup
from tierctl.engine.distributed.inventory import Choice
from tierctl.engine.distributed.peers import PeerDriver
from tierctl.engine.load.candidates import Candidate, Candidates, LoadOptions, NewRun, Rejection
from tierctl.engine.load.read_plan import open_planned, plan_reads
from tierctl.engine.storage.reader import Reader
from tierctl.engine.storage.run import Run
from tierctl.errors import Corrupt, Denied, Error, Frozen, TierError, Unreachable
from tierctl.policies.planning.lineage import Name
from tierctl.tiers.format.manifest import Metrics
from tierctl.tiers.tier import Tier
from tierctl.tiers.util.log import log

T = TypeVar("T")
_Message = dict[str, Any]
"""What the ranks exchange, as JSON."""


@dataclass(frozen=True)
class Restored:
    """The checkpoint that a restore returned."""

    step: int
    id: str
    tier: str
    """Where most of the bytes came from."""
    metrics: Metrics
    time: datetime
    run: str
    """Differs from the policy's run if the checkpoint came from `source`."""


@dataclass(frozen=True)
class Target(Generic[T]):
    """What a checkpoint is read into: a live state, a new tree, a folder or an export."""

    load: Callable[[Reader], T]
    """Called on every rank, for each checkpoint that is tried."""
    call: str = "a restore"
    """The name of the collectives, which must be the same on all ranks."""
    overwritten: threading.Event = field(default_factory=threading.Event)
    """`load` sets it before it changes a live state. After a failure it is set on all ranks or none."""


@dataclass(frozen=True)
class LoadResult(Generic[T]):
    value: T
    restored: Restored
    warnings: list[str]
    choice: Choice | None
    """Only rank 0 has it."""

    def log_warnings(self) -> None:
        for warning in self.warnings:
            log.warning("%s", warning)


def load(
    run: Run, group: RankGroup, name: Name, target: Target[T], options: LoadOptions | None = None
) -> LoadResult[T]:
    """Reads the named checkpoint into `target`; for "latest", an older one if that cannot be read.

    Every rank of `group` calls it, and all return or raise alike. Raises `NewRun` for a new run.
    """
    with group.working(target.call):
        return _Loop(run, group, target, Candidates(run, name, options or LoadOptions())).run()


class _Loop(Generic[T]):
    def __init__(self, run: Run, group: RankGroup, target: Target[T], candidates: Candidates) -> None:
        self._run = run
        self._group = group
        self._target = target
        self._candidates = candidates
        self._current: tuple[Candidate, Reader] | None = None
        """On rank 0: the candidate that is being tried, and the reader that holds its leases."""
        self._values: list[T] = []

    def run(self) -> LoadResult[T]:
        collective, call, must_list = self._group.collective, self._target.call, True
        while True:
            if must_list:
                self._run.gather_listings(call)
            with ExitStack() as leases:
                order = collective(call, decide=lambda _: self._choose(leases))
                if "new_run" in order:
                    raise NewRun(order["new_run"])
                outcome = self._attempt(order["plan"]) if "plan" in order else order
            if "restored" in outcome:
                return self._result(outcome)
            must_list = outcome["must_list"]

    def _attempt(self, plan: _Message | None) -> _Message:
        """Reads the candidate on this rank, and returns what rank 0 makes of all ranks' reports."""
        group, call = self._group, self._target.call
        reader, failure = None, None
        try:
            with group.working(call), ExitStack() as stack:
                if plan is None:
                    assert self._current
                    reader = self._current[1]
                else:
                    reader = stack.enter_context(open_planned(self._run, group, plan))
                self._values = [self._target.load(reader)]
        except Exception as error:
            if group.size == 1 and not isinstance(error, Corrupt | TierError):
                raise
            failure = error
        report = _report(reader, failure) | {"overwritten": self._target.overwritten.is_set()}
        outcome: _Message = group.collective(call, lambda: report, self._judge)
        if outcome["overwritten"]:
            self._target.overwritten.set()
        if "fatal" in outcome:
            raise as_error(outcome["fatal"]) from failure
        if reader and "restored" in outcome:
            reader.warn_of_faults()
        return outcome

    def _result(self, outcome: _Message) -> LoadResult[T]:
        facts, candidates, choice = outcome["restored"], self._candidates, None
        if self._current:
            choice = Choice(self._current[0].checkpoint, candidates.inventory, candidates.unlisted())
        restored = Restored(**facts | {"time": datetime.fromisoformat(facts["time"])})
        return LoadResult(self._values[0], restored, outcome["warnings"], choice)

    # On rank 0

    def _choose(self, leases: ExitStack) -> _Message:
        try:
            candidate = self._candidates.next()
        except NewRun as new:
            return {"new_run": str(new)}
        if candidate is None:
            return {"must_list": True}
        reader = Reader(candidate.checkpoint, candidate.tiers, mapped=True, unsealed=self._run.is_one_folder)
        self._current = candidate, leases.enter_context(reader)
        try:
            return {"plan": plan_reads(self._run, reader) if self._group.size > 1 else None}
        except (Corrupt, TierError) as error:
            return self._judge([_report(reader, error)])

    def _judge(self, reports: list[_Message]) -> _Message:
        assert self._current
        candidate, leasing = self._current
        outcome = {"overwritten": any(report.get("overwritten") for report in reports)}
        errors = [as_error(report["failure"]) for report in reports if report["failure"]]
        if fatal := [error for error in errors if not isinstance(error, Corrupt | TierError)]:
            return outcome | {"fatal": as_failure(fatal[0])}
        if errors:
            faults = [fault for report in (*reports, _report(leasing, None)) for fault in report["faults"]]
            rejection = _rejection(candidate, errors[0], faults)
            return outcome | {"must_list": self._candidates.reject(candidate, rejection)}
        served = sum((Counter(report["served"]) for report in reports), Counter[str]())
        checkpoint, marks = candidate.checkpoint, self._candidates.inventory.marks
        tier = max((tier.name for tier in candidate.tiers), key=served.__getitem__)
        metrics = dict(marks.metrics(checkpoint))
        restored = Restored(checkpoint.step, checkpoint.id, tier, metrics, checkpoint.time, checkpoint.run)
        return outcome | {
            "restored": asdict(restored) | {"time": restored.time.isoformat()},
            "warnings": self._candidates.warnings(checkpoint),
        }


def _report(reader: Reader | None, failure: Exception | None) -> _Message:
    """One rank's account of an attempt. Another node's tier counts under the policy's name for it."""
    served, faults = Counter[str](), []
    for tier in reader.tiers if reader else ():
        assert reader
        served[_name_in_policy(tier)] += reader.served[tier.name]
        if fault := reader.faults.get(tier.name):
            faults.append([_name_in_policy(tier), as_failure(fault)[0]])
    return {"failure": as_failure(failure) if failure else None, "served": served, "faults": faults}


def _name_in_policy(tier: Tier) -> str:
    return tier.driver.tier if isinstance(tier.driver, PeerDriver) else tier.name


def _rejection(candidate: Candidate, error: Error, faults: list[list[str]]) -> Rejection:
    """`faults` has a tier's name and an error's class for each copy that failed, on any rank."""
    is_only_frozen = all(kind == Frozen.__name__ for _, kind in faults)
    unreachable = {tier for tier, kind in faults if kind in (Unreachable.__name__, Denied.__name__)}
    if not unreachable and not isinstance(error, Corrupt | Frozen):  # No copy has been shown to be bad.
        unreachable = {tier.name for tier in candidate.tiers}
    return Rejection(error, is_only_frozen, frozenset(unreachable))
