"""Copies that stay although no rule picks them, and what becomes of them when a tier is full."""

import pytest

from support.world import GB, World
from tierctl.policies.planning.eviction import losses

CLOSED = "{promote: nightly, training_access: false, keep: {daily: 7}}"


def lost(world):
    found = losses(world.policy, world.view(), world.now)
    return [(loss.checkpoint.step, loss.evicted_from, loss.wanted_by) for loss in found]


def test_a_held_copy_moves_to_a_node_with_room_and_is_archived_from_there():
    world = World(
        f"{{nvme: {{keep: {{last: 1}}}}, lustre: {{capacity: 3GB, keep: {{last: 1}}}}, archive: {CLOSED}}}"
    )
    world.train([1, 2, 3, 4], every="1d")
    world.train([5, 6, 7])
    assert world.steps("nvme") == [1, 2, 3, 7] and world.steps("lustre") == [4, 7] and not lost(world)
    assert world.copied_to("lustre") == [1, 2, 3, 4, 5, 6, 7], "a copy went back and forth"
    for _ in range(4):
        world.archive()
        world.move()
    assert world.steps("archive") == [1, 2, 3, 4, 7] and world.steps("nvme") == [7]


def test_a_lower_tier_holds_the_best_for_a_tier_that_was_down():
    world = World("""
        host: {capacity: 1GB}
        lustre: {keep: {last: 1, best: {metric: loss, mode: min}}}
        vault: {keep: {last: 1}}
    """)
    world.train([1], loss=[5])
    world.down = {"lustre"}
    world.train([2, 3, 4], loss=[1, 6, 7])
    world.down = set()
    world.move()
    assert world.steps("lustre") == [2, 4] and world.steps("vault") == [4]


def test_a_copy_is_lost_only_when_every_tier_is_full_and_while_a_rule_would_keep_it():
    world = World(f"{{nvme: {{keep: {{last: 1}}}}, lustre: {{keep: {{last: 1}}}}, archive: {CLOSED}}}")
    world.disks = {"nvme": 2 * GB, "lustre": 2 * GB}
    world.train([1, 2, 3, 4, 5], every="1d")
    assert [(step, wanting) for step, _, wanting in lost(world)] == [(1, ("archive",)), (2, ("archive",))]
    world.disks = {}
    world.train([6, 7, 8], every="1d")
    assert [step for step, *_ in lost(world)] == [2]


def outage_with_a_full_disk(memory):
    world = World(f"""
        host: {{capacity: {memory}}}
        nvme: {{capacity: 2GB, keep: {{last: 1}}}}
        lustre: {{keep: {{last: 1, milestones: {{step: 10}}}}}}
    """)
    world.train([1])
    world.down = {"lustre"}
    world.train([10, 11, 12, 13])
    return world


def test_a_full_disk_keeps_a_milestone_while_memory_has_room_for_the_newer_checkpoints():
    world = outage_with_a_full_disk(memory="3GB")
    assert world.steps("nvme") == [10, 11] and 13 in world.steps("host") and not lost(world)
    world.down = set()
    world.move()
    assert world.steps("lustre") == [10, 13]


def test_it_evicts_the_milestone_once_memory_is_full_too_and_reports_that():
    world = outage_with_a_full_disk(memory="1GB")
    world.down = set()
    world.move()
    assert 13 in world.steps("lustre") and lost(world) == [(10, "nvme", ("lustre",))]


def test_a_full_disk_evicts_what_only_last_wants_before_an_older_milestone():
    world = World("""
        nvme: {capacity: 4GB, keep: {last: 1}}
        lustre: {keep: {last: 5, milestones: {step: 10}}}
    """)
    world.train([1])
    world.down = {"lustre"}
    world.train([10, 11, 12, 13, 14, 15])
    assert 10 in world.steps("nvme") and 11 not in world.steps("nvme")


def test_what_last_wanted_during_an_outage_is_no_loss_once_newer_ones_have_come():
    world = World("{host: {capacity: 2GB}, disk: {keep: {last: 3}}}")
    world.down = {"disk"}
    world.train([1, 2, 3, 4])
    world.down = set()
    world.move()
    assert lost(world) == [(2, "host", ("disk",))]
    world.train([5])
    assert not lost(world)


@pytest.mark.parametrize("rule", ["best: {metric: val_los, mode: min}", "milestones: {val_los: 2}"])
def test_copies_are_held_while_there_is_room_and_no_checkpoint_has_a_rules_metric(rule):
    world = World(f"{{host: {{}}, disk: {{capacity: 4GB, keep: {{last: 1, {rule}}}}}}}")
    world.train([1, 2, 3, 4], val_loss=[1, 2, 3, 4])
    assert world.steps("disk") == [1, 2, 3, 4] and world.steps("host") == [4]
    world.train([5], val_loss=[5])
    assert world.steps("disk") == [2, 3, 4, 5]


def test_they_are_held_for_the_rule_of_a_later_tier_too_and_go_when_the_score_comes():
    world = World("""
        lustre: {keep: {last: 1}}
        archive: {promote: nightly, keep: {best: {metric: score, mode: max}}}
    """)
    world.train([1, 2, 3])
    world.annotate(1, score=1)
    world.annotate(2, score=0)
    world.archive()
    assert (world.steps("lustre"), world.steps("archive")) == ([3], [1])


def test_checkpoints_that_a_job_could_not_see_outlast_its_rules_and_a_full_tier():
    world = World("{nvme: {keep: {last: 1}}, lustre: {keep: {last: 2}}}")
    world.train([1])
    world.down = {"nvme"}
    world.train([300, 500])
    world.down = {"lustre"}
    assert world.restore() == 1
    world.job.unlisted = ("lustre",)
    world.train([2])
    world.down, world.disks = set(), {"lustre": 5 * GB}
    world.train([3, 4, 600, 700])
    assert world.steps("lustre") == [300, 500, 600, 700]
    world.rollback("latest")
    world.prune()
    assert world.steps("lustre") == [600, 700]


def test_the_best_of_the_live_line_stays_beside_a_better_abandoned_one():
    world = World("disk: {keep: {last: 3, best: {metric: loss, mode: min}}}")
    world.train([1, 2, 3], loss=[5, 4, 1])
    world.restore(1)
    world.train([2, 3, 4, 5, 6], loss=[2, 6, 7, 8, 9])
    assert world.steps("disk") == [3, 2, 4, 5, 6]
