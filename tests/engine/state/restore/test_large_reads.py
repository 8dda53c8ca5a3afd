"""Restores of more than a few blocks: from mapped memory, and with a read-ahead from a disk."""

import gc

import pytest
import torch

import tierctl
from support.gpus import REAL, installed
from tierctl._native import CHUNK
from tierctl.tiers.drivers.direct_io import DirectFile
from tierctl.tiers.drivers.per_node import LocalDriver


def new_state(fill):
    sizes = [3 * CHUNK + 1, 5, 4 * CHUNK, 3000, 2 * CHUNK - 77]
    return {f"t{number}": fill(size) for number, size in enumerate(sizes)}


def are_equal(one, other):
    return all(torch.equal(one[key], other[key]) for key in one)


def test_a_bad_chunk_in_memory_is_taken_from_the_disk(site, caplog):
    saved, state = new_state(torch.rand), new_state(torch.zeros)
    with tierctl.Checkpointer(site.policy(host={}, nvme={})) as ckpt:
        ckpt.save(1, saved).wait()
        for at in (4 * CHUNK - 1, 9 * CHUNK, -1):
            site.flip("host", 1, at=at)

        assert ckpt.restore(state).tier == "host"

    assert are_equal(saved, state)
    assert "is damaged" in caplog.text


def test_no_byte_of_a_bad_chunk_reaches_a_tensor(site):
    state = new_state(torch.zeros)
    with tierctl.Checkpointer(site.policy(host={})) as ckpt:
        ckpt.save(1, new_state(torch.ones)).wait()
        site.flip("host", 1, at=5 * CHUNK + 3)

        with pytest.raises(tierctl.Corrupt, match="partly overwritten"):
            ckpt.restore(state)

    values = torch.cat(list(state.values()))
    assert values.unique().tolist() == [0, 1]
    assert (values == 0).sum() == CHUNK // 4


@pytest.mark.parametrize("keys", [None, ["t4"]])
def test_a_disk_is_read_once_and_only_for_the_keys_of_the_state(site, monkeypatch, keys):
    saved, state = new_state(torch.rand), new_state(torch.zeros)
    state = {key: state[key] for key in keys or state}
    sizes, read_at = [], DirectFile.read_at
    with tierctl.Checkpointer(site.policy(nvme={})) as ckpt:
        ckpt.save(1, saved).wait()
        monkeypatch.setattr(DirectFile, "read_at", lambda *args: sizes.append(read_at(*args)) or sizes[-1])
        ckpt.restore(state)

    assert are_equal(state, saved)
    assert sum(sizes) < sum(tensor.nbytes for tensor in state.values()) + 2 * CHUNK


def test_a_bad_chunk_that_was_read_ahead_is_taken_from_the_next_tier(site):
    saved, state = new_state(torch.rand), new_state(torch.zeros)
    with tierctl.Checkpointer(site.policy(nvme={}, lustre={})) as ckpt:
        ckpt.save(1, saved).wait()
        site.flip("nvme", 1, at=CHUNK)
        ckpt.restore(state)

    assert are_equal(saved, state)


@pytest.mark.parametrize("kind", ["fake", REAL])
def test_a_gpu_gets_checked_bytes_from_memory_and_reads_as_large_as_the_hosts(site, monkeypatch, kind):
    monkeypatch.setattr(LocalDriver, "read_size", 48 * CHUNK)
    sizes, read_at = [], DirectFile.read_at
    with installed(kind) as gpu, tierctl.Checkpointer(site.policy(host={}, nvme={})) as ckpt:
        saved = new_state(lambda size: gpu.put(torch.rand(size)))
        ckpt.save(1, saved)
        ckpt.wait()
        monkeypatch.setattr(DirectFile, "read_at", lambda *args: sizes.append(read_at(*args)) or sizes[-1])
        site.flip("host", 1, at=9 * CHUNK)
        ckpt.restore(state := new_state(lambda size: gpu.put(torch.zeros(size))))

        assert are_equal(saved, state)
    assert len([size for size in sizes if size >= CHUNK]) == 1


def test_a_restore_of_many_tensors_leaves_nothing_for_the_garbage_collector(site):
    model = torch.nn.ParameterList(torch.zeros(2) for _ in range(1000))
    state = {
        "model": model,
        "optim": torch.optim.Adam(model.parameters()),
        "ema": [p.data * 1 for p in model],
    }
    sum(model).sum().backward()
    state["optim"].step()
    with tierctl.Checkpointer(site.policy(host={})) as ckpt:
        ckpt.save(1, state).wait()
        ckpt.restore(state)
        gc.collect()
        gc.disable()
        try:
            ckpt.restore(state)
            assert gc.collect() < len(model)
        finally:
            gc.enable()
