"""A tiny GPT that trains with Megatron-Core at any layout, and a view of its state without tierctl."""

import logging
import sys
from importlib import import_module

import torch
import torch.distributed as dist

from support.torchrun import EXAMPLES

sys.path.insert(0, str(EXAMPLES))
_load_from_bytes = torch.storage._load_from_bytes
import_module("megatron_on_cpu")
torch.storage._load_from_bytes = _load_from_bytes  # With Megatron's, unpickling a result would import it.

from megatron.core import parallel_state as mpu  # noqa: E402
from megatron.core import tensor_parallel  # noqa: E402
from megatron.core.dist_checkpointing.dict_utils import nested_values  # noqa: E402
from megatron.core.dist_checkpointing.mapping import ShardedTensor, apply_factories  # noqa: E402
from megatron.core.distributed import (  # noqa: E402
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.models.gpt import GPTModel  # noqa: E402
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec  # noqa: E402
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer  # noqa: E402
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler  # noqa: E402
from megatron.core.pipeline_parallel import get_forward_backward_func  # noqa: E402
from megatron.core.transformer import TransformerConfig  # noqa: E402
from megatron.core.transformer.module import Float16Module  # noqa: E402

logging.getLogger("megatron").setLevel(logging.WARNING)

WORDS, LENGTH = 37, 8
"""Padding the vocabulary to a multiple of 8 for each tensor-parallel rank gives 40 or 48."""


class Training:
    """A model with SwiGLU, dropout and tied embeddings, its optimizer and its scheduler."""

    def __init__(
        self, seed=0, tp=1, pp=1, chunks=None, ep=1, experts=None, dtype=torch.bfloat16, distributed=True,
        overlap=False, frozen=None, lr=1e-2, override=False, **optimizer_settings,
    ):  # fmt: skip
        mpu.destroy_model_parallel()
        mpu.initialize_model_parallel(tp, pp, chunks, expert_model_parallel_size=ep)
        torch.manual_seed(seed)
        tensor_parallel.model_parallel_cuda_manual_seed(seed + 1, force_reset_rng=True)
        precision = {"params_dtype": dtype, "bf16": dtype == torch.bfloat16, "fp16": dtype == torch.float16}
        self.config = TransformerConfig(
            num_layers=4, hidden_size=12, num_attention_heads=2, ffn_hidden_size=20,
            gated_linear_unit=True, activation_func=torch.nn.functional.silu, num_moe_experts=experts,
            tensor_model_parallel_size=tp, pipeline_model_parallel_size=pp, expert_model_parallel_size=ep,
            virtual_pipeline_model_parallel_size=chunks, pipeline_dtype=dtype, use_cpu_initialization=True,
            finalize_model_grads_func=finalize_model_grads, add_bias_linear=not experts, **precision,
        )  # fmt: skip
        self.gpts = [self._gpt(index if chunks else None, frozen) for index in range(chunks or 1)]
        self.gpt = self.gpts[0]
        ddp = DistributedDataParallelConfig(
            use_distributed_optimizer=distributed, overlap_grad_reduce=overlap, overlap_param_gather=overlap
        )
        halves = self.gpts if dtype == torch.float32 else [Float16Module(self.config, g) for g in self.gpts]
        self.model = [DistributedDataParallel(self.config, ddp, each) for each in halves]
        settings = OptimizerConfig(
            lr=lr, min_lr=0.0, use_distributed_optimizer=distributed, **precision, **optimizer_settings
        )
        self.optimizer = get_megatron_optimizer(settings, self.model)
        self.config.grad_scale_func = self.optimizer.scale_loss
        self.scheduler = OptimizerParamScheduler(
            self.optimizer, 0.0, lr, 0.0, 0, 20, "linear", 0.01, 0.1, 20, "linear", not override, override
        )

    def _gpt(self, chunk, frozen):
        multiple = 8 * self.config.tensor_model_parallel_size
        gpt = GPTModel(
            self.config,
            get_gpt_layer_local_spec(self.config.num_moe_experts),
            vocab_size=-(-WORDS // multiple) * multiple,
            max_sequence_length=LENGTH,
            pre_process=mpu.is_pipeline_first_stage(ignore_virtual=chunk is None, vp_stage=chunk),
            post_process=mpu.is_pipeline_last_stage(ignore_virtual=chunk is None, vp_stage=chunk),
            share_embeddings_and_output_weights=True,
            vp_stage=chunk,
        )
        for layer in gpt.decoder.layers:
            layer.requires_grad_(layer.layer_number != frozen)
        return gpt

    def step(self, number):
        generator = torch.Generator().manual_seed(100 * number + mpu.get_data_parallel_rank())
        batches = torch.randint(WORDS, (2, 2, LENGTH), generator=generator)
        for chunk in self.model:
            chunk.zero_grad_buffer()
        self.optimizer.zero_grad()
        get_forward_backward_func()(
            forward_step_func=_forward,
            data_iterator=[iter(batches) for _ in self.model],
            model=self.model,
            num_microbatches=2,
            seq_length=LENGTH,
            micro_batch_size=2,
        )
        self.optimizer.step()
        self.scheduler.step(1)

    def sharded_dicts(self, kind="fully_reshardable", is_loading=False):
        """Returns Megatron's own sharded state dicts."""
        model = [gpt.sharded_state_dict() for gpt in self.gpts]
        metadata = {"distrib_optim_sharding_type": kind, "chained_optim_avoid_prefix": True}
        metadata["checkpoint_version"] = 3.1
        return {
            "model": model,
            "optim": self.optimizer.sharded_state_dict(model, is_loading, metadata=metadata),
        }

    def whole(self):
        """Returns the weights and the optimizer's state whole, by way of Megatron's own format."""
        for chunk in self.model:
            if chunk.ddp_config.overlap_param_gather:
                chunk.start_param_sync(force_sync=True)
        groups = {(g["wd_mult"], g["lr"], g["weight_decay"]) for g in self.optimizer.param_groups}
        states = [s for each in self.optimizer.chained_optimizers for s in each.optimizer.state.values()]
        # Only the distributed optimizer lists master weights for float32, and it calls them "param".
        tensors = {
            k.replace(".fp32_param.", ".param."): v for k, v in assembled(self.sharded_dicts()).items()
        }
        keys = [key for key in tensors if ".param." not in key or self.config.params_dtype != torch.float32]
        return {key: tensors[key] for key in sorted(keys)} | {
            "steps": sorted({float(state["step"]) for state in states}),
            "groups": sorted(groups),
            "scheduler": self.scheduler.state_dict(),
            "loss scales": {each.get_loss_scale().item() for each in self.optimizer.chained_optimizers},
        }


def _forward(batches, model):
    tokens = next(batches)
    losses = model(tokens, torch.arange(LENGTH).expand_as(tokens), None, labels=tokens.roll(-1))
    return losses, lambda losses: (losses.mean(), {})


def assembled(sharded_dict):
    """Returns the whole tensors by key, from all ranks. It checks that the replicas are equal."""
    apply_factories(sharded_dict)
    leaves = [leaf for leaf in nested_values(sharded_dict) if isinstance(leaf, ShardedTensor)]
    by_rank = [None] * dist.get_world_size()
    own = [(each.key, each.global_shape, each.global_offset, each.data.detach().double()) for each in leaves]
    dist.all_gather_object(by_rank, own)
    whole = {}
    for key, shape, offset, data in (piece for pieces in by_rank for piece in pieces):
        data = data.reshape((1,) * (len(shape) - data.ndim) + data.shape)
        tensor = whole.setdefault(key, torch.full(shape, torch.nan, dtype=torch.float64))
        region = tensor[tuple(slice(first, first + n) for first, n in zip(offset, data.shape, strict=True))]
        assert region.isnan().all() or torch.equal(region, data), f"the replicas of {key} differ"
        region.copy_(data)
    return dict(sorted(whole.items()))


def with_padding_of(actual, expected):
    """Returns `expected` with its embeddings cut, or padded with zeros, to the size of those in `actual`."""
    result = dict(expected)
    for key in (key for key in expected if "word_embeddings" in key):
        extra = len(actual[key]) - len(expected[key])
        result[key] = torch.nn.functional.pad(expected[key], (0, 0, 0, extra))
    return result
