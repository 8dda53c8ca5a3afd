"""A ModelCheckpoint for Lightning whose checkpoints go through the tiers."""

from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import Strategy
from lightning.pytorch.strategies.launchers import _MultiProcessingLauncher
from lightning.pytorch.utilities.exceptions import SIGTERMException
from torch import Tensor

from tierctl.engine.integrations.lightning_format import check_hyperparameters
from tierctl.engine.integrations.lightning_io import TieredCheckpointIO, load_checkpoint
from tierctl.engine.run import log
from tierctl.engine.state.rng import RNG
from tierctl.errors import PolicyError, UsageError
from tierctl.policies.lineage import LATEST
from tierctl.policies.load import PolicySource, load_policy
from tierctl.policies.schema import Policy, TierPolicy

__all__ = ["TieredCheckpoint", "load_checkpoint"]

_NOT_TAKEN = {
    "dirpath": "the policy's tiers say where checkpoints lie",
    "filename": "a checkpoint is named by its step",
    "save_weights_only": 'a run could not resume from that; "tierctl export --key model" gives the weights',
}


class TieredCheckpoint(ModelCheckpoint):
    """Takes ModelCheckpoint's place among a trainer's callbacks. Resume with `ckpt_path="last"`."""

    def __init__(self, policy: PolicySource, **options: Any) -> None:
        """`options` are ModelCheckpoint's. They say when to save; the policy says what stays."""
        for name, reason in _NOT_TAKEN.items():
            if options.get(name):
                raise UsageError(f"TieredCheckpoint takes no {name}: {reason}")
        # Every save is the last one, so none needs a second.
        options.update(save_last=False, enable_version_counter=False)
        super().__init__(**options)
        self.policy = load_policy(policy)
        if self.monitor:
            _require_best_kept(self.policy, self.monitor, self.mode, max(1, self.save_top_k))
        self._io = TieredCheckpointIO(self.policy)
        self._saved_step = self._scored_step = self._step_before_batch = 0
        self._metrics_before_batch: dict[str, Tensor] = {}
        self._is_mid_epoch = False

    def save(self, trainer: Trainer, pin: str | None = None) -> None:
        """Save now, as from another callback's hook. Every rank calls it."""
        self.last_model_path = self._io.path(trainer.global_step)
        if self.monitor is None:
            self.best_model_path = self.last_model_path
        elif (score := self._new_score(trainer)) is not None:
            scores = self._monitor_candidates(trainer) | {self.monitor: torch.tensor(float(score))}
            super()._save_topk_checkpoint(trainer, scores)
            self._scored_step = trainer.global_step
        facts = {
            "metrics": self._fresh_metrics(trainer),
            "generators": self._io.ranks.gather(RNG().state_dict()),
            "pin": pin,
        }
        trainer.save_checkpoint(self.last_model_path, weights_only=False, storage_options=facts)
        self._saved_step = trainer.global_step

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """ModelCheckpoint's would pick a new folder for each job, and forget the best scores with it."""
        _require_fitting_trainer(trainer, self.policy)
        self._io.attach(trainer)
        if stage == "fit":
            check_hyperparameters(pl_module)
            check_hyperparameters(trainer.datamodule)  # type: ignore[attr-defined]
            self._io.open()

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        progress = checkpoint.get("loops", {}).get("fit_loop", {}).get("epoch_loop.batch_progress", {})
        self._is_mid_epoch = not progress.get("is_last_batch")

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Starting a data loader draws a seed, as the next epoch would have. In mid-epoch, nothing would have.
        if not self._is_mid_epoch:
            self._restore_generators()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        self._saved_step = self._scored_step = self._last_global_step_saved = trainer.global_step
        if not _is_dry_run(trainer):
            self._io.begin(trainer.global_step)
        if self._is_mid_epoch:
            self._restore_generators()

    def on_train_batch_start(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self._step_before_batch = trainer.global_step
        self._metrics_before_batch = dict(trainer.callback_metrics)

    def on_train_batch_end(self, trainer: Trainer, *arguments: Any, **keywords: Any) -> None:
        super().on_train_batch_end(trainer, *arguments, **keywords)
        if trainer.global_step != self._step_before_batch:  # Accumulated gradients are not saved.
            self._follow_policy(trainer, can_wait=trainer.is_last_batch)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_validation_end(trainer, pl_module)
        if self._io.has_begun and not trainer.is_last_batch:
            self._save_again_if_scored(trainer)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_epoch_end(trainer, pl_module)
        self._save_again_if_scored(trainer)
        self._follow_policy(trainer, can_wait=False)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._save_if_new(trainer)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        try:
            if self._should_save_on_exception(trainer) and self._io.has_begun:
                self._save_if_new(trainer)
        finally:
            # Left to Lightning, this would come after the close, and put the Checkpointer's handler back.
            trainer._signal_connector.teardown()
            self._io.close(exception)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._io.close()

    def format_checkpoint_name(self, *_: Any, **__: Any) -> str:
        return self.last_model_path

    def _find_last_checkpoints(self, trainer: Trainer) -> set[str]:
        return {self._io.path(LATEST)}

    def _save_topk_checkpoint(self, trainer: Trainer, monitor_candidates: dict[str, Tensor]) -> None:
        """A step that is not among the best is saved too, since a restart needs the latest."""
        if self.monitor and self.monitor not in monitor_candidates:
            super()._save_topk_checkpoint(trainer, monitor_candidates)  # It warns or raises.
        self.save(trainer)
        self._last_global_step_saved = trainer.global_step

    def _save_checkpoint(self, trainer: Trainer, filepath: str) -> None:
        """ModelCheckpoint only keeps the scores."""

    def _should_remove_checkpoint(self, trainer: Trainer, previous: str, current: str) -> bool:
        return False

    def _follow_policy(self, trainer: Trainer, can_wait: bool) -> None:
        """A save that `can_wait` is left to the end of the epoch, where it gets that epoch's metrics."""
        is_due, must_stop = self._io.poll(trainer)
        if must_stop or (is_due and not can_wait):
            self._save_if_new(trainer)
        if must_stop:
            # Not `should_stop`, which would validate first, and then count the epoch as complete.
            raise SIGTERMException

    def _save_if_new(self, trainer: Trainer) -> None:
        if trainer.global_step != self._saved_step and not _is_dry_run(trainer):
            self.save(trainer)

    def _save_again_if_scored(self, trainer: Trainer) -> None:
        """The step was saved before it was validated. The later form takes its place."""
        if self.monitor and trainer.global_step == self._saved_step and self._new_score(trainer) is not None:
            self.save(trainer)

    def _new_score(self, trainer: Trainer) -> float | None:
        """Rank 0's, since the policy's `best` goes by that."""
        if trainer.global_step == self._scored_step:
            return None
        return self._io.ranks.from_first(lambda: self._fresh_metrics(trainer).get(str(self.monitor)))

    def _fresh_metrics(self, trainer: Trainer) -> dict[str, float]:
        """Lightning goes on showing the last validation's score, which these weights have not earned."""
        return {"epoch": trainer.current_epoch, "step": trainer.global_step} | {
            name: value.item()
            for name, value in trainer.callback_metrics.items()
            if value is not self._metrics_before_batch.get(name) and _is_metric(name, value)
        }

    def _restore_generators(self) -> None:
        saved, ranks = self._io.generators, self._io.ranks
        if saved and len(saved) == ranks.size:
            RNG().load_state_dict(saved[ranks.rank])
        elif saved and not ranks.rank:
            log.warning("the checkpoint has the random state of %d ranks; it is left as it is", len(saved))


def _is_metric(name: str, value: object) -> bool:
    return name.isprintable() and isinstance(value, Tensor) and value.numel() == 1 and not value.is_complex()


def _is_dry_run(trainer: Trainer) -> bool:
    return bool(trainer.fast_dev_run)  # type: ignore[attr-defined]


def _require_best_kept(policy: Policy, metric: str, mode: str, count: int) -> None:
    def keeps_them(tier: TierPolicy) -> bool:
        if tier.keep is None:
            return tier.every is None
        return any(
            (best.metric, best.mode) == (metric, mode) and best.count >= count for best in tier.keep.best
        )

    lasting = (t for t in policy.tiers if t.training_access and t.promote != "manual" and not t.is_memory)
    if not any(map(keeps_them, lasting)):
        raise PolicyError(
            f'monitor="{metric}" would name checkpoints that the policy deletes; add '
            f'"best: {{metric: {metric}, mode: {mode}, count: {count}}}" to the keep of a tier on disk'
        )


def _require_fitting_trainer(trainer: Trainer, policy: Policy) -> None:
    kind = type(trainer.strategy)
    if (kind.save_checkpoint, kind.load_checkpoint) != (Strategy.save_checkpoint, Strategy.load_checkpoint):
        raise UsageError(
            f"{kind.__name__} writes its checkpoints itself, where TieredCheckpoint cannot take them; "
            'use strategy="ddp", or call trainer.save_checkpoint inside Checkpointer.save_dir'
        )
    if policy.save.on_signal and isinstance(trainer.strategy.launcher, _MultiProcessingLauncher):
        raise UsageError(
            "with a spawn or fork strategy, a signal reaches the launcher and not the ranks; "
            'use strategy="ddp", or remove save.on_signal from the policy'
        )
    if sum(isinstance(callback, TieredCheckpoint) for callback in trainer.checkpoint_callbacks) > 1:
        raise UsageError(
            "a trainer takes one TieredCheckpoint; the policy's save.every and keep rules can add to its own"
        )
