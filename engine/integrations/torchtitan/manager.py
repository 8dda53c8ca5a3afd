"""A checkpoint manager for torchtitan that saves to the tiers of a policy."""

import signal
import sys
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torchtitan.components.checkpointer import EMA, OPTIMIZER, CheckpointManager

from tierctl.engine.api.checkpointer import Checkpointer
from tierctl.engine.integrations.private import require_attributes
from tierctl.engine.integrations.torchtitan.options import TESTED_WITH, folder_config, policy_for
from tierctl.engine.integrations.torchtitan.states import as_state
from tierctl.engine.save.tags import as_tags
from tierctl.engine.state.flatten.rng import RNG
from tierctl.engine.storage.journal import OnEvent
from tierctl.errors import Mismatch
from tierctl.policies.config.load import PolicySource
from tierctl.policies.planning.lineage import LATEST
from tierctl.tiers.util.log import log

_PRIVATE = ("_save", "_save_last_step", "_states_to_load", "_find_load_step", "_is_resumable_checkpoint")
_RNG = "rng"


class TieredCheckpointManager(CheckpointManager):  # type: ignore[misc]
    """Saves torchtitan's training state to the tiers, and resumes from them.

        config.checkpointer = TieredCheckpointManager.Config(policy="run.yaml")

    torchtitan's own code still reads its own checkpoints, and writes seed checkpoints and the final model.

    Attributes:
        ckpt: The `Checkpointer`. Its `restored` names the checkpoint that was loaded from the tiers.
    """

    @dataclass(kw_only=True, slots=True)
    class Config(CheckpointManager.Config):  # type: ignore[misc]
        """torchtitan's options, and the policy. An option that is None is left to the policy.

        `on_event` is as for `Checkpointer`. `tags` is as for its `save`, and is read at each save.
        """

        policy: PolicySource
        on_event: OnEvent | None = None
        tags: dict[str, str] | None = None
        interval: int | None = None
        keep_latest_k: int | None = None
        async_mode: str | None = None

        def __post_init__(self) -> None:
            folder_config(self)  # This runs torchtitan's checks.
            as_tags(self.tags)

    def __init__(self, config: Config, *, model_parts: list[torch.nn.Module], **components: Any) -> None:
        require_attributes(CheckpointManager, _PRIVATE, TESTED_WITH)
        policy = policy_for(config)
        super().__init__(folder_config(config), model_parts=model_parts, **components)
        self._config = config
        self._state = {_RNG: RNG()} | as_state(self.states, model_parts)
        self.ckpt = Checkpointer(policy, on_event=config.on_event)
        if _is_first_rank():
            log.info(
                'checkpoints go to the tiers of the run "%s"; only a seed checkpoint or the final model goes '
                "to %s",
                policy.run,
                self.folder,
            )

    def __del__(self) -> None:
        """Does not close, which is a collective. The Checkpointer completes its saves when Python exits."""

    @torch.no_grad()
    def load(self, step: int = -1) -> bool:
        """Loads the run's checkpoint. A new run starts from `folder`, `initial_load_path`, or scratch."""
        is_new = not self.ckpt.has_checkpoint()
        source = self._source() if is_new and step == -1 else None
        if is_new and not source:
            self.ckpt.restore(self._state)  # It finds nothing, and has memory reserved for the first save.
            return bool(super().load(step))

        is_model_only = bool(source and self.initial_load_model_only)
        keys = [*self._states_to_load(is_model_only), *([] if is_model_only else [_RNG])]
        state = {key: self._state[key] for key in keys}
        if OPTIMIZER in state:
            self.states[OPTIMIZER].state_dict()  # This creates the moments with a step on all ranks at once.
        try:
            restored = self.ckpt.restore(state, LATEST if step == -1 else step, source=source)
        except Mismatch as error:
            raise Mismatch(
                f"{error}; in torchtitan, only checkpointer.exclude_from_loading can skip a top-level key"
            ) from None
        if EMA in self.states and EMA not in state:
            self.states[EMA].load_state_dict({})  # The averages start from the loaded weights.
        if restored and step == -1 and _is_first_rank() and (later := self._find_load_step()) > restored.step:
            log.warning(
                "step %d was restored from the tiers, although %s has step %d; to start from that one, give "
                'the policy another "run"',
                restored.step,
                self.folder,
                later,
            )
        return True

    def _source(self) -> str | None:
        """Returns `initial_load_path` if a new run starts from it, and it is not in torchtitan's formats."""
        path: str | None = self.initial_load_path
        if not path or self.initial_load_in_hf or self._find_load_step() != -1:
            return None
        return None if self._is_resumable_checkpoint(path) else path

    def _save(self, curr_step: int, last_step: bool = False) -> bool:
        if self.load_only:
            return False
        is_seed = last_step and curr_step == 0
        # The final model comes first, since a job that resumes at the last step never gets here.
        if is_seed or (last_step and self.last_save_model_only):
            self._save_last_step(curr_step)
        if is_seed:
            return True
        if not (self.ckpt.due(curr_step) or last_step or self._is_due_by_options(curr_step)):
            return False
        is_exempt = self.purge_exempt is not None and self.purge_exempt(curr_step)
        pin = f"exempt-{curr_step}" if is_exempt else None
        self.ckpt.save(curr_step, self._state, pin=pin, tags=self._config.tags)
        if self.ckpt.stopping and not last_step:
            # torchtitan's loop cannot be told to stop, and its entry point does not close on SystemExit.
            self.ckpt.close()
            raise SystemExit(128 + signal.SIGTERM)
        if self._config.async_mode == "disabled":
            self.ckpt.wait()
        return True

    def _is_due_by_options(self, step: int) -> bool:
        interval = self._config.interval
        return bool(interval and step % interval == 0) or (step == 1 and self.enable_first_step_checkpoint)

    def maybe_wait_for_staging(self) -> None:
        """Waits for a lazy snapshot. The trainer calls this before each update, also one in a CUDA graph."""
        self.ckpt.fence()

    def maybe_wait_for_saving(self) -> None:
        """Waits until every save is on every `auto` tier that takes it."""
        self.ckpt.wait()

    def close(self) -> None:
        """Closes the Checkpointer. While an exception is being handled, the job counts as failed."""
        self.ckpt.__exit__(*sys.exc_info())


def _is_first_rank() -> bool:
    return not dist.is_initialized() or dist.get_rank() == 0
