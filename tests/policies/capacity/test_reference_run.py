"""76 days of configs/reference.yaml on a fake clock, with the hourly checkpoints of its shared tier."""

from pathlib import Path

import pytest

from support.world import World
from tierctl.policies.config.load import load_policy
from tierctl.policies.config.schema import Policy
from tierctl.policies.planning.actions import Delete

pytestmark = pytest.mark.slow

HOURS = 76 * 24
SIZE = 7 * 10**12


def reference_world(start):
    """The memory tier's capacity is per node, and the world has one node in place of 640."""
    data = load_policy(Path(__file__).resolve().parents[3] / "configs" / "reference.yaml").as_data()
    data["tiers"][0]["capacity"] *= 640
    return World(Policy.model_validate(data), start=start, size=SIZE)


def days_on(world, tier):
    return {copy.time.date() for copy in world.tiers[tier].copies.values()}


@pytest.mark.parametrize(
    ("start", "missed_nights", "most_on_lustre"),
    [("2026-01-05 09:20", (), 4), ("2026-01-05 00:20", range(30, 35), 8)],
    ids=["every night", "five nights missed"],
)
def test_the_reference_run_ends_with_three_shared_copies_and_every_day_archived(
    start, missed_nights, most_on_lustre
):
    world = reference_world(start)
    days, archived, counts = set(), set(), []

    def count_lustre(*_):
        """The nightly job prunes after all its copies, so a day is archived only when that job ends."""
        counts.append(len(world.tiers["lustre"].copies))
        assert counts[-1] <= 4 + len(days - archived)

    world.watch = count_lustre
    for step in range(1, HOURS + 1):
        days.add(world.now.date())
        is_night = world.now.hour == 2
        world.train([step], every="1h")
        if is_night and len(days) not in missed_nights:
            world.archive()
            archived |= days_on(world, "archive")
            assert archived == days and len(world.tiers["lustre"].copies) <= 4
    world.close()
    world.archive()

    assert world.steps("lustre") == [HOURS - 2, HOURS - 1, HOURS]
    assert world.steps("host") == []
    assert days_on(world, "archive") == days and len(world.steps("archive")) == len(days)
    assert world.steps("archive")[-1] == HOURS
    assert len(world.copied_to("archive")) == len(days) + 1
    assert world.copied_to("lustre") == list(range(1, HOURS + 1))
    assert max(counts) == most_on_lustre
    assert not any(isinstance(action, Delete) and action.for_room for action in world.done)
