"""Runs Lustre's `lfs` command with a deadline, and reads its answers."""

import os
import re
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Literal

from tierctl.tiers.driver import Space
from tierctl.tiers.util import subprocesses

DEADLINE = 10.0
RELEASED, LOST = 0x04, 0x40
"""Bits of a file's HSM state."""

# Used, soft limit, hard limit and grace, for KiB and then for files. A star marks a use that is over
# its limit, and brackets one that lacks some target's share.
_USE = r"\[?(\d+)\]?\*?\]?\s+(\d+)\s+(\d+)\s+(\S+)"
_QUOTA = re.compile(rf"\s{_USE}\s+{_USE}[ \t]*$", re.M)
_HSM_FLAGS = re.compile(r": \((0x[0-9a-f]+)\)[a-z_ ]*(?:, archive_id:\d+)?\s*\Z")


class LfsFailed(Exception):
    """`lfs` is missing, refused, or did not answer."""


def set_stripe(path: str, count: int, size: int | None, alive: Callable[[], None]) -> None:
    """Creates the file, empty, with that layout."""
    _run(["setstripe", "-c", str(count), *(["-S", f"{size >> 10}K"] if size else [])], path, alive)


def quota(path: str, kind: Literal["-u", "-g"], id: int) -> Space | None:
    return parse_quota(_run(["quota", "-q", kind, str(id)], path))


def parse_quota(text: str) -> Space | None:
    """None without a limit. A soft limit stops writes only once its grace has run out."""
    if not (match := _QUOTA.search(text)):
        return None
    used, soft, hard = (int(number) << 10 for number in match.group(1, 2, 3))
    limit = soft if soft and match[4] in ("none", "expired") else hard
    return Space(max(0, limit - used), limit) if limit else None


def hsm_flags(path: str) -> int:
    text = _run(["hsm_state"], path)
    if not (match := _HSM_FLAGS.search(text)):
        raise LfsFailed(f"lfs hsm_state gave an unknown answer: {text.strip()}")
    return int(match[1], 16)


def hsm_restore(path: str) -> None:
    """Only asks. Lustre drops a request for a file that is being restored already."""
    _run(["hsm_restore"], path)


def _run(arguments: list[str], path: str, alive: Callable[[], None] = lambda: None) -> str:
    try:
        # An absolute path cannot pass for an option.
        process = subprocesses.start(["lfs", *arguments, os.path.abspath(path)])
    except FileNotFoundError:
        raise LfsFailed("lfs is not on PATH") from None
    except OSError as error:
        raise LfsFailed(f"lfs cannot be started: {error.strerror}") from None
    end = time.monotonic() + DEADLINE
    try:
        while time.monotonic() < end:
            alive()
            with suppress(subprocess.TimeoutExpired):
                output, complaint = process.communicate(timeout=0.2)
                if not process.returncode:
                    return output
                reason = " ".join(complaint.split()) or f"exit status {process.returncode}"
                raise LfsFailed(f"lfs {arguments[0]} failed: {reason}")
        raise LfsFailed(f"lfs {arguments[0]} gave no answer for {DEADLINE:g} s")
    finally:
        if process.returncode is None:
            subprocesses.abandon(process)
