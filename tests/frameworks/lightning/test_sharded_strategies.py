"""TieredCheckpoint under ModelParallelStrategy and FSDPStrategy, on real ranks."""

import textwrap

import pytest
from safetensors.torch import load_file

from support.frameworks import assert_resumes_exactly, diverged_steps, results_on, two_tiers
from support.ranks import node_policy
from support.torchrun import EXAMPLES, crash_without_torchrun, without_torchrun
from support.training import assert_same

long = pytest.mark.long
pytestmark = pytest.mark.timeout(540)
BEST = {"metric": "val_loss", "mode": "min"}


def with_job(program):
    return "from frameworks.lightning.job import *\n" + textwrap.dedent(program)


def run(site, nodes, program, **variables):
    return results_on(site, nodes, with_job(program), folder=site.folder, **variables)


OTHER_KINDS = ("tp", "fsdp1", "fsdp1 sharded", "fsdp1 flat", "fsdp1 bf16", "fsdp1 by hand")


@pytest.mark.parametrize("kind", ["fsdp2", *(pytest.param(kind, marks=long) for kind in OTHER_KINDS)])
def test_a_run_that_is_killed_in_mid_epoch_resumes_bit_equal(site, kind):
    program = """
        tiered, found = TieredCheckpoint(policy), []
        note = LambdaCallback(on_train_start=lambda *_: found.append(tiered._io._checkpointer.restored))
        kill = after_each_step(lambda trainer: after_step(trainer.global_step))
        trainer = fit(kind, tiered, note, kill, seed=seed, ckpt_path="last", max_steps=6)
        result = found[0] and (found[0].step, found[0].tier), whole(trainer)
    """
    assert_resumes_exactly(site, with_job(program), kind=kind)


@long
@pytest.mark.parametrize(
    ("kind", "later_jobs"),
    [
        ("fsdp2", [("abc", "fsdp2"), ("a", "fsdp2"), ("ab", "tp"), ("ab", "ddp")]),
        ("fsdp1", [("abc", "fsdp1 flat"), ("a", "fsdp1"), ("ab", "fsdp1 sharded"), ("ab", "ddp")]),
    ],
)
def test_another_layout_and_the_whole_checkpoint_have_the_same_weights_and_moments(site, kind, later_jobs):
    two_tiers(site)
    program = """
        result = whole(fit(kind, TieredCheckpoint(policy), max_steps=3))
        if rank == 0:
            checkpoint = load_checkpoint(policy)
            Model().load_state_dict(checkpoint["state_dict"])
            assert_same(gathered(checkpoint["state_dict"]), result["weights"])
            [saved] = checkpoint["optimizer_states"]
            names = zip(saved["param_groups"][0]["params"], dict(Model().named_parameters()), strict=True)
            assert_same(gathered({name: saved["state"][key] for key, name in names}), result["optimizer"])
    """
    saved, other_rank = run(site, "ab", program, kind=kind)
    mean = "blocks.0.norm.running_mean"
    assert not saved["weights"][mean].equal(other_rank["weights"][mean])

    site.cli("export", "--key", "model", "--to", "exported")
    exported = load_file(site.folder / "exported/model.safetensors")
    assert len(exported) > 20
    assert_same(exported, {key: saved["weights"][key] for key in exported})

    program = """
        class Restored(Exception):
            pass

        def stop(trainer, _):
            raise Restored(trainer.global_step, trainer.optimizers[0].param_groups[0]["lr"], whole(trainer))

        with pytest.raises(Restored) as stopped:
            fit(kind, TieredCheckpoint(policy), LambdaCallback(on_train_start=stop), seed=1, ckpt_path="last")
        result = stopped.value.args
    """
    for nodes, later_kind in later_jobs:
        (step, rate, restored), *_ = run(site, nodes, program, kind=later_kind)
        assert (step, rate) == (3, pytest.approx(0.01 * 0.9**3))
        assert_same(restored, saved, later_kind)


@long
@pytest.mark.parametrize("kind", ["fsdp2", "fsdp1", "fsdp1 flat"])
def test_a_nan_in_one_ranks_shard_is_noticed_and_last_goes_back(site, kind):
    two_tiers(site)
    program = """
        def spoil(trainer):
            trainer.lightning_module.blocks[0].norm.running_var.fill_(float("inf"))  # No parameter.
            if trainer.global_step == 6 and rank == 1:
                local = (getattr(p, "_local_tensor", p.data) for p in trainer.optimizers[0].state)
                next(shard for shard in local if shard.numel()).view(-1)[0] = float("nan")

        fit(kind, TieredCheckpoint(policy, save_top_k=0), after_each_step(spoil), max_steps=6)
        result = []
        note = LambdaCallback(on_train_start=lambda trainer, _: result.append(trainer.global_step))
        fit(kind, TieredCheckpoint(policy), note, ckpt_path="last", max_steps=3)
    """
    assert run(site, "ab", program, kind=kind) == [[3], [3]]
    assert diverged_steps(site) == [6]


@long
@pytest.mark.parametrize("kind", ["fsdp2", "fsdp1 sharded"])
def test_a_preempted_run_on_the_nodes_own_disks_resumes_and_finds_its_best(site, kind):
    save = {"on_signal": "SIGTERM", "snapshot": "lazy"}
    node_policy(site, save, host={}, nvme={"keep": {"last": 1, "best": BEST}})
    program = """
        def tiered():
            return TieredCheckpoint(policy, monitor="val_loss")

        def output(trainer, model, **options):
            [metrics] = trainer.validate(model, loaders(kind)[1], verbose=False, **options)
            return metrics["output"]

        def preempt(trainer):
            if trainer.global_step == 6 and rank == 1:
                signal.raise_signal(signal.SIGTERM)

        with pytest.raises(SystemExit):
            fit(kind, tiered(), after_each_step(preempt), ckpt_path="last", max_epochs=3)
        with pytest.raises(tierctl.Refused, match="already at step"):
            fit(kind, tiered(), max_epochs=3)
        note = LambdaCallback(on_train_start=lambda trainer, _: result.append(trainer.global_step))
        result = []
        resumed = fit(kind, tiered(), note, seed=1, ckpt_path="last", max_epochs=3)
        assert_same(whole(resumed), whole(fit(kind, max_epochs=3)))

        best = fit(kind, max_epochs=2)
        expected = output(best, best.lightning_module)
        assert output(resumed, resumed.lightning_module) != expected
        assert output(resumed, resumed.lightning_module, ckpt_path="best") == expected
        assert output(new_trainer(kind, tiered()), new_model(kind, seed=2), ckpt_path="best") == expected
    """
    [step], _ = run(site, "ab", program, kind=kind)
    assert step in (7, 8)


@long
@pytest.mark.parametrize("kind", ["fsdp2", "fsdp1"])
def test_no_rank_gathers_and_each_stores_half(site, kind):
    two_tiers(site)
    program = """
        from support.collectives import Collectives

        class Watched(TieredCheckpoint):
            def _save(self, *arguments, **options):
                with sent:
                    super()._save(*arguments, **options)

        class Large:
            def setup(self, stage):
                self.head.extra = nn.Parameter(torch.rand(1000, 1000))

            def training_step(self, tokens):
                return self(tokens).sum() + self.head.extra.sum()

        sent = Collectives()
        fit(kind, Watched(policy), hooks=Large, max_steps=1)
        result = sent.dtypes
    """
    assert run(site, "ab", program, kind=kind) == [{"torch.uint8"}] * 2  # Those are pickled plain data.
    [copy] = site.copies("lustre")
    assert [round(part.stat().st_size / 1e6) for part in sorted(copy.glob("*.safetensors"))] == [6, 6]


@long
@pytest.mark.parametrize("kind", ["fsdp2", "fsdp1 sharded"])
def test_hooks_and_files_work_as_in_lightning(site, kind):
    two_tiers(site)
    program = """
        import yaml

        class WithoutBias:
            strict_loading, note = False, None

            def on_save_checkpoint(self, checkpoint):
                del checkpoint["state_dict"]["head.bias"]
                checkpoint["note"] = torch.tensor(rank + 5)

            def on_load_checkpoint(self, checkpoint):
                self.note = checkpoint["note"].item()

        saved = whole(fit(kind, TieredCheckpoint(policy), hooks=WithoutBias, max_steps=2))
        options = {"hooks": WithoutBias, "seed": 1, "ckpt_path": "last", "max_steps": 2}
        resumed = fit(kind, TieredCheckpoint(policy), **options)
        restored = whole(resumed)
        assert not restored["weights"].pop("head.bias").equal(saved["weights"].pop("head.bias"))
        assert_same(restored, saved)
        assert resumed.lightning_module.note == 5
        with pytest.raises(tierctl.Mismatch, match="head.bias"):
            fit(kind, TieredCheckpoint(policy), ckpt_path="last")
        with pytest.raises(tierctl.UsageError, match="TieredCheckpoint.save"):
            fit(kind, TieredCheckpoint(policy), fast_dev_run=True).save_checkpoint("tierctl://run/3")

        def tiered(run):
            return TieredCheckpoint(yaml.safe_load(open(policy)) | {"run": run})

        with_ddp = whole(fit("ddp", tiered("ddp"), max_steps=2))
        with pytest.raises(tierctl.Mismatch, match="a strategy that does not shard"):
            fit(kind, tiered("ddp"), ckpt_path="last")
        if rank == 0:
            torch.save(load_checkpoint(tiered("ddp").policy), folder / "x.ckpt")
        dist.barrier()
        moved = fit(kind, tiered("ddp"), ckpt_path=folder / "x.ckpt", max_steps=2)
        assert_same(whole(moved)["optimizer"], with_ddp["optimizer"])
    """
    run(site, "ab", program, kind=kind)


@long
@pytest.mark.parametrize(("kind", "other"), [("fsdp2", "fsdp1"), ("fsdp1", "fsdp2")])
def test_the_other_strategy_resumes_only_from_a_file(site, kind, other):
    two_tiers(site)
    program = """
        saved = whole(fit(kind, TieredCheckpoint(policy), max_steps=2))
        with pytest.raises(tierctl.Mismatch, match="optimizer"):
            fit(other, TieredCheckpoint(policy), ckpt_path="last", max_steps=2)
        if rank == 0:
            torch.save(load_checkpoint(policy), folder / "x.ckpt")
            loaded = Model.load_from_checkpoint("tierctl://run/2")
            assert_same(gathered(dict(loaded.state_dict())), saved["weights"])
        dist.barrier()
        moved = whole(fit(other, seed=1, ckpt_path=folder / "x.ckpt", max_steps=2))
        assert_same(moved["optimizer"], saved["optimizer"])
        assert_same(moved["weights"]["head.weight"], saved["weights"]["head.weight"])
    """
    run(site, "ab", program, kind=kind, other=other)


@long
def test_what_cannot_be_saved_rightly_is_refused(site):
    two_tiers(site)
    program = """
        def assert_refused(kind, hooks, message):
            with pytest.raises(tierctl.Unsupported, match=message):
                fit(kind, TieredCheckpoint(policy), hooks=hooks, max_steps=1, limit_val_batches=0)

        class KeepsAShard:
            def on_save_checkpoint(self, checkpoint):
                checkpoint["average"] = [checkpoint["state_dict"]["head.bias"]]

        class Drops:
            def on_save_checkpoint(self, checkpoint):
                del checkpoint["state_dict"]["head.bias"]

        class Renames:
            strict_loading = False

            def on_save_checkpoint(self, checkpoint):
                checkpoint["state_dict"]["bias"] = checkpoint["state_dict"].pop("head.bias")

        class HasBlockwiseState:
            def on_train_batch_end(self, *_):
                for state in self.trainer.optimizers[0].state.values():
                    state["absmax"] = torch.ones(1, 3)

        class IsTransposed:
            def setup(self, stage):
                self.head.extra = nn.Parameter(torch.rand(3, 4).T)

        class LosesAnAttribute:
            def on_train_batch_end(self, *_):
                del self.trainer.model._handle.flat_param._shapes

        assert_refused("fsdp2", KeepsAShard, "'average'. has a sharded tensor")
        assert_refused("fsdp1", KeepsAShard, "'average'. has a sharded tensor")
        assert_refused("fsdp2", Drops, "dropped head.bias .* strict_loading = False")
        assert_refused("fsdp1", Renames, "added bias")
        assert_refused("fsdp1", HasBlockwiseState, "absmax of .* does not have the parameter's shape")
        assert_refused("fsdp1", IsTransposed, "head.extra was not contiguous")
        assert_refused("fsdp1", LosesAnAttribute, "has no attribute _shapes")
        del TieredCheckpoint.__base__._save_last_checkpoint
        assert_refused("fsdp2", object, "has no attribute _save_last_checkpoint")
    """
    run(site, "ab", program)
    assert not site.copies("lustre")


@long
def test_the_example_resumes_after_a_kill(site, monkeypatch):
    def command(run):
        return script, site.policy(run=run, lustre={}), "--devices=2", "--epochs=3"

    script = site.folder / "as_under_torchrun.py"  # Without LOCAL_RANK, Lightning would start more ranks.
    script.write_text(
        "import os, runpy\nos.environ['LOCAL_RANK'] = os.environ['RANK']\n"
        f"runpy.run_path({str(EXAMPLES / 'lightning_sharded.py')!r}, run_name='__main__')"
    )
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    control = without_torchrun(site, "aa", *command("control"))
    crash_without_torchrun(site, "aa", *command("run"), at_step=24)
    resumed = without_torchrun(site, "aa", *command("run"))
    assert len({*control}) == 3 and 1 <= len(resumed) <= 2 and resumed == control[-len(resumed) :]


@long
@pytest.mark.parametrize("kind", ["fsdp2", "tp", "fsdp1", "fsdp1 sharded"])
def test_lightnings_own_checkpoint_is_resumed_after_an_import(site, kind):
    two_tiers(site)
    setting_up = """
        del Block.get_extra_state, Block.set_extra_state  # Lightning's FSDPStrategy cannot load them.
        Model.on_save_checkpoint = lambda _, checkpoint: checkpoint.update(data=folder)  # A Path.
    """
    program = """
        own = ModelCheckpoint(folder / "own", filename="last")
        fit("ddp" if kind == "fsdp1" else kind, own, max_epochs=1)  # On a CPU, FSDP1 crashes as it gathers.
        with torch.serialization.safe_globals([type(folder)]):
            result = whole(fit(kind, seed=1, ckpt_path=folder / "own/last.ckpt", max_epochs=2))
    """
    expected = run(site, "ab", setting_up + program, kind=kind)
    site.cli("import", site.folder / "own/last.ckpt", "--step", 5, "--settle", 0)
    program = """
        result = whole(fit(kind, TieredCheckpoint(policy), seed=1, ckpt_path="last", max_epochs=2))
    """
    assert_same(run(site, "ab", setting_up + program, kind=kind), expected)
    assert site.steps("lustre")[:2] == [5, 6]
