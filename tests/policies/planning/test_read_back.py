"""Which deletions first read back the copy that they leave."""

import pytest

from support.world import World
from tierctl.policies.planning.actions import Delete
from tierctl.tiers.layout import parse_id

BEST = "{last: 2, best: {metric: loss, mode: min}}"


def read_backs(world):
    """As (the tier that deletes, the step, the tier that is read)."""
    deletions = [action for action in world.done if isinstance(action, Delete)]
    assert deletions and all(set(action.read_back) <= set(action.relies_on) for action in deletions)
    return [(action.tier, parse_id(id)[0], tier) for action in deletions for tier, id in action.read_back]


@pytest.mark.parametrize(
    ("tiers", "expected"),
    [
        ("{nvme: {keep: {last: 1}}, lustre: {keep: {last: 2}}}", []),
        (f"{{nvme: {{keep: {{last: 1}}}}, lustre: {{keep: {BEST}}}}}", [("nvme", 1, "lustre")]),
        (f"{{nvme: {{keep: {BEST}}}, lustre: {{keep: {{last: 1}}}}}}", [("lustre", 1, "nvme")]),
        (f"{{host: {{}}, nvme: {{keep: {BEST}}}, lustre: {{keep: {BEST}}}}}", []),
    ],
    ids=["last alone", "best below", "best above", "two copies stay below memory"],
)
def test_the_only_copy_is_read_back_if_a_rule_other_than_last_keeps_it(tiers, expected):
    world = World(tiers)
    world.train([1, 2, 3, 4], loss=[1, 2, 3, 4])
    assert read_backs(world) == expected


def test_so_is_one_that_is_pinned_or_held_for_the_archive():
    world = World("""
        nvme: {keep: {last: 1}}
        lustre: {keep: {last: 2}}
        archive: {promote: nightly, keep: {milestones: {step: 3}}}
    """)
    world.save(1, pin="v1")
    world.train([2, 3, 4, 5])
    assert read_backs(world) == [("nvme", 1, "lustre"), ("nvme", 3, "lustre")]


def test_so_is_the_latest_when_it_leaves_memory():
    world = World("{host: {}, nvme: {keep: {last: 2}}}")
    world.train([1, 2, 3])
    world.close()
    assert read_backs(world) == [("host", 3, "nvme")]


def test_two_deletions_of_one_plan_do_not_count_on_each_other():
    world = World("{host: {}, nvme: {keep: {last: 1}}, lustre: {keep: {last: 1}}}")
    world.train([1])
    world.prune(release=frozenset(["host", "nvme"]))
    assert read_backs(world) == [("host", 1, "lustre"), ("nvme", 1, "lustre")]


def test_a_disk_gives_up_the_best_only_for_a_copy_that_was_read_even_if_two_stay():
    world = World(f"{{nvme: {{keep: {{last: 1}}}}, lustre: {{keep: {BEST}}}, archive: {{keep: {BEST}}}}}")
    world.train([1, 2, 3, 4], loss=[1, 2, 3, 4])
    assert read_backs(world) == [("nvme", 1, "lustre")]


def test_the_only_checkpoint_of_a_run_is_read_back_before_the_one_before_it_goes():
    world = World("nvme: {keep: {last: 1}}")
    world.train([1, 2])
    assert read_backs(world) == [("nvme", 2, "nvme")]


def test_a_job_leaves_it_to_the_archive_job_to_delete_a_pin_that_it_cannot_read_back():
    world = World("""
        lustre: {keep: {last: 1}}
        archive: {promote: nightly, training_access: false, keep: {last: 1}}
    """)
    world.save(1, pin="v1")
    world.archive()
    world.train([2])
    assert world.steps("lustre") == [1, 2]
    world.archive()
    assert world.steps("lustre") == [2] and read_backs(world) == [("lustre", 1, "archive")]
