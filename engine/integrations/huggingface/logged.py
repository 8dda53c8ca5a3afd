"""Reads what a Trainer has logged for its current step."""

from itertools import takewhile
from typing import Any

from transformers import TrainerState

from tierctl.engine.integrations.scores import numbers_of
from tierctl.tiers.format.manifest import Metrics


def metrics(state: TrainerState) -> Metrics:
    """The epoch, the token count and the loss, as a checkpoint's metrics."""
    loss = _values(state).get("loss")
    return numbers_of({"epoch": state.epoch, "tokens": state.num_input_tokens_seen or None, "loss": loss})


def scores(state: TrainerState) -> Metrics:
    """The results of the step's evaluations."""
    return numbers_of({name: value for name, value in _values(state).items() if name.startswith("eval_")})


def _values(state: TrainerState) -> dict[str, Any]:
    """The step's values. Of those that were logged twice, it has the first."""
    entries = takewhile(lambda entry: entry.get("step") == state.global_step, reversed(state.log_history))
    return {name: value for entry in entries for name, value in entry.items()}
