"""The S3 driver's uploads: their checksums, retries, parts and cleanup."""

import array
import base64
import itertools
import random
import threading
import tracemalloc
import weakref

import pytest

from support.proxy import CRC32C, MD5, override_exchanges
from support.s3 import MINIO, bucket_of, read, stream_of
from support.waiting import wait_for
from tierctl.errors import Corrupt, Denied, Full, Unreachable
from tierctl.tiers.blocks import BLOCK, Block
from tierctl.tiers.driver import Stream
from tierctl.tiers.drivers.s3 import parts
from tierctl.tiers.tier import Tier
from tierctl.tiers.watchdog import Hung

TWO_PARTS = random.Random(0).randbytes(33 << 20)


def is_completion(exchange):
    return exchange.is_completion


def write_and_compare(driver, data=TWO_PARTS):
    driver.write("run/file", stream_of(data))
    is_same = read(driver, "run/file", len(data) + 1) == data
    assert is_same


def test_parts_are_sent_side_by_side_with_their_known_checksums(driver, proxy):
    both = threading.Barrier(2, timeout=20)
    proxy.on_request = lambda exchange: (
        both.wait() if "partNumber" in exchange.path else exchange.compare(CRC32C)
    )
    write_and_compare(driver)
    sent = [e.headers for e in proxy.seen if e.puts("partNumber")]
    assert not both.broken and driver.checks_writes
    assert all(CRC32C in h and MD5 not in h and h["x-amz-content-sha256"] == "UNSIGNED-PAYLOAD" for h in sent)


def test_the_store_is_told_the_checksum_of_the_blocks(driver, proxy):
    proxy.on_request = lambda exchange: exchange.compare(CRC32C)
    driver.write("run/file", Stream([Block.of(b"1234"), Block.of(b"56789")], 1 << 30))
    assert (proxy.seen[-1].path.endswith("run/file"), proxy.seen[-1].headers[CRC32C]) == (True, "4waSgw==")


@pytest.mark.parametrize("etag", ["true", "opaque", "echoed"])
def test_a_store_is_trusted_only_if_it_refuses_or_shows_a_wrong_checksum(s3, driver, proxy, etag):
    def store(exchange):
        if etag != "true" and MD5 in exchange.headers:
            echo = base64.b64decode(exchange.headers[MD5]).hex()
            exchange.added_headers = {"etag": echo if etag == "echoed" else "0" * 32}

    proxy.on_request = store
    assert not driver.checks_writes
    for name, data in (("lease", b""), ("file", b"data"), ("lease", b"")):
        driver.write(f"run/{name}", Stream.of(data))
        # moto compares no checksum, but its ETag is the MD5 of what arrived.
        assert driver.checks_writes == (bool(MINIO) or etag == "true")
    assert s3.keys(vars(driver)) == ["ckpt/run/file", "ckpt/run/lease"]


@pytest.mark.parametrize("lack", ["none", "ignores", "rejects", "rejects for parts"])
def test_bytes_damaged_on_the_way_are_sent_again_whichever_checksum_the_store_has(driver, proxy, lack):
    damaged = []

    def store(exchange):
        if exchange.puts("partNumber=2") and not damaged:
            damaged.append(True)
            exchange.body = bytes([exchange.body[0] ^ 1]) + exchange.body[1:]
        if lack == "ignores" and CRC32C in exchange.headers:
            exchange.answer = (200, {CRC32C: exchange.headers[CRC32C]}, b"")
        elif (lack == "rejects" and CRC32C in exchange.headers) or (
            lack != "none" and "x-amz-checksum-type" in exchange.headers
        ):
            exchange.refusal = (501, "NotImplemented")
        elif not MINIO:
            exchange.compare(CRC32C, MD5)

    proxy.on_request = store
    write_and_compare(driver)
    assert damaged and driver.checks_writes
    assert {MD5 in e.headers for e in proxy.seen if e.puts("partNumber")} == {lack != "none"}


@pytest.mark.moto(reason="MinIO refuses bad bytes")
@pytest.mark.parametrize("data", [b"data", TWO_PARTS], ids=["one request", "parts"])
def test_bytes_that_the_etag_shows_as_damaged_are_sent_again(driver, proxy, data):
    damaged = []

    def damage_once(exchange):
        if exchange.puts("run/file") and not damaged:
            damaged.append(True)
            exchange.body = exchange.body[::-1]

    proxy.on_request = damage_once
    write_and_compare(driver, data)
    assert damaged and driver.checks_writes


@pytest.mark.moto(reason="MinIO refuses bad bytes")
def test_a_file_that_always_arrives_damaged_fails_and_is_absent(driver, proxy):
    proxy.on_request, driver.timeout = (
        override_exchanges(lambda exchange: exchange.puts("run/file"), body=b"atad"),
        3,
    )
    with pytest.raises(Unreachable, match="other bytes arrived"):
        driver.write("run/file", stream_of(b"data"))
    assert driver.list("run") == []


@pytest.mark.moto(reason="MinIO refuses bad bytes")
def test_a_store_that_stops_giving_the_md5_is_no_longer_trusted(driver, proxy):
    proxy.on_request = override_exchanges(
        lambda exchange: exchange.puts("run/file"), added_headers={"etag": "opaque"}
    )
    write_and_compare(driver, b"data")
    assert not driver.checks_writes


def test_a_store_that_does_not_answer_is_reported_as_hung(driver, proxy):
    proxy.on_request, driver.timeout = proxy.never_answer, 0.5
    with pytest.raises(Hung, match=r"^no answer from s3://.*/run/file; .*raise the tier's timeout$"):
        driver.write("run/file", stream_of(b"data"))


def test_a_part_whose_connection_is_reset_is_sent_again(driver, proxy):
    resets = itertools.count()
    proxy.resets = lambda exchange: exchange.puts("partNumber=1") and next(resets) < 2
    write_and_compare(driver)
    assert next(resets) == 3


@pytest.mark.parametrize(
    "fault", [{"refusal": (200, "InternalError")}, {"answer": (200, {}, b"")}, {"cut_after": 20}]
)
def test_a_completion_that_fails_inside_a_200_or_loses_its_reply_is_retried(s3, driver, proxy, fault):
    first = override_exchanges(is_completion, times=1, **fault)
    done = []

    def store(exchange):
        if exchange.is_completion and done:
            exchange.refusal = (404, "NoSuchUpload")
        elif exchange.is_completion:
            exchange.afterwards = lambda: done.append(True)
        first(exchange)

    proxy.on_request = store
    write_and_compare(driver)
    assert sum(map(is_completion, proxy.seen)) == 2


def test_an_older_file_of_that_name_is_not_taken_for_a_completion(driver, proxy):
    driver.write("run/file", stream_of(TWO_PARTS))
    proxy.on_request = override_exchanges(is_completion, refusal=(404, "NoSuchUpload"))
    with pytest.raises(Unreachable, match="NoSuchUpload"):
        driver.write("run/file", stream_of(TWO_PARTS))


def test_each_space_in_the_reply_to_a_long_completion_counts_as_progress(driver, proxy):
    stream, signs = stream_of(TWO_PARTS), []
    stream.alive = lambda: signs.append(True)

    def leading_spaces():
        for _ in range(3):
            signs.clear()
            yield
            wait_for(lambda: signs, "a report of progress", timeout=10)

    proxy.on_request = override_exchanges(is_completion, times=1, leading_spaces=leading_spaces())
    driver.write("run/file", stream)
    assert sum(map(is_completion, proxy.seen)) == 1


def test_a_write_that_was_given_up_ends_and_leaves_nothing(s3, driver, proxy):
    given_up = threading.Event()
    proxy.on_request = lambda exchange: exchange.puts("partNumber=2") and given_up.wait(60)
    driver.write("run/lease", Stream.of(b""))
    tier = Tier("cold", driver, "run", 1)
    with pytest.raises(Unreachable, match='"cold": no answer'):
        tier.write("file", stream_of(TWO_PARTS))
    given_up.set()
    wait_for(lambda: not tier.watchdog.is_stuck, "the write to end")
    assert (s3.uploads(driver.path), s3.keys(vars(driver))) == ([], ["ckpt/run/lease"])


def test_a_failed_upload_leaves_no_parts_to_pay_for(s3, driver, proxy):
    proxy.on_request = override_exchanges(lambda e: e.puts("partNumber=2"), refusal=(403, "AccessDenied"))
    with pytest.raises(Denied, match="s3:PutObject"):
        driver.write("run/file", stream_of(TWO_PARTS))
    assert (s3.uploads(driver.path), driver.list("run")) == ([], [])


def test_writing_a_file_again_aborts_what_a_killed_writer_left_of_it(s3, driver):
    for name in ("file", "file-2"):
        s3.client.create_multipart_upload(Bucket=bucket_of(vars(driver)), Key=f"ckpt/run/{name}")
    driver.write("run/file", stream_of(TWO_PARTS))
    assert s3.uploads(driver.path) == ["ckpt/run/file-2"]


def test_tidying_aborts_the_uploads_in_that_folder_from_every_page(s3, driver, proxy):
    for folder in ("dead", "dead-not"):
        s3.client.create_multipart_upload(Bucket=bucket_of(vars(driver)), Key=f"ckpt/run/{folder}/file")
    first_page = b"<R><IsTruncated>true</IsTruncated><NextKeyMarker>ckpt/run/dead/a</NextKeyMarker></R>"
    proxy.on_request = override_exchanges(times=1, answer=(200, {}, first_page))
    driver.tidy("run/dead")
    assert "key-marker=ckpt" in proxy.seen[1].path
    assert s3.uploads(driver.path) == ["ckpt/run/dead-not/file"]


@pytest.mark.moto(reason="this MinIO has no KMS, and no class for cold data")
def test_every_object_is_encrypted_and_only_data_is_in_the_storage_class(s3, proxy):
    driver, found = s3.driver(proxy, kms_key_id="key-1", storage_class="glacier"), {}
    streams = {"large": stream_of(TWO_PARTS), "small": stream_of(b"data"), "manifest": Stream.of(b"{}")}
    for name, stream in streams.items():
        driver.write(f"run/{name}", stream)
        head = s3.client.head_object(Bucket=bucket_of(vars(driver)), Key=f"ckpt/run/{name}")
        assert (head["ServerSideEncryption"], head["SSEKMSKeyId"]) == ("aws:kms", "key-1")
        found[name] = head.get("StorageClass", "STANDARD")
    assert found == {"large": "GLACIER", "small": "GLACIER", "manifest": "STANDARD"}


@pytest.mark.parametrize("size", [0, 10**10, 320_000 << 20, (320_000 << 20) + 1, 5 << 40, 50_000 << 30])
def test_the_part_size_fits_any_object(size):
    assert 5 << 20 <= parts.part_size(size) <= 5 << 30
    assert parts.part_size(size) * 10_000 >= size


def test_a_file_beyond_the_limit_is_refused_before_anything_is_sent(driver, proxy):
    with pytest.raises(Full, match="split the file"):
        driver.write("run/file", Stream([], (50_000 << 30) + 1))
    assert not proxy.seen


def test_uneven_blocks_make_even_parts():
    data, edges = TWO_PARTS[:1000], [0, 7, 7, 350, 400, 999, 1000]
    cut = list(parts.cut([Block.of(data[a:b]) for a, b in itertools.pairwise(edges)], 100))
    expected = [data[at : at + 100] for at in range(0, 1000, 100)]
    assert [(b"".join(p.pieces()), p.crc32c) for p in cut] == [(e, Block.of(e).crc32c) for e in expected]


def test_a_block_that_changed_does_not_get_a_new_checksum_by_being_cut():
    with pytest.raises(Corrupt):
        list(parts.cut([Block(memoryview(b"changed"), Block.of(b"written").crc32c)], 4))


def test_the_parts_of_a_file_of_terabytes_do_not_wait_in_memory():
    tracemalloc.start()
    try:
        blocks = (Block.of(bytes([n]) * BLOCK) for n in range(8))
        [part] = parts.cut(blocks, parts.part_size(5 << 40))
        assert tracemalloc.get_traced_memory()[1] < 3 * BLOCK
    finally:
        tracemalloc.stop()
    assert [piece[0] for piece in part.pieces()] == [n for n in range(8) for _ in range(8)]


def test_an_upload_holds_only_so_many_blocks_however_long_the_file_is(driver, proxy):
    held, counts, checksum = [], [], Block.of(bytes(BLOCK)).crc32c

    def blocks():
        for _ in range(64):
            buffer = array.array("B", bytes(BLOCK))
            held.append(weakref.ref(buffer))
            counts.append(sum(reference() is not None for reference in held))
            yield Block(memoryview(buffer), checksum)

    def swallow(exchange):
        if exchange.puts("partNumber") or exchange.is_completion:
            exchange.answer = (200, {"ETag": "1"}, b"<R><ETag>1</ETag></R>")
        else:
            exchange.compare(CRC32C)

    proxy.on_request = swallow
    driver.write("run/file", Stream(blocks(), 64 * BLOCK))
    assert max(counts) * BLOCK <= parts.IN_FLIGHT + BLOCK
