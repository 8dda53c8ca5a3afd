"""A run that was begun with another tool moves to tierctl."""

import os
import shutil

import pytest
import torch

import tierctl
from support.ranks import outcomes_of, results_of
from support.sources import fresh_state, save_torch, trained_state
from support.training import assert_same, filled, frozen

pytestmark = pytest.mark.slow

WITH_DCP = """
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict

    state = parallel_state(kind, width=160)
    train_on(state, range(1, 4))
    model, optim = get_state_dict(state["model"], state["optim"])
    app = {"model": model, "optim": optim, "sched": state["sched"].state_dict()}
    dcp.save({"app": app}, checkpoint_id=old)
    result = gathered(state)
"""
WITH_TIERCTL = """
    state = parallel_state(kind, seed=1, width=160) | {"rng": tierctl.RNG()}
    with tierctl.Checkpointer(policy) as ckpt:
        restored = ckpt.restore(state, source=old)
        result = restored, gathered({key: state[key] for key in ("model", "optim", "sched")})
        train_on(state, [restored.step + 1])
        ckpt.save(restored.step + 1, state)
"""


def by_key(value):
    """Sorts nested dicts, since DCP does not keep their order."""
    return {key: by_key(value[key]) for key in sorted(value)} if isinstance(value, dict) else value


def test_a_dcp_run_on_two_ranks_moves_to_three_and_is_requeued_without_its_source(site):
    site.policy(lustre={"keep": {"last": 1}})
    old = str(site.folder / "old/step-3")
    expected = results_of(site, "aa", WITH_DCP, kind="fsdp", old=old)[0]
    for restored, state in results_of(site, "aab", WITH_TIERCTL, kind="fsdp", old=old):
        assert (restored.step, restored.missing) == (3, ["rng"])
        assert_same(by_key(state), by_key(expected))

    shutil.rmtree(old)
    for restored, _ in results_of(site, "aab", WITH_TIERCTL, kind="fsdp", old=old):
        assert (restored.step, restored.run, restored.missing) == (4, "run", [])
    assert site.steps("lustre") == [5]
    assert f"source:  {old}\n" in site.cli("show").stdout


@pytest.mark.long
@pytest.mark.parametrize(
    ("saved", "nodes", "live"), [("ddp", "aa", "fsdp"), ("fsdp+tp", "aaaa", "ddp"), ("fsdp", "aa", "plain")]
)
def test_dcp_moves_between_kinds_of_parallelism(site, saved, nodes, live):
    site.policy(lustre={})
    old = str(site.folder / "old")
    expected = results_of(site, nodes, WITH_DCP, kind=saved, old=old)[0]
    for _, state in results_of(site, "a" if live == "plain" else "aa", WITH_TIERCTL, kind=live, old=old):
        assert_same(by_key(state), by_key(expected))


def test_each_rank_reads_its_share_of_a_file_and_all_fail_for_a_truncated_one(site):
    site.policy(lustre={})
    program = """
        from tierctl.engine.state.sources.files import LocalFiles

        def counting(self, name, ranges, read=LocalFiles._read):
            sizes.extend(len(into) for _, into in ranges)
            return read(self, name, ranges)

        LocalFiles._read, sizes, whole = counting, [], parallel_state("plain", width=512)
        train_on(whole, [1])
        if rank == 0:
            torch.save({key: value.state_dict() for key, value in whole.items()}, old)
        dist.barrier()
        with tierctl.Checkpointer(policy) as ckpt:
            for kind in ("zero", "fsdp"):
                sizes.clear()
                ckpt.restore(state := parallel_state(kind, seed=1, width=512), source=old)
                assert_same(gathered(state["model"]), gathered(whole["model"]))
            assert_same(gathered(state), gathered(whole))
            result = sum(sizes) / os.path.getsize(old)
            dist.barrier()
            if rank == 0:
                os.truncate(old, 1 << 20)
            dist.barrier()
            ckpt.restore(state, source=old)
    """
    for outcome in outcomes_of(site, "aa", program, old=str(site.folder / "a.pt")):
        assert isinstance(outcome.error, tierctl.Corrupt), outcome.traceback
        assert "a.pt is truncated" in str(outcome.error) and 0.49 < outcome.result < 0.55


def test_show_names_another_run_and_no_source_for_a_run_without_one(site):
    with tierctl.Checkpointer(site.policy(run="base", lustre={})) as ckpt:
        ckpt.save(7, filled(7))
    base = site.json("show")
    assert base["source"] is None and "source:" not in site.cli("show").stdout
    for step in (8, 9):
        with tierctl.Checkpointer(site.policy(lustre={"keep": {"last": 1}})) as ckpt:
            ckpt.restore(state := filled(0), source=site.root("lustre") / "base")
            ckpt.save(step, state)
    assert site.json("show")["source"] == f'{site.root("lustre")}/base ({base["id"]} of the run "base")'


def test_a_sources_name_need_not_be_text_and_its_weights_can_still_diverge(site):
    path = site.folder / os.fsdecode(b"caf\xe9\n.pt")
    save_torch(frozen(trained_state())["model"], site.folder / "a.pt").rename(path)
    with tierctl.Checkpointer(site.policy(lustre={})) as ckpt:
        ckpt.restore(state := fresh_state("model"), source=path)
        state["model"][0].bias.data[0] = torch.nan
        ckpt.save(1, state)
    assert site.json("show")["diverged"] and "caf?\\n.pt" in site.cli("show").stdout


@pytest.mark.long
def test_each_stage_of_a_pipeline_takes_its_layers_and_none_may_be_left_over(site):
    site.policy(lustre={})
    old = str(site.folder / "old")
    expected = results_of(site, "a", WITH_DCP, kind="plain", old=old)[0]
    program = """
        def stage(names):
            layers = parallel_state("plain", seed=1, width=160)["model"]
            model = nn.ModuleDict({name: layers[int(name)] for name in names})
            return {"model": model, "optim": torch.optim.AdamW(model.parameters())}

        with tierctl.Checkpointer(policy) as ckpt:
            with pytest.raises(tierctl.Mismatch, match="model.3.weight"):
                ckpt.restore(stage(["0", "2"][rank]), source=old)
            ckpt.restore(state := stage(["0", "23"][rank]), source=old)
        result = gathered(state)
    """
    first, second = results_of(site, "aa", program, old=old)
    assert_same(first["model"] | second["model"], expected["model"])
    assert_same(by_key(second["optim"]["state"][0]), by_key(expected["optim"]["state"][2]))


@pytest.mark.long
def test_copies_of_a_tied_weight_that_differ_in_one_ranks_rows_fail_on_all(site):
    site.policy(lustre={})
    weight = torch.randn(100, 8)
    other = weight.index_fill(0, torch.tensor(70), 0)
    for name, head in (("equal.pt", weight.clone()), ("other.pt", other)):
        save_torch({"embed.weight": weight, "head.weight": head}, site.folder / name)
    program = """
        from torch.distributed.fsdp import fully_shard

        model = nn.Sequential()
        model.embed, model.head = nn.Embedding(100, 8), nn.Linear(8, 100, bias=False)
        model.head.weight = model.embed.weight
        fully_shard(model)
        before = model.head.weight.full_tensor().clone()
        with tierctl.Checkpointer(policy) as ckpt:
            with pytest.raises(tierctl.Mismatch, match="one tensor here"):
                ckpt.restore({"model": model}, source=f"{folder}/other.pt")
            assert torch.equal(model.head.weight.full_tensor(), before)
            ckpt.restore({"model": model}, source=f"{folder}/equal.pt")
        result = model.head.weight.full_tensor().detach()
    """
    assert all(torch.equal(each, weight) for each in results_of(site, "aa", program, folder=str(site.folder)))
