import random
import threading
from collections import Counter
from urllib.parse import urlsplit

import pytest
from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

from support.commands import import_step, listed, tree, write_folder
from support.proxy import CRC32C, override_exchanges
from support.s3 import KEY, SECRET
from support.waiting import wait_for

pytestmark = pytest.mark.slow

LARGE = random.Random(0).randbytes(33 << 20)


@pytest.fixture
def cold(s3, proxy):
    return s3.tier(endpoint_url=proxy.endpoint, promote="nightly")


def import_files(site, **files):
    folder = write_folder(site.folder / "out" / "checkpoint-1", **files)
    site.cli("import", folder, "--settle", "0")
    return folder


def restores(site, folder, *options):
    site.cli("restore", "--to", site.folder / "back", *options)
    return tree(folder).items() <= tree(site.folder / "back").items()


def test_a_silent_store_fails_the_archive_by_name_while_another_tier_is_served(site, proxy, cold):
    spare = {"driver": "shared", "promote": "nightly"}
    site.policy(lustre={"keep": {"last": 1}}, archive=cold | {"timeout": "3s"}, spare=spare)
    import_step(site, 1)
    proxy.on_request = lambda exchange: exchange.puts("/weights") and proxy.never_answer(exchange)
    said = site.cli("archive", status=1).stderr
    assert 'tier "archive": no answer' in said and "Read timeout" not in said
    site.policy(lustre={"keep": {"last": 1}}, archive=cold, spare=spare)
    assert listed(site) == {1: ["lustre", "spare"]}
    proxy.on_request = lambda exchange: None
    site.cli("archive")
    assert listed(site) == {1: ["lustre", "archive", "spare"]}


def test_a_checkpoint_gets_there_and_back_through_503s_and_resets(site, proxy, cold):
    turns = Counter()

    def turn(exchange, kind):
        """How often this very request has come before. Those for leases and listings go unharmed."""
        key = kind, exchange.method, exchange.path, exchange.headers.get("range", "").partition("-")[2]
        turns[key] += 1
        return turns[key] if "/weights" in exchange.path or "manifest" in exchange.path else 0

    def on_request(exchange):
        if (count := turn(exchange, "reply")) == 1:
            exchange.refusal = (503, "SlowDown")
        elif count == 2 and "range" in exchange.headers:
            exchange.cut_after = 1 << 20

    site.policy(lustre={}, archive=cold)
    folder = import_files(site, weights=LARGE)
    proxy.on_request, proxy.resets = on_request, lambda e: e.method == "PUT" and turn(e, "body") == 1
    site.cli("archive")
    turns.clear()
    assert restores(site, folder, "--from", "archive")
    assert any(exchange.cut_after for exchange in proxy.seen)


@pytest.mark.parametrize("fault", ["503", "reset"])
def test_a_fault_that_lasts_fails_the_archive_and_lists_nothing(site, s3, proxy, cold, fault):
    site.policy(lustre={}, archive=cold)
    import_files(site, weights=LARGE)
    if fault == "503":
        proxy.on_request = override_exchanges(lambda e: e.puts("partNumber=2"), refusal=(503, "SlowDown"))
    else:
        proxy.resets = lambda exchange: exchange.puts("partNumber=2")
    assert 'tier "archive"' in site.cli("archive", status=1).stderr
    assert (listed(site), s3.uploads(cold["path"])) == ({1: ["lustre"]}, [])


def test_a_restore_from_a_store_that_falls_silent_fails_by_name(site, proxy, cold):
    site.policy(lustre={}, archive=cold)
    import_step(site, 1)
    site.cli("archive")
    site.policy(lustre={}, archive=cold | {"timeout": "3s"})
    proxy.on_request = lambda exchange: "/weights" in exchange.path and proxy.never_answer(exchange)
    done = site.cli("restore", "--from", "archive", "--to", site.folder / "back", status=1)
    assert 'tier "archive": no answer' in done.stderr and not (site.folder / "back" / "weights").exists()


def test_a_killed_archive_goes_on_from_the_files_already_there(site, s3, proxy, cold):
    def hold_second_part(exchange):
        exchange.compare(CRC32C)
        if exchange.puts("partNumber=2") and not reached.is_set():
            reached.set()
            proxy.never_answer(exchange)

    site.policy(lustre={}, archive=cold)
    folder, reached = import_files(site, one=b"1", two=b"2", weights=LARGE), threading.Event()
    proxy.on_request = hold_second_part
    with site.start("archive") as job:
        wait_for(reached.is_set, "the large file's turn")
        job.kill()
    assert listed(site) == {1: ["lustre"]} and s3.uploads(cold["path"])
    site.cli("archive")
    puts = Counter(urlsplit(e.path).path.rpartition("/")[2] for e in proxy.seen if e.puts("/files/"))
    assert (puts["one"], puts["two"], s3.uploads(cold["path"])) == (1, 1, [])
    assert restores(site, folder, "--from", "archive")


def test_every_command_sees_past_the_first_page_of_a_listing(site, s3, proxy, cold):
    def shrink_pages(exchange):
        if "list-type" in exchange.path:
            request = AWSRequest("GET", f"{s3.endpoint}{exchange.path}&max-keys=1")
            S3SigV4Auth(Credentials(KEY, SECRET), "s3", "us-east-1").add_auth(request)
            exchange.path, exchange.headers = f"{exchange.path}&max-keys=1", dict(request.headers)

    site.policy(lustre={}, archive=cold)
    for step in (1, 2, 3):
        import_step(site, step)
    site.cli("archive")
    site.wipe("lustre")
    site.policy(archive=cold | {"promote": "auto", "keep": {"last": 1}})
    proxy.on_request = shrink_pages
    proxy.seen.clear()
    assert listed(site) == {step: ["archive"] for step in (1, 2, 3)}
    site.cli("verify")
    assert len({e.path for e in proxy.seen if e.method == "GET" and "/weights" in e.path}) == 3
    assert restores(site, site.folder / "out" / "checkpoint-3")
    site.cli("prune")
    assert [key.split("-")[1] for key in s3.keys(cold) if key.endswith("/weights")] == ["00000003"]
    assert any("continuation-token" in exchange.path for exchange in proxy.seen)


@pytest.mark.parametrize(
    ("method", "action"), [("GET", "s3:ListBucket"), ("PUT", "s3:PutObject"), ("DELETE", "s3:DeleteObject")]
)
def test_check_names_the_bucket_and_the_permission_that_is_lacking(site, proxy, cold, method, action):
    site.policy(lustre={}, archive=cold)
    proxy.on_request = override_exchanges(
        lambda exchange: exchange.method == method, refusal=(403, "AccessDenied")
    )
    error = site.json("check", status=1)["tiers"][1]["error"]
    assert 'tier "archive"' in error and f'{action} on bucket "{cold["path"].split("/")[2]}"' in error


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        ({"endpoint_url": "http://me:hunter2@127.0.0.1:1"}, "must hold no user, password"),
        ({"path": "s3://me:hunter2@bucket/ckpt"}, "credentials"),
    ],
)
def test_a_password_in_the_policy_is_refused_and_not_shown(site, cold, mistake, words):
    site.policy(lustre={}, archive=cold | mistake)
    done = site.cli("check", status=2)
    assert words in done.stderr and "hunter2" not in done.stdout + done.stderr


@pytest.mark.moto(reason="MinIO refuses bad bytes, and so never keeps any")
def test_a_file_left_on_a_store_that_only_tells_of_damage_is_sent_again(site, s3, proxy, cold):
    def garble_for_good(exchange):
        if exchange.puts("/weights"):
            exchange.body = exchange.body[::-1]
        elif exchange.method == "DELETE" and "/weights" in exchange.path:
            exchange.refusal = (403, "AccessDenied")

    site.policy(lustre={}, archive=cold)
    folder = import_files(site, weights=b"12")
    proxy.on_request = garble_for_good
    site.cli("archive", status=1)
    assert any(key.endswith("/weights") for key in s3.keys(cold))
    proxy.on_request = lambda exchange: None
    site.cli("archive")
    assert restores(site, folder, "--from", "archive")
