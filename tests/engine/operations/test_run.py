"""`tierctl.Run` does what the commands do."""

import json
import math
import shutil
import threading

import numpy
import pytest
import torch
import yaml

import tierctl
from support.commands import restored_step, save_steps, stored
from support.training import filled
from support.waiting import wait_for
from tierctl.tools import render

LAST = {"keep": {"last": 1}}


def steps(checkpoints):
    return [checkpoint.step for checkpoint in checkpoints]


def journal(site):
    return [(event["action"], event["step"]) for event in site.json("log") if event["action"] != "save"]


@pytest.fixture
def run(site):
    """A run with the steps 1, 2 and 3 on a shared tier."""
    site.policy(lustre={"faulty": True}, archive={"promote": "manual", "faulty": True})
    save_steps(site, [1, 2, 3], metrics=[{"loss": 3.0}, {"loss": 2.0}, {"loss": 1.0}])
    return tierctl.Run(site.policy_file)


def test_the_checkpoints_are_those_of_ls(site, run):
    with tierctl.Checkpointer(site.policy_file) as ckpt:
        ckpt.save(4, filled(4), pin="v1", tags={"wandb": "abc"})
    found = run.checkpoints()
    assert steps(found) == [4, 3, 2, 1] and (found[0].pins, found[0].tags) == (["v1"], {"wandb": "abc"})
    assert json.loads(render.json_text([vars(checkpoint) for checkpoint in found])) == site.json("ls")
    for name in ("latest", 4, numpy.int64(4), "4", "v1", found[0].id, found[0]):
        assert run.checkpoint(name) == found[0]
    assert len({*found, *run.checkpoints()}) == 4


def test_it_takes_what_the_command_takes(site, run):
    data, folder = yaml.safe_load(site.policy_file.read_text()), site.root("lustre") / "run"
    for source in (
        str(site.policy_file),
        data,
        run.policy,
        folder,
        f"file://{folder}",
        folder / "policy.yaml",
    ):
        assert steps(tierctl.Run(source).checkpoints()) == [3, 2, 1]
    with pytest.raises(tierctl.NotFound, match="rnu holds no checkpoints"):
        tierctl.Run(f"file://{site.root('lustre')}/rnu").checkpoints()
    with pytest.raises(tierctl.PolicyError, match="typo"):
        tierctl.Run(site.folder / "typo.yaml")


def test_only_a_new_run_has_an_empty_list(site, caplog):
    run = tierctl.Run(site.policy(lustre={"faulty": True}))
    assert run.checkpoints() == []
    save_steps(site, [1, 2])
    with site.fault("lustre", "Unreachable"), pytest.raises(tierctl.Unreachable, match="injected"):
        run.checkpoints()
    site.flip("lustre", 2, "manifest.json", at=20)
    assert steps(run.checkpoints()) == [1] and "step-00000002" in caplog.text
    site.flip("lustre", 1, "manifest.json", at=20)
    with pytest.raises(tierctl.Corrupt, match="step-00000001"):
        run.checkpoints()


def test_each_call_sees_what_has_changed_since_the_last(site):
    run = tierctl.Run(site.policy(lustre={}))
    save_steps(site, range(1, 12))
    run.checkpoints()[0].metrics["mine"] = 1
    (site.copies("lustre", 1)[0] / "manifest.json").unlink()  # Older than any that a mover reads again.
    site.cli("pin", 2, "v1")
    found = run.checkpoints()
    assert steps(found) == list(range(11, 1, -1)) and found[-1].pins == ["v1"] and not found[0].metrics


def test_pin_and_unpin(site, run):
    assert [(event.action, event.step) for event in run.pin(2, "v1")] == [("pin", 2)]
    assert run.pin(2, "v1") == [] and site.json("show", "v1")["step"] == 2
    with pytest.raises(tierctl.Refused, match="already"):
        run.pin(3, "v1")
    with pytest.raises(tierctl.NotFound, match="is not on the id"):
        run.unpin("v1", only=run.checkpoint(3))
    run.unpin("v1", only=run.checkpoint(2))
    assert run.checkpoint(2).pins == [] and journal(site) == [("pin", 2), ("unpin", 2)]


def test_annotate_takes_any_name_and_any_kind_of_number(run):
    odd = {"eval/acc@1": numpy.float32(0.5), "dry_run": numpy.int64(3), "metrics": torch.tensor([0.25])}
    run.annotate(2, odd, checkpoint=torch.tensor(7), self=1, loss=torch.tensor(1.5, requires_grad=True))
    run.annotate(2, metrics={"bad": math.nan})
    found = run.checkpoint(2).metrics
    assert math.isnan(found.pop("bad"))
    assert found == {
        "loss": 1.5,
        "eval/acc@1": 0.5,
        "dry_run": 3,
        "metrics": 0.25,
        "checkpoint": 7,
        "self": 1,
    }


def test_bad_arguments_change_nothing(site, run):
    before = stored(site)
    for error, message, call in [
        (tierctl.UsageError, "at least one", lambda: run.annotate(2)),
        (tierctl.UsageError, "twice", lambda: run.annotate(2, {"a": 1}, a=2)),
        (tierctl.UsageError, "needs a name", lambda: run.annotate(2, {"": 1})),
        (tierctl.UsageError, "one number", lambda: run.annotate(2, a="0.5")),
        (tierctl.UsageError, "one number", lambda: run.annotate(2, a=torch.ones(2))),
        (tierctl.UsageError, "dry_run", lambda: run.annotate(2, a=1, dry_run=0.5)),
        (tierctl.UsageError, "a dict", lambda: run.annotate(2, metrics=0.5)),
        (tierctl.UsageError, "cannot be a label", lambda: run.pin(2, "3")),
        (tierctl.UsageError, "label", lambda: run.unpin(2)),
        (tierctl.UsageError, "named by", lambda: run.rollback(None)),
        (tierctl.UsageError, 'did you mean "archive"', lambda: run.promote(2, to="archiv")),
        (tierctl.UsageError, "no tier", lambda: run.promote(2, to="")),
        (tierctl.UsageError, "the tier to copy to$", lambda: run.promote(2, source="archive")),
        (tierctl.UsageError, "both the source", lambda: run.promote(2, "lustre", source="lustre")),
        (tierctl.NotFound, "step 9", lambda: run.rollback(9)),
        (tierctl.NotFound, "no pin", lambda: run.unpin("v1")),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert stored(site) == before


def test_a_dry_run_returns_what_would_be_done(site, run):
    run.pin(1, "v1")
    before = stored(site)
    events = [
        *run.pin(2, "v2", dry_run=True),
        *run.unpin("v1", dry_run=True),
        *run.annotate(2, a=1, dry_run=True),
        *run.promote(2, dry_run=True),
    ]
    assert [event.action for event in events] == ["pin", "unpin", "annotate", "copy"]
    assert steps(run.rollback(1, dry_run=True)) == [3, 2] and stored(site) == before


def test_a_rollback_stops_the_job_and_can_be_undone(site, run):
    with pytest.raises(tierctl.Replaced), tierctl.Checkpointer(site.policy_file) as ckpt:
        ckpt.restore(filled(0))
        ckpt.save(4, filled(4)).wait()
        assert [(c.step, c.live) for c in run.rollback(2)] == [(4, False), (3, False)]
        for step in range(5, 100):
            ckpt.save(step, filled(step)).wait()
    assert restored_step(site) == 2 and ("rollback", 2) in journal(site)
    assert run.rollback(4) == [] and run.checkpoint().step == 4


def test_promote_copies_down_and_up(site, run):
    assert [(event.step, event.tier) for event in run.promote(2, to="archive")] == [(2, "archive")]
    assert run.promote(2, to="archive") == [] and journal(site) == [("copy", 2)]
    shutil.rmtree(site.copies("lustre", 2)[0])
    run.promote(2, "lustre", source="archive")
    assert restored_step(site, 2) == 2 and "promoted by hand" in run.checkpoint(2).stays["lustre"]
    with site.fault("archive", "Full", on="write"), pytest.raises(tierctl.Full):
        run.promote("latest")


def test_promote_without_arguments_makes_the_pending_copies_or_raises(site, run):
    run = tierctl.Run(site.policy(lustre={}, archive=LAST | {"faulty": True}))
    with site.fault("archive", "Denied", on="write"), pytest.raises(tierctl.SaveFailed, match='"archive"'):
        run.promote()
    run.promote()
    assert site.steps("archive") == [3]


def test_it_imports_no_torch_starts_no_process_and_leaves_no_thread(site, run):
    site.run("""
        import sys, threading, time, psutil, tierctl
        run = tierctl.Run(sys.argv[1])
        run.pin(1, "v1"), run.unpin("v1"), run.annotate(1, a=1), run.rollback(2)
        run.promote(1), run.promote()
        assert [*run.watch(timeout=0)] == run.checkpoints()[::-1]
        assert not {"torch", "numpy"} & sys.modules.keys() and not psutil.Process().children()
        for thread in set(threading.enumerate()) - {threading.current_thread()}:
            thread.join(30)
        assert threading.active_count() == 1
    """)


def test_threads_can_share_one(run):
    threads = [threading.Thread(target=run.annotate, args=(1, {f"m{i}": i})) for i in range(4)]
    for thread in threads:
        thread.start()
    wait_for(lambda: not any(thread.is_alive() for thread in threads))
    assert run.checkpoint(1).metrics == {"loss": 3.0, "m0": 0, "m1": 1, "m2": 2, "m3": 3}
