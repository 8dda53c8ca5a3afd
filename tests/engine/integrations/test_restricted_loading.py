"""Within `restricted_loading`, torch's own loaders have the allow-list, whichever files they open."""

import argparse
import os
import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp

from support.training import assert_same
from tierctl.engine.integrations.restricted_loading import restricted_loading

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavail)")


class Forbidden:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path / "checkpoint"


def loaded(folder, *checked):
    state = {"weight": torch.zeros(2), "options": None}
    with restricted_loading(*checked):
        dcp.load(state, checkpoint_id=folder)
    return state


def test_plain_data_loads_and_the_process_is_left_as_it_was(folder):
    saved = {"weight": torch.ones(2), "options": argparse.Namespace(rate=0.1)}
    dcp.save(saved, checkpoint_id=folder)
    torch.save(saved, "file.pt")
    before = dict(os.environ), dcp.FileSystemReader.read_metadata
    assert_same(loaded(folder, folder), saved)
    with restricted_loading():
        assert_same(torch.load("file.pt", weights_only=True), saved)
    assert (dict(os.environ), dcp.FileSystemReader.read_metadata) == before


def test_an_item_that_no_check_has_seen_is_refused(folder, monkeypatch):
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    dcp.save({"weight": torch.ones(2), "options": Forbidden()}, checkpoint_id=folder)
    with pytest.raises(dcp.CheckpointException, match="mkdir"):
        loaded(folder)
    assert not os.path.exists("ran")


def test_neither_the_metadata_nor_a_ranks_own_can_name_a_function(folder):
    folder.mkdir()
    for name in (".metadata", "__0.metadata"):
        (folder / name).write_bytes(pickle.dumps(Forbidden()))
    with pytest.raises(dcp.CheckpointException, match=r"\.metadata is a pickle that names .*mkdir"):
        loaded(folder)
    assert not os.path.exists("ran")
