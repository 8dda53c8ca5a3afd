"""`tierctl export`. It runs in this process, which has imported torch, unless the process is the subject."""

import json
import resource
from collections import Counter

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import tierctl
from support.commands import export, tree, write_folder
from support.proxy import Proxy
from support.ranks import results_of
from support.training import assert_same, frozen, new_state, train

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavail)")]


def saved(site, state, step=1, **tiers):
    site.policy(**(tiers or {"lustre": {}}))
    with tierctl.Checkpointer(site.policy_file) as ckpt:
        ckpt.save(step, state)


def imported(site, step, **files):
    site.cli("import", write_folder(site.folder / f"checkpoint-{step}", **files), "--settle", 0)


def exported(site, *arguments):
    """What the safetensors library reads from a new folder."""
    name = f"out-{len(list(site.folder.glob('out-*')))}"
    files = export(site, *arguments, to=name)["files"]
    assert sorted(files) == sorted(tree(site.folder / name))
    shards = [load_file(site.folder / name / file) for file in files if file.endswith(".safetensors")]
    return in_order({name: tensor for shard in shards for name, tensor in shard.items()})


def in_order(tensors):
    return dict(sorted(tensors.items()))


def refused(site, error, words, *arguments):
    with pytest.raises(error, match=words):
        export(site, *arguments, to="refused")
    assert not (site.folder / "refused").exists()


def test_shards_have_an_index_and_go_beside_a_config_but_never_beside_an_export(site):
    model = nn.Sequential(nn.Linear(20, 30), nn.BatchNorm1d(30), nn.Linear(30, 4))
    model.register_buffer("empty", torch.empty(0, 3))
    saved(site, {"app": {"model": model}, "epoch": 3}, archive={"compress": "zstd"})
    out = write_folder(
        site.folder / "out", **{"config.json": b"{}", ".tierctl-0123456789abcdef.tmp__left": b""}
    )
    options, before = ["--key", "app.model", "--max-shard-size", "1KB"], tree(out)
    planned = export(site, *options, "--dry-run")
    assert tree(out) == before
    report = export(site, *options)
    assert planned == report | {"dry_run": True}

    shards = [f"model-0000{number}-of-00004.safetensors" for number in (1, 2, 3, 4)]
    assert sorted(tree(out)) == ["config.json", *shards, "model.safetensors.index.json"]
    index = json.loads((out / "model.safetensors.index.json").read_text())
    found = {name: load_file(out / shard)[name] for name, shard in index["weight_map"].items()}
    assert_same(found, in_order(model.state_dict()))
    assert index["metadata"]["total_size"] == report["bytes"] == sum(t.nbytes for t in found.values())

    before = tree(out)
    assert "already holds model-00001" in site.cli("export", "--to", out, status=2).stderr
    assert tree(out) == before
    refused(site, tierctl.UsageError, 'no "model"; it has app, epoch')
    refused(
        site, tierctl.UsageError, "it has app.model.empty, app.model.0, app.model.1", "--key", "app.model.7"
    )
    refused(site, tierctl.UsageError, "no tensors .* plain values, in epoch", "--key", "epoch")
    assert list(exported(site, "--key", "app.model.2")) == ["bias", "weight"]
    assert list(exported(site, "--key", "app.model.2.bias")) == ["bias"]


def test_only_floats_are_cast_and_never_out_of_range(site):
    weights = {"w": torch.randn(5, 3), "mask": torch.tensor([-torch.inf, 1]), "n": torch.tensor(70_001)}
    saved(site, {"model": weights, "large": {"w": torch.tensor([torch.nan, torch.inf, -7e4])}})
    for word, dtype in [("bf16", torch.bfloat16), ("FP16", torch.half), ("torch.float64", torch.double)]:
        expected = {k: v.to(dtype) if v.is_floating_point() else v for k, v in weights.items()}
        assert_same(exported(site, "--dtype", word), in_order(expected))
    refused(
        site,
        tierctl.Refused,
        "w has .* 70000, and float16 ends at 65504",
        "--key",
        "large",
        "--dtype",
        "fp16",
    )
    refused(site, tierctl.Refused, "mask has .* inf", "--dtype", "float8_e4m3fn")
    refused(site, tierctl.UsageError, "not one of bfloat16", "--dtype", "int8")


class Residual(nn.Module):
    def __init__(self, module):
        super().__init__()
        self.module = module


def test_the_prefixes_of_wrappers_go_but_a_submodule_named_module_stays(site):
    def model(wrap=lambda part: part, recompute=lambda part: part):
        torch.manual_seed(0)
        return wrap(Residual(nn.Sequential(wrap(nn.Linear(2, 2)), recompute(Residual(nn.Linear(2, 2))))))

    wrapped = model(lambda part: torch.compile(nn.DataParallel(part), backend="eager"), checkpoint_wrapper)
    linear = nn.DataParallel(nn.Linear(2, 2))
    saved(site, {"model": wrapped, "bare": model(), "dict": linear.state_dict()})
    for key in ("model", "bare", "model._orig_mod.module"):
        assert_same(exported(site, "--key", key), in_order(model().state_dict()))
    assert list(exported(site, "--key", "model.module.1")) == ["module.bias", "module.weight"]
    assert list(exported(site, "--key", "dict")) == ["bias", "weight"]
    assert list(exported(site, "--keep-prefixes")) == sorted(wrapped.state_dict())


def test_tied_weights_have_both_names_and_other_values_are_named(site, caplog):
    weight, sparse = torch.randn(3, 2), torch.eye(2).to_sparse()
    saved(site, {"model": {"embed": weight, "head": weight, "_extra_state": None, "adjacent": sparse}})
    refused(site, tierctl.Unsupported, "model.adjacent is a sparse .* --skip")
    refused(site, tierctl.UsageError, 'no "model.adjecent"', "--skip", "model.adjecent")
    assert_same(exported(site, "--skip", "model.adjacent"), {"embed": weight, "head": weight})
    assert "left out: model._extra_state" in caplog.text


def test_bad_bytes_come_from_another_tier_or_else_nothing_shows(site):
    weights = {name: torch.randn(400_000) for name in "abc"}
    saved(site, {"model": weights}, nvme={}, lustre={})
    site.flip("nvme", 1)
    refused(site, tierctl.Corrupt, "damaged", 1, "--from", "nvme", "--max-shard-size", "2MB")
    assert_same(exported(site), weights)


@pytest.mark.parametrize("format", ["safetensors", "dcp"])
def test_a_disk_that_fills_up_leaves_the_folder_as_it_was(site, format):
    saved(site, {"model": {"w": torch.randn(1 << 20)}})
    site.wait_for_processes()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2 << 20, limits[1]))
    try:
        refused(site, tierctl.Error, "cannot write to .*: File too large", "--format", format)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.moto(reason="MinIO has no Glacier")
def test_a_frozen_checkpoint_is_thawed_first(site, s3):
    thaws, weights = [], {"w": torch.randn(100_000)}

    def note_thaws(exchange):
        thaws.extend([exchange.path] * ("?restore" in exchange.path))

    with Proxy(s3.endpoint) as proxy:
        proxy.on_request = note_thaws
        archive = s3.tier(storage_class="GLACIER", promote="nightly", endpoint_url=proxy.endpoint)
        saved(site, {"model": weights}, lustre={}, archive=archive)
        site.cli("archive")
        assert export(site, "--from", "archive", "--dry-run")["needs_thaw"] and not thaws
        refused(site, tierctl.Frozen, "thaw is under way", "--from", "archive")
        assert_same(exported(site, "--from", "archive", "--wait"), weights)


def test_another_tools_folder_gives_its_safetensors_and_nothing_else(site):
    site.policy(lustre={})
    first, second = (
        {"a": torch.randn(300_000), "n": torch.tensor([1], dtype=torch.int8)},
        {"b": torch.randn(2, 3)},
    )
    index = json.dumps(
        {"weight_map": {"a": "model-1.safetensors", "n": "model-1.safetensors", "b": "model-2.safetensors"}}
    )
    shards = {"model-1.safetensors": save(first), "model-2.safetensors": save(second)}
    imported(site, 1, **shards, **{"model.safetensors.index.json": index.encode()})
    assert_same(exported(site), in_order(first | second))

    files = {"unet__model.safetensors": save(second), "cut.safetensors": save(first)[:-1], "model.bin": b"."}
    imported(site, 2, **files)
    assert_same(exported(site, "--key", "unet/model", "--dtype", "bf16"), {"b": second["b"].bfloat16()})
    refused(site, tierctl.UsageError, "no model.safetensors; --key can be cut, unet/model; .*tierctl restore")
    refused(site, tierctl.Error, "cut.safetensors of step 2 cannot be understood", "--key", "cut")


def test_dcp_loads_the_whole_state_under_the_keys_that_it_would_have_saved(site):
    def state(seed):
        made = new_state(seed)
        made["model"] = nn.DataParallel(made["model"]) if train(made, 1 + seed) else None
        made["sched"] = torch.optim.lr_scheduler.MultiStepLR(made["optim"], [30, 80])
        other = {"seen": Counter(a=seed), "pair": (torch.randn(2), seed), "array": np.arange(3) * seed}
        return made | {"other": other, "history": [{"loss": seed / 2}, [torch.randn(1)]], "steps": [seed, 2]}

    original, reference = state(1), site.folder / "reference"
    saved(site, original)
    expected = frozen(original)
    dcp.save(original, checkpoint_id=reference)
    assert sorted(export(site, "--format", "dcp")["files"]) == sorted(tree(site.folder / "out"))
    ours, theirs = (dcp.FileSystemReader(path).read_metadata() for path in (site.folder / "out", reference))
    assert ours.state_dict_metadata == theirs.state_dict_metadata and ours.planner_data == theirs.planner_data
    loaded, control = state(2), state(2)
    dcp.load(loaded, checkpoint_id=site.folder / "out")
    dcp.load(control, checkpoint_id=reference)
    assert_same(frozen(loaded), frozen(control))
    assert_same(frozen(loaded)["model"], expected["model"])

    export(site, "--format", "dcp", "--key", "model", "--dtype", "bf16", "--strip-prefixes", to="one")
    entries = dcp.FileSystemReader(site.folder / "one").read_metadata().state_dict_metadata
    assert {name: entry.properties.dtype for name, entry in entries.items()} == {
        f"model.{name}": torch.bfloat16 for name in original["model"].module.state_dict()
    }


SAVE_ALL_LAYOUTS = """
from support.pipeline import stage_state, train_stage
state = {kind: parallel_state(kind) for kind in ("ddp", "fsdp", "hsdp", "fsdp+tp")}
for each in state.values():
    train_on(each, [1], seed=rank // 2)
state["stages"] = stage_state([1], kind="ddp")
train_stage(state["stages"], [1])
state["own"] = {"same": torch.ones(2), "seen": torch.tensor(rank)}
with tierctl.Checkpointer(policy) as ckpt:
    ckpt.save(1, state | {"rng": tierctl.RNG()})
result = {kind: gathered(each["model"]) for kind, each in state.items() if kind != "own"}
result["optim"] = gathered(state["fsdp+tp"]["optim"])
"""
LOAD_WITH_DCP = """
import torch.distributed.checkpoint as dcp
state = parallel_state("fsdp", seed=5)
train_on(state, [7])
wanted = {key: state[key].state_dict() for key in ("model", "optim")}
dcp.load({"fsdp+tp": wanted}, checkpoint_id=folder)
result = gathered(wanted)
"""


def test_every_sharding_gives_whole_tensors_that_dcp_can_reshard(site):
    site.policy(lustre={})
    first, second, *_ = results_of(site, "aaaa", SAVE_ALL_LAYOUTS)
    for kind in ("ddp", "fsdp", "hsdp", "fsdp+tp", "stages"):
        assert_same(exported(site, "--key", f"{kind}.model"), in_order(first[kind] | second[kind]))
    refused(site, tierctl.Mismatch, "4 ranks, which differed in own.seen; .*--rank", "--key", "own")
    assert list(exported(site, "--key", "own", "--skip", "own.seen")) == ["same"]
    assert exported(site, "--key", "own", "--rank", 3)["seen"] == 3
    assert len(exported(site, "--key", "stages.model", "--rank", 3)) == 8

    export(site, "--format", "dcp", "--rank", 2)
    for loaded in results_of(site, "aa", LOAD_WITH_DCP, folder=str(site.folder / "out")):
        assert_same(loaded["model"], first["fsdp+tp"])
        assert_same(loaded["optim"]["state"], first["optim"]["state"])


MEASURED = """
import re, sys
import torch.distributed.checkpoint
from tierctl.tools.cli import build

def peak():
    return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) << 10

before = peak()
for format in ("safetensors", "dcp"):
    words = ["-c", sys.argv[1], "export", "--format", format, "--to", f"{sys.argv[2]}/{format}"]
    build(("export",)).main(words, standalone_mode=False)
print(peak() - before)
"""


def test_memory_depends_on_the_largest_tensor_and_not_on_the_model(site):
    count, size = 32, 16 << 20
    saved(site, {"model": [torch.full((size // 4,), float(n)) for n in range(count)]}, host={})
    growth = int(site.run(MEASURED, site.folder, forked=True).split()[-1])
    assert (site.folder / "safetensors" / "model.safetensors").stat().st_size > count * size
    assert growth < count * size / 2
    for path in [*site.folder.glob("safetensors/*"), *site.folder.glob("dcp/*")]:
        path.unlink()
