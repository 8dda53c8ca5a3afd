"""TieredTrainer resumes from a plain Trainer's checkpoint that was imported into the run."""

import copy
import os
import shutil

import pytest
import torch
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    EarlyStoppingCallback,
    GPT2LMHeadModel,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

import tierctl
from support.huggingface import (
    Crash,
    crash_at,
    logits,
    new_mixtral,
    new_model,
    new_trainer,
    opened,
    outcome,
    trained,
    with_lora,
)
from support.manual import code_of, type_in
from support.ranks import results_of
from support.training import assert_same

pytestmark = pytest.mark.slow


@pytest.fixture
def out(site):
    return site.folder / "out"


def imported(site, out, *steps):
    """Imports the Trainer's folders of these steps, and then deletes all of them."""
    site.cli("import", *(out / f"checkpoint-{step}" for step in steps), "--settle", 0)
    shutil.rmtree(out)


def spoilt(model):
    """Changes every trainable weight, so that a resume must load them all."""
    for parameter in model.parameters():
        parameter.data += parameter.requires_grad
    return model


MODELS = {
    "tied": new_model,
    "renamed": new_mixtral,
    "lora": lambda: with_lora(new_model(), "mine", modules_to_save=["ln_f"], lora_dropout=0.1),
}


@pytest.mark.parametrize(("kind", "step"), [("tied", 3), ("tied", 4), ("renamed", 3), ("lora", 3)])
def test_it_continues_bit_equal_and_a_requeue_prefers_its_own_checkpoint(site, out, kind, step):
    new, policy = MODELS[kind], site.policy(host={}, lustre={})
    control = outcome(trained(out, model=new(), save_steps=step))
    (out / f"checkpoint-{step}/training_args.bin").write_bytes(b"never opened")
    imported(site, out, step)
    trainer = new_trainer(out, policy, crash_at(9), model=spoilt(new()), save_steps=step)
    with pytest.raises(Crash):
        trainer.train(True)
    assert trainer.restored.step == step
    trainer = trained(out, policy, model=spoilt(new()))
    assert trainer.restored.step == 2 * step
    assert_same(outcome(trainer), control)


def test_a_damaged_checkpoint_falls_back_to_the_import_and_the_original_folder_is_not_used(site, out):
    policy, control = site.policy(lustre={}), outcome(trained(out, save_steps=3))
    site.cli("import", out / "checkpoint-3", "--settle", 0)
    with pytest.raises(tierctl.Refused, match="already at step 3"):
        trained(out, policy, resume=False)
    assert trained(out, policy, resume=True).restored.step == 3
    site.flip("lustre", 10, at=5000)
    trainer = trained(out, policy)
    assert trainer.restored.step == 3
    assert_same(outcome(trainer), control)


def test_callbacks_scores_and_the_best_weights_come_from_the_imports(site, out):
    settings = {"load_best_model_at_end": True, "metric_for_best_model": "score", "scores": {2: 5, 4: 1}}
    settings |= {"eval_steps": 2, "save_steps": 2, "restore_callback_states_from_checkpoint": True}
    policy, control = site.policy(lustre={}), trained(out, None, EarlyStoppingCallback(3), **settings)
    imported(site, out, 2, 4)
    trainer = trained(out, policy, EarlyStoppingCallback(3), **settings)
    assert (trainer.state.global_step, trainer.state.best_global_step, trainer.state.best_metric) == (8, 2, 5)
    assert_same(outcome(trainer), outcome(control))
    assert site.json("show", 4)["metrics"]["eval_score"] == 1


class Forbidden:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize(
    ("name", "content", "error", "words"),
    [
        ("optimizer.pt", None, tierctl.Mismatch, "no optimizer.pt.*save_only_model"),
        ("trainer_state.json", None, tierctl.Mismatch, "not a Trainer's checkpoint"),
        ("model.safetensors", None, tierctl.Mismatch, "no model.safetensors"),
        ("model.safetensors", b"", tierctl.Corrupt, ": model.safetensors is empty"),
        ("scheduler.pt", Forbidden(), tierctl.Refused, ": scheduler.pt is a pickle that names .*mkdir"),
        ("rng_state.pth", Forbidden(), tierctl.Refused, ": rng_state.pth is a pickle that names .*mkdir"),
        ("global_step2", b"", tierctl.Unsupported, "DeepSpeed"),
    ],
)
def test_an_import_that_cannot_be_resumed_is_an_error(site, out, monkeypatch, name, content, error, words):
    monkeypatch.chdir(site.folder)
    policy, path = site.policy(lustre={}), out / "checkpoint-2" / name
    trained(out, save_steps=2, max_steps=2)
    if content is None:
        path.unlink()
    elif isinstance(content, bytes):
        path.write_bytes(content)
    else:
        torch.save(content, path)
    imported(site, out, 2)
    with pytest.raises(error, match=f"the imported step 2 cannot be loaded.*{words}"):
        trained(out, policy)
    assert site.steps("lustre") == [2] and not os.path.exists("ran")


def test_the_weights_of_another_model_are_an_error(site, out):
    policy = site.policy(lustre={})
    trained(out, save_steps=2, max_steps=2)
    imported(site, out, 2)
    deeper, wider = (copy.deepcopy(new_model().config) for _ in range(2))
    deeper.n_layer, wider.vocab_size = 2, 40
    for model, words in [
        (GPT2LMHeadModel(deeper), "it lacks transformer.h.1"),
        (GPT2LMHeadModel(wider), "other shapes .* transformer.wte.weight"),
        (with_lora(new_model()), "no adapter_model.safetensors"),
    ]:
        with pytest.raises(tierctl.Mismatch, match=words):
            trained(out, policy, model=model)


ON_TWO_RANKS = """
    import subprocess, sys
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1")
    from support.huggingface import At, outcome, trained

    settings = {"ranks": 2, "ddp_backend": "gloo"}
    control = trained(out, None, At(1, lambda: torch.manual_seed(rank)), save_steps=3, **settings)
    dist.barrier()
    if rank == 0:
        subprocess.run(command, check=True)
    dist.barrier()
    trainer = trained(out, policy, **settings)
    assert_same(outcome(trainer), outcome(control))
    result = trainer.restored.step
"""


@pytest.mark.long
def test_each_rank_gets_its_own_random_numbers(site, out):
    site.policy(host={}, lustre={})
    command = site.command("import", out / "checkpoint-3", "--settle", 0)
    assert results_of(site, "aa", ON_TWO_RANKS, out=out, command=command) == [3, 3]


class SaveOnlyAt(TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_step_end(self, args, state, control, **_):
        control.should_save = state.global_step == self.step


@pytest.mark.long
@pytest.mark.timeout(600)
def test_the_manuals_journey_with_distilgpt2(site, out, monkeypatch):
    """A plain Trainer's run is imported, continues bit-equal, and is exported and loaded by transformers."""
    name = "distilbert/distilgpt2"
    tokenizer = AutoTokenizer.from_pretrained(name, pad_token="<|endoftext|>")
    tokens = torch.tensor(tokenizer("A run moves in, goes on, and hands its weights on. " * 4)["input_ids"])
    data = [{"input_ids": row, "labels": row} for row in tokens[:48].view(6, 8)]
    options = {"max_steps": 4, "per_device_train_batch_size": 1, "use_cpu": True, "disable_tqdm": True}
    args = TrainingArguments(out, save_steps=500, **options)
    stock = AutoModelForCausalLM.from_pretrained(name)
    control = Trainer(stock, args, train_dataset=data, processing_class=tokenizer, callbacks=[SaveOnlyAt(2)])
    control.train()

    monkeypatch.chdir(site.folder)
    site.policy(lustre={})
    before = {path: path.stat().st_mtime_ns for path in out.rglob("*")}
    type_in(site, code_of("from-trainer#import", "sh").replace("500", "2"))
    names = {
        "model": AutoModelForCausalLM.from_pretrained(name),
        "args": args,
        "data": data,
        "tokenizer": tokenizer,
    }
    exec(code_of("from-trainer#continue"), names)
    assert names["trainer"].restored.step == 2 and site.steps("lustre") == [2, 4]
    assert_same(outcome(names["trainer"]), outcome(control))
    assert before == {path: path.stat().st_mtime_ns for path in out.rglob("*")}

    type_in(site, code_of("from-trainer#export", "sh"))
    exec(code_of("from-trainer#export"), names)
    assert torch.equal(logits(opened("release")), logits(stock))
    assert names["tokenizer"] is not tokenizer and names["tokenizer"]("Hello")["input_ids"] == [15496]
    for folder in (out, "release", site.root("lustre")):
        shutil.rmtree(folder)
