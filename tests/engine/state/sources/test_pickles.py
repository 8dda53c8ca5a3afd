"""The allow-list with which other tools' pickles are loaded."""

import argparse
import io
import os
import pickle
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import torch

import tierctl
from tierctl.engine.state.sources.pickles import load_pickle, load_torch, load_torch_file


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@dataclass
class Point:
    x: int = 0


@pytest.mark.parametrize("is_zip", [True, False])
def test_plain_data_loads_and_torchs_allow_list_stays_as_it_was(tmp_path, is_zip):
    plain = [argparse.Namespace(out=Path("/out")), np.float32(1.5), np.dtype("int16")]
    saved = {"plain": plain, "rng": np.random.get_state(), "w": torch.arange(3)}
    torch.save(saved, tmp_path / "a.pt", _use_new_zipfile_serialization=is_zip)
    with torch.serialization.safe_globals([argparse.Namespace]):
        before = set(torch.serialization.get_safe_globals())
        loaded = load_torch_file(tmp_path / "a.pt")
        assert set(torch.serialization.get_safe_globals()) == before
    assert loaded["plain"] == plain and loaded["w"].tolist() == [0, 1, 2]
    assert (loaded["rng"][1] == saved["rng"][1]).all()


def test_a_forbidden_function_is_named_and_not_called(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    torch.save(MakesFolder(tmp_path / "ran"), tmp_path / "a.pt")
    with pytest.raises(tierctl.Refused, match=r"a\.pt .* 'posix\.mkdir'"):
        load_torch_file(tmp_path / "a.pt")
    with pytest.raises(tierctl.Refused, match=r"plain .* 'posix\.mkdir'"):
        load_pickle(pickle.dumps(MakesFolder(tmp_path / "ran")), "plain", {})
    assert not (tmp_path / "ran").exists()


def test_a_program_can_allow_a_class(tmp_path):
    torch.save(Fraction(1, 3), tmp_path / "a.pt")
    with pytest.raises(tierctl.Refused, match=r"fractions\.Fraction.*add_safe_globals"):
        load_torch_file(tmp_path / "a.pt")
    with torch.serialization.safe_globals([Fraction]):
        assert load_torch_file(tmp_path / "a.pt") == Fraction(1, 3)


def test_a_pickle_cannot_change_an_allowed_class():
    assigns_to_class = b"\x80\x02ctest\nPoint\nN}X\x01\x00\x00\x00xK\x07s\x86b."
    assert load_pickle(assigns_to_class, "plain", {"test.Point": Point}).x == 7
    assert Point.x == 0


@pytest.mark.parametrize("is_zip", [True, False])
def test_a_file_that_is_cut_short_is_corrupt(is_zip):
    torch.save({"w": torch.ones(2000)}, whole := io.BytesIO(), _use_new_zipfile_serialization=is_zip)
    for size in [0, 10, *range(500, whole.tell(), 97)]:
        with pytest.raises(tierctl.Corrupt, match=r"a\.pt is (truncated|empty)") as raised:
            load_torch(io.BytesIO(whole.getvalue()[:size]), "a.pt")
        assert "weights_only" not in str(raised.value)
