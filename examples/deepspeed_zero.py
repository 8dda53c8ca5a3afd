"""Train a small transformer with DeepSpeed in bf16: on GPUs, or else on the CPU.

    torchrun --standalone --nproc-per-node 2 examples/deepspeed_zero.py examples/fsdp2_torchrun.yaml

Stop it at any point; the same command resumes exactly. With 1, 2, 4 or 8 ranks, and with any --stage, it
resumes from the same weights and optimizer state.
"""

import argparse
import os
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
from torch import Tensor, nn

import tierctl

VOCABULARY, LENGTH, WIDTH, BATCH, MICRO_BATCH = 64, 16, 64, 32, 4


def new_engine(stage: int) -> Any:
    if not torch.cuda.is_available():  # DeepSpeed would compile an all-reduce for the CPU.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    torch.manual_seed(0)
    blocks = [nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, batch_first=True) for _ in range(2)]
    model = nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), *blocks, nn.Linear(WIDTH, VOCABULARY))
    config = {
        "train_batch_size": BATCH,
        "train_micro_batch_size_per_gpu": MICRO_BATCH,
        "bf16": {"enabled": True},
        "optimizer": {"type": "AdamW", "params": {"torch_adam": True}},
        "scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": 3e-3, "warmup_num_steps": 20}},
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 100_000},
    }
    engine = deepspeed.initialize(model=model, config=config)[0]
    torch.manual_seed(1 + dist.get_rank())  # Each rank has its own data and dropout.
    return engine


def train_step(engine: Any) -> Tensor:
    """Trains on a random batch. The task is to add each row's smallest token to all its tokens."""
    for _ in range(engine.gradient_accumulation_steps()):
        tokens = torch.randint(VOCABULARY, (MICRO_BATCH, LENGTH), device=engine.device)
        targets = (tokens + tokens.amin(1, keepdim=True)) % VOCABULARY
        loss = nn.functional.cross_entropy(engine(tokens).flatten(0, 1).float(), targets.flatten())
        engine.backward(loss)
        engine.step()
    return loss


def say(text: str) -> None:
    if os.environ["RANK"] == "0":
        print(text, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("policy", help="the run's YAML file")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--stage", type=int, default=3, choices=range(4), help="of ZeRO")
    arguments = parser.parse_args()

    engine = new_engine(arguments.stage)
    state = {"model": engine, "rng": tierctl.RNG()}
    with tierctl.Checkpointer(arguments.policy) as ckpt:
        if restored := ckpt.restore(state):
            say(f"resumed step {restored.step} from {restored.tier}")
        for step in range(engine.global_steps + 1, arguments.steps + 1):
            loss = train_step(engine)
            say(f"step {step} loss {loss.item()}")
            if ckpt.due(step) or step == arguments.steps:
                ckpt.save(step, state, metrics={"loss": loss})
            if ckpt.stopping:
                break
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
