"""The evaluation service scores a real job's checkpoints from another machine, through kills and faults."""

import math
import os
import re
import sys

import pytest
import torch

import tierctl
from support import forking
from support.torchrun import EXAMPLES, without_torchrun
from support.waiting import wait_for

pytestmark = pytest.mark.slow

KEEP = {"last": 1, "best": {"metric": "val_loss", "mode": "min"}}


class Service:
    """The example, as a process on another node, with a log that continues over its restarts."""

    def __init__(self, site, source):
        self._source, self._log = source, site.folder / "service.log"

    def start(self, *arguments):
        command = [sys.executable, EXAMPLES / "evaluation_service.py", self._source, "--retry-delay=0"]
        with open(self._log, "a") as log:
            environment = os.environ | {"TIERCTL_NODE": "evaluator"}
            self.process = forking.Popen([*command, *arguments], torch=True, stderr=log, env=environment)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def finish(self, status=0):
        assert self.process.wait(timeout=120) == status, self.log

    @property
    def log(self):
        return self._log.read_text()

    def steps(self, message):
        """Returns the steps of the lines like `message`, in which {} stands for a checkpoint."""
        return [int(step) for step in re.findall(message.format(r"step-(\d+)\S+"), self.log)]


@pytest.fixture
def save(monkeypatch):
    """Saves the example's model. A larger `error` scales up its untrained head, which raises the loss."""
    monkeypatch.syspath_prepend(EXAMPLES)
    from fsdp2_torchrun import new_model

    def save(ckpt, step, error):
        weights = new_model(width=8).state_dict()
        weights["4.weight"] = weights["4.weight"] * error
        ckpt.save(step, {"model": weights, "optim": torch.zeros(4 << 20, dtype=torch.uint8)}).wait()

    return save


def scores(site):
    return {c.step: c.metrics.get("val_loss") for c in tierctl.Run(site.policy_file).checkpoints()}


def test_after_kills_it_misses_none_and_scores_none_twice_and_the_winner_is_kept(site, save):
    site.policy(nvme={"keep": {"last": 1}}, lustre={"keep": KEEP, "faulty": True})
    elsewhere = site.folder / "elsewhere.yaml"
    elsewhere.write_text(site.policy_file.read_text().replace(str(site.root("nvme")), f"{site.folder}/none"))
    service = Service(site, elsewhere)

    def kill_at(operation, name):
        with site.fault("lustre", "hang", on=operation, name=name, node="evaluator") as fault:
            service.start()
            fault.wait_until_hit()
            service.kill()

    with tierctl.Checkpointer(site.policy_file) as ckpt:
        save(ckpt, 1, error=5)
        kill_at("write", "*/journal/*")  # Step 1 has its score, and the service has not heard of that.
        for step, error in [(2, 6), (3, 1), (4, 7)]:
            save(ckpt, step, error)
        kill_at("read", "*/step-00000003-*/*.safetensors")
        assert service.steps("scoring {}") == [1, 2, 3]
        save(ckpt, 5, error=8)
        with site.fault("lustre", "note", on="got", name="*.safetensors", node="evaluator") as reads:
            service.start("--until-finished")
            wait_for(lambda: scores(site)[5])
        save(ckpt, 6, error=9)
    service.finish()

    assert service.steps("scoring {}") == [1, 2, 3, 3, 4, 5, 6]
    assert len(list(site.root("lustre").glob("run/marks/annotation-*"))) == 6
    assert 0 < sum(call.size for call in reads.calls) < 4 << 20, "it read the optimizer's state"
    site.cli("prune")
    assert site.steps("lustre") == [3, 6]


def test_no_bad_checkpoint_and_no_outage_stops_it(site, save):
    service = Service(site, site.policy(lustre={"keep": KEEP, "faulty": True}))
    with tierctl.Checkpointer(site.policy_file) as ckpt:
        for step, error in [(1, math.nan), (2, 1), (3, 1)]:
            save(ckpt, step, error)
        ckpt.save(4, {"model": {"of another model": torch.ones(1)}})
        for step, error in [(5, 2), (6, 3)]:
            save(ckpt, step, error)
    site.flip("lustre", 2, at=0)
    with site.fault("lustre", "hang", on="write", name="*/leases/step-00000003-*_read_*") as reading:
        service.start("--until-finished")
        reading.wait_until_hit()
        site.cli("rm", 3)
        annotating = site.fault("lustre", "Full", on="write", name="*/marks/annotation-*")
    wait_for(lambda: len(annotating.calls) > 4)
    with site.fault("lustre", "Unreachable", node="evaluator"):
        wait_for(lambda: "watching continues" in service.log)
        annotating.clear()
    service.finish(status=1)
    assert re.search(r"could not be scored: step-00000002\S+, step-00000004\S+$", service.log)

    found = scores(site)
    assert math.isnan(found.pop(1)) and found[5] < found[6] and (found[2], found[4]) == (None, None)
    assert service.steps("{} failed.*Corrupt") == [2, 2, 2] and service.steps("{} is gone") == [3]
    assert service.steps("scoring {}") == [1, 2, 2, 2, 3, 4, 4, 4, 5, 6]


def test_it_scores_the_fsdp2_example_from_the_runs_folder(site, monkeypatch):
    monkeypatch.setenv("CKPT_LOCAL", str(site.root("nvme")))
    monkeypatch.setenv("CKPT_SHARED", str(site.root("lustre")))
    policy = EXAMPLES / "evaluation_service.yaml"
    without_torchrun(site, "aa", EXAMPLES / "fsdp2_torchrun.py", policy, "--steps=60", "--width=8")
    service = Service(site, site.root("lustre") / "evaluation-example")
    service.start("--until-finished")
    service.finish()
    found = tierctl.Run(policy).checkpoints()
    [winner] = [c for c in found if "best val_loss" in c.stays.get("shared", ())]
    assert service.steps("{} has val_loss") == [20, 40, 60]
    assert winner == min(found, key=lambda checkpoint: checkpoint.metrics["val_loss"])
