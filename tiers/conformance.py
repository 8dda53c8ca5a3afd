"""A pytest suite that checks a driver against the contract in `tierctl.tiers.driver`. It is public."""

import gc
import random
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import accumulate, pairwise

import pytest

from tierctl.errors import Missing, Unreachable
from tierctl.tiers.blocks import BLOCK, Block, Buffers, block_ranges
from tierctl.tiers.driver import Driver, Entry, Stream
from tierctl.tiers.layout import is_temporary

MIB = 1 << 20
_TIMEOUT = 60


class _SourceFailed(BaseException):
    """Raised by a failing stream. Like the errors of tierctl's own streams, it is not an `Exception`."""


class DriverSuite:
    """The tests that every driver must pass. Subclass it under a name that starts with `Test`.

    Give the subclass a fixture `driver` that returns a driver for a new, empty location:

        class TestMine(DriverSuite):
            @pytest.fixture
            def driver(self, tmp_path):
                return MyDriver(str(tmp_path / "tier"), MyDriver.options_type())
    """

    large = BLOCK + MIB + 13
    """The size of the largest test files.

    Set it above any size threshold in your driver, such as the one for multipart uploads.
    """

    @pytest.mark.parametrize("size", [0, 1, 4096, MIB + 1, BLOCK, "large"])
    def test_a_file_comes_back_as_it_was_written(self, driver: Driver, size: int | str) -> None:
        data = _random_bytes(size if isinstance(size, int) else self.large)
        _write(driver, "run/a/file", data)
        _expect_content(driver, "run/a/file", data)

    def test_blocks_may_be_of_any_size(self, driver: Driver) -> None:
        data = _random_bytes(self.large)
        cuts = [0, *accumulate([1, 4095, MIB + 7, 4096, 3]), len(data) - 5, len(data)]
        blocks = [block for start, stop in pairwise(cuts) for block in _blocks(memoryview(data)[start:stop])]
        driver.write("run/file", Stream(iter(blocks), len(data)))
        _expect_content(driver, "run/file", data)

    def test_any_range_can_be_read_and_is_short_only_at_the_end(self, driver: Driver) -> None:
        data = _random_bytes(3 * MIB + 5)
        _write(driver, "run/file", data)
        read_at = driver.open("run/file")
        ranges = [(0, 0), (7, 9), (MIB, MIB), (1, 2 * MIB), (MIB, 4 * MIB), (len(data), 5), (9 * MIB, MIB)]

        def check(offset: int, size: int) -> None:
            expected, aligned = data[offset : offset + size], Buffers().take(size)
            what = f"{size} bytes from {offset} of a file of {len(data)}"
            _expect_bytes(bytes(aligned[: read_at(offset, aligned)]), expected, f"open() and then {what}")
            _expect_bytes(_read(driver, "run/file", offset, size), expected, f"read() of {what}")

        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda span: check(*span), ranges))

    @pytest.mark.parametrize("content", [b"", b"short"])
    def test_a_stream_may_be_shorter_than_its_size(self, driver: Driver, content: bytes) -> None:
        for declared in (100, self.large):
            driver.write(f"run/{declared}", Stream(iter(_blocks(content)), declared))
            _expect_content(driver, f"run/{declared}", content)

    def test_a_write_replaces_the_file(self, driver: Driver) -> None:
        for content in (b"the first and longer", b"second", b""):
            driver.write("run/file", Stream.of(content))
            _expect_content(driver, "run/file", content)
        _expect_listing(driver, "run", Entry("file"))

    def test_a_listing_has_only_what_lies_directly_in_the_folder(self, driver: Driver) -> None:
        _expect_listing(driver, "run")
        for name in ("run/a", "run/inner/deep/b", "run/inner/c", "run-2/d", "run2/e"):
            _write(driver, name, b"x")
        _expect_listing(driver, "run", Entry("a"), Entry("inner", True))
        _expect_listing(driver, "run/inner", Entry("c"), Entry("deep", True))
        _expect_listing(driver, "run/absent")
        _expect_listing(driver, "run/in")

    def test_a_scan_has_the_files_at_any_depth_and_a_version_that_changes(self, driver: Driver) -> None:
        versions: list[str] = []
        for name in ("run/a/x", "run/b/deep/x", "run/c", "run2/d"):
            _write(driver, name, b"x")
        before = driver.scan("run", "b")
        driver.write("run/c", Stream(iter(_blocks(b"new")), 3, stored=versions.append))
        after = driver.scan("run", "b")
        assert (after is not None) == driver.can_scan, "scan() must answer if and only if can_scan is set"
        if before is not None and after is not None:
            assert {name: stat.size for name, stat in after.items()} == {"b/deep/x": 1, "c": 3}
            assert before["c"].version != after["c"].version and versions in ([], [after["c"].version])

    def test_every_way_to_delete_removes_only_what_it_names(self, driver: Driver) -> None:
        names = ["run/a", "run/a&<b> c", "run/discarded", "run/kept"]
        for name in names:
            _write(driver, name, b"x")
        for name in driver.delete_many([*names[:2], "run/absent"]):
            driver.delete(name)
        for _ in range(2):
            driver.discard("run/discarded")
        _expect_listing(driver, "run", Entry("kept"))

    def test_a_name_is_only_a_name(self, driver: Driver) -> None:
        _write(driver, "run/a1/a1", b"neighbour")
        for name in ("a b", "a+b%20c", "ünï", "a[1]", "a*", "a_", "a&b=c?d#e", "a;b'c", ".hidden"):
            for path in (f"run/a1/{name}", f"run/{name}/a1"):
                _write(driver, path, name.encode())
                _expect_content(driver, path, name.encode())
            _expect_listing(driver, "run/a1", Entry("a1"), Entry(name))
            _expect_listing(driver, f"run/{name}", Entry("a1"))
            driver.delete(f"run/a1/{name}")
            driver.delete(f"run/{name}/a1")
        _expect_listing(driver, "run/a1", Entry("a1"))
        _expect_content(driver, "run/a1/a1", b"neighbour")

    def test_an_absent_file_is_missing_to_a_reader_and_no_error_to_delete(self, driver: Driver) -> None:
        _write(driver, "run/deleted", b"x")
        _expect_content(driver, "run/deleted", b"x")
        for name in ("run/deleted", "run/absent", "absent/file"):
            driver.delete(name)
            with pytest.raises(Missing, match=name):
                _read(driver, name, 0, 10)
            with pytest.raises(Missing, match=name):
                driver.open(name)(0, memoryview(bytearray(10)))
        _expect_listing(driver, "run")

    @pytest.mark.parametrize("late", [False, True])
    def test_a_write_that_fails_leaves_the_old_file_and_nothing_else(
        self, driver: Driver, late: bool
    ) -> None:
        size = self.large if late else 10

        def failing() -> Iterator[Block]:
            yield from _blocks(_random_bytes(size))
            raise _SourceFailed

        _write(driver, "run/file", b"old")
        with pytest.raises(_SourceFailed):
            driver.write("run/file", Stream(failing(), size + 1))
        gc.collect(1)  # Some clients publish an open file when it is collected.
        _expect_listing(driver, "run", Entry("file"))
        _expect_content(driver, "run/file", b"old")

    def test_a_file_does_not_appear_before_it_is_whole_nor_hold_up_others(self, driver: Driver) -> None:
        halfway, resume = threading.Event(), threading.Event()

        def pausing() -> Iterator[Block]:
            yield from _blocks(_random_bytes(self.large))
            halfway.set()
            resume.wait()

        with ThreadPoolExecutor() as pool:
            writing = pool.submit(driver.write, "run/file", Stream(pausing(), self.large + 1))
            writing.add_done_callback(lambda _: halfway.set())
            try:
                assert halfway.wait(_TIMEOUT), "write() does not consume its stream's blocks"
                pool.submit(_write, driver, "run/lease", b"").result(_TIMEOUT)
                names = {entry.name for entry in driver.list("run") if not is_temporary(entry.name)}
                assert names == {"lease"}, f'while "file" is being written, list() returns {names}'
            finally:
                resume.set()
            writing.result()
        _expect_listing(driver, "run", Entry("file"), Entry("lease"))

    @pytest.mark.parametrize("bulky", [False, True])
    def test_a_write_that_was_given_up_never_appears(self, driver: Driver, bulky: bool) -> None:
        ended = threading.Event()

        def blocks() -> Iterator[Block]:
            yield Block.of(b"late")
            ended.set()

        def alive() -> None:
            if ended.is_set():
                raise Unreachable("given up")

        try:
            driver.write("run/file", Stream(blocks(), self.large if bulky else 4, alive=alive))
        except Unreachable:
            _expect_listing(driver, "run")
        else:
            pytest.fail("write() must call stream.alive() just before the file appears, and let it raise")

    def test_of_writers_at_once_one_wins_whole(self, driver: Driver) -> None:
        contents = [bytes([n]) * (MIB + n) for n in range(6)]
        with ThreadPoolExecutor(6) as pool:
            list(pool.map(lambda data: _write(driver, "run/new/file", data), contents))
        is_whole = _read(driver, "run/new/file", 0, 2 * MIB) in contents
        assert is_whole, "the file is a mixture of what several threads wrote"
        _expect_listing(driver, "run/new", Entry("file"))

    def test_tidying_removes_emptied_folders_but_no_file(self, driver: Driver) -> None:
        for name in ("run/emptied/inner/file", "run/in-use/inner/file"):
            _write(driver, name, b"x")
        driver.delete("run/emptied/inner/file")
        for folder in ("run/emptied", "run/in-use", "run/absent"):
            driver.tidy(folder)
        _expect_listing(driver, "run", Entry("in-use", True))
        _expect_content(driver, "run/in-use/inner/file", b"x")

    def test_a_time_of_writing_if_known_is_in_seconds_since_1970(self, driver: Driver) -> None:
        _write(driver, "run/file", b"x")
        if (modified := driver.modified("run/file")) is not None:
            assert abs(modified - time.time()) < 600, f"modified() returns {modified} at {time.time()}"
            with pytest.raises(Missing):
                driver.modified("run/absent")

    def test_a_mapping_if_offered_has_the_bytes_of_the_file(self, driver: Driver) -> None:
        _write(driver, "run/file", _random_bytes(5000))
        if (mapped := driver.map("run/file")) is not None:
            _expect_bytes(bytes(mapped), _random_bytes(5000), "map()")

    def test_space_if_known_is_known_before_the_first_write(self, driver: Driver) -> None:
        space = driver.space()
        assert space is None or 0 <= space.free <= space.total, f"space() returns {space}"

    def test_a_small_file_needs_no_thaw(self, driver: Driver) -> None:
        driver.write("run/manifest.json", Stream.of(b"{}"))
        thaw = driver.thaw("run/manifest.json")
        assert thaw is None, f"thaw() returns {thaw} for a file that was written with bulk=False"
        _expect_content(driver, "run/manifest.json", b"{}")

    def test_inspecting_gives_sentences_and_writes_nothing(self, driver: Driver) -> None:
        warnings = driver.inspect()
        assert not isinstance(warnings, str), "inspect() must return a list of warnings, not one string"
        assert all(isinstance(warning, str) for warning in warnings), f"inspect() returns {warnings}"
        assert driver.parallelism >= 1, f"parallelism is {driver.parallelism}"
        assert driver.minimum_storage >= 0, f"minimum_storage is {driver.minimum_storage}"
        _expect_listing(driver, "run")


@cache
def _random_bytes(size: int) -> bytes:
    return random.Random(size).randbytes(size)


def _blocks(data: bytes | memoryview) -> list[Block]:
    return [Block.of(memoryview(data)[at : at + size]) for at, size in block_ranges(0, len(data))]


def _write(driver: Driver, name: str, data: bytes) -> None:
    driver.write(name, Stream(iter(_blocks(data)), len(data)))


def _read(driver: Driver, name: str, offset: int, size: int) -> bytes:
    buffer = memoryview(bytearray(size))
    return bytes(buffer[: driver.read(name, offset, buffer)])


def _expect_content(driver: Driver, name: str, data: bytes) -> None:
    _expect_bytes(_read(driver, name, 0, len(data) + 10), data, f'reading all of "{name}"')


def _expect_bytes(found: bytes, expected: bytes, what: str) -> None:
    if len(found) != len(expected):
        pytest.fail(f"{what} returns {len(found)} bytes instead of {len(expected)}")
    if found != expected:
        first = next(at for at, (a, b) in enumerate(zip(found, expected, strict=True)) if a != b)
        pytest.fail(f"{what} returns the wrong bytes, from byte {first} on")


def _expect_listing(driver: Driver, folder: str, *expected: Entry) -> None:
    found = sorted(driver.list(folder))
    assert found == sorted(expected), f'list("{folder}") returns {found} instead of {sorted(expected)}'
