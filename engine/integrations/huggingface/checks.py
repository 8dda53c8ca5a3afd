"""Refuses the settings of a Hugging Face Trainer that cannot work with the tiers."""

from collections.abc import Iterable
from typing import Any

import transformers
from transformers.utils import is_sagemaker_mp_enabled, is_torch_xla_available

from tierctl.engine.integrations.scores import keeps_best
from tierctl.errors import PolicyError, UsageError
from tierctl.policies.config.keep_rules.best import Best
from tierctl.policies.config.schema import Policy
from tierctl.tiers.util.log import log

_USE_A_FOLDER = (
    "use the plain Trainer, and have it write each checkpoint into the folder of "
    '"with ckpt.save_dir(step) as path"'
)

# The methods that TieredTrainer overrides. If one is renamed, checkpoints could silently bypass the tiers.
_OVERRIDDEN = (
    "_validate_args", "_init_training_state", "_prepare_for_training", "_run_epoch", "_load_rng_state",
    "_maybe_log_save_evaluate", "_determine_best_metric", "_save_checkpoint", "_finalize_training",
    "set_initial_training_values",
)  # fmt: skip

# Loggers that can upload checkpoint folders: the attribute that enables it, its values, and the remedy.
_UPLOADERS: dict[str, tuple[str, tuple[object, ...], str]] = {
    "WandbCallback": ("_log_model", ("checkpoint",), "set WANDB_LOG_MODEL=end"),
    "MLflowCallback": ("_log_artifacts", (True,), "unset HF_MLFLOW_LOG_ARTIFACTS"),
    "ClearMLCallback": ("_log_model", (True,), "set CLEARML_LOG_MODEL=FALSE"),
    "NeptuneCallback": ("_log_checkpoints", ("same", "last", "best"), "pass log_checkpoints=None"),
    "FlyteCallback": ("sync_checkpoints", (True,), "pass sync_checkpoints=False"),
}


def require_known_methods(trainer_class: type) -> None:
    """Refuses a version of transformers whose Trainer lacks a method that TieredTrainer overrides."""
    if missing := [name for name in _OVERRIDDEN if not hasattr(trainer_class, name)]:
        raise UsageError(
            f"the Trainer of transformers {transformers.__version__} has no {missing[0]}, which "
            'TieredTrainer overrides; run: pip install "tierctl[huggingface]"'
        )


def _unsupported(what: str, remedy: str) -> UsageError:
    return UsageError(f"TieredTrainer cannot work with {what}; {remedy}")


def require_supported(trainer: Any) -> None:
    """Refuses the Trainer's settings that cannot work with the tiers."""
    args = trainer.args
    plugin = getattr(trainer.accelerator.state, "fsdp_plugin", None)
    fsdp_version = plugin.fsdp_version if plugin else (args.fsdp_plugin_args or {}).get("fsdp_version")
    if is_torch_xla_available():
        raise _unsupported("TPUs and torch_xla", _USE_A_FOLDER)
    if is_sagemaker_mp_enabled():
        raise _unsupported("SageMaker's model parallelism", _USE_A_FOLDER)
    if fsdp_version == 1:
        raise _unsupported("FSDP1", f'set fsdp_config={{"version": 2}}, or {_USE_A_FOLDER}')
    if trainer.is_distributed_loading_by_transformers:
        what = "a model that was sharded as it was loaded, which the Trainer cannot resume"
        raise _unsupported(what, f"shard it with fsdp=True, or {_USE_A_FOLDER}")
    if args.push_to_hub and args.hub_strategy != "end":
        what = "pushing checkpoints to the hub, since they are not folders in output_dir"
        raise _unsupported(what, f'set hub_strategy="end", or {_USE_A_FOLDER}')
    if args.save_only_model:
        what = "save_only_model, since a restart would continue without the optimizer's state"
        raise _unsupported(what, 'leave it out; "tierctl export" gives the weights of any checkpoint')
    if args.auto_find_batch_size:
        what = "auto_find_batch_size, since a restart may find another size and skip the wrong data"
        raise _unsupported(what, "find the size with the plain Trainer, and set per_device_train_batch_size")
    if args.save_total_limit:
        log.warning("save_total_limit has no effect on the tiers; the policy's keep rules apply instead")


def search_error() -> UsageError:
    """The error for a hyperparameter search."""
    what = "a hyperparameter search, since each trial would resume the previous one"
    return _unsupported(what, f'give each trial a TieredTrainer with its own "run", or {_USE_A_FOLDER}')


def require_no_uploader(callbacks: Iterable[Any]) -> None:
    """Refuses loggers that upload checkpoints. Some read their settings only once training has begun."""
    for callback in callbacks:
        for name in _UPLOADERS.keys() & {kind.__name__ for kind in type(callback).__mro__}:
            attribute, values, remedy = _UPLOADERS[name]
            if getattr(callback, attribute, None) in values:
                what = f"a {name} that uploads checkpoints, since they are not folders in output_dir"
                raise _unsupported(what, f"{remedy}, or {_USE_A_FOLDER}")


def best_rule(args: Any) -> Best:
    """The `best` rule that matches the Trainer's `metric_for_best_model`."""
    metric = f"eval_{args.metric_for_best_model.removeprefix('eval_')}"
    return Best(metric=metric, mode="max" if args.greater_is_better else "min")


def require_best_to_be_kept(args: Any, policy: Policy) -> None:
    """Requires the policy to keep the checkpoint that `load_best_model_at_end` needs.

    The rule must be in the policy itself, because `prune` and the nightly job do not know the Trainer's
    settings.
    """
    if not args.load_best_model_at_end:
        return
    wanted = best_rule(args)
    on_disk = [tier for tier in policy.tiers if tier.promote == "auto" and not tier.is_memory]
    if not any(keeps_best(tier, wanted.metric, wanted.mode, or_weights=True) for tier in on_disk):
        where = f'tier "{on_disk[-1].name}"' if on_disk else "an auto tier that is not in memory"
        raise PolicyError(
            "load_best_model_at_end needs the best checkpoint, which the policy may delete; add "
            f'"best: {{metric: {wanted.metric}, mode: {wanted.mode}}}" to the keep of {where}'
        )
