"""The S3 driver's reads, listings, errors and options."""

import random
import re
import traceback

import pytest
from pydantic import ValidationError

from support.proxy import override_exchanges
from support.s3 import KEY, SECRET, bucket_of, free_port, read, stream_of
from tierctl.errors import Denied, Frozen, Full, Unreachable
from tierctl.tiers.driver import Stream
from tierctl.tiers.drivers.s3 import S3Driver, S3Options

DATA = random.Random(0).randbytes(3 << 20)


def starts(proxy):
    return [int(re.search(r"\d+", e.headers["range"])[0]) for e in proxy.seen if "range" in e.headers]


@pytest.mark.parametrize("status", [503, 200])
def test_a_transient_failure_is_retried_even_inside_a_200(driver, proxy, status):
    proxy.on_request = override_exchanges(lambda e: e.puts("run/file"), times=2, refusal=(status, "SlowDown"))
    driver.write("run/file", stream_of(b"data"))
    assert read(driver, "run/file") == b"data"


def test_a_reply_that_breaks_off_is_resumed(driver, proxy):
    driver.write("run/file", stream_of(DATA))
    proxy.on_request = override_exchanges(cut_after=2 << 20)
    assert read(driver, "run/file", len(DATA)) == DATA
    assert starts(proxy) == [0, 2 << 20]


def test_a_read_that_gets_further_each_time_does_not_run_out_of_attempts(driver, proxy):
    driver.write("run/file", stream_of(DATA[:400_000]))
    proxy.on_request = override_exchanges(cut_after=40_000)
    assert read(driver, "run/file", 400_000) == DATA[:400_000]
    assert len(starts(proxy)) >= 10


def test_a_file_that_is_replaced_during_a_read_is_not_mixed_with_the_old_one(s3, driver, proxy):
    driver.write("run/file", stream_of(DATA))

    def replace():
        s3.client.put_object(Bucket=bucket_of(vars(driver)), Key="ckpt/run/file", Body=DATA[::-1])

    proxy.on_request = override_exchanges(times=1, cut_after=2 << 20, afterwards=replace)
    assert read(driver, "run/file", len(DATA)) == DATA[::-1]


@pytest.mark.parametrize(("offset", "size"), [(0, 4), (3, 4), (8, 4), (10, 4), (20, 4)])
def test_a_store_that_ignores_ranges_still_gives_the_right_bytes(s3, driver, proxy, offset, size):
    driver.write("run/file", stream_of(b"0123456789"))
    proxy.on_request = override_exchanges(answer=(200, {}, b"0123456789"))
    assert read(driver, "run/file", size, offset) == b"0123456789"[offset : offset + size]


def test_a_listing_follows_every_page(driver, proxy):
    for name in ("a", "b/x", "b/y", "c", "d/x"):
        driver.write(f"run/{name}", Stream.of(b""))
    driver._bucket._client.meta.events.register(
        "provide-client-params.s3.ListObjectsV2", lambda params, **_: params.update(MaxKeys=2)
    )
    assert sorted(entry.name for entry in driver.list("run")) == ["a", "b", "c", "d"]
    assert "continuation-token" in proxy.seen[-1].path


def test_a_listing_that_cannot_be_continued_is_not_taken_for_the_whole(driver, proxy):
    page = b"<ListBucketResult><IsTruncated>true</IsTruncated></ListBucketResult>"
    proxy.on_request = override_exchanges(answer=(200, {}, page))
    with pytest.raises(Unreachable, match="first page"):
        driver.list("run")


@pytest.mark.parametrize(
    ("refusal", "error", "words"),
    [
        ((403, "AccessDenied"), Denied, 's3:GetObject on bucket "bucket-'),
        ((403, "AccessDenied", "not authorized to perform: kms:Decrypt"), Denied, "kms_key_id"),
        ((400, "KMS.DisabledException"), Denied, "kms_key_id"),
        ((400, "ExpiredToken"), Denied, "expired"),
        ((403, "InvalidAccessKeyId"), Denied, "does not accept"),
        ((403, "InvalidObjectState"), Frozen, "thawed"),
        ((403, "QuotaExceeded"), Full, "QuotaExceeded"),
    ],
)
def test_a_refusal_raises_the_matching_error(driver, proxy, refusal, error, words):
    proxy.on_request = override_exchanges(refusal=refusal)
    with pytest.raises(error, match=f"run/file: .*{words}"):
        read(driver, "run/file")


def test_a_bucket_that_does_not_exist_is_not_an_empty_tier(s3):
    with pytest.raises(Unreachable, match='no bucket "absent"'):
        S3Driver("s3://absent/ckpt", S3Options(endpoint_url=s3.endpoint)).list("run")


def test_a_server_that_is_down_is_unreachable():
    with pytest.raises(Unreachable, match="s3://bucket/ckpt/run"):
        S3Driver("s3://bucket/ckpt", S3Options(endpoint_url=f"http://127.0.0.1:{free_port()}")).list("run")


def test_credentials_that_were_missing_or_expired_are_read_again(s3, proxy, monkeypatch, tmp_path):
    def issue(key, secret):
        file.write_text(f"[default]\naws_access_key_id={key}\naws_secret_access_key={secret}\n")

    def expire(exchange):
        if "stale" in exchange.headers["authorization"]:
            exchange.refusal = (400, "ExpiredToken")
            issue(KEY, SECRET)

    driver, file = s3.driver(proxy), tmp_path / "credentials"
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(file))
    with pytest.raises(Denied, match="no AWS credentials"):
        driver.list("run")
    issue("stale", "stale")
    proxy.on_request = expire
    assert driver.list("run") == []


def test_an_unknown_profile_is_named(s3, proxy):
    with pytest.raises(Denied, match="nobody"):
        s3.driver(proxy, profile="nobody").list("run")


def test_no_traceback_shows_a_credential(driver, proxy):
    hidden = ["hunter2", "f00dcafe", SECRET]
    message = "http://me:{}@127.0.0.1/x?X-Amz-Signature={} for {}".format(*hidden)
    proxy.on_request = override_exchanges(refusal=(400, "InvalidRequest", message))
    with pytest.raises(Unreachable, match=r"127\.0\.0\.1/x") as caught:
        driver.list("run")
    shown = "".join(traceback.format_exception(caught.value))
    assert not [secret for secret in hidden if secret in shown]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"endpoint_url": "http://me:hunter2@127.0.0.1"}, "no user, password"),
        ({"endpoint_url": "127.0.0.1:9000"}, "not a URL"),
        ({"storage_class": "deep_archive", "thaw_tier": "Expedited"}, "no expedited thaw"),
        ({"thaw_tier": "soon"}, "thaw_tier"),
        ({"thaw_days": 0}, "thaw_days"),
    ],
)
def test_options_that_cannot_work_are_refused(options, words):
    with pytest.raises(ValidationError, match=words) as caught:
        S3Options(**options)
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize("path", ["s3://me:hunter2@bucket/x", "https://127.0.0.1/x?Signature=hunter2"])
def test_a_path_with_credentials_is_refused_and_not_shown(path):
    with pytest.raises(ValueError, match="S3 location") as caught:
        S3Driver.resolve(path, "/")
    assert "hunter2" not in str(caught.value)
