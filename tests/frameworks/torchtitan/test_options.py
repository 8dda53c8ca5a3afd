"""Each option of torchtitan's checkpointer is honoured, or refused with the remedy."""

import pytest

from support.commands import listed
from support.frameworks import outcomes_on, results_on, two_tiers

pytestmark = [pytest.mark.long, pytest.mark.timeout(900)]


def test_the_options_that_ask_for_saves_add_to_the_policy(site):
    two_tiers(site, every="5 steps")
    program = """
        from frameworks.torchtitan.job import *
        from glob import glob
        from torchtitan.config import Function

        def check_that_the_save_has_waited(step, engine):
            is_stored = bool(glob(f"{shared}/run/step-{step:08d}-*/manifest.json"))
            assert is_stored == (step in (1, 4, 5, 7)), step

        options = {"interval": 4, "enable_first_step_checkpoint": True, "async_mode": "disabled"}
        options["purge_exempt"] = Function.Config(fn=lambda step: step == 4)
        trained(new_config(policy, steps=7, keep_latest_k=0, **options), check_that_the_save_has_waited)
        engine = trained(new_config(policy, steps=10, load_step=4, load_only=True, **options))
        result = restored_by(engine), engine.num_completed_steps
        with pytest.raises(tierctl.NotFound):
            trained(new_config(policy, load_step=2))
    """
    assert results_on(site, "ab", program, shared=site.root("lustre")) == [((4, "lustre"), 10)] * 2
    assert {entry["step"]: entry["pins"] for entry in site.json("ls")} == {
        1: [],
        4: ["exempt-4"],
        5: [],
        7: [],
    }
    assert not (site.folder / "output/checkpoint").exists()


def test_the_manager_passes_on_events_and_tags(site):
    two_tiers(site)
    program = """
        from frameworks.torchtitan.job import *

        with pytest.raises(tierctl.UsageError, match="must be text"):
            new_config(policy, tags={"epoch": 1})
        events, tags = [], {}
        config = new_config(policy, steps=4, on_event=events.append, tags=tags)
        trained(config, lambda step, engine: tags.update(after=str(step)))
        result = [event.step for event in events if event.action == "save"]
    """
    assert results_on(site, "a", program) == [[3, 4]]
    assert site.json("show", 4)["tags"] == {"after": "3"}


def test_a_run_moves_from_torchtitans_folder_to_the_tiers_and_ends_with_its_model_there(site):
    two_tiers(site)
    program = """
        from frameworks.torchtitan.job import *
        from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

        def plain(steps, folder):
            config = new_config(policy, steps)
            config.checkpointer = CheckpointManager.Config(folder=folder, last_save_model_only=False)
            return trained(config)

        expected = whole_state(plain(4, "uninterrupted"))
        plain(2, "checkpoint")
        engine = trained(new_config(policy, 4, seed=1, last_save_model_only=True, export_dtype="bfloat16"))
        assert_same(whole_state(engine), expected)

        dcp_to_torch_save(f"{output_of(policy)}/checkpoint/step-4", file := f"{output_of(policy)}/{rank}.pt")
        exported = {name: weights.bfloat16() for name, weights in expected["weights"].items()}
        assert_same(dict(sorted(torch.load(file).items())), dict(sorted(exported.items())))

        plain(5, "later")
        assert_same(whole_state(trained(new_config(policy, 4, seed=1, folder="later"))), expected)
    """
    first, second = outcomes_on(site, "ab", program)
    assert (first.error, second.error) == (None, None), first.traceback + second.traceback
    assert [text for text in first.warnings if "step 4 was restored" in text and "later has step 5" in text]
    assert sorted(listed(site)) == [3, 4]


def test_a_new_run_starts_from_an_initial_checkpoint_of_either_kind_and_then_resumes_its_own(site):
    two_tiers(site, "base").rename(site.folder / "base.yaml")
    two_tiers(site)
    program = """
        from frameworks.torchtitan.job import *

        def started(steps=0, **options):
            return whole_state(trained(new_config(policy, steps, seed=1, ema=True, **options)))

        base = whole_state(trained(new_config(f"{folder}/base.yaml", 3, ema=True, folder="base",
                                              last_save_model_only=True)))
        for path in ("base.yaml", "lustre/base", "output/base/step-3"):
            start = started(initial_load_path=f"{folder}/{path}")
            assert_same(start["weights"], base["weights"])
            averages = {name: state["ema_params"]["decay_0p5"] for name, state in start["averages"].items()}
            assert_same(averages, base["weights"])
            assert start["step"] == 0 and not any(start["moments"].values())

        options = {"initial_load_path": f"{folder}/base.yaml"}
        assert_same(started(3, initial_load_model_only=False, **options), base)
        tuned = started(2, **options)
        assert_same(started(2, **options), tuned)
        with pytest.raises(tierctl.Mismatch, match="layers.1"):
            started(layers=2)
    """
    results_on(site, "ab", program, folder=site.folder)
    assert list(listed(site)) == [2]


def test_the_final_model_in_hugging_faces_format_starts_another_run(site):
    two_tiers(site, "base").rename(site.folder / "base.yaml")
    two_tiers(site)
    program = """
        from frameworks.torchtitan.job import *

        options = {"folder": "base", "last_save_model_only": True, "last_save_in_hf": True}
        base = whole_state(trained(new_config(f"{folder}/base.yaml", 1, **options)))
        options = {"initial_load_path": f"{folder}/output/base/step-1", "initial_load_in_hf": True}
        start = whole_state(trained(new_config(policy, 0, seed=1, **options)))
        assert_same(start["weights"], base["weights"])
    """
    results_on(site, "ab", program, folder=site.folder)
    assert list(site.folder.glob("output/base/step-1/*.safetensors"))


def test_a_seed_checkpoint_goes_to_torchtitans_folder_and_starts_the_run(site):
    two_tiers(site)
    program = """
        from frameworks.torchtitan.job import *

        config = new_config(policy, last_save_model_only=True)
        config.create_seed_checkpoint = True
        seeder = config.build()
        seeder.engine.save_checkpoint(last_step=True)
        seeder.close()
        started = trained(new_config(policy, steps=0, seed=1))
        assert_same(whole_state(started)["weights"], whole_state(seeder.engine)["weights"])
    """
    results_on(site, "a", program)
    assert not site.steps("lustre")


def test_options_that_conflict_with_the_policy_or_the_release_are_refused(site):
    site.policy({"snapshot": "eager"}, host={}, lustre={"keep": {"last": 3}})
    program = """
        from frameworks.torchtitan.job import *
        from tierctl.engine.integrations.torchtitan import options

        def refused(pattern, error=tierctl.UsageError, **settings):
            with pytest.raises(error, match=pattern):
                new_config(policy, **settings).build()

        refused('give tier "lustre" "keep: {last: 5}", or set keep_latest_k=None', keep_latest_k=5)
        refused('remove the keep of tier "lustre"', keep_latest_k=0)
        refused('lazy snapshots, but the policy has "snapshot: eager"', async_mode="async_with_pinned_mem")
        refused('async_mode is "fast"', async_mode="fast")
        refused("at least 1 step", ValueError, interval=0)
        refused("shouldn't be in exclude_from_loading", ValueError, exclude_from_loading=["model"])
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(options, "_HONOURED", options._HONOURED - {"load_only"})
            refused("does not know checkpointer.load_only", load_only=True)
            patch.delattr(CheckpointManager, "_save_last_step")
            refused("no attribute _save_last_step.*torchtitan 0.4.0", tierctl.Unsupported)

        engine = trained(new_config(policy, steps=1, keep_latest_k=3, async_mode="async"))
        result = engine.checkpointer.ckpt.policy.save.snapshot
    """
    assert results_on(site, "a", program) == ["eager"]
    assert site.steps("lustre") == [1]
