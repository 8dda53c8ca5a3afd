"""Finds the checkpoint to resume from, falling back to older ones where it must."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from typing import Any, TypeVar

from tierctl.engine.locate import open_checkpoint_folder, open_run
from tierctl.engine.reader import Reader
from tierctl.engine.run import Run, log
from tierctl.engine.thawing import start_thaw
from tierctl.errors import Corrupt, Error, Frozen, Missing, NewerFormat, NotFound, TierError, Unreachable
from tierctl.policies.lineage import LATEST, Lineage, Name
from tierctl.policies.load import PolicySource
from tierctl.policies.schema import Policy, TierPolicy
from tierctl.policies.succession import unfinished_job
from tierctl.tiers import layout
from tierctl.tiers.inventory import Inventory
from tierctl.tiers.leases import is_running
from tierctl.tiers.manifest import Manifest, Metrics
from tierctl.tiers.marks import Finish
from tierctl.tiers.tier import Tier

T = TypeVar("T")
Warn = Callable[[str], None]

_MOST_SURVEYS = 8


class _Outdated(Exception):
    """A mover has deleted the listed copies, so there are now others, or a newer checkpoint."""


@dataclass(frozen=True)
class Restored:
    step: int
    id: str
    tier: str
    """Where most of the bytes came from."""
    metrics: Metrics
    time: datetime
    run: str
    """Differs from the policy's run if the checkpoint came from `source`."""


def is_latest(name: Name) -> bool:
    return isinstance(name, str) and name.lower() == LATEST


def is_new_run(run: Run, inventory: Inventory) -> bool:
    """Only if nothing could be hiding a checkpoint."""
    unreadable = any(listing.unreadable for listing in inventory.listings.values())
    hidden = unreadable or inventory.remains or inventory.newer_marks or run.outages(inventory)
    return not (inventory.checkpoints or hidden)


def _log(warning: str) -> None:
    log.warning("%s", warning)


def resume(
    run: Run,
    inventory: Inventory,
    name: Name,
    use: Callable[[Reader], T],
    source: str | None = None,
    *,
    warn: Warn = _log,
    can_wait: bool = False,
) -> tuple[T, Restored, Manifest]:
    """Calls `use` on the named checkpoint; for "latest", on older ones too until one can be read.

    A caller that `can_wait` prefers a thaw to an older checkpoint even where a damaged copy needs it.
    """
    attempt = partial(_resume, run, name=name, use=use, source=source, warn=warn, can_wait=can_wait)
    for _ in range(_MOST_SURVEYS - 1):
        try:
            return attempt(inventory, may_be_outdated=True)
        except _Outdated:
            inventory = run.survey()
    return attempt(inventory, may_be_outdated=False)


def _resume(
    run: Run,
    inventory: Inventory,
    name: Name,
    use: Callable[[Reader], T],
    source: str | None,
    *,
    warn: Warn,
    can_wait: bool,
    may_be_outdated: bool,
) -> tuple[T, Restored, Manifest]:
    lineage = Lineage(inventory)
    candidates = [run.find(inventory, name)]
    if is_latest(name):
        candidates = list(reversed(lineage.live.values()))
        if source is not None:
            candidates = [
                c for c in candidates if c.id in inventory[run.tier(source).name].copies
            ] or candidates[:1]
    failures: list[Error] = []
    thaws: list[Callable[[], Frozen]] = []
    for checkpoint in candidates:
        if is_latest(name):
            _refuse_to_skip_newer_format(inventory, lineage, checkpoint)
        if not inventory.sources(checkpoint.id) and not run.outages(inventory):
            run.sources(inventory, checkpoint)  # Falling back would abandon it, where one command fetches it.
        try:
            tiers = run.sources(inventory, checkpoint, source)
            with Reader(checkpoint, tiers, mapped=True) as reader:
                result = use(reader)
        except (Corrupt, TierError) as error:
            if may_be_outdated and isinstance(error, Missing) and not _is_still_shared(checkpoint, tiers):
                raise _Outdated from None
            failures.append(type(error)(str(error)))
            if isinstance(error, Frozen):
                thaws.append(partial(start_thaw, checkpoint, tiers, Frozen(str(error))))
                if can_wait or all(isinstance(fault, Frozen) for fault in reader.faults.values()):
                    break  # Nothing is wrong with it, so an older one would only lose work.
            continue
        if is_latest(name):
            for warning in _what_was_passed(run, inventory, lineage, checkpoint, failures):
                warn(warning)
        reader.warn_of_faults()
        tier = max(tiers, key=lambda tier: reader.served[tier.name]).name
        metrics = dict(inventory.marks.metrics(checkpoint))
        return (
            result,
            Restored(checkpoint.step, checkpoint.id, tier, metrics, checkpoint.time, checkpoint.run),
            checkpoint,
        )
    if thaws:
        raise thaws[0]()
    if len(failures) == 1 and not run.outages(inventory):
        raise failures[0]
    causes = "; ".join([*map(str, failures[:5]), *run.outages(inventory)])
    raise (Unreachable if run.outages(inventory) else type(failures[0]))(
        f"no checkpoint can be restored: {causes}"
    )


def _is_still_shared(checkpoint: Manifest, tiers: list[Tier]) -> bool:
    """Then it is another node that cannot see it, and a new listing would change nothing."""
    with suppress(Error):
        return any(tier.has(checkpoint.id) for tier in tiers if not tier.driver.per_node)
    return False


def _unreadable_after(inventory: Inventory, lineage: Lineage, checkpoint: Manifest) -> list[Error]:
    found = (item for listing in inventory.listings.values() for item in listing.unreadable.items())
    later = ((layout.parse_id(id)[1], error) for id, error in found)
    return [
        error for position, error in later if position >= checkpoint.position and lineage.on_line(position)
    ]


def _refuse_to_skip_newer_format(inventory: Inventory, lineage: Lineage, checkpoint: Manifest) -> None:
    for error in _unreadable_after(inventory, lineage, checkpoint):
        if isinstance(error, NewerFormat):
            raise error


def _what_was_passed(
    run: Run, inventory: Inventory, lineage: Lineage, used: Manifest, failures: list[Error]
) -> Iterator[str]:
    for error in [*_unreadable_after(inventory, lineage, used), *failures]:
        advice = '; "tierctl verify --thaw" starts the thaw that would mend it' * isinstance(error, Frozen)
        yield f"{error}{advice}; using step {used.step}"
    for id in {finish.checkpoint for finish in inventory.marks.of(Finish)} - {None, *inventory.checkpoints}:
        step, position = layout.parse_id(str(id))
        if position > used.position and lineage.on_line(position):
            yield f"a job ended with step {step}, of which no copy is in sight; using step {used.step}"
    for error in inventory.unreadable_marks.values():
        yield f"{error}; unless that is a rollback, step {used.step} is the latest"
    for outage in run.outages(inventory):
        yield f"{outage}; step {used.step} is the latest on the other tiers"


def why_stranded(policy: Policy, inventory: Inventory, restored: Manifest) -> str | None:
    """The job before may have failed to close, and one that saves nothing starts no mover."""

    def safety(tier: TierPolicy) -> int:
        return (not tier.is_memory) + (not tier.per_node)

    job = unfinished_job(inventory)
    if restored != Lineage(inventory).latest or (job and is_running(job.process or "")):
        return None
    lowest = max(map(policy.tier, inventory.holders(restored.id)), key=safety)
    where = "each of its nodes" if restored.id in inventory.shares else "this node"
    safer = (t for t in policy.tiers if t.promote == "auto" and not inventory[t.name].error)
    for tier in (tier for tier in safer if safety(tier) > safety(lowest)):
        return (
            f'step {restored.step} is no further down than tier "{lowest.name}", and this job saved nothing; '
            f'run "tierctl promote {restored.step} --to {tier.name}" on {where}'
        )
    return None


def read_from(
    source: PolicySource, name: Name, use: Callable[[Reader], T], warn: Warn = _log
) -> tuple[T, Restored]:
    """`source` is a policy, a run's folder or URL, or one checkpoint's folder."""
    single = open_checkpoint_folder(source)
    if not single:
        run = open_run(source)
        return resume(run, run.survey(), name, use, warn=warn)[:2]
    tier, found = single
    if not is_latest(name) and str(name) not in (found.id, str(found.step)):
        raise NotFound(f"{source} holds step {found.step}, not {name}")
    with Reader(found, [tier], unsealed=True) as reader:
        return use(reader), Restored(found.step, found.id, tier.name, found.metrics, found.time, found.run)


def load(
    policy: PolicySource,
    checkpoint: Name = LATEST,
    keys: str | list[str] | None = None,
    rank: int | None = None,
) -> Any:
    """The saved tree, on the CPU. Objects come back as their state dicts.

    `policy` may also be a run's folder or URL, or one checkpoint's folder. `keys` are the paths to
    read, such as "model" or "model.head". Sharded tensors come back whole; of the values that differed
    between ranks, those of `rank`.
    """
    from tierctl.engine.state.restore import load_tree
    from tierctl.engine.state.selection import Selection

    return read_from(policy, checkpoint, lambda reader: load_tree(reader, Selection(only=keys), rank))[0]
