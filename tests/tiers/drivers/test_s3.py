import random
import threading

import pytest

from support.proxy import Proxy
from support.s3 import MINIO, bucket_of, free_port
from tierctl.errors import Denied, Frozen, Full, Unreachable
from tierctl.tiers.blocks import Block, block_ranges
from tierctl.tiers.driver import Stream
from tierctl.tiers.drivers.s3 import S3Driver, S3Options

THREE_PARTS = random.Random(0).randbytes(65 << 20)


@pytest.fixture
def proxy(s3):
    with Proxy(s3.endpoint) as proxy:
        yield proxy


@pytest.fixture
def driver(s3, proxy):
    return S3Driver(s3.tier()["path"], S3Options(endpoint_url=proxy.endpoint))


def stream_of(data):
    view = memoryview(data)
    return Stream([Block.of(view[at : at + size]) for at, size in block_ranges(0, len(data))], len(data))


def read(driver, name, size=100):
    buffer = memoryview(bytearray(size))
    return bytes(buffer[: driver.read(name, 0, buffer)])


def uploads(s3, driver):
    return s3.client.list_multipart_uploads(Bucket=bucket_of({"path": driver.path})).get("Uploads", [])


def once(meddle, method):
    done = []

    def meddle_once(exchange):
        if exchange.method == method and not done:
            done.append(True)
            meddle(exchange)

    return meddle_once


def test_the_parts_of_a_large_file_are_sent_side_by_side(driver, proxy):
    all_three = threading.Barrier(3, timeout=20)
    proxy.meddle = lambda exchange: "partNumber" in exchange.path and all_three.wait()
    driver.write("run/file", stream_of(THREE_PARTS))
    assert not all_three.broken
    assert read(driver, "run/file", len(THREE_PARTS) + 1) == THREE_PARTS


def test_the_store_is_told_the_checksum_of_the_blocks(driver, proxy):
    seen = []
    proxy.meddle = lambda exchange: seen.append(exchange.headers["x-amz-checksum-crc32c"])
    driver.write("run/file", Stream([Block.of(b"1234"), Block.of(b"56789")], 9))
    assert seen == ["4waSgw=="]


@pytest.mark.skipif(not MINIO, reason="moto accepts any checksum")
@pytest.mark.parametrize("size", [100, len(THREE_PARTS)])
def test_bytes_that_were_damaged_on_the_way_are_sent_again(driver, proxy, size):
    def damage(exchange):
        exchange.body = bytes([exchange.body[0] ^ 1]) + exchange.body[1:]

    proxy.meddle = once(damage, "PUT")
    driver.write("run/file", stream_of(THREE_PARTS[:size]))
    assert driver.checks_writes
    assert read(driver, "run/file", size) == THREE_PARTS[:size]


def test_a_store_that_ignores_checksums_is_not_trusted_to_check(driver, proxy):
    proxy.meddle = lambda exchange: setattr(exchange, "hidden_header", "x-amz-checksum-crc32c")
    driver.write("run/file", stream_of(b"data"))
    assert not driver.checks_writes


def test_a_request_to_slow_down_is_met_with_another_try(driver, proxy):
    proxy.meddle = once(lambda exchange: setattr(exchange, "refusal", (503, "SlowDown")), "PUT")
    driver.write("run/file", stream_of(b"data"))
    assert read(driver, "run/file") == b"data"


def test_a_reply_that_breaks_off_is_resumed(driver, proxy):
    data, starts = THREE_PARTS[: 5 << 20], []
    driver.write("run/file", stream_of(data))

    def cut(exchange):
        starts.append(int(exchange.headers["range"].removeprefix("bytes=").partition("-")[0]))
        exchange.cut_after = 3 << 20

    proxy.meddle = cut
    assert read(driver, "run/file", len(data)) == data
    assert starts == [0, 3 << 20]


@pytest.mark.parametrize(
    ("refusal", "error"),
    [((403, "AccessDenied"), Denied), ((403, "InvalidObjectState"), Frozen), ((403, "QuotaExceeded"), Full)],
)
def test_a_refusal_is_told_by_its_kind(driver, proxy, refusal, error):
    proxy.meddle = lambda exchange: setattr(exchange, "refusal", refusal)
    with pytest.raises(error, match="run/file"):
        read(driver, "run/file")


def test_a_failed_upload_leaves_no_parts_to_pay_for(s3, driver, proxy):
    def refuse_second_part(exchange):
        exchange.refusal = (403, "AccessDenied") if "partNumber=2" in exchange.path else None

    proxy.meddle = refuse_second_part
    with pytest.raises(Denied):
        driver.write("run/file", stream_of(THREE_PARTS))
    assert (uploads(s3, driver), driver.list("run")) == ([], [])


@pytest.mark.skipif(
    bool(MINIO), reason="MinIO lists uploads only by their whole key, and expires them itself"
)
def test_tidying_aborts_the_uploads_that_a_crash_left_in_that_folder(s3, driver):
    for folder in ("dead", "dead-not"):
        s3.client.create_multipart_upload(
            Bucket=bucket_of({"path": driver.path}), Key=f"ckpt/run/{folder}/file"
        )
    driver.tidy("run/dead")
    assert [upload["Key"] for upload in uploads(s3, driver)] == ["ckpt/run/dead-not/file"]


def test_a_listing_follows_every_page(driver):
    driver.client.meta.events.register(
        "provide-client-params.s3.ListObjectsV2", lambda params, **_: params.update(MaxKeys=2)
    )
    for name in ("a", "b/x", "b/y", "c", "d/x"):
        driver.write(f"run/{name}", Stream.of(b""))
    assert sorted(entry.name for entry in driver.list("run")) == ["a", "b", "c", "d"]


def test_a_bucket_that_does_not_exist_is_not_an_empty_tier(s3):
    with pytest.raises(Unreachable, match="NoSuchBucket"):
        S3Driver("s3://absent/ckpt", S3Options(endpoint_url=s3.endpoint)).list("run")


def test_a_server_that_is_down_is_unreachable():
    with pytest.raises(Unreachable, match="s3://bucket/ckpt/run"):
        S3Driver("s3://bucket/ckpt", S3Options(endpoint_url=f"http://127.0.0.1:{free_port()}")).list("run")
