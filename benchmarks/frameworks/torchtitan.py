"""Compares tierctl's checkpoint manager with torchtitan's own, for a Llama of GPT-2's size under FSDP2."""

import shutil
import sys
from functools import partial
from pathlib import Path
from typing import Any

import torch.distributed as dist

from benchmarks.frameworks.common import SIZE, Method, Methods, compare
from benchmarks.harness import Bench, Report


def _model_config(parallelism: Any, length: int) -> Any:
    """Returns the debug model's config, at `SIZE`."""
    from torchtitan.models.llama3 import flavors

    model = flavors.build_model_config("debugmodel", parallelism=parallelism, seq_len=length)
    model.dim = model.tok_embeddings.embedding_dim = SIZE.width
    model.norm.normalized_shape = model.lm_head.in_features = SIZE.width
    model.vocab_size = model.tok_embeddings.num_embeddings = model.lm_head.out_features = SIZE.vocabulary
    model.enable_weight_tying, model.local_compile_regions = True, []
    model.layers = flavors._build_llama3_layers(
        n_layers=SIZE.layers,
        dim=SIZE.width,
        n_heads=SIZE.heads,
        hidden_dim=SIZE.width * 8 // 3,
        rope=flavors.ComplexRoPE.Config(dim=SIZE.width // SIZE.heads, max_context_length=length),
        attn_backend="varlen",
        enable_sp=parallelism.enable_sequence_parallel,
    )
    return model


def _set_up(bench: Bench) -> Methods:
    sys.path.append(str(Path(__file__).resolve().parents[2] / "examples"))
    from torchtitan_llama import TOKENS_PER_STEP, TieredCheckpointManager, recipe

    # isort: split
    from torchtitan.components.checkpointer import CheckpointManager

    config = recipe()
    config.model, config.dump_folder = _model_config(config.parallelism, TOKENS_PER_STEP), str(bench.disk)
    config.loss.global_vocab_size = SIZE.vocabulary
    trainer = config.build()
    trainer.train_step(trainer.microbatch_generator(trainer.dataloader))
    engine = trainer.engine
    engine.optim.zero_grad()

    def method(checkpointer: Any) -> Method:
        engine.config.checkpointer = checkpointer
        engine._initialize_checkpointer(extra_states={"dataloader": trainer.dataloader}, sd_adapter=None)
        manager = engine.checkpointer

        def wait(_: object) -> None:
            manager.maybe_wait_for_staging()
            manager.maybe_wait_for_saving()

        def empty_folder() -> None:
            if dist.get_rank() == 0:
                shutil.rmtree(manager.folder, ignore_errors=True)

        load = manager.load if checkpointer.async_mode in (None, "disabled") else None
        return Method(manager.save, load, wait, empty_folder, manager.close)

    own = partial(CheckpointManager.Config, interval=1)
    tiered = partial(TieredCheckpointManager.Config, interval=1)
    return Methods(
        weights=lambda: engine.optim.parameters[0].detach().to_local(),
        own=method(own(folder="own")),
        tiered=method(tiered(policy=bench.policy("lazy", "lazy"))),
        others={
            'torchtitan, async_mode="async"': method(own(folder="async", async_mode="async")),
            'tierctl, async_mode="async"': method(tiered(policy=bench.policy("eager"), async_mode="async")),
        },
    )


def run(bench: Bench) -> Report:
    return compare(bench, "torchtitan", _set_up)
