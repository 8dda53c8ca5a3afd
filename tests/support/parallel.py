"""A tiny training run under each kind of parallelism, and the names that the programs of ranks use."""

import os  # noqa: F401
import signal  # noqa: F401
import time  # noqa: F401

import pytest  # noqa: F401
import torch
import torch._dynamo
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import tierctl  # noqa: F401
from support.training import assert_same, filled  # noqa: F401
from support.waiting import wait_for  # noqa: F401
from tierctl.engine.state.flatten.wrappers import without_wrappers

# FSDP2 calls these, and the CPU's stream in torch 2.6 lacks them. In later releases they do nothing.
for _name in ("record_event", "wait_event"):
    if not hasattr(torch.cpu.Stream, _name):
        setattr(torch.cpu.Stream, _name, lambda *_: torch.cpu.Event())


def _all_reduce_that_averages(tensor, op=dist.ReduceOp.SUM, group=None, *, reduce=dist.all_reduce, **options):
    if op != dist.ReduceOp.AVG:
        return reduce(tensor, op, group, **options)
    return reduce(tensor.div_(dist.get_world_size(group)), dist.ReduceOp.SUM, group, **options)


if torch.__version__ < "2.7":  # HSDP asks for an average, which that gloo lacks.
    dist.all_reduce = _all_reduce_that_averages


def parallel_state(kind, seed=0, width=16):
    """Returns a training state. `kind` is plain, ddp, zero, fsdp, hsdp, tp or fsdp+tp.

    The last three kinds need four ranks.
    """
    torch.manual_seed(seed)
    model = nn.Sequential(
        nn.Linear(width, 2 * width), nn.ReLU(), nn.Linear(2 * width, width), nn.Linear(width, 1)
    )
    if kind in ("ddp", "zero"):
        # Otherwise DDP rebuilds its buckets after a process's first step, which changes the order of sums.
        model = DistributedDataParallel(model, find_unused_parameters=True)
    elif kind == "fsdp":
        fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    elif kind != "plain":
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("outer", "inner"))
        if kind != "hsdp":
            parallelize_module(model, mesh["inner"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
        if kind != "tp":
            fully_shard(model, mesh=mesh if kind == "hsdp" else mesh["outer"])
    if kind == "zero":
        optim = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=0.01)
    else:
        optim = torch.optim.AdamW(model.parameters(), lr=0.01, foreach=False)
    return {"model": model, "optim": optim, "sched": torch.optim.lr_scheduler.ExponentialLR(optim, 0.9)}


def train_on(state, steps, seed=0):
    """Trains these steps. Each batch depends only on the step and `seed`."""
    width = next(state["model"].parameters()).shape[1]
    for step in steps:
        batch = torch.randn(8, width, generator=torch.Generator().manual_seed(1000 * step + seed))
        state["optim"].zero_grad()
        (state["model"](batch) - batch.sum(1, keepdim=True)).square().mean().backward()
        state["optim"].step()
        state["sched"].step()


def gathered(value):
    """Returns plain data with unsharded tensors, and keys without wrapper prefixes. All ranks call it."""
    if isinstance(value, ZeroRedundancyOptimizer):
        value = value.optim.state_dict()["state"]
    if hasattr(value, "state_dict"):
        value = value.state_dict()
    if isinstance(value, dict):
        return {without_wrappers(k) if isinstance(k, str) else k: gathered(v) for k, v in value.items()}
    if isinstance(value, list | tuple):
        return [gathered(item) for item in value]
    if isinstance(value, torch.Tensor):
        return (value.full_tensor() if isinstance(value, DTensor) else value).detach().clone()
    return value
