"""A tier's timeouts and leases, and how its files appear in a listing."""

import gc
import os
import shutil
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.waiting import wait_for
from tierctl.engine.storage.run import Run
from tierctl.errors import Corrupt, Full, Missing, Unreachable
from tierctl.policies.config.load import load_policy
from tierctl.tiers.blocks import Block
from tierctl.tiers.driver import Stream
from tierctl.tiers.format.leases import Lease
from tierctl.tiers.format.manifest import Manifest
from tierctl.tiers.listing import list_tier

ID = "step-00000001-g1.1-0123abcd"
ELSEWHERE = "abcdef-1"


def open_tier(site, **settings):
    return Run(load_policy(site.policy(lustre={"faulty": True, **settings}))).tiers["lustre"]


@pytest.fixture
def tier(site):
    return open_tier(site)


def seal(tier, run="run"):
    tier.write(f"{ID}/part-00000.json", b"{}")
    tier.seal(Manifest(run=run, id=ID, step=1, time="2030-01-01T00:00:00Z", bytes=2, parts=[(2, 0)]))


def test_an_error_keeps_its_kind_and_names_the_tier(site, tier):
    with site.fault("lustre", "Full"), pytest.raises(Full, match=r'tier "lustre".*run/file'):
        tier.write("file", b"x")


def test_a_failed_call_does_not_keep_the_callers_buffers_until_a_garbage_collection(tier):
    def read_while_holding(buffer):
        with pytest.raises(Missing):
            tier.read("absent")
        return weakref.ref(buffer)

    gc.disable()
    try:
        reference = read_while_holding(memoryview(bytearray(1)))
        wait_for(lambda: reference() is None, "the buffer to be freed", timeout=10)
    finally:
        gc.enable()


def test_a_hung_write_is_given_up_and_does_not_appear_later(site):
    tier = open_tier(site, timeout="1s")
    with site.fault("lustre", "hang", on="block"):
        with pytest.raises(Unreachable, match='tier "lustre": no answer for 1 s'):
            tier.write("file", b"x")
        assert tier.watchdog.is_stuck
    wait_for(lambda: not tier.watchdog.is_stuck)
    assert tier.list_folder() == []


def test_a_slow_source_does_not_count_against_the_tier(site):
    def slow():
        time.sleep(3)
        yield Block.of(b"x")

    tier = open_tier(site, timeout="2s")
    tier.write("file", Stream(slow(), 1))
    assert tier.read("file") == b"x"


def test_the_failure_of_a_source_is_not_blamed_on_the_tier(tier):
    def failing():
        yield Block.of(b"x")
        raise Missing("the source is gone")

    with pytest.raises(Missing, match=r"^the source is gone$"):
        tier.write("file", Stream(failing(), 2))


def test_a_small_file_is_read_whole_but_only_up_to_a_limit(tier):
    tier.write("file", data := os.urandom(300_000))
    assert tier.read("file", len(data)) == data
    for limit in (1000, len(data) - 1):
        with pytest.raises(Corrupt, match="larger than"):
            tier.read("file", limit)


def test_erasing_unlists_first_and_spares_the_files_of_others(site, tier):
    seal(tier)
    tier.write(f"{ID}/notes.txt", b"mine")
    with site.fault("lustre", "Unreachable", on="delete", name="*/part-*"), pytest.raises(Unreachable):
        tier.erase(ID)
    assert not list_tier(tier, {}).copies
    tier.erase(ID)
    assert [entry.name for entry in tier.list_folder(ID)] == ["notes.txt"]


def test_a_reader_and_a_deleter_see_each_other(tier):
    with tier.leased(ID, "read") as before_reader, tier.leased(ID, "delete") as before_deleter:
        assert (before_reader, [lease.purpose for lease in before_deleter]) == ([], ["read"])
    assert tier.leases() == []


def test_a_lease_ends_with_its_process_on_this_machine(site, tier):
    program = f"""
        import sys, time
        from tierctl.engine.storage.locate import open_run
        with open_run(sys.argv[1]).home.leased({ID!r}, "read"):
            print("held")
            time.sleep(100)
    """
    with site.spawn(program, forked=True) as holder:
        assert holder.stdout.readline() == "held\n"
        assert len(list_tier(tier, {}).leases) == 1
        holder.kill()
    assert list_tier(tier, {}).leases == ()


def test_a_lease_from_another_machine_ends_only_when_it_expires():
    lease = Lease.parse(Lease(ID, "read", 1000, process=ELSEWHERE).name)
    assert (lease.is_live(999), lease.is_live(1000)) == (True, False)


def test_a_held_lease_is_renewed(tier, monkeypatch):
    monkeypatch.setattr("tierctl.tiers.lease_renewal.LIFETIME", 0.5)
    with tier.leased(ID, "read"):
        first = tier.leases()[0]
        renewed = wait_for(lambda: (now := tier.leases()) and first not in now and now)
        assert renewed[0].token == first.token
    assert tier.leases() == []


def test_a_lease_that_could_not_be_removed_goes_once_the_tier_is_back(site, tier, caplog):
    caplog.set_level("DEBUG", "tierctl")
    with site.fault("lustre", "Unreachable", on="delete"):
        with tier.leased(ID, "read"):
            pass
        assert len(tier.leases()) == 1
        wait_for(lambda: "retrying the removal of the lease" in caplog.text)
        assert "injected Unreachable" in caplog.text
    wait_for(lambda: not tier.leases())


def test_a_writer_waits_for_a_deleter(tier):
    def write():
        with tier.writing(ID):
            return [lease.purpose for lease in tier.leases()]

    with ThreadPoolExecutor() as pool:
        with tier.leased(ID, "delete"):
            writer = pool.submit(write)
            wait_for(lambda: len(tier.leases()) == 2 or writer.done())
        assert writer.result() == ["write"]


def test_an_unsealed_copy_is_left_over_only_once_its_writer_has_given_up(tier):
    with pytest.raises(Full), tier.writing(ID):
        tier.write(f"{ID}/part-00000.json", b"{}")
        assert not list_tier(tier, {}).leftovers
        raise Full
    listing = list_tier(tier, {})
    assert (listing.copies, listing.leftovers) == ({}, {ID})


def test_files_that_nobody_claims_on_a_shared_tier_get_an_hour_for_their_manifest_to_show(tier):
    tier.write(f"{ID}/part-00000.json", b"{}")
    assert not list_tier(tier, {}).leftovers
    os.utime(tier.locate(f"{ID}/part-00000.json"), (0, time.time() - 4000))
    assert list_tier(tier, {}).leftovers == {ID}


def test_a_damaged_manifest_is_neither_a_copy_nor_a_leftover(site, tier):
    seal(tier)
    site.flip("lustre", 1, "manifest.json", 40)
    listing = list_tier(tier, {})
    assert (listing.copies, listing.leftovers, set(listing.unreadable)) == ({}, set(), {ID})


def test_a_copy_of_another_run_or_under_another_name_does_not_count(tier):
    seal(tier, run="other")
    shutil.copytree(tier.locate(ID), tier.locate(ID.replace("g1.1", "g1.2")))
    listing = list_tier(tier, {})
    assert (listing.copies, len(listing.unreadable)) == ({}, 2)


def test_a_tier_that_cannot_be_listed_is_not_an_empty_one(site, tier):
    with site.fault("lustre", "Unreachable"):
        assert isinstance(list_tier(tier, {}).error, Unreachable)


def test_old_manifests_are_read_again_only_where_a_lease_shows_a_change(site):
    run = Run(load_policy(site.policy(lustre={"faulty": True})))
    tier, ids = run.tiers["lustre"], [f"step-{n:08d}-g1.{n}-0123abcd" for n in range(1, 13)]
    for step, id in enumerate(ids, 1):
        tier.seal(Manifest(run="run", id=id, step=step, time="2030-01-01T00:00:00Z", bytes=0, parts=[(0, 0)]))
    run.listing("lustre")
    tier.erase(ids[0])
    tier.add_lease(Lease(ids[1], "delete", 0))
    for id in (ids[1], ids[-1]):
        tier.delete(f"{id}/manifest.json")
    with site.fault("lustre", "Unreachable", "read", f"*/{ids[2]}/*"):
        assert sorted(run.listing("lustre").copies) == ids[2:-1]
