"""Starting from the layouts that other tools write, with nothing but `source=`."""

import argparse
import logging
import zipfile

import pytest
import torch
from safetensors.torch import save_file, save_model
from torch import nn
from torch.distributed.checkpoint._extension import ZStandard
from torch.distributed.checkpoint.state_dict import set_state_dict

import tierctl
from support.commands import tree
from support.sources import (
    WIDTH,
    by_name,
    fresh_state,
    save_dcp,
    save_index,
    save_torch,
    save_trainer_folder,
    start_from,
    trained_state,
)
from support.training import assert_same, frozen, train
from tierctl.engine.state.sources import reading
from tierctl.engine.state.sources.files import LocalFiles


def dcp_by_name(state, folder):
    model, optim = by_name(state)
    return save_dcp({"model": model, "optim": optim, "sched": state["sched"], "step": 6000}, folder / "dcp")


def dcp_under_app(state, folder):
    model, optim = by_name(state)
    app = {"model": model, "optimizer": optim, "lr_scheduler": state["sched"].state_dict()}
    return save_dcp({"app": app}, folder / "step-6000")


def dcp_by_position(state, folder):
    content = {"net": state["model"], "opt": state["optim"], "sched": state["sched"]}
    return save_dcp(content | {"step": torch.tensor(6000)}, folder / "dcp", _extensions=[ZStandard()])


def dcp_of_torchtitan(state, folder):
    model, optim = by_name(state, flatten_optimizer_state_dict=True)
    others = {"optimizer": optim, "lr_scheduler": state["sched"], "train_state": {"step": 6000}}
    return save_dcp(model | others | {"dataloader": {"dp_rank_0": b"pickled"}}, folder / "dcp") / ".metadata"


def trainer_folder(state, folder):
    return save_trainer_folder(state, folder / "best", step=6000)


def trainer_folder_under_fsdp(state, folder):
    folder = trainer_folder(state, folder)
    for name in ("model.safetensors", "optimizer.pt"):
        (folder / name).unlink()
    model, optim = by_name(state)
    save_dcp({"model": model}, folder / "pytorch_model_fsdp_0")
    save_dcp({"optimizer": optim}, folder / "optimizer_0")
    return folder


def torch_file(state, folder, **options):
    weights = {f"module._orig_mod.{key}": value for key, value in state["model"].state_dict().items()}
    content = {
        "ema": {key: value + 1 for key, value in weights.items()},
        "model_state_dict": weights,
        "optimizer_state_dict": state["optim"].state_dict(),
        "scheduler_state_dict": state["sched"].state_dict(),
        "args": argparse.Namespace(step=1),
        "loss": torch.tensor(0.5),
        "iter_num": 6000,
    }
    return save_torch(content, folder / "last", **options)


def torch_file_of_old(state, folder):
    return torch_file(state, folder, _use_new_zipfile_serialization=False)


def torch_file_repacked(state, folder):
    with zipfile.ZipFile(torch_file(state, folder)) as old, zipfile.ZipFile(folder / "new.pt", "w") as new:
        for name in old.namelist():
            new.writestr(name, old.read(name))
    return folder / "new.pt"


@pytest.mark.parametrize(
    "write",
    [
        *(dcp_by_name, dcp_under_app, dcp_by_position, dcp_of_torchtitan, trainer_folder),
        *(trainer_folder_under_fsdp, torch_file, torch_file_of_old, torch_file_repacked),
    ],
)
def test_training_continues_exactly_and_the_source_is_unchanged(site, write):
    (folder := site.folder / "old").mkdir()
    source = write(old := trained_state(), folder)
    before = tree(folder)
    restored = start_from(site, source, new := fresh_state())
    assert (restored.step, restored.tier, restored.missing) == (6000, "source", [])
    assert restored.run.startswith(str(folder)) and tree(folder) == before
    losses = []
    for state in (old, new):
        torch.manual_seed(5)
        losses.append(train(state, 3))
    assert losses[0] == losses[1]
    assert_same(new["model"].state_dict(), old["model"].state_dict())


def one_file(weights, folder, name="gpt2.safetensors"):
    save_file(weights, folder / name)
    return folder / name


def cache_snapshot(weights, folder):
    save_index(weights, folder / "blobs")
    (snapshot := folder / "snapshot").mkdir()
    for blob in (folder / "blobs").iterdir():
        (snapshot / blob.name).symlink_to(f"../blobs/{blob.name}")
    return snapshot


@pytest.mark.parametrize(
    "write",
    [
        one_file,
        lambda weights, folder: one_file(weights, folder).parent,
        lambda weights, folder: one_file(weights, folder, "blob"),
        lambda weights, folder: save_index(weights, folder / "model"),
        cache_snapshot,
        lambda weights, folder: save_torch(weights, folder / "resnet50.pth"),
        lambda weights, folder: save_torch(weights, folder / "pytorch_model.bin").parent,
        lambda weights, folder: save_dcp(weights, folder / "dcp"),
    ],
)
def test_weights_alone_start_at_step_0_and_the_rest_is_reported(site, write, caplog):
    (folder := site.folder / "old").mkdir()
    weights = trained_state()["model"].state_dict()
    state = fresh_state("model", "optim", "sched", "rng") | {"epoch": 3}
    restored = start_from(site, write(weights, folder), state)
    assert_same(state["model"].state_dict(), weights)
    assert (restored.step, state["epoch"], state["optim"].state) == (0, 3, {})
    assert sorted(restored.missing) == ["epoch", "optim", "rng", "sched"]
    assert any("optim" in r.message and r.levelno == logging.WARNING for r in caplog.records)


@pytest.mark.parametrize(
    ("name", "step"),
    [
        ("step-70.pt", 70),
        ("checkpoint-80/a.pt", 80),
        ("lr3_steps1000/a.pt", 0),
        ("checkpoint-80/iter_9.pt", 9),
    ],
)
def test_the_step_comes_from_a_name_that_states_it(site, name, step):
    (path := site.folder / name).parent.mkdir(exist_ok=True)
    state = {"w": torch.zeros(2), "step": 0}
    assert start_from(site, save_torch({"w": torch.ones(2)}, path), state).step == state["step"] == step
    with pytest.raises(tierctl.NotFound, match=f"of step {step}, and not 5"):
        start_from(site, path, state, checkpoint=5)


def test_weights_are_never_left_unloaded_in_silence(site):
    source = one_file(trained_state()["model"].state_dict(), site.folder)
    state = fresh_state("model") | {"ema": fresh_state()["model"]}
    before = frozen(state)
    with pytest.raises(tierctl.Mismatch, match="ema"):
        start_from(site, source, state)
    with pytest.raises(tierctl.Mismatch, match="weight"):
        start_from(site, source, {"model": nn.ModuleDict({"a": nn.Linear(2, 2), "b": nn.Linear(2, 2)})})
    with pytest.raises(tierctl.Mismatch, match="optim"):
        start_from(site, source, fresh_state(), only=["model", "optim"])
    with pytest.raises(tierctl.Mismatch, match=r"gpt2\.safetensors has .* the state has 'epoch'"):
        start_from(site, source, {"epoch": 1})
    assert_same(frozen(state), before)


def test_optimizers_are_not_paired_by_guessing_nor_with_another_algorithm(site):
    old = frozen(trained_state())
    two = save_torch({"model": old["model"], "a": old["optim"], "b": old["optim"]}, site.folder / "two.pt")
    with pytest.raises(tierctl.Mismatch, match="optim"):
        start_from(site, two, fresh_state("model", "optim"))
    start_from(site, two, state := fresh_state("model", "optim"), rename={"b": "optim"})
    assert_same(state["optim"].state_dict(), old["optim"])
    state["a"] = torch.optim.SGD(state["model"].parameters())
    with pytest.raises(tierctl.Mismatch, match="a is SGD here, but the source's optimizer has no dampening"):
        start_from(site, two, state, skip="optim")


@pytest.mark.parametrize("write", [dcp_by_name, dcp_of_torchtitan])
def test_named_state_follows_its_parameter_in_another_order(site, write):
    source, state = write(old := trained_state(), site.folder), fresh_state("model")
    state["optim"] = torch.optim.AdamW([*state["model"].parameters()][::-1])
    start_from(site, source, state, only="optim")
    for ours, theirs in zip(state["model"].parameters(), old["model"].parameters(), strict=True):
        assert torch.equal(state["optim"].state[ours]["exp_avg"], old["optim"].state[theirs]["exp_avg"])
        assert not torch.equal(ours, theirs)


def test_a_flat_optimizer_keeps_the_settings_of_each_group(site):
    def with_groups(state, decays):
        parameters = [*state["model"].parameters()]
        groups = [{"params": parameters[n :: len(decays)], "weight_decay": d} for n, d in enumerate(decays)]
        return state | {"optim": torch.optim.AdamW(groups)}

    source = dcp_of_torchtitan(with_groups(trained_state(), [0.3, 0.0]), site.folder)
    start_from(site, source, state := with_groups(fresh_state("model"), [0.1, 0.1]))
    assert [group["weight_decay"] for group in state["optim"].param_groups] == [0.3, 0.0]
    with pytest.raises(tierctl.Mismatch, match="in one group, but the source has other settings"):
        start_from(site, source, fresh_state("model", "optim"))


def test_a_live_stateful_of_dcp_is_restored_under_its_own_key(site):
    class App:
        def __init__(self, state):
            self.state = state

        def state_dict(self):
            return dict(zip(("model", "optim"), by_name(self.state), strict=True))

        def load_state_dict(self, saved):
            dicts = {"model_state_dict": saved["model"], "optim_state_dict": saved["optim"]}
            set_state_dict(self.state["model"], self.state["optim"], **dicts)

    source = save_dcp({"app": App(old := trained_state())}, site.folder / "dcp")
    start_from(site, source, {"app": App(new := fresh_state())})
    torch.testing.assert_close(by_name(new)[0], by_name(old)[0], rtol=0, atol=0)
    torch.testing.assert_close(by_name(new)[1]["state"], by_name(old)[1]["state"], rtol=0, atol=0)


def test_what_dcp_flattens_or_drops_comes_back(site):
    def new(lr):
        optim = torch.optim.SGD([weight := nn.Parameter(torch.full((2,), lr))], lr=lr)
        sched = torch.optim.lr_scheduler.MultiStepLR(optim, [1])
        return {
            "w": weight,
            "optim": optim,
            "sched": sched,
            "log": [{"a": lr, "t": torch.tensor(lr)}, (1, "x")],
        }

    start_from(site, save_dcp(new(2.0), site.folder / "dcp"), state := new(5.0))
    state["optim"].step()
    state["sched"].step()
    assert state["optim"].param_groups[0]["lr"] == pytest.approx(0.2)
    assert state["w"].tolist() == [2, 2] and state["log"] == [{"a": 2.0, "t": torch.tensor(2.0)}, (1, "x")]


def test_tensors_of_one_shape_in_dcp_keep_their_own_values_and_strides(site):
    saved = {
        f"w{number}": torch.rand(200, 200).t() if number % 2 else torch.rand(200, 200) for number in range(40)
    }
    state = {key: torch.zeros(200, 200) for key in saved}
    start_from(site, save_dcp(saved, site.folder / "dcp"), state)
    assert all(torch.equal(state[key], saved[key]) for key in saved)


def language_model(seed, tied):
    torch.manual_seed(seed)
    model = nn.ModuleDict({"embed": nn.Embedding(100, 8), "head": nn.Linear(8, 100, bias=False)})
    if tied:
        model.head.weight = model.embed.weight
    return model


def test_tied_weights_load_from_one_copy_or_two_but_not_from_different_ones(site):
    old = language_model(0, tied=True)
    save_model(old, site.folder / "one.safetensors")
    for source in (site.folder / "one.safetensors", save_dcp({"model": old}, site.folder / "two")):
        new = language_model(1, tied=True)
        assert not start_from(site, source, {"model": new}).missing
        assert new.head.weight is new.embed.weight and torch.equal(new.head.weight, old.head.weight)
    with pytest.raises(tierctl.Mismatch, match="one tensor here"):
        start_from(
            site, save_dcp({"model": language_model(0, False)}, site.folder / "untied"), {"model": new}
        )
    with pytest.raises(tierctl.Mismatch, match=r"model\.(head|embed)\.weight"):
        start_from(site, site.folder / "one.safetensors", {"model": language_model(1, tied=False)})


@pytest.mark.parametrize(
    ("saved", "live"), [(torch.bfloat16, torch.float32), (torch.float32, torch.bfloat16)]
)
def test_weights_and_moments_take_the_models_dtype(site, caplog, saved, live):
    def new(dtype):
        model = nn.Linear(300, 300, dtype=dtype)
        return {"model": model, "optim": torch.optim.AdamW(model.parameters())}

    old, state, expected = new(saved), new(live), new(live)
    old["model"](torch.randn(300, dtype=saved)).sum().backward()
    old["optim"].step()
    start_from(site, save_torch(frozen(old), site.folder / "a.pt"), state)
    for key, value in frozen(old).items():
        expected[key].load_state_dict(value)
    assert_same(frozen(state), frozen(expected))
    assert ("were converted" in caplog.text) == (live == torch.bfloat16)


def test_any_view_is_read_into_any_view_in_several_requests(site, monkeypatch):
    monkeypatch.setattr(LocalFiles, "request_size", 4096)
    base = torch.randn(WIDTH, WIDTH)
    saved = {"t": base.T, "gaps": base[3::2, 5::3], "wide": base[7].expand(4, -1), "one": base[9, 9]}
    saved |= {"empty": base[:0], "flags": base > 0, "rows": base[40:]}
    state = {key: torch.zeros(value.shape, dtype=value.dtype) for key, value in saved.items()}
    state["rows"] = torch.zeros(WIDTH, WIDTH - 40).T
    state["t"] = tierctl.Shard(columns := torch.zeros(WIDTH, 30), global_shape=base.shape, offset=(0, 50))
    start_from(site, save_torch(saved, site.folder / "a.pt"), state)
    assert torch.equal(columns, saved.pop("t")[:, 50:80])
    assert all(torch.equal(state[key], value) for key, value in saved.items())


def test_a_changed_model_starts_from_a_source_with_its_moments(site):
    def new(rows, head):
        model = nn.ModuleDict({"embed": nn.Embedding(rows, 200), head: nn.Linear(200, 2)})
        optim = torch.optim.AdamW(model.parameters())
        return {"model": model, "optim": optim}

    old, state = new(100, "fc"), new(120, "head")
    old["model"].fc(old["model"].embed(torch.arange(100))).square().sum().backward()
    old["optim"].step()
    source = save_dcp(dict(zip(("model", "optimizer"), by_name(old), strict=True)), site.folder / "dcp")
    restored = start_from(
        site, source, state, rename={"model.fc": "model.head"}, resize=["model.embed.weight"]
    )
    assert "model.embed.weight" in restored.resized
    for ours, theirs in zip(state["model"].parameters(), old["model"].parameters(), strict=True):
        moments = state["optim"].state[ours]["exp_avg"], old["optim"].state[theirs]["exp_avg"]
        assert torch.equal(ours[:100], theirs) and torch.equal(moments[0][:100], moments[1])


def test_a_base_model_loads_into_a_model_with_a_head_and_the_head_is_reported(site):
    base, source = fresh_state()["model"], one_file(weights := frozen(trained_state())["model"], site.folder)
    state = {"model": nn.ModuleDict({"base": base, "head": nn.Linear(1, 1, bias=False)})}
    with pytest.raises(tierctl.Mismatch, match=r"model\.head\.weight"):
        start_from(site, source, state)
    assert start_from(site, source, state, strict=False).missing == ["model.head.weight"]
    assert_same(base.state_dict(), weights)


def test_a_policy_with_any_name_is_still_a_source(site):
    with tierctl.Checkpointer(site.policy(run="base", lustre={})) as ckpt:
        ckpt.save(7, {"w": 1})
    assert start_from(site, site.policy_file.rename(site.folder / "base.conf"), {"w": 0}).run == "base"


def test_rename_chooses_the_average_over_the_weights_of_the_same_name(site):
    content = {"model": frozen(fresh_state())["model"], "ema": frozen(trained_state())["model"]}
    source, state = save_torch(content, site.folder / "a.pt"), fresh_state("model")
    start_from(site, source, state, rename={"ema": "model"})
    assert_same(state["model"].state_dict(), content["ema"])


def test_rounding_a_tensor_outside_a_model_is_logged_too(site, caplog):
    start_from(site, save_torch({"w": torch.ones(2)}, site.folder / "a.pt"), {"w": torch.zeros(2).half()})
    assert "converted from torch.float32 to torch.float16" in caplog.text


@pytest.mark.parametrize("row", [20, 99])
def test_copies_of_a_tied_weight_that_differ_in_one_element_are_a_mismatch(site, monkeypatch, row):
    monkeypatch.setattr(reading, "_COMPARED_SIZE", 200)
    weights = {key: value.clone() for key, value in language_model(0, tied=True).state_dict().items()}
    start_from(site, one_file(weights, site.folder), {"model": language_model(1, tied=True)})
    weights["head.weight"][row, 7] += 1
    before = frozen(state := {"model": language_model(1, tied=True)})
    with pytest.raises(tierctl.Mismatch, match="one tensor here"):
        start_from(site, one_file(weights, site.folder), state)
    assert_same(frozen(state), before)


def test_the_step_is_found_behind_a_link_and_in_a_float(site):
    weights = {"w": torch.ones(2)}
    (site.folder / "latest").symlink_to(save_dcp(weights, site.folder / "step-70"))
    (site.folder / "last.pt").symlink_to(save_torch(weights, site.folder / "iter_80.pt"))
    save_torch(weights | {"step": torch.tensor(90.0)}, site.folder / "a.pt")
    for name, step in (("latest", 70), ("last.pt", 80), ("a.pt", 90)):
        assert start_from(site, site.folder / name, {"w": torch.zeros(2)}).step == step
