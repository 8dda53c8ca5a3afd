"""A restore that fails tells its caller whether it had begun to overwrite the live state."""

import pytest
import torch
from torch import nn

import tierctl
from tierctl.engine.state.flatten.selection import Selection
from tierctl.engine.state.restore.base_restore import Request
from tierctl.engine.state.restore.restore import restore_into
from tierctl.engine.storage.locate import open_checkpoint_folder
from tierctl.engine.storage.reader import Reader

LARGE = 20 << 20
"""In elements. The reader takes such a tensor in several blocks."""


def saved(site, state, damaged_at=None):
    with tierctl.Checkpointer(site.policy(nvme={})) as ckpt:
        ckpt.save(1, state)
    (part,) = site.root("nvme").glob("run/step-*/*.safetensors")
    if damaged_at is not None:
        with part.open("r+b") as file:
            file.seek(damaged_at % part.stat().st_size)
            file.write(b"\xaa")
    return part.parent


def overwrites(folder, state, failure):
    tier, manifest = open_checkpoint_folder(folder)
    calls = []
    with pytest.raises(failure), Reader(manifest, [tier]) as reader:
        restore_into(reader, Request(state, Selection(), on_overwrite=lambda: calls.append(True)))
    return bool(calls)


def test_damage_counts_only_once_a_live_tensor_was_written(site):
    folder, live = saved(site, {"weights": torch.ones(LARGE)}, damaged_at=-1), torch.zeros(LARGE)
    assert not overwrites(folder, {"weights": None}, tierctl.Corrupt)
    assert overwrites(folder, {"weights": live}, tierctl.Corrupt) and live.any()


def test_a_mismatch_or_a_bad_first_chunk_overwrites_nothing(site):
    folder, live = saved(site, {"weights": torch.ones(4)}, damaged_at=-1), torch.zeros(4)
    assert not overwrites(folder, {"weights": torch.zeros(5)}, tierctl.Mismatch)
    assert not overwrites(folder, {"weights": live}, tierctl.Corrupt) and not live.any()


@pytest.mark.parametrize(
    ("raised", "seen"), [(ValueError, tierctl.Mismatch), (KeyboardInterrupt, KeyboardInterrupt)]
)
def test_a_failure_in_the_loading_code_of_an_object_counts(site, raised, seen):
    class Failing(nn.Module):
        def get_extra_state(self):
            return 1

        def set_extra_state(self, state):
            raise raised

    assert overwrites(saved(site, {"model": Failing()}), {"model": Failing()}, seen)
