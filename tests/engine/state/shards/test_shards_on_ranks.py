"""Shards on several ranks: resharding, replicas, refusals and divergence."""

import json

import pytest
import torch
from hypothesis import strategies as st
from safetensors.torch import load_file

import tierctl
from support.meshes import Case, Spec, whole_of
from support.ranks import node_policy, outcomes_of, results_of
from support.regions import divisions, examples
from support.training import assert_same

pytestmark = pytest.mark.slow

LAY_OUT = """
    from support.meshes import Spec, laid_out, whole_of
    from support.regions import shard_of, values_in

    def state_of(side, seed):
        found = {}
        for number, case in enumerate(cases):
            whole, layout = whole_of(case._replace(seed=case.seed + seed)), getattr(case, side)
            if layout is None or isinstance(layout, Spec):
                found[number] = laid_out(whole, layout)
            elif layout.by_rank[rank] or not layout.omits_empty:
                found[number] = shard_of(whole, layout.by_rank[rank])
        return {"tensors": found}

    def check(side):
        live = state_of(side, 1)
        ckpt.restore(live)
        for number, expected in state_of(side, 0)["tensors"].items():
            pair = [live["tensors"][number], expected]
            pair = [t.to_local() if isinstance(t, DTensor) else getattr(t, "locals", t) for t in pair]
            assert_same(*pair, repr(cases[number]))

    with tierctl.Checkpointer(policy) as ckpt:
        if saves:
            ckpt.save(1, state_of("saved", 0))
        check("saved" if saves else "restored")
"""


@st.composite
def cases(draw, saving, restoring):
    shape = tuple(draw(st.lists(st.sampled_from([5, 1, 2, 3, 8, 0]), max_size=3)))
    dtype = draw(st.sampled_from(["float32", "bfloat16", "uint8", "complex64"]))

    def layout(size, may_omit):
        if draw(st.integers(0, 4)):
            division = draw(divisions(shape, size))
            return division._replace(omits_empty=may_omit and division.omits_empty and 0 not in shape)
        return draw(st.sampled_from([None, *(Spec((size,), (cut,)) for cut in [None, *range(len(shape))])]))

    saved = layout(saving, may_omit=True)
    return Case(shape, dtype, draw(st.integers(0, 1000)), saved, layout(restoring, hasattr(saved, "by_rank")))


@pytest.mark.parametrize(("saving", "restoring"), [("aab", "ab"), ("ab", "ab"), ("a", "abb")])
def test_random_layouts_restore_from_one_another(site, saving, restoring):
    node_policy(site, lustre={})
    chosen = examples(cases(len(saving), len(restoring)), 200)
    results_of(site, saving, LAY_OUT, cases=chosen, saves=True)
    results_of(site, restoring, LAY_OUT, cases=chosen, saves=False)
    for number, found in tierctl.load(site.policy_file)["tensors"].items():
        assert_same(found, whole_of(chosen[number]), repr(chosen[number]))


def test_gaps_and_overlaps_are_refused_on_all_ranks_and_layouts_are_sent_only_when_they_change(site):
    program = """
        from tierctl.engine.save import shard_agreement

        sent, encode = [], shard_agreement._to_send
        shard_agreement._to_send = lambda layout, with_paths: (
            sent.append((step, with_paths)) or encode(layout, with_paths=with_paths)
        )
        starts = {1: (0, 2), 2: (0, 2), 3: (0, 1), 4: (0, 2), 5: (0, 0), 6: (2, 0)}
        errors = {}
        with tierctl.Checkpointer(policy) as ckpt:
            for step, offsets in starts.items():
                local = torch.full((2,), step * 10 + rank)
                state = {"w": tierctl.Shard(local, (4,), (offsets[rank - 1],))} if rank else {"other": 1}
                try:
                    ckpt.save(step, state)
                    assert not rank or step not in (3, 5)
                    ckpt.wait()
                except tierctl.Error as error:
                    errors[step] = str(error)
                    with pytest.raises(tierctl.SaveFailed):
                        ckpt.save(step, state)
        result = sent, errors
    """
    node_policy(site, lustre={})
    results = results_of(site, "aaa", program)
    assert [[step for step, _ in sent] for sent, _ in results] == [[], [1, 3, 5, 6], [1, 3, 6]]
    assert [{with_paths for _, with_paths in sent} for sent, _ in results] == [set(), {True}, {False}]
    for _, errors in results:
        assert errors.keys() == {3, 5}
        assert "w cannot be saved: Shards of ranks 1-2 overlap at its element [1]" in errors[3]
        assert "w cannot be saved: no rank's Shard has the element [2]" in errors[5]
    assert tierctl.load(site.policy_file, keys="w")["w"].tolist() == [62, 62, 61, 61]


def test_replicas_are_stored_once_unless_they_differ(site):
    program = """
        def state_of(weight, drift):
            def whole(tensor, **options):
                return tierctl.Shard(tensor, tensor.shape, **options)

            layers = {n: whole(torch.full((1 << 16,), weight + n)) for n in range(4)}
            stats = whole(torch.full((2,), weight * rank), may_differ=True)
            norm = whole(torch.full((2,), weight + drift * rank))
            gain = whole(torch.full((2,), weight * rank), may_differ=True, trainable=True)
            return {"layers": layers, "stats": stats, "norm": norm, "gain": gain}

        with tierctl.Checkpointer(policy) as ckpt:
            for step, drift in enumerate([0, 1] if size == 2 else []):
                ckpt.save(step, state_of(7.0, drift))
                ckpt.restore(live := state_of(0.0, 0))
                assert live["stats"].locals[0][0] == live["gain"].locals[0][0] == 7 * rank
                assert live["norm"].locals[0].tolist() == [7 + drift * rank] * 2
                assert live["layers"][3].locals[0][-1] == 10
            if size == 3:
                ckpt.restore(live := state_of(1.0, 0), 0)
                assert [live[key].locals[0][0] for key in ("stats", "gain", "norm")] == [0, 0, 7]
                with pytest.raises(tierctl.Mismatch, match="differed in norm"):
                    ckpt.restore(live, 1)
    """
    node_policy(site, lustre={})
    first, second = outcomes_of(site, "aa", program)
    assert not (first.error or second.error), first.traceback + second.traceback
    assert [w.partition(" on rank")[0] for w in first.warnings if "replica" in w] == ["step 1: norm"]
    sizes = [part.stat().st_size for part in site.copies("lustre", 0)[0].glob("*.safetensors")]
    assert [size >> 18 for size in sizes] == [2, 2]
    results_of(site, "aaa", program)


def test_a_buffer_may_change_while_a_lazy_snapshot_is_open(site):
    program = """
        weight = nn.Parameter(torch.ones(4 << 20))
        weight.grad, optim = torch.ones_like(weight), torch.optim.SGD([weight], lr=1)
        buffers = [torch.full((2,), rank), torch.full((2,), rank)]
        state = {"weight": tierctl.Shard(weight, weight.shape), "optim": optim}
        state["buffers"] = [tierctl.Shard(buffer, (2,), may_differ=True) for buffer in buffers]
        with tierctl.Checkpointer(policy) as ckpt:
            ckpt.save(1, state)
            torch._foreach_add_(buffers, 5)
            optim.step()
            ckpt.restore(state)
        result = [buffer[0].item() for buffer in buffers], weight.min().item()
    """
    node_policy(site, {"snapshot": "lazy"}, host={})
    assert results_of(site, "aa", program) == [([0, 0], 1), ([1, 1], 1)]


def test_a_nan_in_a_trainable_shard_is_divergence_and_the_commands_show_whole_tensors(site):
    program = """
        weight, moment = torch.ones(3), torch.ones(3)
        with tierctl.Checkpointer(policy) as ckpt:
            for step, spoilt in enumerate([torch.ones(1), moment, weight]):
                spoilt[0] = torch.nan if rank else 1
                model = {"w": tierctl.Shard.flat(weight, (3, 2), 3 * rank, trainable=True)}
                state = {"model": model, "moment": tierctl.Shard.flat(moment, (3, 2), 3 * rank)}
                state["on one"] = tierctl.Shard.flat(torch.ones(2 * rank), (2,), 0)
                ckpt.save(step, state | {"on both": tierctl.Shard(torch.ones(2), (2,))})
    """
    node_policy(site, lustre={})
    results_of(site, "aa", program)
    manifests = [json.loads((copy / "manifest.json").read_text()) for copy in site.copies("lustre")]
    assert [manifest.get("diverged") for manifest in manifests] == [None, None, "model.w"]
    tensors = json.loads(site.cli("show", "0", "--json").stdout)["tensors"]
    assert [(tensor["name"], tensor["shape"], tensor["spread"]) for tensor in tensors] == [
        ("model.w", [3, 2], "sharded"),
        ("moment", [3, 2], "sharded"),
        ("on one", [2], "sharded"),
        ("on both", [2], "replicated"),
    ]
    site.cli("export", "0", "--to", "out")
    assert_same(load_file(site.folder / "out" / "model.safetensors"), {"w": torch.ones(3, 2)})


def test_each_entry_of_a_dataclass_and_a_defaultdict_is_resharded_and_exported_by_itself(site):
    program = """
        import collections, dataclasses

        def state_of(seed):
            own = range(rank, 6, size)
            layers = {f"layer{n}": tierctl.Shard(torch.full((2,), n + seed), (2,)) for n in own}
            layers = collections.defaultdict(list, layers)
            fields = {"model": layers, "rng": tierctl.RNG(), "step": seed, "rank": rank}
            return {"train": dataclasses.make_dataclass("Train", fields)(**fields)}

        torch.manual_seed(rank)
        with tierctl.Checkpointer(policy) as ckpt:
            if size == 2:
                ckpt.save(1, state_of(10))
            else:
                with pytest.raises(tierctl.Mismatch, match=r"skip=\\['train.rank'\\]"):
                    ckpt.restore(state := state_of(0))
                ckpt.restore(state, skip="train.rank")
                train = state["train"]
                result = [shard.locals[0][0].item() for shard in train.model.values()], train.step, train.rank
    """
    node_policy(site, lustre={})
    results_of(site, "aa", program)
    assert results_of(site, "aaa", program) == [([10 + rank, 13 + rank], 10, rank) for rank in range(3)]
    site.cli("export", "--key", "train.model", "--to", "out")
    exported = load_file(site.folder / "out" / "model.safetensors")
    assert {name: tensor[0].item() for name, tensor in exported.items()} == {
        f"layer{n}": 10 + n for n in range(6)
    }
