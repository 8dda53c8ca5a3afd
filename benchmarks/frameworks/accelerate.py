"""Compares an Accelerator in the state with `save_state` and `load_state`, under FSDP2."""

import os

import torch
from accelerate import Accelerator, DistributedType, FullyShardedDataParallelPlugin, PartialState

from benchmarks.frameworks.common import Methods, compare, in_folder, with_checkpointer
from benchmarks.frameworks.gpt2 import new_batch, new_model
from benchmarks.harness import Bench, Report


def _set_up(bench: Bench) -> Methods:
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="1")  # Unused: the process group exists.
    if not torch.cuda.is_available():  # Accelerate allows FSDP only if it believes that it has GPUs.
        PartialState(cpu=True).distributed_type = DistributedType.MULTI_GPU
    plugin = FullyShardedDataParallelPlugin(fsdp_version=2, auto_wrap_policy="transformer_based_wrap")
    accelerator, model = Accelerator(fsdp_plugin=plugin), new_model()
    model, optim = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), 1e-5))
    batch = new_batch().to(accelerator.device)
    accelerator.backward(model(batch, labels=batch).loss)
    optim.step()
    optim.zero_grad()
    return Methods(
        weights=lambda: model.lm_head.weight.to_local(),
        own=in_folder(bench.disk / "own", accelerator.save_state, accelerator.load_state),
        tiered=with_checkpointer(bench.policy("run"), lambda: {"accelerator": accelerator}),
    )


def run(bench: Bench) -> Report:
    return compare(bench, "Accelerate FSDP2", _set_up)
