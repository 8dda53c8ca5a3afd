"""A `best` rule whose scores come from a separate evaluation keeps the winner, also without `wait`."""

import itertools

import pytest

from support.commands import save_steps
from support.world import World

BEST = "best: {metric: score, mode: max}"
POLICIES = {
    "on the shared tier": f"{{nvme: {{keep: {{last: 1}}}}, lustre: {{keep: {{last: 1, {BEST}}}}}}}",
    "on the only tier": f"{{lustre: {{keep: {{last: 1, {BEST}}}}}}}",
    "on a lower tier": f"{{lustre: {{keep: {{last: 1}}}}, vault: {{keep: {{last: 1, {BEST}}}}}}}",
    "on the archive": f"{{lustre: {{keep: {{last: 1}}}}, archive: {{promote: nightly, keep: {{{BEST}}}}}}}",
}


def stored(world):
    return {step for tier in world.tiers for step in world.steps(tier)}


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("winner", [1, 2, 4])
def test_the_winner_survives_an_evaluation_that_is_down_for_a_month(policy, winner):
    world = World(POLICIES[policy])
    world.train([1])
    world.annotate(1, score=int(winner == 1))
    world.train([2, 3, 4, 5], every="7d")
    for step in (2, 3, 4, 5):
        world.prune()
        assert step in world.steps("lustre")
        world.annotate(step, score=int(step == winner))
        world.move()
    world.archive()
    world.prune()
    assert stored(world) == {winner, 5}


@pytest.mark.parametrize("order", list(itertools.permutations([1, 2, 3])))
def test_copies_that_arrive_out_of_order_can_be_scored_in_that_order(order):
    world = World(f"lustre: {{keep: {{last: 3, {BEST}}}}}")
    world.train([1, 2, 3])
    steps = itertools.count(4)
    for score, step in enumerate(order):
        world.annotate(step, score=score)
        world.train(itertools.islice(steps, 3))
    assert [step for step in world.steps("lustre") if step <= 3] == [order[-1]]


def test_an_evaluation_of_every_fifth_checkpoint_holds_only_those_since_its_last():
    world = World(f"{{nvme: {{keep: {{last: 1}}}}, lustre: {{keep: {{last: 1, {BEST}}}}}}}")
    for first in (1, 6, 11):
        world.train(range(first, first + 5))
        world.annotate(first + 4, score=-first)
    world.train([16, 17])
    assert (world.steps("nvme"), world.steps("lustre")) == ([17], [5, 16, 17])


def test_nothing_is_held_for_scores_that_come_with_saves_even_if_one_was_corrected():
    world = World(f"lustre: {{keep: {{last: 1, {BEST}}}}}")
    world.train([1], score=[1])
    world.annotate(1, score=2)
    world.train([2, 3, 4])
    assert world.steps("lustre") == [1, 4]


def test_a_full_tier_evicts_the_oldest_unscored_copy_and_not_the_winner():
    world = World(f"lustre: {{capacity: 4GB, keep: {{last: 1, {BEST}}}}}")
    world.train([1])
    world.annotate(1, score=1)
    world.train([2, 3, 4, 5, 6])
    assert world.steps("lustre") == [1, 4, 5, 6]


@pytest.mark.parametrize("policy", POLICIES)
def test_one_score_by_hand_does_not_make_a_tier_grow_for_ever(policy):
    world = World(POLICIES[policy])
    world.train([1])
    world.annotate(1, score=1)
    world.train(range(2, 31))
    assert stored(world) == {1, *range(20, 31)}


def test_wait_limits_how_long_a_copy_is_kept():
    world = World("lustre: {keep: {last: 1, best: {metric: score, mode: max, wait: 90m}}}")
    world.train([1])
    world.annotate(1, score=1)
    world.train([2, 3, 4, 5])
    assert world.steps("lustre") == [1, 4, 5]


def test_a_warning_comes_once_ten_copies_are_held(site, caplog):
    site.policy(lustre={"keep": {"last": 1, "best": {"metric": "score", "mode": "max"}}})
    save_steps(site, [1])
    site.cli("annotate", 1, "score=1")
    save_steps(site, range(2, 12))
    assert not site.cli("ls").stderr and "holds" not in caplog.text
    save_steps(site, [12])
    warning = 'tier "lustre" holds 11 checkpoints that have no "score"'
    assert warning in caplog.text, "the job did not warn"
    for command in ("ls", "status", "prune"):
        assert site.cli(command).stderr.count(warning) == 1
    assert site.json("show", 2)["stays"] == {"lustre": ["held until it has score"]}
