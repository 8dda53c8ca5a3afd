"""The Hugging Face TieredTrainer: what it saves, and that a resumed run is bit-equal."""

import pickle
import shutil
import signal
import subprocess
import sys
from functools import partial

import pytest
import torch
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    EarlyStoppingCallback,
    Seq2SeqTrainer,
    Seq2SeqTrainingArguments,
    TrainerCallback,
)

import tierctl
from support import forking
from support.huggingface import At, Crash, crash_at, new_model, new_trainer, outcome, signal_at, trained
from support.ranks import results_of
from support.torchrun import EXAMPLES
from support.training import assert_same
from support.waiting import wait_for
from tierctl.integrations.huggingface import TieredTrainer

BEST = {"metric": "eval_score", "mode": "max"}
LOAD_BEST = {
    "load_best_model_at_end": True,
    "metric_for_best_model": "score",
    "eval_steps": 1,
    "save_steps": 2,
}


@pytest.fixture
def out(site):
    return site.folder / "output"


def crash(out, policy, step, *callbacks, resume=None, **settings):
    with pytest.raises(Crash):
        trained(out, policy, crash_at(step), *callbacks, resume=resume, **settings)


def metrics_of(site):
    return {checkpoint["step"]: checkpoint["metrics"] for checkpoint in site.json("ls")}


def assert_has_weights_of(trainer, policy, step):
    saved = tierctl.load(policy, step, "model")["model"]
    assert_same(dict(trainer.model.state_dict()), dict(saved))


@pytest.mark.parametrize("snapshot", ["eager", "lazy"])
def test_it_resumes_bit_equal_within_an_epoch_and_at_its_end(site, out, snapshot):
    settings = {"eval_strategy": "epoch", "lr_scheduler_type": "cosine"}
    control = outcome(trained(out, **settings))
    policy = site.policy({"every": "2 steps", "snapshot": snapshot}, host={}, lustre={})
    crash(out, policy, 4, **settings)
    crash(out, policy, 6, resume=True, **settings)
    site.wipe("host")
    trainer = trained(out, policy, **settings)
    assert (trainer.restored.step, trainer.restored.tier) == (4, "lustre")
    assert_same(outcome(trainer), control)
    assert [entry["step"] for entry in trainer.state.log_history if "eval_loss" in entry] == [4, 8, 10]
    assert not list(out.iterdir())


def test_a_finished_run_trains_no_further_and_is_not_overwritten(site, out, caplog):
    policy = site.policy(lustre={})
    first, again = outcome(trained(out, policy, resume=True)), trained(out, policy)
    assert_same(outcome(again), first)
    assert "already at its last step" in caplog.text
    with pytest.raises(tierctl.Refused, match="already at step 10"):
        trained(out, policy, resume=False)
    assert site.steps("lustre") == [10]


def test_trainer_and_policy_both_ask_for_saves_and_one_can_be_gone_back_to(site, out, caplog):
    told = []

    class Listener(TrainerCallback):
        def on_save(self, args, state, control, **_):
            told.append(state.global_step)

    policy = site.policy({"every": "3 steps"}, lustre={})
    first = trained(out, policy, Listener(), save_steps=4, save_total_limit=1, logging_steps=3)
    assert site.steps("lustre") == told == [3, 4, 6, 8, 9, 10]
    assert "save_total_limit has no effect" in caplog.text
    assert metrics_of(site)[3] == {"epoch": 0.75, "loss": first.state.log_history[0]["loss"]}
    again = trained(out, policy, resume=3, save_steps=4)
    assert again.restored.step == 3
    assert_same(outcome(again), outcome(first))


def test_a_damaged_latest_falls_back_to_the_one_before_with_its_position(site, out):
    policy = site.policy(lustre={})
    crash(out, policy, 7, save_steps=3)
    site.flip("lustre", 6, at=5000)
    trainer = trained(out, policy, save_steps=3)
    assert trainer.restored.step == 3
    assert_same(outcome(trainer), outcome(trained(out)))


def test_a_folder_of_the_plain_trainer_is_used_until_the_run_has_its_own(site, out):
    control = outcome(trained(out / "control"))
    crash(out, None, 4, save_steps=3)
    policy = site.policy(lustre={})
    crash(out, policy, 8, resume=True, save_steps=3)
    assert site.steps("lustre") == [6]
    trainer = trained(out, policy, resume=out / "checkpoint-3", save_steps=3)
    assert trainer.restored.step == 6
    assert_same(outcome(trainer), control)


def test_nothing_is_unpickled_and_callbacks_and_scaler_come_back(site, out, monkeypatch):
    def start(*callbacks, scale):
        settings = LOAD_BEST | {"restore_callback_states_from_checkpoint": True, "scores": {1: 1}}
        trainer = new_trainer(out, policy, EarlyStoppingCallback(4), *callbacks, **settings)
        trainer.accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=scale)
        return trainer

    policy = site.policy(lustre={})
    with pytest.raises(Crash):
        start(crash_at(5), scale=8.0).train()
    for module, name in ((torch, "load"), (pickle, "load"), (pickle, "loads")):
        monkeypatch.delattr(module, name)
    trainer = start(scale=2.0)
    trainer.train()
    assert (trainer.restored.step, trainer.state.global_step) == (4, 5)
    assert trainer.accelerator.scaler.get_scale() == 8


def test_an_evaluation_between_saves_is_saved_if_a_rule_would_keep_it(site, out):
    policy = site.policy(nvme={}, lustre={"keep": {"best": BEST | {"count": 2}}})
    settings = {"eval_steps": 1, "scores": {1: 5, 2: 6, 3: 1, 5: 2, 6: 7, 7: 5.5}}
    crash(out, policy, 5, **settings)
    trained(out, policy, **settings)
    assert site.steps("nvme") == [1, 2, 6, 10]
    assert site.steps("lustre") == [2, 6, 10]


def test_an_evaluation_after_a_save_goes_to_its_checkpoint(site, out):
    class Late(TrainerCallback):
        def on_save(self, args, state, control, **_):
            if state.global_step < 10:
                trainer.evaluate()

    policy = site.policy(lustre={"keep": {"best": BEST}})
    trainer = new_trainer(out, policy, Late(), save_steps=3, scores={3: 1, 6: 9, 9: 2, 10: 4})
    trainer.train()
    trainer.evaluate(trainer.train_dataset)
    assert "eval_score" not in metrics_of(site)[10]
    trainer.evaluate()
    assert {step: metrics["eval_score"] for step, metrics in metrics_of(site).items()} == {6: 9, 10: 4}


def test_the_best_is_loaded_after_a_restart_from_the_last_tier(site, out):
    keep = {"keep": {"last": 1, "best": BEST}}
    policy, settings = site.policy(host={}, lustre=keep), LOAD_BEST | {"scores": {1: 1, 3: 9, 7: 2}}
    crash(out, policy, 7, **settings)
    site.wipe("host")
    for _ in range(2):
        trainer = trained(out, policy, **settings)
        assert (trainer.state.best_global_step, trainer.state.best_metric) == (3, 9)
        assert_has_weights_of(trainer, policy, 3)
        assert site.steps("lustre") == [3, 10]
    assert trainer.restored.step == 10
    assert_has_weights_of(trained(out, eval_steps=1), policy, "latest")


def test_the_best_that_is_left_is_loaded_if_the_best_is_gone(site, out, caplog):
    policy, settings = site.policy(lustre={}), LOAD_BEST | {"scores": {3: 9, 8: 2}}
    crash(out, policy, 7, **settings)
    site.cli("rm", "3")
    trainer = trained(out, policy, **settings)
    assert "step 3, the best, is on no tier" in caplog.text
    assert_has_weights_of(trainer, policy, 8)


def test_a_best_on_an_unreachable_tier_is_an_error(site, out):
    policy = site.policy(
        nvme={"keep": {"last": 1}},
        lustre={},
        archive={"faulty": True, "timeout": "3s", "keep": {"best": BEST}},
    )
    trained(out, policy, **LOAD_BEST, scores={3: 9})
    site.wipe("lustre")
    with site.fault("archive", "Unreachable"), pytest.raises(tierctl.Unreachable, match="archive"):
        trained(out, policy, **LOAD_BEST)


@pytest.mark.parametrize(
    "lustre",
    [
        {"keep": {"last": 9}},
        {"every": "1h"},
        {"keep": {"best": BEST | {"mode": "min"}}},
        {"promote": "manual"},
    ],
)
def test_a_policy_that_may_delete_the_best_is_refused(site, out, lustre):
    with pytest.raises(tierctl.PolicyError, match="metric: eval_score, mode: max"):
        new_trainer(out, site.policy(host={"keep": {"best": BEST}}, lustre=lustre), **LOAD_BEST)


@pytest.mark.parametrize(
    ("save", "number", "step", "settings"),
    [
        ({"on_signal": "SIGUSR1"}, signal.SIGUSR1, 4, {"eval_strategy": "epoch"}),
        ({}, signal.SIGTERM, 6, {"eval_strategy": "epoch", "enable_jit_checkpoint": True}),
        ({"on_signal": "SIGUSR1"}, signal.SIGUSR1, 3, LOAD_BEST | {"scores": {1: 1, 10: 2}}),
    ],
)
def test_a_signal_saves_at_the_end_of_the_step_and_stops(site, out, save, number, step, settings):
    handler, policy = signal.getsignal(number), site.policy(save, host={}, lustre={})
    stopped = trained(out, policy, signal_at(step, number), **settings)
    assert stopped.preempted and stopped.state.global_step == site.steps("lustre")[-1] == step
    assert_has_weights_of(stopped, policy, step)
    assert signal.getsignal(number) == handler and not list(out.iterdir())
    trainer = trained(out, policy, **settings)
    assert not trainer.preempted
    assert_same(outcome(trainer), outcome(trained(out, **settings | {"enable_jit_checkpoint": False})))


def test_of_a_peft_model_only_the_adapter_is_saved(site, out):
    import peft

    def model():
        return peft.get_peft_model(
            new_model(), peft.LoraConfig(r=2, fan_in_fan_out=True, task_type="CAUSAL_LM")
        )

    policy, settings = site.policy(lustre={}), LOAD_BEST | {"scores": {7: 1}}
    crash(out, policy, 4, model=model(), **settings)
    trainer = trained(out, policy, model=model(), **settings)
    control = trained(out, model=model(), **settings | {"save_steps": 1})
    assert_same(outcome(trainer), outcome(control))
    saved = tierctl.load(policy)
    assert "model" not in saved and ["lora" in name for name in saved["adapter"]] == [True, True]


@pytest.mark.parametrize("config_is_found", [(True, True), (True, False), (False, True)])
def test_the_frozen_embeddings_of_a_resized_peft_model_are_restored_if_they_were_saved(
    site, out, config_is_found
):
    import peft

    new_model().save_pretrained(site.folder / "base")

    def model(seed, finds_config):
        torch.manual_seed(seed)
        base = type(new_model()).from_pretrained(site.folder / "base")
        torch.manual_seed(seed)
        base.resize_token_embeddings(base.config.vocab_size + 3, mean_resizing=False)
        if not finds_config:
            base.config.name_or_path = ""
        return peft.get_peft_model(base, peft.LoraConfig(r=2, fan_in_fan_out=True, task_type="CAUSAL_LM"))

    policy = site.policy(lustre={})
    first, second = map(model, (0, 1), config_is_found)
    crash(out, policy, 4, model=first, save_steps=3)
    assert trained(out, policy, model=second).restored.step == 3
    are_equal = torch.equal(*(each.get_input_embeddings().weight for each in (first, second)))
    assert are_equal == config_is_found[0]


def test_a_frozen_adapter_and_running_statistics_are_saved_too(site, out):
    import peft

    def model():
        base, config = new_model(), peft.LoraConfig(r=2, fan_in_fan_out=True, task_type="CAUSAL_LM")
        base.transformer.ln_f = torch.nn.BatchNorm1d(8)
        tuned = peft.get_peft_model(base, config)
        tuned.add_adapter("average", config)
        return tuned

    class Average(TrainerCallback):
        def on_optimizer_step(self, *_, model, **__):
            weights = dict(model.named_parameters())
            for name in (name for name in weights if ".average." in name):
                weights[name].data.lerp_(weights[name.replace("average", "default")], 0.5)

    policy = site.policy(lustre={})
    crash(out, policy, 8, Average(), model=model(), save_steps=3)
    trainer = trained(out, policy, Average(), model=model())
    assert_same(outcome(trainer), outcome(trained(out, None, Average(), model=model())))


def test_other_weights_give_the_checkpoint_no_score(site, out):
    trainer = trained(out, site.policy(lustre={}))
    trainer.model.load_state_dict(new_model().state_dict())
    trainer.evaluate()
    assert "eval_loss" not in metrics_of(site)[10]


def test_events_are_passed_on_and_tags_are_read_at_each_save(site, out):
    events, tags = [], {"team": "a"}
    kind = partial(TieredTrainer, on_event=events.append, tags=tags)
    trained(out, site.policy(lustre={}), At(7, lambda: tags.update(id="7")), kind=kind, save_steps=5)
    assert [entry["tags"] for entry in site.json("ls")] == [{"team": "a", "id": "7"}, {"team": "a"}]
    assert [event.step for event in events if event.action == "save"] == [5, 10]


def test_it_can_be_mixed_into_another_subclass(site, out, monkeypatch):
    class Mine(TieredTrainer, Seq2SeqTrainer):
        pass

    monkeypatch.setattr("support.huggingface.TrainingArguments", Seq2SeqTrainingArguments)
    trained(out, site.policy(lustre={}), kind=Mine, eval_steps=5, scores={10: 3})
    assert metrics_of(site)[10]["eval_score"] == 3


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"fsdp_plugin_args": {"fsdp_version": 1}}, "FSDP1.*save_dir"),
        ({"push_to_hub": True}, 'hub_strategy="end".*save_dir'),
        ({"save_only_model": True}, "save_only_model.*tierctl export"),
        ({"auto_find_batch_size": True}, "auto_find_batch_size"),
    ],
)
def test_what_cannot_work_is_refused_at_set_up(site, out, monkeypatch, changes, message):
    monkeypatch.setattr(TieredTrainer, "init_hf_repo", lambda self: pytest.fail("it would ask the hub"))
    arguments = new_trainer(out).args
    vars(arguments).update(changes)
    with pytest.raises(tierctl.UsageError, match=message):
        TieredTrainer(new_model(), arguments, tierctl_policy=site.policy(lustre={}))


def test_searches_and_loggers_that_upload_folders_are_refused(site, out):
    class MLflowCallback(TrainerCallback):
        _log_artifacts = True

    trainer = new_trainer(out, site.policy(lustre={}), MLflowCallback())
    for search in (trainer.hyperparameter_search, partial(trainer.train, trial={"learning_rate": 1})):
        with pytest.raises(tierctl.UsageError, match="hyperparameter search"):
            search()
    with pytest.raises(tierctl.UsageError, match="HF_MLFLOW_LOG_ARTIFACTS"):
        trainer.train()
    assert trainer.state.global_step == 0


TWO_RANKS = """
    import os, signal
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1")
    from support.huggingface import outcome, signal_at, trained
    from support.training import assert_same

    settings |= {"ranks": 2, "ddp_backend": "gloo", "scores": {2: 1, 9: 2}}
    control = trained(out, **settings | {"save_steps": 1})
    stopped = trained(out, policy, *[signal_at(3, signal.SIGUSR1)] * rank, **settings)
    trainer = trained(out, policy, **settings)
    assert_same(outcome(trainer), outcome(control))
    result = type(trainer.model_wrapped).__name__, stopped.preempted, trainer.restored.step
"""


def test_two_ranks_stop_together_resume_bit_equal_and_load_the_best(site, out):
    policy = site.policy({"on_signal": "SIGUSR1"}, host={}, lustre={"keep": {"best": BEST}})
    first, second = results_of(site, "aa", TWO_RANKS, out=out, settings=LOAD_BEST)
    assert first == second and first[:2] == ("DistributedDataParallel", True) and 3 <= first[2] < 9
    assert site.steps("lustre") == [9, 10]
    alone = trained(out, policy, max_steps=11)
    assert (alone.restored.step, alone.state.global_step) == (10, 11)


def logits_of(name):
    model, report = AutoModelForCausalLM.from_pretrained(name, output_loading_info=True)
    assert not report["missing_keys"]
    return model(torch.arange(100, 132)[None]).logits


@pytest.mark.long
@pytest.mark.timeout(600)
def test_the_example_is_killed_resumes_bit_equal_from_s3_and_is_exported(site, s3, out):
    options = ["--steps=6", "--eval-steps=2", "--batch-size=1", "--length=32", f"--output={out}"]
    command = [sys.executable, "-u", EXAMPLES / "hf_trainer.py", *options]

    def lines_of(*arguments):
        done = forking.run([*command, *arguments], torch=True, timeout=300)
        assert done.returncode == 0, done.stderr
        return done.stdout.splitlines()

    control = lines_of()

    last = {"keep": {"last": 1}}
    archive = s3.tier(**last)
    policy = site.policy({"every": "3 steps"}, host={}, nvme=last, archive=archive)
    with subprocess.Popen([*command, policy], stdout=subprocess.PIPE) as job:
        wait_for(lambda: site.steps("host") or job.poll() is not None, "the first save", timeout=300)
        job.kill()
    assert job.returncode == -signal.SIGKILL
    wait_for(lambda: not site.processes(), "the mover to upload a gigabyte", timeout=300)
    site.wipe("host", "nvme")

    # A second upload of a gigabyte would prove nothing more.
    site.policy({"every": "3 steps"}, host={}, nvme=last, archive=archive | {"promote": "manual"})
    *_, resumed, weights = lines_of(policy)
    assert resumed == "resumed step 3 from archive"
    assert weights == control[-1] and weights.startswith("weights ")
    site.wait_for_processes()

    release = site.folder / "release"
    site.cli("export", "--max-shard-size", "200MB", "--to", release)
    assert AutoTokenizer.from_pretrained(release)("Hello")["input_ids"] == [15496]
    assert len(list(release.glob("*.safetensors"))) > 1
    assert torch.equal(logits_of(release), logits_of(out))
    assert not torch.equal(logits_of(release), logits_of("distilbert/distilgpt2"))
    shutil.rmtree(release)
    shutil.rmtree(out)
