"""Seals a captured checkpoint on the first tier that takes the parts of all ranks."""

import errno
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, NamedTuple

from tierctl.engine.distributed.group import RankGroup, Work, nothing
from tierctl.engine.mover.node import Node
from tierctl.engine.save.coordinator import CommitPlan, Coordinator, RankReady
from tierctl.engine.save.divergence import DivergenceCheck
from tierctl.engine.save.generation import GenerationGuard
from tierctl.engine.save.request import SaveRequest
from tierctl.engine.save.staged_part import Finding, StagedPart, Written
from tierctl.engine.storage.copy_writer import CopyWriter
from tierctl.engine.storage.journal import Event
from tierctl.engine.storage.run import Run
from tierctl.engine.storage.transfer import RateLimiter
from tierctl.errors import Full, RankFailed, Refused, Replaced, SaveFailed, TierError
from tierctl.policies.planning.planner import no_room, room_on
from tierctl.tiers.format.manifest import Digest, Manifest
from tierctl.tiers.inventory import Inventory
from tierctl.tiers.tier import Tier
from tierctl.tiers.util.log import log

OUT_OF_MEMORY = "this process is out of memory"
_DIVERGED = (
    "step %d has diverged: %s holds a NaN or an infinity. The checkpoint is stored, but the keep rules and "
    "restore go by the healthy ones. If such values are intended, set save.check_finite to false"
)


class CommitResult(NamedTuple):
    """A checkpoint's first copy."""

    id: str
    tier: str
    stall: float
    """Of the slowest rank. Only a rank that leads its node knows it."""


class Committer:
    """Every rank lands each checkpoint, in the same rounds. `job` is rank 0's."""

    def __init__(self, run: Run, ranks: RankGroup, node: Node, job: GenerationGuard | None) -> None:
        self._run = run
        self._ranks = ranks
        self._node = node
        self._job = job
        self.divergence = DivergenceCheck()

    def commit(
        self, facts: SaveRequest, capture: Callable[[], StagedPart], compare: Work = nothing
    ) -> CommitResult:
        """`compare` comes first, in rounds of its own.

        A failure is raised anew, since the frames of the first error hold the state's memory.
        """
        try:
            compare()
            with self._ranks.working(facts.call):
                return self._commit(facts, capture())
        except Exception as error:
            kind = type(error) if isinstance(error, Refused | Replaced | RankFailed) else SaveFailed
            cause = OUT_OF_MEMORY if is_out_of_memory(error) else str(error) or type(error).__name__
            message = f"step {facts.step} was sealed on no tier: {cause}"
        del capture, compare
        log.warning("%s", message)
        if issubclass(kind, SaveFailed):  # The mover also sweeps up what the attempts left.
            self._tell_mover(Event(action="save", error=message))
        raise kind(message)

    def _commit(self, facts: SaveRequest, captured: StagedPart) -> CommitResult:
        check = self.divergence if captured.is_checked else None
        terms, failures = self._agree_on_terms(facts, captured, check), list[str]()
        # Before the mark, which an uninformed mover would take for a rival's.
        if terms.position.sequence == 1:
            self._node.generation = list(terms.position.generation)
            self._node.order(generation=self._node.generation, broken=terms.broken)
        for tier in (self._run.tiers[name] for name in terms.tiers):
            event = partial(Event, action="save", checkpoint=terms.id, tier=tier.name)
            attempt = _Attempt(self._run, self._ranks, self._node, tier, facts, terms, self.divergence)
            try:
                manifest, stall = attempt.seal(captured)
            except TierError as error:
                failures.append(str(error))
                self._tell_mover(event(error=str(error)))
                continue
            if failures:
                log.warning('step %d went to tier "%s": %s', facts.step, tier.name, "; ".join(failures))
            if check:
                check.sealed(captured, manifest)
            if manifest and manifest.diverged and self._ranks.is_first:
                log.warning(_DIVERGED, facts.step, manifest.diverged)
            size = manifest.bytes if manifest else 0
            is_whole = self._run.policy.tier(tier.name).replicas == 1
            self._tell_mover(
                event(reason="the job saved it", bytes=size, seconds=facts.age, stall=stall),
                committed=tier.name,
                incoming=None if tier.driver.in_memory else terms.size_on(tier, self._ranks.node),
                whole=terms.whole | ({tier.name: terms.id} if is_whole else {}),
                rescue=None,
            )
            return CommitResult(terms.id, tier.name, stall)
        raise SaveFailed("; ".join(failures) or "it has outgrown the memory tier, and there is no other")

    def _agree_on_terms(
        self, facts: SaveRequest, captured: StagedPart, check: DivergenceCheck | None
    ) -> CommitPlan:
        unusable = [name for name, t in self._run.tiers.items() if not captured.can_commit_to(t)]
        arrival = RankReady(
            size=captured.size,
            pin=facts.pin,
            unusable=unusable,
            stuck=[name for name, tier in self._run.tiers.items() if tier.watchdog.is_stuck],
            shares=self._node.mover.report.shares if self._ranks.leads_node else None,
            masks=check.restored_masks(captured) if check else [],
        )

        def decide(arrivals: list[Any]) -> Any:
            assert self._job
            terms = Coordinator(self._run, self._ranks, self._job).terms(
                facts, [RankReady(*each) for each in arrivals], check
            )
            return terms.model_dump(mode="json")

        return CommitPlan.model_validate(self._ranks.collective(facts.call, lambda: arrival, decide))

    def _tell_mover(self, event: Event, **orders: Any) -> None:
        self._node.order(event if self._ranks.is_first else None, **orders)


class _Attempt:
    """On one tier, in three rounds: it is made ready, all parts are written, and then it is sealed."""

    def __init__(
        self,
        run: Run,
        ranks: RankGroup,
        node: Node,
        tier: Tier,
        facts: SaveRequest,
        terms: CommitPlan,
        check: DivergenceCheck,
    ) -> None:
        self._run = run
        self._ranks = ranks
        self._node = node
        self._facts = facts
        self._terms = terms
        self._tier = tier
        self._check = check
        self._is_keeper = ranks.leads_node if tier.driver.per_node else ranks.is_first
        self._writer = CopyWriter(tier, terms.id) if self._is_keeper else CopyWriter.join(tier, terms.id)
        self._is_split = tier.driver.per_node and len(ranks.nodes) > 1

    def seal(self, captured: StagedPart) -> tuple[Manifest | None, float]:
        """Returns the checkpoint's manifest and its stall, on a rank that leads its node."""
        collective = partial(self._ranks.collective, self._facts.call)
        with ExitStack() as lease:
            collective(partial(self._prepare, lease))
            found = collective(partial(self._write, captured), partial(self._sum_up, captured), leaders=True)
            try:
                collective(partial(self._seal, found))
            except TierError:
                if self._is_keeper and self._is_split:  # Another node has failed, and this one may not have.
                    with suppress(TierError):
                        self._writer.unseal()
                raise
        return (Manifest.model_validate(found["manifest"]), found["stall"]) if found else (None, 0)

    def _prepare(self, lease: ExitStack) -> None:
        """Marks lie beside the first copy before it is sealed, and the mover takes them on from there."""
        if not self._is_keeper:
            return
        tier = self._tier
        lease.enter_context(self._writer)
        tier.add_missing_marks([self._terms.start, *self._terms.pins])
        if not tier.driver.in_memory:
            self._require_room()
            self._run.store_policy(tier)

    def _require_room(self) -> None:
        name, size = self._tier.name, self._terms.size_on(self._tier, self._ranks.node)
        settings = self._run.policy.tier(name)

        def room() -> float:
            return room_on(settings, Inventory({name: self._run.listing(name)}))

        if settings.capacity and room() < size:
            self._node.make_room(name, size)
            if (left := room()) < size:
                raise Full(no_room(settings, self._facts.step, size, left))

    def _write(self, captured: StagedPart) -> Written:
        tier, part = self._tier, self._ranks.rank
        record, stored = captured.write(
            self._writer.files, part, RateLimiter(self._run.policy.tier(tier.name).bandwidth)
        )
        self._writer.write_record(part, data := record.encode())
        findings = self._check.findings(captured, self._terms.history) if self._terms.history else []
        return Written(
            *Digest.of(data),
            captured.size + len(data),
            captured.size - stored,
            self._facts.stall.seconds,
            findings,
        )

    def _sum_up(self, captured: StagedPart, results: list[Any]) -> dict[str, Any]:
        """The manifest; and for each node, the bytes of its parts and what compression saved of them."""
        facts, parts = self._facts, [Written(*each) for each in results]
        findings, history = (Finding(*each) for part in parts for each in part.findings), self._terms.history
        diverged, exempt = self._check.verdict(findings, history) if history else (None, None)
        manifest = Manifest(
            run=self._run.policy.run,
            id=self._terms.id,
            step=facts.step,
            time=facts.time,
            line=self._terms.start.line,
            metrics=facts.metrics,
            kind=captured.kind,
            diverged=diverged,
            exempt=exempt,
            bytes=sum(part.bytes for part in parts),
            parts=tuple(Digest(part.record_size, part.record_checksum) for part in parts),
        )
        nodes = ([parts[rank] for rank in ranks] for ranks in self._ranks.nodes)
        shares = [[sum(part.bytes for part in own), sum(part.saved for part in own)] for own in nodes]
        stall = max(part.stall for part in parts)
        return {"manifest": manifest.model_dump(mode="json"), "nodes": shares, "stall": stall}

    def _seal(self, found: dict[str, Any]) -> None:
        if not self._is_keeper:
            return
        manifest, saved = Manifest.model_validate(found["manifest"]), sum(node[1] for node in found["nodes"])
        if self._is_split:
            share, saved = found["nodes"][self._ranks.node]
            manifest = manifest.limited_to(self._ranks.nodes[self._ranks.node], share)
        self._writer.seal(self._writer.files.manifest(manifest, saved))


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError) or (isinstance(error, OSError) and error.errno == errno.ENOMEM)
