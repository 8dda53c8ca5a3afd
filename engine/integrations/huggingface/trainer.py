"""A Hugging Face Trainer that saves its checkpoints to the tiers.

The Trainer has no storage plug-in, and a callback cannot replace its save, so this overrides its private
methods.
"""

import json
import signal
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from accelerate.utils import broadcast_object_list
from transformers import Trainer, TrainerState
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_callback import ExportableState
from transformers.trainer_jit_checkpoint import JITCheckpointCallback
from transformers.trainer_utils import _is_peft_model

from tierctl.engine.integrations.huggingface import checks, imported, logged
from tierctl.engine.integrations.huggingface.peft import PeftState
from tierctl.engine.integrations.huggingface.session import TrainSession
from tierctl.engine.integrations.huggingface.start import choose_start
from tierctl.engine.integrations.imported import ResumingCheckpointer, explaining_failure
from tierctl.engine.integrations.scores import add_scores, find_best, numbers_of
from tierctl.engine.load.loader import Restored
from tierctl.engine.save.tags import as_tags
from tierctl.engine.state.flatten.parameters import AnnotatedState
from tierctl.engine.state.snapshot.fence import innermost
from tierctl.engine.storage.journal import OnEvent
from tierctl.policies.config.load import PolicySource, load_policy
from tierctl.policies.planning.lineage import Name
from tierctl.tiers.layout import is_weights_id
from tierctl.tiers.util.log import log


class TieredTrainer(Trainer):  # type: ignore[misc]
    """A `Trainer` that saves to the tiers and resumes from them.

    Use it in place of `Trainer`, or list it before a subclass: `class Mine(TieredTrainer, Seq2SeqTrainer)`.
    `on_event` and `tags` are those of the Checkpointer and its `save`. Each save reads `tags` anew.
    """

    def __init__(
        self,
        *args: Any,
        tierctl_policy: PolicySource,
        on_event: OnEvent | None = None,
        tags: Mapping[str, str] | None = None,
        **kwargs: Any,
    ) -> None:
        self.tierctl_policy = load_policy(tierctl_policy)
        as_tags(tags)
        self._on_event, self._tags = on_event, tags
        self.restored: Restored | None = None
        """The checkpoint from which `train` resumed, or None if it restored nothing from the tiers."""
        self.preempted = False
        """Whether `train` returned early because of a signal."""
        checks.require_known_methods(Trainer)
        super().__init__(*args, **kwargs)
        self._take_over_just_in_time_save()

    def train(self, resume_from_checkpoint: Any = None, trial: Any = None, *args: Any, **kwargs: Any) -> Any:
        """Trains from the latest checkpoint, if any, then waits for the last save to reach the lower tiers.

        `resume_from_checkpoint` may be a step, an id or a pin's label. It may also be one of the Trainer's
        own folders, which is used only while the run has no checkpoint.
        """
        if trial is not None:
            raise checks.search_error()
        self.restored, self.preempted = None, False
        with ResumingCheckpointer(self.tierctl_policy, on_event=self._on_event) as ckpt:
            self._session = TrainSession(ckpt)
            folder, self._session.start_from = choose_start(
                ckpt, resume_from_checkpoint, self.args.output_dir
            )
            result = super().train(folder, None, *args, **kwargs)
        self._session.final_versions = self._parameter_versions()
        return result

    def evaluate(self, eval_dataset: Any = None, *args: Any, **kwargs: Any) -> Any:
        """Evaluates, and adds the scores to the checkpoint that holds the current weights.

        Only scores on the Trainer's own `eval_dataset` are added.
        """
        session = getattr(self, "_session", None)
        if session and session.final_versions not in (None, self._parameter_versions()):
            session.checkpoint = None
        metrics = super().evaluate(eval_dataset, *args, **kwargs)
        if eval_dataset is None and session:
            self._record_scores(metrics)
        return metrics

    def _parameter_versions(self) -> list[tuple[int, int]]:
        return [(id(parameter), parameter._version) for parameter in self.model.parameters()]

    def hyperparameter_search(self, *args: Any, **kwargs: Any) -> Any:
        raise checks.search_error()

    # Setting up

    def _validate_args(self) -> None:
        super()._validate_args()
        checks.require_supported(self)
        checks.require_best_to_be_kept(self.args, self.tierctl_policy)

    def _take_over_just_in_time_save(self) -> None:
        """Replaces the Trainer's save on SIGTERM with the policy's `on_signal`.

        The Trainer's save may happen in the middle of a step, and at a different step on each rank.
        """
        if callback := self.pop_callback(JITCheckpointCallback):
            if manager := callback.jit_manager:
                signal.signal(signal.SIGTERM, manager._original_sigterm_handler or signal.SIG_DFL)
            policy = self.tierctl_policy
            save = policy.save.model_copy(update={"on_signal": (*policy.save.on_signal, "SIGTERM")})
            self.tierctl_policy = policy.model_copy(update={"save": save})

    # Resuming

    def set_initial_training_values(self, args: Any, dataloader: Any) -> Any:
        if hasattr(self, "_session"):
            self._session.loader = dataloader
        return super().set_initial_training_values(args, dataloader)

    def _init_training_state(
        self, max_steps: int, steps_per_epoch: int, epochs: int, folder: str | None, trial: Any
    ) -> Any:
        """Restores the checkpoint, and returns the position from which training continues.

        The Trainer asks for its position before it creates the optimizer. This method creates the optimizer
        first, so that one restore fills both from the same checkpoint, even after a fallback to an older one.
        """
        session = self._session
        begin = super()._init_training_state
        position = begin(max_steps, steps_per_epoch, epochs, folder, trial)
        session.prepared = super()._prepare_for_training(max_steps, session.loader, folder)
        if self.is_deepspeed_enabled:
            (engine,) = self._weights().values()
            engine.state_dict()  # What cannot be saved is refused now, and not at the first save.
        if session.start_from is not None and (progress := self._restore(session.start_from)):
            session.best_scores.values |= progress["podium"]
            with tempfile.TemporaryDirectory() as scratch:
                Path(scratch, TRAINER_STATE_NAME).write_text(json.dumps(progress["state"]))
                position = begin(max_steps, steps_per_epoch, epochs, scratch, trial)
        session.step = self.state.global_step
        if session.is_imported:  # With its scores, a `best` rule can keep it.
            self._record_scores(logged.scores(self.state))
        if self.restored and session.step >= max_steps:
            log.warning('the run is already at its last step; allow more steps, or use another "run" name')
        return position

    def _restore(self, name: Name) -> dict[str, Any] | None:
        """Loads a checkpoint, and returns its TrainerState and best scores. Returns None for a new run."""
        session, state = self._session, self._state_to_save(None)
        with session.ckpt.resume(state, name) as folder:
            self.restored = session.checkpoint = restored = session.ckpt.restored
            if not (restored and folder):
                return json.loads(state["trainer"]) if restored else None
            with explaining_failure(restored.step, folder):
                fields = imported.load_training_state(self, folder)
                if imported.load_rng_state(self.args, folder, super()._load_rng_state):
                    session.rng.held = session.rng.state_dict()
        session.is_imported = True
        return {"state": fields, "podium": {}}

    def _prepare_for_training(self, *_: Any) -> Any:
        """Returns what `_init_training_state` has already prepared."""
        prepared, self._session.prepared, self._session.loader = self._session.prepared, None, None
        return prepared

    def _run_epoch(self, **kwargs: Any) -> None:
        checks.require_no_uploader(self.callback_handler.callbacks)
        if self.state.global_step >= self.state.max_steps:  # The Trainer would run one extra step.
            self.control.should_training_stop = True
            return
        if self.restored:  # The Trainer skips data only if this argument is set.
            kwargs["resume_from_checkpoint"] = self.restored.id
        super()._run_epoch(**kwargs)

    def _load_rng_state(self, checkpoint: str | None) -> None:
        if self.restored:
            self._session.rng.release()
        else:
            super()._load_rng_state(checkpoint)

    # Saving

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        """Decides whether to save. The Trainer calls this after each step, and again after each epoch."""
        session, control = self._session.at(self.state.global_step), self.control
        if session.cut_short:
            return
        save_after_epoch = False
        if not session.has_checked_due:
            session.has_checked_due = True
            # A resume skips the evaluation at the end of the epoch, so save only after that evaluation.
            is_stopping = control.should_training_stop or control.should_epoch_stop
            save_after_epoch = is_stopping or self.state.epoch % 1 == 0
            session.save_is_pending = session.ckpt.due(self.state.global_step) or control.should_save
            control.should_save &= not save_after_epoch
            if session.ckpt.stopping:
                self.preempted = control.should_training_stop = True
                session.cut_short = not save_after_epoch
                if control.should_evaluate or (save_after_epoch and self.args.eval_strategy == "epoch"):
                    self._save_checkpoint()  # The evaluation may outlast the job.
                    session.save_is_pending = True
        super()._maybe_log_save_evaluate(*args, **kwargs)
        is_unsaved_best = not session.checkpoint and session.best_scores.would_be_kept(session.scores)
        if (session.save_is_pending or is_unsaved_best) and not save_after_epoch:
            self._save_and_notify()

    def _determine_best_metric(self, metrics: dict[str, Any], trial: Any) -> bool:
        self._record_scores(metrics)  # A subclass's `evaluate` may add metrics, or not call ours.
        is_best = bool(super()._determine_best_metric(metrics=metrics, trial=trial))
        if is_best:
            self.state.best_global_step, self.state.best_model_checkpoint = self.state.global_step, None
            self._session.save_is_pending |= self.args.load_best_model_at_end
        return is_best

    def _record_scores(self, metrics: dict[str, Any]) -> None:
        """Records new scores of the current weights, and adds them to their checkpoint if it is saved."""
        session = self._session.at(self.state.global_step)
        scores = _from_rank_0(numbers_of(metrics))
        new = {name: value for name, value in scores.items() if name not in session.scores}
        session.scores |= new
        if new and session.checkpoint and not session.save_is_pending:
            session.best_scores.record(session.checkpoint.step, new)
            if self.is_world_process_zero():
                add_scores(self.tierctl_policy, session.checkpoint, new)

    def _save_and_notify(self) -> None:
        self._save_checkpoint()
        self.control: Any = self.callback_handler.on_save(self.args, self.state, self.control)

    def _save_checkpoint(self, model: Any = None, trial: Any = None) -> None:
        step = self.state.global_step
        session = self._session.at(step)
        self.store_flos()
        callbacks = [*self.callback_handler.callbacks, self.control]
        stateful = [callback for callback in callbacks if isinstance(callback, ExportableState)]
        self.state.stateful_callbacks = TrainerState(stateful_callbacks=stateful).stateful_callbacks
        session.best_scores.record(step, session.scores)
        # All ranks save rank 0's state. Their logged times differ, which would prevent resharding.
        progress = json.dumps({"state": vars(self.state), "podium": session.best_scores.values})
        state = self._state_to_save(_from_rank_0(progress.encode()))
        session.checkpoint = session.ckpt.save(
            step, state, logged.metrics(self.state) | session.scores, tags=self._tags
        )
        session.save_is_pending = False
        # Schedule-free optimizers and LOMO write parameters outside their step.
        optimizer = self.model_wrapped.basic_optimizer if self.is_deepspeed_enabled else self.optimizer
        if any(hasattr(innermost(optimizer), name) for name in ("train", "fused_backward")):
            session.ckpt.fence()

    def _state_to_save(self, progress: bytes | None) -> dict[str, Any]:
        state = self._weights()
        if not self.is_deepspeed_enabled:
            state |= {"optim": self.optimizer, "sched": self.lr_scheduler}
        elif self.model_wrapped.lr_scheduler is None:  # The engine brings its optimizer and its scheduler.
            state["sched"] = self.lr_scheduler
        if scaler := getattr(self.accelerator, "scaler", None):
            state["scaler"] = scaler
        state |= {"rng": self._session.rng, "trainer": progress}
        candidates = (self.processing_class, getattr(self.data_collator, "tokenizer", None))
        found = [each for each in candidates if hasattr(each, "save_pretrained")]
        return AnnotatedState(state, preprocessors={"tokenizer": found[0]} if found else None)

    def _weights(self) -> dict[str, Any]:
        model = self.accelerator.unwrap_model(self.model, keep_torch_compile=False)
        peft = PeftState(model) if _is_peft_model(model) else None
        if self.is_deepspeed_enabled:
            from tierctl.engine.integrations.deepspeed.state import EngineState

            engine = EngineState(self.model_wrapped, only=None if peft is None else peft.tensors())
            return {"model" if peft is None else "adapter": engine}
        # DDP's wrapper proves that the ranks share the parameters.
        return {"model": self.model_wrapped} if peft is None else {"adapter": peft}

    # Ending

    def _finalize_training(self, *args: Any, **kwargs: Any) -> Any:
        if not self._session.checkpoint:
            self._save_and_notify()
        best_folder = self.state.best_model_checkpoint
        wants_best = self.args.load_best_model_at_end and self.state.best_global_step is not None
        if wants_best and not (self.preempted or best_folder):
            self._load_best_from_tiers()
        return super()._finalize_training(*args, **kwargs)

    def _load_best_model(self) -> None:
        """The Trainer calls this only if the best checkpoint is still in one of its own folders."""
        if not self.preempted:
            super()._load_best_model()
            self._session.checkpoint = None

    def _load_best_from_tiers(self) -> None:
        """Loads the best weights with a new Checkpointer, since the old one would record a rollback."""
        session, step = self._session, self.state.best_global_step
        session.ckpt.close()
        if step == self.state.global_step:
            return
        with ResumingCheckpointer(self.tierctl_policy) as ckpt:
            rule = checks.best_rule(self.args)
            name = find_best(ckpt.policy, step, rule) if self.is_world_process_zero() else None
            name = _from_rank_0(name)
            if name is not None:
                state = self._weights()
                paths = [f"{key}.weights" if self.is_deepspeed_enabled else key for key in state]
                with ckpt.resume(state, name, paths if is_weights_id(str(name)) else None) as folder:
                    session.checkpoint = best = ckpt.restored
                    assert best
                    if folder:
                        with explaining_failure(best.step, folder):
                            imported.load_weights(self, folder)
                session.scores = dict(best.metrics)
                self.state.best_global_step = best.step
                known = self.state.best_metric if best.step == step else None  # An import may have no scores.
                self.state.best_metric = best.metrics.get(rule.metric, known)


def _from_rank_0(value: Any) -> Any:
    return broadcast_object_list([value])[0]
