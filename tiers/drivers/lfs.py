"""Runs Lustre's `lfs` command with a timeout, and parses its output."""

import os
import re
from collections.abc import Callable
from typing import Literal

from tierctl.tiers.driver import Space
from tierctl.tiers.util import subprocesses

TIMEOUT = 10.0
RELEASED, LOST = 0x04, 0x40
"""Bits of a file's HSM state."""

# The columns are used, soft limit, hard limit and grace, first for KiB and then for files. A star marks
# usage above the limit, and brackets mark usage that some target did not report.
_USE = r"\[?(\d+)\]?\*?\]?\s+(\d+)\s+(\d+)\s+(\S+)"
_QUOTA = re.compile(rf"\s{_USE}\s+{_USE}[ \t]*$", re.M)
_HSM_FLAGS = re.compile(r": \((0x[0-9a-f]+)\)[a-z_ ]*(?:, archive_id:\d+)?\s*\Z")


class LfsFailed(Exception):
    """`lfs` is not installed, failed, or timed out."""


def set_stripe(path: str, count: int, size: int | None, alive: Callable[[], None]) -> None:
    """Create an empty file with that stripe count and size."""
    _run(["setstripe", "-c", str(count), *(["-S", f"{size >> 10}K"] if size else [])], path, alive)


def quota(path: str, kind: Literal["-u", "-g"], id: int) -> Space | None:
    """The free and total space under the quota of a user (-u) or a group (-g). None if there is no limit."""
    return parse_quota(_run(["quota", "-q", kind, str(id)], path))


def parse_quota(text: str) -> Space | None:
    """Parse the output of `lfs quota`. None if there is no limit. A soft limit counts once its grace ends."""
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
    """Request a restore, without waiting. Lustre ignores the request if one is in progress."""
    _run(["hsm_restore"], path)


def _run(arguments: list[str], path: str, alive: Callable[[], None] = lambda: None) -> str:
    try:
        # An absolute path cannot be mistaken for an option.
        done = subprocesses.run(["lfs", *arguments, os.path.abspath(path)], TIMEOUT, alive)
    except FileNotFoundError:
        raise LfsFailed("lfs is not on PATH") from None
    except TimeoutError:
        raise LfsFailed(f"lfs {arguments[0]} gave no answer for {TIMEOUT:g} s") from None
    except OSError as error:
        raise LfsFailed(f"lfs cannot be started: {error.strerror}") from None
    if done.returncode:
        reason = " ".join(done.stderr.split()) or f"exit status {done.returncode}"
        raise LfsFailed(f"lfs {arguments[0]} failed: {reason}")
    return done.stdout
