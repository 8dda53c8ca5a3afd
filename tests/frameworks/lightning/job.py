"""A tiny model under each of Lightning's sharded strategies, on the CPU."""

import lightning
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from lightning.pytorch.strategies import FSDPStrategy, ModelParallelStrategy
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel, StateDictType, fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.data import DataLoader

from tierctl.integrations.lightning import TieredCheckpoint as TieredCheckpoint
from tierctl.integrations.lightning import load_checkpoint as load_checkpoint

TOKENS = torch.arange(40) * 7 % 11
STEPS_PER_EPOCH = 5
SCORES = [3.0, 1.0, 2.0]
"""The validation loss of each epoch."""


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down, self.norm = nn.Linear(7, 12), nn.Linear(12, 7), nn.BatchNorm1d(7)
        self.calls = 0

    def forward(self, x):
        return nn.functional.dropout(self.norm(self.down(self.up(x).tanh())), 0.2, self.training) + x

    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, state):
        self.calls = state["calls"]


class Model(lightning.LightningModule):
    """It has tied weights, buffers that differ by rank, extra state, and sizes that divide unevenly."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(11, 7), nn.Linear(7, 11)
        self.blocks = nn.Sequential(Block(), Block())
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        return self.head(self.blocks(self.embed(tokens)))

    def training_step(self, tokens):
        for block in self.modules():
            if type(block).__name__.endswith("Block"):
                block.calls += 1
        return nn.functional.cross_entropy(self(tokens), (tokens + 1) % 11)

    def validation_step(self, tokens):
        self.log("output", self(tokens).sum())
        self.log("val_loss", SCORES[self.current_epoch % len(SCORES)])

    def configure_optimizers(self):
        optim = torch.optim.AdamW(self.trainer.model.parameters(), 0.01)
        return [optim], [
            {"scheduler": torch.optim.lr_scheduler.ExponentialLR(optim, 0.9), "interval": "step"}
        ]


class Fsdp2Model(Model):
    def configure_model(self):
        if not isinstance(self, FSDPModule):
            for part in (*self.blocks, self):
                fully_shard(part, mesh=self.device_mesh["data_parallel"])


class TensorParallelModel(Model):
    def configure_model(self):
        for block in self.blocks:
            if not isinstance(block.up.weight, DTensor):
                plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
                parallelize_module(block, self.device_mesh["tensor_parallel"], plan)


class WrappedByHandModel(Model):
    """Only its blocks are sharded, with activation checkpointing. One of them has a frozen parameter."""

    def configure_model(self):
        self.blocks[0].up.bias.requires_grad_(False)
        for index, block in enumerate(self.blocks):
            self.blocks[index] = FullyShardedDataParallel(
                checkpoint_wrapper(block), device_id=self.device, use_orig_params=True
            )


class FsdpOnCpu(FSDPStrategy):
    """Lightning allows FSDPStrategy itself only on GPUs."""

    def _setup_model(self, model):
        if isinstance(model, WrappedByHandModel):
            return super()._setup_model(model)
        if not hasattr(self, "wrapped"):
            options = {"sharding_strategy": self.sharding_strategy, "mixed_precision": self.mixed_precision}
            self.wrapped = FullyShardedDataParallel(
                model, device_id=self.root_device, **options, **self.kwargs
            )
        return self.wrapped


def strategy_for(kind):
    size = dist.get_world_size()
    bf16 = torch.distributed.fsdp.MixedPrecision(torch.bfloat16, torch.float32, torch.bfloat16)
    return {
        "fsdp2": lambda: ModelParallelStrategy(size, 1),
        "tp": lambda: ModelParallelStrategy(1, size, save_distributed_checkpoint=False),
        "fsdp1": lambda: FsdpOnCpu(state_dict_type="full", auto_wrap_policy={Block}),
        "fsdp1 sharded": lambda: FsdpOnCpu(state_dict_type="sharded", sharding_strategy="SHARD_GRAD_OP"),
        "fsdp1 flat": lambda: FsdpOnCpu(auto_wrap_policy={Block}, use_orig_params=False),
        "fsdp1 bf16": lambda: FsdpOnCpu(mixed_precision=bf16),
        "fsdp1 by hand": FsdpOnCpu,
        "ddp": lambda: "ddp",
    }[kind]()


def new_model(kind, seed=0, hooks=object):
    """`hooks` is a class whose methods override the model's. Data-parallel ranks differ in their dropout."""
    base = {"fsdp2": Fsdp2Model, "tp": TensorParallelModel, "fsdp1 by hand": WrappedByHandModel}.get(
        kind, Model
    )
    torch.manual_seed(seed)
    model = (base if hooks is object else type("Hooked", (hooks, base), {}))()
    torch.manual_seed(seed + (0 if kind == "tp" else 100 * dist.get_rank()))
    return model


def new_trainer(kind, *callbacks, **options):
    return lightning.Trainer(
        accelerator="cpu",
        devices=dist.get_world_size(),
        strategy=strategy_for(kind),
        callbacks=list(callbacks),
        enable_checkpointing=any(isinstance(callback, ModelCheckpoint) for callback in callbacks),
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    )


def loaders(kind):
    batch_size = len(TOKENS) // STEPS_PER_EPOCH // (1 if kind == "tp" else dist.get_world_size())
    return DataLoader(TOKENS, max(batch_size, 2), shuffle=True, drop_last=True), DataLoader(TOKENS, 40)


def fit(kind, *callbacks, seed=0, hooks=object, ckpt_path=None, **options):
    trainer = new_trainer(kind, *callbacks, **options)
    trainer.fit(new_model(kind, seed, hooks), *loaders(kind), ckpt_path=ckpt_path)
    return trainer


def after_each_step(act):
    return LambdaCallback(on_train_batch_end=lambda trainer, *_: act(trainer))


def whole(trainer):
    """Returns the weights, and the optimizer's state by parameter name, as torch gathers them."""
    model, optimizers = trainer.strategy.model, trainer.optimizers
    if isinstance(model, FullyShardedDataParallel):
        with FullyShardedDataParallel.state_dict_type(model, StateDictType.FULL_STATE_DICT):
            config = torch.distributed.fsdp.FullOptimStateDictConfig(offload_to_cpu=False, rank0_only=False)
            FullyShardedDataParallel.set_state_dict_type(model, StateDictType.FULL_STATE_DICT, None, config)
            weights = model.state_dict()
            moments = [FullyShardedDataParallel.optim_state_dict(model, each)["state"] for each in optimizers]
    else:
        weights, named = trainer.lightning_module.state_dict(), trainer.lightning_module.named_parameters
        moments = [{name: each.state[p] for name, p in named()} for each in optimizers]
    return gathered({"weights": weights, "optimizer": moments[0] if moments else {}})


def gathered(value):
    if isinstance(value, dict):
        return {key: gathered(value[key]) for key in sorted(value)}
    if isinstance(value, torch.Tensor):
        return (value.full_tensor() if isinstance(value, DTensor) else value).detach().clone()
    return value
