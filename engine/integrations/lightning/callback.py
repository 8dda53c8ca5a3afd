"""A Lightning ModelCheckpoint that saves to the tiers."""

import time
from collections.abc import Mapping
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities.exceptions import SIGTERMException
from torch import Tensor

from tierctl.engine.integrations.lightning import checks
from tierctl.engine.integrations.lightning.exact_resume.loops import SafePointHooks, fit_loop_of, install
from tierctl.engine.integrations.lightning.format import check_hyperparameters
from tierctl.engine.integrations.lightning.io import BEST, TieredCheckpointIO
from tierctl.engine.integrations.scores import BestScores
from tierctl.engine.save.tags import as_tags
from tierctl.engine.storage.journal import OnEvent
from tierctl.errors import UsageError
from tierctl.policies.config.load import PolicySource, load_policy
from tierctl.policies.planning.lineage import LATEST
from tierctl.tiers.format.manifest import Metrics
from tierctl.tiers.util.log import log

_IN_A_HOOK = "it was saved in the middle of a step or of its hooks"
_ACCUMULATING = "the gradients that had been accumulated were not saved"


class TieredCheckpoint(ModelCheckpoint, SafePointHooks):
    """Replaces ModelCheckpoint among a trainer's callbacks. Resume with `ckpt_path="last"`.

    ModelCheckpoint's hooks only mark a save as pending. The save happens at the next safe point of the loops.
    """

    def __init__(
        self,
        policy: PolicySource,
        *,
        on_event: OnEvent | None = None,
        tags: Mapping[str, str] | None = None,
        **options: Any,
    ) -> None:
        """`options` are ModelCheckpoint's. They decide when to save, and the policy decides what is kept.

        `on_event` and `tags` are those of the Checkpointer and its `save`. Each save reads `tags` anew.
        """
        as_tags(tags)
        self._tags = tags
        checks.require_supported_options(options)
        options.update(save_last=bool(options.get("save_last")), enable_version_counter=False)
        super().__init__(**options)
        self.policy = load_policy(policy)
        if self._tracks_best:
            checks.require_best_kept(self.policy, str(self.monitor), self.mode, self.save_top_k)
        self._io = TieredCheckpointIO(self.policy, on_event)
        self.best_model_path = self._io.path(BEST)
        self._best_scores = BestScores(self.policy)
        self._save_is_pending = self._has_validated = False
        self._step_before_batch = -1
        self._metrics_before_batch: dict[str, Tensor] = {}
        self._metrics_after_batch: dict[str, Tensor] = {}
        self._saved_metrics: list[str] = []

    def save(self, trainer: Trainer, pin: str | None = None) -> None:
        """Saves now, for example from another callback's hook. Every rank must call it.

        Only a save at a safe point resumes exactly, so another save follows at the next one.
        """
        if not self._io.has_begun:
            raise UsageError(
                "TieredCheckpoint.save works only during a fit that saves checkpoints, after on_train_start"
            )
        self._save(trainer, _IN_A_HOOK, pin=pin)
        self._save_is_pending = True

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Checks the trainer, and installs the CheckpointIO and, for a fit, the loops.

        It skips `ModelCheckpoint.setup`, which would pick a new folder and forget the best scores.
        """
        checks.require_supported_trainer(trainer, self.policy, TieredCheckpoint)
        self._io.attach(trainer)
        if stage == "fit":
            check_hyperparameters(pl_module)
            check_hyperparameters(trainer.datamodule)  # type: ignore[attr-defined]
            install(trainer)
            if self.best_model_path == self._io.path(BEST):
                self.best_model_path = ""
            self._io.open()

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"podium": self._best_scores.values, "metrics": self._saved_metrics}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._best_scores.values = state_dict.get("podium", {})
        self._saved_metrics = state_dict.get("metrics", [])

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        resumed, metrics = fit_loop_of(trainer).resumed, trainer.callback_metrics
        self._save_is_pending = resumed is not None and resumed.has_pending_hooks
        self._last_global_step_saved, self._step_before_batch = trainer.global_step, -1
        self._metrics_before_batch = {k: v for k, v in metrics.items() if k not in self._saved_metrics}
        self._metrics_after_batch = dict(metrics)
        if not trainer.fast_dev_run:  # type: ignore[attr-defined]
            self._io.begin(trainer.global_step)

    def on_train_batch_start(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self._step_before_batch, self._has_validated = trainer.global_step, False
        self._metrics_before_batch = dict(trainer.callback_metrics)

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        """Marks a due save as pending. The base method would drop a save before the first score."""
        self._metrics_after_batch = dict(trainer.callback_metrics)
        steps, interval = self._every_n_train_steps, self._train_time_interval
        now = time.monotonic()
        is_due = steps > 0 and trainer.global_step // steps > self._step_before_batch // steps
        if interval is not None:
            elapsed = now - (self._last_time_checked or now)
            [is_due] = self._io.ranks.on_any(elapsed >= interval.total_seconds())
        if is_due:
            self._last_time_checked = now
            self._save_is_pending |= bool(self.save_top_k or self.save_last)

    def on_validation_due(self, trainer: Trainer) -> None:
        """Saves before the validation if the job is being preempted."""
        self._has_validated = True
        if self._io.has_begun and not self._is_accumulating(trainer):
            _, must_stop = self._io.poll(trainer)
            if must_stop and self._is_unsaved(trainer):  # The validation may outlast the job.
                self._save(trainer)
                self._save_is_pending = True

    def on_safe_point(self, trainer: Trainer, is_epoch_end: bool) -> None:
        """Makes the pending or due save, and ends the job if it is being preempted."""
        if not self._io.has_begun:
            return
        is_best = (is_epoch_end or self._has_validated) and self._has_best_score(trainer)
        if self._is_accumulating(trainer) and not is_epoch_end:
            if is_best:
                self._save(trainer, _ACCUMULATING)
                self._save_is_pending = True
            return
        is_due, must_stop = self._io.poll(trainer)
        is_last = must_stop or (is_epoch_end and fit_loop_of(trainer).is_finished)
        if self._save_is_pending or is_best or ((is_due or is_last) and self._is_unsaved(trainer)):
            self._save(trainer)
        if must_stop:
            # Setting `should_stop` instead would run an unscheduled validation and the end hooks.
            raise SIGTERMException

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self._io.has_begun:
            return
        if self._is_unsaved(trainer):  # A hook raised StopIteration.
            self._save(trainer, _IN_A_HOOK)
        if self._tracks_best and not self.best_model_path and trainer.is_global_zero:
            log.warning('no saved step logged "%s", so there is no best_model_path', self.monitor)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        try:
            if self._should_save_on_exception(trainer) and self._io.has_begun:
                if not isinstance(exception, SIGTERMException):
                    self._save(trainer, _IN_A_HOOK)
                else:
                    self._save(trainer, _ACCUMULATING if self._is_accumulating(trainer) else None)
        finally:
            # Lightning would do this after the close, and so reinstall the Checkpointer's signal handler.
            trainer._signal_connector.teardown()
            self._io.close(exception)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._io.close()

    def format_checkpoint_name(self, *_: Any, **__: Any) -> str:
        return self.last_model_path

    def _find_last_checkpoints(self, trainer: Trainer) -> set[str]:
        others = (c for c in trainer.checkpoint_callbacks if isinstance(c, ModelCheckpoint))
        self._io.last_files = {f for c in others for f in ModelCheckpoint._find_last_checkpoints(c, trainer)}
        return {self._io.path(LATEST)}

    def _save_topk_checkpoint(self, trainer: Trainer, monitor_candidates: dict[str, Tensor]) -> None:
        """Marks a save as pending, even if the step is not among the best: a restart needs the latest."""
        if self.monitor and self.monitor not in monitor_candidates:
            super()._save_topk_checkpoint(trainer, monitor_candidates)  # It warns or raises.
        self._save_is_pending |= bool(self.save_top_k or self.save_last)

    def _save_last_checkpoint(self, trainer: Trainer, monitor_candidates: dict[str, Tensor]) -> None:
        """Does nothing: every save is also the last checkpoint."""

    def _save_checkpoint(self, trainer: Trainer, filepath: str) -> None:
        """Does nothing: ModelCheckpoint only tracks the scores, and `_save` writes the checkpoint."""

    def _should_remove_checkpoint(self, trainer: Trainer, previous: str, current: str) -> bool:
        return False

    @property
    def _tracks_best(self) -> bool:
        return bool(self.monitor and self.save_top_k)

    def _is_accumulating(self, trainer: Trainer) -> bool:
        return trainer.global_step == self._step_before_batch

    def _is_unsaved(self, trainer: Trainer) -> bool:
        return trainer.global_step != self._last_global_step_saved

    def _has_best_score(self, trainer: Trainer) -> bool:
        """Whether the scores of the validation or of the epoch's end are among the best."""
        scores = self._logged_since(trainer, self._metrics_after_batch)
        if self._best_scores.would_be_kept(scores):
            return True
        score = self._new_score(trainer, scores)
        return score is not None and self.check_monitor_top_k(trainer, score)

    def _save(self, trainer: Trainer, caveat: str | None = None, pin: str | None = None) -> None:
        """Saves the current step. `caveat` says why a resume from it may not be exact."""
        step, loop = trainer.global_step, fit_loop_of(trainer)
        metrics: Metrics = {"epoch": max(0, loop.last_epoch), "step": step}
        metrics |= self._logged_since(trainer, self._metrics_before_batch)
        self.last_model_path = self._io.path(step)
        if self.monitor is None:
            self.best_model_path = self.last_model_path
        elif (score := self._new_score(trainer, metrics)) is not None:
            candidates = self._monitor_candidates(trainer) | {self.monitor: score}
            self._save_monitor_checkpoint(trainer, candidates)
        self._best_scores.record(step, metrics)
        self._saved_metrics = list(metrics)
        positions = self._io.ranks.gather(vars(loop.position([caveat] if caveat else [])))
        resume = {"best": self.best_model_path, "ranks": positions}
        options: dict[str, Any] = {"metrics": metrics, "pin": pin, "tags": self._tags}
        options |= {"resume": resume, "module": trainer.lightning_module}
        with self._io.saving():
            trainer.save_checkpoint(self.last_model_path, weights_only=False, storage_options=options)
        self._last_global_step_saved, self._save_is_pending = step, False

    def _new_score(self, trainer: Trainer, metrics: Metrics) -> Tensor | None:
        """The monitored score in `metrics`, unless this step has already been ranked."""
        is_ranked = self._io.path(trainer.global_step) in self.best_k_models
        if is_ranked or not self._tracks_best or self.monitor not in metrics:
            return None
        return torch.tensor(float(metrics[self.monitor]))

    def _logged_since(self, trainer: Trainer, before: dict[str, Tensor]) -> Metrics:
        """The metrics that rank 0 has logged since `before`. The policy's `best` rules use these values.

        `callback_metrics` also keeps the last validation's score, which does not apply to later weights.
        """
        shown = trainer.callback_metrics.items()
        return self._io.ranks.from_first(
            lambda: {k: v.item() for k, v in shown if v is not before.get(k) and _is_metric(k, v)}
        )


def _is_metric(name: str, value: object) -> bool:
    return name.isprintable() and isinstance(value, Tensor) and value.numel() == 1 and not value.is_complex()
