"""Times a verified restore from each tier separately. A job may be running meanwhile."""

import os
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

from tierctl.engine.mover.executor import Meter
from tierctl.engine.operations.components import copies_on, lineage_with_weights
from tierctl.engine.storage.journal import ADDING_ACTIONS, Event, Journal, read_journal
from tierctl.engine.storage.reader import Reader
from tierctl.engine.storage.run import Run
from tierctl.engine.storage.transfer import Progress
from tierctl.engine.storage.visibility import describe_share, hidden_tiers
from tierctl.errors import Corrupt, Error, Frozen, Missing
from tierctl.policies.config.units import format_duration
from tierctl.policies.planning.lineage import Lineage, Name, is_latest
from tierctl.tiers import layout
from tierctl.tiers.copy_files import CopyFiles
from tierctl.tiers.drivers.posix import PosixDriver
from tierctl.tiers.format.leases import node_name
from tierctl.tiers.format.manifest import File, Manifest
from tierctl.tiers.inventory import Inventory, Listing
from tierctl.tiers.residency import ResidencyViolation
from tierctl.tiers.tier import Tier
from tierctl.tiers.util.log import ignoring, log
from tierctl.tiers.util.threads import for_each

_MAX_ATTEMPTS = 3

Result = Literal[
    "ok", "slow", "damaged", "unreachable", "refused", "lost", "empty", "elsewhere", "frozen", "overtaken"
]
FAILURES = ("slow", "damaged", "unreachable", "refused", "lost")


@dataclass(frozen=True)
class TimedRestore:
    """The result of the timed restore from one tier. The field names are the keys of `drill --json`."""

    name: str
    rto: float | None
    result: Result = "ok"
    checkpoint: str | None = None
    step: int | None = None
    steps_behind: int | None = None
    seconds_behind: float | None = None
    bytes: int | None = None
    seconds: float | None = None
    note: str | None = None
    error: str | None = None

    @property
    def was_drilled(self) -> bool:
        return self.result == "ok" or self.result in FAILURES

    def failing(self, error: Error) -> "TimedRestore":
        """This result, changed to the failure that `error` stands for."""
        result: Result = "unreachable"
        if isinstance(error, Corrupt):
            result = "damaged"
        elif isinstance(error, ResidencyViolation):
            result = "refused"
        return replace(self, result=result, error=str(error))


def drill_tiers(run: Run, name: Name, only: str | None, meter: Meter) -> list[TimedRestore]:
    """Restores `name` from each tier, or from `only` that one, and records the results in the journal.

    For "latest", it restores each tier's newest healthy copy on the live line. From a tier that
    has only weights, it reads those.
    """
    tiers = list(run.tiers.values()) if only is None else [run.tier(only)]
    inventory = run.list_tiers()
    journal = Journal(run)
    results = []
    wanted = None if is_latest(name) else run.find(inventory, name, or_weights=True)
    lineage = Lineage(inventory)
    if not wanted and (latest := lineage.latest_healthy or lineage.latest):
        for warning in lineage.divergence_warnings(name, latest):
            log.warning("%s", warning)
    is_listed = only is not None and not inventory[only].error
    if wanted and only and is_listed and wanted.checkpoint_id not in copies_on(inventory, only):
        run.sources(inventory, wanted, only)  # Raises, and says where the copies are.
    try:
        for tier in tiers:
            results.append(timed := _drill(run, inventory, tier, wanted, meter))
            is_newest = not wanted or timed.checkpoint == _newest(run, inventory, tier.name)
            if timed.error or (timed.was_drilled and is_newest):  # Only the newest proves recovery.
                journal.record(_as_event(timed))
    finally:
        journal.flush()
    return results


def _drill(run: Run, inventory: Inventory, tier: Tier, wanted: Manifest | None, meter: Meter) -> TimedRestore:
    """Drills one tier, and tries again if a running job deletes the copy during the read."""
    blank = TimedRestore(tier.name, run.policy.rto_of(run.policy.tier(tier.name)))
    for _ in range(_MAX_ATTEMPTS):
        if not inventory[tier.name].error:  # List it again: earlier tiers may have taken hours.
            inventory = inventory.with_listing(tier.name, run.listing(tier.name))
        listing, lineage = inventory[tier.name].with_weights, lineage_with_weights(run.policy, inventory)
        if listing.error:
            return blank.failing(listing.error)
        id = _stored_id(listing, wanted) if wanted else _newest(run, inventory, tier.name)
        if id and id in listing.unreadable:
            return _with_checkpoint(blank, id, lineage).failing(listing.unreadable[id])
        if not id or id not in listing.copies:
            return _without_copy(run, inventory, blank, wanted)
        with ignoring(Missing, doing=f'drilling {id} on tier "{tier.name}", which will be listed again'):
            return _restore(_with_checkpoint(blank, id, lineage), tier, listing.copies[id], meter)
    return replace(blank, result="overtaken", note="the job replaced each copy before it was read to its end")


def _stored_id(listing: Listing, wanted: Manifest) -> str:
    """The id of the checkpoint if the tier has it, and otherwise that of its weights."""
    id = wanted.checkpoint_id
    return id if id in listing.copies or id in listing.unreadable else layout.weights_id(id)


def _newest(run: Run, inventory: Inventory, tier: str) -> str | None:
    """The copy to drill. One with an unreadable manifest counts, since a restore would fail on it.

    Weights are drilled on a tier that takes only weights, or that has no whole copy.
    """
    listing, lineage = inventory[tier], Lineage(inventory)
    if run.policy.tier(tier).takes_only_weights or not (listing.copies or listing.unreadable):
        listing, lineage = listing.with_weights, lineage_with_weights(run.policy, inventory)
    ids = [id for id in listing.copies if layout.checkpoint_of(id) in lineage.live]
    ids += [id for id in listing.unreadable if lineage.on_line(layout.parse_id(id)[1])]
    diverged = {id for id, copy in listing.copies.items() if copy.diverged}
    return max(
        ids, key=lambda id: (id not in diverged, layout.parse_id(id)[1], layout.is_id(id)), default=None
    )


def _with_checkpoint(timed: TimedRestore, id: str, lineage: Lineage) -> TimedRestore:
    """Adds the checkpoint to the result, and how far it is behind the latest."""
    timed = replace(timed, checkpoint=id, step=layout.parse_id(id)[0])
    if not (
        (checkpoint := lineage.live.get(layout.checkpoint_of(id)))
        and (latest := lineage.latest_healthy or lineage.latest)
    ):
        return timed
    age = (latest.time - checkpoint.time).total_seconds()
    return replace(timed, steps_behind=max(0, latest.step - checkpoint.step), seconds_behind=max(0.0, age))


def _without_copy(
    run: Run, inventory: Inventory, timed: TimedRestore, wanted: Manifest | None
) -> TimedRestore:
    """The result for a tier without a copy to drill: it is elsewhere, has lost its copies, or is empty."""
    hidden, copies = hidden_tiers(run.policy, inventory), inventory[timed.name].with_weights.copies
    if hidden and not hidden.is_on_job_node and timed.name in hidden.tiers:
        return replace(timed, result="elsewhere", note=f"{hidden}; drill there")
    if not (wanted or copies) and (gone := _vanished(run, inventory, timed.name)):
        error = f'tier "{timed.name}" is empty, though it received {gone} and tierctl never deleted it'
        return replace(timed, result="lost", error=error)
    what = f"of step {wanted.step}" if wanted else "on the live line" if copies else ""
    return replace(timed, result="empty", note=f"it has no copy {what}".strip())


def _vanished(run: Run, inventory: Inventory, name: str) -> str | None:
    """The last copy that the journal shows arriving on the tier, if it is gone without a deletion.

    A memory tier is expected to lose its copies.
    """
    driver = run.tiers[name].driver
    journal = [] if driver.in_memory else read_journal(run, run.listed(inventory))
    events = [event for event in journal if event.tier == name and not event.error]
    last = next((event for event in reversed(events) if event.action in ADDING_ACTIONS), None)
    if not last or (driver.per_node and last.node != node_name()):
        return None
    is_deleted = any(event.action == "delete" and event.checkpoint == last.checkpoint for event in events)
    return None if is_deleted or run.listing(name).with_weights.copies else last.checkpoint


def _restore(timed: TimedRestore, tier: Tier, copy: Manifest, meter: Meter) -> TimedRestore:
    """Times the read of one copy. Raises Missing if the copy was deleted meanwhile."""
    size = copy.held_bytes or copy.bytes
    share = f"this node's share: {describe_share(copy)}" if copy.is_share else None
    weights = "only the weights, from which no job can resume" if copy.is_weights_only else None
    timed = replace(timed, note="; ".join(filter(None, [share, weights])) or None)
    try:
        if tier.is_frozen(copy.id):
            raise Frozen
        _drop_from_cache(tier, copy)
        with meter(f"step {copy.step}: restoring from {tier.name}", size) as progress:
            began = time.perf_counter()
            _read(tier, copy, progress)
            seconds = time.perf_counter() - began
    except Frozen:
        advice = f'"tierctl verify {copy.step} --thaw" starts the thaw, after which it can be drilled'
        return replace(timed, result="frozen", note=advice)
    except Error as error:
        if isinstance(error, Missing | Corrupt) and _is_gone(tier, copy):
            raise Missing(str(error)) from None
        return timed.failing(Corrupt(str(error)) if isinstance(error, Missing) else error)
    timed = replace(timed, bytes=size, seconds=seconds)
    if timed.rto is None or seconds <= timed.rto:
        return timed
    took, allowed = format_duration(seconds), format_duration(timed.rto)
    late = f'tier "{tier.name}" took {took} to restore step {copy.step}, and its rto is {allowed}'
    return replace(timed, result="slow", error=late)


def _read(tier: Tier, copy: Manifest, progress: Progress | None) -> None:
    """Reads and verifies the whole copy.

    On a memory tier it takes no lease and maps nothing, because either would keep the next save from reusing
    the slot.
    """

    def spans() -> Iterator[tuple[File, int, int]]:
        for part in copy.held or copy.parts_here:
            for file in copy.files_of(reader.record(part)):
                yield from ((file, *span) for span in reader.spans(0, file.size))

    def read(span: tuple[File, int, int]) -> None:
        reader.read(*span)
        if progress:
            progress(span[2])

    with Reader(copy, [tier], unsealed=tier.driver.in_memory) as reader:
        for_each(read, spans(), reader.parallelism)


def _drop_from_cache(tier: Tier, copy: Manifest) -> None:
    """Drops the copy from the page cache, since the driver bypasses that at most for large files."""

    def drop(name: str) -> None:
        with (
            ignoring(OSError, doing=f"uncaching {name}"),
            open(tier.locate(name), "rb") as file,
        ):
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    if isinstance(tier.driver, PosixDriver) and not tier.driver.in_memory:
        files = CopyFiles.of(tier, copy)
        for name in files.listing():
            tier.watchdog.call(partial(drop, files.path_of(name)))


def _is_gone(tier: Tier, copy: Manifest) -> bool:
    with ignoring(Error, doing=f"checking whether {copy.id} was deleted"):
        return not tier.has(copy.id)
    return False


def _as_event(timed: TimedRestore) -> Event:
    rto = f"its rto is {format_duration(timed.rto)}" if timed.rto else "it has no rto"
    behind = f"{timed.steps_behind} steps behind the latest" if timed.steps_behind else None
    return Event(
        action="drill",
        tier=timed.name,
        checkpoint=timed.checkpoint,
        bytes=timed.bytes,
        seconds=timed.seconds,
        reason="; ".join(filter(None, [rto, behind, timed.note])),
        error=timed.error,
    )
