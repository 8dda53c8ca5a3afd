"""Commits a staged checkpoint: the ranks write their parts to one tier, and that copy is sealed."""

import errno
import logging
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from tierctl.engine.distributed.group import PerNode, RankGroup, Work, nothing
from tierctl.engine.mover.client import MoverClient
from tierctl.engine.save.coordinator import CommitPlan, RankReady, plan_commit
from tierctl.engine.save.divergence import DivergenceCheck, Finding
from tierctl.engine.save.generation import GenerationGuard
from tierctl.engine.save.request import SaveRequest
from tierctl.engine.save.staged_part import StagedPart
from tierctl.engine.storage.copy_writer import CopyWriter
from tierctl.engine.storage.journal import Event, component_sizes
from tierctl.engine.storage.log_lines import log_event
from tierctl.engine.storage.room import require_room
from tierctl.engine.storage.run import Run
from tierctl.engine.storage.transfer import RateLimiter
from tierctl.errors import Full, RankFailed, Refused, Replaced, SaveFailed, TierError
from tierctl.tiers.copy_files import Sections
from tierctl.tiers.format.digests import Digest, Digests
from tierctl.tiers.format.manifest import Manifest, Weights
from tierctl.tiers.format.marks import Start
from tierctl.tiers.layout import SECTIONS
from tierctl.tiers.tier import Tier
from tierctl.tiers.util.gc_pause import collector_paused
from tierctl.tiers.util.log import LogRelay, ignoring, log

OUT_OF_MEMORY = "this process is out of memory"
_DIVERGED = (
    "step %d has diverged: %s holds a NaN or an infinity. The checkpoint is stored, but the keep rules and "
    "restore prefer the healthy ones. If such values are intended, set save.check_finite to false"
)

_NO_WEIGHTS = (
    "the state has no %s, so keep_weights keeps its checkpoints whole; name the keys that hold the weights "
    'under "weights" in the policy'
)


class CommitResult(NamedTuple):
    """Where a checkpoint's first copy was sealed."""

    id: str
    tier: str
    stall: float
    """For how many seconds the save stalled the slowest rank. It is 0 on a rank that leads no node."""


@dataclass
class Committer:
    """Commits each checkpoint to the first tier that takes the parts of all ranks."""

    run: Run
    group: RankGroup
    mover: MoverClient
    generation: GenerationGuard | None
    """Only rank 0 has one."""
    divergence: DivergenceCheck = field(default_factory=DivergenceCheck)
    _log_relay: LogRelay = field(default_factory=LogRelay, init=False)
    _has_warned_of_weights: bool = field(default=False, init=False)

    def commit(
        self, request: SaveRequest, get_part: Callable[[], StagedPart], compare_replicas: Work = nothing
    ) -> CommitResult:
        """Writes this rank's part, and returns once the checkpoint's first copy is sealed.

        Every rank calls it, usually on a background thread. All ranks return, or all raise.
        `compare_replicas` runs first, in collectives of its own. A failure is raised as a new error, since
        the traceback of the original would keep the state's memory alive.
        """
        try:
            compare_replicas()
            with self.group.working(request.call):
                return self._commit(request, get_part())
        except Exception as error:
            kind = type(error) if isinstance(error, Refused | Replaced | RankFailed) else SaveFailed
            cause = OUT_OF_MEMORY if is_out_of_memory(error) else str(error) or type(error).__name__
            message = f"step {request.step} was sealed on no tier: {cause}"
        del get_part, compare_replicas
        log.warning("%s", message)
        event = Event(action="save", step=request.step, error=message)
        if issubclass(kind, SaveFailed):  # The mover also deletes the files that the attempts left.
            self.mover.save_failed(event)
        else:
            self.mover.record(event)
        raise kind(message)

    def _commit(self, request: SaveRequest, part: StagedPart) -> CommitResult:
        plan = self._plan(request, part)
        # The mover must know the generation before it sees its start mark, or it assumes a takeover.
        if plan.position.sequence == 1:
            self.mover.start_generation(plan.position.generation, plan.broken)
        if part.kind == "state":
            self._warn_of_absent_weights(plan.weights)
        failures: list[str] = []
        for tier in (self.run.tiers[name] for name in plan.tiers):
            event = partial(Event, action="save", checkpoint=plan.id, tier=tier.name)
            try:
                manifest, stall = _Attempt(self, request, plan, part, tier).write_and_seal()
            except TierError as error:
                failures.append(str(error))
                self.mover.save_failed(event(error=str(error)))
                continue
            if failures:
                log.warning('step %d went to tier "%s": %s', request.step, tier.name, "; ".join(failures))
            if part.is_checked:
                self.divergence.sealed(part, manifest)
            size = manifest.bytes if manifest else 0
            event = partial(event, components=(component_sizes(manifest) or None) if manifest else None)
            if manifest and self.group.is_first:
                if log.isEnabledFor(logging.INFO):
                    logged = event(action="commit", bytes=size, seconds=request.age)
                    self._log_relay.submit(partial(log_event, logged))
                if manifest.diverged:
                    log.warning(_DIVERGED, request.step, manifest.diverged)
            needs_no_replicas = self.run.policy.tier(tier.name).replicas == 1
            self.mover.committed(
                tier.name,
                event(reason="the job saved it", bytes=size, seconds=request.age, stall=stall),
                incoming=None if tier.driver.in_memory else plan.size_on(tier, has_base=True),
                whole=plan.whole | ({tier.name: plan.id} if needs_no_replicas else {}),
            )
            return CommitResult(plan.id, tier.name, stall)
        raise SaveFailed("; ".join(failures) or "it has outgrown the memory tier, and there is no other")

    def _warn_of_absent_weights(self, weights: Weights | None) -> None:
        policy = self.run.policy
        absent = weights.absent if weights else policy.weights
        if absent and policy.keeps_weights and self.group.is_first and not self._has_warned_of_weights:
            self._has_warned_of_weights = True
            log.warning(_NO_WEIGHTS, " or ".join(absent))

    def _plan(self, request: SaveRequest, part: StagedPart) -> CommitPlan:
        """Tells rank 0 about this rank's part, and returns the plan that rank 0 makes for all ranks."""
        tiers = self.run.tiers.values()
        check = self.divergence if part.is_checked else None
        ready = RankReady(
            size=part.size,
            pin=request.pin,
            unusable=[tier.name for tier in tiers if not part.can_commit_to(tier)],
            stuck=[tier.name for tier in tiers if tier.watchdog.is_stuck],
            shares=self.mover.shares,
            masks=check.restored_masks(part) if check else [],
            sections=part.sections,
            base_digest=part.base_digest(),
            weights=part.weights,
        )

        def decide(reports: list[Any]) -> PerNode:
            assert self.generation
            return plan_commit(self.run, self.group, self.generation, request.step, check, reports)

        fields, on_node = self.group.collective(request.call, lambda: ready, decide)
        return CommitPlan.model_validate(fields | {"on_node": on_node})


class _PartWritten(NamedTuple):
    """A rank's report that its part is on the tier."""

    record_size: int
    record_checksum: int
    bytes: int
    stored: dict[str, int]
    """The bytes that each section takes on the tier, with the record."""
    stall: float
    findings: list[Finding]


@dataclass
class _Attempt:
    """A commit to one tier, in three collectives: prepare the tier, write all parts, and seal the copy."""

    committer: Committer
    request: SaveRequest
    plan: CommitPlan
    part: StagedPart
    tier: Tier

    def __post_init__(self) -> None:
        self.run, self.group = self.committer.run, self.committer.group
        self._is_sealer = self.group.leads_node if self.tier.driver.per_node else self.group.is_first
        plan, request = self.plan, self.request
        self._new_manifest = partial(
            Manifest,
            run=self.run.policy.run,
            id=plan.id,
            step=request.step,
            time=request.time,
            base=plan.base,
        )
        self._checkpoint = self._new_manifest(weights=plan.weights, bytes=0, parts=(Digest(0, 0),))
        """The manifest, as far as it is known before the parts are written."""
        sections = Sections.of(self._checkpoint)
        self._writer = (CopyWriter if self._is_sealer else CopyWriter.join)(self.tier, plan.id, sections)
        self._is_split = self.tier.driver.per_node and self.group.node_count > 1
        """Whether each node seals a share of its own."""
        self._manifest: Manifest | None = None
        """The checkpoint's manifest. A rank that does not seal it lacks the digests."""

    def write_and_seal(self) -> tuple[Manifest | None, float]:
        """Returns the manifest and the slowest rank's stall. A rank that leads no node gets None and 0."""
        collective = partial(self.group.collective, self.request.call)
        with ExitStack() as lease:
            collective(partial(self._prepare, lease))
            summary = collective(self._write, self._summarize, leaders=True)
            try:
                collective(partial(self._seal, summary))
            except TierError:
                if self._is_sealer and self._is_split:  # This node may have sealed while another failed.
                    with ignoring(TierError, doing="unsealing this node's share of a failed commit"):
                        self._writer.unseal()
                raise
        return (self._manifest, summary[0]["stall"]) if summary else (None, 0)

    def _prepare(self, lease: ExitStack) -> None:
        """Takes the write lease, and stores the marks on the tier. The mover copies them from there."""
        if not self._is_sealer:
            return
        lease.enter_context(self._writer)
        start = Start.model_validate(self.group.large_values.fetch(self.plan.start))
        self.tier.add_missing_marks([start, *self.plan.pins])
        if not self.tier.driver.in_memory:
            self._make_room()
            self.run.store_policy(self.tier)

    def _make_room(self) -> None:
        """Raises `Full` if the checkpoint exceeds the tier's capacity even after the mover's deletions."""
        name = self.tier.name
        settings = self.run.policy.tier(name)
        if not settings.capacity:
            return
        listing, base = self.run.listing(name), self.plan.base
        has_base = base is not None and base.id in listing.folder_sizes
        size = self.plan.size_on(self.tier, has_base=has_base)
        try:
            require_room(settings, listing, self.request.step, size)
        except Full as error:
            log.debug("waiting for the mover to make room: %s", error)
            self.committer.mover.make_room(name, size)
            require_room(settings, self.run.listing(name), self.request.step, size)

    def _write(self) -> _PartWritten:
        part, rank, history = self.part, self.group.rank, self.plan.history
        limiter = RateLimiter(self.run.bandwidth(self.tier))
        record, stored = part.write(self._writer, self._checkpoint, rank, limiter)
        self._writer.write_record(rank, encoded := record.encode())
        stored[self._writer.files.section_of(rank)] += len(encoded)
        return _PartWritten(
            *Digest.of(encoded),
            bytes=part.size + len(encoded),
            stored=stored,
            stall=round(self.request.stall, 6),
            findings=self.committer.divergence.findings(part, history) if history else [],
        )

    @collector_paused()
    def _summarize(self, reports: list[Any]) -> PerNode:
        """On rank 0: makes the manifest, and adds up the sizes of each node's parts."""
        parts = list(map(_PartWritten._make, reports))
        findings = (Finding(*finding) for part in parts for finding in part.findings)
        history = self.plan.history
        diverged, exempt = self.committer.divergence.verdict(findings, history) if history else (None, None)
        weights, records = self.plan.weights, sum(part.record_size for part in parts)
        manifest = self._new_manifest(
            line=self.plan.line,
            metrics=self.request.metrics,
            tags=self.request.tags or None,
            renames=self.request.renames or None,
            kind=self.part.kind,
            diverged=diverged,
            exempt=exempt,
            weights=weights and weights.model_copy(update={"bytes": weights.bytes + records}),
            bytes=sum(part.bytes for part in parts),
            parts=(),
        )
        digests = Digests((part.record_size for part in parts), (part.record_checksum for part in parts))
        common = {
            "manifest": manifest.model_dump(mode="json"),
            "digests": self.group.large_values.offer("digests", digests.packed()),
            "stall": max(part.stall for part in parts),
        }
        if self._is_split:
            return PerNode(common, [_sizes_of([parts[rank] for rank in node]) for node in self.group.nodes])
        return PerNode(common, [_sizes_of(parts), *[None] * (self.group.node_count - 1)])

    def _seal(self, summary: list[Any] | None) -> None:
        if summary is None:
            return
        common, sizes = summary
        parts = Digests.unpacked(self.group.large_values.fetch(common["digests"])) if self._is_sealer else ()
        manifest = self._manifest = Manifest.model_validate(common["manifest"] | {"parts": parts})
        if self._is_sealer:
            size, stored = sizes
            if self._is_split:
                manifest = manifest.limited_to(self.group.node_ranks, size)
            self._writer.seal(self._writer.files.manifest(manifest, size - sum(stored.values()), stored))


def _sizes_of(parts: list[_PartWritten]) -> tuple[int, dict[str, int]]:
    """Returns the bytes of these parts, and the bytes that each of their sections takes on the tier."""
    stored = dict.fromkeys(map(str, SECTIONS), 0)
    for part in parts:
        for section, size in part.stored.items():
            stored[section] += size
    return sum(part.bytes for part in parts), stored


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError) or (isinstance(error, OSError) and error.errno == errno.ENOMEM)
