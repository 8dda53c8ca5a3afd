"""Fake NVMe drives: a sysfs tree, and programs named smartctl and nvme that touch no device.

Their output follows smartmontools' nvmeprint.cpp and nvme-cli's JSON printer.
"""

import json
import os

# Only builtins, since nothing else is on PATH.
_PROGRAM = """#!/bin/sh
for device; do :; done
[ "$*" = "{arguments} $device" ] || exit 64
answer="$0.${{device#/dev/}}"
[ -e "$answer.hangs" ] && exec /bin/sleep 600
[ -e "$answer" ] || {{ {refusal}; }}
while read -r line; do printf '%s\\n' "$line"; done < "$answer"
"""
_DENIED = {
    "smartctl": {"messages": [{"string": "Smartctl open device: Permission denied", "severity": "error"}]}
}
_PROGRAMS = {
    "smartctl": ("--json -A", f"echo '{json.dumps(_DENIED)}'; exit 2"),
    "nvme": ("smart-log -o json", 'printf "$device: Permission denied\\nUsage: nvme\\n" >&2; exit 1'),
}
TERABYTE = 1_953_125
"""One terabyte in NVMe data units."""


class Drives:
    """A set of fake drives. Asking one that has no `answer` fails, as it does for any user but root."""

    def __init__(self, folder, monkeypatch):
        self.bin, self._sysfs = folder / "bin", folder / "sys"
        self.bin.mkdir()
        (self._sysfs / "dev/block").mkdir(parents=True)
        for name, (arguments, refusal) in _PROGRAMS.items():
            (self.bin / name).write_text(_PROGRAM.format(arguments=arguments, refusal=refusal))
            (self.bin / name).chmod(0o755)
        monkeypatch.setenv("PATH", str(self.bin))  # The real programs are then out of reach.
        monkeypatch.setenv("TIERCTL_SYSFS", str(self._sysfs))
        monkeypatch.delenv("TIERCTL_SMART", raising=False)

    def disk(self, name, partition=None):
        """Adds a disk, or a partition of it, and returns its folder in sysfs."""
        path = self._sysfs / "devices" / name
        (path / "slaves").mkdir(parents=True, exist_ok=True)
        if partition:
            path = path / f"{name}p{partition}"
            path.mkdir()
            (path / "partition").write_text(f"{partition}\n")
        return path

    def stack(self, name, members, level=None):
        """Adds an md array of that level, or without a level a device-mapper device."""
        path = self.disk(name)
        for member in members:
            (path / "slaves" / member.name).symlink_to(member)
        if level:
            (path / "md").mkdir()
            (path / "md/level").write_text(f"{level}\n")
        return path

    def mount(self, device):
        """Makes it the device of the test's folder, and so of every tier but the memory tier."""
        number = self.bin.stat().st_dev
        (self._sysfs / f"dev/block/{os.major(number)}:{os.minor(number)}").symlink_to(device)

    def answer(self, tool, drive, text):
        (self.bin / f"{tool}.{drive}").write_text(text + "\n")

    def hang(self, tool, drive):
        (self.bin / f"{tool}.{drive}.hangs").touch()

    def log(self, tool, drive, **changes):
        """Answers with the health log of a drive that has used 10% of its life to write 100 TB."""
        log = {"critical_warning": 0, "data_units_written": 100 * TERABYTE, "media_errors": 0}
        if tool == "nvme":
            log |= {"temperature": 314, "avail_spare": 97, "spare_thresh": 10, "percent_used": 10} | changes
        else:
            log |= {"temperature": 41, "available_spare": 97, "available_spare_threshold": 10}
            log = {"nvme_smart_health_information_log": log | {"percentage_used": 10} | changes}
        self.answer(tool, drive, json.dumps(log, indent=2))
