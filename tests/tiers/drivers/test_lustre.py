"""The Lustre driver on a local file system, with a fake `lfs`."""

import errno
import os
import re
import shutil
import struct
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from support.lfs import Lfs
from support.waiting import wait_for
from tierctl.errors import Denied, Frozen, Full, Missing, PolicyError, Unreachable
from tierctl.policies.config.load import load_policy
from tierctl.tiers.blocks import Block
from tierctl.tiers.driver import Space, Stream
from tierctl.tiers.drivers import lfs as lfs_command
from tierctl.tiers.drivers import mounts
from tierctl.tiers.drivers.lustre import LustreDriver, LustreOptions
from tierctl.tiers.tier import Tier

MIB, GIB = 1 << 20, 1 << 30
DATA = b"weights " * 20_000


@pytest.fixture
def lfs(tmp_path, monkeypatch):
    fake = Lfs(tmp_path / "bin")
    fake.install()
    monkeypatch.setenv("PATH", str(fake.folder))
    return fake


@pytest.fixture
def root(tmp_path):
    return tmp_path / "-c 1 $(ckpt); 'é'"


def lustre(root, **options):
    return LustreDriver(str(root), LustreOptions(**options))


def stream_of_size(size, bulk=True):
    return Stream([Block.of(DATA)], size, bulk)


def failing(monkeypatch, name, code):
    real = getattr(os, name)

    def call(fd, *arguments):
        is_ours = re.search(r"\.tmp$|/part$", os.readlink(f"/proc/self/fd/{fd}"))
        result = real(fd, *arguments)
        if is_ours:
            raise OSError(code, os.strerror(code))
        return result

    monkeypatch.setattr(os, name, call)


@pytest.mark.parametrize(
    ("options", "size", "layout"),
    [
        ({}, GIB, None),
        ({}, 11 * 10**9, (11, 0)),
        ({}, 500 * GIB, (16, 0)),
        ({"stripe_count": "8", "stripe_size": "4MiB"}, 32 * MIB, (8, 4 * MIB)),
        ({"stripe_count": "-1"}, GIB, (-1, 0)),
        ({"stripe_count": "-1"}, 31 * MIB, None),
        ({"stripe_size": "192 KiB"}, GIB, (0, 192 << 10)),
        ({"stripe_count": 0}, 500 * GIB, None),
    ],
)
def test_a_file_is_striped_as_the_policy_or_its_size_says(lfs, root, options, size, layout):
    lustre(root, **options).write("run/step/files/part", stream_of_size(size))
    part = root / "run/step/files/part"
    assert (lfs.layout(part), part.read_bytes(), os.listdir(part.parent)) == (layout, DATA, ["part"])
    assert len(lfs.calls("setstripe")) == (layout is not None)


@pytest.mark.parametrize(
    ("magic", "inherited", "options", "layout"),
    [
        (0x0BD60BD0, 0, {}, None),
        (0x0BD60BD0, 0, {"stripe_count": 8}, (8, 0)),
        (0x0BD60BD0, 0, {"stripe_size": "4MiB"}, (4, 4 * MIB)),
        (0x0BD10BD0, -1, {}, None),
        (0x0BD30BD0, 1, {}, (4, 0)),
    ],
    ids=["progressive", "progressive and a count", "progressive and a size", "all targets", "one target"],
)
def test_a_default_layout_stays_unless_the_policy_asks(
    lfs, root, monkeypatch, magic, inherited, options, layout
):
    default = {"lustre.lov": struct.pack("=II16xIhH", magic, 1, MIB, inherited, 0)}
    monkeypatch.setattr(os, "getxattr", lambda folder, name: default[name])
    lustre(root, **options).write("run/part", stream_of_size(4 * GIB))
    assert lfs.layout(root / "run/part") == layout


def test_nodes_that_share_a_folder_each_get_their_layout_and_small_files_none(lfs, root):
    def node(number):
        driver = lustre(root)
        driver.write(f"run/step/part-{number}", stream_of_size(number * GIB))
        driver.write(f"run/step/record-{number}", stream_of_size(number * GIB, bulk=False))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(node, range(2, 6)))
    assert [lfs.layout(root / f"run/step/part-{n}") for n in range(2, 6)] == [(n, 0) for n in range(2, 6)]
    assert len(lfs.calls("setstripe")) == 4 and lfs.layout(root / "run/step") is None


@pytest.mark.parametrize("trouble", ["not on PATH", "not permitted", "no answer"])
def test_without_striping_saves_go_on_with_one_warning(lfs, root, monkeypatch, caplog, trouble):
    if trouble == "not on PATH":
        (lfs.folder / "lfs").unlink()
    elif trouble == "not permitted":
        lfs.behave(forbid=["setstripe"])
    else:
        lfs.behave(hang=["setstripe"])
        monkeypatch.setattr(lfs_command, "TIMEOUT", 1)
    driver = lustre(root)
    for name in "abc":
        driver.write(f"run/{name}", stream_of_size(4 * GIB))
    assert {path.name: path.read_bytes() for path in root.glob("run/*")} == dict.fromkeys("abc", DATA)
    assert caplog.text.count(trouble) == 1 and len(lfs.calls("setstripe")) <= 1
    assert trouble in driver.inspect()[-1]
    wait_for(lambda: not any(psutil.pid_exists(c["pid"]) for c in lfs.calls("setstripe")), "lfs to end")


def test_waiting_for_lfs_does_not_use_up_the_tiers_timeout(lfs, root, monkeypatch):
    lfs.behave(hang=["setstripe"])
    monkeypatch.setattr(lfs_command, "TIMEOUT", 3)
    Tier("lustre", lustre(root), "run", 2).write("part", stream_of_size(4 * GIB))
    assert (root / "run/part").read_bytes() == DATA


@pytest.mark.parametrize(
    ("option", "advice"),
    [
        ("stripe_size: 4M", "multiple of 64KiB"),
        ("stripe_size: 4GiB", "below 4GiB"),
        ("stripe_size: big", "like 4MiB"),
        ("stripe_count: -2", "-1 for all"),
        ("stripe_count: 2001", "1 to 2000"),
        ("stripe_count: yes", "not a stripe count"),
        ("stripe_cuont: 4", "stripe_count"),
    ],
)
def test_a_bad_option_is_explained_with_its_line(tmp_path, option, advice):
    policy = tmp_path / "run.yaml"
    policy.write_text(f"run: r\ntiers:\n  - name: pfs\n    driver: lustre\n    {option}\n    path: /l/c\n")
    with pytest.raises(PolicyError, match=rf"(?s)run\.yaml(:|, line )5\b.*{advice}"):
        load_policy(policy)


def test_check_warns_where_the_path_is_not_on_lustre(lfs, site):
    site.policy(lustre={"driver": "lustre", "stripe_count": -1, "stripe_size": "4MiB"})
    assert "not Lustre" in str(site.json("check")["tiers"][0]["warnings"])
    assert lfs.calls("setstripe")[0]["arguments"][1:5] == ["-c", "-1", "-S", "4096K"]
    assert not list(site.folder.rglob("*.tmp"))


def test_on_lustre_with_a_working_lfs_there_is_no_warning(lfs, root, monkeypatch):
    monkeypatch.setattr(mounts, "mounts", lambda: [mounts.Mount("mgs@tcp:/fs", "/", "lustre")])
    assert not lustre(root).inspect()


@pytest.mark.parametrize(
    ("call", "code", "kind", "advice"),
    [
        ("pwrite", errno.EDQUOT, Full, "lfs quota"),
        ("fsync", errno.EDQUOT, Full, "lfs quota"),
        ("close", errno.EDQUOT, Full, "lfs quota"),
        ("close", errno.EIO, Full, "on close.*lfs quota"),
        ("pwrite", errno.ENOSPC, Full, "lfs df"),
        ("pwrite", errno.EIO, Unreachable, "Input/output"),
    ],
)
def test_a_write_that_fails_however_late_leaves_nothing(root, monkeypatch, call, code, kind, advice):
    failing(monkeypatch, call, code)
    with pytest.raises(kind, match=advice):
        lustre(root).write("run/part", stream_of_size(MIB))
    assert os.listdir(root / "run") == []


@pytest.mark.parametrize(
    ("quotas", "kib"),
    [
        ({"-u": (100, 0, 500, "-")}, (400, 500)),
        ({"-u": (100, 0, 500, "-"), "-g": (800, 0, 900, "-")}, (100, 900)),
        ({"-u": (300, 200, 500, "6d23h59m")}, (200, 500)),
        ({"-u": (300, 200, 500, "none")}, (0, 200)),
        ({"-g": (600, 0, 500, "-")}, (0, 500)),
    ],
)
def test_the_space_is_what_the_tightest_quota_leaves(lfs, root, quotas, kib):
    lfs.behave(quotas=quotas)
    assert lustre(root).space() == Space(kib[0] << 10, kib[1] << 10)


def test_a_quota_is_read_although_a_target_is_down():
    text = "/mnt/fs 7 [100] 0 500 - [3] 0 0 -\nSome errors happened when getting quota info.\n"
    assert lfs_command.parse_quota(text) == Space(400 << 10, 500 << 10)


@pytest.mark.parametrize("case", ["no limit", "refused", "turned off"])
def test_without_a_quota_the_space_is_the_file_systems(lfs, root, case):
    limit = {} if case == "no limit" else {"-u": (1, 0, 2, "-")}
    lfs.behave(forbid=["quota"] * (case == "refused"), quotas=limit)
    space = lustre(root, read_quota=case != "turned off").space()
    assert space.total == shutil.disk_usage(root.parent).total


def test_the_quota_is_asked_for_again_only_once_a_copy_is_gone(lfs, root):
    driver = lustre(root)
    lfs.behave(quotas={"-u": (500, 0, 500, "-")})
    assert [driver.space().free for _ in range(3)] == [0] * 3 and len(lfs.calls("quota")) == 2
    lfs.behave(quotas={"-u": (100, 0, 500, "-")})
    driver.tidy("run/step")
    assert driver.space().free == 400 << 10


@pytest.fixture
def stored(lfs, root):
    driver = lustre(root)
    driver.write("part", stream_of_size(MIB))
    return driver


def test_a_released_file_is_frozen_until_its_thaw_is_done(lfs, root, stored):
    stored.open("part")
    assert stored.thaw("part") is None and not lfs.calls("hsm_state")
    lfs.release(root / "part")
    with pytest.raises(Frozen, match="HSM"):
        stored.open("part")
    assert not lfs.calls("hsm_restore")
    assert stored.thaw("part") and stored.thaw("part")
    lfs.finish_restore(root / "part")
    into = memoryview(bytearray(len(DATA)))
    assert stored.thaw("part") is None and stored.open("part")(0, into) and into == DATA


def test_a_sparse_file_is_not_taken_for_a_released_one(root, stored):
    with open(root / "holes", "wb") as file:
        file.truncate(MIB)
    assert stored.thaw("holes") is None and stored.open("holes")(0, memoryview(bytearray(9))) == 9


def test_a_thaw_that_cannot_succeed_says_why(lfs, root, stored):
    lfs.release(root / "part")
    lfs.behave(forbid=["hsm_restore"])
    with pytest.raises(Denied, match="not permitted"):
        stored.thaw("part")
    lfs.release(root / "part", lost=True)
    with pytest.raises(Missing, match="lost"):
        stored.thaw("part")


def test_without_lfs_a_released_file_is_known_by_its_failing_read(lfs, root, stored, monkeypatch):
    lfs.release(root / "part")
    (lfs.folder / "lfs").unlink()
    failing(monkeypatch, "preadv", errno.ENODATA)
    with pytest.raises(Frozen):
        stored.open("part")(0, memoryview(bytearray(9)))
    assert stored.thaw("part")


EACH_OPERATION = """
import os, sys
from tierctl.tiers.driver import Stream
from tierctl.tiers.drivers.lustre import LustreDriver, LustreOptions

driver = LustreDriver(sys.argv[1], LustreOptions())
driver.write("run/marks/first", Stream.of(b"x"))
for name, call in {
    "first write": lambda: driver.write("run/step/a", Stream.of(b"x")),
    "write": lambda: driver.write("run/step/a", Stream.of(b"x")),
    "list": lambda: driver.list("run"),
    "read": lambda: driver.read("run/step/a", 0, memoryview(bytearray(9))),
    "delete": lambda: driver.delete("run/step/a"),
    "tidy": lambda: driver.tidy("run/step"),
    "end": lambda: None,
}.items():
    os.access(f"next: {name}", os.F_OK)
    call()
"""


@pytest.mark.skipif(not shutil.which("strace"), reason="strace is not installed")
def test_each_operation_asks_little_of_the_metadata_server(tmp_path):
    if subprocess.run(["strace", "true"], capture_output=True).returncode:
        pytest.skip("strace is not permitted here")
    trace, root = tmp_path / "trace", tmp_path / "lustre"
    strace = ["strace", "-fy", "-o", trace, "-e", "trace=%file,%fstat,fsync"]
    subprocess.run([*strace, sys.executable, "-c", EACH_OPERATION, root], check=True, cwd="/")
    _, *pieces = re.split(r'"next: ([a-z ]+)"', trace.read_text())
    # Machines differ in whether they have calls such as mkdir, or only mkdirat.
    call = rf"(?m)^\d+ +\w*?(open|stat|mkdir|rename|unlink|rmdir|fsync|access|link)\w*\(.*{root}"
    counts = {
        name: Counter(kind.replace("rmdir", "unlink") for kind in re.findall(call, text))
        for name, text in zip(pieces[::2], pieces[1::2], strict=True)
    }
    assert counts == {
        "first write": {"open": 4, "mkdir": 1, "rename": 1, "fsync": 3},
        "write": {"open": 2, "rename": 1, "fsync": 2},
        "list": {"open": 1, "stat": 1},
        "read": {"open": 1},
        "delete": {"unlink": 1, "open": 1, "fsync": 1},
        "tidy": {"unlink": 1},
        "end": {},
    }


def test_a_failing_close_does_not_hide_why_the_write_failed(root, monkeypatch):
    failing(monkeypatch, "pwrite", errno.EROFS)
    failing(monkeypatch, "close", errno.EIO)
    with pytest.raises(Denied):
        lustre(root).write("run/part", stream_of_size(MIB))


def test_an_import_is_striped_and_comes_back_whole(lfs, site):
    site.policy(lustre={"driver": "lustre", "stripe_count": 4})
    (source := site.folder / "model").mkdir()
    (source / "weights").write_bytes(DATA * 210)
    (source / "config").write_bytes(DATA)
    site.cli("import", source, "--step", 1, "--settle", 0)
    (copy,) = site.copies("lustre")
    striped = {path.name: layout for path in copy.rglob("*") if (layout := lfs.layout(path))}
    assert striped == {"weights": (4, 0)}
    site.cli("verify")
