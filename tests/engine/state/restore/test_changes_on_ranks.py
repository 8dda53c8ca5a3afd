"""A model changes under each kind of parallelism, also at another number of ranks."""

import pytest
import torch

import tierctl
from support.changed_models import expected_after, moved
from support.ranks import node_policy, results_of
from support.training import assert_same

pytestmark = pytest.mark.slow

PRELUDE = """
    from support.changed_models import by_name, layers, state_of, trained

    def make(kind, seed, **rows):
        model = layers(seed, tied=True, **rows)
        if kind == "fsdp":
            fully_shard(model, mesh=init_device_mesh("cpu", (size,)))
        else:
            model = DistributedDataParallel(model)
        if kind == "zero":
            return {"model": model, "optim": ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW)}
        return state_of(model, foreach=False)
"""
SAVE = """
    state = trained(make(kind, 0, embed=7, fc=3, a=4, b=4, gone=5, head=7))
    with tierctl.Checkpointer(policy) as ckpt:
        ckpt.save(1, state | {"position": rank})
    result = by_name(state)
"""
CHANGE = """
    state = make(kind, 1, embed=rows, out=3, a=4, b=4, new=9, head=rows) | more
    before, swap = by_name(state), {"model.a": "model.b", "model.b": "model.a"}
    with tierctl.Checkpointer(policy) as ckpt:
        with pytest.raises(tierctl.Mismatch) as raised:
            ckpt.restore(state, rename=swap)
        error = raised.value
        assert_same(by_name(state), before)
        restored = ckpt.restore(state, **error.suggestion)
        lists = restored.missing, restored.unexpected, restored.resized
        told = str(error), error.missing, error.suggestion
        result = before, by_name(state), lists, told, state.get("position")
        ckpt.save(2, trained(state, steps=1))
        saved = by_name(state)
        assert not ckpt.restore(trained(state, steps=1), **error.suggestion).resized
        assert_same(by_name(state), saved)
"""


@pytest.fixture(autouse=True)
def policy(site):
    return node_policy(site, lustre={})


@pytest.mark.parametrize(
    ("saving", "restoring", "nodes", "rows"),
    [
        ("fsdp", "fsdp", "ab", 12),
        ("ddp", "ddp", "ab", 4),
        ("ddp", "fsdp", "aab", 16),
        pytest.param("fsdp", "fsdp", "aab", 2, marks=pytest.mark.long),
        pytest.param("fsdp", "ddp", "a", 12, marks=pytest.mark.long),
        ("zero", "zero", "ab", 40),
    ],
)
def test_every_change_at_once(site, saving, restoring, nodes, rows):
    saved = results_of(site, "ab", PRELUDE + SAVE, kind=saving)
    is_same_layout = (saving, nodes) == (restoring, "ab") and saving != "zero"
    more = {"position": None} if is_same_layout else {}
    results = results_of(site, nodes, PRELUDE + CHANGE, kind=restoring, rows=rows, more=more)

    def joined(by_rank):  # Under ZeRO, one rank has a parameter's state.
        return {name: max((each[name] for each in by_rank), key=len) for name in by_rank[0]}

    expected = expected_after(moved(joined(saved), fc="out", a="b", b="a"), results[0][0])
    assert_same(joined([result[1] for result in results]), expected)
    for rank, (_, _, lists, error, position) in enumerate(results):
        assert lists == (
            ["model.new.bias", "model.new.weight"],
            ["model.gone.bias", "model.gone.weight"],
            ["model.embed.weight", "model.head.bias", "model.head.weight"],
        )
        assert error == results[0][3] and position == (rank if is_same_layout else None)


STAGES = """
    from support.changed_models import by_name, layers, state_of, trained

    saved = trained(state_of(layers(rank, **[{"embed": 6, "a": 4, "gone": 2}, {"b": 4, "fc": 3}][rank])))
    state = state_of(layers(5 + rank, **stages[rank])) | more
    before = by_name(state)
    with tierctl.Checkpointer(policy) as ckpt:
        ckpt.save(1, saved | {"position": rank})
        with pytest.raises(tierctl.Mismatch) as raised:
            ckpt.restore(state)
        restored = ckpt.restore(state, **raised.value.suggestion)
        lists = restored.missing, restored.unexpected, restored.resized
        result = by_name(saved), before, by_name(state), lists, state.get("position")
        skip = raised.value.missing + raised.value.unexpected + ["optim", "model.embed"]
        assert not ckpt.restore(state, skip=skip).missing
"""


@pytest.mark.parametrize(
    ("stages", "more"),
    [
        ([{"embed": 9, "a": 4}, {"b": 4, "head": 3, "new": 5}], {"position": None}),
        ([{"embed": 9, "a": 4, "b": 4, "head": 3}, {"new": 5}], {}),
    ],
    ids=["same cuts", "other cuts"],
)
def test_each_stage_of_a_pipeline_learns_of_all_changes(site, stages, more):
    results = results_of(site, "ab", STAGES, stages=stages, more=more)
    saved = moved(results[0][0] | results[1][0], fc="head")
    for rank, (_, before, found, lists, position) in enumerate(results):
        assert_same(found, expected_after(saved, before))
        layers = [[f"model.{name}.bias", f"model.{name}.weight"] for name in ("new", "gone")]
        assert lists == (*layers, ["model.embed.weight"]) and position == (rank if more else None)


def test_shards_are_renamed_resized_added_and_removed(site):
    save = """
        rows = torch.arange(24.0).view(6, 4)[3 * rank : 3 * rank + 3].clone()
        shards = {k: tierctl.Shard(rows + n, (6, 4), (3 * rank, 0)) for n, k in enumerate(["w", "gone"])}
        with tierctl.Checkpointer(policy) as ckpt:
            ckpt.save(1, {"model": shards})
    """
    change = """
        flat, new = torch.full([15], -1.0), torch.zeros(1)
        shards = {"v": tierctl.Shard.flat(flat, (9, 5), 15 * rank), "new": tierctl.Shard(new, [3], [rank])}
        with tierctl.Checkpointer(policy) as ckpt:
            changes = {"rename": {"model.w": "model.v"}, "resize": "model.v", "strict": False}
            got = ckpt.restore({"model": shards}, **changes)
            with pytest.raises(tierctl.UsageError, match="same rename and resize"):
                ckpt.restore({"model": shards}, resize=["model.v", "model"][rank % 2])
        result = flat, (got.missing, got.unexpected, got.resized)
    """
    results_of(site, "ab", save)
    pieces, lists = zip(*results_of(site, "aab", change), strict=True)
    expected = torch.full((9, 5), -1.0)
    expected[:6, :4] = tierctl.load(site.policy_file)["model"]["w"]
    assert torch.equal(torch.cat(pieces).view(9, 5), expected)
    assert lists == ((["model.new"], ["model.gone"], ["model.v"]),) * 3


@pytest.mark.parametrize("damaged", [[2], [2, 3, 4]], ids=["verified first", "too far back"])
def test_replicas_stay_equal_when_a_damaged_checkpoint_gives_way_to_one_of_the_old_shape(site, damaged):
    node_policy(site, lustre={"keep": {"last": 5}})
    program = """
        from support.changed_models import layers

        model = DistributedDataParallel(layers(seed, **rows))
        initial = gathered(model)
        with tierctl.Checkpointer(policy) as ckpt:
            restored = ckpt.restore({"model": model}, resize="model.embed", strict=False)
            result = restored and restored.step, gathered(model), initial
            for step in steps:
                for parameter in model.parameters():
                    parameter.data += 1
                ckpt.save(step, {"model": model})
                ckpt.wait()
    """
    changed = {"embed": 200_000, "new": 200_000}
    results_of(site, "ab", program, seed=0, rows={"embed": 6}, steps=[1])
    results_of(site, "ab", program, seed=1, rows=changed, steps=damaged)
    for step in damaged:
        site.flip("lustre", step, "part-00001.safetensors")
    first, second = results_of(site, "ab", program, seed=2, rows=changed, steps=[])
    assert_same(first, second)
    assert first[0] == 1
    if damaged == [2]:
        assert torch.equal(first[1]["new.weight"], first[2]["new.weight"])
        assert torch.equal(first[1]["embed.weight"][6:], first[2]["embed.weight"][6:])
    assert torch.equal(
        first[1]["embed.weight"][:6], tierctl.load(site.policy_file, 1)["model"]["module.embed.weight"]
    )
