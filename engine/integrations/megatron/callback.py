"""A callback for Megatron's own training loop, `megatron.training.pretrain`."""

from collections.abc import Mapping
from typing import Any

import torch.distributed as dist
from megatron.core.num_microbatches_calculator import update_num_microbatches

from tierctl.engine.api.checkpointer import Checkpointer
from tierctl.engine.integrations.megatron.leaves import TESTED_WITH
from tierctl.engine.integrations.megatron.training_state import training_state
from tierctl.engine.integrations.private import require_attributes
from tierctl.engine.save.tags import as_tags
from tierctl.engine.storage.journal import OnEvent
from tierctl.errors import Unsupported
from tierctl.policies.config.load import PolicySource, load_policy

_PROGRESS = ("iteration", "resume_iteration", "resume_num_floating_point_operations")


class TieredCallback:
    """Resumes `pretrain` from the run's latest checkpoint, and saves when the policy says so and at the end.

    Megatron counts a step's samples only after `on_train_step_end`, so a save that is due waits for the next
    hook. The class has no base, since `megatron.training` is slow to import and only calls the methods.

    Args:
        policy, on_event: As for `Checkpointer`.
        tags: As for `Checkpointer.save`. The dict is read at each save, so a tag can be added later.

    Attributes:
        ckpt: The Checkpointer, from `on_data_init_start` on.
    """

    ckpt: Checkpointer

    def __init__(
        self, policy: PolicySource, *, on_event: OnEvent | None = None, tags: Mapping[str, str] | None = None
    ) -> None:
        as_tags(tags)  # A mistake is reported before training starts.
        self._policy = load_policy(policy)
        self._on_event = on_event
        self._tags = tags
        self._state: dict[str, Any] = {}
        self._is_due = False
        self._last_started: int | None = None
        """How many steps were complete when the last one began."""

    def on_data_init_start(self, context: Any) -> None:
        """Restores. Megatron then starts its data loaders after the samples that were consumed."""
        from megatron.training import get_args, get_run_config

        self._config, progress = get_run_config(), context.train_state
        require_attributes(self._config, ["train.exit_interval"], TESTED_WITH)
        require_attributes(progress, _PROGRESS, TESTED_WITH)
        if getattr(get_args(), "dataloader_save", None):
            raise Unsupported(
                "TieredCallback cannot save a loader's own state; --dataloader-save needs --save"
            )
        self._state = training_state(context.model, context.optimizer, context.scheduler)
        self._state["train_state"] = progress
        self.ckpt = Checkpointer(self._policy, on_event=self._on_event)
        if self.ckpt.restore(self._state):
            progress.resume_iteration = progress.iteration
            progress.resume_num_floating_point_operations = progress.num_floating_point_operations_so_far
            update_num_microbatches(consumed_samples=progress.consumed_train_samples)

    def on_train_step_start(self, context: Any) -> None:
        if self._is_due:
            self._save(context)
        self._last_started = context.train_state.iteration

    def on_train_step_end(self, context: Any) -> None:
        self._is_due = self.ckpt.due(context.train_state.iteration + 1)
        if self.ckpt.stopping:
            self._config.train.exit_interval = 1  # Megatron now ends the job in its usual way.

    def on_eval_start(self, context: Any) -> None:
        """Saves before the evaluation if the job is being preempted, since the evaluation may outlast it."""
        if self._is_due and self.ckpt.stopping:
            self._save(context)

    def on_train_end(self, context: Any) -> None:
        """Saves and closes. A step that Megatron abandoned, to rerun it in the next job, is not saved."""
        if self._last_started not in (None, context.train_state.iteration):
            self._save(context)
        self.ckpt.close()

    def _save(self, context: Any) -> None:
        losses = [{name: float(value) for name, value in (context.loss_dict or {}).items()}]
        dist.broadcast_object_list(losses, dist.get_world_size() - 1)  # Only the last stage has them.
        self.ckpt.save(context.train_state.iteration, self._state, metrics=losses[0], tags=self._tags)
        self._is_due = False
