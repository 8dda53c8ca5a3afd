"""Reads an NVMe drive's health log through `smartctl` or `nvme`, with a deadline."""

import json
import math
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
"""The words that start one of the two programs, which is the last of them."""

_ARGUMENTS = {"smartctl": ["--json", "-A"], "nvme": ["smart-log", "-o", "json"]}
_DATA_UNIT = 512_000
_ZERO_CELSIUS = 273
_WARNINGS = ("spare", "temperature", "reliability", "read_only", "volatile_backup", "persistent_memory")
"""By their bit in the log's critical warning."""
WARNINGS = (*_WARNINGS, "other")


class NoSmart(Exception):
    """Why the log could not be read."""


@dataclass(frozen=True)
class Smart:
    wear: float
    """1 is the rated life, which a drive may outlast. It comes in whole percent."""
    spare: float
    spare_threshold: float
    celsius: float | None
    written_bytes: int
    media_errors: int
    warnings: tuple[str, ...]


def find_tools() -> list[Tool]:
    """What TIERCTL_SMART names, or else those on PATH."""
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
    """From the first tool that tells it."""
    end, reasons = time.monotonic() + timeout, []
    for tool in tools:
        name = os.path.basename(tool[-1])
        try:
            return _parse(name, _run([*tool, *_ARGUMENTS[name], device], end))
        except NoSmart as reason:
            reasons.append(f"{name}: {reason}")
        if time.monotonic() >= end:
            break
    raise NoSmart("; ".join(reasons))


def _run(command: list[str], end: float) -> subprocess.CompletedProcess[str]:
    try:
        process = subprocesses.start(command)
    except OSError as error:
        raise NoSmart(f"cannot start {command[0]}: {error.strerror}") from None
    try:
        output, complaint = process.communicate(timeout=max(0, end - time.monotonic()))
    except subprocess.TimeoutExpired:
        subprocesses.abandon(process)
        raise NoSmart("no answer in time") from None
    return subprocess.CompletedProcess(command, process.returncode, output, complaint)


def _parse(name: str, done: subprocess.CompletedProcess[str]) -> Smart:
    """Whatever the exit status, in which smartctl also tells of the drive's health."""
    malformed = (ValueError, LookupError, TypeError, RecursionError)
    with suppress(*malformed):
        return (_from_smartctl if name == "smartctl" else _from_nvme)(json.loads(done.stdout))
    reason = done.stderr.strip().partition("\n")[0]  # nvme goes on with its usage.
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
    """The releases of nvme-cli give a long count as an integer, as a float or as text."""
    if not abs(number := float(str(value))) <= math.ldexp(1, 128):
        raise ValueError(value)
    return number
