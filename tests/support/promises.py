"""A state machine whose steps are a run's events, and whose checks are the planner's promises.

The checks keep their own account of the run, as a family tree and a set of pins, and never ask the
planner what it meant.
"""

import json
import sys
from collections import ChainMap
from contextlib import suppress

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from support.world import GB, Crash, Job, World
from tierctl.errors import Full, NotFound, Replaced, SaveFailed, Unreachable
from tierctl.policies.planning.actions import Copy, Delete, Sweep
from tierctl.policies.planning.eviction import losses
from tierctl.policies.planning.lineage import Lineage
from tierctl.policies.planning.scope import Scope
from tierctl.tiers.format.marks import Start
from tierctl.tiers.inventory import Inventory

BEST = {"metric": "loss", "mode": "min"}
RULES = [
    *({"last": count} for count in (1, 2)),
    *({"daily": count} for count in (2, 999)),
    {"hourly": 2},
    {"weekly": 1},
    {"within": "1d"},
    {"best": BEST},
    {"best": BEST | {"wait": "6h"}},
    {"milestones": {"step": 4}},
]
KEEP = st.lists(st.sampled_from(RULES), min_size=1, max_size=3).map(lambda rules: dict(ChainMap(*rules)))
TIER = st.fixed_dictionaries({"keep": KEEP}, optional={"every": st.sampled_from(["12h", "2 steps"])})
ARCHIVES = [{}, {"promote": "nightly"}, {"promote": "nightly", "training_access": False}]
SHAPES = ["host nvme lustre archive", "nvme lustre archive", "host lustre archive tape", "host nvme"]


@st.composite
def policies(draw):
    tiers = {name: draw(TIER) for name in draw(st.sampled_from(SHAPES)).split()}
    if "host" in tiers:
        tiers["host"] = {"capacity": draw(st.integers(1, 2)) * GB}
    if "archive" in tiers:
        tiers["archive"] |= draw(st.sampled_from(ARCHIVES))
        tiers["archive"]["keep"] |= {"daily": 999} if draw(st.booleans()) else {}
    if "tape" in tiers:
        tiers["tape"] |= {"promote": "manual"}
    return json.dumps(tiers)


INDEX = st.integers(0, 11)
ACTOR = st.sampled_from(["mover", "prune", "archive"])


class Run(RuleBasedStateMachine):
    @initialize(policy=policies(), losses=st.lists(st.integers(0, 5), max_size=5))
    def begin(self, policy, losses):
        self.start(World(policy), losses)

    def start(self, world, losses):
        self.world = world
        self.world.watch = self.check
        self.names = list(self.world.tiers)
        self.saved, self.parent, self.loss = {}, {}, {}
        self.tips = {}
        """The checkpoint at which each generation stands."""
        self.last_healthy = None
        self.pins = set()
        self.may_be_freed = {"host"}
        """The tiers that may give up anything which is sealed lower down."""
        self.delayed = []
        self.has_diverged = False
        """Whether the job's weights hold a NaN, as they do until it restores a healthy checkpoint."""
        self.train(losses, hours=10)

    # The test's own record of the run

    def line(self, seen):
        """Newest first: the ancestors of the highest generation's tip, with each step in its later form.

        A diverged form does not replace a healthy one.
        """
        generations = [start.generation for start in seen.marks.of(Start)]
        generations += [checkpoint.position.generation for checkpoint in seen.checkpoints.values()]
        line, id = {}, self.tips.get(max(generations, default=None))
        while id:
            if id in seen.checkpoints:
                later = line.setdefault(step := self.saved[id].step, id)
                if self.saved[later].diverged and not self.saved[id].diverged:
                    line[step] = id
            id = self.parent[id]
        return sorted(line.values(), key=lambda id: self.saved[id].position, reverse=True)

    def healthy(self, ids):
        return [id for id in ids if not self.saved[id].diverged]

    def healthy_tip(self):
        id = self.tips[max(self.tips)] if self.tips else None
        while id and self.saved[id].diverged:
            id = self.parent[id]
        return id

    def holders(self, id):
        return [name for name, tier in self.world.tiers.items() if id in tier.copies]

    def choose(self, index):
        ids = list(self.world.view().checkpoints)
        return ids[-1 - index % len(ids)]

    def disk(self, index):
        disks = [name for name in self.names if name != "host"]
        return disks[index % len(disks)]

    def is_every_tier_up(self):
        return not self.world.down

    def has_checkpoints(self):
        return any(tier.copies for name, tier in self.world.tiers.items() if name not in self.world.down)

    # What happens

    @rule(stride=st.integers(0, 3), loss=st.none() | st.integers(0, 5), pin=INDEX, hours=st.integers(0, 30))
    def save(self, stride, loss, pin, hours):
        """With a stride of 0, the same step again."""
        world, job = self.world, self.world.job
        before = job.last or job.restored
        if before is None and (self.saved or world.down):
            return
        world.wait(f"{60 * hours + 1}m")
        with suppress(Replaced, Full, SaveFailed):
            metrics = {} if loss is None else {"loss": loss}
            step, label = (before.step if before else 0) + stride, "kept" if pin == 11 else None
            world.save(step, label, self.has_diverged, **metrics)
            id = job.last.id
            self.saved[id], self.parent[id], self.loss[id] = job.last, before and before.id, loss
            self.tips[job.start.generation] = id
            self.pins |= {id} if pin == 11 else set()

    @rule(losses=st.lists(st.integers(0, 5), min_size=1, max_size=4), hours=st.integers(0, 30))
    def train(self, losses, hours):
        for loss in losses:
            self.save(1, loss, 0, hours)
            self.world.move()

    @rule(index=st.none() | INDEX)
    def restore(self, index):
        with suppress(NotFound, Unreachable):
            self.world.restore(self.choose(index) if index and self.has_checkpoints() else "latest")
            self.has_diverged = bool(self.world.job.restored and self.world.job.restored.diverged)

    @rule(losses=st.lists(st.integers(0, 5), max_size=4), hours=st.integers(0, 30))
    def diverge(self, losses, hours):
        self.has_diverged = True
        self.train(losses, hours)

    @rule()
    def close(self):
        self.world.close()
        self.restore(None)

    @precondition(has_checkpoints)
    @rule(index=INDEX, restart=st.booleans())
    def rollback(self, index, restart):
        id = self.choose(index)
        with suppress(Unreachable):
            self.world.rollback(id)
            start = list(self.world.tiers[self.world.policy.home.name].marks.values())[-1]
            self.tips[start.generation] = id
        if restart:
            self.restore(None)

    @precondition(has_checkpoints)
    @rule(index=INDEX)
    def pin(self, index):
        with suppress(Unreachable):
            self.world.pin(id := self.choose(index), "kept")
            self.pins.add(id)

    @precondition(lambda self: self.pins and self.is_every_tier_up())
    @rule()
    def unpin(self):
        self.world.unpin("kept")
        self.pins.clear()

    @precondition(has_checkpoints)
    @rule(index=INDEX, loss=st.integers(0, 5))
    def annotate(self, index, loss):
        with suppress(Unreachable):
            self.world.annotate(id := self.choose(index), loss=loss)
            self.loss[id] = loss

    @precondition(has_checkpoints)
    @rule(index=INDEX, tier=INDEX)
    def read(self, index, tier):
        holders = self.holders(id := self.choose(index))
        self.world.lease(id, holders[tier % len(holders)], duration="2d")
        self.delayed.clear()  # World does not model the executor's last check of the leases.

    @precondition(lambda self: self.is_every_tier_up() and self.has_checkpoints())
    @rule(index=INDEX, crashes=st.booleans())
    def promote_to_the_last_tier(self, index, crashes):
        self.world.fuse = 0 if crashes else None
        with suppress(Full, Crash):
            self.world.promote(self.choose(index), self.names[-1])
        self.world.fuse = None
        self.delayed.clear()

    @rule(actor=ACTOR, fuse=st.none() | st.integers(0, 4))
    def work(self, actor, fuse):
        self.world.fuse = fuse
        with suppress(Crash):
            {"mover": self.world.move, "prune": self.world.prune, "archive": self.world.archive}[actor]()
        self.world.fuse = None

    @rule(actor=ACTOR)
    def plan_and_stall(self, actor):
        actions, seen = self.world.todo(
            actor, scope=Scope.prune(self.world.policy) if actor == "archive" else None
        )
        self.delayed = [(a, seen) for a in actions if isinstance(a, Delete) and not a.for_room]

    @precondition(lambda self: self.delayed)
    @rule(index=INDEX)
    def wake_up_and_delete(self, index):
        self.world.watch = self.check_what_no_race_may_break
        self.world.take(*self.delayed.pop(index % len(self.delayed)))
        self.world.watch = self.check

    @precondition(lambda self: "nvme" in self.names[:-1])
    @rule()
    def clean(self):
        self.may_be_freed.add("nvme")
        self.world.prune(release=frozenset(["nvme"]))
        self.may_be_freed.remove("nvme")

    @rule(tiers=st.lists(INDEX, min_size=1, max_size=2))
    def tiers_go_down(self, tiers):
        self.world.down = {self.disk(tier) for tier in tiers}

    @rule(tier=INDEX, copies=st.integers(1, 4), is_quota=st.booleans())
    def tier_fills_up(self, tier, copies, is_quota):
        (self.world.quotas if is_quota else self.world.disks)[self.disk(tier)] = copies * GB

    @rule()
    def tiers_recover(self):
        self.world.down, self.world.disks, self.world.quotas = set(), {}, {}

    # What must hold

    def check(self, action, seen):
        tier = self.world.tiers[action.tier]
        if isinstance(action, Copy):
            assert self.holders(action.subject), "a copy was made from nothing sealed"
            if action.checkpoint.diverged and action.reason != "promoted by hand":
                is_auto = self.world.policy.tier(action.tier).promote == "auto"
                assert is_auto or action.subject in self.pins, "the archive took a diverged checkpoint"
        if isinstance(action, Sweep):
            assert action.subject not in tier.copies, "a sealed copy was swept"
        if isinstance(action, Delete | Sweep) and not self.world.policy.tier(action.tier).per_node:
            assert self.world.policy.home.name not in self.world.down, "deleted while home was down"
        if isinstance(action, Delete):
            self.check_what_no_race_may_break(action, seen)
            self.check_deletion(action, seen)

    def has_lower_copy(self, action):
        return self.holders(action.subject)[-1] != action.tier

    def check_what_no_race_may_break(self, action, seen):
        assert action.subject not in self.pins or self.has_lower_copy(action), "lowest pinned copy deleted"
        if not (self.has_lower_copy(action) or self.saved[action.subject].diverged):
            copies = self.healthy(self.world.tiers[action.tier].copies)
            newest = max(copies, key=lambda id: self.saved[id].position)
            assert newest != action.subject, "a tier's newest healthy copy was deleted"

    def check_deletion(self, action, seen):
        world, id = self.world, action.subject
        tier, rules = world.tiers[action.tier], world.policy.tier(action.tier).rules
        readers = (s for s in tier.leases if s.purpose == "read" and s.expires > world.now.timestamp())
        assert id not in {lease.checkpoint for lease in readers}, "deleted under a reader"
        if self.saved[id].diverged:
            if not (action.for_room or (action.tier in self.may_be_freed and self.has_lower_copy(action))):
                is_newest = all(
                    c.position <= self.saved[id].position for c in tier.copies.values() if c.diverged
                )
                steps = (self.saved[other].step for other in self.healthy(self.line(seen)))
                assert not is_newest or max(steps, default=-1) >= self.saved[id].step, (
                    "the newest diverged went"
                )
            return
        if action.for_room:
            limits = [world.disks.get(action.tier), world.quotas.get(action.tier)]
            limit = min(filter(None, [*limits, world.policy.tier(action.tier).capacity]), default=None)
            assert limit and tier.used + GB > limit, "a held copy was deleted although there was room"
            assert id not in self.pins, "a pinned copy was deleted for room"
        if action.tier in self.may_be_freed and self.has_lower_copy(action):
            return

        live = [other for other in self.healthy(self.line(seen)) if other in tier.copies]
        assert id not in live[: rules.last or 1], "one of the last live copies was deleted"
        if rules.best and not world.down and self.loss[id] is not None:
            others = (self.loss[other] for other in self.healthy(tier.copies) if other != id)
            assert any(loss is not None and loss <= self.loss[id] for loss in others), "the best was deleted"

    @invariant()
    def marks_reach_a_tier_before_the_copies_that_need_them(self):
        for name, tier in self.world.tiers.items():
            known = {mark.generation for mark in tier.marks.values() if isinstance(mark, Start)}
            assert {copy.position.generation for copy in tier.copies.values()} <= known, name

    @invariant()
    def nothing_shared_is_planned_to_go_while_home_is_down(self):
        """This looks at the plan, since the executor's last check hides such a deletion from `check`."""
        policy = self.world.policy
        if policy.home.name in self.world.down:
            actions, _ = self.world.todo("prune")
            assert all(policy.tier(action.tier).per_node for action in actions), "home is down"

    @invariant()
    def latest_and_its_fallbacks_are_the_live_line(self):
        for seen in (Inventory(self.world.tiers), self.world.view("mover")):
            assert list(reversed(Lineage(seen).live)) == self.line(seen), "latest left the live line"

    @invariant()
    def the_newest_healthy_checkpoint_and_the_pinned_ones_exist(self):
        """After a rollback to a diverged checkpoint, the healthy one before it may have expired long ago."""
        tip = self.healthy_tip()
        if tip and tip != self.last_healthy and tip != self.tips[max(self.tips)] and not self.holders(tip):
            tip = None
        self.last_healthy = tip
        for id in filter(None, [*self.pins, tip]):
            assert self.holders(id), f"{id} is lost"

    def teardown(self):
        """Once all is well again, nothing that was held is missing, and nothing is left over."""
        if not hasattr(self, "world") or sys.exc_info()[0]:
            return
        world = self.world
        self.tiers_recover()
        world.job = Job()
        for work in (world.move, world.archive, world.move, world.archive, world.prune):
            work()
        assert not any(tier.leftovers for tier in world.tiers.values())
        last = [tier for tier in world.policy.tiers if tier.promote != "manual"][-1]
        for id in self.healthy(self.pins):
            assert self.holders(id)[-1] in self.names[self.names.index(last.name) :], "a pin did not travel"
        # An interval of steps can be longer than a day.
        is_thinned = any(tier.every and tier.every.steps for tier in world.policy.tiers)
        if last.rules.daily == 999 and not is_thinned:
            copies = self.healthy(world.tiers[last.name].copies)
            days = {self.saved[id].time.date() for id in copies}
            days |= {loss.checkpoint.time.date() for loss in losses(world.policy, world.view(), world.now)}
            expected = {self.saved[id].time.date() for id in self.healthy(self.saved)}
            assert days == expected, "a day is missing, and no loss is reported"


def search(machine, examples, **more):
    chosen = settings(
        max_examples=examples,
        stateful_step_count=40,
        deadline=None,
        database=None,
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
        **more,
    )
    run_state_machine_as_test(machine, settings=chosen)
