"""Polls one tier, and yields each checkpoint when its copy there is sealed."""

import math
import time
from collections.abc import Iterator
from datetime import datetime, timezone

from tierctl.engine.operations.checkpoints import CheckpointInfo, describe
from tierctl.engine.operations.components import all_checkpoints, copies_on
from tierctl.engine.storage.run import LISTING_TIMEOUT, Run
from tierctl.engine.storage.visibility import hidden_tiers
from tierctl.errors import Corrupt, Denied, Frozen, Missing, NewerFormat, TierError, UsageError
from tierctl.policies.planning.actions import Copy
from tierctl.policies.planning.generations import finish_of, newest_start
from tierctl.policies.planning.lineage import Lineage
from tierctl.policies.planning.planner import plan
from tierctl.tiers import layout
from tierctl.tiers.format.leases import LIFETIME
from tierctl.tiers.format.marks import Finish, Start
from tierctl.tiers.inventory import Inventory
from tierctl.tiers.tier import Tier
from tierctl.tiers.util.backoff import Backoff
from tierctl.tiers.util.deadline import Deadline
from tierctl.tiers.util.log import log
from tierctl.tiers.util.urls import without_password

_FIRST_DELAY = 0.1
_MAX_AGE = 1.0
"""After this many seconds, the checkpoints that wait to be yielded are listed again."""
_IDLE_AT_END = 2.0
"""For this many seconds nothing must be written to a tier that commands fill, before the watch ends."""
_HUNG_RETRY = 300.0
"""The seconds between polls while an earlier call has not returned. Each such poll may block a thread."""


class Watcher:
    """The state of one call of `Run.watch`.

    An idle poll lists the run's folder, and tries the manifests of the unsealed copies. Only a poll that
    finds something new lists the tiers in full.
    """

    def __init__(
        self, run: Run, tier: Tier, *, timeout: float | None, until_finished: bool, interval: float
    ) -> None:
        if not (isinstance(interval, int | float) and 0 < interval < math.inf):
            raise UsageError(f"interval is a number of seconds above 0, not {interval!r:.60}")
        self._run = run
        self._tier = tier
        settings = run.policy.tier(tier.name)
        self._yields_weights = bool(settings.keep_weights) or settings.rules is None
        """Whether weights may stay on the tier without their checkpoint, and so stand for it."""
        self._timeout = timeout
        self._deadline = Deadline(timeout)
        self._until_finished = until_finished
        self._backoff = Backoff(_FIRST_DELAY, interval)
        self._inventory: Inventory | None = None
        """The last full listing."""
        self._seen: set[str] = set()
        """The checkpoints that were yielded or skipped."""
        self._warned: set[str] = set()
        self._outage: TierError | None = None
        self._hung_until = 0.0
        self._lacks_copies = False
        """Whether, by the last full listing, the tier is yet to take a checkpoint from another."""
        self._began = time.time()
        self._written_at = 0.0
        """The last time at which a copy was, or may have been, on its way to the tier."""

    def skip_existing(self) -> None:
        """Leaves out the checkpoints that the tier has now. Raises if it cannot be listed."""
        self._seen.update(checkpoint.id for checkpoint in self._list())

    def checkpoints(self) -> Iterator[CheckpointInfo]:
        self._deadline, delays = Deadline(self._timeout), self._backoff.delays()
        while True:
            waiting, has_ended = self._poll()
            if waiting:
                yield from self._while_current(waiting)
                self._deadline, delays = Deadline(self._timeout), self._backoff.delays()
            elif has_ended:
                return
            elif (left := self._deadline.left) != 0:
                time.sleep(min(next(delays), left or math.inf))
            elif self._outage:
                raise self._outage
            else:
                return

    def _while_current(self, waiting: list[CheckpointInfo]) -> Iterator[CheckpointInfo]:
        """Yields the checkpoints until the caller has taken so long that the rest must be listed again."""
        expiry = time.monotonic() + _MAX_AGE
        for checkpoint in waiting:
            self._seen.add(checkpoint.id)
            yield checkpoint
            if time.monotonic() > expiry:
                return

    def _poll(self) -> tuple[list[CheckpointInfo], bool]:
        """Returns the new checkpoints, and whether the job has ended. It records and logs an outage."""
        if self._outage and self._tier.watchdog.is_stuck and time.monotonic() < self._hung_until:
            return [], False
        try:
            has_changed = self._has_changed()
            waiting = self._list() if has_changed else []
            # A listing reads the marks last, so it can show a job's end and miss the copy just before it.
            has_ended = self._until_finished and not has_changed and self._has_ended()
        except TierError as error:
            if not self._outage:
                log.warning("%s; watching continues when it is back", error)
            self._outage, self._hung_until = error, time.monotonic() + _HUNG_RETRY
            return [], False
        if self._outage:
            log.info('tier "%s" is back', self._tier.name)
            self._outage = None
        return waiting, has_ended

    def _has_changed(self) -> bool:
        """Whether the tier has a new sealed copy or, if that matters, a new mark of a job's start or end."""
        if self._inventory is None:
            return True
        folders = (entry.name for entry in self._tier.list_folder() if entry.is_folder)
        new = (name for name in folders if layout.checkpoint_of(name) not in self._seen)
        watched = (n for n in new if layout.is_id(n) or (self._yields_weights and layout.is_weights_id(n)))
        if any(map(self._is_sealed, watched)):
            return True
        if not self._until_finished:
            return False
        listing = self._inventory[self._tier.name]
        names = {*self._tier.mark_names()}.difference(listing.marks, listing.unreadable_marks)
        new = (name for name in names if not self._inventory.marks.is_summarized(name))
        return any(name.startswith((f"{Start.kind}-", f"{Finish.kind}-")) for name in new)

    def _is_sealed(self, id: str) -> bool:
        try:
            return self._tier.manifest(id).run == self._tier.run
        except Missing:
            return False
        except (Corrupt, NewerFormat, Frozen, Denied) as error:
            self._warn_of_unreadable(id, error)
            return False

    def _warn_of_unreadable(self, id: str, error: Exception) -> None:
        if id not in self._warned:
            self._warned.add(id)
            log.warning("%s; it is left out until it can be read", error)

    def _list(self) -> list[CheckpointInfo]:
        """Lists the tiers and returns the new checkpoints, oldest first. Only the watched one must answer."""
        run, name = self._run, self._tier.name
        listing = run.listing(name)
        if listing.error:
            raise listing.error
        is_first = self._inventory is None
        if is_first and not (listing.copies or listing.marks):
            log.warning('tier "%s" has nothing in %s yet', name, without_password(self._tier.locate()))
        others = [other for other, tier in run.tiers.items() if other != name and not tier.watchdog.is_stuck]
        inventory = self._inventory = run.list_tiers(LISTING_TIMEOUT, others).with_listing(name, listing)
        self._require_whole_copies(inventory)
        for id, error in listing.unreadable.items():
            self._warn_of_unreadable(id, error)
        copies = copies_on(inventory, name) if self._yields_weights else listing.copies
        self._seen.update(id for id, copy in copies.items() if copy.is_share)
        # The weights of a whole copy are sealed before the rest of it.
        sealed = copies.keys() - (listing.pending - listing.copies.keys()) - listing.unreadable.keys()
        new = [each for each in all_checkpoints(inventory) if each.checkpoint_id in sealed]
        if self._until_finished:
            actions = plan(run.policy, inventory, datetime.now(timezone.utc)).actions
            self._lacks_copies = any(isinstance(action, Copy) and action.tier == name for action in actions)
            if self._lacks_copies or not is_first:
                self._written_at = time.time()
        return describe(
            run, inventory, (checkpoint for checkpoint in new if checkpoint.checkpoint_id not in self._seen)
        )

    def _require_whole_copies(self, inventory: Inventory) -> None:
        if self._tier.driver.per_node and (hidden := hidden_tiers(self._run.policy, inventory)):
            raise UsageError(
                f'tier "{self._tier.name}" cannot be watched, since {hidden}; watch a shared tier'
            )

    def _has_ended(self) -> bool:
        """Whether the newest job has finished, and no further copy will come.

        A job that was killed while it closed never says that its copies are made, and a copy that is expected
        may have been deleted. So such copies are given up once the tier has been idle for a lease's lifetime.
        """
        assert self._inventory
        start = newest_start(self._inventory)
        finish = start and finish_of(self._inventory, start)
        if not (finish and finish.checkpoint) or finish.outcome == "failed":
            return False
        is_filled_by_job = self._run.policy.tier(self._tier.name).promote == "auto"
        has_last = self._has_yielded_last(self._inventory, finish.checkpoint)
        if not (has_last or (is_filled_by_job and finish.drained)):
            return False
        now = time.time()
        if any(lease.purpose == "write" and lease.is_live(now) for lease in self._tier.leases()):
            self._written_at = now
            return False
        if not (has_last and finish.drained) or (self._lacks_copies and not is_filled_by_job):
            return now - max(self._written_at, finish.time.timestamp()) >= LIFETIME
        return is_filled_by_job or now - max(self._written_at, self._began) >= _IDLE_AT_END

    def _has_yielded_last(self, inventory: Inventory, last: str) -> bool:
        """Whether the job's last checkpoint has been yielded or, if that diverged, the last healthy one."""
        if last in self._seen and last not in inventory.checkpoints:
            return True
        healthy = Lineage(inventory).latest_healthy
        return last in inventory.checkpoints and (healthy is None or healthy.id in self._seen)
