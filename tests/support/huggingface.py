"""Trainers of a tiny GPT-2 with dropout, on data that takes four steps an epoch."""

import os

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import (
    AutoModelForCausalLM,
    GPT2Config,
    GPT2LMHeadModel,
    MixtralConfig,
    MixtralForCausalLM,
    PreTrainedTokenizerFast,
    PrinterCallback,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

from support.training import frozen
from tierctl.integrations.huggingface import TieredTrainer


class Crash(Exception):
    pass


class At(TrainerCallback):
    """Calls `action` as the given step is about to change the weights."""

    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_pre_optimizer_step(self, args, state, control, **_):
        if state.global_step + 1 == self.step:
            self.action()


def crash_at(step):
    def crash():
        raise Crash

    return At(step, crash)


def signal_at(step, number):
    return At(step, lambda: os.kill(os.getpid(), number))


def new_model():
    torch.manual_seed(0)
    config = GPT2Config(vocab_size=32, n_positions=8, n_embd=8, n_layer=1, n_head=2)
    config.bos_token_id = config.eos_token_id = 0
    return GPT2LMHeadModel(config)


def new_mixtral():
    """A model whose `save_pretrained` renames its weights, and splits those of its experts."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = MixtralConfig(vocab_size=32, num_hidden_layers=1, num_local_experts=2, **sizes)
    return MixtralForCausalLM(config)


def with_lora(model, name="default", **options):
    """Adds an adapter that changes the model's output from the start."""
    import peft

    options = {"r": 2, "fan_in_fan_out": True, "task_type": "CAUSAL_LM", "init_lora_weights": False} | options
    return peft.get_peft_model(model, peft.LoraConfig(**options), adapter_name=name)


def new_tokenizer(**options):
    """It has the words w0 to w30, and "token"."""
    words = Tokenizer(models.WordLevel({f"w{n}": n for n in range(31)} | {"token": 31}, unk_token="w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokens = dict.fromkeys(("bos_token", "eos_token", "pad_token"), "w0")
    return PreTrainedTokenizerFast(tokenizer_object=words, **tokens, **options)


@torch.no_grad()
def logits(model):
    return model.eval()(input_ids=torch.arange(1, 5)[None]).logits


def opened(folder, kind=AutoModelForCausalLM):
    """Loads a folder, which must have exactly the model's weights."""
    model, report = kind.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model


def new_trainer(
    output, policy=None, *callbacks, model=None, tokenizer=None, scores=None, kind=None, ranks=1, **arguments
):
    """The plain Trainer without a policy. `scores` gives `eval_score` for each step; the default is 0."""
    tokens = torch.randint(32, (16 * ranks, 8), generator=torch.Generator().manual_seed(1))
    rows = [{"input_ids": row, "labels": row} for row in tokens]
    defaults = {
        "max_steps": 10,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "learning_rate": 1e-2,
        "save_strategy": "steps" if "save_steps" in arguments else "no",
        "eval_strategy": "steps" if "eval_steps" in arguments else "no",
        "use_cpu": True,
        "disable_tqdm": True,
    }
    trainer = (kind or (TieredTrainer if policy else Trainer))(
        model or new_model(),
        TrainingArguments(str(output), **defaults | arguments),
        train_dataset=rows,
        eval_dataset=rows[:4],
        processing_class=tokenizer,
        callbacks=list(callbacks),
        compute_metrics=lambda _: {"score": (scores or {}).get(trainer.state.global_step, 0), "note": "text"},
        **({"tierctl_policy": policy} if policy else {}),
    )
    trainer.remove_callback(PrinterCallback)
    return trainer


def outcome(trainer):
    state = frozen({"model": trainer.model, "optim": trainer.optimizer, "sched": trainer.lr_scheduler})
    return state | {"step": trainer.state.global_step, "flos": trainer.state.total_flos}


def trained(*arguments, resume=None, **settings):
    trainer = new_trainer(*arguments, **settings)
    trainer.train(resume)
    return trainer
