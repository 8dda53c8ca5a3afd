"""A Hugging Face Trainer whose checkpoints go through the tiers.

The Trainer has no storage plug-in, and a callback cannot replace its save, so this overrides its steps.
"""

import json
import os
import signal
import tempfile
from itertools import chain
from pathlib import Path
from typing import Any

from accelerate.utils import broadcast_object_list
from transformers import Trainer, TrainerState
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_callback import ExportableState
from transformers.trainer_jit_checkpoint import JITCheckpointCallback
from transformers.trainer_utils import _is_peft_model, get_last_checkpoint

from tierctl.engine.api.checkpointer import Checkpointer
from tierctl.engine.integrations.huggingface import checks
from tierctl.engine.integrations.huggingface.training import Training
from tierctl.engine.integrations.scores import add_scores, find_best, numbers_of
from tierctl.engine.load.loader import Restored
from tierctl.engine.state.snapshot.fence import innermost
from tierctl.errors import Refused
from tierctl.policies.config.load import PolicySource, load_policy
from tierctl.policies.planning.lineage import LATEST, Name
from tierctl.tiers.format.manifest import Metrics
from tierctl.tiers.util.log import log


class TieredTrainer(Trainer):  # type: ignore[misc]
    """Use it in place of `Trainer`, or ahead of a subclass: `class Mine(TieredTrainer, Seq2SeqTrainer)`."""

    def __init__(self, *args: Any, tierctl_policy: PolicySource, **kwargs: Any) -> None:
        self.tierctl_policy = load_policy(tierctl_policy)
        self.restored: Restored | None = None
        """The checkpoint from which `train` went on; None if it took none from the tiers."""
        self.preempted = False
        """Whether `train` returned early because of a signal."""
        checks.require_known_steps(Trainer)
        super().__init__(*args, **kwargs)
        self._take_over_just_in_time_save()

    def train(self, resume_from_checkpoint: Any = None, trial: Any = None, *args: Any, **kwargs: Any) -> Any:
        """Goes on from the run's latest checkpoint, if it has one, and returns once the last is sent down.

        `resume_from_checkpoint` may be a step, an id or a pin's label; or one of the Trainer's own
        folders, which is used only while the run has no checkpoint.
        """
        if trial is not None:
            raise checks.no_search()
        self.restored, self.preempted = None, False
        with Checkpointer(self.tierctl_policy) as ckpt:
            self._training = Training(ckpt)
            folder, self._training.start_from = self._choose_start(resume_from_checkpoint)
            result = super().train(folder, None, *args, **kwargs)
        self._training.writes = self._count_writes()
        return result

    def evaluate(self, eval_dataset: Any = None, *args: Any, **kwargs: Any) -> Any:
        """Scores on the Trainer's own `eval_dataset` go to the checkpoint that has these weights."""
        training = getattr(self, "_training", None)
        if training and training.writes not in (None, self._count_writes()):
            training.checkpoint = None
        metrics = super().evaluate(eval_dataset, *args, **kwargs)
        if eval_dataset is None and training:
            self._note_scores(metrics)
        return metrics

    def _count_writes(self) -> list[tuple[int, int]]:
        return [(id(parameter), parameter._version) for parameter in self.model.parameters()]

    def hyperparameter_search(self, *args: Any, **kwargs: Any) -> Any:
        raise checks.no_search()

    # Setting up

    def _validate_args(self) -> None:
        super()._validate_args()
        checks.require_supported(self)
        checks.require_best_to_be_kept(self.args, self.tierctl_policy)

    def _take_over_just_in_time_save(self) -> None:
        """The Trainer's own may come in the middle of a step, and at another step on each rank."""
        if callback := self.pop_callback(JITCheckpointCallback):
            if manager := callback.jit_manager:
                signal.signal(signal.SIGTERM, manager._original_sigterm_handler or signal.SIG_DFL)
            policy = self.tierctl_policy
            save = policy.save.model_copy(update={"on_signal": (*policy.save.on_signal, "SIGTERM")})
            self.tierctl_policy = policy.model_copy(update={"save": save})

    # Resuming

    def _choose_start(self, wish: Any) -> tuple[str | None, Name | None]:
        """A folder for the Trainer to load, or the name of a checkpoint on the tiers."""
        if wish is True and os.path.isdir(self.args.output_dir):
            wish = get_last_checkpoint(self.args.output_dir) or True
        wish = os.fspath(wish) if isinstance(wish, os.PathLike) else wish
        if wish is None or wish is True:
            return None, LATEST
        if wish is not False and not (isinstance(wish, str) and os.path.isdir(wish)):
            return None, wish
        latest = self._training.ckpt.restore({})
        if latest is None:
            return (wish, None) if wish else (None, LATEST)
        if wish is False:
            raise Refused(
                f'the run "{latest.run}" is already at step {latest.step}, and resume_from_checkpoint is '
                'False; leave that out to resume, or give the policy another "run" to start afresh'
            )
        log.warning("%s is not used: the run has its own checkpoints, up to step %d", wish, latest.step)
        return None, LATEST

    def set_initial_training_values(self, args: Any, dataloader: Any) -> Any:
        if hasattr(self, "_training"):
            self._training.loader = dataloader
        return super().set_initial_training_values(args, dataloader)

    def _init_training_state(
        self, max_steps: int, steps_per_epoch: int, epochs: int, folder: str | None, trial: Any
    ) -> Any:
        """The Trainer asks for its position before it makes the optimizer. Here that comes first, so
        that one restore fills both, from one checkpoint even if it must fall back to an older one."""
        training, begin = self._training, super()._init_training_state
        position = begin(max_steps, steps_per_epoch, epochs, folder, trial)
        training.prepared = super()._prepare_for_training(max_steps, training.loader, folder)
        if training.start_from is not None:
            state = self._state_to_save(None)
            self.restored = training.checkpoint = training.ckpt.restore(state, training.start_from)
        if self.restored:
            progress = json.loads(state["trainer"])
            training.podium.values |= progress["podium"]
            with tempfile.TemporaryDirectory() as scratch:
                Path(scratch, TRAINER_STATE_NAME).write_text(json.dumps(progress["state"]))
                position = begin(max_steps, steps_per_epoch, epochs, scratch, trial)
        training.step = self.state.global_step
        if self.restored and training.step >= max_steps:
            log.warning('the run is already at its last step; to train on, allow more or name another "run"')
        return position

    def _prepare_for_training(self, *_: Any) -> Any:
        prepared, self._training.prepared, self._training.loader = self._training.prepared, None, None
        return prepared

    def _run_epoch(self, **kwargs: Any) -> None:
        checks.require_no_uploader(self.callback_handler.callbacks)
        if self.state.global_step >= self.state.max_steps:  # The Trainer would take one step more.
            self.control.should_training_stop = True
            return
        if self.restored:  # It skips data only if it is given something here.
            kwargs["resume_from_checkpoint"] = self.restored.id
        super()._run_epoch(**kwargs)

    def _load_rng_state(self, checkpoint: str | None) -> None:
        if self.restored:
            self._training.rng.release()
        else:
            super()._load_rng_state(checkpoint)

    # Saving

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        """The Trainer calls it after each step, and once more after each epoch."""
        training, control = self._training.at(self.state.global_step), self.control
        if training.cut_short:
            return
        waits = False
        if not training.has_asked:
            training.has_asked = True
            # A resumed job starts after the epoch's evaluation, so its checkpoint must come after it too.
            waits = control.should_training_stop or control.should_epoch_stop or self.state.epoch % 1 == 0
            training.owes_save = training.ckpt.due(self.state.global_step) or control.should_save
            control.should_save &= not waits
            if training.ckpt.stopping:
                self.preempted = control.should_training_stop = True
                training.cut_short = not waits
                if control.should_evaluate or (waits and self.args.eval_strategy == "epoch"):
                    self._save_checkpoint()  # The evaluation may outlast the job.
                    training.owes_save = True
        super()._maybe_log_save_evaluate(*args, **kwargs)
        is_unsaved_best = not training.checkpoint and training.podium.admits(training.scores)
        if (training.owes_save or is_unsaved_best) and not waits:
            self._save_and_tell()

    def _determine_best_metric(self, metrics: dict[str, Any], trial: Any) -> bool:
        self._note_scores(metrics)  # A subclass's `evaluate` may have added to them, or replaced ours.
        is_best = bool(super()._determine_best_metric(metrics=metrics, trial=trial))
        if is_best:
            self.state.best_global_step, self.state.best_model_checkpoint = self.state.global_step, None
            self._training.owes_save |= self.args.load_best_model_at_end
        return is_best

    def _note_scores(self, metrics: dict[str, Any]) -> None:
        training = self._training.at(self.state.global_step)
        scores = _of_first_rank(numbers_of(metrics))
        new = {name: value for name, value in scores.items() if name not in training.scores}
        training.scores |= new
        if new and training.checkpoint and not training.owes_save:
            training.podium.enter(training.checkpoint.step, new)
            if self.is_world_process_zero():
                add_scores(self.tierctl_policy, training.checkpoint, new)

    def _save_and_tell(self) -> None:
        self._save_checkpoint()
        self.control: Any = self.callback_handler.on_save(self.args, self.state, self.control)

    def _save_checkpoint(self, model: Any = None, trial: Any = None) -> None:
        step = self.state.global_step
        training = self._training.at(step)
        self.store_flos()
        stateful = (
            c for c in [*self.callback_handler.callbacks, self.control] if isinstance(c, ExportableState)
        )
        self.state.stateful_callbacks = TrainerState(stateful_callbacks=list(stateful)).stateful_callbacks
        training.podium.enter(step, training.scores)
        # Logged times differ between ranks, which would tie the checkpoint to their number.
        progress = json.dumps({"state": vars(self.state), "podium": training.podium.values})
        state = self._state_to_save(_of_first_rank(progress.encode()))
        training.checkpoint = training.ckpt.save(step, state, self._logged() | training.scores)
        training.owes_save = False
        # Schedule-free optimizers and LOMO write parameters outside their step.
        if any(hasattr(innermost(self.optimizer), name) for name in ("train", "fused_backward")):
            training.ckpt.fence()

    def _logged(self) -> Metrics:
        found = {"epoch": self.state.epoch, "tokens": self.state.num_input_tokens_seen or None}
        for entry in reversed(self.state.log_history):
            if entry.get("step") != self.state.global_step:
                break
            found["loss"] = entry.get("loss", found.get("loss"))
        return numbers_of(found)

    def _state_to_save(self, progress: bytes | None) -> dict[str, Any]:
        state = self._weights() | {"optim": self.optimizer, "sched": self.lr_scheduler}
        if scaler := getattr(self.accelerator, "scaler", None):
            state["scaler"] = scaler
        return state | {"rng": self._training.rng, "trainer": progress}

    def _weights(self) -> dict[str, Any]:
        if _is_peft_model(model := self.accelerator.unwrap_model(self.model, keep_torch_compile=False)):
            return {"adapter": _adapter_of(model)}
        return {"model": self.model_wrapped}  # DDP's wrapper proves that the ranks share the parameters.

    # Ending

    def _finalize_training(self, *args: Any, **kwargs: Any) -> Any:
        if not self._training.checkpoint:
            self._save_and_tell()
        best_folder = self.state.best_model_checkpoint
        wants_best = self.args.load_best_model_at_end and self.state.best_global_step is not None
        if wants_best and not (self.preempted or best_folder):
            self._load_best_from_tiers()
        return super()._finalize_training(*args, **kwargs)

    def _load_best_model(self) -> None:
        """The Trainer calls it only for a best that still lies in a folder of its own."""
        if not self.preempted:
            super()._load_best_model()
            self._training.checkpoint = None

    def _load_best_from_tiers(self) -> None:
        """With a Checkpointer of its own: to the one that saves, a restore means going back."""
        training, step = self._training, self.state.best_global_step
        training.ckpt.close()
        if step == self.state.global_step:
            return
        with Checkpointer(self.tierctl_policy) as ckpt:
            first = self.is_world_process_zero()
            name = _of_first_rank(
                find_best(ckpt.policy, step, checks.best_rule(self.args)) if first else None
            )
            if name is not None:
                training.checkpoint = best = ckpt.restore(self._weights(), name)
                assert best
                training.scores = dict(best.metrics)
                self.state.best_global_step = best.step
                self.state.best_metric = best.metrics.get(checks.best_rule(self.args).metric)


def _adapter_of(model: Any) -> dict[str, Any]:
    """What training can change: all that is trained, every adapter, and running statistics."""
    marks = {*model.peft_config, "running_mean", "running_var", "num_batches_tracked"}
    tensors = chain(model.named_parameters(), model.named_buffers())
    return {name: each for name, each in tensors if each.requires_grad or marks & {*name.split(".")}}


def _of_first_rank(value: Any) -> Any:
    return broadcast_object_list([value])[0]
