"""Refuses the settings of a Hugging Face Trainer that cannot work with the tiers."""

from collections.abc import Iterable
from typing import Any

import transformers
from transformers.utils import is_sagemaker_mp_enabled, is_torch_xla_available

from tierctl.engine.integrations.scores import keeps_best
from tierctl.errors import PolicyError, UsageError
from tierctl.policies.config.schema import Best, Policy
from tierctl.tiers.util.log import log

_USE_A_FOLDER = (
    "use the plain Trainer, and have it write each checkpoint into the folder of "
    '"with ckpt.save_dir(step) as path"'
)

# The Trainer's private steps, without which its checkpoints would pass the tiers by in silence.
_STEPS = (
    "_validate_args", "_init_training_state", "_prepare_for_training", "_run_epoch", "_load_rng_state",
    "_maybe_log_save_evaluate", "_determine_best_metric", "_save_checkpoint", "_finalize_training",
    "set_initial_training_values",
)  # fmt: skip

# The loggers that can upload checkpoint folders: the attribute that says so, its values, and the remedy.
_UPLOADERS: dict[str, tuple[str, tuple[object, ...], str]] = {
    "WandbCallback": ("_log_model", ("checkpoint",), "set WANDB_LOG_MODEL=end"),
    "MLflowCallback": ("_log_artifacts", (True,), "unset HF_MLFLOW_LOG_ARTIFACTS"),
    "ClearMLCallback": ("_log_model", (True,), "set CLEARML_LOG_MODEL=FALSE"),
    "NeptuneCallback": ("_log_checkpoints", ("same", "last", "best"), "pass log_checkpoints=None"),
    "FlyteCallback": ("sync_checkpoints", (True,), "pass sync_checkpoints=False"),
}


def require_known_steps(trainer_class: type) -> None:
    if missing := [name for name in _STEPS if not hasattr(trainer_class, name)]:
        raise UsageError(
            f"the Trainer of transformers {transformers.__version__} has no {missing[0]}, which "
            'TieredTrainer builds on; run: pip install "tierctl[huggingface]"'
        )


def require_supported(trainer: Any) -> None:
    args, plugin = trainer.args, getattr(trainer.accelerator.state, "fsdp_plugin", None)
    fsdp = plugin.fsdp_version if plugin else (args.fsdp_plugin_args or {}).get("fsdp_version")
    refusals = (
        (args.deepspeed or trainer.is_deepspeed_enabled, "DeepSpeed, which saves by itself", _USE_A_FOLDER),
        (is_torch_xla_available(), "TPUs and torch_xla", _USE_A_FOLDER),
        (is_sagemaker_mp_enabled(), "SageMaker's model parallelism", _USE_A_FOLDER),
        (fsdp == 1, "FSDP1", f'set fsdp_config={{"version": 2}}, or {_USE_A_FOLDER}'),
        (
            trainer.is_distributed_loading_by_transformers,
            "a model that was sharded as it was loaded, which the Trainer cannot resume",
            f"shard it with fsdp=True, or {_USE_A_FOLDER}",
        ),
        (
            args.push_to_hub and args.hub_strategy != "end",
            "pushing checkpoints to the hub, since they are no folders in output_dir",
            f'set hub_strategy="end", or {_USE_A_FOLDER}',
        ),
        (
            args.save_only_model,
            "save_only_model, since a restart would go on without the optimizer",
            'leave it out; "tierctl export" gives the weights of any checkpoint',
        ),
        (
            args.auto_find_batch_size,
            "auto_find_batch_size, since a restart may find another size and skip the wrong data",
            "find the size with the plain Trainer, and set per_device_train_batch_size",
        ),
    )
    for applies, what, remedy in refusals:
        if applies:
            raise UsageError(f"TieredTrainer cannot work with {what}; {remedy}")
    if args.save_total_limit:
        log.warning("save_total_limit has no effect on the tiers; the policy's keep rules say what stays")


def no_search() -> UsageError:
    return UsageError(
        "TieredTrainer cannot work with a hyperparameter search, since each trial would resume the one "
        'before; give each trial a TieredTrainer with its own "run", or ' + _USE_A_FOLDER
    )


def require_no_uploader(callbacks: Iterable[Any]) -> None:
    """Some read their settings only once training has begun."""
    for callback in callbacks:
        for name in _UPLOADERS.keys() & {kind.__name__ for kind in type(callback).__mro__}:
            attribute, values, remedy = _UPLOADERS[name]
            if getattr(callback, attribute, None) in values:
                raise UsageError(
                    f"TieredTrainer cannot work with a {name} that uploads checkpoints, since they are no "
                    f"folders in output_dir; {remedy}, or {_USE_A_FOLDER}"
                )


def best_rule(args: Any) -> Best:
    """The rule that picks what the Trainer takes for the best."""
    metric = f"eval_{args.metric_for_best_model.removeprefix('eval_')}"
    return Best(metric=metric, mode="max" if args.greater_is_better else "min")


def require_best_to_be_kept(args: Any, policy: Policy) -> None:
    """By the policy itself, since `prune` and the nightly job know nothing of the Trainer."""
    if not args.load_best_model_at_end:
        return
    wanted = best_rule(args)
    lasting = [tier for tier in policy.tiers if tier.promote == "auto" and not tier.is_memory]
    if not any(keeps_best(tier, wanted.metric, wanted.mode) for tier in lasting):
        where = f'tier "{lasting[-1].name}"' if lasting else "an auto tier that is not in memory"
        raise PolicyError(
            "load_best_model_at_end needs the best checkpoint, which the policy may delete; add "
            f'"best: {{metric: {wanted.metric}, mode: {wanted.mode}}}" to the keep of {where}'
        )
