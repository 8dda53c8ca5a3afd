"""Refuses the DeepSpeed engines that a checkpoint could not resume exactly."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from tierctl.engine.integrations.deepspeed.cpu_adam import is_cpu_adam
from tierctl.engine.integrations.private import require_attributes
from tierctl.errors import Unsupported

TESTED_WITH = "DeepSpeed 0.20.4"

_ENGINE = (
    "global_steps", "global_samples", "skipped_steps", "micro_steps", "gradient_accumulation_steps",
    "optimizer", "basic_optimizer", "lr_scheduler", "torch_autocast_z0_gradscaler", "pipeline_parallelism",
    "has_moe_layers", "mp_world_size", "autotp_size", "zero_offload_optimizer", "zero_offload_param",
    "zero_partial_offload", "zero_quantized_weights", "zero_quantized_nontrainable_weights",
    "optimized_linear_base_weight_sharding", "curriculum_learning_enabled", "random_ltd_enabled",
    "is_deepcompile_active", "zero_optimization_partition_weights",
    "_config.quantization_config.subchannel.enabled",
    "_config.quantization_config.torchao.enabled",
)  # fmt: skip
_ZERO = ("optimizer", "loss_scaler.dynamic", "torch_autocast_gradscaler", "offloaded_states", "micro_step_id")

# DeepSpeed's wrappers of an optimizer, and what is read from each. Their subclasses keep further state.
_WRAPPERS = {
    "FP16_UnfusedOptimizer": (
        "optimizer", "loss_scale_config.dynamic_loss_scale", "fp16_groups", "fp32_groups",
    ),
    "FP16_Optimizer": (
        "optimizer", "loss_scale_config.dynamic_loss_scale", "fp16_groups", "fp32_groups_flat",
    ),
    "BF16_Optimizer": (
        "optimizer", "bf16_groups", "fp32_groups_flat_partition", "real_dp_process_group",
        "fp32_groups_has_gradients", "_relink_hp_params_optimizer_state",
    ),
    "DeepSpeedZeroOptimizer": (
        *_ZERO, "round_robin_bit16_groups", "round_robin_bit16_offsets", "single_partition_of_fp32_groups",
        "real_dp_process_group", "_relink_hp_params_optimizer_state",
    ),
    "DeepSpeedZeroOptimizer_Stage3": (
        *_ZERO, "fp16_groups", "fp32_partitioned_groups_flat", "sub_group_to_group_id",
        "aliased_fp32_sub_groups", "_epilogue_ran_this_backward", "empty_partition_cache",
        "checkpoint_event_epilogue",
    ),
    "DeepSpeedZeRoOffload": ("empty_partition_cache",),
}  # fmt: skip


def unsupported(what: str) -> Unsupported:
    return Unsupported(
        f"tierctl cannot resume a DeepSpeed engine with {what}; use DeepSpeed's own checkpoints on the "
        'tiers: "with ckpt.save_dir(step) as folder: engine.save_checkpoint(folder)", and '
        "engine.load_checkpoint within ckpt.restore_dir()"
    )


def require_supported(engine: Any) -> None:
    """Raises if the engine has state that the adapter does not know, or lacks an attribute that it reads."""
    require_attributes(engine, _ENGINE, TESTED_WITH)
    wrapper = engine.optimizer
    require_attributes(wrapper, _WRAPPERS.get(type(wrapper).__name__, ()), TESTED_WITH)
    if is_cpu_adam(engine.basic_optimizer):
        require_attributes(engine.basic_optimizer, ("opt_id", "ds_opt_adam.adam_update"), TESTED_WITH)
    for what, is_used in _features(engine):
        if is_used:
            raise unsupported(what)
    if getattr(wrapper, "offloaded_states", None):
        raise Unsupported("the DeepSpeed engine has offloaded its states; call engine.reload_states() first")


def _features(engine: Any) -> Iterator[tuple[str, object]]:
    """Yields each feature that is refused, with whether the engine uses it."""
    offloads = engine.zero_offload_optimizer(), engine.zero_offload_param()
    yield "NVMe offload", any(offload and offload.device == "nvme" for offload in offloads)
    yield "an offload ratio below 1", engine.zero_partial_offload() != 1
    yield "pipeline parallelism", engine.pipeline_parallelism
    yield "tensor parallelism", engine.mp_world_size > 1 or engine.autotp_size() > 1
    yield "MoE layers", engine.has_moe_layers
    yield "sharded base weights of OptimizedLinear", engine.optimized_linear_base_weight_sharding
    yield "quantized weights", engine.zero_quantized_weights() or engine.zero_quantized_nontrainable_weights()
    quantization = engine._config.quantization_config
    yield "quantized training", quantization.subchannel.enabled or quantization.torchao.enabled
    yield "curriculum learning", engine.curriculum_learning_enabled()
    yield "random layerwise token dropping", engine.random_ltd_enabled()
    yield "DeepCompile", engine.is_deepcompile_active()
    wrapper, basic = engine.optimizer, engine.basic_optimizer
    yield f"a {type(wrapper).__name__}", wrapper is not basic and type(wrapper).__name__ not in _WRAPPERS
    if basic is not None:
        yield "Muon", any(group.get("use_muon") for group in basic.param_groups)
        is_standard = getattr(type(basic), "state_dict", None) is Optimizer.state_dict
        yield f"a {type(basic).__name__}, which has a state_dict of its own", not is_standard


def require_no_gradients(wrapper: Any, parameters: Iterable[Tensor]) -> None:
    """Raises between a backward pass and its optimizer step, since gradients are not part of a checkpoint."""
    kind = type(wrapper).__name__
    if kind == "DeepSpeedZeroOptimizer":
        has_taken_some = wrapper.micro_step_id >= 0
    elif kind == "DeepSpeedZeroOptimizer_Stage3":
        has_taken_some = wrapper.micro_step_id > 0 or wrapper._epilogue_ran_this_backward
    else:
        has_taken_some = kind == "BF16_Optimizer" and any(map(any, wrapper.fp32_groups_has_gradients))
    if has_taken_some or any(parameter.grad is not None for parameter in parameters):
        raise Unsupported(
            "the DeepSpeed engine is accumulating gradients, which a checkpoint does not hold; save and "
            "restore only after an engine.step() that has advanced engine.global_steps"
        )
