"""Compares tierctl with DeepSpeed's save_checkpoint and load_checkpoint, for GPT-2 in bf16 under ZeRO.

TIERCTL_BENCH_ZERO selects the stage, which is 3 by default.
"""

import os
from dataclasses import replace
from typing import Any

import torch

from benchmarks.frameworks.common import SIZE, Method, Methods, compare, in_folder, with_checkpointer
from benchmarks.frameworks.gpt2 import new_model
from benchmarks.harness import Bench, Report

STAGE = int(os.environ.get("TIERCTL_BENCH_ZERO", "3"))


def _trained_engine(**more: Any) -> Any:
    import deepspeed

    if not torch.cuda.is_available():  # DeepSpeed would compile an all-reduce for the CPU.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "bf16": {"enabled": True},
        "optimizer": {"type": "AdamW", "params": {"lr": 1e-5, "torch_adam": True}},
        "zero_optimization": {"stage": STAGE, "reduce_bucket_size": 50_000_000},
    }
    engine = deepspeed.initialize(model=new_model(), config=config | more)[0]
    tokens = torch.randint(SIZE.vocabulary, (1, 4), device=engine.device)
    engine.backward(engine(tokens, labels=tokens).loss)
    engine.step()
    return engine


def _decoupled_writer(bench: Bench) -> Method:
    os.environ.update(CROSS_SIZE="1", CROSS_RANK="0")  # As DeepSpeed's launcher does, for its writers.
    # The decoupled writer moves the state into shared memory, so it gets an engine of its own.
    decoupled = _trained_engine(checkpoint={"writer": {"type": "python", "decoupled": True}})
    in_background = in_folder(
        bench.disk / "decoupled",
        decoupled.save_checkpoint,
        wait=lambda _: decoupled._commit_decoupled_checkpoint(),
    )
    return replace(in_background, close=decoupled.destroy)


def _set_up(bench: Bench) -> Methods:
    engine = _trained_engine()
    weight = engine.module.lm_head.weight
    return Methods(
        weights=lambda: getattr(weight, "ds_tensor", weight),
        own=in_folder(bench.disk / "own", engine.save_checkpoint, engine.load_checkpoint),
        tiered=with_checkpointer(bench.policy("run"), lambda: {"model": engine}),
        # Under ZeRO-2, DeepSpeed fails to create that writer.
        others={"its decoupled writer": _decoupled_writer(bench)} if STAGE == 3 else {},
    )


def run(bench: Bench) -> Report:
    return compare(bench, f"DeepSpeed ZeRO-{STAGE}", _set_up)
