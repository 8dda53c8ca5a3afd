"""What the engine promises to Python: buffers, errors, the GIL, forks and exits."""

import errno
import gc
import os
import random
import subprocess
import sys
import tempfile
import textwrap
import threading
import weakref

import numpy as np
import pytest

from tierctl._native import CHUNK, Arena, Segments, chunk_checksums, crc32c, crc32c_combine


@pytest.fixture
def slot():
    with tempfile.TemporaryFile(dir="/dev/shm") as file:
        yield file.fileno()


def segments_of(array):
    return Segments(np.array([[array.ctypes.data, 0, array.nbytes, 0]], np.int64), [], array)


def run_python(program):
    command = [sys.executable, "-c", textwrap.dedent(program)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=100)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def test_checksums_continue_combine_and_go_by_chunk():
    assert crc32c(b"123456789") == crc32c(memoryview(b"6789"), crc32c(bytearray(b"12345"))) == 0xE3069283
    data = random.Random(0).randbytes(CHUNK + 5)
    first, second = chunk_checksums(data)
    assert (first, second) == (crc32c(data[:CHUNK]), crc32c(data[CHUNK:]))
    assert crc32c_combine(first, second, 5) == crc32c(data)
    assert chunk_checksums(b"") == []


def test_unfit_buffers_are_refused():
    segments = segments_of(np.zeros(8, np.uint8))
    with pytest.raises(BufferError):
        crc32c(memoryview(b"strided")[::2])
    with pytest.raises(TypeError):
        crc32c("text")
    with pytest.raises(BufferError):
        segments.gather(b"readonly", 0, checksum=True, threads=1)
    with pytest.raises(ValueError, match="starts at a chunk"):
        segments.scatter(bytes(8), 1)
    with pytest.raises(ValueError, match="four 64-bit numbers"):
        Segments(bytes(33), [], None)


def test_a_job_keeps_its_memory_alive_and_in_place_until_it_is_dropped():
    source, window = np.full(9 * CHUNK, 3, np.uint8), bytearray(9 * CHUNK)
    alive = weakref.ref(source)
    job = segments_of(source).gather(window, 0, checksum=True, threads=2)
    del source
    gc.collect()
    assert alive() is not None
    with pytest.raises(BufferError):
        window.clear()
    assert job.wait(float("inf")) and window == b"\3" * (9 * CHUNK)
    assert job.checksums == chunk_checksums(window)
    del job
    assert alive() is None


@pytest.mark.parametrize("call", ["crc32c", "chunk_checksums", "gather", "wait", "scatter", "resize", "free"])
def test_other_threads_run_during_a_long_call(call, slot):
    source, window = np.ones(16 * CHUNK, np.uint8), Arena(16 * CHUNK)
    segments, arena = segments_of(source), Arena(slot, 16 * CHUNK)
    work = {
        "crc32c": lambda: crc32c(source),
        "chunk_checksums": lambda: chunk_checksums(source),
        "gather": lambda: segments.gather(window, 0, checksum=True, threads=0),
        "wait": lambda: segments.gather(window, 0, checksum=True, threads=1).wait(60),
        "scatter": lambda: segments.scatter(window, 0),
        "free": lambda: Arena(16 * CHUNK),
        "resize": lambda: arena.resize(16 * CHUNK - arena.size),
    }[call]
    gate, ran = threading.Lock(), []
    gate.acquire()
    other = threading.Thread(target=lambda: ran.append(gate.acquire()))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # So that no thread gets the GIL unless it is given up.
    try:
        other.start()
        gate.release()
        ran_meanwhile = any((work(), ran)[1] for _ in range(1000))
    finally:
        sys.setswitchinterval(interval)
        other.join()
    assert ran_meanwhile


def test_python_exits_cleanly_while_daemon_threads_are_in_the_engine():
    run_python("""
        import threading, time
        from tierctl._native import CHUNK, crc32c

        class SlowToGo:
            def __del__(self, crc32c=crc32c, data=bytes(64 * CHUNK)):
                crc32c(data)

        def work(started, crc32c=crc32c, data=bytes(CHUNK)):
            started.set()
            while True:
                crc32c(data)

        time.last = SlowToGo()
        for _ in range(3):
            threading.Thread(target=work, args=[started := threading.Event()], daemon=True).start()
            started.wait()
    """)


def test_an_arena_reserves_every_page_and_is_its_file(slot):
    arena = Arena(slot, 32 * CHUNK)
    for size in (9 * CHUNK + 1, 100, 0, 32 * CHUNK):
        arena.resize(size)
        found = os.fstat(slot)
        assert found.st_size == arena.size == len(memoryview(arena)) == size
        assert size <= found.st_blocks * 512
    memoryview(arena)[-3:] = b"end"
    assert os.pread(slot, 9, 32 * CHUNK - 3) == b"end"


def test_an_arena_takes_over_the_bytes_of_its_file(slot):
    os.write(slot, b"left by another process")
    arena = Arena(slot, CHUNK)
    arena.resize(7)
    assert bytes(arena) == b"left by"


def test_an_arena_reserves_again_what_someone_cut_off(slot):
    arena = Arena(slot, CHUNK)
    arena.resize(CHUNK)
    os.ftruncate(slot, 10)
    arena.resize(CHUNK)
    assert os.fstat(slot).st_blocks * 512 >= CHUNK


def test_an_arena_that_cannot_grow_raises_and_stays_usable():
    output = run_python("""
        import resource, tempfile
        from tierctl._native import CHUNK, Arena

        with tempfile.TemporaryFile(dir="/dev/shm") as file:
            arena = Arena(file.fileno(), 32 * CHUNK)
            arena.resize(CHUNK)
            resource.setrlimit(resource.RLIMIT_FSIZE, (10 * CHUNK, 10 * CHUNK))
            try:
                arena.resize(32 * CHUNK)
            except OSError as error:
                memoryview(arena)[:] = bytes(arena.size)
                print(error.errno, "fallocate" in str(error), arena.size // CHUNK)
    """)
    assert output.split() == [str(errno.EFBIG), "True", "1"]


def test_impossible_arenas_are_refused(slot):
    with pytest.raises(ValueError, match="cannot have that size"):
        Arena(slot, CHUNK).resize(CHUNK + 1)
    with pytest.raises(ValueError, match="cannot have that size"):
        Arena(CHUNK).resize(10)
    with pytest.raises(OSError) as raised:
        Arena(1 << 62)
    assert raised.value.errno == errno.ENOMEM


def test_a_forked_child_has_no_arena_and_does_not_disturb_a_job():
    output = run_python("""
        import array, os, sys, tempfile, warnings
        from tierctl._native import CHUNK, Arena, Segments

        def is_mapped():
            with open("/proc/self/maps") as maps:
                return "/dev/shm/" in maps.read()

        warnings.simplefilter("ignore")
        file, source = tempfile.TemporaryFile(dir="/dev/shm"), array.array("B", [5]) * (64 * CHUNK)
        arena = Arena(file.fileno(), len(source))
        arena.resize(len(source))
        table = array.array("q", [source.buffer_info()[0], 0, len(source), 0])
        job = Segments(table, [], source).gather(arena, 0, checksum=True, threads=2)
        if os.fork() == 0:
            try:
                job.wait(60)
            except RuntimeError as error:
                print(is_mapped(), error)
            del job, arena
            sys.exit()
        print(os.wait()[1], is_mapped(), job.wait(60), memoryview(arena) == source)
    """)
    assert output.splitlines() == ["False the copy belongs to the parent process", "0 True True True"]
