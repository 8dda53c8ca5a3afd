"""`check` fails where a real copy would."""

import errno
import os

import pytest

import tierctl
from support.commands import tree
from tierctl.engine.operations.check import check_tiers
from tierctl.engine.storage.locate import open_run


def test_a_mount_that_takes_only_sequential_writes_fails(site, monkeypatch):
    """As rclone's does by default, where each descriptor has to write from the start."""
    pwrite, ends = os.pwrite, {}

    def sequential(fd, data, offset):
        file = fd, os.readlink(f"/proc/self/fd/{fd}")
        if "lustre" in file[1] and offset != ends.get(file, 0):
            raise OSError(errno.ESPIPE, os.strerror(errno.ESPIPE))
        ends[file] = offset + len(data)
        return pwrite(fd, data, offset)

    monkeypatch.setattr(os, "pwrite", sequential)
    disk, mount = check_tiers(open_run(site.policy(nvme={}, lustre={})))
    assert disk.error is None and "Illegal seek" in mount.error and "--vfs-cache-mode writes" in mount.error
    assert tree(site.root("lustre")) == {}


def test_a_capacity_without_its_unit_is_an_error_or_a_warning(site):
    with pytest.raises(tierctl.PolicyError, match=r"capacity: no checkpoint fits into 80 bytes.* 80GB"):
        tierctl.load_policy(site.policy(nvme={"capacity": 80}))
    suspicious, plausible = check_tiers(
        open_run(site.policy(nvme={"capacity": 2000}, lustre={"capacity": "2MB"}))
    )
    assert "2000GB" in suspicious.warnings[-1] and not any("capacity" in text for text in plausible.warnings)


@pytest.mark.moto(reason="MinIO has no Glacier")
def test_the_test_file_is_not_frozen(site, s3):
    (found,) = check_tiers(open_run(site.policy(archive=s3.tier(storage_class="DEEP_ARCHIVE"))))
    assert found.error is None
