"""A tiny training run under Accelerate, with one of each kind of object that `save_state` saves."""

import itertools
import os

import torch
import torch.distributed as dist
from accelerate import (
    Accelerator,
    DataLoaderConfiguration,
    DistributedType,
    FullyShardedDataParallelPlugin,
    PartialState,
)
from accelerate.state import AcceleratorState, GradientState
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader as StatefulDataLoader

DATA = torch.linspace(-1, 1, 16 * 5).view(16, 5)
"""Two ranks take four steps for an epoch, and one takes eight."""


class Counter:
    def __init__(self):
        self.count = 0

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


def new_accelerator(kind, accumulation=1, **loading):
    """`kind` is plain, ddp, fsdp2 or fsdp1. Accelerate allows FSDP only if it believes that it has GPUs."""
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="1")  # Unused: the process group exists.
    state, plugins = PartialState(cpu=True), {}
    state.device = torch.device("cpu")
    if kind == "plain":
        state.distributed_type = DistributedType.NO
    elif kind.startswith("fsdp"):
        state.distributed_type = DistributedType.MULTI_GPU
        options = {"fsdp_version": 2} if kind == "fsdp2" else {"fsdp_version": 1, "use_orig_params": True}
        plugins = {"fsdp_plugin": FullyShardedDataParallelPlugin(**options)}
    loading = {"use_stateful_dataloader": True, "use_seedable_sampler": True} | loading
    return Accelerator(
        gradient_accumulation_steps=accumulation,
        dataloader_config=DataLoaderConfiguration(**loading),
        **plugins,
    )


class Training:
    def __init__(self, kind, seed=0, loader=None, is_reversed=False, **options):
        self.accelerator = accelerator = new_accelerator(kind, **options)
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Linear(5, 7), nn.Dropout(0.3), nn.Linear(7, 7), nn.Tanh(), nn.Linear(7, 7))
        optim = torch.optim.AdamW(list(model.parameters())[:: -1 if is_reversed else 1], 0.01)
        sched = torch.optim.lr_scheduler.ExponentialLR(optim, 0.9)
        if kind == "plain":  # Accelerate creates a scaler only for GPUs.
            accelerator.scaler = torch.amp.GradScaler("cpu", growth_interval=2)
        loader = DataLoader(DATA, 2, shuffle=True) if loader is None else loader()
        self.model, self.optim, self.sched, self.loader = accelerator.prepare(model, optim, sched, loader)
        torch.manual_seed(seed + 100 * dist.get_rank())
        self.counter, self.seen = Counter(), []
        accelerator.register_for_checkpointing(self.counter)
        self.state = {"accelerator": accelerator}
        self._batches = (batch for _ in itertools.count() for batch in self.loader)
        assert isinstance(self.model, DistributedDataParallel) == (kind == "ddp")
        assert isinstance(self.model, FullyShardedDataParallel) == (kind == "fsdp1")
        assert isinstance(next(self.model.parameters()), DTensor) == (kind == "fsdp2")

    def step(self, count=1):
        for _ in range(count):
            self.seen.append(batch := next(self._batches))
            with self.accelerator.accumulate(self.model):
                self.accelerator.backward((self.model(batch) - 1).square().mean())
                self.optim.step()
                self.sched.step()
                self.optim.zero_grad()
            self.counter.count += 1
        return self

    def whole(self):
        """Returns the state, as torch gathers it."""
        options = StateDictOptions(full_state_dict=True)
        weights, optim = get_state_dict(self.model, self.optim.optimizer, options=options)
        scaler = self.accelerator.scaler
        return {
            "weights": in_order(weights),
            "moments": in_order(optim["state"]),
            "rate": self.optim.param_groups[0]["lr"],
            "scheduled": self.sched.scheduler.last_epoch,
            "count": self.counter.count,
            "step": self.accelerator.step,
            "scale": scaler and scaler.get_scale(),
        }


def in_order(value):
    if isinstance(value, dict):
        return {key: in_order(value[key]) for key in sorted(value)}
    return value.detach().clone()
