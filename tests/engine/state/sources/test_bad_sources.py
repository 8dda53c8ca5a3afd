"""A source that cannot be used is an error that names the file and the cause, and changes nothing."""

import json
import os
import pickle
import shutil
from fractions import Fraction

import pytest
import torch
from safetensors.torch import save_file

import tierctl
from support.sources import (
    fresh_state,
    save_dcp,
    save_index,
    save_torch,
    save_trainer_folder,
    start_from,
    trained_state,
)
from support.training import assert_same, frozen


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folder, state = tmp_path_factory.mktemp("sources"), trained_state()
    del state["rng"]
    save_dcp(state, folder / "dcp")
    save_trainer_folder(state, folder / "checkpoint-500")
    save_index(state["model"].state_dict(), folder / "index")
    save_file(state["model"].state_dict(), folder / "a.safetensors")
    save_torch(frozen(state), folder / "a.pt")
    return folder


@pytest.fixture
def old(site, originals):
    return shutil.copytree(originals, site.folder / "old")


def failure_of(site, source):
    """Returns the error of a restore, after checking that the state and the run are as they were."""
    before = frozen(state := fresh_state())
    with pytest.raises(tierctl.Error) as raised:
        start_from(site, source, state)
    assert_same(frozen(state), before)
    assert "overwritten" not in str(raised.value) and not site.steps("lustre")
    return raised.value


SHARD = "index/model-00001-of-00004.safetensors"
FILES = [
    *("a.pt", "a.safetensors", "dcp/.metadata", "dcp/__0_0.distcp", SHARD),
    "index/model.safetensors.index.json",
    *(f"checkpoint-500/{name}" for name in ("model.safetensors", "optimizer.pt", "trainer_state.json")),
]
DAMAGES = {
    "truncated": (lambda path: os.truncate(path, path.stat().st_size // 2), "truncated"),
    "empty": (lambda path: os.truncate(path, 0), "empty|has 0 bytes"),
    "foreign": (lambda path: path.write_bytes(b"<html>" * path.stat().st_size), "is not "),
    "absent": (os.unlink, "does not exist|incomplete|no weights"),
}


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize("name", FILES)
def test_a_damaged_file_is_named_with_the_cause(site, old, name, damage):
    apply, cause = DAMAGES[damage]
    apply(old / name)
    error = failure_of(site, old / name.partition("/")[0])
    assert isinstance(error, tierctl.Corrupt | tierctl.NotFound)
    with pytest.raises(tierctl.Error, match=cause):
        raise error
    is_nameless = damage == "absent" and name.endswith((".index.json", "model.safetensors"))
    assert str((old / name).parent if is_nameless else old / name) in str(error)


@pytest.mark.parametrize("name", ["a.pt", "dcp/.metadata", "checkpoint-500/optimizer.pt"])
def test_a_forbidden_class_is_named(site, old, name):
    if name.endswith(".pt"):
        torch.save({"model": torch.ones(30_000), "x": Fraction(1, 3)}, old / name)
    else:
        (old / name).write_bytes(pickle.dumps(Fraction(1, 3)))
    error = failure_of(site, old / name.partition("/")[0])
    assert isinstance(error, tierctl.Refused) and f"{old / name} is a pickle that names 'fractions" in str(
        error
    )


def test_a_forbidden_class_in_dcp_matters_only_if_its_item_is_restored(site):
    source = save_dcp({"w": torch.ones(2), "ratio": Fraction(1, 3)}, site.folder / "dcp")
    state = {"w": torch.zeros(2), "ratio": None}
    with pytest.raises(tierctl.Refused, match=r"__0_0\.distcp .*fractions\.Fraction"):
        start_from(site, source, state)
    assert state["w"].tolist() == [0, 0]
    start_from(site, source, state, skip="ratio")
    assert state["w"].tolist() == [1, 1]


@pytest.mark.parametrize("absolute", [True, False])
def test_no_listed_name_leads_outside_the_source(site, old, absolute):
    index = old / "index/model.safetensors.index.json"
    outside = f"{old if absolute else '..'}/a.safetensors"
    index.write_text(json.dumps({"weight_map": dict.fromkeys(fresh_state()["model"].state_dict(), outside)}))
    assert "outside its folder" in str(failure_of(site, index))

    metadata = pickle.loads((old / "dcp/.metadata").read_bytes())
    (old / "dcp/__0_0.distcp").rename(old / "data")
    for place in metadata.storage_data.values():
        place.relative_path = f"{old if absolute else '..'}/data"
    (old / "dcp/.metadata").write_bytes(pickle.dumps(metadata))
    assert "outside its folder" in str(failure_of(site, old / "dcp"))


def test_dcp_metadata_that_lacks_a_shard_is_refused(site, old):
    metadata = pickle.loads((old / "dcp/.metadata").read_bytes())
    metadata.state_dict_metadata["model.0.bias"].chunks[0].sizes = torch.Size([5])
    (old / "dcp/.metadata").write_bytes(pickle.dumps(metadata))
    assert "does not have every element of model.0.bias" in str(failure_of(site, old / "dcp"))


def test_what_is_no_checkpoint_says_what_it_is(site, old):
    (old / "a.safetensors").unlink()
    (old / "empty").mkdir()
    (old / "other").mkdir()
    (old / "other/.metadata").write_bytes(pickle.dumps({"a": 1}))
    torch.save([1, 2], old / "list.pt")
    torch.save(torch.nn.Linear(2, 2), old / "module.pt")
    torch.save(torch.nn.Linear(2, 2, device="meta").state_dict(), old / "meta.pt")
    (old / "notes.txt").write_text("no checkpoint")
    for name, cause in {
        "": "such as 'checkpoint-500'",
        "empty": "an empty folder",
        "other": "not the metadata of a DCP checkpoint",
        "list.pt": "holds a list",
        "module.pt": "torch.nn.modules.linear.Linear",
        "meta.pt": "tensors without values",
        "notes.txt": "is not a tierctl run, a DCP folder",
        "typo/step-5": "does not exist",
    }.items():
        message = str(failure_of(site, old / name))
        assert cause in message and str(old / name) in message


def test_restore_dir_says_how_to_use_another_tools_folder(site, old):
    with (
        tierctl.Checkpointer(site.policy(lustre={})) as ckpt,
        pytest.raises(tierctl.UsageError, match="import"),
    ):
        ckpt.restore_dir(source=old / "dcp").__enter__()


@pytest.mark.parametrize("form", ["global_step500", "rank0-of-8-optimizer.pt", "model_states", "custom"])
def test_an_optimizers_state_that_cannot_be_read_must_be_skipped_by_name(site, old, form):
    source, weights = old / "checkpoint-500", frozen(fresh_state())["model"]
    (source / "optimizer.pt").rename(source / form)
    if form == "model_states":
        source = save_torch({"module": weights, "optimizer": None, "ds_version": "0.20"}, old / "a.pt")
    elif form == "custom":
        source = save_torch({"model": weights, "optimizer": {"flat": [torch.ones(3)]}}, old / "a.pt")
    error = failure_of(site, source)
    assert isinstance(error, tierctl.Mismatch) and "skip=" in str(error)
    assert start_from(site, source, fresh_state(), skip="optim")


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])
def test_a_clone_without_git_lfs_is_named_as_such(site, name):
    (folder := site.folder / "clone").mkdir()
    (folder / name).write_text(f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 5\n")
    with pytest.raises(tierctl.Corrupt, match=f"{name} is a pointer of Git LFS"):
        start_from(site, folder, fresh_state("model"))


def test_neither_an_empty_string_nor_one_file_of_dcp_stands_for_a_folder(site, monkeypatch):
    state = fresh_state("model")
    monkeypatch.chdir(folder := save_dcp(state, site.folder / "dcp"))
    with pytest.raises(tierctl.UsageError, match="empty string"):
        start_from(site, "", state)
    with pytest.raises(tierctl.NotFound, match="one file of a DCP checkpoint; name its folder"):
        start_from(site, next(folder.glob("*.distcp")), state)
