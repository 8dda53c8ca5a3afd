"""Reconstructs a real run's `History` from its journal, which may have gaps, and its present inventory."""

from bisect import bisect_right
from collections.abc import Iterator, Mapping
from datetime import datetime, timedelta

from tierctl.engine.operations.components import copies_on
from tierctl.engine.operations.health import job_state
from tierctl.engine.operations.save_stats import job_spans
from tierctl.engine.storage.journal import ADDING_ACTIONS, Event, component_sizes
from tierctl.engine.storage.visibility import hidden_tiers
from tierctl.policies.capacity.history import CopyLifetime, History, Incident, Stall
from tierctl.policies.config.schema import Policy
from tierctl.policies.planning.weights import WEIGHTS_STAY
from tierctl.tiers import layout
from tierctl.tiers.format.marks import Start
from tierctl.tiers.inventory import Inventory

CopyKey = tuple[str, str]
"""Identifies a copy by its tier and its checkpoint's id."""

# Why a copy is kept or no longer exists, for when neither the planner nor the journal gives a reason.
_HIDDEN = "out of sight"
UNRECORDED = "the journal does not say"
_LEFT_BEHIND = "an earlier job left it on nodes that are not visible from this one"


def build_history(
    policy: Policy, inventory: Inventory, journal: list[Event], reasons: Mapping[CopyKey, str], now: datetime
) -> History:
    """Builds the history. `reasons` says why each listed copy is kept; `now` is when the listing began.

    The history ends with the last event unless a job is running. Otherwise the chart of a run that ended
    long ago would be nearly empty.
    """
    events = [event for event in journal if event.action != "drill"]
    stays = _Lifetimes(policy, inventory, _as_of_listing(inventory, events, now)).reconcile(reasons)
    stalls = [
        Stall(_began(event), layout.parse_id(id)[0], event.stall)
        for event, id in _successes(events)
        if event.action == "save" and event.stall is not None
    ]
    failures = (Incident(e.time, f"{e.action} failed: {e.error}", e.tier) for e in events if e.error)
    incidents = sorted([*failures, *_failed_jobs(inventory, events)], key=lambda incident: incident.time)
    times = [time for stay in stays for time in (stay.began, stay.sealed, stay.ended) if time]
    times += [each.time for kind in (stalls, incidents, events) for each in kind]
    times += [now] if job_state(inventory) == "running" or not times else []
    return History([tier.name for tier in policy.tiers], min(times), max(times), stays, stalls, incidents)


def node_count(inventory: Inventory) -> int:
    """Returns the number of nodes of the newest job."""
    jobs = _jobs(inventory)
    return _node_count_of(jobs[-1]) if jobs else 1


def last_drills(journal: list[Event]) -> dict[str | None, Event]:
    """Returns the last drill of each tier, and under None that of the user's script."""
    return {event.tier: event for event in journal if event.action == "drill"}


class _Lifetimes:
    """Replays the journal to find when each copy was made and deleted."""

    def __init__(self, policy: Policy, inventory: Inventory, events: list[Event]) -> None:
        self._inventory = inventory
        self._tiers = {tier.name: tier for tier in policy.tiers}
        self._jobs = _jobs(inventory)
        self._nodes = {job.generation: _node_count_of(job) for job in self._jobs}
        hidden = hidden_tiers(policy, inventory)
        self._hidden_tiers = hidden.tiers if hidden and not hidden.is_on_job_node else []
        self._all: list[CopyLifetime] = []
        self._newest: dict[CopyKey, CopyLifetime] = {}
        known = inventory.with_weights.checkpoints
        self._sizes = {id: checkpoint.bytes for id, checkpoint in known.items()}
        self._components = {each.checkpoint_id: component_sizes(each) for each in known.values()}
        """The sizes of each checkpoint's components, from its manifest or else from the event of its save."""
        self._copies = {tier: {c.id: c for c in copies_on(inventory, tier).values()} for tier in self._tiers}
        self._first_seen: dict[str, datetime] = {}
        for event, id in _successes(events):
            # A copy between a node's tiers records the size of that node's share, and a save the total.
            size = 0 if event.action == "restore" else event.bytes or 0  # Ranks may read the same bytes.
            self._sizes[id] = max(self._sizes.get(id, 0), size)
            self._first_seen.setdefault(id, event.time)
            if event.components:
                self._components[id] = event.components
        for event, id in _successes(events):
            if event.tier in self._tiers:
                self._replay(event, (event.tier, id))

    def reconcile(self, reasons: Mapping[CopyKey, str]) -> list[CopyLifetime]:
        """Corrects the lifetimes with what the tiers hold now, and returns them, oldest first."""
        for tier, copies in self._copies.items():
            for id, copy in copies.items():
                stay = self._newest.get((tier, id))
                if not stay or stay.ended:
                    since = stay.ended if stay and stay.ended else self._first_seen.get(id, copy.time)
                    stay = self._begin((tier, id), UNRECORDED, since, since)
                stay.fate = reasons[tier, id]
                if not copy.is_share:
                    stay.bytes, stay.components = copy.footprint, copy.components
            self._end_missing(tier)
        return sorted(self._all, key=lambda stay: stay.began)

    def _replay(self, event: Event, key: CopyKey) -> None:
        """Applies one event. Several commands may each record their part in making or deleting one copy."""
        stay, (tier, id) = self._newest.get(key), key
        weights = tier, layout.weights_id(id)
        if event.action in ADDING_ACTIONS and (not stay or stay.ended):
            if (alone := self._newest.get(weights)) and not alone.ended:
                alone.ended, alone.fate = _began(event), "the rest of its checkpoint arrived"
            reason = f"imported from {event.reason}" if event.action == "import" else event.reason
            self._begin(key, reason, _began(event), event.time)
        elif event.action == "delete" and not (stay and stay.ended) and (stay or key != weights):
            since = self._first_seen[key[1]]
            stay = stay or self._begin(key, UNRECORDED, since, since)
            stay.ended, stay.fate = event.time, event.reason
            if event.reason.endswith(WEIGHTS_STAY):
                self._begin(weights, "the rest of its checkpoint was deleted", event.time, event.time)

    def _begin(self, key: CopyKey, reason: str, began: datetime, sealed: datetime) -> CopyLifetime:
        tier, id = key
        step, position = layout.parse_id(id)
        replicas = min(self._tiers[tier].replicas, self._nodes.get(position.generation, 1))
        folders = {} if self._tiers[tier].is_memory else self._components.get(layout.checkpoint_of(id), {})
        size = sum(folders.values()) if id in folders else max(self._sizes.get(id, 0), sum(folders.values()))
        stay = self._newest[key] = CopyLifetime(tier, id, step, size * replicas, reason, began, sealed)
        stay.components = {folder: each * replicas for folder, each in folders.items() if folder != id}
        self._all.append(stay)
        return stay

    def _end_missing(self, tier: str) -> None:
        """Ends the lifetimes of the copies that the tier no longer has, but whose deletion the journal lacks.

        Each ends when the tier received its next copy, so that such gaps do not inflate the occupancy.
        """
        own = [stay for stay in self._all if stay.tier == tier]
        beginnings = sorted(stay.began for stay in own)
        for stay in own:
            if stay.ended or stay.checkpoint in self._copies[tier]:
                continue
            is_hidden = tier in self._hidden_tiers
            generation = layout.parse_id(stay.checkpoint)[1].generation
            if self._inventory[tier].error or (is_hidden and generation >= self._jobs[-1].generation):
                stay.fate = _HIDDEN
            else:
                sealed = stay.sealed or stay.began
                following = bisect_right(beginnings, sealed)
                stay.ended = beginnings[following] if following < len(beginnings) else sealed
                stay.fate = _LEFT_BEHIND if is_hidden else UNRECORDED


def _as_of_listing(inventory: Inventory, events: list[Event], now: datetime) -> list[Event]:
    """Drops the changes that a running job has made since the listing, which would look like gaps."""

    def is_known(event: Event) -> bool:
        is_listed = event.checkpoint in inventory.with_weights.copies.get(event.tier or "", ())
        return event.time <= now or is_listed == (event.action in ADDING_ACTIONS)

    return list(filter(is_known, events))


def _successes(events: list[Event]) -> Iterator[tuple[Event, str]]:
    """Yields each successful event that is about a checkpoint, with the checkpoint's id."""
    for event in events:
        id = event.checkpoint
        if id and not event.error and layout.is_id(layout.checkpoint_of(id)) and not layout.is_scratch(id):
            yield event, id


def _began(event: Event) -> datetime:
    return event.time - timedelta(seconds=event.seconds or 0)


def _jobs(inventory: Inventory) -> list[Start]:
    return sorted((s for s in inventory.marks.of(Start) if s.by == "job"), key=lambda s: s.generation)


def _node_count_of(job: Start) -> int:
    return len(job.nodes) if job.nodes else 1


def _failed_jobs(inventory: Inventory, events: list[Event]) -> Iterator[Incident]:
    saved = {layout.parse_id(id)[1].generation: e.time for e, id in _successes(events) if e.action == "save"}
    for job in (job for job in job_spans(inventory) if job.has_failed):
        if job.finish:
            yield Incident(job.finish.time, "the job failed")
        else:
            last_save = saved.get(job.start.generation, job.start.time)
            yield Incident(last_save, "the job crashed; the time shown is that of its last save")
