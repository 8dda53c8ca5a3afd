"""What every driver must do."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tierctl.errors import Missing, Unreachable
from tierctl.tiers.blocks import BLOCK, Block, Buffers, block_ranges
from tierctl.tiers.driver import Entry, Stream
from tierctl.tiers.drivers import driver_type

MIB = 1 << 20
NOISE = random.Random(0).randbytes(70 * MIB + 13)


@pytest.fixture(params=["memory", "local", "shared", pytest.param("s3", marks=pytest.mark.s3)])
def driver(request, site):
    kind = driver_type(request.param)
    if request.param == "s3":
        tier = request.getfixturevalue("s3").tier()
        return kind(tier["path"], kind.options_type(endpoint_url=tier["endpoint_url"]))
    return kind(str(site.root("host" if request.param == "memory" else "nvme")), kind.options_type())


def blocks_of(data):
    return [Block.of(memoryview(data)[at : at + size]) for at, size in block_ranges(0, len(data))]


def write(driver, name, data):
    driver.write(name, Stream(iter(blocks_of(data)), len(data)))


def read(driver, name, offset=0, size=1000):
    buffer = memoryview(bytearray(size))
    return bytes(buffer[: driver.read(name, offset, buffer)])


@pytest.mark.parametrize("size", [0, 1, 4096, MIB + 1, BLOCK, 32 * MIB, len(NOISE)])
def test_a_file_comes_back_as_it_was_written(driver, size):
    write(driver, "run/a/file", NOISE[:size])
    assert read(driver, "run/a/file", 0, size + 10) == NOISE[:size]


def test_any_range_can_be_read_and_is_short_only_at_the_end(driver):
    data = NOISE[: 3 * MIB + 5]
    write(driver, "run/file", data)
    read_at = driver.open("run/file")
    for offset, size in [
        (0, 0),
        (7, 9),
        (MIB, MIB),
        (1, 2 * MIB),
        (MIB, 4 * MIB),
        (len(data), 5),
        (9 * MIB, MIB),
    ]:
        aligned = Buffers().take(size)
        assert aligned[: read_at(offset, aligned)] == data[offset : offset + size]
        assert read(driver, "run/file", offset, size) == data[offset : offset + size]


@pytest.mark.parametrize("promised", [100, 40 * MIB])
def test_a_stream_may_be_shorter_than_its_size(driver, promised):
    driver.write("run/file", Stream(blocks_of(b"short"), promised))
    assert read(driver, "run/file") == b"short"


def test_a_write_replaces_the_file(driver):
    write(driver, "run/file", b"the first and longer")
    write(driver, "run/file", b"second")
    assert read(driver, "run/file") == b"second"


def test_a_listing_has_only_what_lies_directly_in_the_folder(driver):
    for name in ("run/a", "run/inner/deep/b", "run-2/c"):
        write(driver, name, b"x")
    assert sorted(driver.list("run")) == [Entry("a"), Entry("inner", True)]
    assert list(driver.list("run/absent")) == []


@pytest.mark.parametrize("name", ["a b", "a+b%20c", "ünï", "a[1]", "a*", "a&b=c?d#e", ".hidden"])
def test_a_name_is_only_a_name(driver, name):
    write(driver, "run/a1", b"neighbour")
    write(driver, f"run/{name}", b"x")
    assert {entry.name for entry in driver.list("run")} == {name, "a1"}
    driver.delete(f"run/{name}")
    assert list(driver.list("run")) == [Entry("a1")]


def test_an_absent_file_is_missing_to_a_reader_and_no_error_to_delete(driver):
    driver.delete("run/absent")
    with pytest.raises(Missing, match="run/absent"):
        read(driver, "run/absent")
    with pytest.raises(Missing):
        driver.modified("run/absent")


@pytest.mark.parametrize("size", [10, 41 * MIB])
def test_a_write_that_fails_leaves_the_old_file_and_nothing_else(driver, size):
    def failing():
        yield from blocks_of(NOISE[:size])
        raise Unreachable("the source broke off")

    write(driver, "run/file", b"old")
    with pytest.raises(Unreachable, match="broke off"):
        driver.write("run/file", Stream(failing(), size + 1))
    assert (list(driver.list("run")), read(driver, "run/file")) == ([Entry("file")], b"old")


def test_a_file_does_not_appear_before_it_is_whole(driver):
    halfway, go_on = threading.Event(), threading.Event()

    def pausing():
        yield from blocks_of(NOISE[: 40 * MIB])
        halfway.set()
        go_on.wait()

    with ThreadPoolExecutor() as pool:
        writing = pool.submit(driver.write, "run/file", Stream(pausing(), 41 * MIB))
        try:
            assert halfway.wait(60)
            assert Entry("file") not in driver.list("run")
        finally:
            go_on.set()
        writing.result()
    assert Entry("file") in driver.list("run")


def test_a_write_that_was_given_up_never_appears(driver):
    def given_up():
        raise Unreachable("given up")

    with pytest.raises(Unreachable):
        driver.write("run/file", Stream(blocks_of(b"late"), 4, alive=given_up))
    assert list(driver.list("run")) == []


def test_of_writers_at_once_one_wins_whole(driver):
    contents = [bytes([n]) * (MIB + n) for n in range(6)]
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda data: write(driver, "run/new/file", data), contents))
    assert read(driver, "run/new/file", 0, 2 * MIB) in contents


def test_tidying_removes_emptied_folders_but_no_file(driver):
    for name in ("run/emptied/inner/file", "run/in-use/file"):
        write(driver, name, b"x")
    driver.delete("run/emptied/inner/file")
    for folder in ("run/emptied", "run/in-use", "run/absent"):
        driver.tidy(folder)
    assert list(driver.list("run")) == [Entry("in-use", True)]
    assert read(driver, "run/in-use/file") == b"x"
