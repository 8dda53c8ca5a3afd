"""The fsspec driver on s3fs and FTP, beyond what the conformance suite asks."""

import os
import shutil
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest
import yaml

import tierctl
from support.commands import listed, restored_step, save_steps
from support.ftp import PASSWORD, USER
from support.s3 import bucket_of
from tierctl.errors import Denied, Frozen, Full, PolicyError, Unreachable
from tierctl.policies.config.load import dump_policy, load_policy
from tierctl.tiers.blocks import BLOCK, Block
from tierctl.tiers.driver import Entry, Stream
from tierctl.tiers.drivers.fsspec import FsspecDriver, FsspecOptions
from tierctl.tiers.util.urls import split_last, without_password

pytestmark = pytest.mark.slow

MIB = 1 << 20


def at(url, **options):
    return FsspecDriver(url, FsspecOptions(options=options))


def put(driver, name="run/file", data=b"data"):
    driver.write(name, Stream.of(data))
    return driver


def get(driver, name="run/file"):
    buffer = memoryview(bytearray(100))
    return bytes(buffer[: driver.read(name, 0, buffer)])


def zeros(blocks, declared=None):
    return Stream([Block.of(bytes(BLOCK))] * blocks, declared or blocks * BLOCK)


def assert_every_call_raises(driver, kind, match):
    for call in (lambda: driver.list("run"), lambda: get(driver), lambda: put(driver)):
        with pytest.raises(kind, match=match):
            call()
    with pytest.raises(kind, match=match):
        driver.delete("run/file")


def policy_of(*tiers):
    entries = [{"name": f"t{index}", "driver": "fsspec", **tier} for index, tier in enumerate(tiers)]
    return load_policy({"run": "run", "tiers": entries})


def test_a_checkpoint_is_archived_through_s3fs_and_restored_from_there(site, s3):
    path = s3.tier()["path"]
    archive = {"driver": "fsspec", "path": path, "options": {"endpoint_url": s3.endpoint}}
    site.policy(nvme={}, archive=archive | {"promote": "nightly"})
    save_steps(site, [1])
    site.cli("archive")
    site.wipe("nvme")
    assert restored_step(site) == 1
    reachable = os.environ | {"FSSPEC_S3_ENDPOINT_URL": s3.endpoint, "AWS_ENDPOINT_URL": s3.endpoint}
    assert site.json("-c", f"simplecache::{path}/run", "ls", policy=False, env=reachable)[0]["step"] == 1


def test_a_checkpoint_is_archived_over_ftp_and_the_password_is_stored_nowhere(site, ftp):
    site.policy(
        lustre={"driver": "fsspec", "path": ftp.url("home")},
        archive={
            "driver": "fsspec",
            "path": ftp.url("cold", password=None),
            "options": {"password": PASSWORD},
            "promote": "nightly",
        },
        nvme={},
    )
    save_steps(site, [1])
    shown = [site.cli("archive"), site.cli("show", "1", "--json")]
    assert listed(site) == {1: ["lustre", "archive", "nvme"]}
    shown.append(site.cli("-c", ftp.url("home/run"), "ls", policy=False))
    assert all(PASSWORD not in done.stdout + done.stderr for done in shown)
    files = [path for root in (ftp.root, site.root("nvme")) for path in root.rglob("*") if path.is_file()]
    assert "policy.yaml" in {path.name for path in files}
    assert not [path for path in files if PASSWORD.encode() in path.read_bytes()]
    assert tierctl.load(ftp.url("home/run/policy.yaml"))["weights"].eq(1).all()
    site.wipe("nvme")
    shutil.rmtree(ftp.root / "home")
    assert restored_step(site) == 1


def test_a_missing_bucket_is_not_an_empty_tier_and_is_not_created(s3):
    driver = at("s3://no-such-bucket/ckpt", endpoint_url=s3.endpoint)
    assert_every_call_raises(driver, Unreachable, '"no-such-bucket" does not exist')


def test_a_missing_parent_folder_is_not_an_empty_tier(ftp, tmp_path):
    for url in (ftp.url("unmounted/ckpt"), f"file://{tmp_path}/unmounted/ckpt"):
        assert_every_call_raises(at(url), Unreachable, 'unmounted" does not exist')


def test_a_server_that_is_down_is_unreachable_and_one_that_restarts_is_used_again(ftp):
    driver = put(at(ftp.url("ckpt")))
    for call in (lambda: put(driver, data=b"new"), lambda: get(driver)):
        ftp.stop()
        ftp.start()
        call()
    ftp.stop()
    assert_every_call_raises(driver, Unreachable, "ConnectionRefusedError")
    ftp.start()
    assert get(driver) == b"new"


@pytest.mark.parametrize(("fault", "kind"), [("no-listing", Denied), ("no-data", Unreachable)])
def test_a_listing_that_fails_is_not_an_empty_one(ftp, fault, kind):
    driver = put(at(ftp.url("ckpt")))
    ftp.fault(fault)
    with pytest.raises(kind):
        driver.list("run")


def test_an_ftp_server_without_mlsd_is_listed(ftp):
    ftp.fault("no-mlsd")
    driver = put(put(at(ftp.url("ckpt")), "run/.a b"), "run/inner/c")
    assert sorted(driver.list("run")) == [Entry(".a b"), Entry("inner", True)]
    assert driver.list("absent/folder") == []


@pytest.mark.parametrize("blocks", [0, 3])
def test_a_full_server_says_so_and_keeps_the_old_file(ftp, blocks):
    driver = put(at(ftp.url("ckpt")))
    ftp.fault("full")
    with pytest.raises(Full, match="552"):
        driver.write("run/file", zeros(blocks) if blocks else Stream.of(b"small"))
    assert (driver.list("run"), get(driver)) == ([Entry("file")], b"data")


def test_a_wrong_password_is_denied_and_not_shown(ftp):
    driver = at(ftp.url("ckpt", password="wrong-secret"))
    assert_every_call_raises(driver, Denied, f"^ftp://{USER}@127.0.0.1:{ftp.port}/ckpt/run.*530")


def test_an_option_that_the_backend_quotes_is_censored(ftp):
    ftp.fault("no-data")
    with pytest.raises(Unreachable, match=r"425 Cannot open a \*\*\*") as raised:
        at(ftp.url("ckpt"), acct="data connection").list("run")
    assert raised.value.__cause__ is None


def test_a_forked_child_has_connections_of_its_own(ftp):
    driver = put(put(at(ftp.url("ckpt")), "run/parent", b"parent"), "run/child", b"child")
    if (child := os.fork()) == 0:
        try:
            os._exit(0 if all(get(driver, "run/child") == b"child" for _ in range(30)) else 1)
        finally:
            os._exit(2)
    try:
        assert all(get(driver, "run/parent") == b"parent" for _ in range(30))
    finally:
        assert os.waitpid(child, 0)[1] == 0


def test_writes_succeed_while_another_thread_removes_their_folder(ftp):
    driver = at(ftp.url("ckpt"))

    def come_and_go(number):
        put(driver, f"run/leases/{number}").delete(f"run/leases/{number}")
        driver.tidy("run/leases")

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(come_and_go, range(30)))


@pytest.mark.parametrize("command", ["CWD", "MLSD", "SIZE", "RETR", "MDTM", "DELE"])
def test_a_name_that_was_gone_for_a_moment_is_not_mistaken_for_a_forbidden_one(ftp, command):
    """The server gives no reason, and the parent's listing shows the name again."""
    (ftp.root / "mount").mkdir()
    driver = put(at(ftp.url("mount/ckpt")), data=b"a\nb")  # Text mode would change it.
    ftp.fault(command)
    assert (driver.list("run"), get(driver)) == ([Entry("file")], b"a\nb")
    assert driver.modified("run/file")
    driver.delete("run/file")
    assert driver.list("run") == driver.list("absent") == []
    assert not (ftp.folder / command).exists()


def test_what_others_write_is_seen_at_once_even_through_a_cache(s3):
    path = s3.tier()["path"]
    writer = put(at(path, endpoint_url=s3.endpoint))
    reader = at(f"simplecache::{path}", s3={"endpoint_url": s3.endpoint})
    assert (reader.list("run"), get(reader)) == ([Entry("file")], b"data")
    put(put(writer, data=b"changed"), "run/new")
    assert (len(reader.list("run")), get(reader)) == (2, b"changed")
    assert "cache" in reader.inspect()[0]


def test_chained_urls_reach_a_folder_and_the_inside_of_an_archive(tmp_path):
    put(at(f"dir::file://{tmp_path}/ckpt"))
    assert (tmp_path / "ckpt/run/file").read_bytes() == b"data"
    driver = at(f"zip://ckpt::file://{shutil.make_archive(tmp_path / 'old', 'zip', tmp_path, 'ckpt')}")
    assert (driver.list("run"), get(driver)) == ([Entry("file")], b"data")


def test_a_frozen_object_is_frozen(s3):
    tier = s3.tier()
    try:
        s3.client.put_object(Bucket=bucket_of(tier), Key="ckpt/run/file", Body=b"x", StorageClass="GLACIER")
    except s3.client.exceptions.ClientError:
        pytest.skip("this server has no Glacier")
    with pytest.raises(Frozen):
        get(at(tier["path"], endpoint_url=s3.endpoint))


def test_parts_grow_so_that_a_huge_file_needs_at_most_10000(s3):
    tier = s3.tier()
    driver = at(tier["path"], endpoint_url=s3.endpoint)
    for declared, parts in [(3 * BLOCK, 2), (10_000 * 3 * BLOCK, 1)]:
        driver.write("run/file", zeros(3, declared))
        assert s3.client.head_object(Bucket=bucket_of(tier), Key="ckpt/run/file")["ETag"][-2] == str(parts)


def test_an_upload_holds_a_few_parts_in_memory_and_is_aborted_when_given_up(s3):
    tier = s3.tier()
    driver, stream = put(at(tier["path"], endpoint_url=s3.endpoint)), zeros(12)

    def given_up():
        yield from stream
        raise Unreachable("given up")

    tracemalloc.start()
    try:
        with pytest.raises(Unreachable, match="given up"):
            driver.write("run/file", Stream(given_up(), stream.size))
        assert tracemalloc.get_traced_memory()[1] < 70 * MIB
    finally:
        tracemalloc.stop()
    assert not s3.uploads(tier["path"])


def test_a_missing_package_is_named_and_fsspec_waits_for_the_first_call(site):
    site.policy(archive={"driver": "fsspec", "path": "s3://bucket/ckpt"})
    program = """
        import sys
        from tierctl.engine.storage.locate import open_run
        sys.modules["s3fs"] = None
        tier = open_run(sys.argv[1]).home
        assert "fsspec" not in sys.modules
        try:
            tier.list_folder()
        except Exception as error:
            print(error)
    """
    assert "pip install s3fs" in site.run(program)


@pytest.mark.parametrize(
    "path",
    [
        "/a/folder",
        "ftp://me:se/cret@127.0.0.1/a",
        "ftp://me:se#cret@127.0.0.1/a",
        "ftp://me:123/secret@127.0.0.1/a",
        "ftp://me:/secret@127.0.0.1/a",
        "ftp://me:s@e/cret@127.0.0.1/a",
        "zip://a::https://se/cret@127.0.0.1/a.zip",
    ],
)
def test_a_path_that_cannot_work_is_refused_without_being_shown(path):
    with pytest.raises(PolicyError, match=r"takes a URL|under \"options\"") as raised:
        policy_of({"path": path})
    assert "cret" not in str(raised.value)


def test_two_tiers_at_one_url_need_two_servers():
    def on(port, **more):
        return {
            "path": "s3://b/c",
            "options": {"client_kwargs": {"endpoint_url": f"http://[::1]:{port}"}, **more},
        }

    assert "options" not in yaml.safe_load(dump_policy(policy_of(on(1), on(2))))["tiers"][0]
    with pytest.raises(PolicyError, match="both at"):
        policy_of(on(1), on(1, anon=True))


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("sftp://me:p@ss:w@host:22/a", "sftp://me@host:22/a"),
        ("sftp://me@host/a@b", "sftp://me@host/a@b"),
        ("abfs://container@account/a", "abfs://container@account/a"),
        ("hf://datasets/me/repo@main/a", "hf://datasets/me/repo@main/a"),
        ("ftp://me:123/secret@host/a", "ftp://***"),
        ("https://secret@host/a", "https://host/a"),
        ("https://secret:x-oauth-basic@host/a", "https://host/a"),
        ("https://host/a?secret", "https://host/a"),
        ("gs://bucket/a?X-Goog-Signature=secret", "gs://bucket/a"),
        ("zip://a::ftp://me:secret@host/b.zip", "zip://a::ftp://me@host/b.zip"),
        ("ftp://me@lab.test:secret@host/a", "ftp://me@lab.test@host/a"),
        ("ftp://me@host:21/a", "ftp://me@host:21/a"),
        ("zip://a::https://me:secret@host/b.zip?sig=secret&x=1", "zip://a::https://host/b.zip"),
    ],
)
def test_a_url_is_shown_without_its_secrets(url, shown):
    assert without_password(url) == shown


@pytest.mark.parametrize(
    ("url", "parent"),
    [
        ("file:///run/", "file:///"),
        ("ftp://[::1]:21/ckpt/run", "ftp://[::1]:21/ckpt"),
        ("simplecache::s3://bucket/run", "simplecache::s3://bucket"),
        ("zip://ckpt/run::file:///old.zip", "zip://ckpt::file:///old.zip"),
        ("zip://run::file:///old.zip", "zip://::file:///old.zip"),
    ],
)
def test_the_run_is_the_last_name_of_a_url(url, parent):
    assert split_last(url) == (parent, "run")
