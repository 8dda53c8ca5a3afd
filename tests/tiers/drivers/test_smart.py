import os
from dataclasses import replace

import pytest

from support.drives import TERABYTE, Drives
from tierctl.errors import UsageError
from tierctl.tiers.drivers.disks import drives_under
from tierctl.tiers.drivers.smart import NoSmart, Smart, find_tools, read_smart

HEALTHY = Smart(0.1, 0.97, 0.1, 41, 10**14, 0, ())


@pytest.fixture
def drives(site, monkeypatch):
    return Drives(site.folder, monkeypatch)


def read(timeout=60):
    return read_smart("/dev/nvme0n1", find_tools(), timeout)


@pytest.mark.parametrize(
    ("tool", "changes"),
    [
        ("smartctl", {}),
        ("nvme", {}),
        ("nvme", {"data_units_written": str(100 * TERABYTE), "media_errors": "0"}),
        ("nvme", {"data_units_written": f"{100 * TERABYTE}.000000", "critical_warning": {"value": 0}}),
    ],
)
def test_either_tool_gives_the_same_log(drives, tool, changes):
    drives.log(tool, "nvme0n1", **changes)
    assert read() == HEALTHY


def test_a_failing_drive_has_its_warnings_named(drives):
    drives.log("nvme", "nvme0n1", critical_warning=0x49, percent_used=255, temperature=0)
    assert read() == replace(HEALTHY, wear=2.55, celsius=None, warnings=("spare", "read_only", "other"))


def test_each_tool_says_why_it_refused(drives):
    with pytest.raises(NoSmart, match=r"smartctl: .*Permission denied; nvme: .*Permission denied$"):
        read()


@pytest.mark.parametrize("text", ["", "[]", "null", '{"temperature": NaN}', '{"temperature": 300}', "{"])
def test_malformed_output_is_not_taken_for_a_log(drives, text):
    for tool in ("smartctl", "nvme"):
        drives.answer(tool, "nvme0n1", text)
    with pytest.raises(NoSmart, match="no health log"):
        read()


def test_a_tool_that_hangs_is_ended(drives, site):
    drives.hang("smartctl", "nvme0n1")
    with pytest.raises(NoSmart, match="no answer"):
        read(0.2)
    site.wait_for_processes()


def test_the_tool_can_be_named_or_turned_off(drives, monkeypatch):
    drives.log("nvme", "nvme0n1")
    monkeypatch.setenv("TIERCTL_SMART", f"/usr/bin/env '{drives.bin}/nvme'")
    assert read() == HEALTHY
    monkeypatch.setenv("TIERCTL_SMART", f"{drives.bin}/absent/smartctl")
    with pytest.raises(NoSmart, match="cannot start"):
        read()
    monkeypatch.setenv("TIERCTL_SMART", "off")
    assert find_tools() == []
    for wrong in ("sudo", "'smartctl"):
        monkeypatch.setenv("TIERCTL_SMART", wrong)
        with pytest.raises(UsageError, match="sudo -n smartctl"):
            find_tools()


@pytest.mark.parametrize(
    ("level", "share"),
    [("raid0", 1 / 4), ("raid1", 1), ("raid10", 1 / 2), ("raid5", 1 / 3), ("raid6", 1 / 2)],
)
def test_drives_are_found_under_lvm_on_raid_on_partitions(drives, site, level, share):
    names = [f"nvme{number}n1" for number in range(4)]
    array = drives.stack("md0", [drives.disk(name, partition=2) for name in names], level)
    drives.mount(drives.stack("dm-0", [array]))
    assert drives_under(os.path.join(site.folder, "not/made/yet")) == dict.fromkeys(names, share)


def test_other_disks_and_memory_have_no_drives(drives, site):
    drives.mount(drives.disk("sda", partition=1))
    assert drives_under(str(site.folder)) == drives_under(str(site.memory)) == {}
