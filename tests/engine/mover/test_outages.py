"""What a job could not see, or saw too early, must not cost the run its latest work."""

import math
import sys

import pytest

import tierctl
from support.commands import restored_step, save_steps
from support.training import filled
from tierctl.engine.api.handle import Handle

pytestmark = pytest.mark.slow


def on_node(site, node):
    site.policy(nvme={"path": str(site.folder / node)}, lustre={"faulty": True, "keep": {"last": 2}})


def test_a_node_that_restarts_alone_never_outranks_the_work_that_went_on_without_it(site):
    on_node(site, "a")
    save_steps(site, [100])
    with site.fault("lustre", "Unreachable"):
        for step in (110, 120, 130):
            with pytest.raises(tierctl.SaveFailed):
                save_steps(site, [step], resume=True)
        assert restored_step(site) == 130
    on_node(site, "b")
    save_steps(site, [2000, 9000], resume=True)
    on_node(site, "a")
    assert restored_step(site) == 9000


def test_a_save_is_refused_if_an_outage_hid_a_later_checkpoint_from_the_restore(site):
    on_node(site, "a")
    save_steps(site, [10])
    on_node(site, "b")
    save_steps(site, [9000], resume=True)
    on_node(site, "a")
    with tierctl.Checkpointer(site.policy_file) as ckpt:
        with site.fault("lustre", "Unreachable"):
            assert ckpt.restore(filled(0)).step == 10
        with pytest.raises(tierctl.Refused, match="turns out to have step 9000"):
            ckpt.save(20, filled(20)).wait()
        with pytest.raises(tierctl.Refused):
            ckpt.save(30, filled(30))
        assert ckpt.restore(filled(0)).step == 9000
        ckpt.save(9001, filled(9001))
    assert site.steps("lustre") == [9000, 9001]


def test_a_rollback_between_restore_and_the_first_save_stands(site):
    site.policy(host={}, lustre={})
    save_steps(site, [100, 300])
    with pytest.raises(tierctl.Replaced, match="rollback"), tierctl.Checkpointer(site.policy_file) as ckpt:
        ckpt.restore(filled(0))
        site.cli("rollback", 100)
        ckpt.save(400, filled(400))
    assert restored_step(site) == 100


def test_a_rerun_that_saves_nothing_warns_of_final_weights_that_are_only_in_memory(site, caplog):
    site.policy(host={}, lustre={"faulty": True})
    with site.fault("lustre", "Full", on="write"), pytest.raises(tierctl.SaveFailed):
        save_steps(site, [3])
    assert restored_step(site) == 3 and "tierctl promote 3 --to lustre" in caplog.text
    site.cli("promote", 3, "--to", "lustre")
    caplog.clear()
    assert restored_step(site) == 3 and not caplog.text


def test_a_final_checkpoint_that_has_vanished_is_not_passed_over_in_silence(site, caplog):
    site.policy(lustre={})
    save_steps(site, [1, 2])
    (site.copies("lustre", 2)[0] / "manifest.json").unlink()
    assert restored_step(site) == 1 and "ended with step 2" in caplog.text


def test_one_file_that_may_not_be_read_does_not_take_its_tier_down(site):
    site.policy(lustre={"faulty": True, "keep": {"last": 2}})
    save_steps(site, [1, 2])
    site.cli("annotate", 2, "loss=1")
    with site.fault("lustre", "Denied", name="*/annotation-*"), site.fault("lustre", "Denied", name="*01-g*"):
        assert restored_step(site) == 2


def test_a_save_that_is_interrupted_at_its_very_end_keeps_its_slot(site):
    def interrupt(frame, event, _):
        if frame.f_code is Handle.__init__.__code__:
            raise KeyboardInterrupt

    with tierctl.Checkpointer(site.policy(host={"faulty": True}, nvme={})) as ckpt:
        with site.fault("host", 0.2, on="write", name="*_write_*"), pytest.raises(KeyboardInterrupt):
            sys.settrace(interrupt)
            ckpt.save(1, filled(1))
        ckpt.save(2, filled(2))
    assert restored_step(site, 1) == 1


def test_a_label_that_is_given_again_is_warned_of(site, caplog):
    with tierctl.Checkpointer(site.policy(host={}, lustre={"keep": {"last": 1}})) as ckpt:
        for step in (1, 2):
            ckpt.save(step, filled(step), pin="v1")
        ckpt.wait(timeout=math.inf)
        with pytest.raises(tierctl.UsageError, match="seconds"):
            ckpt.wait("lustre")
    assert "step 1 stays pinned" in caplog.text and site.steps("lustre") == [1, 2]


def test_a_restored_folder_can_be_the_source_of_a_new_run(site):
    site.policy(lustre={})
    save_steps(site, [7])
    site.cli("restore", "--to", "dir")
    with tierctl.Checkpointer(site.policy(run="next", lustre={})) as ckpt:
        assert ckpt.restore(state := filled(0), source=site.folder / "dir").run == "run"
    assert state["step"] == 7
