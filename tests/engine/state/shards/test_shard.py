"""Shards in one process: their arguments, the check of their cover, and what they restore from."""

import json
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tierctl
from support.regions import divisions, examples, shard_of, values_in
from support.shelf import shelf_fixture
from tierctl import Shard
from tierctl.engine.distributed.group import RankGroup
from tierctl.engine.load import loader
from tierctl.engine.operations.drill.compare import Tolerance, differences
from tierctl.engine.state.shards.assignment import ShardForm, assign, encode_layout
from tierctl.engine.state.shards.boxes import Box, boxes_of
from tierctl.engine.storage.locate import open_source

shelf = shelf_fixture()
SHAPES = st.lists(st.integers(1, 5), max_size=4).map(tuple)


def numbered(*shape):
    return torch.arange(1.0, math.prod(shape) + 1).view(shape)


@settings(deadline=None)
@given(SHAPES, st.data())
def test_a_flat_range_splits_into_boxes_with_the_same_elements_in_order(shape, data):
    start, stop = sorted(data.draw(st.integers(0, math.prod(shape))) for _ in range(2))
    whole = numbered(*shape)
    boxes = boxes_of(Box((start,), (stop - start,)), shape)
    found = [value for box in boxes for value in values_in(whole, box).flatten().tolist()]
    assert found == whole.flatten()[start:stop].tolist()


@settings(deadline=None, max_examples=300)
@given(st.tuples(st.integers(1, 3), st.integers(1, 4), st.integers(1, 2)), st.data())
def test_regions_are_accepted_exactly_if_they_hold_each_element_once(shape, data):
    regions = [
        r for draw in range(data.draw(st.integers(1, 2))) for r in data.draw(divisions(shape, 1))[0][0]
    ]
    regions = [region for region in regions if data.draw(st.integers(0, 9))] or regions
    places = {tuple(values_in(numbered(*shape), region).flatten().tolist()) for region in regions}
    is_exact = sorted(place for each in places for place in each) == numbered(*shape).flatten().tolist()
    boxes = [Box((a,), (n,)) if isinstance(a, int) else Box(tuple(a), tuple(n)) for a, n in regions]
    forms = [ShardForm("int8", shape, False, (box,), False) for box in boxes]
    layouts = [([rank], encode_layout({"w": form})) for rank, form in enumerate(forms)]
    if is_exact:
        assert assign(json.loads(json.dumps(layouts))).distributions == {"w": 0}
    else:
        with pytest.raises(tierctl.Unsupported, match=r"^w cannot be saved"):
            assign(json.loads(json.dumps(layouts)))


def test_random_divisions_restore_from_one_another_and_from_plain_tensors(shelf):
    pairs = SHAPES.flatmap(lambda shape: st.tuples(st.just(shape), divisions(shape, 1), divisions(shape, 1)))
    cases = [(numbered(*shape), old.by_rank[0], new.by_rank[0]) for shape, old, new in examples(pairs, 200)]
    wholes = [whole for whole, _, _ in cases]
    for saved in ([shard_of(whole, old) for whole, old, _ in cases], wholes):
        live = [shard_of(torch.zeros_like(whole), new) for whole, _, new in cases]
        shelf.round_trip(saved, live)
        plain = shelf.restore({"value": list(map(torch.zeros_like, wholes))})["value"]
        for (whole, _, new), shard, *found in zip(cases, live, plain, shelf.load()["value"], strict=True):
            assert all(map(torch.equal, shard.locals, (values_in(whole, region) for region in new)))
            assert all(torch.equal(each, whole) for each in found)


def test_layers_are_stacked_on_implied_axes_and_may_have_any_strides(shelf):
    whole = numbered(2, 3, 4)
    layers = [Shard(whole[n].T.contiguous().T, whole.shape, (n, 0, 0)) for n in (1, 0)]
    gapped = torch.zeros(24, 2)[:, 0]
    shelf.round_trip(Shard.join(layers), Shard.flat(gapped[1:], whole.shape, 1))
    assert gapped.tolist() == [0, *range(2, 25)]


def test_a_padded_shard_gets_the_overlap_and_zeros(shelf):
    longer, shorter = torch.full((3, 3), 9.0), torch.zeros(2, 2)
    shelf.round_trip(numbered(3, 2), Shard(longer, (5, 3), (2, 0), padded=True))
    assert longer.tolist() == [[5, 6, 0], [0, 0, 0], [0, 0, 0]]
    shelf.restore({"value": Shard(shorter, (2, 2), padded=True)})
    assert shorter.tolist() == [[1, 2], [3, 4]]


@pytest.mark.parametrize(
    ("live", "message"),
    [
        (lambda: Shard(torch.zeros(2, 2), (4, 2)), r"shape \[3, 2\] in the checkpoint and \[4, 2\] here"),
        (lambda: Shard(torch.zeros(3, 2).double(), (3, 2)), "float32 in the checkpoint and torch.float64"),
        (lambda: Shard(torch.zeros(3, 2, device="meta"), (3, 2)), "no memory"),
        (lambda: {"w": Shard(torch.zeros(3, 2), (3, 2))}, None),
    ],
)
def test_a_shard_that_does_not_fit_is_a_mismatch(shelf, live, message):
    with pytest.raises(tierctl.Mismatch, match=message):
        shelf.round_trip(numbered(3, 2), live())


def test_a_saved_shard_that_the_state_lacks_must_be_skipped(shelf):
    shelf.save({"model": {"a": Shard(numbered(2), (2,)), "b": Shard(numbered(3), (3,))}})
    state = {"model": {"a": Shard(torch.zeros(2), (2,))}}
    with pytest.raises(tierctl.Mismatch, match=r"every rank lacks.*skip=\['model.b'\]"):
        shelf.restore(state)
    assert not state["model"]["a"].locals[0].any()
    assert shelf.restore(state, skip="model.b")["model"]["a"].locals[0].tolist() == [1, 2]


def test_shards_may_share_memory_only_if_their_saved_values_are_equal(shelf):
    def pair(one, other):
        return [Shard(one, (1 << 14,)), Shard(other, (1 << 14,))]

    weight, live = numbered(1 << 14), torch.zeros(1 << 14)
    shelf.round_trip(pair(weight, weight), pair(live, live))
    assert torch.equal(live, weight)
    shelf.save({"value": [Shard(weight, weight.shape)] * 2})
    assert shelf.part.stat().st_size < 2 * weight.nbytes
    with pytest.raises(tierctl.Mismatch, match="one tensor here, but differ in the checkpoint"):
        shelf.round_trip(pair(weight, -weight), pair(live, live))


class Flattened(torch.nn.Linear):
    """Its state dict has a Shard of its weight's memory, and one of a copy of its bias."""

    def _save_to_state_dict(self, state, prefix, keep_vars):
        state[prefix + "weight"] = Shard.flat(self.weight.detach().view(-1), self.weight.shape, 0)
        state[prefix + "bias"] = Shard(self.bias.detach().clone(), self.bias.shape)


def test_a_modules_state_dict_may_have_shards_in_place_of_its_parameters(shelf):
    saved, live = (torch.nn.Sequential(Flattened(3, 2)) for _ in range(2))
    shelf.round_trip(saved, live)
    assert live[0].weight.equal(saved[0].weight) and live[0].bias.equal(saved[0].bias)


def test_a_drill_names_the_element_of_the_whole_tensor_that_differs(site):
    whole, regions = numbered(3, 4), [(0, 2), (2, 10)]
    with tierctl.Checkpointer(site.policy(lustre={})) as ckpt:
        ckpt.save(1, {"w": shard_of(whole, regions)})
        whole[2, 1] = 0
        ckpt.save(2, {"w": shard_of(whole, regions)})

    def with_reader(step, use):
        return loader.load(open_source(site.policy_file), RankGroup(), step, loader.Target(use)).value

    (found,) = with_reader(1, lambda one: with_reader(2, lambda other: differences(one, other, Tolerance())))
    assert (found.index, found.control, found.resumed) == ((2, 1), "10.0", "0.0")


REFUSED = {
    r"no rank's Shard has the element \[2, 0\]": lambda w: Shard(w[:2], w.shape),
    r"overlap at its element \[1, 1\]": lambda w: shard_of(w, [((0, 0), (2, 2)), (3, 3)]),
    "twice, with different values": lambda w: Shard.join([Shard(w, w.shape), Shard(-w, w.shape)]),
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_save_that_could_not_be_restored_is_refused(shelf, message):
    with pytest.raises(tierctl.Unsupported, match=rf"^model\.w .*{message}"):
        shelf.save({"model": {"w": REFUSED[message](numbered(3, 2))}})


@pytest.mark.parametrize(
    "make",
    [
        lambda: Shard(torch.zeros(2), (3,), (2,)),
        lambda: Shard(torch.zeros(2), (3,), (-1,)),
        lambda: Shard(torch.zeros(2, 2), (4,)),
        lambda: Shard(torch.zeros(2), (2, 2), (0,)),
        lambda: Shard(torch.zeros(2), 2),
        lambda: Shard([0, 0], (2,)),
        lambda: Shard(torch.zeros(2).to_sparse(), (2,)),
        lambda: Shard.flat(torch.zeros(2), (2, 2), 3),
        lambda: Shard.flat(torch.zeros(1, 2), (2, 2), 0),
        lambda: Shard.join([]),
        lambda: Shard.join([Shard.empty((2,), torch.int8), Shard.empty((3,), torch.int8)]),
    ],
)
def test_wrong_arguments_are_usage_errors(make):
    with pytest.raises(tierctl.UsageError, match="Shard"):
        make()
