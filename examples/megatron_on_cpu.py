"""Lets Megatron-Core train on a machine without a GPU. Import it before `megatron`.

Megatron assumes CUDA, Triton and Python 3.12. This module points its CUDA calls at the CPU, for the examples,
the tests and the benchmark. With a GPU, it does nothing.
"""

import contextlib
import enum
import functools
import logging
import os
import sys
import typing
import warnings
from unittest.mock import MagicMock

import torch
import torch._dynamo  # It must see torch's functions before they are replaced.
import typing_extensions

NEED_TRITON = (
    "inference.sampling.request_seed_noise",
    "ssm.ops.common.causal_conv1d_varlen",
    "ssm.ops.mamba2.batch_invariant_decode",
    "transformer.moe.ops.paged_stash",
)


def imitate_python_3_12() -> None:
    warn = warnings.warn
    warnings.warn = lambda *arguments, skip_file_prefixes=(), **options: warn(*arguments, **options)
    typing.override = typing_extensions.override
    # Python 3.11.2 pickles an enum by name, which Megatron refuses to read from its own checkpoints.
    enum.Enum.__reduce_ex__ = lambda member, _: (type(member), (member.value,))


def on_cpu(function):
    """Wraps a function of torch so that it takes "cuda" to mean the CPU."""

    def translated(value):
        return "cpu" if isinstance(value, str | torch.device) and str(value).startswith("cuda") else value

    @functools.wraps(function)
    def wrapper(*arguments, **options):
        return function(*map(translated, arguments), **{k: translated(v) for k, v in options.items()})

    return wrapper


def redirect_cuda() -> None:
    for name in ("arange", "empty", "full", "ones", "tensor", "zeros"):
        setattr(torch, name, on_cpu(getattr(torch, name)))
    torch.Tensor.cuda = lambda tensor, *_, **__: tensor
    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.device_count = lambda: 1
    torch.cuda.get_device_properties = lambda *_: MagicMock(major=0)
    torch.cuda.is_current_stream_capturing = lambda: False
    torch.cuda.current_stream = torch.cuda.Stream = MagicMock
    torch.cuda.stream = lambda _: contextlib.nullcontext()
    torch.cuda.set_device = torch.cuda.synchronize = lambda *_: None

    # Megatron's optimizers recognise a parameter's dtype by a name like "torch.cuda.FloatTensor".
    type_of = torch.Tensor.type
    torch.Tensor.type = lambda tensor, *dtype: (
        type_of(tensor, *dtype) if dtype else type_of(tensor).replace("torch.", "torch.cuda.")
    )

    # The experts' dispatcher turns its split sizes into numbers only as it copies them from a GPU.
    exchange = torch.distributed.all_to_all_single
    torch.distributed.all_to_all_single = lambda *tensors, **options: exchange(
        *tensors, **{name: v.tolist() if torch.is_tensor(v) else v for name, v in options.items()}
    )

    # Dropout draws from the CPU's generator, so Megatron's tracker must switch that one.
    torch.cuda.manual_seed = torch.default_generator.manual_seed
    torch.cuda.get_rng_state = torch.cuda.random.get_rng_state = lambda *_, **__: torch.get_rng_state()
    torch.cuda.set_rng_state = torch._C._cuda_setRNGState = lambda state, *_: torch.set_rng_state(state)
    logging.getLogger("megatron.core.tensor_parallel.random").setLevel(logging.ERROR)


def import_megatron() -> None:
    """Imports Megatron without the modules that need Triton. Only kernels for GPUs are in them."""
    for name in NEED_TRITON:
        sys.modules[f"megatron.core.{name}"] = MagicMock()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # They say that Transformer Engine and Apex are missing.
        from megatron.core.tensor_parallel import random
        from megatron.training import initialize, training

    random._set_cuda_rng_state = lambda state, *_, **__: torch.set_rng_state(state)
    training.initialize_megatron = functools.partial(
        initialize.initialize_megatron, allow_no_cuda=True, skip_dependency_compilation=True
    )
    training.set_jit_fusion_options = training.warmup_training_kernels = lambda *_, **__: None
    training.report_memory = lambda *_, **__: None


if sys.version_info < (3, 12):
    imitate_python_3_12()
if not torch.cuda.is_available():
    os.environ.update(TORCHDYNAMO_DISABLE="1", CUDA_DEVICE_MAX_CONNECTIONS="1")
    redirect_cuda()
    import_megatron()
