import errno
import fcntl
import os
import stat

import pytest

from support.machine import cached_bytes, run_with_mount, run_without_privileges
from tierctl.errors import Unreachable
from tierctl.tiers.blocks import BLOCK, Block, Buffers
from tierctl.tiers.driver import Options, Stream
from tierctl.tiers.drivers.mounts import DISK_TYPES, Mount, mount_of, parse_mounts
from tierctl.tiers.drivers.per_node import LocalDriver, MemoryDriver
from tierctl.tiers.drivers.posix import SharedDriver

WRITE_20_MB = """
    import os, sys
    from tierctl.errors import Error
    from tierctl.tiers.blocks import Block
    from tierctl.tiers.driver import Options, Stream
    from tierctl.tiers.drivers import driver_type

    driver = driver_type(sys.argv[2])(sys.argv[3], Options())
    try:
        driver.write("file", Stream([Block.of(b"x" * (2 << 20))] * 10, 20 << 20))
        print(driver.read("file", 0, memoryview(bytearray(21 << 20))) >> 20)
    except Error as error:
        print(type(error).__name__, os.listdir(sys.argv[3]))
"""


@pytest.fixture
def disk(tmp_path):
    if mount_of(str(tmp_path)).type not in DISK_TYPES:
        pytest.skip("the temporary folder is not on a disk")
    return LocalDriver(str(tmp_path), Options())


def aligned_stream(count):
    block = Block.of(Buffers().take(BLOCK))
    return Stream([block] * count, BLOCK * count)


def is_direct(fd):
    return bool(fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_DIRECT)


def test_a_shared_path_without_its_parent_is_unmounted_and_not_empty(tmp_path):
    driver = SharedDriver(str(tmp_path / "mount" / "ckpt"), Options())
    for call in (
        lambda: driver.list("run"),
        lambda: driver.write("run/file", Stream.of(b"x")),
        lambda: driver.read("run/file", 0, memoryview(bytearray(1))),
        lambda: driver.delete("run/file"),
    ):
        with pytest.raises(Unreachable, match="mount it"):
            call()
    assert not (tmp_path / "mount").exists()
    (tmp_path / "mount").mkdir()
    assert driver.list("run") == []


def test_a_local_path_is_made_on_demand_and_kept_from_other_users(tmp_path):
    LocalDriver(str(tmp_path / "a" / "ckpt"), Options()).write("run/file", Stream.of(b"x"))
    modes = [stat.S_IMODE((tmp_path / "a/ckpt" / name).stat().st_mode) for name in ("run", "run/file")]
    assert modes == [0o700, 0o600]


def test_a_file_is_synced_before_it_appears_and_its_folder_afterwards(tmp_path, monkeypatch):
    synced, fsync = [], os.fsync

    def spy(fd):
        synced.append((stat.S_ISDIR(os.fstat(fd).st_mode), (tmp_path / "file").exists()))
        fsync(fd)

    driver = SharedDriver(str(tmp_path), Options())
    driver.write("first", Stream.of(b"x"))
    monkeypatch.setattr(os, "fsync", spy)
    driver.write("file", Stream.of(b"x"))
    assert synced == [(False, False), (True, True)]


@pytest.mark.parametrize("kind", ["local", "shared"])
def test_a_full_disk_raises_full_and_keeps_no_temporary_file(site, kind):
    done = run_with_mount(site, f"-t tmpfs -o size=4m none {site.memory}", WRITE_20_MB, kind, site.memory)
    assert done.stdout == "Full []\n"


def test_a_file_system_without_direct_io_or_reservations_works(site):
    done = run_with_mount(site, f"-t ramfs none {site.memory}", WRITE_20_MB, "local", site.memory)
    assert done.stdout == "20\n"


def test_a_folder_that_may_not_be_written_is_denied(site):
    site.root("lustre").mkdir(0o555)
    assert run_without_privileges(site, WRITE_20_MB, "shared", site.root("lustre")).stdout == "Denied []\n"


@pytest.mark.parametrize("refused", [False, True])
def test_neither_writing_nor_reading_fills_the_page_cache(disk, tmp_path, monkeypatch, refused):
    directly = []

    def spying_on(move):
        def spy(fd, *arguments):
            if refused and is_direct(fd):
                raise OSError(errno.EINVAL, "refused")
            directly.append(is_direct(fd))
            return move(fd, *arguments)

        return spy

    monkeypatch.setattr(os, "pwrite", spying_on(os.pwrite))
    monkeypatch.setattr(os, "preadv", spying_on(os.preadv))
    disk.write("file", aligned_stream(6))
    assert cached_bytes(tmp_path / "file") < BLOCK
    read_at = disk.open("file")
    assert [read_at(n * BLOCK, Buffers().take(BLOCK)) for n in range(6)] == [BLOCK] * 6
    assert cached_bytes(tmp_path / "file") < BLOCK
    assert set(directly) == {not refused}


def test_mapped_memory_goes_to_the_disk_without_a_copy_in_between(site, disk, monkeypatch):
    memory = MemoryDriver(str(site.root("host")), Options())
    memory.write("slot", aligned_stream(1))
    written, pwrite = [], os.pwrite

    def spy(fd, data, offset):
        count = pwrite(fd, data, offset)
        written.append((is_direct(fd), data.obj, count))
        return count

    monkeypatch.setattr(os, "pwrite", spy)
    mapped = memory.map("slot")
    disk.write("file", Stream([Block.of(mapped)], BLOCK))
    assert written == [(True, mapped.obj, BLOCK)]


def test_a_folder_that_nfs_holds_open_is_reported_as_busy(tmp_path):
    (tmp_path / "old").mkdir()
    (tmp_path / "old" / ".nfs000000000a1b").touch()
    with pytest.raises(Unreachable, match="still open"):
        SharedDriver(str(tmp_path), Options()).tidy("old")


def test_the_mount_table_is_read_with_its_escapes_and_overmounts():
    table = "a /mnt/my\\040disk ext4 rw 0 0\nb /mnt/my\\040disk nfs4 rw 0 0\n"
    assert parse_mounts(table) == [Mount("b", "/mnt/my disk", "nfs4")]


def test_a_local_disk_syncs_no_folder_before_a_files_bytes_and_none_for_a_discarded_file(
    tmp_path, monkeypatch
):
    synced, fsync = [], os.fsync

    def spy(fd):
        synced.append(os.path.relpath(os.readlink(f"/proc/self/fd/{fd}"), tmp_path))
        fsync(fd)

    driver = LocalDriver(str(tmp_path), Options())
    driver.write("run/first", Stream.of(b"x"))
    monkeypatch.setattr(os, "fsync", spy)
    driver.write("run/empty", Stream.of(b""))
    driver.write("run/copy/file", Stream.of(b"x"))
    driver.discard("run/empty")
    assert synced.pop(2).endswith(".tmp") and synced == ["run/empty", "run", "run/copy", "run"]
