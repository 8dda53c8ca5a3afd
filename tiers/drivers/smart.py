"""Reads an NVMe drive's health log through `smartctl` or `nvme`, with a timeout."""

import json
import os
import shlex
import shutil
import subprocess
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from tierctl.errors import UsageError
from tierctl.tiers.util import subprocesses

Tool = list[str]
"""A command line that ends in `smartctl` or `nvme`, such as ["sudo", "-n", "smartctl"]."""

_ARGUMENTS = {"smartctl": ["--json", "-A"], "nvme": ["smart-log", "-o", "json"]}
_DATA_UNIT = 512_000
_ZERO_CELSIUS = 273
_WARNINGS = ("spare", "temperature", "reliability", "read_only", "volatile_backup", "persistent_memory")
"""The names of the bits in the log's critical warning, lowest first."""
WARNINGS = (*_WARNINGS, "other")


class NoSmart(Exception):
    """The health log could not be read. The message says why."""


@dataclass(frozen=True)
class Smart:
    """The health log of an NVMe drive."""

    wear: float
    """The fraction of the rated life that is used, in steps of 0.01. It can exceed 1."""
    spare: float
    spare_threshold: float
    celsius: float | None
    written_bytes: int
    media_errors: int
    warnings: tuple[str, ...]


def find_tools() -> list[Tool]:
    """The tool that TIERCTL_SMART names, or else those on PATH."""
    setting = os.environ.get("TIERCTL_SMART", "").strip()
    if not setting:
        return [[name] for name in _ARGUMENTS if shutil.which(name)]
    if setting == "off":
        return []
    with suppress(ValueError):
        if os.path.basename((words := shlex.split(setting))[-1]) in _ARGUMENTS:
            return [words]
    raise UsageError(
        f'TIERCTL_SMART is {setting!r}; set it to "off", or to a command that ends in smartctl or nvme, '
        'such as "sudo -n smartctl"'
    )


def read_smart(device: str, tools: list[Tool], timeout: float) -> Smart:
    """Read the drive's log with the first tool that can, or raise NoSmart."""
    deadline = time.monotonic() + timeout
    reasons = []
    for tool in tools:
        name = os.path.basename(tool[-1])
        try:
            done = subprocesses.run([*tool, *_ARGUMENTS[name], device], deadline - time.monotonic())
            return _parse(name, done)
        except TimeoutError:
            reasons.append(f"{name}: no answer in time")
            break
        except OSError as error:
            reasons.append(f"{name}: cannot start {tool[0]}: {error.strerror}")
        except NoSmart as reason:
            reasons.append(f"{name}: {reason}")
    raise NoSmart("; ".join(reasons))


def _parse(name: str, done: subprocess.CompletedProcess[str]) -> Smart:
    """Parse a tool's output.

    The exit status is ignored, since smartctl also uses it for the drive's health.
    """
    malformed = (ValueError, LookupError, TypeError, RecursionError)
    with suppress(*malformed):
        return (_from_smartctl if name == "smartctl" else _from_nvme)(json.loads(done.stdout))
    reason = done.stderr.strip().partition("\n")[0]  # nvme prints its usage after the first line.
    with suppress(*malformed):
        reason = "; ".join(message["string"] for message in json.loads(done.stdout)["smartctl"]["messages"])
    raise NoSmart(" ".join(reason.split())[:300] or f"no health log, and exit status {done.returncode}")


def _from_smartctl(answer: Mapping[str, Any]) -> Smart:
    log = answer["nvme_smart_health_information_log"]
    celsius = _number(log["temperature"]) if "temperature" in log else None
    return _smart(log, ("percentage_used", "available_spare", "available_spare_threshold"), celsius)


def _from_nvme(log: Mapping[str, Any]) -> Smart:
    kelvin = _number(log["temperature"])
    celsius = kelvin - _ZERO_CELSIUS if kelvin else None
    return _smart(log, ("percent_used", "avail_spare", "spare_thresh"), celsius)


def _smart(log: Mapping[str, Any], percentages: tuple[str, str, str], celsius: float | None) -> Smart:
    wear, spare, threshold = (_number(log[key]) / 100 for key in percentages)
    warning = log["critical_warning"]
    bits = int(_number(warning["value"] if isinstance(warning, dict) else warning))
    known = [name for bit, name in enumerate(_WARNINGS) if bits >> bit & 1]
    return Smart(
        wear=wear,
        spare=spare,
        spare_threshold=threshold,
        celsius=celsius,
        written_bytes=int(_number(log["data_units_written"])) * _DATA_UNIT,
        media_errors=int(_number(log["media_errors"])),
        warnings=(*known, "other") if bits >> len(_WARNINGS) else tuple(known),
    )


def _number(value: Any) -> float:
    """Parse a counter. Releases of nvme-cli print a large one as an integer, as a float or as text."""
    if not abs(number := float(str(value))) <= 2**128:
        raise ValueError(value)
    return number
