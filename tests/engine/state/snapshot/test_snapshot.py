"""The bytes of a snapshot, what the next one reuses, and how much torch copies at a time."""

import pytest
import safetensors.torch
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import tierctl
from support.training import bits
from tierctl._native import CHUNK, Arena, chunk_checksums, crc32c
from tierctl.engine.state.flatten.flat_state import FlatState
from tierctl.engine.state.snapshot.snapshot import Snapshot


class Copies(TorchDispatchMode):
    """The address and size of what each of torch's copies writes."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if not function.is_view and isinstance(result, torch.Tensor):
            self.seen.append((result.data_ptr(), result.nbytes))
        return result


def filled(snapshot):
    arena = Arena(snapshot.size)
    assert snapshot.fill(arena, lazy=False) is None
    return arena


def test_the_whole_file_and_its_blocks_are_the_same_checksummed_bytes():
    state = {
        "odd": torch.randint(9, (CHUNK + 1,), dtype=torch.uint8),
        "flat": torch.randn(2 * CHUNK + 1),
        "permuted": torch.randn(31, 301, 257).permute(2, 0, 1),
        "expanded": torch.randn(5, 1).expand(5, 7),
        "negated": torch._neg_view(torch.randn(3)),
    }
    whole, streamed = Snapshot(FlatState(state)), Snapshot(FlatState(state))
    data, blocks = bytes(filled(whole)), list(streamed.blocks(streamed.new_buffers()))
    assert len(blocks) > 2 and b"".join(block.data for block in blocks) == data
    assert all(block.crc32c == crc32c(block.data) for block in blocks)
    assert whole.metadata.checksums == streamed.metadata.checksums == chunk_checksums(data)
    stored = safetensors.torch.load(data)
    assert {name: bits(stored[name]) for name in state} == {name: bits(state[name]) for name in state}


@pytest.mark.parametrize("shape", [(3001, 3001), (5 * CHUNK, 2), (2, 5 * CHUNK)])
def test_torch_copies_a_strided_tensor_in_slices_that_span_no_two_pinned_blocks(shape):
    tensor = torch.randn(shape).t()
    snapshot = Snapshot(FlatState({"tensor": tensor}))
    with Copies() as copies:
        arena = filled(snapshot)
    base, block = torch.frombuffer(arena, dtype=torch.uint8).data_ptr(), 16 * CHUNK
    assert sum(size for _, size in copies.seen) == tensor.nbytes
    assert all((at - base) // block == (at + size - 1 - base) // block for at, size in copies.seen)
    assert bytes(arena)[-tensor.nbytes :] == bits(tensor)


def test_a_layout_is_reused_only_while_it_fits():
    first = Snapshot(FlatState({"a": torch.zeros(2, 3), "b": torch.zeros(2, 3)})).cache
    one, other = torch.ones(2, 3), torch.ones(2, 3)
    assert Snapshot(FlatState({"a": one, "b": other}), first).layout is first.layout
    for changed in ({"c": other}, {"b": other.view(3, 2)}, {"b": other.int()}, {"b": one}, {}):
        assert Snapshot(FlatState({"a": one, **changed}), first).layout is not first.layout


VIEWS = {
    "another tensor": lambda values: values.clone(),
    "strided": lambda values: values.repeat_interleave(2)[::2],
    "expanded": lambda values: values[:1].expand(4),
    "conjugate": lambda values: values.conj(),
    "negated": torch._neg_view,
}


@pytest.mark.parametrize("name", VIEWS)
def test_the_next_snapshot_notices_another_view_of_the_same_shape(name):
    values, cache = torch.randn(4, dtype=torch.complex64), None
    for tensor in (values, VIEWS[name](values), values, VIEWS[name](values), VIEWS[name](values)):
        snapshot = Snapshot(FlatState({"tensor": tensor}), cache)
        assert bytes(filled(snapshot))[-32:] == bits(tensor.resolve_conj().resolve_neg())
        cache = snapshot.cache


def test_the_next_snapshot_checks_the_tensors_that_are_parameters_by_then():
    state, cache = {"a": torch.full([3], torch.nan), "b": torch.full([3], torch.nan)}, None
    for key, expected in [("a", [0]), ("a", [0]), ("b", [0, 1])]:
        state[key] = torch.nn.Parameter(state[key].detach().clone())
        filled(snapshot := Snapshot(FlatState(state), cache, check_finite=True))
        assert snapshot.metadata.nonfinite == expected
        cache = snapshot.cache


def test_the_parameters_of_a_state_dict_are_found_among_frozen_objects(site):
    program = """
        import gc, sys, torch, tierctl

        model = torch.nn.Linear(4, 4)
        gc.freeze()
        with tierctl.Checkpointer(sys.argv[1]) as ckpt:
            ckpt.save(1, {"model": model.state_dict()}).wait()
            model.weight.data[0, 0] = torch.nan
            ckpt.save(2, {"model": model.state_dict()})
        assert gc.get_freeze_count()
    """
    site.policy(nvme={})
    site.run(program, forked=True)
    with tierctl.Checkpointer(site.policy_file) as ckpt:
        assert ckpt.restore({"model": None}).step == 1  # The latest that has not diverged.


@pytest.mark.parametrize("start", [0, 100])
def test_a_tensor_without_memory_is_refused_and_not_read(start):
    freed = torch.ones(1000)[start:]
    freed.untyped_storage().resize_(0)
    with pytest.raises(
        tierctl.Unsupported, match=r"weights has no values to save: its storage has been freed"
    ):
        Snapshot(FlatState({"weights": freed}))
    with pytest.raises(tierctl.Unsupported, match="meta device"):
        Snapshot(FlatState({"weights": torch.ones(1000, device="meta")[start:]}))
