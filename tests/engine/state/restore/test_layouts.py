"""What becomes of each rank's own values, of replicas and of a pipeline's stages in another layout."""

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
            ckpt.restore(state, skip=skip)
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


@pytest.mark.parametrize(
    "value", ["100 + rank", "torch.tensor([rank])", "torch.zeros(rank + 1)", "[0] * rank", "rank or None"]
)
def test_a_value_that_differed_is_named_and_can_be_skipped(site, value):
    saved, _ = results_of(site, "ab", SAVE, kind="fsdp", more=f"{{'data': {{'at': {value}, 'epoch': 3}}}}")
    state = parallel_state("plain", seed=1) | {"data": {"at": -1, "epoch": 0}}
    before = gathered(state)
    with pytest.raises(Mismatch, match=r"2 ranks, which differed in data\.at,.* skip=\['data\.at'\]"):
        restore_here(site, state)
    assert_same(gathered(state), before)
    restore_here(site, state, skip="data.at")
    assert_same(gathered(state), saved | {"data": {"at": -1, "epoch": 3}})


def test_each_rank_gets_its_own_values_back_only_at_the_same_layout(site):
    own, blank = "{'at': torch.tensor(rank), 'seen': [rank]}", "{'at': torch.tensor(-1), 'seen': None}"
    saved = results_of(site, "ab", SAVE, kind="ddp", more=own)
    assert_same(results_of(site, "ab", RESTORE, kind="ddp", more=blank, skip=None), saved)
    for outcome in outcomes_of(site, "abb", RESTORE, kind="fsdp", more=blank, skip=None):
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


@pytest.mark.parametrize("differed", [True, False])
def test_generators_that_differed_are_left_as_they_are_with_a_warning(site, differed):
    program = """
        import random, numpy

        for seed in (random.seed, numpy.random.seed, torch.manual_seed):
            seed(seeds[rank])
        with tierctl.Checkpointer(policy) as ckpt:
            state = {"weights": torch.full([3], size), "rng": tierctl.RNG()}
            ckpt.restore(state) or ckpt.save(1, state)
        result = state["weights"].tolist(), torch.initial_seed()
    """
    results_of(site, "ab", program, seeds=[1, 2 if differed else 1])
    for seed, outcome in enumerate(outcomes_of(site, "abb", program, seeds=[7, 8, 9]), 7):
        assert outcome.result == ([2, 2, 2], seed if differed else 1), outcome.traceback
        assert any("each with its own rng" in warning for warning in outcome.warnings) == differed


def test_zero_is_refused_on_another_world_size(site):
    saved, _ = results_of(site, "ab", SAVE, kind="zero", more="{}")
    for outcome in outcomes_of(site, "abb", RESTORE, kind="zero", more="{}", skip=None):
        assert isinstance(outcome.error, Mismatch), outcome.traceback
        assert "2 ranks, which differed in optim," in str(outcome.error)
        assert "skip=['optim']" in str(outcome.error)
    for found in results_of(site, "abb", RESTORE, kind="zero", more="{}", skip="optim"):
        assert_same(found, saved | {"optim": {}})
    with pytest.raises(Mismatch, match=r"skip=\['optim'\]"):
        restore_here(site, parallel_state("plain"))
    state = restore_here(site, parallel_state("plain"), skip="optim")
    assert_same(gathered(state["model"]), saved["model"])


@pytest.mark.parametrize("kind", ["ddp", "hsdp"])
def test_what_is_replicated_is_stored_once_and_all_replicas_share_the_work(site, kind):
    program = """
        model = nn.Sequential(*(nn.Linear(256, 256) for _ in range(8)))
        if kind == "ddp":
            model = DistributedDataParallel(model)
        else:
            fully_shard(model, mesh=init_device_mesh("cpu", (2, 2), mesh_dim_names=("copies", "shards")))
        optim = torch.optim.AdamW(model.parameters())
        model(torch.ones(1, 256)).sum().backward()
        optim.step()
        with tierctl.Checkpointer(policy) as ckpt:
            ckpt.save(1, {"model": model, "optim": optim})
    """
    results_of(site, "aabb", program, kind=kind)
    one_copy = 3 * 8 * 257 * 256 * 4
    sizes = [part.stat().st_size for part in site.copies("lustre")[0].glob("*.safetensors")]
    assert len(sizes) == 4 and one_copy < sum(sizes) < 1.01 * one_copy and max(sizes) < 1.2 * min(sizes)


@pytest.mark.parametrize(
    ("nodes", "kind", "anew", "kind_anew"),
    [("ab", "plain", [1, 3], "plain"), ("aabb", "fsdp", [1], "ddp"), ("aabb", "ddp", [1, 2, 3], "plain")],
)
def test_stages_resume_exactly_and_can_be_joined_or_cut_anew(site, nodes, kind, anew, kind_anew):
    control = results_of(site, nodes, SAVE_STAGES, cuts=[2], options={"kind": kind})
    assert_same(results_of(site, nodes, RESTORE_STAGES, cuts=[2], options={"kind": kind}, only=None), control)
    saved = of_all_stages(saved for saved, _ in control)
    assert_same(of_all_stages([by_name(restore_here(site, stage_state([], seed=2)))]), saved)

    nodes = "aabb" if len(nodes) == 4 else "abb"
    results = results_of(site, nodes, RESTORE_STAGES, cuts=anew, options={"kind": kind_anew}, only=None)
    assert_same(of_all_stages(found for found, _ in results), saved)


def test_an_optimizer_never_gets_the_state_of_another_stage_of_the_same_shapes(site):
    control = results_of(site, "ab", SAVE_STAGES, cuts=[2], options={})
    swapped = results_of(site, "ab", RESTORE_STAGES, cuts=[2], options={"backwards": True}, only="optim")
    for (saved, _), (found, _) in zip(control, reversed(swapped), strict=True):
        for name in (name for name in saved if name.startswith("optim.")):
            assert_same(found[name], saved[name], name)


def test_stages_whose_optimizers_were_set_differently_are_named(site):
    control = results_of(site, "ab", SAVE_STAGES, cuts=[2], options={"decays": [0.1, 0.2]})
    with pytest.raises(Mismatch, match=r"differed in optim,.* skip=\['optim'\]"):
        restore_here(site, stage_state([]))
    found = by_name(restore_here(site, stage_state([], seed=1), skip="optim"))
    for name, value in of_all_stages(saved for saved, _ in control).items():
        if name.startswith("model."):
            assert_same(found[name], value, name)


def test_a_joined_optimizer_needs_its_modules_and_its_groups(site):
    results_of(site, "ab", SAVE_STAGES, cuts=[2], options={})
    state = stage_state([])
    with pytest.raises(Mismatch, match=r"their modules must be in the state.* skip=\['optim'\]"):
        restore_here(site, {"optim": state["optim"]})
    with pytest.raises(Mismatch, match="in other groups"):
        restore_here(site, state | {"optim": torch.optim.AdamW(state["model"].parameters())})
    assert "model.3.bias" in tierctl.load(site.policy_file)["optim"]["state"]
