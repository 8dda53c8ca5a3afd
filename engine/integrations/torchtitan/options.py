"""Reconciles the options of torchtitan's checkpointer with a policy, and refuses those that conflict."""

from dataclasses import fields
from typing import Any

from torchtitan.components.checkpointer import CheckpointManager
from torchtitan.config import derive

from tierctl.errors import UsageError
from tierctl.policies.config.load import load_policy
from tierctl.policies.config.schema import Policy

TESTED_WITH = "torchtitan 0.4.0"

_HONOURED = {
    "async_mode", "enable_first_step_checkpoint", "exclude_from_loading", "export_dtype", "folder",
    "initial_load_in_hf", "initial_load_in_hf_quantized", "initial_load_model_only", "initial_load_path",
    "interval", "keep_latest_k", "last_save_in_hf", "last_save_model_only", "load_only", "load_step",
    "purge_exempt",
}  # fmt: skip
_SNAPSHOTS = {"async": "eager", "async_with_pinned_mem": "lazy"}


def _default_of(option: str) -> Any:
    """Returns torchtitan's default for an option of its checkpointer."""
    field = next(field for field in fields(CheckpointManager.Config) if field.name == option)
    return field.default_factory() if callable(field.default_factory) else field.default


def folder_config(config: Any) -> Any:
    """Returns the config for the work that torchtitan's own manager does in `folder`. It deletes nothing."""
    interval = 1 if config.interval is None else config.interval
    return derive(config, CheckpointManager.Config, interval=interval, keep_latest_k=0, async_mode="disabled")


def policy_for(config: Any) -> Policy:
    """Loads the config's policy, checks the options against it, and chooses the kind of snapshot."""
    for option in sorted({field.name for field in fields(CheckpointManager.Config)} - _HONOURED):
        if getattr(config, option) != _default_of(option):
            raise UsageError(
                f"tierctl does not know checkpointer.{option}; leave it out, or install {TESTED_WITH}"
            )
    policy = load_policy(config.policy)
    if config.keep_latest_k is not None:
        _require_same_retention(config.keep_latest_k, policy)
    save = policy.save.model_copy(update={"snapshot": _snapshot_for(config.async_mode, policy)})
    return policy.model_copy(update={"save": save})


def _require_same_retention(count: int, policy: Policy) -> None:
    """Requires the rule to be in the policy, since `prune` and the nightly job do not read the recipe."""
    on_disk = [tier for tier in policy.tiers if tier.promote == "auto" and not tier.is_memory]
    if not any(tier.rules.last == count if tier.rules else count == 0 for tier in on_disk):
        where = f'tier "{on_disk[-1].name}"' if on_disk else "an auto tier that is not in memory"
        change = f'give {where} "keep: {{last: {count}}}"' if count else f"remove the keep of {where}"
        raise UsageError(
            f"checkpointer.keep_latest_k is {count}, but the policy decides what is kept; {change}, or set "
            "keep_latest_k=None"
        )


def _snapshot_for(async_mode: str | None, policy: Policy) -> str:
    if async_mode not in (None, "disabled", *_SNAPSHOTS):
        raise UsageError(
            f'checkpointer.async_mode is "{async_mode}"; use None, "disabled", "async" or '
            '"async_with_pinned_mem"'
        )
    wanted = _SNAPSHOTS.get(async_mode or "")
    if "snapshot" not in policy.save.model_fields_set:
        return wanted or "lazy"
    if wanted not in (None, policy.save.snapshot):
        raise UsageError(
            f'checkpointer.async_mode is "{async_mode}", which means {wanted} snapshots, but the policy has '
            f'"snapshot: {policy.save.snapshot}"; remove that, or set async_mode=None'
        )
    return policy.save.snapshot
