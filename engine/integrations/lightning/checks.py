"""Refuses, before training starts, the trainers and options with which TieredCheckpoint cannot work."""

from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import Strategy
from lightning.pytorch.strategies.launchers import _MultiProcessingLauncher

from tierctl.engine.integrations.lightning import sharded
from tierctl.engine.integrations.private import require_attributes
from tierctl.engine.integrations.scores import keeps_best
from tierctl.errors import PolicyError, UsageError
from tierctl.policies.config.schema import Policy

# The private attributes that tierctl overrides or sets. Reading one that is gone fails by itself.
_OVERRIDDEN = (
    "_find_last_checkpoints", "_save_topk_checkpoint", "_save_last_checkpoint", "_save_checkpoint",
    "_should_remove_checkpoint",
)  # fmt: skip
_IN_FIT_LOOP = ("_combined_loader_states_to_load", "_load_combined_loader_states")
_REFUSED_OPTIONS = {
    "dirpath": "the policy's tiers say where checkpoints are stored",
    "filename": "a checkpoint is named by its step",
    "save_weights_only": 'a run could not resume from that; "tierctl export --key model" gives the weights',
}


def require_supported_options(options: dict[str, Any]) -> None:
    for name, reason in _REFUSED_OPTIONS.items():
        if options.get(name):
            raise UsageError(f"TieredCheckpoint takes no {name}: {reason}")


def require_best_kept(policy: Policy, metric: str, mode: str, count: int) -> None:
    """Requires the policy to keep the `count` best checkpoints on disk. A `count` of -1 means all."""
    on_disk = (t for t in policy.tiers if t.training_access and t.promote != "manual" and not t.is_memory)
    if any(keeps_best(tier, metric, mode, count) for tier in on_disk):
        return
    if count < 0:
        raise PolicyError(
            "save_top_k=-1 would refer to checkpoints that the policy deletes; "
            'set it to the count of a "best" rule, or remove "keep" and "every" from a tier on disk'
        )
    raise PolicyError(
        f'monitor="{metric}" would refer to checkpoints that the policy deletes; add '
        f'"best: {{metric: {metric}, mode: {mode}, count: {count}}}" to the keep of a tier on disk'
    )


def require_supported_trainer(trainer: object, policy: Policy, callback_type: type) -> None:
    if not isinstance(trainer, Trainer):
        raise UsageError(
            'TieredCheckpoint needs a Trainer from the package "lightning"; '
            "import lightning.pytorch wherever you import pytorch_lightning"
        )
    require_attributes(ModelCheckpoint, _OVERRIDDEN, sharded.TESTED_WITH)
    require_attributes(trainer.fit_loop, _IN_FIT_LOOP, sharded.TESTED_WITH)
    kind = type(trainer.strategy)
    known = [(each.save_checkpoint, each.load_checkpoint) for each in (Strategy, *sharded.STRATEGIES)]
    if (kind.save_checkpoint, kind.load_checkpoint) not in known:
        raise UsageError(
            f"{kind.__name__} writes its checkpoints itself, and bypasses TieredCheckpoint; "
            "use DDP, FSDP or ModelParallel, or call trainer.save_checkpoint inside Checkpointer.save_dir"
        )
    if policy.save.on_signal and isinstance(trainer.strategy.launcher, _MultiProcessingLauncher):
        raise UsageError(
            "with a spawn or fork strategy, a signal reaches the launcher and not the ranks; "
            'use strategy="ddp", or remove save.on_signal from the policy'
        )
    if sum(isinstance(callback, callback_type) for callback in trainer.checkpoint_callbacks) > 1:
        raise UsageError(
            "a trainer takes only one TieredCheckpoint; to save or keep more, use save.every and keep rules"
        )
