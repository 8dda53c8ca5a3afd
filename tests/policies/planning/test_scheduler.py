"""The scheduler's rules, one at a time. Each test chooses the time and how every task ends."""

import math

import pytest

from support.world import GB, World
from tierctl.errors import Corrupt, Denied, Full, Missing, Unreachable
from tierctl.policies.planning.context import Request
from tierctl.policies.planning.scheduler import Scheduler
from tierctl.policies.planning.scope import Scope
from tierctl.policies.planning.tasks import (
    Batch,
    ListTier,
    Postponed,
    ReadAgain,
    ReadBack,
    Result,
    Unrepaired,
)
from tierctl.tiers.layout import parse_id
from tierctl.tiers.watchdog import Hung

TWO_DISKS = "{nvme: {keep: {last: 1}}, lustre: {}}"
FROM_MEMORY = "{host: {capacity: 1GB}, nvme: {}, lustre: {}}"


def name_of(task):
    """Such as "list nvme", "copy 1 lustre", or "delete 1 2 nvme"."""
    if isinstance(task, ListTier):
        return f"list {task.tier}"
    if isinstance(task, Batch):
        steps = (str(parse_id(action.subject)[0]) for action in task.actions if action.subject != "marks")
        return " ".join([task.actions[0].kind, *steps, task.tier])
    return "read back" if isinstance(task, ReadBack) else "read again"


class Mover:
    """A job's scheduler on a World. Its tasks run until the test ends them by name."""

    def __init__(self, world, *, retries=True, listed=True, **options):
        self.world = world
        self.now = 0
        self.running = {}
        self.scheduler = Scheduler(world.policy, world.view(), world.tiers, retries=retries, **options)
        if listed:
            self.scheduler.start_from(world.view(), 0)
        self.ask()

    def ask(self, flush_only=False, **fields):
        request, start = Request(**fields), self.world.job.start
        generation = start and start.generation
        scope = Scope.job(
            self.world.policy, request, generation=generation, leads=True, flush_only=flush_only
        )
        self.scheduler.update(scope, request)

    def start(self):
        tasks = {name_of(task): task for task in self.scheduler.next(self.now, self.world.now)}
        self.running |= tasks
        return list(tasks)

    def step(self):
        """Start tasks, and finish those that list or copy marks. Returns the names of the others."""
        started = []
        while names := self.start():
            for name in names:
                if name.startswith(("list", "copymarks")):
                    self.finish(name)
                else:
                    started.append(name)
        return started

    def finish(self, name, error=None):
        task = self.running.pop(name)
        is_fixed = error or isinstance(task, ReadBack | ReadAgain)
        result = Result(error) if is_fixed else self.world.execute("mover", task)
        return self.scheduler.finished(task, result, self.now)

    def drain(self):
        while names := self.step():
            for name in names:
                self.finish(name)


def saved(tiers, steps):
    world = World(tiers)
    world.train(steps, with_mover=False)
    return world


def crowded():
    """Step 3 has no room on lustre's disk, which holds steps 1 and 2 for the archive."""
    world = World("""
        nvme: {keep: {last: 1}}
        lustre: {keep: {last: 1}}
        archive: {promote: nightly, keep: {daily: 7}}
    """)
    world.train([1, 2], every="1d")
    world.save(3)
    world.disks = {"lustre": 2 * GB}
    return world


def test_a_tier_gets_its_marks_and_then_one_copy_at_a_time_the_newest_first():
    mover = Mover(saved("{nvme: {}, lustre: {}}", [1, 2]))
    assert mover.start() == ["copymarks lustre"] and mover.start() == []
    mover.finish("copymarks lustre")
    assert mover.start() == ["copy 2 lustre"] and mover.scheduler.working() == {"lustre"}
    mover.finish("copy 2 lustre")
    assert mover.start() == ["copy 1 lustre"]
    mover.finish("copy 1 lustre")
    assert mover.start() == [] and not mover.scheduler.working()


def test_no_copy_passes_marks_that_failed():
    mover = Mover(saved(TWO_DISKS, [1]))
    mover.start()
    mover.finish("copymarks lustre", Denied("no"))
    assert mover.step() == [] and not mover.scheduler.working()
    assert mover.scheduler.failures() == ['step 1 did not reach tier "lustre": no']


def test_deletions_go_in_one_batch_and_those_after_a_failure_are_not_held_up():
    mover = Mover(saved("{lustre: {keep: {last: 1}}}", [1, 2, 3]))
    assert mover.step() == ["delete 1 2 lustre"]
    mover.finish("delete 1 2 lustre", Denied("no"))
    assert mover.step() == ["delete 2 lustre"]


def test_the_first_plan_waits_two_seconds_for_a_slow_tier_and_a_command_waits_for_all():
    for retries, started in ((True, ["delete 1 nvme"]), (False, [])):
        world = saved("{nvme: {keep: {last: 1}}, lustre: {promote: manual}}", [1, 2])
        mover = Mover(world, retries=retries, listed=False)
        assert mover.start() == ["list nvme", "list lustre"]
        mover.finish("list nvme")
        mover.now = 1.9
        assert mover.start() == [] and mover.scheduler.working() == {"nvme", "lustre"}
        mover.now = 2.1
        assert mover.start() == started


@pytest.mark.parametrize(
    ("is_urgent", "delays"), [(False, [1, 2, 4, 8, 16, 32, 60, 60]), (True, [1, 2, 4, 4])]
)
def test_retries_slow_down_but_less_while_a_save_waits_and_are_reported_once(is_urgent, delays):
    world = saved("{host: {}, lustre: {}}", [1])
    world.pin(1, "kept")
    mover = Mover(world)
    mover.ask(evict=world.find(1).id if is_urgent else None)
    reported = []
    for delay in delays:
        assert mover.step() == ["copy 1 lustre"]
        reported.append(mover.finish("copy 1 lustre", Denied("no")))
        assert mover.step() == [] and not mover.scheduler.working()
        assert mover.scheduler.time_to_wait(mover.now) == delay
        mover.now += delay
    assert [str(failure) for failure in reported if failure] == ['step 1 did not reach tier "lustre": no']


@pytest.mark.parametrize("is_back", [True, False])
def test_a_copy_fails_only_after_one_more_listing_of_an_archive_that_may_have_it(is_back):
    world = World("{nvme: {}, lustre: {keep: {last: 1}}, archive: {promote: nightly, keep: {last: 1}}}")
    world.save(1, pin="kept")
    world.train([2])
    world.archive()
    world.prune()
    mover = Mover(world, listed=False)
    for name in mover.start():
        mover.finish(name, Hung("no answer") if name == "list archive" else None)
    mover.finish(*mover.step(), Unreachable("a node has deleted its parts"))

    assert mover.start() == ["list lustre", "list archive"] and "archive" in mover.scheduler.working()
    mover.finish("list lustre")
    mover.finish("list archive", None if is_back else Hung("no answer"))
    assert mover.step() == [] and not mover.scheduler.working()
    assert len(mover.scheduler.failures()) == (0 if is_back else 1)
    if not is_back:  # A retry does not make the job wait for the archive again.
        mover.now += 1
        assert mover.start() == ["copy 1 lustre", "list archive"]
        mover.finish("list archive", Hung("no answer"))
        mover.finish("copy 1 lustre", Unreachable("a node has deleted its parts"))
        assert mover.start() == ["list lustre"]


def test_without_retries_a_failure_stands_until_the_caller_tries_again():
    mover = Mover(saved(TWO_DISKS, [1]), retries=False)
    mover.finish(*mover.step(), Denied("no"))
    mover.now = 1e6
    assert mover.step() == [] and mover.scheduler.time_to_wait(mover.now) == math.inf
    mover.scheduler.try_again(["lustre"])
    assert mover.step() == ["copy 1 lustre"]


@pytest.mark.parametrize("error", [Postponed("later"), Missing("gone")])
def test_a_postponement_relists_all_tiers_and_is_a_failure_the_sixth_time(error):
    mover = Mover(saved(TWO_DISKS, [1]), retries=False)
    for _ in range(5):
        assert mover.finish(*mover.step(), error) is None
        assert mover.start() == ["list nvme", "list lustre"]
        mover.finish("list nvme")
        mover.finish("list lustre")
        assert mover.step() == [] and mover.scheduler.working() == {"lustre"}
        mover.now += 1
    assert mover.finish(*mover.step(), error) and mover.step() == [] and not mover.scheduler.working()


def test_a_copy_that_keeps_failing_lets_the_others_go_first():
    mover = Mover(saved("{nvme: {}, lustre: {}}", [1, 2]))
    mover.finish(*mover.step(), Denied("no"))
    mover.now = 5
    assert mover.step() == ["copy 1 lustre"]


def test_a_tier_that_hangs_gets_no_other_action_until_its_retry():
    mover = Mover(saved("{nvme: {}, lustre: {}}", [1, 2]))
    mover.finish(*mover.step(), Hung("no answer"))
    assert mover.step() == [] and not mover.scheduler.working()
    mover.now = 1
    assert mover.step() == ["copy 1 lustre"]


def test_a_tier_that_cannot_be_listed_is_retried_and_reported_again_after_it_has_recovered():
    world = saved(TWO_DISKS, [1])
    mover, down = Mover(world), Unreachable("down")
    mover.drain()
    for _ in range(2):
        mover.scheduler.relist(["lustre"])
        assert mover.finish(*mover.start(), down).action is None
        assert mover.start() == [] and not mover.scheduler.working()
        mover.now += 1
        assert mover.finish(*mover.start(), down) is None and mover.scheduler.listing_error("lustre") is down
        mover.now += 2
        mover.drain()
        assert mover.scheduler.listing_error("lustre") is None


def test_only_idle_tiers_with_old_listings_are_relisted():
    mover = Mover(saved(FROM_MEMORY, [1]))
    assert mover.step() == ["copy 1 nvme"]
    mover.scheduler.relist_older_than(5, now=5)
    assert mover.start() == []
    mover.scheduler.relist_older_than(5, now=6, among={"host", "nvme"})
    assert mover.start() == ["list host"]


def test_a_copy_that_ends_relists_the_tiers_that_show_a_lease():
    world = saved(TWO_DISKS, [1])
    world.lease(1, "nvme", "move")
    mover = Mover(world)
    mover.finish(*mover.step())
    assert mover.start() == ["list nvme"]


def test_a_lower_tier_waits_for_the_first_disk_unless_that_fails():
    mover = Mover(saved(FROM_MEMORY, [1]))
    assert mover.step() == ["copy 1 nvme"]
    mover.finish("copy 1 nvme", Denied("no"))
    assert mover.step() == ["copy 1 lustre"]


def test_an_eviction_whose_copy_failed_goes_to_the_next_tier_and_stays_there():
    world = saved("{host: {}, nvme: {promote: manual}, lustre: {promote: manual}}", [1])
    mover = Mover(world)
    mover.ask(evict=world.find(1).id)
    assert mover.step() == ["copy 1 nvme"]
    mover.finish("copy 1 nvme", Denied("no"))
    assert mover.step() == ["copy 1 lustre"]
    mover.now = 100
    mover.ask(evict=world.find(1).id)
    assert mover.step() == []
    mover.finish("copy 1 lustre")
    assert mover.step() == ["delete 1 host"]


def test_with_no_tier_to_spill_to_one_waiting_save_costs_one_copy():
    world = saved("{host: {capacity: 9GB}, lustre: {}}", [1, 2, 3])
    world.down = {"lustre"}
    mover = Mover(world)
    mover.ask(evict=world.find(1).id)
    mover.drain()
    assert world.steps("host") == [2, 3] and mover.scheduler.request.evict is None


def test_a_later_eviction_is_not_ended_by_the_deletion_for_an_earlier_one():
    world = saved("{host: {capacity: 9GB}, lustre: {}}", [1, 2, 3])
    world.down = {"lustre"}
    mover = Mover(world)
    mover.ask(evict=world.find(1).id)
    assert mover.step() == ["delete 1 host"]
    mover.ask()
    mover.ask(evict=world.find(2).id)
    mover.finish("delete 1 host")
    assert mover.step() == ["delete 2 host"]


def test_a_copy_that_was_refused_for_room_is_tried_as_soon_as_a_deletion_has_made_some():
    world = crowded()
    world.disks, world.quotas = {}, {"lustre": 2 * GB}
    mover = Mover(world, retries=False)
    mover.drain()
    assert (world.steps("lustre"), world.steps("archive")) == ([2, 3], [1]) and not mover.scheduler.failures()


def test_a_copy_without_room_waits_for_the_spill_that_makes_some():
    mover = Mover(crowded())
    assert mover.step() == ["delete 2 nvme", "copy 1 archive"]
    mover.finish("copy 1 archive")
    assert mover.step() == ["delete 1 lustre"]
    mover.finish("delete 1 lustre")
    assert mover.step() == ["copy 3 lustre"]


def test_a_failed_spill_waits_for_its_retry_even_if_no_deletion_takes_its_place():
    world = crowded()
    world.quotas = {"nvme": 1, "archive": 1}
    world.restore()  # A job without a generation deletes nothing.
    mover = Mover(world)
    for _ in range(8):
        for name in mover.step():
            mover.finish(name)
    assert mover.step() == [] and not mover.scheduler.working() and world.steps("lustre") == [1, 2]
    world.quotas = {}
    mover.now = 60
    mover.ask()
    assert "copy 1 archive" in mover.step()


def test_the_room_that_a_sweep_frees_is_seen_before_a_held_copy_is_given_up():
    world = crowded()
    world.disks = {"lustre": 3 * GB}
    world.change("lustre", leftovers=frozenset(["step-00000009-g1.9-00000001"]))
    Mover(world).drain()
    assert world.steps("lustre") == [1, 2, 3]


def test_a_job_that_has_been_replaced_still_copies_but_deletes_nothing():
    world = saved(TWO_DISKS, [1, 2])
    world.rollback(2)
    mover = Mover(world)
    mover.drain()
    assert mover.scheduler.is_replaced and world.steps("nvme") == world.steps("lustre") == [1, 2]


def test_a_flush_goes_alone_until_it_is_done():
    world = saved(FROM_MEMORY, [1])
    mover = Mover(world)
    mover.ask(flush_only=True, flush=world.find(1).id)
    assert mover.step() == ["copy 1 lustre"] and mover.scheduler.is_flushing
    mover.finish("copy 1 lustre")
    assert mover.step() == ["copy 1 nvme"] and not mover.scheduler.is_flushing


def test_a_flush_that_failed_holds_up_other_copies_only_while_it_is_retried():
    world = saved(FROM_MEMORY, [1])
    mover = Mover(world)
    mover.ask(flush_only=True, flush=world.find(1).id)
    mover.finish(*mover.step(), Full("no room"))
    assert mover.step() == []
    mover.scheduler.stop_retrying()
    assert mover.step() == ["copy 1 nvme"]


def awaiting_read_back():
    """A mover whose deletion of step 1 from nvme has started a read-back, and the set of those needed."""
    world = World(TWO_DISKS)
    world.train([1])
    world.save(2)
    unread = {world.find(1).id}
    mover = Mover(world, needs_read_back=lambda deletion, _: deletion.subject in unread)
    assert sorted(mover.step()) == ["copy 2 lustre", "read back"]
    mover.finish("copy 2 lustre")
    return mover, unread


def test_a_deletion_waits_for_its_one_read_back():
    mover, unread = awaiting_read_back()
    assert mover.step() == [] and mover.scheduler.working() == {"nvme"}
    unread.clear()
    mover.finish("read back")
    assert mover.step() == ["delete 1 nvme"]


def test_a_copy_that_cannot_be_repaired_is_remembered_and_nothing_is_deleted_for_it():
    mover, unread = awaiting_read_back()
    error = Unrepaired("damaged")
    error.place, error.is_lost = ("lustre", *unread), True
    mover.finish("read back", error)
    assert mover.step() == ["read again"]
    assert mover.scheduler.unrepaired == {error.place: error} and mover.scheduler.damaged.keys() == unread


def test_the_read_back_for_a_coming_eviction_is_not_work_to_wait_for():
    world = World("{host: {}, lustre: {}}")
    world.train([1])
    mover = Mover(world, needs_read_back=lambda deletion, _: True)
    mover.scheduler.prepare_eviction(world.find(1).id, world.now)
    assert mover.scheduler.time_to_wait(0) == 0
    assert mover.step() == ["read back"] and not mover.scheduler.working()


def damaged():
    mover = Mover(saved(TWO_DISKS, [1]))
    mover.finish(*mover.step(), Corrupt("bad bytes"))
    return mover


def test_a_damaged_checkpoint_is_read_again_three_times_and_only_the_first_is_waited_for():
    mover = damaged()
    for delay, working in ((10, {"nvme"}), (300, set()), (1e9, set())):
        assert mover.step() == ["read again"] and mover.scheduler.working() == working
        mover.finish("read again", Corrupt("bad bytes"))
        mover.now += delay - 1
        assert mover.step() == []
        mover.now += 1
    assert mover.step() == []
    assert [copy.tier for copy in mover.scheduler.copies_despite_damage(mover.world.now)] == ["lustre"]


def test_a_caller_gets_another_read_after_a_cooldown_or_as_a_last_chance():
    mover = damaged()
    mover.step()
    mover.now = 0.25
    mover.finish("read again", Corrupt("bad bytes"))
    mover.now = 5
    mover.scheduler.read_damaged_again(mover.now, is_last_chance=False)
    assert mover.step() == []
    mover.scheduler.read_damaged_again(mover.now, is_last_chance=True)
    mover.finish(*mover.step())
    assert mover.step() == ["copy 1 lustre"] and not mover.scheduler.damaged


def test_a_damaged_checkpoint_is_read_at_once_when_its_note_is_removed():
    mover = damaged()
    mover.world.lease(1, "nvme", "damage")
    mover.finish(*mover.step(), Corrupt("bad bytes"))
    assert mover.step() == []
    mover.world.change("nvme", leases=())
    mover.scheduler.relist(["nvme"])
    assert mover.step() == ["read again"]
