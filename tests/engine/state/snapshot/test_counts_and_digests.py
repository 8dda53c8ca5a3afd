"""NaN counts and digests, as a save takes them. Tests that take `place` also run on a GPU."""

import numpy as np
import pytest
import torch

from support import gpus
from tierctl._native import CHUNK, Arena, chunk_checksums, crc32c
from tierctl.engine.state.devices import gpu
from tierctl.engine.state.snapshot.copy_plan import UNSTAGED, CopyPlan
from tierctl.engine.state.snapshot.nonfinite import FORMATS
from tierctl.engine.state.snapshot.strided_copy import SLICE_BYTES
from tierctl.engine.state.snapshot.tensor_copy import TensorCopier, digests_of

FLOATING = sorted(
    {d for d in vars(torch).values() if isinstance(d, torch.dtype) and (d.is_floating_point or d.is_complex)},
    key=str,
)
HEADER = 4096
in_every_way = pytest.mark.parametrize("way", ["eager", "lazy", "windows"])


@pytest.fixture(params=["host", pytest.param("fake", marks=pytest.mark.slow), gpus.REAL])
def place(request):
    """Puts a tensor on the device under test."""
    if request.param == "host":
        yield lambda tensor: tensor
    else:
        with gpus.installed(request.param) as device:
            yield device.put


def gathered(way, staged, unstaged=(), counted=None):
    """Returns a copier that has gathered `staged`, which must come widest first, and digested all tensors."""
    tensors = [*staged, *unstaged]
    sizes = np.array([tensor.nbytes for tensor in tensors])
    offsets = HEADER + np.cumsum(sizes) - sizes
    offsets[len(staged) :] = UNSTAGED
    everything = np.ones(len(tensors), bool)
    counted = everything if counted is None else np.array(counted)
    plan = CopyPlan(
        tensors, gpu.accelerators.devices_of(tensors), offsets, counted=counted, digested=everything
    )
    copier = TensorCopier(tensors, plan)
    arena = Arena(HEADER + int(sizes[: len(staged)].sum()))
    copier.pin(arena)
    copier.follow_producers()
    file = memoryview(arena)
    if way == "lazy":
        job = copier.gather_lazily(file, plan.by_engine & (np.arange(len(tensors)) % 3 != 2), None)
        copier.wait(job)
        checksums = copier.wait(job)
    else:
        size = CHUNK if way == "windows" else len(file)
        for _ in range(2):  # As when a save starts again on the next tier.
            windows = [copier.gather(file[at : at + size], at) for at in range(0, len(file), size)]
        checksums = [checksum for window in windows for checksum in window]
    assert checksums == chunk_checksums(file)
    assert file[HEADER:] == b"".join(map(bytes_of, staged))
    return copier


def bytes_of(tensor):
    values = tensor.cpu().resolve_conj().clone(memory_format=torch.contiguous_format)
    return (
        bytes(values.untyped_storage())
        if values.nbytes < 64
        else values.flatten().view(torch.uint8).numpy().tobytes()
    )


def random_bytes(size):
    return torch.from_numpy(np.frombuffer(bytearray(np.random.default_rng(size).bytes(size)), np.uint8))


@pytest.mark.filterwarnings("ignore:ComplexHalf support")
@pytest.mark.parametrize("dtype", FLOATING, ids=str)
def test_every_floating_dtype_is_counted_as_torch_judges_it(dtype):
    """Each value of a number's 16 highest bits, with lower bits that are random, all 0 and all 1."""
    assert dtype in FORMATS
    real = dtype.to_real() if dtype.is_complex else dtype
    lower = random_bytes(3 * 65536 * max(2, real.itemsize)).view(3, 65536, -1)
    lower[1], lower[2] = 0, 255
    lower[:, :, -2:] = torch.arange(65536).to(torch.int16).view(torch.uint8).view(-1, 2)
    numbers = lower.flatten().view(real)
    has_none = "float4" in str(dtype)  # All 16 values are finite, and torch cannot convert them.
    is_finite = torch.ones(len(numbers), dtype=torch.bool) if has_none else numbers.double().isfinite()
    finite, others = (lower.view(-1, real.itemsize)[each].flatten() for each in (is_finite, ~is_finite))
    tensors = [finite.view(dtype), numbers.view(dtype), *([] if has_none else [others.view(dtype)])]
    count = int((~is_finite).sum())
    assert gathered("eager", tensors).nonfinite.tolist() == [0, count, count][: len(tensors)]
    assert has_none or count


@in_every_way
def test_each_tensor_gets_its_own_count_across_chunks_and_threads(place, way):
    first = (CHUNK - HEADER) // 8 - 1  # The last number of the first chunk.
    wide, long = torch.zeros(CHUNK // 4, dtype=torch.float64), torch.ones(CHUNK + 3)
    wide[[first, first + 1]] = torch.inf
    long[[0, 1000, CHUNK // 2, -1]] = torch.tensor([torch.nan, -torch.inf, torch.inf, torch.nan])
    strided = torch.ones(700, 900)
    strided[5, 6], strided[7, 7] = torch.nan, torch.nan  # The view below leaves the second out.
    mask, half = torch.full([5000], -torch.inf), torch.tensor([1, torch.inf, 65504]).half()
    largest = torch.full([5001], torch.finfo(torch.bfloat16).max, dtype=torch.bfloat16)
    staged = [
        place(wide),
        place(long),
        place(strided)[:, ::2],
        place(mask),
        place(mask),
        place(torch.empty(0)),
    ]
    staged += [place(torch.full([999], -1, dtype=torch.int32)), place(half), place(largest)]
    counted = [index != 4 for index in range(len(staged) + 1)]
    copier = gathered(way, staged, [place(mask)], counted)
    assert copier.nonfinite.tolist() == [2, 4, 1, 5000, 0, 0, 0, 1, 0, 0]


@in_every_way
def test_a_digest_depends_only_on_the_values(place, way):
    conjugate = torch.randn(3000, dtype=torch.complex64).conj()
    matrix, odd = torch.randn(1100, 1001), random_bytes(2 * CHUNK + 8193)
    values = [conjugate.resolve_conj(), matrix, torch.randn(()), torch.empty(0), odd[1:], odd[:3]]
    flat = [place(tensor.clone()) for tensor in values]
    others = [place(conjugate.conj()).conj(), place(matrix.t().contiguous()).t(), *flat[2:4]]
    others += [place(odd)[1:], place(odd.repeat_interleave(2))[:6:2]]
    expected = digests_of(flat).tolist()
    assert len(set(expected)) == len(values)
    assert gathered(way, flat, others).digests.tolist() == expected * 2
    assert gathered(way, others, flat[::-1]).digests.tolist() == expected + expected[::-1]
    if gpu.accelerators.devices_of(flat)[0] is None:
        assert expected == [crc32c(bytes_of(tensor)) for tensor in values]


def test_a_tensor_of_several_slices_has_one_digest_whatever_its_strides(place):
    rows = SLICE_BYTES // 4000 + 7
    flat = place(random_bytes(rows * 4000).view(torch.int32).view(rows, 1000))
    transposed, changed = place(flat.t().contiguous()).t(), place(flat.clone())
    changed[-1, -1] += 1
    same, also, other = digests_of([flat, transposed, changed])
    assert same == also != other


def test_a_digest_sees_changes_that_would_cancel_in_a_plain_sum(place):
    base = torch.ones(4, 2048)
    base[0, 0] = 2
    ulps = base.clone()
    ulps.view(torch.int32)[2:, :2] += torch.tensor([[1, -1], [-1, 1]], dtype=torch.int32)
    variants = [
        base,
        -base,
        base.roll(1, 0),
        base.roll(1, 1),
        ulps,
        torch.zeros(4, 2048),
        torch.ones(4, 2048),
    ]
    variants += [torch.ones(4096, dtype=torch.float64), -torch.ones(4096, dtype=torch.float64)]
    assert len(set(digests_of([place(variant) for variant in variants]).tolist())) == len(variants)


def test_a_number_that_a_chunk_could_cut_is_refused():
    tensor = torch.ones(4)
    copier = TensorCopier([tensor], CopyPlan([tensor], [], np.array([2]), counted=np.ones(1, bool)))
    with pytest.raises(ValueError, match="not aligned"):
        copier.gather(memoryview(bytearray(18)), 0)
