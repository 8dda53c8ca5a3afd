"""Memory stays bounded: the pool's slots, and the ring where no slot can be had."""

import gc
import os
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

import tierctl
from support.machine import bytes_under, run_with_mount
from support.training import assert_same, filled
from support.waiting import wait_for
from tierctl.engine.save import saver
from tierctl.engine.storage.locate import open_run
from tierctl.engine.storage.reader import Reader

pytestmark = pytest.mark.slow

LAST = {"keep": {"last": 1}}
MB = 250_000
SEVERAL_BLOCKS = 20 * MB


@pytest.fixture
def small_ring(monkeypatch):
    """A state of `SEVERAL_BLOCKS` is too large to be buffered whole."""
    monkeypatch.setattr(saver, "RING_SIZE", 10_000_000)


def slots(site):
    return {path.stat().st_ino for path in site.root("host").glob("run/.pool/*")}


def test_two_slots_are_reused_in_turn_and_are_the_memory_copy_itself(site):
    used = []
    with tierctl.Checkpointer(site.policy(host={}, nvme=LAST)) as ckpt:
        for step in range(6):
            ckpt.save(step, filled(step, MB))
            ckpt.wait()
            used.append((site.copies("host", step)[0] / "part-00000.safetensors").stat().st_ino)
        assert slots(site) == set(used)
    assert used == used[:2] * 3


def test_the_slot_is_reserved_before_the_first_save(site):
    with tierctl.Checkpointer(site.policy(host={}, nvme={})) as ckpt:
        ckpt.restore(state := filled(1, MB))
        ckpt.due(1)
        wait_for(lambda: bytes_under(site.memory) > 1_000_000, "the reservation")
        reserved = slots(site)
        ckpt.save(1, state).wait("host")
        assert {(site.copies("host")[0] / "part-00000.safetensors").stat().st_ino} == reserved


def test_with_one_slot_the_resident_checkpoint_is_sealed_below_first_whatever_that_tiers_rules(site):
    policy = site.policy(host={"capacity": "1.5MB"}, nvme={"faulty": True, "every": "100 steps", **LAST})
    with tierctl.Checkpointer(policy) as ckpt, ThreadPoolExecutor() as threads:
        for step in (1, 2):
            ckpt.save(step, filled(step, MB)).wait()
        with site.fault("nvme", "hang", on="write", name="run/step-00000002-*/manifest.json") as fault:
            saving = threads.submit(ckpt.save, 3, filled(3, MB))
            fault.wait_until_hit()
            assert (saving.done(), site.steps("host")) == (False, [2])
            assert_same(tierctl.load(policy), filled(2, MB))
        saving.result(60).wait("host")
        assert (site.steps("host"), site.steps("nvme")[-1]) == ([3], 2)


def test_the_only_checkpoint_is_never_given_up_for_the_next(site):
    policy = site.policy({"timeout": "2s"}, host={"capacity": "1.5MB"}, nvme={"faulty": True})
    with tierctl.Checkpointer(policy) as ckpt:
        with site.fault("nvme", "Unreachable"):
            ckpt.save(1, filled(1, MB)).wait("host", timeout=60)
            with pytest.raises(tierctl.Timeout, match='step 2 to get memory on tier "host"'):
                ckpt.save(2, filled(2, MB))
            assert site.steps("host") == [1]
        ckpt.close(timeout=60)
    assert_same(tierctl.load(policy), filled(1, MB))


@pytest.mark.parametrize("size", [MB, 2 * MB])
def test_a_memory_tier_alone_that_is_too_small_says_so(site, size):
    with tierctl.Checkpointer(site.policy(host={"capacity": "1.5MB"})) as ckpt:
        ckpt.save(1, filled(1, MB))
        with pytest.raises(tierctl.Full, match=r'tier "host".*capacity'):
            ckpt.save(2, filled(2, size))
    assert site.steps("host") == [1]


def test_a_new_job_takes_over_the_memory_that_the_last_one_left(site):
    policy = site.policy(host={"capacity": "1.5MB"}, nvme={})
    with pytest.raises(ZeroDivisionError), tierctl.Checkpointer(policy) as ckpt:
        ckpt.save(1, filled(1, MB))
        raise ZeroDivisionError
    with tierctl.Checkpointer(policy) as ckpt:
        assert ckpt.restore(filled(0, MB)).tier == "host"
        ckpt.save(2, filled(2, MB)).wait("host")
        assert site.steps("host") == [2]


def test_a_state_that_changes_size_stays_within_the_capacity(site):
    sizes = [MB, 3 * MB, 10, 9 * MB, 4 * MB, 4 * MB + 1, 20 * MB, MB, 9 * MB, 0]
    policy = site.policy(host={"capacity": "10MB"}, nvme={})
    with tierctl.Checkpointer(policy) as ckpt:
        for step, size in enumerate(sizes):
            ckpt.save(step, filled(step, size))
            assert bytes_under(site.memory) <= 10_000_000
    for step, size in enumerate(sizes):
        assert_same(tierctl.load(policy, step), filled(step, size))


def test_a_slot_that_a_reader_has_mapped_is_not_written_again(site):
    policy = site.policy(host={}, nvme={})
    with tierctl.Checkpointer(policy) as ckpt:
        ckpt.save(1, filled(1)).wait()
        run = open_run(policy)
        with Reader(run.find(run.list_tiers(), 1), [run.tiers["host"]], mapped=True) as reader:
            (file,) = reader.record(0).files
            mapped = reader.read(file, 0, file.size).data
        before = bytes(mapped)
        for step in (2, 3, 4):
            ckpt.save(step, filled(step))
            ckpt.wait()
        assert (site.steps("host"), mapped) == ([4], before)


@pytest.mark.parametrize(
    ("host", "size"),
    [
        ({"capacity": "1MB"}, 2 * MB),
        ({"capacity": "5MB"}, SEVERAL_BLOCKS),
        (None, MB),
        (None, SEVERAL_BLOCKS),
    ],
)
def test_a_state_without_a_slot_streams_to_the_next_tier_with_one_warning(
    site, caplog, small_ring, host, size
):
    policy = site.policy(**{"host": host} if host else {}, nvme=LAST)
    with tierctl.Checkpointer(policy) as ckpt:
        for step in (1, 2):
            ckpt.save(step, state := {"weights": torch.arange(size, dtype=torch.int32) + step})
            state["weights"].zero_()
            assert bytes_under(site.memory) < 100_000
    (warning,) = caplog.messages
    assert 'saves stream to tier "nvme"' in warning
    assert_same(tierctl.load(policy), {"weights": torch.arange(size, dtype=torch.int32) + 2})


def test_a_stream_that_breaks_off_starts_over_on_the_next_tier(site, s3, small_ring):
    policy = site.policy(nvme={"faulty": True}, archive=s3.tier())
    with site.fault("nvme", "Full", on="block", name="*.safetensors"), tierctl.Checkpointer(policy) as ckpt:
        ckpt.save(1, state := {"weights": torch.arange(SEVERAL_BLOCKS, dtype=torch.int32)})
    assert_same(tierctl.load(policy), state)
    assert not any(site.root("nvme").glob("run/step-*"))


def test_the_ring_needs_no_second_copy_of_the_state(site):
    site.policy(nvme={})
    program = """
        import resource, sys, tierctl, torch
        peak = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
        with tierctl.Checkpointer(sys.argv[1]) as ckpt:
            state = {"weights": torch.ones(75_000_000)}
            before = peak()
            ckpt.save(1, state)
            ckpt.restore(state)
            print(peak() - before)
    """
    assert int(site.run(program)) < 200


def test_a_64_mb_dev_shm_is_never_a_bus_error(site):
    site.policy(run="${CASE}", host={"path": "/dev/shm/tierctl", "capacity": "80GB"}, nvme=LAST)
    program = """
        import os, sys, tierctl
        from pathlib import Path
        from support.training import filled
        for case in sys.argv[2:]:
            megabytes, taken = map(int, case.split("-"))
            Path("/dev/shm/neighbour").write_bytes(bytes(taken << 20))
            os.environ["CASE"] = case
            with tierctl.Checkpointer(sys.argv[1]) as ckpt:
                for step in (1, 2, 3):
                    ckpt.save(step, filled(step, megabytes * 250_000))
            print("end of case", file=sys.stderr)
    """
    cases = {"40-0": 0, "70-0": 1, "20-60": 1}  # The MB of the state and of a neighbour, and the warnings.
    done = run_with_mount(site, "-t tmpfs -o size=64m none /dev/shm", program, *cases)
    for (case, warnings), errors in zip(cases.items(), done.stderr.split("end of case\n")[:-1], strict=True):
        assert len(errors.splitlines()) == errors.count("saves stream") == warnings, done.stderr
        assert_same(tierctl.load(site.root("nvme") / case), filled(3, int(case[:2]) * MB))


def test_a_save_within_a_tight_address_space_completes_or_says_why_not(site):
    policy = site.policy(host={}, nvme={})
    program = """
        import psutil, resource, sys, tierctl
        from support.training import filled
        with tierctl.Checkpointer(sys.argv[1]) as ckpt:
            ckpt.save(0, filled(0))
        state = filled(1, 75_000_000)
        for step, spare in enumerate((4, 40, 250), 1):
            with tierctl.Checkpointer(sys.argv[1]) as ckpt:
                room = psutil.Process().memory_info().vms + (spare << 20)
                resource.setrlimit(resource.RLIMIT_AS, (room, resource.RLIM_INFINITY))
                try:
                    ckpt.save(step, state).wait()
                    print("saved")
                except tierctl.Error as error:
                    print(error)
                resource.setrlimit(resource.RLIMIT_AS, (resource.RLIM_INFINITY,) * 2)
    """
    outcomes = site.run(program, forked=True).splitlines()
    assert len(outcomes) == 3
    assert all(outcome == "saved" or "out of memory" in outcome for outcome in outcomes), outcomes
    assert len(site.steps("nvme")) == 1 + outcomes.count("saved")
    assert_same(tierctl.load(policy, 0), filled(0))


@pytest.mark.parametrize("first", [{"host": {}}, {}], ids=["pool", "ring"])
def test_memory_levels_off_without_the_garbage_collector(site, first):
    def resident():
        return bytes_under(site.memory) + sum(
            process.memory_info().rss - process.memory_info().shared
            for process in (psutil.Process(), *site.processes())
        )

    state, sizes = filled(1, 10 * MB), []  # Two blocks.
    gc.disable()
    try:
        with tierctl.Checkpointer(site.policy(**first, nvme=LAST, lustre=LAST)) as ckpt:
            for step in range(30):
                ckpt.save(step, state)
                ckpt.wait()
                sizes.append(resident())
    finally:
        gc.enable()
    assert min(sizes[-5:]) < max(sizes[:5]) + 25_000_000


def what_a_worker_holds(_):
    process = psutil.Process()
    return [held.path for held in (*process.memory_maps(), *process.open_files()) if "/.pool/" in held.path]


def test_forked_workers_neither_inherit_the_pool_nor_disturb_it(site):
    policy = site.policy(host={}, nvme={})
    loader = torch.utils.data.DataLoader(
        range(2), num_workers=1, collate_fn=what_a_worker_holds, multiprocessing_context="fork",
        persistent_workers=True,
    )  # fmt: skip
    with tierctl.Checkpointer(policy) as ckpt:
        ckpt.save(1, filled(1, MB)).wait()
        (mover,) = site.processes()
        assert what_a_worker_holds(None)
        assert list(loader) == [[], []]
        ckpt.save(2, filled(2, MB))
        assert list(loader) == [[], []]
    assert not mover.is_running()
    assert_same(tierctl.load(policy), filled(2, MB))


def test_a_forked_child_can_neither_save_nor_close_its_parents_job(site):
    with tierctl.Checkpointer(site.policy(host={}, nvme={})) as ckpt:
        ckpt.save(1, filled(1)).wait()
        if not (child := os.fork()):
            try:
                ckpt.close()
                ckpt.save(2, {})
            except tierctl.UsageError as error:
                os._exit(0 if "forked" in str(error) else 1)
            finally:
                os._exit(1)
        assert (os.waitpid(child, 0)[1], site.steps("host")) == (0, [1])
        ckpt.save(2, filled(2))
    assert site.steps("nvme") == [1, 2]


@pytest.mark.parametrize("first", [{"host": {}}, {}], ids=["drain", "ring"])
def test_bandwidth_caps_a_tier(site, first):
    with tierctl.Checkpointer(site.policy(**first, nvme={"bandwidth": "4MB/s"})) as ckpt:
        ckpt.save(1, filled(1)).wait()
        began = time.monotonic()
        ckpt.save(2, filled(2, 3 * MB)).wait()
        assert time.monotonic() - began >= 0.65
