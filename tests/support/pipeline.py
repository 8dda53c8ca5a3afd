"""Four equal layers, cut into the stages of a pipeline. Each stage trains on a loss of its own."""

from collections import OrderedDict

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from support.parallel import gathered
from tierctl.engine.state.flatten.wrappers import without_wrappers


def stage_state(cuts, seed=0, kind="plain", backwards=False, decays=None):
    """Returns this rank's state. A stage begins at each layer in `cuts`.

    Ranks take the stages in turn, and any further ranks are their replicas.
    """
    torch.manual_seed(seed)
    layers = [(str(number), nn.Linear(5, 5)) for number in range(4)]
    count = len(cuts) + 1
    stage = dist.get_rank() % count if cuts else 0
    stage = count - 1 - stage if backwards else stage
    model = nn.Sequential(OrderedDict(layers[[0, *cuts][stage] : [*cuts, 4][stage]]))
    if kind != "plain":
        shape = dist.get_world_size() // count, count
        mesh = init_device_mesh("cpu", shape, mesh_dim_names=("data", "stages"))["data"]
        if kind == "ddp":
            model = DistributedDataParallel(model, process_group=mesh.get_group())
        else:
            fully_shard(model, mesh=mesh)
    groups = [
        {
            "params": [p for p in model.parameters() if p.ndim == 2],
            "weight_decay": (decays or [0.1] * 4)[stage],
        },
        {"params": [p for p in model.parameters() if p.ndim == 1], "weight_decay": 0.0},
    ]
    optim = torch.optim.AdamW(groups, lr=0.01, foreach=False)
    return {"model": model, "optim": optim, "sched": torch.optim.lr_scheduler.ExponentialLR(optim, 0.9)}


def train_stage(state, steps):
    for step in steps:
        batch = torch.randn(8, 5, generator=torch.Generator().manual_seed(1000 * step + dist.get_rank()))
        state["optim"].zero_grad()
        state["model"](batch).square().mean().backward()
        state["optim"].step()
        state["sched"].step()


def by_name(state):
    """Whole tensors, under names that do not depend on the cuts."""
    optim, named = state["optim"], {"sched": state["sched"].state_dict()}
    named["optim.settings"] = [
        dict(sorted((group | {"params": None}).items())) for group in optim.param_groups
    ]
    for name, parameter in state["model"].named_parameters():
        named[f"model.{without_wrappers(name)}"] = parameter.data
        named[f"optim.{without_wrappers(name)}"] = optim.state.get(parameter)
    return gathered(named)
