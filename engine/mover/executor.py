"""Takes one action on the tiers, after a last look at whether it is still safe."""

import shlex
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial

from tierctl.engine.mover.deletion import erase, intent_to_delete, news_against, sweep
from tierctl.engine.mover.evictions import recording_eviction
from tierctl.engine.mover.gather import contribute, gather, parts_to_send, shares_on
from tierctl.engine.mover.keep_warnings import RetentionNotices
from tierctl.engine.mover.read_back import Meter as Meter
from tierctl.engine.mover.read_back import ReadBacks
from tierctl.engine.mover.replication import ReplicaPeer, replicate
from tierctl.engine.storage.journal import Event, Journal
from tierctl.engine.storage.reader import Reader
from tierctl.engine.storage.run import Run
from tierctl.engine.storage.transfer import Progress, RateLimiter, read_all, transfer
from tierctl.errors import Frozen, Full, Missing, TierError
from tierctl.policies.config.units import format_duration
from tierctl.policies.planning.actions import Action, Copy, CopyMarks, Delete, Replicate, Sweep
from tierctl.policies.planning.tasks import Postponed as Postponed
from tierctl.tiers import layout
from tierctl.tiers.format.leases import Purpose
from tierctl.tiers.format.manifest import Manifest
from tierctl.tiers.format.marks import Receipt
from tierctl.tiers.inventory import Inventory
from tierctl.tiers.layout import Generation
from tierctl.tiers.tier import Tier
from tierctl.tiers.util.log import log


def no_meter(description: str, total: int) -> AbstractContextManager[None]:
    return nullcontext()


class Executor:
    def __init__(self, run: Run, meter: Meter = no_meter, *, read_back: bool = False) -> None:
        self.run = run
        self.journal = Journal(run)
        self.meter = meter
        self.notices = RetentionNotices(run)
        self.read_backs = ReadBacks(run, self.journal, meter)
        self.purpose: Purpose = "read"
        self.leads_nodes = False
        """Whether the movers of other nodes answer its calls for their parts."""
        self.generation: Generation | None = None
        self.partners: Sequence[ReplicaPeer] = ()
        self.may_go_on: Callable[[Copy], bool] = lambda copy: True
        self._read_back = read_back
        self._failing: dict[tuple[str, str, str], str] = {}

    def perform(self, action: Action, inventory: Inventory) -> Manifest | None:
        """Returns the manifest of a new copy."""
        if isinstance(action, Copy):
            try:
                return self.copy(action, self._sources(action, inventory))
            except Frozen as error:  # A thaw is billed, so none starts unasked.
                remedy = f"tierctl promote {action.subject} --to {shlex.quote(action.tier)}"
                raise Frozen(f"{error}; to start the thaw and make this copy, run: {remedy}") from None
        with self._journaled(action):
            tier = self.run.tiers[action.tier]
            if isinstance(action, CopyMarks):
                for mark in action.marks:
                    tier.add_mark(mark)
            elif isinstance(action, Replicate):
                self._replicate(action)
            elif obstacle := (
                sweep(tier, action) if isinstance(action, Sweep) else self._delete(action, inventory)
            ):
                raise Postponed(f'tier "{tier.name}": {action.subject} stays for now: {obstacle}')
        return None

    def copy(self, action: Copy, sources: list[Tier], *, rewrite: bool = False) -> Manifest:
        policy, checkpoint, to = self.run.policy, action.checkpoint, self.run.tiers[action.tier]
        # Only the drain reads the pool in place, because a mapped slot can be neither reused nor freed.
        drain = sources[0].driver.in_memory and policy.tiers[1].name == to.name and not to.watchdog.is_stuck
        rates = (policy.tier(tier.name).bandwidth for tier in (sources[0], to))
        rate = min(filter(None, rates), default=None)
        with self._journaled(action):
            if action.obstacle:
                raise Full(action.obstacle)
            self.run.store_policy(to)
            with (
                self.meter(
                    f"step {checkpoint.step}: {sources[0].name} -> {to.name}", action.size
                ) as progress,
                Reader(action.outcome, sources, purpose=self.purpose, mapped=drain) as reader,
            ):
                advance = partial(self._advance, action, progress)
                limiter = RateLimiter(rate, advance)
                if not action.needs_all_nodes:
                    copy = transfer(reader, to, limiter, read_back=self._read_back, rewrite=rewrite)
                    reader.faults.pop(to.name, None)  # Of a copy that has just been replaced.
                elif self.leads_nodes:
                    copy = gather(reader, to, self._own_parts(action, sources), limiter, advance)
                else:
                    copy = contribute(reader, to, self._own_parts(action, sources), limiter)
        reader.warn_of_faults()
        for tier, fault in reader.faults.items():
            self.journal.record(Event(action="read", checkpoint=checkpoint.id, tier=tier, error=str(fault)))
        return copy

    def read_back(self, action: Delete, inventory: Inventory) -> None:
        """Check, and if need be repair, the copies that a deletion relies on. The result is remembered."""
        try:
            self.read_backs.check(action, inventory)
        except TierError as error:  # It is another tier that is out, or has lost the copy.
            raise Postponed(f'tier "{action.tier}": {action.subject} stays for now: {error}') from None

    def read_again(self, id: str, inventory: Inventory) -> None:
        """Read this node's parts of a checkpoint that could not be read before. Raises if it still cannot."""
        names = sorted(inventory.sources(id), key=lambda name: self.run.tiers[name].driver.in_memory)
        first, checkpoint = self.run.tiers[names[0]], inventory.checkpoints[id]
        if share := inventory.shares.get(id) if inventory.is_split(id) else None:
            checkpoint = checkpoint.limited_to(share.held, share.held_bytes)
        with (
            self.meter(f"step {checkpoint.step}: reading again", checkpoint.footprint) as progress,
            Reader(checkpoint, [self.run.tiers[name] for name in names], purpose=self.purpose) as reader,
        ):
            read_all(reader, RateLimiter(self.run.policy.tier(first.name).bandwidth, progress))
        if not reader.faults and len(first.manifest(id).parts_here) == len(checkpoint.parts_here):
            first.lift(id, "damage")

    def update_receipts(self, inventory: Inventory) -> None:
        """Tell training what now lies on the tiers that it cannot reach."""
        receipts = inventory.marks.of(Receipt)
        for tier in self.run.policy.tiers:
            listing = inventory[tier.name]
            if listing.error or inventory[self.run.home.name].error:
                continue
            unreceipted = (
                {}
                if tier.training_access
                else {id: c for id, c in listing.copies.items() if id not in listing.damaged}
            )
            for receipt in receipts:
                if receipt.tier == tier.name and not unreceipted.pop(receipt.manifest.id, None):
                    self.run.home.remove_mark(receipt.name)
            self.run.add_marks(Receipt(tier=tier.name, manifest=copy) for copy in unreceipted.values())

    def warn_if_early(self, action: Delete) -> None:
        """Cold storage classes bill a minimum time."""
        tier = self.run.tiers[action.tier]
        if minimum := tier.driver.minimum_storage:
            with suppress(TierError):
                written = tier.modified(f"{action.subject}/{layout.MANIFEST}")
                if written is not None and (left := written + minimum - time.time()) > 0:
                    log.warning(
                        'deleting %s from tier "%s" comes %s before its minimum storage time of %s is '
                        "over, and that time is billed all the same",
                        *(action.subject, tier.name, format_duration(left), format_duration(minimum)),
                    )

    def _advance(self, action: Copy, progress: Progress | None, size: int) -> None:
        if not self.may_go_on(action):
            raise Postponed("a more urgent copy goes first")
        if progress:
            progress(size)

    def _own_parts(self, action: Copy, sources: list[Tier]) -> list[int]:
        shares = shares_on((tier for tier in sources if tier.driver.per_node), action.subject)
        return parts_to_send(shares.values(), self.generation)

    def _replicate(self, action: Replicate) -> None:
        settings, tier = self.run.policy.tier(action.tier), self.run.tiers[action.tier]
        with self.meter(f"{action.subject}: replicas -> {tier.name}", 0) as progress:
            replicate(
                action.subject,
                tier,
                self.partners[: settings.replicas - 1],
                RateLimiter(settings.bandwidth, progress),
            )

    def _sources(self, action: Copy, inventory: Inventory) -> list[Tier]:
        """Disks before memory, whose slots training wants back; last, where a copy may yet appear."""
        holders = inventory.sources(action.subject)
        others = [tier for tier in self.run.tiers.values() if tier.name != action.tier]
        working = [tier for tier in others if not inventory[tier.name].error]
        order = list(self.run.tiers)
        above = order[: order.index(action.tier)]
        return sorted(working, key=lambda t: (t.name not in holders, t.name not in above, t.driver.in_memory))

    def _delete(self, action: Delete, inventory: Inventory) -> str | None:
        """Returns the obstacle, if there is one."""
        tier = self.run.tiers[action.tier]
        self.read_back(action, inventory)
        with intent_to_delete(tier, action.subject) as rivals:
            harmless = ("delete", "damage", *(("move", "hold") if action.forced else ()))
            if any(lease.purpose not in harmless for lease in rivals):
                return "it is in use"
            try:
                self.run.locations.check_deletion(tier, action.subject, inventory.sources(action.subject))
                if news := news_against(self.run, action, inventory):
                    return news
                if changed := self.read_backs.has_changed(action, inventory):
                    return f'the copy of {changed[1]} on "{changed[0]}" has changed since it was read back'
            except TierError as error:  # It may be another tier that is out, as a new listing will show.
                return str(error)
            for receipt in inventory.marks.of(Receipt):
                if (receipt.tier, receipt.manifest.id) == (tier.name, action.subject):
                    self.run.home.remove_mark(receipt.name)
            self.warn_if_early(action)
            with recording_eviction(self.run, action, inventory):
                erase(tier, action.subject, rivals)
        if action.for_room:
            log.warning('%s was deleted from tier "%s": %s', action.subject, tier.name, action.reason)
        return None

    @contextmanager
    def _journaled(self, action: Action) -> Iterator[None]:
        """A failure is recorded once however often it recurs, and marks only when they fail."""
        started, verb = time.monotonic(), type(action).__name__.lower()
        key = action.tier, verb, action.subject
        if isinstance(action, CopyMarks):
            event = partial(Event, action="copy", tier=action.tier, reason="the run's marks")
        else:
            event = partial(
                Event, action=verb, checkpoint=action.subject, tier=action.tier, reason=action.reason
            )
        try:
            yield
        except (Postponed, Missing):  # The plan was out of date, and the next one makes up for it.
            raise
        except Exception as error:
            if self._failing.get(key) != str(error):
                self._failing[key] = str(error)
                self.journal.record(event(error=str(error) or type(error).__name__))
            raise
        self._failing.pop(key, None)
        if not isinstance(action, CopyMarks):
            size = action.size if isinstance(action, Copy) else None
            self.journal.record(event(bytes=size, seconds=time.monotonic() - started))
