"""Megatron-Core's save and load against tierctl's: a GPT in bf16 with the distributed optimizer.

Megatron uses the defaults of its training loop: the `torch_dist` format, a fully parallel save, and
`dp_reshardable` optimizer state. Its asynchronous save needs nvidia-resiliency-ext, and is left out.
"""

import logging
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from benchmarks.frameworks.common import SIZE, Methods, compare, in_folder, with_checkpointer
from benchmarks.harness import Bench, Report

METADATA = {"distrib_optim_sharding_type": "dp_reshardable", "checkpoint_version": 3.1}


def run(bench: Bench) -> Report:
    return compare(bench, "Megatron-Core", _set_up)


def _set_up(bench: Bench) -> Methods:
    import_module("examples.megatron_on_cpu")
    logging.disable(logging.INFO)  # Importing Megatron has configured the root logger.
    from megatron.core import dist_checkpointing, parallel_state
    from megatron.core.dist_checkpointing.strategies.fully_parallel import FullyParallelSaveStrategyWrapper
    from megatron.core.dist_checkpointing.strategies.torch import TorchDistSaveShardedStrategy

    from tierctl.integrations.megatron import training_state

    gpt, optimizer = _trained()
    state = training_state(gpt, optimizer)
    replicas = parallel_state.get_data_parallel_group()
    strategy = FullyParallelSaveStrategyWrapper(TorchDistSaveShardedStrategy(), replicas)

    def sharded(*, is_loading: bool) -> dict[str, Any]:
        model = gpt.sharded_state_dict()
        return {"model": model, "optim": optimizer.sharded_state_dict(model, is_loading, metadata=METADATA)}

    def save(folder: Path) -> None:
        dist_checkpointing.save(sharded(is_loading=False), str(folder), strategy)

    def load(folder: Path) -> None:
        loaded = dist_checkpointing.load(sharded(is_loading=True), str(folder))
        gpt.load_state_dict(loaded["model"])
        optimizer.load_state_dict(loaded["optim"])

    return Methods(
        weights=lambda: gpt.decoder.layers[0].mlp.linear_fc1.weight,
        own=in_folder(bench.disk / "own", save, load),
        tiered=with_checkpointer(bench.policy("run"), lambda: state),
    )


def _trained() -> tuple[Any, Any]:
    """Returns the model and its optimizer after a step. The gradients are random, since bf16 is slow here."""
    from megatron.core import parallel_state, tensor_parallel
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
    from megatron.core.transformer import TransformerConfig
    from megatron.core.transformer.module import Float16Module

    parallel_state.initialize_model_parallel()
    tensor_parallel.model_parallel_cuda_manual_seed(1)
    torch.manual_seed(0)
    precision = {"bf16": True, "params_dtype": torch.bfloat16}
    config = TransformerConfig(
        num_layers=SIZE.layers,
        hidden_size=SIZE.width,
        num_attention_heads=SIZE.heads,
        use_cpu_initialization=True,
        **precision,
    )
    gpt = GPTModel(
        config, get_gpt_layer_local_spec(), SIZE.vocabulary, 1024, share_embeddings_and_output_weights=True
    )
    settings = DistributedDataParallelConfig(use_distributed_optimizer=True)
    model = DistributedDataParallel(config, settings, Float16Module(config, gpt))
    optimizer = get_megatron_optimizer(
        OptimizerConfig(lr=1e-4, clip_grad=0.0, use_distributed_optimizer=True, **precision), [model]
    )
    for parameter in gpt.parameters():
        parameter.main_grad.uniform_(-1, 1)
    optimizer.step()
    return gpt, optimizer
