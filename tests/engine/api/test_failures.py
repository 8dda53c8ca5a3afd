"""What a job is told, and what it can go on with, when a tier fails."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import tierctl
from support.training import assert_same, filled
from support.waiting import wait_for

LAST = {"keep": {"last": 1}}
MB = 250_000


def test_a_checkpoint_that_no_tier_took_raises_everywhere_and_costs_no_earlier_one(site):
    policy = site.policy(nvme={"faulty": True, **LAST})
    ckpt = tierctl.Checkpointer(policy)
    ckpt.save(1, filled(1)).wait()
    with site.fault("nvme", "Full", on="write", name="*/manifest.json"):
        handle = ckpt.save(2, filled(2))
        for call in (handle.wait, ckpt.wait, lambda: ckpt.save(3, filled(3)), ckpt.close):
            with pytest.raises(tierctl.SaveFailed, match=r'step 2 was sealed on no tier: tier "nvme".*Full'):
                call()
    site.cli("prune")
    assert [folder.name[:13] for folder in site.root("nvme").glob("run/step-*")] == ["step-00000001"]
    assert_same(tierctl.load(policy), filled(1))


def test_a_job_can_go_on_after_it_was_told_of_a_lost_checkpoint(site):
    with tierctl.Checkpointer(site.policy(nvme={"faulty": True})) as ckpt:
        with site.fault("nvme", "Denied", on="write"):
            ckpt.save(1, filled(1))
            with pytest.raises(tierctl.SaveFailed):
                ckpt.save(2, filled(2))
        ckpt.save(2, filled(2))
    assert site.steps("nvme") == [2]


@pytest.mark.parametrize("first", ["host", "nvme"])
def test_the_next_tier_takes_what_the_first_could_not(site, caplog, first):
    policy = site.policy(**{first: {"faulty": True}}, lustre={})
    with tierctl.Checkpointer(policy) as ckpt:
        with site.fault(first, "Full", on="write", name="*/manifest.json"):
            ckpt.save(1, filled(1)).wait("lustre")
        ckpt.save(2, filled(2)).wait(first)
    assert 'step 1 went to tier "lustre"' in caplog.text
    assert_same(tierctl.load(policy, 1), filled(1))


def test_a_first_tier_that_hangs_is_waited_for_only_once(site, caplog):
    with tierctl.Checkpointer(site.policy(nvme={"faulty": True, "timeout": "2s"}, lustre={})) as ckpt:
        with site.fault("nvme", "hang", on="write"):
            for step in (1, 2, 3):
                ckpt.save(step, filled(step)).wait("lustre")
        assert caplog.text.count('went to tier "lustre"') == 1


def test_a_failed_copy_is_a_warning_for_save_an_error_for_wait_and_is_retried(site, caplog):
    with tierctl.Checkpointer(site.policy(host={}, nvme={"faulty": True, **LAST})) as ckpt:
        ckpt.save(1, filled(1)).wait()
        with site.fault("nvme", "Denied", on="write", name="*.safetensors"):
            handle = ckpt.save(2, filled(2))
            cause = r'step 2 did not reach tier "nvme".*Denied'
            for call in (handle.wait, lambda: handle.wait("nvme"), ckpt.wait):
                with pytest.raises(tierctl.SaveFailed, match=cause):
                    call()
            ckpt.save(3, filled(3)).wait("host")
            assert site.steps("nvme") == [1]
        wait_for(lambda: site.steps("nvme") == [3], "the retry")
    assert "step 2 did not reach" in caplog.text


def test_close_raises_for_a_dead_tier_and_keeps_the_only_copy(site):
    policy = site.policy(host={}, nvme={"faulty": True})
    with site.fault("nvme", "Unreachable"):
        with pytest.raises(tierctl.SaveFailed, match='tier "nvme"'), tierctl.Checkpointer(policy) as ckpt:
            ckpt.save(1, filled(1))
        site.wait_for_processes()
    assert site.steps("host") == [1]


def test_a_close_that_times_out_says_so_and_leaves_the_mover_to_finish(site):
    ckpt = tierctl.Checkpointer(site.policy(host={}, nvme={"faulty": True}))
    with site.fault("nvme", "hang", on="write"):
        handle = ckpt.save(1, filled(1))
        handle.wait("host")
        with pytest.raises(tierctl.Timeout, match="step 1"):
            ckpt.close(timeout=0.2)
        with pytest.raises(tierctl.SaveFailed, match="did not finish copying step 1"):
            handle.wait()
    site.wait_for_processes()
    assert site.steps("nvme") == [1]


def test_a_wait_without_a_timeout_ends_when_nothing_moves(site):
    with tierctl.Checkpointer(site.policy({"timeout": "1s"}, host={}, nvme={"faulty": True})) as ckpt:
        with site.fault("nvme", "hang", on="write") as fault:
            handle = ckpt.save(1, filled(1))
            fault.wait_until_hit()
            with pytest.raises(tierctl.Timeout, match="without progress"):
                handle.wait()
        ckpt.close(timeout=60)


@pytest.mark.parametrize("effect", ["Unreachable", "hang"])
def test_a_tier_in_the_middle_that_fails_holds_up_neither_training_nor_the_tier_below(site, effect):
    policy = site.policy(
        host={"capacity": "2.5MB"}, nvme={"faulty": True, "timeout": "2s", **LAST}, lustre={}
    )
    with tierctl.Checkpointer(policy) as ckpt:
        ckpt.save(1, filled(1, MB)).wait()
        with site.fault("nvme", effect):
            for step in range(2, 8):
                handle = ckpt.save(step, filled(step, MB))
            handle.wait("lustre")
    assert (site.steps("nvme"), site.steps("lustre")) == ([7], list(range(1, 8)))


@pytest.mark.parametrize("effect", ["Unreachable", "hang"])
def test_with_every_lower_tier_gone_the_oldest_copy_in_memory_is_evicted(site, caplog, effect):
    policy = site.policy(host={"capacity": "3.5MB"}, nvme={"faulty": True, "timeout": "2s"})
    with tierctl.Checkpointer(policy) as ckpt:
        ckpt.save(1, filled(1, MB)).wait()
        with site.fault("nvme", effect):
            for step in range(2, 8):
                ckpt.save(step, filled(step, MB), pin="kept" if step == 2 else None).wait("host")
            assert site.steps("host") == [2, 6, 7]
    assert site.steps("nvme") == [1, 2, 6, 7]
    assert "the tier is full" in caplog.text


def test_a_save_gets_memory_while_the_deletion_for_the_one_before_is_still_ending(site):
    policy = site.policy(
        {"timeout": "20s"}, host={"capacity": "3.5MB", "faulty": True}, nvme={"faulty": True}
    )
    with tierctl.Checkpointer(policy) as ckpt, ThreadPoolExecutor(1) as trainer:
        ckpt.save(1, filled(1, MB)).wait()
        with site.fault("nvme", "Unreachable"):
            for step in (2, 3, 4):
                ckpt.save(step, filled(step, MB)).wait("host")
            with site.fault("host", "hang", "delete", "*/leases/step-00000002-*delete*") as fault:
                ckpt.save(5, filled(5, MB)).wait("host")
                fault.wait_until_hit()
                saving = trainer.submit(ckpt.save, 6, filled(6, MB))
                wait_for(lambda: ckpt._runtime.mover._process.request.evict, "the next request for memory")
            saving.result().wait("host")
            assert site.steps("host") == [4, 5, 6]


def test_a_full_tier_gives_up_the_oldest_copy_that_it_only_keeps_for_a_lower_tier(site, caplog):
    policy = site.policy(nvme={"capacity": "3.5MB", **LAST}, lustre={"faulty": True})
    with tierctl.Checkpointer(policy) as ckpt, site.fault("lustre", "Unreachable"):
        for step in range(1, 7):
            ckpt.save(step, filled(step, MB)).wait("nvme")
            assert len(site.steps("nvme")) <= 3
    assert site.steps("lustre")[-2:] == [5, 6]
    assert "the tier is full" in caplog.text


def test_a_damaged_copy_is_repaired_on_its_way_down(site, caplog):
    with tierctl.Checkpointer(site.policy(host={}, nvme={}, lustre={"faulty": True})) as ckpt:
        with site.fault("lustre", "hang", on="write"):
            ckpt.save(1, filled(1)).wait("nvme")
            site.flip("nvme", 1)
        ckpt.wait()
    assert_same(tierctl.load(site.root("lustre") / "run"), filled(1))
    assert "read from another copy" in caplog.text


def test_bytes_that_go_bad_in_memory_are_never_sealed_below(site):
    with tierctl.Checkpointer(site.policy(host={}, nvme={"faulty": True, **LAST})) as ckpt:
        ckpt.save(1, filled(1)).wait()
        with site.fault("nvme", "hang", on="write"):
            ckpt.save(2, filled(2)).wait("host")
            site.flip("host", 2)
        with pytest.raises(tierctl.SaveFailed, match=r'step 2 cannot be read: tier "host"'):
            ckpt.wait()
        assert site.steps("nvme") == [1]
        ckpt.save(3, filled(3))
    assert site.steps("nvme") == [3]


def test_a_deletion_that_fails_is_reported_and_a_later_prune_clears_the_remnant(site, caplog):
    policy = site.policy(lustre={"faulty": True, **LAST})
    ckpt = tierctl.Checkpointer(policy)
    with site.fault("lustre", "Unreachable", on="delete", name="run/step-00000001-*.safetensors"):
        for step in (1, 2, 3):
            ckpt.save(step, filled(step)).wait()
        with pytest.raises(tierctl.SaveFailed, match=r"step-00000001-\S+ could not be deleted"):
            ckpt.close()
        site.wait_for_processes()
    assert "could not be deleted" in caplog.text
    with pytest.raises(tierctl.NotFound):
        tierctl.load(policy, 1)
    site.cli("prune")
    assert list(site.root("lustre").glob("run/step-*")) == site.copies("lustre", 3)


def test_training_survives_the_memory_tier_being_wiped_under_it(site):
    policy = site.policy(host={}, nvme={})
    with tierctl.Checkpointer(policy) as ckpt:
        for step in (1, 2, 3):
            ckpt.save(step, filled(step))
            ckpt.wait()
            for path in [path for path in site.memory.rglob("*") if path.is_file()]:
                path.unlink(missing_ok=True)
    assert [tierctl.load(policy, step)["weights"][0] for step in (1, 2, 3)] == [1, 2, 3]
