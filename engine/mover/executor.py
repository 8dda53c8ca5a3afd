"""`Executor`: carries out one planned action on the tiers, and records it in the journal and the log."""

import shlex
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from tierctl.engine.mover.compaction import copy_marks
from tierctl.engine.mover.deletion import delete_lease, erase, find_obstacle, postponed, sweep
from tierctl.engine.mover.gather import contribute, gather, parts_to_send, read_shares
from tierctl.engine.mover.keep_warnings import KeepWarnings
from tierctl.engine.mover.read_back import Meter as Meter
from tierctl.engine.mover.read_back import ReadBacks
from tierctl.engine.mover.replication import Replicator
from tierctl.engine.mover.sent_bytes import bytes_to_send
from tierctl.engine.mover.size_check import checked_by_scan, looks_intact
from tierctl.engine.storage.journal import Event, Journal
from tierctl.engine.storage.log_lines import log_event
from tierctl.engine.storage.reader import Reader
from tierctl.engine.storage.run import Run
from tierctl.engine.storage.transfer import Progress, RateLimiter, read_all, transfer
from tierctl.errors import Frozen, Full, Missing, TierError
from tierctl.policies.config.units import format_duration
from tierctl.policies.planning.actions import Action, Copy, CopyMarks, Delete, Rebuild, Replicate, Sweep
from tierctl.policies.planning.tasks import Place, Postponed
from tierctl.tiers import layout
from tierctl.tiers.format.leases import Purpose
from tierctl.tiers.format.manifest import Manifest
from tierctl.tiers.format.marks import Receipt
from tierctl.tiers.inventory import Inventory, Listing
from tierctl.tiers.layout import Generation
from tierctl.tiers.tier import Tier
from tierctl.tiers.util.log import ignoring, log


def no_meter(description: str, total: int) -> AbstractContextManager[None]:
    """A `Meter` that shows nothing."""
    return nullcontext()


@dataclass(frozen=True)
class NodeRole:
    """The role of an executor's process in a job. The defaults describe a command."""

    purpose: Purpose = "read"
    """The purpose of its leases on the copies that it reads."""
    is_leader: bool = False
    """Whether the movers of other nodes upload their parts when it asks."""
    is_follower: bool = False
    """Whether another node's mover is the leader. Only the leader records successes, so each appears once."""
    replicator: Replicator | None = None
    generation: Callable[[], Generation | None] = lambda: None
    """Returns the job's current generation."""
    may_continue: Callable[[Copy], bool] = lambda copy: True
    """Called after each block of a copy. If it returns False, the copy is postponed."""


_COMMAND = NodeRole()


class Executor:
    """Carries out actions for the mover and for commands. Several threads may call it at once."""

    def __init__(
        self, run: Run, meter: Meter = no_meter, *, read_back: bool = False, role: NodeRole = _COMMAND
    ) -> None:
        """With `read_back`, the executor rereads and verifies its writes to a store that checks none."""
        self.run = run
        self._role = role
        self.journal = Journal(run)
        self.journal.failures_only = role.is_follower
        self.keep_warnings = KeepWarnings(run)
        self.read_backs = ReadBacks(run, self.journal, meter)
        self._meter = meter
        self._read_back = read_back
        self._last_errors: dict[tuple[str, str, str], str] = {}

    def perform(self, action: Action, inventory: Inventory) -> Manifest | None:
        """Carries out an action, and returns the manifest if it made a copy.

        Raises Postponed if the tiers have changed since `inventory`, so that the action is no longer safe.
        """
        tier, inventory = self.run.tiers[action.tier], inventory.with_weights
        if isinstance(action, Copy):
            try:
                return self.copy(action, self._sources(action, tier, inventory), inventory[tier.name])
            except Frozen as error:  # A thaw is billed, so only the user starts one.
                remedy = f"tierctl promote {action.subject} --to {shlex.quote(action.tier)}"
                raise Frozen(f"{error}; to start the thaw and make this copy, run: {remedy}") from None
        began, size = time.monotonic(), None
        with self._recording_failure(action):
            if isinstance(action, CopyMarks):
                copy_marks(self.run, action.marks, tier)
            elif isinstance(action, Replicate):
                assert self._role.replicator
                with self._meter(f"{action.subject}: replicas -> {tier.name}", 0) as progress:
                    limiter = RateLimiter(self.run.bandwidth(tier), progress)
                    size = self._role.replicator.perform(action, limiter)
            elif isinstance(action, Sweep):
                sweep(self.run, action)
            else:
                self._delete(action, inventory)
                size = inventory[tier.name].folder_sizes.get(action.subject)
        self._record_success(action, began, size)
        return None

    def copy(self, action: Copy, sources: list[Tier], listing: Listing, *, rewrite: bool = False) -> Manifest:
        """Makes a copy, reading each chunk from the first of `sources` that has it intact.

        `listing` is that of the tier that gets the copy.
        """
        checkpoint, source, to = action.checkpoint, sources[0], self.run.tiers[action.tier]
        # Only the copy to the second tier maps the pool, since a mapped slot can be neither reused nor freed.
        is_drain = source.driver.in_memory and self.run.policy.tiers[1].name == to.name
        mapped = is_drain and not to.watchdog.is_stuck
        began, size = time.monotonic(), action.size if rewrite else bytes_to_send(action, to, listing)
        with self._recording_failure(action):
            if action.obstacle:
                raise Full(action.obstacle)
            self.run.store_policy(to)
            with (
                self._meter(f"step {checkpoint.step}: {source.name} -> {to.name}", size) as progress,
                Reader(action.outcome, sources, purpose=self._role.purpose, mapped=mapped) as reader,
            ):
                advance = partial(self._advance, action, progress)
                limiter = RateLimiter(self.run.bandwidth(source, to), advance)
                if action.needs_all_nodes:
                    shares = read_shares(sources, action.subject)
                    parts = parts_to_send(shares.values(), self._role.generation())
                    send = partial(gather, progress=advance) if self._role.is_leader else contribute
                    copy = send(reader, to, parts, limiter)
                else:
                    copy = transfer(reader, to, limiter, read_back=self._read_back, rewrite=rewrite)
                    reader.faults.pop(to.name, None)  # The damaged copy has just been replaced.
        self._record_success(action, began, size)
        reader.warn_of_faults()
        for tier, fault in reader.faults.items():
            self.journal.record(Event(action="read", checkpoint=checkpoint.id, tier=tier, error=str(fault)))
        return copy

    def read_back(self, action: Delete, inventory: Inventory) -> None:
        """Checks, and if needed repairs, the copies that a deletion relies on. The result is cached."""
        try:
            self.read_backs.check(action, inventory.with_weights)
        except TierError as error:  # Another tier is down, or has lost its copy.
            raise postponed(action, error) from None

    def read_again(self, id: str, inventory: Inventory) -> None:
        """Reads this node's parts of a checkpoint that was unreadable before. Raises if it still is."""
        inventory = inventory.with_weights
        holders = (self.run.tiers[name] for name in inventory.sources(id))
        sources = sorted(holders, key=lambda tier: tier.driver.in_memory)
        checkpoint = inventory.checkpoints[id]
        if inventory.is_split(id) and (share := inventory.shares.get(id)):
            checkpoint = checkpoint.limited_to(share.held, share.held_bytes)
        with (
            self._meter(f"step {checkpoint.step}: reading again", checkpoint.footprint) as progress,
            Reader(checkpoint, sources, purpose=self._role.purpose) as reader,
        ):
            read_all(reader, RateLimiter(self.run.bandwidth(sources[0]), progress))
        if not reader.faults and len((copy := sources[0].manifest(id)).parts_here) == len(
            checkpoint.parts_here
        ):
            sources[0].clear_damage(copy)

    def update_receipts(self, inventory: Inventory) -> None:
        """Updates the receipts on the home tier, which list the copies on tiers that training cannot see."""
        receipts = inventory.marks.of(Receipt)
        for tier in self.run.policy.tiers:
            listing = inventory[tier.name].with_weights
            if listing.error or inventory[self.run.home.name].error:
                continue
            copies = {} if tier.training_access else listing.copies
            lacking = {id: copy for id, copy in copies.items() if id not in listing.damaged}
            for receipt in receipts:
                if receipt.tier == tier.name and not lacking.pop(receipt.manifest.id, None):
                    self.run.home.remove_mark(receipt.name)
            self.run.add_marks(Receipt(tier=tier.name, manifest=copy) for copy in lacking.values())

    def warn_if_early(self, action: Delete) -> None:
        """Warns if a deletion comes before the end of the minimum time that a cold storage class bills."""
        tier = self.run.tiers[action.tier]
        if minimum := tier.driver.minimum_storage:
            with ignoring(TierError, doing=f"reading the age of {action.subject}"):
                # A base has no manifest, and that of weights is written again if their checkpoint follows.
                is_component = layout.is_component_id(action.subject)
                files = tier.files(action.subject) if is_component else [layout.MANIFEST]
                written = tier.modified(f"{action.subject}/{max(files)}") if files else None
                if written is not None and (left := written + minimum - time.time()) > 0:
                    log.warning(
                        'deleting %s from tier "%s" comes %s before its minimum storage time of %s is '
                        "over, and that time is still billed",
                        *(action.subject, tier.name, format_duration(left), format_duration(minimum)),
                    )

    def _advance(self, action: Copy, progress: Progress | None, size: int) -> None:
        if not self._role.may_continue(action):
            raise Postponed("a more urgent copy goes first")
        if progress:
            progress(size)

    def _sources(self, action: Copy, to: Tier, inventory: Inventory) -> list[Tier]:
        """Orders the working tiers for reading: those with a copy first, then those where one may appear.

        Within each group, higher tiers come first, and disks before memory, whose slots training needs.
        """
        holders, names = inventory.sources(action.subject), list(self.run.tiers)
        above = names[: names.index(to.name)]
        working = [t for t in self.run.tiers.values() if not inventory[t.name].error and t is not to]
        return sorted(working, key=lambda t: (t.name not in holders, t.name not in above, t.driver.in_memory))

    def _delete(self, action: Delete, inventory: Inventory) -> None:
        by_scan = checked_by_scan(self.run, action)
        if not (by_scan and self._try_to_delete(action, inventory, by_scan)):
            self._try_to_delete(action, inventory, ())
        if action.for_room:
            log.warning('%s was deleted from tier "%s": %s', action.subject, action.tier, action.reason)

    def _try_to_delete(self, action: Delete, inventory: Inventory, by_scan: Sequence[Place]) -> bool:
        """Returns False, with nothing deleted, if a copy in `by_scan` needs a closer check or a repair."""
        tier, others = self.run.tiers[action.tier], (p for p in action.relies_on if p not in by_scan)
        self.read_back(replace(action, relies_on=tuple(others)), inventory)
        with delete_lease(tier, action) as seen:
            try:
                if not all(looks_intact(self.run, place, inventory, seen) for place in by_scan):
                    return False
                self.run.locations.check_deletion(tier, action.subject, inventory.sources(action.subject))
                if obstacle := find_obstacle(self.run, action, inventory, seen):
                    raise postponed(action, obstacle)
                if changed := self.read_backs.changed_copy(action, inventory):
                    where = f'the copy of {changed[1]} on "{changed[0]}"'
                    raise postponed(action, f"{where} has changed since it was read back")
            except TierError as error:  # It may be another tier that is down, as a new listing will show.
                raise postponed(action, error) from None
            for receipt in inventory.marks.of(Receipt):
                if (receipt.tier, receipt.manifest.id) == (tier.name, action.subject):
                    self.run.home.remove_mark(receipt.name)
            self.warn_if_early(action)
            erase(self.run, action, inventory, seen)
        return True

    @contextmanager
    def _recording_failure(self, action: Action) -> Iterator[None]:
        """Records the block's error in the journal, unless the action's last attempt had the same one."""
        key = action.tier, action.kind, action.subject
        try:
            yield
        except (Postponed, Missing):  # The plan was out of date, and the next one corrects that.
            raise
        except Exception as error:
            if self._last_errors.get(key) != str(error):
                self._last_errors[key] = str(error)
                self.journal.record(_event(action, error=str(error) or type(error).__name__))
            raise
        self._last_errors.pop(key, None)

    def _record_success(self, action: Action, began: float, size: int | None) -> None:
        """Logs the action, and records it in the journal, which has a size only for copies."""
        event = _event(action, seconds=time.monotonic() - began, bytes=size)
        if isinstance(action, Rebuild):  # Only some nodes rebuild, so each records its own.
            self.journal.record(event, is_unique=True)
            log_event(event)
        elif not (isinstance(action, CopyMarks) or self._role.is_follower):
            self.journal.record(
                event.model_copy(update={"bytes": size if isinstance(action, Copy) else None})
            )
            log_event(event)


def _event(action: Action, **outcome: Any) -> Event:
    event = partial(Event, tier=action.tier, **outcome)
    if isinstance(action, CopyMarks):
        return event(action="copy", reason="the run's marks")
    return event(action=action.kind, checkpoint=action.subject, reason=action.reason)
