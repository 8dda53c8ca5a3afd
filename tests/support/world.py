"""A run without storage: a fake clock, and tiers that hold only manifests and marks.

The real scheduler and planner make every decision of the mover and the commands, each with its own view of
the tiers and its own scope. World replaces only the Checkpointer and the executor, so that a month of
training takes a second or two.
"""

import itertools
import textwrap
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from zoneinfo import ZoneInfo

import yaml

from tierctl.errors import Full, NotFound, Refused, Replaced, SaveFailed, Unreachable
from tierctl.policies.config.schema import Policy
from tierctl.policies.config.units import parse_duration
from tierctl.policies.planning.actions import Copy, Delete, after
from tierctl.policies.planning.context import Request
from tierctl.policies.planning.eviction import eviction_mark
from tierctl.policies.planning.lineage import Lineage, line_through
from tierctl.policies.planning.room import room_in
from tierctl.policies.planning.scheduler import Scheduler
from tierctl.policies.planning.scope import Scope
from tierctl.policies.planning.tasks import ListTier, Postponed, Result
from tierctl.tiers.driver import Space
from tierctl.tiers.format.leases import Lease
from tierctl.tiers.format.manifest import Base, Digest, Manifest, Weights
from tierctl.tiers.format.marks import Annotation, Finish, Pin, Receipt, Start, Unpin
from tierctl.tiers.inventory import Inventory, Listing
from tierctl.tiers.layout import Generation, Position, checkpoint_id, is_base_id, is_component_id

GB = 10**9
_DRIVERS = {"host": "memory", "nvme": "local"}
_MOST_TURNS = 500


class Crash(Exception):
    """The acting process was killed."""


@dataclass
class Job:
    """What the running job knows of its own history."""

    restored: Manifest | None = None
    start: Start | None = None
    last: Manifest | None = None
    highest: Generation | None = None
    """The highest generation that it could see when it restored."""
    unlisted: tuple[str, ...] | None = None
    """The tiers that its start mark records as not listed."""


class World:
    """One run, and the processes that act on it.

    `tiers` is a Policy, or YAML that maps names to settings: "host" is in memory, "nvme" is local,
    and any other is shared. The clock starts on a Monday, and a checkpoint is `size` bytes. With
    `incremental`, half of that is its base. If a tier keeps weights, they are another tenth.

    The actors are "mover", which cannot reach a tier with training_access: false; "prune", which sees
    all; and "archive", which runs on a machine that sees none of the node's tiers unless one is home.
    """

    def __init__(self, tiers, *, timezone="UTC", start="2026-01-05 00:00", size=GB, incremental=False):
        self.policy = tiers if isinstance(tiers, Policy) else _policy(tiers, timezone)
        self.zone = ZoneInfo(self.policy.timezone)
        self.size = size
        self.incremental = incremental
        self.base = 0
        """With `incremental`, a number that stands for the bytes of the base."""
        self.tiers = {tier.name: Listing() for tier in self.policy.tiers}
        self.down = set()
        self.disks = {}
        """The size of a tier's disk, which its listing shows."""
        self.quotas = {}
        """A limit that shows only when a write is refused."""
        self.job = Job()
        self.done = []
        self.watch = lambda action, seen: None
        """Called just before an action takes effect, with the inventory that it was planned from."""
        self.fuse = None
        """If set, Crash is raised after this many more actions. A copy under way leaves its files."""
        self._tokens = itertools.count(1)
        self.set_clock(start)

    def set_clock(self, local_time):
        self.now = datetime.fromisoformat(local_time).replace(tzinfo=self.zone).astimezone(ZoneInfo("UTC"))

    def wait(self, duration):
        self.now += timedelta(seconds=parse_duration(duration))

    def change(self, tier, **fields):
        self.tiers[tier] = replace(self.tiers[tier], **fields)

    def steps(self, tier):
        return [copy.step for copy in sorted(self.tiers[tier].copies.values(), key=lambda c: c.position)]

    def weights(self, tier):
        """The steps of which the tier has only the weights."""
        return [c.step for c in sorted(self.tiers[tier].weights_only.values(), key=lambda c: c.position)]

    def copied_to(self, tier):
        return [a.checkpoint.step for a in self.done if isinstance(a, Copy) and a.tier == tier]

    def view(self, actor="prune"):
        return Inventory({tier.name: self._listing(tier, actor) for tier in self.policy.tiers})

    def find(self, name):
        return Lineage(self.view()).find(name)

    def _listing(self, tier, actor):
        if actor == "archive" and tier.per_node and not self.policy.home.per_node:
            return Listing()
        if tier.name in self.down or (actor == "mover" and not tier.training_access):
            return Listing(error=Unreachable(f'tier "{tier.name}" is unreachable'))
        listing, disk = self.tiers[tier.name], self.disks.get(tier.name)
        if disk is None:
            return listing
        return replace(listing, space=Space(max(0, disk - self.used(tier.name)), disk))

    def used(self, tier, ignoring=None):
        return self.tiers[tier].used + self.size * len(self.tiers[tier].leftovers - {ignoring})

    def _room(self, tier):
        return room_in(tier, self._listing(tier, "prune"))

    def _fits(self, tier, checkpoint):
        limits = (limit[tier] for limit in (self.disks, self.quotas) if tier in limit)
        size = self._bytes_lacking(tier, checkpoint)
        return all(self.used(tier, ignoring=checkpoint.id) + size <= limit for limit in limits)

    def _bytes_lacking(self, tier, checkpoint):
        return Copy(self._as_stored(tier, checkpoint), tier, "").bytes_lacking(self.tiers[tier])

    def _as_stored(self, tier, checkpoint):
        is_joined = self.policy.tier(tier).is_memory and checkpoint.version > 1
        return checkpoint.model_copy(update={"joined": is_joined or None})

    def _components(self):
        base = Base(id=f"base-{self.base:032x}", bytes=self.size // 2) if self.incremental else None
        rest = self.size - self.size // 10 - (base.bytes if base else 0)
        weights = Weights(paths=("model",), bytes=self.size // 10, rest_bytes=rest)
        return {"base": base, "weights": weights if self.policy.keeps_weights else None}

    def train(self, steps, every="1h", with_mover=True, diverged=False, **metrics):
        """Save each step, let the mover finish, and let `every` pass. A metric has a value for each."""
        for index, step in enumerate(steps):
            scores = {name: v[index] for name, v in metrics.items() if v[index] is not None}
            self.save(step, diverged=diverged, **scores)
            if with_mover:
                self.move()
            self.wait(every)

    def save(self, step, pin=None, diverged=False, **metrics):
        job, first = self.job, self.policy.tiers[0]
        if self._is_replaced(self.view("mover")):
            raise Replaced("another job or a rollback has taken over")
        if first.is_memory and self.tiers[first.name].copies and self._room(first) < self.size:
            self._evict(first)
        start = job.start or self._first_start(step)
        position = Position(start.generation, job.last.position.sequence + 1 if job.last else 1)
        id = checkpoint_id(step, position)
        checkpoint = Manifest(
            run=self.policy.run, id=id, step=step, time=self.now, line=start.line, metrics=metrics,
            bytes=self.size, parts=(Digest(0, 0),), diverged="model.weight" if diverged else None,
            **self._components(),
        )  # fmt: skip
        for tier in self.policy.training_tiers:
            if tier.name not in self.down and self._takes(tier, checkpoint):
                self._write_marks([start, *([Pin(checkpoint=id, label=pin)] if pin else [])], [tier.name])
                saved, stored = Copy(checkpoint, tier.name, "saved"), self._as_stored(tier.name, checkpoint)
                self.tiers[tier.name] = after(self.tiers[tier.name], [saved], stored)
                job.start, job.last = start, checkpoint
                return
        raise SaveFailed(f"step {step} was sealed on no tier")

    def restore(self, name="latest"):
        """Start a new job from that checkpoint. Returns the step, or None for a new run."""
        seen = self.view("mover")
        try:
            found = Lineage(seen).find(name)
        except NotFound:
            if seen.checkpoints or self.down:
                raise
            found = None
        if found and not seen.sources(found.id):
            raise Unreachable(f"step {found.step} is out of reach")
        self.job = Job(restored=found, highest=Lineage(seen).highest)
        return found and found.step

    def close(self):
        job, final = self.job, self.job.last and self.job.last.id
        self.move(final=final)
        if job.start:
            self._write_marks([Finish(generation=job.start.generation, checkpoint=final)])
        self.move(final=final, release=frozenset(t.name for t in self.policy.tiers if t.is_memory))
        self.job = Job()

    def _first_start(self, step):
        lineage = Lineage(self.view("mover"))
        if not self.job.restored and lineage.latest and step <= lineage.latest.step:
            raise Refused(f"the run is already at step {lineage.latest.step}")
        line = line_through(self.job.restored) if self.job.restored else lineage.continuation()
        start = self._start(line, "job", lineage.highest, self.job.highest)
        return start.model_copy(update={"unlisted": self.job.unlisted})

    def _start(self, line, by, *seen):
        number = Generation.after(max(filter(None, seen), default=None)).number
        return Start(generation=Generation(number, f"{next(self._tokens):08x}"), line=line, by=by)

    def _takes(self, tier, checkpoint):
        def has_room():
            return self._room(tier) >= self._bytes_lacking(tier.name, checkpoint) and self._fits(
                tier.name, checkpoint
            )

        if not has_room() and not tier.is_memory:
            self.move(incoming=(tier.name, self._bytes_lacking(tier.name, checkpoint)))
        return has_room()

    def _evict(self, memory):
        def residents():
            return sorted(self.tiers[memory.name].copies.values(), key=lambda c: (not c.diverged, c.position))

        before = residents()
        self._follow("mover", Request(evict=before[0].id), until=lambda: residents() != before)
        if residents() == before:
            raise Full(f'tier "{memory.name}" has no room')

    def _is_replaced(self, seen):
        start, highest = self.job.start, Lineage(seen).highest
        return bool(start and highest and highest > start.generation)

    def pin(self, name, label):
        self._mark(Pin(checkpoint=self.find(name).id, label=label))

    def unpin(self, label):
        self._mark(*(Unpin(pin=pin.token) for pin in self.view().marks.pins if pin.label == label))

    def annotate(self, name, **metrics):
        self._mark(Annotation(checkpoint=self.find(name).id, metrics=metrics, revision=next(self._tokens)))

    def rollback(self, name):
        self._mark(self._start(line_through(self.find(name)), "rollback", Lineage(self.view()).highest))

    def lease(self, name, tier, purpose="read", duration="10m"):
        lease = Lease(self.find(name).id, purpose, int(self.now.timestamp() + parse_duration(duration)))
        self.change(tier, leases=(*self.tiers[tier].leases, lease))

    def promote(self, name, tier):
        self.lease(name, tier, "hold", "1d")
        self._write_marks([m for m in self.view().marks.by_name.values() if type(m) is not Receipt], [tier])
        self.take(Copy(self.find(name), tier, "promoted by hand"), self.view())

    def _mark(self, *marks):
        if self.policy.home.name in self.down:
            raise Unreachable("the home tier is unreachable")
        self._write_marks(marks)

    def _write_marks(self, marks, tiers=None):
        """Write marks, by default to home and wherever the run has copies."""
        usual = {self.policy.home.name, *(name for name, tier in self.tiers.items() if tier.copies)}
        for name in tiers or usual - self.down:
            self.change(name, marks={**self.tiers[name].marks, **{mark.name: mark for mark in marks}})

    def move(self, **request):
        self._follow("mover", Request(**request))

    def prune(self, **request):
        self._follow("prune", Request(**request))
        self._update_receipts()

    def archive(self):
        self._follow("archive", Request())
        self._follow("archive", Request(), Scope.prune(self.policy))
        self._update_receipts()

    def todo(self, actor, request=None, scope=None):
        """The actor's part of the plan, and the inventory that it was planned from."""
        scheduler = self._scheduler(actor, request or Request(), scope)
        scheduler.next(0, self.now)
        return scheduler.todo, scheduler.inventory

    def _scheduler(self, actor, request, scope=None):
        tiers = self.policy.training_tiers if actor == "mover" else self.policy.tiers
        seen = self.view(actor)
        scheduler = Scheduler(self.policy, seen, (tier.name for tier in tiers), retries=False)
        scheduler.start_from(seen, 0)
        scheduler.update(scope or self._scope(actor, request, seen), request)
        return scheduler

    def _scope(self, actor, request, seen):
        if actor == "mover":
            generation = self.job.start and self.job.start.generation
            return Scope.job(self.policy, request, generation=generation, leads=True, flush_only=False)
        return Scope.prune(self.policy) if actor == "prune" else Scope.archive(self.policy, seen.marks.labels)

    def _follow(self, actor, request, scope=None, until=lambda: False):
        """Execute the scheduler's tasks until it has no work left. Each turn takes a minute of its time."""
        scheduler = self._scheduler(actor, request, scope)
        for now in range(0, 60 * _MOST_TURNS, 60):
            tasks = scheduler.next(now, self.now)
            if not (tasks or scheduler.working()) or until():
                return
            for task in tasks:
                scheduler.finished(task, self.execute(actor, task), now)
        raise AssertionError(f"the plans never end; the last actions were {self.done[-4:]}")

    def execute(self, actor, task):
        """The result of a ListTier or a Batch."""
        if isinstance(task, ListTier):
            return Result(listing=self._listing(self.policy.tier(task.tier), actor))
        for index, action in enumerate(task.actions):
            try:
                if not self.take(action, task.inventory):
                    return Result(Postponed("the plan is out of date"), task.actions[:index])
            except Full as error:
                return Result(error, task.actions[:index])
        return Result(done=task.actions, sealed=action.outcome if isinstance(action, Copy) else None)

    def take(self, action, seen):
        """Take one action, unless the executor's last check would postpone it. Returns whether it did."""
        listing = self.tiers[action.tier]
        if action.tier in self.down or self._is_outdated(action, seen):
            return False
        if isinstance(action, Copy) and (action.obstacle or not self._fits(action.tier, action.checkpoint)):
            raise Full(f'tier "{action.tier}" is full')
        if self.fuse == 0:
            if isinstance(action, Copy):
                self.change(action.tier, leftovers=listing.leftovers | {action.subject})
            raise Crash
        self.fuse = self.fuse and self.fuse - 1
        self.watch(action, seen)
        self.tiers[action.tier] = after(listing, [action])
        if isinstance(action, Delete):
            self._drop_receipts(action.tier, {action.subject})
            if action.wanted_by:
                self._write_marks([eviction_mark(action, seen)], {action.tier, *dict(action.relies_on)})
        self.done.append(action)
        return True

    def _is_outdated(self, action, seen):
        def has(tier, id):
            listing = self.tiers[tier]
            is_base = is_base_id(id) and id in listing.components
            return tier not in self.down and (is_base or id in listing.with_weights.copies)

        if isinstance(action, Copy):
            return has(action.tier, action.subject) or not any(has(t, action.subject) for t in self.tiers)
        if not isinstance(action, Delete):
            return False
        holders = {action.tier, *([] if self.policy.tier(action.tier).per_node else [self.policy.home.name])}
        marks = (mark for name in holders for mark in self.tiers[name].marks.values())
        return (
            not has(action.tier, action.subject)
            or (is_component_id(action.subject) and bool(self.tiers[action.tier].needing(action.subject)))
            or bool(holders & self.down)
            or any(type(mark) is not Receipt and mark.name not in seen.marks.by_name for mark in marks)
            or not all(has(*place) for place in action.relies_on)
        )

    def _update_receipts(self):
        home = self.policy.home.name
        for tier in self.policy.tiers:
            if not tier.training_access and not {tier.name, home} & self.down:
                copies = self.tiers[tier.name].with_weights.copies
                self._drop_receipts(tier.name, copies)
                self._write_marks([Receipt(tier=tier.name, manifest=c) for c in copies.values()], [home])

    def _drop_receipts(self, tier, ids):
        home = self.policy.home.name
        marks = self.tiers[home].marks
        void = {n for n, m in marks.items() if type(m) is Receipt and m.tier == tier and m.manifest.id in ids}
        self.change(home, marks={name: mark for name, mark in marks.items() if name not in void})


def _policy(text, timezone):
    tiers = [
        {"name": name, "driver": _DRIVERS.get(name, "shared"), "path": f"/{name}", **(settings or {})}
        for name, settings in yaml.safe_load(textwrap.dedent(text)).items()
    ]
    return Policy.model_validate({"run": "run", "timezone": timezone, "tiers": tiers})
