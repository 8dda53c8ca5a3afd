"""What happens to each rank's own values, to replicas and to a pipeline's stages when the ranks change."""

import pytest
import torch

import tierctl
from support.parallel import gathered, parallel_state
from support.pipeline import by_name, stage_state
from support.ranks import node_policy, outcomes_of, results_of
from support.training import assert_same
from tierctl.errors import Mismatch

pytestmark = pytest.mark.slow

SAVE = """
    state = parallel_state(kind) | eval(more)
    train_on(state, [1, 2], rank)
    with tierctl.Checkpointer(policy) as ckpt:
        ckpt.save(2, state)
    result = gathered(state)
"""
RESTORE = """
    state = parallel_state(kind, seed=1) | eval(more)
    result = gathered(state)
    with tierctl.Checkpointer(policy) as ckpt:
        try:
            ckpt.restore(state)
        except tierctl.Error:
            assert_same(gathered(state), result)
            raise
    result = gathered(state)
"""
SAVE_STAGES = """
    from support.pipeline import by_name, stage_state, train_stage

    state = stage_state(cuts, **options)
    train_stage(state, [1, 2])
    with tierctl.Checkpointer(policy) as ckpt:
        ckpt.save(2, state)
    saved = by_name(state)
    train_stage(state, [3, 4])
    result = saved, by_name(state)
"""
RESTORE_STAGES = """
    from support.pipeline import by_name, stage_state, train_stage

    state = stage_state(cuts, seed=1, **options)
    with tierctl.Checkpointer(policy) as ckpt:
        ckpt.restore(state, only=only)
    found = by_name(state)
    train_stage(state, [3, 4])
    result = found, by_name(state)
"""


@pytest.fixture(autouse=True)
def policy(site):
    return node_policy(site, lustre={})


def restore_here(site, state, **options):
    with tierctl.Checkpointer(site.policy_file) as ckpt:
        ckpt.restore(state, **options)
    return state


def of_all_stages(results):
    return dict(sorted({name: value for stage in results for name, value in stage.items()}.items()))


def test_a_value_that_differed_is_named_and_can_be_skipped(site):
    values = {
        "number": "100 + rank",
        "tensor": "torch.tensor([rank])",
        "shape": "torch.zeros(rank + 1)",
        "length": "[0] * rank",
        "kind": "rank or None",
    }
    more = "{'data': dict(epoch=3, " + ", ".join(f"{key}={value}" for key, value in values.items()) + ")}"
    saved, _ = results_of(site, "ab", SAVE, kind="fsdp", more=more)
    placeholders, paths = dict.fromkeys(values, -1), {f"data.{key}" for key in values}
    state = parallel_state("plain", seed=1) | {"data": {"epoch": 0, **placeholders}}
    before = gathered(state)
    for path in paths:
        with pytest.raises(Mismatch, match=rf"2 ranks, which differed in {path},.* skip=\['{path}'\]"):
            restore_here(site, state, skip=paths - {path})
        assert_same(gathered(state), before)
    restore_here(site, state, skip=paths)
    assert_same(gathered(state), saved | {"data": {"epoch": 3, **placeholders}})


def test_each_rank_gets_its_own_values_back_only_at_the_same_layout(site):
    own, blank = "{'at': torch.tensor(rank), 'seen': [rank]}", "{'at': torch.tensor(-1), 'seen': None}"
    saved = results_of(site, "ab", SAVE, kind="ddp", more=own)
    assert_same(results_of(site, "ab", RESTORE, kind="ddp", more=blank), saved)
    for outcome in outcomes_of(site, "abb", RESTORE, kind="fsdp", more=blank):
        assert isinstance(outcome.error, Mismatch) and "skip=['at', 'seen']" in str(outcome.error)
    assert tierctl.load(site.policy_file, rank=1)["seen"] == [1]


def test_two_ranks_become_four_that_all_get_the_equal_values_and_save_again(site):
    saved, _ = results_of(site, "ab", SAVE, kind="fsdp", more="{'step': 2, 'ema': torch.arange(5.0)}")
    program = """
        state = parallel_state("fsdp", seed=1) | {"step": 0, "ema": torch.zeros(5)}
        with tierctl.Checkpointer(policy) as ckpt:
            assert ckpt.restore(state).step == 2
            found = gathered(state)
            train_on(state, [3], rank)
            ckpt.save(3, state)
        result = found, gathered(state)
    """
    results = results_of(site, "aabb", program)
    for found, _ in results:
        assert_same(found, saved)
    state = restore_here(site, parallel_state("plain") | {"step": 0, "ema": None})
    assert_same(gathered(state), results[0][1])


def test_ddps_buffers_are_each_ranks_own_or_else_rank_0s(site):
    program = """
        state = {"model": DistributedDataParallel(nn.BatchNorm1d(3))}
        with tierctl.Checkpointer(policy) as ckpt:
            if not ckpt.restore(state):
                state["model"](torch.arange(6.0).view(2, 3) + rank)
                ckpt.save(1, state)
        result = gathered(state)
    """
    saved = results_of(site, "ab", program)
    assert not torch.equal(*(state["model"]["running_mean"] for state in saved))
    assert_same(results_of(site, "ab", program), saved)
    assert_same(results_of(site, "abb", program), [saved[0]] * 3)
    assert_same(gathered(restore_here(site, {"model": torch.nn.BatchNorm1d(3)})), saved[0])


def test_generators_are_restored_on_more_ranks_unless_they_differed_which_gives_a_warning(site):
    program = """
        import random, numpy

        result = []
        with tierctl.Checkpointer(policy) as ckpt:
            for step, seeds_of_ranks in seeds.items():
                for seed in (random.seed, numpy.random.seed, torch.manual_seed):
                    seed(seeds_of_ranks[rank])
                state = {"weights": torch.full([3], size), "rng": tierctl.RNG()}
                ckpt.save(step, state) if size == 2 else ckpt.restore(state, step)
                result.append((state["weights"].tolist(), torch.initial_seed()))
    """
    results_of(site, "ab", program, seeds={1: [1, 1], 2: [1, 2]})
    for seed, outcome in enumerate(outcomes_of(site, "abb", program, seeds={1: [7, 8, 9], 2: [7, 8, 9]}), 7):
        assert outcome.result == [([2, 2, 2], 1), ([2, 2, 2], seed)], outcome.traceback
        (warning,) = (warning for warning in outcome.warnings if "each with its own rng" in warning)
        assert "step 2 " in warning


ZERO = """
    def by_name(state):
        optim = getattr(state["optim"], "optim", state["optim"])
        named = state["model"].named_parameters()
        moments = gathered({name: optim.state[p] for name, p in named if p in optim.state})
        return moments, state["optim"].param_groups[0]["lr"]

    result = []
    with tierctl.Checkpointer(policy) as ckpt:
        for step, kind in enumerate(saved_kinds):
            train_on(state := parallel_state(kind), [1, 2], rank)
            ckpt.save(step, state)
            result.append(by_name(state))
        for step, kind in restores:
            ckpt.restore(state := parallel_state(kind, seed=1), step)
            result.append(by_name(state))
            train_on(state, [3], rank)
"""


def test_zero_is_restored_at_another_world_size_and_to_and_from_other_optimizers(site):
    def joined(results, index):
        return of_all_stages(result[index][0] for result in results), {result[index][1] for result in results}

    restores = [(0, "ddp"), (0, "fsdp"), (1, "zero")]
    saved = results_of(site, "ab", ZERO, saved_kinds=["zero", "ddp"], restores=restores)
    assert len(joined(saved, 0)[0]) == 6 and all(len(result[0][0]) < 6 for result in saved)
    for index, (step, _) in enumerate(restores, 2):
        assert_same(joined(saved, index), joined(saved, step))
    for nodes in ("abb", "a"):
        found = results_of(site, nodes, ZERO, saved_kinds=[], restores=[(0, "zero"), (1, "zero")])
        assert_same([joined(found, step) for step in (0, 1)], [joined(saved, step) for step in (0, 1)])
    with pytest.raises(Mismatch, match=r"their modules must be in the state.* skip=\['optim'\]"):
        restore_here(site, {"optim": parallel_state("plain")["optim"]}, checkpoint=0)


def test_zero_with_an_idle_rank_is_restored_in_one_process(site):
    program = """
        model = nn.Linear(2, 2, bias=False)
        optim = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.1, momentum=0.9)
        model.weight.grad = torch.full((2, 2), 3.0)
        optim.step()
        with tierctl.Checkpointer(policy) as ckpt:
            ckpt.save(1, {"model": DistributedDataParallel(model), "optim": optim})
    """
    results_of(site, "ab", program)
    model = torch.nn.Linear(2, 2, bias=False)
    state = restore_here(site, {"model": model, "optim": torch.optim.SGD(model.parameters())})
    assert state["optim"].state[model.weight]["momentum_buffer"].eq(3).all()


def test_zero_that_overlaps_with_ddp_is_refused(site):
    program = """
        model = nn.Linear(2, 2)
        optim = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, overlap_with_ddp=True)
        with pytest.raises(tierctl.Unsupported, match="overlap_with"), tierctl.Checkpointer(policy) as ckpt:
            ckpt.save(1, {"optim": optim})
    """
    results_of(site, "a", program)


def test_what_is_replicated_is_stored_once_and_all_replicas_share_the_work(site):
    program = """
        ddp, hsdp = (nn.Sequential(*(nn.Linear(256, 256) for _ in range(8))) for _ in range(2))
        fully_shard(hsdp, mesh=init_device_mesh("cpu", (2, 2), mesh_dim_names=("copies", "shards")))
        with tierctl.Checkpointer(policy) as ckpt:
            for step, model in enumerate([DistributedDataParallel(ddp), hsdp]):
                optim = torch.optim.AdamW(model.parameters())
                model(torch.ones(1, 256)).sum().backward()
                optim.step()
                ckpt.save(step, {"model": model, "optim": optim})
    """
    results_of(site, "aabb", program)
    one_copy = 3 * 8 * 257 * 256 * 4
    assert site.steps("lustre") == [0, 1]
    for copy in site.copies("lustre"):
        sizes = [part.stat().st_size for part in copy.glob("*.safetensors")]
        assert len(sizes) == 4 and one_copy < sum(sizes) < 1.01 * one_copy and max(sizes) < 1.2 * min(sizes)


@pytest.mark.parametrize(
    ("nodes", "kind", "new_cuts", "new_kind"),
    [("ab", "plain", [1, 3], "plain"), ("aabb", "fsdp", [1], "ddp"), ("aabb", "ddp", [1, 2, 3], "plain")],
)
def test_stages_resume_exactly_and_can_be_joined_or_split_differently(site, nodes, kind, new_cuts, new_kind):
    control = results_of(site, nodes, SAVE_STAGES, cuts=[2], options={"kind": kind})
    assert_same(results_of(site, nodes, RESTORE_STAGES, cuts=[2], options={"kind": kind}, only=None), control)
    saved = of_all_stages(saved for saved, _ in control)
    assert_same(of_all_stages([by_name(restore_here(site, stage_state([], seed=2)))]), saved)

    nodes = "aabb" if len(nodes) == 4 else "abb"
    results = results_of(site, nodes, RESTORE_STAGES, cuts=new_cuts, options={"kind": new_kind}, only=None)
    assert_same(of_all_stages(found for found, _ in results), saved)


@pytest.mark.parametrize("as_dict", [False, True])
def test_a_layer_of_a_stage_that_no_rank_has_must_be_skipped(site, as_dict):
    program = """
        def stage(*layers):
            module = nn.ModuleDict({str(number): nn.Linear(2, 2) for number in layers})
            return {"model": module.state_dict() if as_dict else module}

        with tierctl.Checkpointer(policy) as ckpt:
            ckpt.save(1, stage(2 * rank, 2 * rank + 1))
            with pytest.raises(tierctl.UsageError, match="model.4"):
                ckpt.restore(stage(2 * rank, 2 * rank + 1), skip="model.4")
            # A dict, unlike a module, gains the entries of its own part that it lacks.
            for lacking, split in [(1, [[0], [2, 3]]), (0, [[2], [1, 3]])][as_dict:]:
                with pytest.raises(tierctl.Mismatch, match=f"model.{lacking}.weight, which every rank lacks"):
                    ckpt.restore(stage(*split[rank]))
                ckpt.restore(stage(*split[rank]), skip=f"model.{lacking}")
    """
    results_of(site, "ab", program, as_dict=as_dict)
    with pytest.raises(Mismatch, match=r"the checkpoint has model\.1\.bias"):
        restore_here(site, {"model": torch.nn.ModuleDict({"0": torch.nn.Linear(2, 2)})})


@pytest.mark.parametrize("nodes", ["a", "ab"])
def test_a_whole_model_is_split_into_stages_only_if_each_layer_has_one(site, nodes):
    (saved, _), *_ = results_of(site, nodes, SAVE_STAGES, cuts=[], options={"kind": "ddp"})
    results = results_of(site, "ab", RESTORE_STAGES, cuts=[1], options={}, only=None)
    assert_same(of_all_stages(found for found, _ in results), of_all_stages([saved]))
    for outcome in outcomes_of(site, "ab", RESTORE_STAGES, cuts=[1, 3], options={}, only=None):
        assert isinstance(outcome.error, Mismatch) and "has model.module.3.bias" in str(outcome.error)


def test_the_optimizers_of_stages_are_matched_by_name_and_so_need_their_modules_and_groups(site):
    control = results_of(site, "ab", SAVE_STAGES, cuts=[2], options={})
    swapped = results_of(site, "ab", RESTORE_STAGES, cuts=[2], options={"backwards": True}, only="optim")
    for (saved, _), (found, _) in zip(control, reversed(swapped), strict=True):
        for name in (name for name in saved if name.startswith("optim.")):
            assert_same(found[name], saved[name], name)  # Not the other stage's, which has the same shapes.

    state = stage_state([])
    with pytest.raises(Mismatch, match=r"their modules must be in the state.* skip=\['optim'\]"):
        restore_here(site, {"optim": state["optim"]})
    with pytest.raises(Mismatch, match="in other groups"):
        restore_here(site, state | {"optim": torch.optim.AdamW(state["model"].parameters())})
    assert "model.3.bias" in tierctl.load(site.policy_file)["optim"]["state"]


def test_stages_whose_optimizers_were_set_differently_are_named(site):
    control = results_of(site, "ab", SAVE_STAGES, cuts=[2], options={"decays": [0.1, 0.2]})
    with pytest.raises(Mismatch, match=r"differed in optim,.* skip=\['optim'\]"):
        restore_here(site, stage_state([]))
    found = by_name(restore_here(site, stage_state([], seed=1), skip="optim"))
    for name, value in of_all_stages(saved for saved, _ in control).items():
        if name.startswith("model."):
            assert_same(found[name], value, name)
