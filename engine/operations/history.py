"""A real run's History. The journal tells what was, and may have gaps; the inventory tells what is."""

from bisect import bisect_right
from collections.abc import Iterator, Mapping
from datetime import datetime, timedelta

from tierctl.engine.operations.health import job_state
from tierctl.engine.operations.save_stats import job_spans
from tierctl.engine.storage.journal import ARRIVALS, Event
from tierctl.engine.storage.visibility import out_of_sight
from tierctl.policies.capacity.history import History, Incident, Stall, Stay
from tierctl.policies.config.schema import Policy
from tierctl.tiers import layout
from tierctl.tiers.format.marks import Start
from tierctl.tiers.inventory import Inventory

Place = tuple[str, str]
"""A copy, as (tier, checkpoint)."""

OUT_OF_SIGHT = "out of sight"
UNRECORDED = "the journal does not say"
LEFT_BEHIND = "an earlier job left it on nodes that are out of sight"


def chronicle(
    policy: Policy, inventory: Inventory, journal: list[Event], fates: Mapping[Place, str], now: datetime
) -> History:
    """`fates` says why each copy in the inventory stays, and `now` is when its listing began.

    It ends with the last event unless a job is running, so that an old run does not shrink to a dot.
    """
    events = [event for event in journal if event.action != "drill"]
    stays = _Stays(policy, inventory, _in_step_with(inventory, events, now)).settled(fates)
    stalls = [
        Stall(_began(event), layout.parse_id(id)[0], event.stall)
        for event, id in _successes(events)
        if event.action == "save" and event.stall is not None
    ]
    failures = (Incident(event.time, _what_failed(event), event.tier) for event in events if event.error)
    incidents = sorted([*failures, *_failed_jobs(inventory, events)], key=lambda incident: incident.time)
    times = [time for stay in stays for time in (stay.began, stay.sealed, stay.ended) if time]
    times += [each.time for kind in (stalls, incidents, events) for each in kind]
    times += [now] if job_state(inventory) == "running" or not times else []
    return History([tier.name for tier in policy.tiers], min(times), max(times), stays, stalls, incidents)


def node_count(inventory: Inventory) -> int:
    """Of the newest job."""
    jobs = _jobs(inventory)
    return _width(jobs[-1]) if jobs else 1


def last_drills(journal: list[Event]) -> dict[str | None, Event]:
    """Of each tier, and under None of the user's script."""
    return {event.tier: event for event in journal if event.action == "drill"}


class _Stays:
    def __init__(self, policy: Policy, inventory: Inventory, events: list[Event]) -> None:
        self._inventory = inventory
        self._tiers = {tier.name: tier for tier in policy.tiers}
        self._jobs = _jobs(inventory)
        self._nodes = {job.generation: _width(job) for job in self._jobs}
        unseen = out_of_sight(policy, inventory)
        self._elsewhere = unseen.tiers if unseen and not unseen.from_inside else []
        self._all: list[Stay] = []
        self._newest: dict[Place, Stay] = {}
        self._sizes = {id: checkpoint.bytes for id, checkpoint in inventory.checkpoints.items()}
        self._first_seen: dict[str, datetime] = {}
        for event, id in _successes(events):
            # A copy between a node's tiers is recorded with that node's share, and a save with all.
            self._sizes[id] = max(self._sizes.get(id, 0), event.bytes or 0)
            self._first_seen.setdefault(id, event.time)
        for event, id in _successes(events):
            if event.tier in self._tiers:
                self._follow(event, (event.tier, id))

    def settled(self, fates: Mapping[Place, str]) -> list[Stay]:
        for tier, copies in self._inventory.copies.items():
            for id, copy in copies.items():
                stay = self._newest.get((tier, id))
                if not stay or stay.ended:
                    since = stay.ended if stay and stay.ended else self._first_seen.get(id, copy.time)
                    stay = self._begin((tier, id), UNRECORDED, since, since)
                stay.fate = fates[tier, id]
                stay.bytes = stay.bytes if copy.is_share else copy.footprint
            self._close_the_missing(tier)
        return sorted(self._all, key=lambda stay: stay.began)

    def _follow(self, event: Event, place: Place) -> None:
        """Several commands can each record their share in making or deleting one copy."""
        stay = self._newest.get(place)
        if event.action in ARRIVALS and (not stay or stay.ended):
            reason = f"imported from {event.reason}" if event.action == "import" else event.reason
            self._begin(place, reason, _began(event), event.time)
        elif event.action == "delete" and not (stay and stay.ended):
            since = self._first_seen[place[1]]
            stay = stay or self._begin(place, UNRECORDED, since, since)
            stay.ended, stay.fate = event.time, event.reason

    def _begin(self, place: Place, reason: str, began: datetime, sealed: datetime) -> Stay:
        (tier, id), (step, position) = place, layout.parse_id(place[1])
        size = self._sizes[id] * min(self._tiers[tier].replicas, self._nodes.get(position.generation, 1))
        stay = self._newest[place] = Stay(tier, id, step, size, reason, began, sealed)
        self._all.append(stay)
        return stay

    def _close_the_missing(self, tier: str) -> None:
        """One that went unrecorded counts until the tier took its next, so that the gaps do not add up."""
        own = [stay for stay in self._all if stay.tier == tier]
        arrivals = sorted(stay.began for stay in own)
        for stay in own:
            if stay.ended or stay.checkpoint in self._inventory.copies[tier]:
                continue
            is_elsewhere, generation = tier in self._elsewhere, layout.parse_id(stay.checkpoint)[1].generation
            if self._inventory[tier].error or (is_elsewhere and generation >= self._jobs[-1].generation):
                stay.fate = OUT_OF_SIGHT
            else:
                sealed = stay.sealed or stay.began
                following = bisect_right(arrivals, sealed)
                stay.ended = arrivals[following] if following < len(arrivals) else sealed
                stay.fate = LEFT_BEHIND if is_elsewhere else UNRECORDED


def _in_step_with(inventory: Inventory, events: list[Event], now: datetime) -> list[Event]:
    """Without the changes that a running job has made since the listing, which would look like gaps."""

    def is_known(event: Event) -> bool:
        is_listed = event.checkpoint in inventory.copies.get(event.tier or "", ())
        return event.time <= now or is_listed == (event.action in ARRIVALS)

    return list(filter(is_known, events))


def _successes(events: list[Event]) -> Iterator[tuple[Event, str]]:
    """Each with its checkpoint."""
    for event in events:
        id = event.checkpoint
        if id and not event.error and layout.is_id(id) and not layout.is_scratch(id):
            yield event, id


def _began(event: Event) -> datetime:
    return event.time - timedelta(seconds=event.seconds or 0)


def _what_failed(event: Event) -> str:
    return f"{event.action} failed: {event.error}"


def _jobs(inventory: Inventory) -> list[Start]:
    return sorted((s for s in inventory.marks.of(Start) if s.by == "job"), key=lambda s: s.generation)


def _width(job: Start) -> int:
    return len(job.nodes) if job.nodes else 1


def _failed_jobs(inventory: Inventory, events: list[Event]) -> Iterator[Incident]:
    saved = {layout.parse_id(id)[1].generation: e.time for e, id in _successes(events) if e.action == "save"}
    for job in (job for job in job_spans(inventory) if job.has_failed):
        if job.finish:
            yield Incident(job.finish.time, "the job failed")
        else:
            last_save = saved.get(job.start.generation, job.start.time)
            yield Incident(last_save, "the job crashed; the time is that of its last save")
