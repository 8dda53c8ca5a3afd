"""torch.distributed.checkpoint with tierctl's writer and reader."""

import io

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import CheckpointException

import tierctl
from support.ranks import node_policy, outcomes_of, results_of
from support.training import assert_same, frozen, new_state, train
from tierctl.integrations.dcp import Reader, Writer

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def async_save(*arguments, **options):
    dcp.async_save(*arguments, **options).result()


@pytest.fixture
def ckpt(site):
    with tierctl.Checkpointer(site.policy(host={}, nvme={})) as opened:
        yield opened


@pytest.mark.parametrize("save", [dcp.save, async_save])
def test_training_resumes_exactly_even_into_a_fresh_optimizer(site, ckpt, save):
    state = new_state() | {"step": 3, "nested": {0: "zero", "bytes": io.BytesIO(b"abc")}}
    train(state, 3)
    save(state, storage_writer=Writer(ckpt, 3, {"loss": 1.5}, tier="nvme"))
    assert site.steps("nvme") == [3]
    expected = train(state, 2)

    resumed = new_state(seed=1) | {"step": 0, "nested": {0: None, "bytes": io.BytesIO()}}
    dcp.load(resumed, storage_reader=(reader := Reader(ckpt)))
    assert train(resumed, 2) == expected and reader.restored.metrics == {"loss": 1.5}
    assert (resumed["step"], resumed["nested"][0], resumed["nested"]["bytes"].read()) == (3, "zero", b"abc")


@pytest.mark.parametrize("save", [dcp.save, async_save])
def test_a_schedulers_milestones_stay_numbers_for_every_reader(ckpt, save):
    def scheduler(*milestones):
        return torch.optim.lr_scheduler.MultiStepLR(new_state()["optim"], milestones)

    save({"sched": scheduler(3, 5), "names": {"7": "seven", "x": "ex"}}, storage_writer=Writer(ckpt, 1))
    ckpt.restore(restored := {"sched": scheduler(9), "names": None})
    dcp.load(loaded := {"sched": scheduler(3, 5), "names": {"7": None}}, storage_reader=Reader(ckpt))
    assert restored["sched"].milestones == loaded["sched"].milestones == {3: 1, 5: 1}
    assert (restored["names"], loaded["names"]) == ({"7": "seven", "x": "ex"}, {"7": "seven"})


def test_an_async_save_holds_the_values_of_its_call_and_stages_nothing_more(ckpt):
    weights, writer = torch.ones(1000), Writer(ckpt, 1)
    saving = dcp.async_save({"weights": weights}, storage_writer=writer)
    weights.zero_()
    assert saving.result().state_dict_metadata == {}
    assert tierctl.load(ckpt.policy)["weights"].all()


def test_it_loads_what_the_state_dict_has_from_any_checkpoint(ckpt):
    state = new_state()
    train(state)
    ckpt.save(1, {"app": state})
    part = {"app": {"model": {"0.bias": torch.zeros(32)}}}
    dcp.load(part, storage_reader=Reader(ckpt, 1))
    assert_same(part, {"app": {"model": {"0.bias": frozen(state)["model"]["0.bias"]}}})


@pytest.mark.parametrize("absent", [torch.zeros(1), 0, {"deeper": None}])
def test_a_key_that_was_not_saved_is_an_error_unless_skipped(ckpt, absent):
    dcp.save({"app": {"step": 1}}, storage_writer=Writer(ckpt, 1))
    with pytest.raises(CheckpointException, match=r"app\.absent"):
        dcp.load({"app": {"step": 0, "absent": absent}}, storage_reader=Reader(ckpt))
    dcp.load(state := {"app": {"step": 0, "absent": absent}}, storage_reader=Reader(ckpt, skip="app.absent"))
    assert state["app"]["step"] == 1


def test_a_new_run_is_an_error_that_can_be_asked_about(ckpt):
    assert not ckpt.has_checkpoint()
    with pytest.raises(CheckpointException, match="has_checkpoint"):
        dcp.load({"step": 0}, storage_reader=Reader(ckpt))
    dcp.save({"step": 1}, storage_writer=Writer(ckpt, 1))
    assert ckpt.has_checkpoint()


def test_what_cannot_work_names_the_way_that_does(site, ckpt):
    class Halving(dcp.DefaultSavePlanner):
        def transform_object(self, write_item, value):
            return value.half()

    with pytest.raises(CheckpointException, match="save_dir"):
        dcp.save({"weights": torch.ones(3)}, storage_writer=Writer(ckpt, 1), planner=Halving())
    with pytest.raises(CheckpointException, match="skip="):
        dcp.load(
            {"a": 1}, storage_reader=Reader(ckpt), planner=dcp.DefaultLoadPlanner(allow_partial_load=True)
        )
    dcp.save({"step": 1}, storage_writer=(used := Writer(ckpt, 1)))
    with pytest.raises(tierctl.UsageError, match="one for each save"):
        dcp.async_save({"step": 2}, storage_writer=used)


def test_plain_tensors_stay_each_ranks_own_unless_they_are_called_replicated(site):
    node_policy(site, host={}, lustre={})
    program = """
        import torch.distributed.checkpoint as dcp
        from tierctl.integrations.dcp import Reader, Writer

        with tierctl.Checkpointer(policy) as ckpt:
            state = {"model": {"a": torch.ones(250_000), "b": torch.ones(250_000)}, "rng": torch.tensor(rank)}
            dcp.async_save(state, storage_writer=Writer(ckpt, 1, replicated="model")).result()
            state = {"model": {"a": torch.zeros(250_000), "b": torch.zeros(250_000)}, "rng": torch.tensor(-1)}
            dcp.load(state, storage_reader=Reader(ckpt))
        result = int(state["rng"]), all(tensor.all() for tensor in state["model"].values())
    """
    assert results_of(site, "ab", program) == [(0, True), (1, True)]
    assert site.json("ls")[0]["bytes"] < 2_100_000


def test_replicated_buffers_may_differ_and_rank_0s_go_to_another_world_size(site):
    node_policy(site, host={}, lustre={})
    program = """
        import torch.distributed.checkpoint as dcp
        from tierctl.integrations.dcp import Reader, Writer

        model = nn.BatchNorm1d(2)
        optim = torch.optim.SGD(model.parameters())
        with tierctl.Checkpointer(policy) as ckpt:
            if size == 2:
                model.running_mean.fill_(7 + rank)
                dcp.save({"model": model}, storage_writer=Writer(ckpt, 1, replicated="model"))
                model.running_mean.zero_()
            dcp.load({"model": model}, storage_reader=Reader(ckpt))
        result = int(model.running_mean[0])
    """
    outcomes = outcomes_of(site, "ab", program)
    assert [(each.result, each.warnings) for each in outcomes] == [(7, []), (8, [])]
    assert results_of(site, "a", program) == [7]
