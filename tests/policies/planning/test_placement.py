"""Where replicas go, and which nodes take those that were lost."""

import math
import random
from collections import Counter
from itertools import product

import pytest

from tierctl.policies.planning.missing_replicas import Assignment
from tierctl.policies.planning.placement import Placement


def shuffled_racks(sizes, seed=0):
    domains = [f"rack{rack}" for rack, size in enumerate(sizes) for _ in range(size)]
    random.Random(seed).shuffle(domains)
    return domains


@pytest.mark.parametrize("replicas", [2, 3, 4])
def test_the_load_is_even_and_the_copies_are_as_far_apart_as_the_racks_allow(replicas):
    for sizes in product(range(1, 6), range(1, 5), range(4), range(3)):
        placement = Placement(domains := shuffled_racks(sizes))
        nodes, copies = range(len(domains)), min(replicas, len(domains))
        holders = [placement.holders(node, replicas) for node in nodes]
        assert all(len({node, *holders[node]}) == copies for node in nodes)
        assert Counter(other for each in holders for other in each) == dict.fromkeys(nodes, copies - 1)
        assert all(node in placement.peers(other, replicas) for node in nodes for other in holders[node])
        spread = [len({domains[other] for other in (node, *holders[node])}) for node in nodes]
        if max(sizes) * copies <= len(domains):
            assert min(spread) == copies
        if 2 * max(sizes) <= len(domains):
            assert min(spread) > 1 and placement.shortcoming(replicas) is None
        if replicas == 2:  # Each node outside the largest rack can protect one inside it.
            assert spread.count(1) == max(0, 2 * max(sizes) - len(domains))


def test_what_the_labels_do_not_allow_is_reported():
    assert "3 of the job's 4 nodes are in the failure domain 'x', so 2" in Placement("xxxy").shortcoming(2)
    assert "1 of the job's 3 nodes name no failure domain" in Placement(["x", None, "y"]).shortcoming(2)
    assert Placement([None] * 4).shortcoming(2) is None


def test_without_labels_neighbours_do_not_store_each_others_replicas():
    assert [Placement([None] * 8).holders(node, 2) for node in (0, 1, 7)] == [[4], [5], [3]]


def after_loss(domains, replicas, lost, ranks=2):
    """The parts of each node that is not `lost`."""
    placement = Placement(domains)
    return {
        node: [n * ranks + rank for n in (node, *placement.peers(node, replicas)) for rank in range(ranks)]
        for node in range(len(domains))
        if node not in lost
    }


def assign(domains, replicas, stored, room=math.inf, ranks=2):
    nodes = range(len(domains))
    owners = [node for node in nodes for _ in range(ranks)]
    return Assignment(Placement(domains), replicas, owners, stored, dict.fromkeys(nodes, room))


@pytest.mark.parametrize("replicas", [2, 3])
@pytest.mark.parametrize("seed", range(20))
def test_after_a_lost_rack_every_part_is_in_two_racks_again_whatever_the_new_order(replicas, seed):
    before = shuffled_racks([4, 3, 3, 2], seed)
    lost = {node for node, rack in enumerate(before) if rack == f"rack{seed % 4}"}
    order = random.Random(seed).sample(range(12), 12)
    domains = [f"new{node % 2}" if node in lost else before[node] for node in order]
    stored = {order.index(node): parts for node, parts in after_loss(before, replicas, lost).items()}
    assignment = assign(domains, replicas, stored)
    now = [[*stored.get(node, ()), *assignment.added[node]] for node in range(12)]
    for part in range(24):
        holders = [node for node in range(12) for each in now[node] if each == part]
        assert len(set(holders)) == len(holders) == replicas and len({domains[n] for n in holders}) > 1
    assert max(map(len, now)) <= 2 * (replicas + 1)


def test_nodes_in_another_order_take_nothing():
    stored = after_loss("xxyy", 2, lost=())
    assert not assign("yyxx", 2, {3 - node: parts for node, parts in stored.items()}).added


def test_a_replacement_in_the_rack_of_the_last_copy_needs_a_third_copy_for_which_there_may_be_no_room():
    stored = after_loss("xxyyzz", 2, lost={0})
    roomy, tight = (assign("yxyyzz", 2, stored, room) for room in (6, 4))
    assert sorted(tight.added[0]) == sorted(roomy.added[0]) == sorted(tight.short) == [0, 1, 6, 7]
    assert sorted(part for node in (1, 4, 5) for part in roomy.added[node]) == [0, 1, 6, 7]


def test_the_new_nodes_of_a_lost_rack_of_12500_take_exactly_what_was_lost():
    domains, lost = [f"rack{node // 18}" for node in range(12_500)], range(180, 198)
    assignment = assign(domains, 2, after_loss(domains, 2, lost, ranks=8), ranks=8)
    assert {node: len(parts) for node, parts in assignment.added.items()} == dict.fromkeys(lost, 16)
