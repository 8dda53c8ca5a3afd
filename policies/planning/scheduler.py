"""Turns plans into tasks: decides what each tier does next, what is retried, and what is listed again.

The scheduler has no threads, does no I/O and reads no clock. The mover's workers, a command's dry run
and the simulation all execute its tasks. `now` is in seconds on any monotonic clock, and `date` is the
wall-clock time that the keep rules use.
"""

import math
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import replace
from datetime import datetime
from itertools import takewhile

from tierctl.errors import Corrupt, Error, Missing
from tierctl.policies.config.schema import Policy
from tierctl.policies.planning.actions import Action, Copy, CopyMarks, Delete, Replicate, Sweep, after
from tierctl.policies.planning.context import Request
from tierctl.policies.planning.damage import DamagedCheckpoints
from tierctl.policies.planning.lineage import Lineage
from tierctl.policies.planning.planner import plan
from tierctl.policies.planning.retries import FIRST_LISTINGS_TIMEOUT, Retries, hang_key, key_of, listing_key
from tierctl.policies.planning.scope import Scope
from tierctl.policies.planning.tasks import (
    Batch,
    Failure,
    ListTier,
    Postponed,
    ReadAgain,
    ReadBack,
    Result,
    Task,
    Unrepaired,
    describe_failure,
)
from tierctl.tiers.inventory import Inventory, Listing


class Scheduler:
    """Hands out tasks through `next`, and takes their results through `finished`.

    It keeps no queue: after every result it plans again. Each tier has at most one ListTier or Batch
    running. Callers read the public attributes, and change them only through the methods.
    """

    def __init__(
        self,
        policy: Policy,
        inventory: Inventory,
        tiers: Iterable[str],
        *,
        retries: bool,
        needs_read_back: Callable[[Delete, Inventory], bool] = lambda deletion, inventory: False,
    ) -> None:
        """`tiers` are those that this process can reach. Without `start_from`, each is listed first."""
        self.request = Request()
        self.inventory = inventory
        self.todo: list[Action] = []
        """The actions of the current plan that are in scope, including the running ones."""
        self.out_of_scope: list[Action] = []
        self.is_planned = False
        """Whether `todo` is up to date."""
        self.unrepaired: dict[tuple[str, str], Error] = {}
        """The (tier, checkpoint) of the copies that a deletion relied on, and that were found damaged."""
        self.listed_at: dict[str, float] = {}
        """When each tier's last finished listing began."""
        self.listing_since: dict[str, float] = {}
        """When each running listing began."""
        self._policy = policy
        self._tiers = list(tiers)
        self._memory = {tier.name for tier in policy.tiers if tier.is_memory}
        self._needs_read_back = needs_read_back
        self._scope = Scope()
        self._retries = Retries(enabled=retries)
        self._damage = DamagedCheckpoints()
        self._stale = set(self._tiers)
        self._overtaken: set[str] = set()
        """The tiers during whose running listing a lease of this process has ended."""
        self._batches: dict[str, Sequence[Action]] = {}
        self._reading_back: dict[str, bool] = {}
        """The tiers with a ReadBack running for one of their deletions, and whether it counts as work."""
        self._new_tasks: list[Task] = []
        self._is_evicting = False
        """Whether a deletion for room in memory was started for the save that is waiting now."""
        self._plan_by: float | None = None
        """When to plan even if a tier has not been listed yet."""

    def update(self, scope: Scope, request: Request) -> None:
        self._scope = scope
        self.request = request
        self._is_evicting &= bool(request.evict)
        self.is_planned = False

    def start_from(self, inventory: Inventory, now: float) -> None:
        """Take an inventory that the caller has just listed, so that no tier needs listing."""
        self.inventory = inventory
        for tier in self._tiers:
            self._listed(tier, now, now)
        self._stale.clear()
        self.is_planned = False

    def relist(self, tiers: Iterable[str]) -> None:
        self._stale.update(tiers)

    def relist_older_than(self, age: float, now: float, among: Container[str] | None = None) -> None:
        """Relist the idle tiers whose listing is older than `age`. Failed listings have their own retries."""
        for tier, began in self.listed_at.items():
            is_old = now - began > age and (among is None or tier in among)
            if is_old and self._is_idle(tier) and not self.inventory[tier].error:
                self._stale.add(tier)

    def try_again(self, tiers: Iterable[str]) -> None:
        """Forget what has failed on these tiers, and list them again."""
        tiers = set(tiers)
        self._retries.forget_tiers(tiers)
        self.relist(tiers)

    def stop_retrying(self) -> None:
        self._retries.enabled = False
        self.is_planned = False

    def read_damaged_again(self, now: float, *, is_last_chance: bool) -> None:
        self._damage.ask_again(now, is_last_chance=is_last_chance)

    def prepare_eviction(self, id: str, date: datetime) -> None:
        """Start the read-back that evicting this checkpoint from memory would need. Nobody waits for it."""
        for action in self._plan(date, replace(self._full_request(), evict=id)):
            if isinstance(action, Delete) and action.forced:
                self._awaits_read_back(action, is_work=False)

    @property
    def running(self) -> list[Action]:
        return [action for batch in self._batches.values() for action in batch]

    @property
    def damaged(self) -> dict[str, Error]:
        """The checkpoints of which no intact copy was found."""
        return self._damage.errors

    @property
    def is_replaced(self) -> bool:
        """Whether a higher generation than the job's has taken over the run."""
        own = self._scope.generation
        return own is not None and (Lineage(self.inventory).highest or own) > own

    @property
    def is_flushing(self) -> bool:
        """Whether routine copies must wait for a flush. Without retries, any error ends that wait too."""
        if not self._scope.flush_only or (self._retries.states and not self._retries.enabled):
            return False
        sources = self.inventory.sources(self.request.flush or "")
        return all(self._policy.tier(name).per_node for name in sources)

    def working(self) -> set[str]:
        """The tiers with work left. Retries do not count, since on a tier that hangs they never end."""
        if not self.is_planned:
            return set(self._tiers)
        tiers = {action.tier for action in (*self.todo, *self.running) if not self.failure_of(action)}
        tiers |= {tier for id in self._damage.awaited for tier in self.inventory.with_weights.sources(id)}
        tiers |= {tier for tier, is_work in self._reading_back.items() if is_work}
        return tiers | {tier for tier in (*self._stale, *self.listing_since) if not self.listing_error(tier)}

    def listing_error(self, tier: str) -> Error | None:
        state = self._retries.states.get(listing_key(tier))
        return state.error if state else None

    def failure_of(self, action: Action) -> Error | None:
        return self._retries.failure_of(action)

    def failures(self) -> list[str]:
        """Why the plan is not done. Each error appears once, described for a copy if it blocks one."""
        causes: dict[str, str] = {}
        for action in sorted(self.todo, key=lambda action: not isinstance(action, Copy)):
            if error := self.failure_of(action):
                causes.setdefault(str(error), describe_failure(action, error))
        return list(causes.values())

    def copies_despite_damage(self, date: datetime) -> list[Copy]:
        """The copies in scope that would be planned if no checkpoint were damaged."""
        actions = self._plan(date, replace(self._full_request(), damaged=frozenset()))
        scope = self._scope_now()
        return [action for action in actions if isinstance(action, Copy) and scope.allows(action)]

    def time_to_wait(self, now: float) -> float:
        """The seconds until a retry becomes due, after which `next` has a task even without a new result."""
        times = (state.retry_at for state in self._retries.states.values() if state.retry_at > now)
        return 0 if self._new_tasks else min(times, default=math.inf) - now

    def next(self, now: float, date: datetime) -> list[Task]:
        """The tasks to start now. The caller passes each to `finished` when it has ended."""
        if self._plan_by is None:
            self._plan_by = now + FIRST_LISTINGS_TIMEOUT if self._retries.enabled else math.inf
        if not self.is_planned and (len(self.listed_at) == len(self._tiers) or now > self._plan_by):
            self._replan(now, date)
        for tier in filter(self._is_idle, self._tiers):
            self._start_on(tier, now)
        to_read_again = self._damage.take_due(self.inventory.with_weights, now)
        self._new_tasks += [ReadAgain(id, self.inventory) for id in to_read_again]
        tasks, self._new_tasks = self._new_tasks, []
        return tasks

    def _full_request(self) -> Request:
        """The caller's request, with what the scheduler has learnt from failures."""
        if not (self._retries.states or self.damaged or self.request.evict):
            return self.request
        return replace(self._retries.amend(self.request, self._tiers), damaged=frozenset(self.damaged))

    def _plan(self, date: datetime, request: Request) -> list[Action]:
        return [a for a in plan(self._policy, self.inventory, date, request).actions if a.tier in self._tiers]

    def _scope_now(self) -> Scope:
        scope = self._scope.without_deletions() if self.is_replaced else self._scope
        return scope.without_routine_copies() if self.is_flushing else scope

    def _replan(self, now: float, date: datetime) -> None:
        self._retries.forget_old_spills(self.todo, self.request, now)
        scope = self._scope_now()
        self.todo, self.out_of_scope = [], []
        for action in self._plan(date, self._full_request()):
            (self.todo if scope.allows(action) else self.out_of_scope).append(action)
        self._retries.forget_unplanned(self.todo, self.out_of_scope, self.request)
        self.is_planned = True

    def _is_idle(self, tier: str) -> bool:
        return tier not in self._batches and tier not in self.listing_since

    def _start_on(self, tier: str, now: float) -> None:
        """Give an idle tier its next task, if it has one."""
        if tier in self._stale or (self.listing_error(tier) and self._retries.is_due(listing_key(tier), now)):
            self._stale.discard(tier)
            self.listing_since[tier] = now
            self._new_tasks.append(ListTier(tier))
        elif self.is_planned and (batch := self._choose_batch(tier, now)):
            self._is_evicting |= bool(self.request.evict) and any(map(self._frees_memory, batch))
            self._batches[tier] = batch
            self._new_tasks.append(Batch(tier, batch, self.inventory))

    def _choose_batch(self, tier: str, now: float) -> Sequence[Action]:
        """All marks, sweeps and deletions that can start; or else one copy; or else one replication."""
        planned = [action for action in self.todo if action.tier == tier]
        if not planned or self.inventory[tier].error or not self._retries.is_due(hang_key(tier), now):
            return ()
        due = [action for action in planned if self._retries.is_due(key_of(action), now)]
        awaited, deletions = self._damage.awaited, (action for action in due if isinstance(action, Delete))
        waiting = {d.subject for d in deletions if d.subject in awaited or self._awaits_read_back(d)}
        spills = (copy for copy in self.todo if isinstance(copy, Copy) and copy.makes_room_on == tier)
        if waiting or not all(map(self.failure_of, spills)):
            # Room is about to be made, so a copy that does not fit waits instead of failing.
            due = [a for a in due if not (a.obstacle if isinstance(a, Copy) else a.subject in waiting)]
        quick = [action for action in due if not isinstance(action, Copy | Replicate)]
        if quick or any(isinstance(action, CopyMarks) for action in planned):  # Marks precede copies.
            return quick
        copies = [action for action in due if isinstance(action, Copy) and not self._awaits_drain(action)]
        # A copy that keeps failing must not delay the first try of the others.
        copies.sort(key=lambda copy: not copy.urgent and key_of(copy) in self._retries.states)
        return copies[:1] or [action for action in due if isinstance(action, Replicate)][:1]

    def _awaits_read_back(self, deletion: Delete, *, is_work: bool = True) -> bool:
        """Whether a deletion has to wait for a read-back. Starts one, unless its tier has one running."""
        is_needed = self._needs_read_back(deletion, self.inventory)
        if is_needed and deletion.tier not in self._reading_back:
            self._reading_back[deletion.tier] = is_work
            self._new_tasks.append(ReadBack(deletion, self.inventory))
        return is_needed

    def _awaits_drain(self, copy: Copy) -> bool:
        """Whether a copy waits until a higher disk has the checkpoint, so that memory is read only once."""
        if copy.urgent or not self._memory.issuperset(self.inventory.with_weights.sources(copy.subject)):
            return False
        higher = takewhile(lambda action: action is not copy, self.todo)
        drains = (
            other
            for other in higher
            if isinstance(other, Copy) and other.checkpoint.position == copy.checkpoint.position
        )
        return any(
            not (
                drain.tier in self._retries.refusing
                or self.inventory[drain.tier].error
                or self.failure_of(drain)
            )
            for drain in drains
        )

    def _frees_memory(self, action: Action) -> bool:
        return isinstance(action, Delete) and action.for_room and action.tier in self._memory

    def finished(self, task: Task, result: Result, now: float) -> Failure | None:
        """Take a task's result. Returns its failure, unless the same ongoing failure was returned before."""
        self.is_planned = False
        if isinstance(task, ListTier):
            name = task.tier
            self.inventory = self.inventory.with_listing(name, result.listing or Listing(error=result.error))
            if name in self._overtaken and (self._shows_leases(name) or self.inventory[name].pending):
                self.relist([name])
            self._overtaken.discard(name)
            return self._listed(name, self.listing_since.pop(name), now)
        if isinstance(task, ReadAgain):
            self._damage.finished(task.checkpoint, now, is_intact=not result.error)
            self.relist(self.inventory.with_weights.sources(task.checkpoint))
            return None
        if isinstance(task, ReadBack):
            del self._reading_back[task.deletion.tier]
            self._relist_leases()
            return self._failed(task.deletion, result.error, now) if result.error else None
        del self._batches[task.tier]
        listing = after(self.inventory[task.tier], result.done, result.sealed)
        self.inventory = self.inventory.with_listing(task.tier, listing)
        for action in result.done:
            self._succeeded(action)
        if result.sealed or result.error:
            self._relist_leases()
        return self._failed(task.actions[len(result.done)], result.error, now) if result.error else None

    def _listed(self, tier: str, began: float, now: float) -> Failure | None:
        self.listed_at[tier] = began
        if error := self.inventory[tier].error:
            return self._retries.failed(Failure(tier, None, error), now, is_urgent=bool(self.request.evict))
        self._retries.listed(tier)
        return None

    def _relist_leases(self) -> None:
        """List the tiers again whose listing, finished or running, may show a lease that has just ended."""
        self._overtaken.update(self.listing_since)
        self.relist(filter(self._shows_leases, self._tiers))

    def _shows_leases(self, tier: str) -> bool:
        return any(lease.purpose != "sealed" for lease in self.inventory[tier].leases)

    def _succeeded(self, action: Action) -> None:
        self._retries.succeeded(action)
        if isinstance(action, Copy):
            self.unrepaired.pop((action.tier, action.subject), None)
        if isinstance(action, Replicate | Sweep):  # Only a listing shows how much room these take or free.
            self.relist([action.tier])
        # The trainer may already have seen the room, saved, and asked for another eviction: keep that.
        if self._is_evicting and self._frees_memory(action):
            self.update(self._scope, replace(self.request, evict=None))

    def _failed(self, action: Action, error: Error, now: float) -> Failure | None:
        if isinstance(error, Missing):
            error = Postponed(str(error))
        if isinstance(error, Corrupt) and isinstance(action, Copy):
            self._damage.add(action.subject, error, now)
        if isinstance(error, Unrepaired):
            tier, id = error.place
            self.unrepaired[error.place] = error
            self.relist([tier])
            if error.is_lost and (id == action.subject or id not in self.inventory.shares):
                self._damage.add(id, error, now)
        if isinstance(error, Postponed):
            self.relist(tier for tier in self._tiers if not self.inventory[tier].error)
        else:
            self.relist([action.tier])
        is_new_failure = not (isinstance(error, Postponed) or self.failure_of(action))
        if isinstance(action, Copy) and is_new_failure and self._retries.enabled:
            # An archive that could not be listed may have the checkpoint, and so make this copy needless.
            archives = (t.name for t in self._policy.tiers if t.promote != "auto" and t.name != action.tier)
            self.try_again(filter(self.listing_error, archives))
        failure = Failure(action.tier, action, error)
        return self._retries.failed(failure, now, is_urgent=bool(self.request.evict))
