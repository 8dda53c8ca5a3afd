"""What the planner does with checkpoints whose parameters hold a NaN."""

import pytest

from support.world import GB, World
from tierctl.policies.planning.actions import Copy
from tierctl.policies.planning.context import Request

STARTER = """
    host: {capacity: 2GB}
    nvme: {keep: {last: 2}}
    lustre: {keep: {last: 3, daily: 7}}
    archive: {promote: nightly, keep: {daily: 30}}
"""


def diverging(tiers=STARTER, healthy=(1, 2, 3), diverged=(4, 5, 6, 7, 8), **options):
    world = World(tiers)
    world.train(healthy, **options)
    world.train(diverged, diverged=True, **options)
    return world


def on_tiers(world):
    return [world.steps(tier) for tier in world.tiers]


def test_rules_count_only_healthy_checkpoints_and_each_tier_keeps_the_newest_diverged_one():
    world = diverging()
    assert on_tiers(world) == [[3, 8], [2, 3, 8], [1, 2, 3, 8], []]
    world.close()
    world.archive()
    assert on_tiers(world) == [[], [2, 3, 8], [1, 2, 3, 8], [3]]


def test_the_diverged_one_goes_once_a_healthy_one_reaches_its_step():
    world = diverging()
    world.close()
    assert world.restore() == 3
    world.train([4, 5, 6, 7])
    assert world.steps("nvme") == [8, 6, 7]
    world.train([8])
    assert on_tiers(world) == [[8], [7, 8], [6, 7, 8], []]


def test_a_diverged_checkpoint_is_never_the_best_and_counts_for_no_day():
    world = World("disk: {keep: {daily: 1, within: 2h, best: {metric: loss, mode: min}}}")
    world.train([1, 2], every="1d", loss=[1, 2])
    world.train([3, 4, 5], every="1d", diverged=True, loss=[0, 0, 0])
    assert world.steps("disk") == [1, 2, 5]


@pytest.mark.parametrize("settings", ["{every: 1d, keep: {last: 1}}", "{keep: {weekly: 1}}"])
def test_the_last_healthy_checkpoint_reaches_a_tier_that_would_have_skipped_it(settings):
    world = diverging(f"{{host: {{}}, nvme: {{keep: {{last: 1}}}}, lustre: {settings}}}")
    assert 3 in world.steps("lustre")


def test_it_reaches_a_tier_that_was_down_however_many_diverged_ones_pass_through_memory():
    world = World("{host: {capacity: 2GB}, disk: {keep: {last: 1}}}")
    world.down = {"disk"}
    world.train([1, 2])
    world.train(range(3, 9), diverged=True)
    assert world.steps("host") == [2, 8]
    world.down = set()
    world.move()
    assert world.copied_to("disk") == [2, 8]


def test_a_full_tier_gives_up_diverged_copies_first_and_no_healthy_one_for_them():
    world = World("""
        host: {}
        lustre: {capacity: 3GB, keep: {last: 1}}
        archive: {promote: nightly, training_access: false, keep: {daily: 7}}
    """)
    world.train([1, 2], every="1d")
    world.train([3, 9], diverged=True)
    assert world.steps("lustre") == [1, 2, 9]
    world.restore()
    world.train([3])
    assert world.steps("lustre") == [1, 2, 3]
    world.train([4, 5], diverged=True)
    assert world.steps("lustre") == [1, 2, 3]


def test_a_preemption_sends_the_last_healthy_checkpoint_to_shared_storage_first():
    world = diverging("{nvme: {keep: {last: 1}}, lustre: {}}", with_mover=False)
    todo, _ = world.todo("mover", Request(flush=world.find(8).id))
    assert [action.checkpoint.step for action in todo if isinstance(action, Copy) and action.urgent] == [3, 8]


def test_the_archive_takes_none_for_a_pin_or_to_free_memory():
    world = World("{host: {capacity: 1GB}, nvme: {keep: {last: 1}}, archive: {promote: nightly}}")
    world.save(1, pin="v1", diverged=True)
    world.train([2], diverged=True)
    world.down = {"nvme"}
    world.train([3, 4], diverged=True)
    world.down = set()
    world.close()
    world.archive()
    assert on_tiers(world) == [[], [1, 4], []]


def test_a_tier_without_rules_deletes_none_while_it_has_room():
    world = diverging("{host: {}, disk: {}}", diverged=(4, 5, 6))
    assert world.steps("disk") == [1, 2, 3, 4, 5, 6]
    world.disks["disk"] = 6 * GB
    world.train([7])
    assert world.steps("disk") == [1, 2, 3, 5, 6, 7]
