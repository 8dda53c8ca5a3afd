"""Reads the sharded state dicts of a model's chunks. A rank has several under virtual pipelining."""

from collections.abc import Sequence
from typing import Any

import torch
from megatron.core.utils import unwrap_model

from tierctl.errors import Unsupported


def sharded_dicts_of(chunks: Sequence[Any]) -> list[Any]:
    """Returns each chunk's sharded state dict, with no prefix from a wrapper."""
    found = []
    for chunk in chunks:
        if getattr(getattr(chunk, "ddp_config", None), "use_megatron_fsdp", False):
            raise Unsupported("Megatron-FSDP is not supported; call Megatron's own save inside ckpt.save_dir")
        module = unwrap_model(chunk)
        group = getattr(getattr(module, "pg_collection", None), "dp_cp", None)
        found.append(module.sharded_state_dict(metadata=None if group is None else {"dp_cp_group": group}))
    return found


@torch.no_grad()
def finish_parameter_gather(chunks: Sequence[Any]) -> None:
    """Completes the weights, which `overlap_param_gather` leaves out of date until the next forward pass."""
    for chunk in chunks:
        if getattr(getattr(chunk, "ddp_config", None), "overlap_param_gather", False):
            chunk.start_param_sync(force_sync=True)
