"""Which checkpoints `save` marks as diverged, and which parameters are exempt."""

import pytest
import torch
from torch import nn

import tierctl
from support.training import new_state, train
from tierctl.engine.save import saver
from tierctl.engine.state.flatten.parameters import AnnotatedState
from tierctl.tiers.format import document
from tierctl.tiers.format.manifest import Manifest

NAN, INF = float("nan"), float("inf")


def manifests(site, tier="nvme"):
    found = (document.decode(Manifest, (c / "manifest.json").read_bytes(), c.name) for c in site.copies(tier))
    return {manifest.step: manifest for manifest in found}


def verdicts(site):
    return {step: manifest.diverged for step, manifest in manifests(site).items()}


def set_nonfinite(tensor, value=NAN):
    tensor.data.view(-1)[-1] = value


def masked(**parameters):
    model = nn.Linear(4, 4)
    for name, value in {"mask": -INF, **parameters}.items():
        setattr(model, name, nn.Parameter(torch.tensor([0.0, value])))
    return model


def run_job(site, model, *steps, restore=True, **options):
    """Each step is its number, and then the names and values of the parameters to set before it."""
    with tierctl.Checkpointer(site.policy_file) as ckpt:
        if restore:
            ckpt.restore({"model": model}, **options)
        for step, *changes in steps:
            for name, value in changes:
                set_nonfinite(getattr(model, name), value)
            ckpt.save(step, {"model": model})


@pytest.mark.parametrize("how", ["eager", "lazy", "streamed"])
def test_the_first_trainable_parameter_that_is_not_finite_is_named(site, how, caplog, monkeypatch):
    monkeypatch.setattr(saver, "RING_SIZE", 1)
    tiers = {"nvme": {}} if how == "streamed" else {"host": {}, "nvme": {}}
    state = new_state(width=1024)
    train(state)
    with tierctl.Checkpointer(
        site.policy({"snapshot": "lazy" if how == "lazy" else "eager"}, **tiers)
    ) as ckpt:
        ckpt.save(1, state).wait()
        assert "diverged" not in caplog.text
        set_nonfinite(state["model"][2].weight, INF)
        ckpt.save(2, state).wait()
        set_nonfinite(state["model"][0].weight)
        ckpt.save(3, state).wait()
    assert verdicts(site)[3] == "model.0.weight" and verdicts(site)[1] is None
    assert "step 2 has diverged: model.2.weight" in caplog.text and "save.check_finite" in caplog.text


def test_nothing_but_a_trainable_parameter_makes_a_checkpoint_diverged(site, caplog):
    state = new_state() | {"norm": nn.BatchNorm1d(4), "plain": torch.zeros(3), "loss": 0.0}
    train(state)
    frozen = state["model"][0].bias.requires_grad_(False)
    with tierctl.Checkpointer(site.policy(nvme={})) as ckpt:
        ckpt.save(1, state)
        moment = state["optim"].state[state["model"][0].weight]["exp_avg"]
        for tensor in (frozen, moment, state["norm"].running_var, state["plain"]):
            set_nonfinite(tensor)
        ckpt.save(2, state | {"loss": NAN}, metrics={"loss": NAN})
        ckpt.wait()
        assert "diverged" not in caplog.text
        frozen.requires_grad_(True)
        ckpt.save(3, state)
    assert verdicts(site) == {1: None, 2: None, 3: "model.0.bias"}


def test_the_check_can_be_turned_off(site, caplog):
    site.policy({"check_finite": False}, nvme={})
    run_job(site, masked(), [1], [2, ("weight", NAN)])
    assert verdicts(site) == {1: None, 2: None} and "diverged" not in caplog.text


class Holder:
    """Like the AppState of the tutorial for torch.distributed.checkpoint."""

    def __init__(self, model):
        self.model = model

    def state_dict(self):
        return {"weights": self.model.state_dict()}

    def load_state_dict(self, state):
        self.model.load_state_dict(state["weights"])


def _casting(model):
    model.register_state_dict_post_hook(
        lambda _, state, *__: state.update({k: v.half() for k, v in state.items()})
    )
    return {"model": model}


def _tied(model):
    head = nn.Linear(4, 4)
    head.weight = model.weight
    return {"model": nn.Sequential(head, model)}


WAYS = {
    "w": lambda model: {"w": model.weight},
    "model.0.weight": _tied,
    "model.module.weight": lambda model: {"model": nn.DataParallel(model)},
    "app.weights.weight": lambda model: {"app": Holder(model)},
    "model.weight": _casting,
    "sd.weight": lambda model: {"sd": model.state_dict(), "optim": torch.optim.SGD(model.parameters())},
    "a.weight": lambda model: AnnotatedState({"a": model.state_dict()}, modules={"a": model}),
    "b.weight": lambda model: AnnotatedState({"b": model.state_dict()}, paths=["b.weight"]),
}


def test_a_parameter_is_found_however_the_state_holds_it(site, caplog):
    with tierctl.Checkpointer(site.policy(nvme={})) as ckpt:
        for step, (path, as_state) in enumerate(WAYS.items()):
            state = as_state(model := nn.Linear(4, 4))
            ckpt.save(2 * step, state)
            set_nonfinite(model.weight)
            ckpt.save(2 * step + 1, state).wait()
            assert f"step {2 * step + 1} has diverged: {path} holds" in caplog.text
            assert f"step {2 * step} has diverged" not in caplog.text


def test_a_mask_stays_exempt_after_its_first_checkpoint_is_gone_and_a_nan_never_becomes_so(site):
    site.policy(nvme={"keep": {"last": 1}})
    run_job(site, masked(), [1], [2])
    run_job(site, masked(), [3], [4, ("bias", NAN)])
    assert verdicts(site)[4] == "model.bias" and verdicts(site)[3] is None and 1 not in verdicts(site)
    run_job(site, masked(), [5], checkpoint=4)
    assert verdicts(site)[5] == "model.bias"
    run_job(site, masked(), [6, ("weight", INF)], checkpoint=3)
    assert verdicts(site)[6] == "model.weight"
    assert manifests(site)[6].exempt == ("model.mask",)


def test_a_mask_that_joins_later_or_is_unfrozen_later_is_exempt(site):
    site.policy(nvme={})
    model = masked()
    model.mask.requires_grad_(False)
    run_job(site, model, [1])
    run_job(site, masked(other=-INF), [2], [3], skip="model.other")
    assert verdicts(site) == {1: None, 2: None, 3: None}


def test_what_was_restored_counts_where_the_values_were_never_checked(site):
    site.policy({"check_finite": False}, nvme={})
    run_job(site, masked(), [1], [2, ("bias", NAN)])
    site.policy(nvme={})
    run_job(site, masked(), [3], checkpoint=2)
    assert verdicts(site)[3] == "model.bias"
    run_job(site, masked(), [4, ("weight", INF)], checkpoint=1)
    assert verdicts(site)[4] == "model.weight"
    run_job(site, masked(), [5], checkpoint=1)
    assert verdicts(site)[5] is None
    run_job(site, masked(), [6, ("bias", NAN)], checkpoint=1, only="model.weight")
    assert verdicts(site)[6] == "model.bias" and manifests(site)[6].exempt == ("model.mask",)


def test_a_job_that_goes_on_without_restoring_counts_only_a_mask_as_new(site):
    site.policy({"check_finite": False}, nvme={})
    run_job(site, masked(), [1])
    site.policy(nvme={})
    run_job(site, masked(), [2], restore=False)
    assert verdicts(site)[2] is None
    run_job(site, masked(), [3, ("bias", NAN)], restore=False)
    assert verdicts(site)[3] == "model.bias"
