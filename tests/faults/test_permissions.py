"""Shared tiers follow the umask and a setgid folder; a node's tiers are private, and trust no other user."""

import os
import stat
import tempfile
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

import tierctl
from support.lfs import Lfs
from support.training import filled
from tierctl.errors import Denied
from tierctl.tiers.blocks import Block
from tierctl.tiers.driver import Options, Stream
from tierctl.tiers.drivers.lustre import LustreDriver, LustreOptions
from tierctl.tiers.drivers.per_node import LocalDriver, MemoryDriver

ALICE, BOB, PROJECT_GROUP = 60001, 60002, 60010
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act for other users")


@contextmanager
def umask(mask):
    before = os.umask(mask)
    try:
        yield
    finally:
        os.umask(before)


def project_folder(path):
    """Makes a setgid folder with a group other than the user's primary one, if the user has one."""
    group = (
        PROJECT_GROUP
        if os.geteuid() == 0
        else max(os.getgroups(), key=lambda g: g != os.getegid(), default=-1)
    )
    path.mkdir()
    os.chown(path, -1, group)
    path.chmod(0o2777)
    return path


def modes_below(folder):
    return {path: stat.filemode(path.lstat().st_mode) for path in folder.rglob("*")}


def assert_follows(project, mask):
    folder, file = stat.S_IFDIR | stat.S_ISGID | 0o777, stat.S_IFREG | 0o666
    modes = modes_below(project)
    assert modes == {path: stat.filemode((folder if path.is_dir() else file) & ~mask) for path in modes}
    assert {path.stat().st_gid for path in modes} == {project.stat().st_gid}


def assert_private(folder):
    modes = {folder: stat.filemode(folder.stat().st_mode), **modes_below(folder)}
    assert modes == {path: "drwx------" if path.is_dir() else "-rw-------" for path in modes}


def names_below(folder):
    return {path.name for path in folder.rglob("*")}


@pytest.mark.parametrize("mask", [0o002, 0o077], ids=oct)
def test_what_leaves_memory_for_a_shared_tier_follows_the_umask_and_the_folders_group(site, mask):
    project = project_folder(site.folder / "project")
    site.policy(
        host={},
        shared={"driver": "shared", "path": f"{project}/shared", "compress": "zstd"},
        lustre={"driver": "lustre", "path": f"{project}/lustre"},
        url={"driver": "fsspec", "path": f"file://{project}/url"},
    )
    with umask(mask):
        with tierctl.Checkpointer(site.policy_file) as ckpt:
            ckpt.save(1, filled(1, 300_000))
        site.cli("pin", 1, "best", fresh=True)
    assert_follows(project, mask)
    for tier in ("shared", "lustre", "url"):
        assert {"manifest.json", "policy.yaml", "leases"} <= names_below(project / tier)
        assert any((project / tier).glob("run/marks/pin-*"))
    assert {"journal", "compressed"} <= names_below(project / "shared")


def test_a_file_that_other_code_made_private_is_shared_like_any_other(site):
    project = project_folder(site.folder / "project")
    site.policy(lustre={"path": f"{project}/ckpt"})
    with umask(0o027), tierctl.Checkpointer(site.policy_file) as ckpt, ckpt.save_dir(1) as folder:
        descriptor, draft = tempfile.mkstemp(dir=site.folder)
        os.close(descriptor)
        os.rename(draft, folder / "weights")
    assert "weights" in names_below(project)
    assert_follows(project, 0o027)


def test_a_file_that_lfs_made_follows_the_umask(site, monkeypatch):
    lfs = Lfs(site.folder / "bin")
    lfs.install()
    program = lfs.folder / "lfs"
    program.write_text(program.read_text().replace("exec", "umask 022; exec", 1))  # As if it asked for 0644.
    monkeypatch.setenv("PATH", f"{lfs.folder}:{os.environ['PATH']}")
    project = project_folder(site.folder / "project")
    with umask(0o002):
        driver = LustreDriver(f"{project}/ckpt", LustreOptions(stripe_count=2))
        driver.write("run/part", Stream([Block.of(b"x")], 1 << 30))
    assert lfs.layout(project / "ckpt/run/part")
    assert_follows(project, 0o002)


def test_a_nodes_tiers_are_private_whatever_the_umask(site):
    site.policy(host={"path": f"{site.memory}/a/b", "keep": {"last": 2}}, nvme={})
    with umask(0), tierctl.Checkpointer(site.policy_file) as ckpt:
        ckpt.save(1, filled(1), pin="best").wait()
        with ckpt.save_dir(2, size=1000) as folder:
            assert_private(folder.parent)
            (folder / "weights").write_text("x")
        ckpt.wait()
        assert {".pool", "marks", "weights", "part-00000.safetensors"} <= names_below(site.memory)
        assert_private(site.memory)
        (mover,) = (process for process in site.processes() if "mover" in " ".join(process.cmdline()))
        assert not [c for c in mover.net_connections("all") if c.laddr or c.status == psutil.CONN_LISTEN]
    assert {"journal", "marks", "weights"} <= names_below(site.root("nvme"))
    assert_private(site.root("nvme") / "run")


def test_scratch_in_the_systems_temporary_folder_is_private(site):
    site.policy(url={"driver": "fsspec", "path": f"file://{site.folder}/url"})
    with umask(0), tierctl.Checkpointer(site.policy_file) as ckpt, ckpt.save_dir(1) as folder:
        (folder / "weights").write_text("x")
        assert folder.parent.parent == Path(tempfile.gettempdir())
        assert stat.S_IMODE(folder.parent.stat().st_mode) == 0o700


NAME = "run/step/part"
LEVELS = ["above", "above/tier", "above/tier/run", "above/tier/run/step", f"above/tier/{NAME}"]


def uses_of(driver):
    return [
        lambda: driver.read(NAME, 0, memoryview(bytearray(1))),
        lambda: driver.write(NAME, Stream.of(b"new")),
        lambda: driver.delete(NAME),
        lambda: driver.list(NAME),
        lambda: driver.tidy(NAME),
        *[lambda: driver.map(NAME)] * driver.in_memory,
    ]


def with_one_file(driver_type, site):
    driver = driver_type(f"{site.memory}/above/tier", Options())
    driver.write(NAME, Stream.of(b"x"))
    return driver


@needs_root
@pytest.mark.parametrize("driver_type", [MemoryDriver, LocalDriver])
@pytest.mark.parametrize("kind", ["itself", "a link", "behind our link"])
@pytest.mark.parametrize("level", LEVELS)
def test_another_users_name_under_dev_shm_is_refused_at_any_level(site, driver_type, kind, level):
    driver, place, moved = with_one_file(driver_type, site), site.memory / level, site.memory / "moved"
    if kind != "itself":
        place.rename(moved)
        place.symlink_to(moved)
    theirs = moved if kind == "behind our link" else place
    os.lchown(theirs, ALICE, ALICE)
    before = modes_below(site.memory)
    for use in uses_of(driver):
        with pytest.raises(Denied, match=rf"^{theirs} (is a link that )?belongs to another user .*USER"):
            use()
    assert modes_below(site.memory) == before
    assert (site.memory / LEVELS[-1]).read_bytes() == b"x"


@pytest.mark.parametrize("level", LEVELS[:3])
def test_a_link_of_our_own_is_followed(site, level):
    driver = with_one_file(MemoryDriver, site)
    (site.memory / level).rename(site.memory / "moved")
    (site.memory / level).symlink_to(os.path.relpath(site.memory / "moved", (site.memory / level).parent))
    assert bytes(driver.map(NAME)) == b"x"


@needs_root
def test_a_job_does_not_restore_from_another_users_folder_nor_take_it_for_a_new_run(site):
    site.policy(host={})
    with tierctl.Checkpointer(site.policy_file) as ckpt:
        ckpt.save(1, filled(1))
    os.chown(site.root("host") / "run", ALICE, ALICE)
    with pytest.raises(tierctl.Error, match="another user"), tierctl.Checkpointer(site.policy_file) as ckpt:
        ckpt.restore(filled(0))
    assert "another user" in site.cli("check", status=1).stderr


@needs_root
def test_a_save_does_not_go_into_a_slot_that_another_user_has_left(site):
    site.policy(host={})
    (planted := site.root("host") / "run/.pool/slot-00000000").parent.mkdir(parents=True)
    planted.touch()
    os.chown(planted, ALICE, ALICE)
    with planted.open("rb") as theirs, tierctl.Checkpointer(site.policy_file) as ckpt:
        ckpt.save(1, filled(1)).wait()
        assert theirs.read() == b""


AS_USER = """
    import os, sys
    from tierctl.engine.memory.pool import Pool
    from tierctl.engine.storage.run import Run
    from tierctl.errors import Denied
    from tierctl.policies.config.load import load_policy

    for uid, name, path in zip(sys.argv[2::3], sys.argv[3::3], sys.argv[4::3]):
        os.environ["USER"] = name
        policy = load_policy({"run": name, "tiers": [{"name": "host", "driver": "memory", "path": path}]})
        tier = Run(policy).tiers["host"]
        if os.fork():
            assert os.wait()[1] == 0
            continue
        os.setgroups([])
        os.setgid(int(uid))
        os.setuid(int(uid))
        try:
            pool = Pool(tier, policy.tiers[0])
            pool.link(pool.take(4096), "step/part")
            print(len(tier.read("step/part")))
        except Denied as error:
            print(error)
        os._exit(0)
"""


@needs_root
def test_two_users_of_a_node_can_use_separate_paths_and_are_told_so_otherwise(site):
    site.memory.chmod(0o1777)  # As /dev/shm is.
    (site.memory / "by-root").mkdir()
    (site.memory / "by-root").chmod(0o1777)
    (site.memory / "closed").mkdir(0o700)
    paths = ["own-${USER}", "by-root", "same", "nested/${USER}", "closed"]
    users = [(ALICE, "alice"), (BOB, "bob")]
    arguments = (word for path in paths for user in users for word in (*user, f"{site.memory}/{path}"))
    lines = site.run(AS_USER, *arguments, forked=True).splitlines()
    advice = "give each user a path that shares no folder with another's, like /dev/shm/tierctl-${USER}"
    assert [line.removeprefix(f'tier "host": {site.memory}/') for line in lines] == [
        *["4096"] * 5,
        f"same belongs to another user (uid {ALICE}); {advice}",
        "4096",
        f"nested belongs to another user (uid {ALICE}); {advice}",
        *[f"closed is not accessible to this user; {advice}"] * 2,
    ]
