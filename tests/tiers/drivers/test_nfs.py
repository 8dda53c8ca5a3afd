"""The shared driver under the errors of an NFS client, which are injected into the calls of `os`."""

import errno
import itertools
import os
import shutil
from pathlib import Path

import pytest

from tierctl.errors import Missing, TierError, Unreachable
from tierctl.tiers.driver import Entry, Options, Stream
from tierctl.tiers.drivers.posix import SharedDriver

BY_NAME = ["open", "stat", "scandir", "mkdir", "rename", "unlink", "rmdir", "statvfs"]


def failure(code):
    return OSError(code, os.strerror(code))


def intercept(monkeypatch, names, handle):
    """Replaces each of those functions of `os` with `handle(name, first argument, the real call)`."""

    def wrap(name, real):
        return lambda first, *rest, **named: handle(name, first, lambda: real(first, *rest, **named))

    for name in names:
        monkeypatch.setattr(os, name, wrap(name, getattr(os, name)))


def prepare(root):
    shutil.rmtree(root, ignore_errors=True)
    (root / "run/empty/files").mkdir(parents=True)
    (root / "run/step").mkdir()
    (root / "run/step/manifest").write_bytes(b"old")
    os.utime(root / "run/step/manifest", (7, 7))
    return SharedDriver(str(root), Options())


def contents(root):
    return {str(path.relative_to(root)): path.is_file() and path.read_bytes() for path in root.rglob("*")}


def read(driver, name="run/step/manifest"):
    into = bytearray(9)
    return into[: driver.read(name, 0, memoryview(into))]


OPERATIONS = {
    "list": lambda driver: driver.list("run/step"),
    "read": read,
    "modified": lambda driver: driver.modified("run/step/manifest"),
    "replace": lambda driver: driver.write("run/step/manifest", Stream.of(b"new")),
    "create": lambda driver: driver.write("run/next/files/a", Stream.of(b"new")),
    "delete": lambda driver: driver.delete("run/step/manifest"),
    "tidy": lambda driver: driver.tidy("run/empty"),
    "space": lambda driver: driver.space().total,
}


def outcome(root, operation, names=(), handle=None):
    driver = prepare(root)
    with pytest.MonkeyPatch.context() as monkeypatch:
        intercept(monkeypatch, names, handle)
        result = OPERATIONS[operation](driver)
    return result, contents(root)


@pytest.fixture
def root(tmp_path):
    return tmp_path / "nfs"


@pytest.mark.parametrize("operation", OPERATIONS)
def test_a_stale_handle_at_any_call_changes_nothing(root, operation):
    def stale_at(unlucky):
        def handle(name, first, real):
            if next(calls) == unlucky:
                raise failure(errno.ESTALE)
            return real()

        return handle

    calls = itertools.count()
    expected = outcome(root, operation, [*BY_NAME, "preadv"], stale_at(None))
    total = next(calls)
    assert total
    for unlucky in range(total):
        calls = itertools.count()
        assert outcome(root, operation, [*BY_NAME, "preadv"], stale_at(unlucky)) == expected, unlucky


def test_a_retry_after_a_stale_handle_is_logged(root, caplog):
    failures = [failure(errno.ESTALE)]

    def stale_once(name, first, real):
        if failures and first == f"{root}/run/step":
            raise failures.pop()
        return real()

    with caplog.at_level("DEBUG", "tierctl"):
        outcome(root, "list", ["scandir"], stale_once)
    assert caplog.messages == [f"retrying after a stale file handle: {root}/run/step"]


@pytest.mark.parametrize("operation", OPERATIONS)
def test_a_mount_that_stays_stale_is_unreachable_and_never_empty(root, operation):
    def stale(name, first, real):
        raise failure(errno.ESTALE)

    with pytest.raises(Unreachable, match="remount the file system"):
        outcome(root, operation, BY_NAME, stale)


@pytest.mark.parametrize("call", ["pwrite", "fsync"])
def test_a_file_that_goes_stale_while_it_is_written_is_not_published(root, call):
    def stale(name, first, real):
        raise failure(errno.ESTALE)

    with pytest.raises(Unreachable):
        outcome(root, "replace", [call], stale)
    assert os.listdir(root / "run/step") == ["manifest"]
    assert (root / "run/step/manifest").read_bytes() == b"old"


@pytest.mark.parametrize(
    ("operation", "unseen"),
    [
        *itertools.product(["read", "modified", "delete"], ["run/step/manifest", "run/step", "run"]),
        *itertools.product(["list", "replace"], ["run/step", "run"]),
        ("tidy", "run/empty"),
        ("create", "run"),
    ],
)
def test_what_another_client_has_just_made_is_found(root, operation, unseen):
    remembered = {root / unseen}

    def client(name, first, real):
        """A name stays "not found" until its folder is opened. Only mkdir always goes to the server."""
        path = Path(first)
        if remembered & {*path.parents, *([] if name == "mkdir" else [path])}:
            raise failure(errno.ENOENT)
        if name in ("open", "scandir") and path == (root / unseen).parent:
            remembered.clear()
        return real()

    assert outcome(root, operation, BY_NAME, client) == outcome(root, operation)


def test_a_files_age_is_not_taken_from_cached_attributes(root):
    cached = [os.stat(root.parent)]

    def client(name, first, real):
        if name == "open":
            cached.clear()
        return cached[0] if cached else real()

    assert outcome(root, "modified", ["open", "stat"], client)[0] == 7


@pytest.mark.parametrize("operation", ["replace", "create", "delete", "tidy"])
def test_requests_that_reach_the_server_twice_count_as_done(root, operation):
    def twice(name, first, real):
        first_answer = real()
        if name == "open":
            os.close(first_answer)
        return real()

    changes = ["open", "mkdir", "rename", "unlink", "rmdir"]
    assert outcome(root, operation, changes, twice) == outcome(root, operation)


def test_an_older_file_is_not_mistaken_for_a_rename_that_worked(root):
    def after_another_client_deleted_it(name, temporary, real):
        os.unlink(temporary)
        return real()

    with pytest.raises(TierError):
        outcome(root, "replace", ["rename"], after_another_client_deleted_it)


def test_an_open_file_that_another_client_deleted_is_missing(root, monkeypatch):
    def server(name, fd, real):
        if not os.fstat(fd).st_nlink:
            raise failure(errno.ESTALE)
        return real()

    driver = prepare(root)
    read_at = driver.open("run/step/manifest")
    (root / "run/step/manifest").unlink()
    intercept(monkeypatch, ["preadv"], server)
    with pytest.raises(Missing):
        read_at(0, memoryview(bytearray(3)))


def test_tidying_leaves_other_files_and_the_folders_that_hold_them(root):
    driver = prepare(root)
    driver.tidy("run")
    assert driver.list("run") == [Entry("step", True)] and read(driver) == b"old"
