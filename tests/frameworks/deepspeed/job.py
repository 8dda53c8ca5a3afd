"""Tiny DeepSpeed engines on the CPU, and their whole state as DeepSpeed's own functions give it."""

import copy
import logging
from contextlib import nullcontext
from itertools import chain

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator
from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state
from torch import nn

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It would be compiled on first use.
deepspeed.utils.logger.setLevel(logging.ERROR)
type(get_accelerator()).is_fp16_supported = lambda _: True  # Torch emulates it where the processor cannot.

VOCABULARY, BATCH, MICRO_BATCH = 11, 12, 2


class Counter(nn.Module):
    """Has extra state, and a buffer that differs between the ranks."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(()))
        self.calls = 0

    def forward(self, hidden):
        self.mean.lerp_(hidden.detach().mean().to(self.mean.dtype), 0.5)
        self.calls += 1
        return hidden

    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, state):
        self.calls = state["calls"]


class Model(nn.Module):
    """Has tied, frozen and scalar parameters, in sizes that need padding."""

    def __init__(self, seed=0, width=7, dropout=0.0, extra=True):
        super().__init__()
        torch.manual_seed(seed)
        self.scale = nn.Parameter(torch.rand(()) + 0.5)
        self.embed = nn.Embedding(VOCABULARY, width)
        self.up, self.frozen = nn.Linear(width, 13), nn.Linear(13, width).requires_grad_(False)
        self.counter, self.dropout = Counter() if extra else nn.Identity(), nn.Dropout(dropout)
        self.head = nn.Linear(width, VOCABULARY)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        hidden = self.dropout(self.counter(self.frozen(self.up(self.embed(tokens)).tanh())))
        return nn.functional.cross_entropy(
            (self.head(hidden) * self.scale).float(), (tokens + 1) % VOCABULARY
        )


def two_groups(model):
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return [
        {"params": [parameter for parameter in trainable if parameter.ndim == 2]},
        {"params": [parameter for parameter in trainable if parameter.ndim < 2], "weight_decay": 0.0},
    ]


_ZERO_OPTIONS = {
    "offload": {"offload_optimizer": {"device": "cpu"}},
    "offload_param": {"offload_param": {"device": "cpu"}},
    "round_robin": {"round_robin_gradients": True},
    "aligned": {"parameter_alignment": True},
    "sub_groups": {"sub_group_size": 10},
    "persistent": {"stage3_param_persistence_threshold": 20},
    "hpz": {"zero_hpz_partition_size": 2},
}
_OPTIONS = {
    "bf16": {"bf16": {"enabled": True}},
    # The first steps overflow, and then the scale grows again.
    "fp16": {"fp16": {"enabled": True, "initial_scale_power": 18, "loss_scale_window": 2, "hysteresis": 1}},
    "fp32_gradients": {"data_types": {"grad_accum_dtype": "fp32"}},
    "autocast": {"torch_autocast": {"enabled": True, "dtype": "float16"}},
    "unmanaged": {"managed_gradient_accumulation": False},
}


def config_of(kind):
    """`kind` is a ZeRO stage with options, like "3 bf16 offload"."""
    stage, *words = kind.split()
    zero = {"stage": int(stage), "reduce_bucket_size": 1000, "stage3_param_persistence_threshold": 0}
    config = {"zero_optimization": zero, "zero_force_ds_cpu_optimizer": False, "gradient_clipping": 1.0}
    for word in words:
        zero |= copy.deepcopy(_ZERO_OPTIONS.get(word, {}))
        config |= copy.deepcopy(_OPTIONS.get(word, {}))
    if stage == "0":  # DeepSpeed fails to clip the gradient of a scalar there.
        config["gradient_clipping"] = 0.0
    return config | {"zero_allow_untested_optimizer": True}


def new_engine(kind, seed=0, model=None, groups=two_groups, optimizer=None, dropout=0.0, **more):
    """A word of `kind` may also name an optimizer of DeepSpeed or torch."""
    config = config_of(kind) | {"train_batch_size": BATCH, "train_micro_batch_size_per_gpu": MICRO_BATCH}
    with deepspeed.zero.Init(config_dict_or_path=config) if "init" in kind else nullcontext():
        model = Model(seed, dropout=dropout) if model is None else model
    if "inference" in kind:
        return deepspeed.initialize(model=model, config=config | more)[0]
    name = next((word for word in kind.split() if word[0].isupper()), "AdamW")
    optimizer_class = getattr(deepspeed.ops.adam, name, None) or getattr(torch.optim, name)
    optimizer = optimizer or optimizer_class(groups(model), lr=0.01, weight_decay=0.1)
    config["scheduler"] = {"type": "WarmupLR", "params": {"warmup_num_steps": 9, "warmup_max_lr": 0.01}}
    config["scheduler"]["params"]["warmup_min_lr"] = 0.001
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config | more)[0]


def micro_batches(engine):
    """This rank's share of the next step's batch, which is the same at any world size."""
    tokens = torch.randint(VOCABULARY, (BATCH,), generator=torch.Generator().manual_seed(engine.global_steps))
    return tokens.chunk(dist.get_world_size())[dist.get_rank()].split(MICRO_BATCH)


def train(engine, steps=1):
    for _ in range(steps):
        before = engine.global_steps
        for tokens in micro_batches(engine):
            assert engine.global_steps == before
            engine.backward(engine(tokens))
            engine.step()
        assert engine.global_steps == before + 1
        link_optimizer_state(engine)
    return engine


def link_optimizer_state(engine):
    """After the first update, DeepSpeed has prepared only one group for safe_get_full_optimizer_state."""
    is_first = engine.global_steps - engine.skipped_steps == 1
    if is_first and hasattr(engine.optimizer, "_relink_hp_params_optimizer_state"):
        engine.optimizer._relink_hp_params_optimizer_state()


def weights_of(engine):
    """The module's state dict, with whole tensors. All ranks call it."""
    with deepspeed.zero.GatheredParameters(list(engine.module.parameters())):
        return copy.deepcopy(dict(engine.module.state_dict()))


def whole(engine):
    """Everything that the engine's future depends on, by parameter name. All ranks call it."""
    wrapper, masters, moments = engine.optimizer, {}, {}
    copies = {}
    if hasattr(wrapper, "fp32_groups"):
        copies = dict(zip(chain(*wrapper.fp16_groups), chain(*wrapper.fp32_groups), strict=True))
    states = [state for key, state in wrapper.state.items() if key.ndim]
    keys = sorted({key for state in states for key, value in state.items() if key != "step"})
    for name, parameter in engine.module.named_parameters():
        if parameter.requires_grad and engine.zero_optimization():
            masters[name] = safe_get_full_fp32_param(parameter)
            moments[name] = {key: safe_get_full_optimizer_state(parameter, key) for key in keys}
        elif parameter.requires_grad:
            masters[name] = master = copies.get(parameter, parameter)
            moments[name] = {key: wrapper.state[master][key] for key in keys}
    scaler = getattr(wrapper, "loss_scaler", None) or getattr(wrapper, "loss_scale_config", None)
    grad_scaler = getattr(wrapper, "torch_autocast_gradscaler", engine.torch_autocast_z0_gradscaler)
    found = {
        "weights": weights_of(engine),
        "master": {name: master.detach().clone() for name, master in masters.items()},
        "moments": moments,
        "steps": {float(state["step"]) for state in states if "step" in state} - {0},
        "groups": [(group["lr"], group["weight_decay"]) for group in wrapper.param_groups],
        "scheduler": engine.lr_scheduler and engine.lr_scheduler.state_dict(),
        "counters": (engine.global_steps, engine.global_samples, engine.skipped_steps),
        "loss scale": scaler.cur_scale if engine.fp16_enabled() else grad_scaler and grad_scaler.state_dict(),
    }
    return copy.deepcopy(found)
