"""Lets torchtitan 0.4.0 train with FSDP2 on the CPU and torch 2.13. Import it before torchtitan.

torchtitan is written for GPUs and torch 2.15, and needs none of this there. Nothing here concerns
checkpoints. Tensor, context, expert and pipeline parallelism do not work this way.
"""

import os
import sys
from importlib.util import find_spec
from unittest.mock import MagicMock

from torch.distributed import fsdp, pipelining
from torch.nn.functional import scaled_dot_product_attention

os.environ["TORCHDYNAMO_DISABLE"] = "1"

# torchtitan imports these large packages, but needs them only for other data, chat templates and plots.
for package, modules in {
    "array_record": ["array_record.python.array_record_data_source"],
    "datasets": ["datasets", "datasets.distributed"],
    "renderers": ["renderers", "renderers.configs"],
    "tensorboard": ["torch.utils.tensorboard"],
}.items():
    if not find_spec(package):
        sys.modules.update({name: MagicMock(name=name, __spec__=None) for name in modules})


def do_nothing(*_: object, **__: object) -> None:
    pass


def shard_on_one_axis(module, *, mesh, dp_mesh_dims=None, real=fsdp.fully_shard, **options):
    return real(module, mesh=mesh["dp_shard"], **options)


def one_precision(*, param_dtype_override_fn=None, real=fsdp.MixedPrecisionPolicy, **options):
    return real(**options)


class CpuAsDevice:
    """The functions of `torch.cuda` that torchtitan calls."""

    total_memory = 1 << 30
    set_device = synchronize = empty_cache = reset_peak_memory_stats = do_nothing

    def current_device(self) -> int:
        return 0

    def device_count(self) -> int:
        return 1

    def get_device_name(self, _: object) -> str:
        return "CPU"

    def get_device_properties(self, _: object) -> "CpuAsDevice":
        return self

    def memory_stats(self, _: object) -> dict[str, int]:
        return {}


def causal_attention(self, q_THK, k_THK, v_THV, **_):
    """Replaces a GPU kernel. torchtitan finds the arguments by these names."""
    by_head = [tensor.movedim(1, 0) for tensor in (q_THK, k_THK, v_THV)]
    return scaled_dot_product_attention(*by_head, is_causal=True).movedim(0, 1)


def patch_torch() -> None:
    fsdp.fully_shard, fsdp.MixedPrecisionPolicy = shard_on_one_axis, one_precision
    fsdp.FSDPModule.set_gradient_divide_factor = do_nothing  # It needs a reduction that gloo lacks.
    for name in ("PipelineStageInfo", "analyze_pipeline_activation_liveness"):
        vars(pipelining).setdefault(name, None)


def patch_torchtitan() -> None:
    import torchtitan.tools.utils

    # The other modules copy these two names when they are imported.
    vars(torchtitan.tools.utils).update(device_type="cpu", device_module=CpuAsDevice())

    import torchtitan.distributed.utils
    from torchtitan.models.common.attention.attention import VarlenInnerAttention

    torchtitan.distributed.utils.set_pg_timeouts = do_nothing
    VarlenInnerAttention.forward = causal_attention


patch_torch()
patch_torchtitan()
