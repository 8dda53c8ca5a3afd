"""A path under a configured mount point that is not mounted is unreachable, and nothing is created there."""

import pytest

from support.commands import tree
from support.machine import run_with_mount
from tierctl.errors import Unreachable
from tierctl.tiers.driver import Entry, Stream
from tierctl.tiers.drivers import driver_type, mount_points


@pytest.fixture
def etc(tmp_path, monkeypatch):
    folder = tmp_path / "etc"
    folder.mkdir()
    monkeypatch.setattr(mount_points, "_FSTAB", str(folder / "fstab"))
    monkeypatch.setattr(mount_points, "_UNITS", (str(folder / "*.*mount"),))
    monkeypatch.setattr(mount_points, "_AUTOFS_MASTERS", (str(folder / "auto.master"),))
    return folder


@pytest.fixture
def point(tmp_path):
    (tmp_path / "nfs").mkdir()
    return tmp_path / "nfs"


def driver_at(path, name="shared"):
    kind = driver_type(name)
    return kind(f"file://{path}" if name == "fsspec" else str(path), kind.options_type())


def assert_unreachable(driver):
    for call in (lambda: driver.list("run"), lambda: driver.write("run/file", Stream.of(b"data"))):
        with pytest.raises(Unreachable, match=r"not mounted.*TIERCTL_IGNORE_MOUNTS="):
            call()


def assert_usable(driver):
    assert driver.list("run") == []
    driver.write("run/file", Stream.of(b"data"))
    assert driver.list("run") == [Entry("file")]


@pytest.mark.parametrize("name", ["memory", "local", "shared", "lustre", "fsspec"])
@pytest.mark.parametrize("left", ["", "ckpt/run"], ids=["empty", "with folders of an earlier accident"])
def test_no_driver_uses_the_folder_under_an_absent_mount(etc, point, name, left):
    (etc / "fstab").write_text(f"server:/export {point} nfs4 noauto 0 0\n")
    (point / left).mkdir(parents=True, exist_ok=True)
    before = tree(point)
    assert_unreachable(driver_at(point / "ckpt", name))
    assert tree(point) == before


@pytest.mark.parametrize(
    "files",
    [
        {"fstab": "# comment\n\n  server:/export\t{point}/ nfs\n"},
        {"nfs.mount": "[Mount]\nWhat=server:/export\nWhere = {point}\nType=nfs\n"},
        {"nfs.automount": "[Automount]\nWhere={point}\n"},
        {"auto.master": "+auto.master\n{point} /etc/auto.nfs --timeout=60\n"},
        {"auto.master": "/- {etc}/direct\n", "direct": "{point} -rw \\\n  server:/export\n"},
    ],
    ids=["fstab", "mount unit", "automount unit", "indirect map", "direct map"],
)
def test_each_kind_of_configuration_counts(etc, point, files):
    for name, text in files.items():
        (etc / name).write_text(text.format(point=point, etc=etc))
    assert_unreachable(driver_at(point / "ckpt"))


def test_a_link_or_a_blank_does_not_hide_the_mount_point(etc, tmp_path):
    (tmp_path / "a b").mkdir()
    (tmp_path / "link").symlink_to(tmp_path / "a b")
    (etc / "fstab").write_text(f"server:/export {tmp_path}/a\\040b nfs\n")
    assert_unreachable(driver_at(tmp_path / "link" / "ckpt"))


def test_a_plain_folder_is_used_whatever_else_is_configured(etc, point):
    (etc / "fstab").write_text(
        f"/dev/absent / ext4\n# server:/ {point} nfs\nserver:/ {point}2 nfs\nserver:/ {point}/other nfs\n"
        f"/swapfile none swap sw\n{point} /absent none bind\nbroken\n"
    )
    (etc / "tmp.mount").write_text(f"[Mount]\nWhere={point}\nType=tmpfs\n")
    assert_usable(driver_at(point / "ckpt"))


def test_the_variable_in_the_message_overrides_it(etc, point, monkeypatch):
    (etc / "fstab").write_text(f"/dev/xvdb {point} auto nofail\n")
    monkeypatch.setenv("TIERCTL_IGNORE_MOUNTS", f"/other:{point}")
    assert_usable(driver_at(point / "ckpt"))


def test_a_tier_follows_a_real_mount_as_it_comes_and_goes(site, point):
    site.policy(lustre={"path": str(point / "ckpt")})
    (site.folder / "fstab").write_text(f"server:/export {point} nfs\n")
    program = """
        import os, subprocess, sys
        from tierctl.engine.storage.locate import open_run
        run, point = open_run(sys.argv[1]), sys.argv[2]
        for command in (["true"], ["mount", "-t", "tmpfs", "none", point], ["umount", point]):
            subprocess.run(command, check=True)
            error = run.listing("lustre").error
            print("not mounted" in str(error) if error else run.home.write("file", b"data"))
        print(os.listdir(point))
    """
    done = run_with_mount(site, f"--bind {site.folder / 'fstab'} /etc/fstab", program, point)
    assert done.stdout.split() == ["True", "None", "True", "[]"]
