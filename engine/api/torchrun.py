"""Finds torchrun's shutdown timeout: the time between forwarding a signal to its ranks and killing them."""

import os
import re
from contextlib import suppress
from importlib import import_module
from pathlib import Path

from tierctl.policies.config.schema import Save
from tierctl.tiers.util.log import log

_DEFAULT_TIMEOUT = 30.0
_MARGIN = 5.0


def grace_of(settings: Save) -> float:
    """Returns `save.grace`. Under torchrun, caps the default, and warns if an explicit value is too long."""
    if not (settings.on_signal and "TORCHELASTIC_RUN_ID" in os.environ):
        return settings.grace
    limit = _shutdown_timeout()
    if "grace" not in settings.model_fields_set:
        return min(settings.grace, max(limit - _MARGIN, limit / 2))
    if settings.grace >= limit and os.environ.get("RANK", "0") == "0":
        log.warning(
            "save.grace is %g s, but torchrun kills its ranks %g s after a signal; lower save.grace, or "
            "raise torchrun's --shutdown-timeout",
            settings.grace,
            limit,
        )
    return settings.grace


def _shutdown_timeout() -> float:
    """Reads torchrun's option and variables, since torchrun does not pass its timeout to the ranks."""
    if not hasattr(import_module("torch.distributed.launcher.api").LaunchConfig, "shutdown_timeout"):
        return _DEFAULT_TIMEOUT
    names = "PET_SHUTDOWN_TIMEOUT", "TORCH_ELASTIC_SHUTDOWN_TIMEOUT"
    given = [_option_of_ancestors(), *(os.environ.get(name, "") for name in names)]
    return next((float(text) for text in given if text.isdecimal()), _DEFAULT_TIMEOUT)


def _option_of_ancestors() -> str:
    """Returns the value of --shutdown-timeout on an ancestor process's command line, or "".

    It searches all ancestors, since with --no-python the parent may be a shell.
    """
    pid = os.getppid()
    with suppress(OSError):
        while pid:
            command = Path(f"/proc/{pid}/cmdline").read_bytes()
            if found := re.search(rb"\0--shutdown[-_]timeout[=\0](\d+)\0", command):
                return found[1].decode()
            pid = int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[1])
    return ""
