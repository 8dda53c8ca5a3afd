"""Interprets the Trainer's argument `resume_from_checkpoint`."""

import os
from typing import Any

from transformers.trainer_utils import get_last_checkpoint

from tierctl.engine.integrations.imported import ResumingCheckpointer
from tierctl.errors import Refused
from tierctl.policies.planning.lineage import LATEST, Name
from tierctl.tiers.util.log import log


def choose_start(
    ckpt: ResumingCheckpointer, requested: Any, output_dir: str
) -> tuple[str | None, Name | None]:
    """Returns either a folder for the Trainer to load, or the name of a checkpoint on the tiers."""
    if requested is True and os.path.isdir(output_dir):
        requested = get_last_checkpoint(output_dir) or True
    requested = os.fspath(requested) if isinstance(requested, os.PathLike) else requested
    if requested is None or requested is True:
        return None, LATEST
    if requested is not False and not (isinstance(requested, str) and os.path.isdir(requested)):
        return None, requested
    latest = ckpt.latest()
    if latest is None:
        return (requested, None) if requested else (None, LATEST)
    if requested is False:
        raise Refused(
            f'the run "{latest.run}" is already at step {latest.step}, and resume_from_checkpoint is '
            'False; leave that out to resume, or give the policy another "run" to start over'
        )
    log.warning("%s is not used: the run has its own checkpoints, up to step %d", requested, latest.step)
    return None, LATEST
