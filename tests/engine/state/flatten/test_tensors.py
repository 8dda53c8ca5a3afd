import collections
import json

import numpy as np
import pytest
import safetensors.torch
import torch

import tierctl
from support.shelf import shelf_fixture
from support.training import assert_same

pytestmark = pytest.mark.filterwarnings("ignore:.*(experimental|beta state|deprecated|invariant checks)")

shelf = shelf_fixture()

QUANTIZED = [torch.qint8, torch.quint8, torch.qint32, torch.quint4x2, torch.quint2x4]
DTYPES = sorted({v for v in vars(torch).values() if isinstance(v, torch.dtype)} - {*QUANTIZED}, key=str)


def noise(dtype, seed):
    generator = torch.Generator().manual_seed(seed)
    most = 2 if dtype is torch.bool else 256
    return torch.randint(most, (3, 5 * dtype.itemsize), dtype=torch.uint8, generator=generator).view(dtype)


def raw(tensor):
    return tensor.dtype, tensor.shape, tensor.view(torch.uint8).tolist()


def test_every_dtype_keeps_its_bits(shelf):
    saved = {str(dtype): noise(dtype, 0) for dtype in DTYPES}
    live = {str(dtype): noise(dtype, 1) for dtype in DTYPES}
    shelf.save(saved)
    shelf.restore(dict(live))
    for restored in (live, shelf.load()):
        assert {k: raw(t) for k, t in restored.items()} == {k: raw(t) for k, t in saved.items()}


def test_every_dtype_can_be_strided(shelf):
    shelf.save({str(dtype): noise(dtype, 0).t() for dtype in DTYPES})
    live = {str(dtype): noise(dtype, 1) for dtype in DTYPES}
    shelf.restore({name: tensor.t() for name, tensor in live.items()})
    assert [raw(t) for t in live.values()] == [raw(noise(dtype, 0)) for dtype in DTYPES]


def test_the_safetensors_library_opens_a_part(shelf):
    odd = {"__metadata__": torch.ones(1), 1: torch.ones(2), "1": torch.ones(3), '"é\udc80': torch.ones(4)}
    shapes = {"empty": torch.ones(0, 2), "scalar": torch.tensor(2.0), "t": torch.arange(6).view(2, 3).t()}
    typed = {str(dtype): noise(dtype, 0) for dtype in DTYPES}
    shelf.save({**odd, "shapes": shapes, **typed, "rng": tierctl.RNG()})
    opened = safetensors.torch.load_file(shelf.part)
    assert_same({name: opened[f"shapes.{name}"] for name in shapes}, shapes)
    for name, tensor in typed.items():
        assert (
            opened[name].view(torch.uint8).flatten().tolist() == tensor.view(torch.uint8).flatten().tolist()
        )
    assert opened["torch.bfloat16"].dtype is torch.bfloat16
    assert_same({key: shelf.load()[key] for key in odd}, odd)


def test_each_tensor_is_aligned_in_its_part(shelf):
    shelf.save({str(dtype): noise(dtype, 0) for dtype in DTYPES})
    data = shelf.part.read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:start])
    assert start % 4096 == 0
    assert [d for d in DTYPES if header[str(d)]["data_offsets"][0] % d.itemsize] == []


def test_a_state_without_tensors_is_a_valid_part(shelf):
    shelf.save({})
    assert safetensors.torch.load_file(shelf.part) == shelf.load() == {}


VIEWS = {
    "0-d": lambda: torch.randn(()),
    "empty": lambda: torch.randn(2, 0, 3),
    "transposed": lambda: torch.randn(700, 900).t(),
    "sliced": lambda: torch.randn(9, 8)[1::2, 3:6],
    "offset": lambda: torch.randn(9)[4:],
    "channels last": lambda: torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last),
    "conjugate": lambda: torch.randn(4, dtype=torch.complex64).conj(),
    "negative": lambda: torch.randn(4, dtype=torch.complex64).conj().imag,
    "inference": torch.inference_mode()(lambda: torch.randn(4)),
}


@pytest.mark.parametrize("name", VIEWS)
def test_a_view_is_saved_by_value_and_filled_in_place(shelf, name):
    saved, live = VIEWS[name](), VIEWS[name]()
    strides = live.stride()
    assert shelf.round_trip(saved, live) is live
    assert live.stride() == strides
    assert_same([live, shelf.load()["value"]], [saved, saved])


def test_a_slice_leaves_its_neighbours_alone(shelf):
    whole = torch.zeros(4, 1000)
    shelf.round_trip(torch.ones(100_000)[:4], whole[:, 1])
    assert whole.sum() == whole[:, 1].sum() == 4
    assert shelf.part.stat().st_size == 4096 + 16


def test_an_expanded_tensor_is_saved_but_cannot_be_filled(shelf):
    expanded = torch.arange(3.0).expand(2, 3)
    assert_same(shelf.round_trip(expanded), expanded)
    with pytest.raises(tierctl.Mismatch, match="value is expanded"):
        shelf.restore({"value": expanded})


def test_tied_tensors_are_stored_once_and_stay_tied(shelf):
    weight = torch.randn(1000)
    first, second, half = shelf.round_trip([weight, weight.detach(), weight[:500]])
    assert first.data_ptr() == second.data_ptr()
    assert_same([first, half], [weight, weight[:500]])
    assert shelf.part.stat().st_size == 4096 + 4000 + 2000


def test_views_of_one_address_are_not_taken_for_ties(shelf):
    square = torch.randn(3, 3, dtype=torch.complex64)
    views = [square, square.t(), square.conj(), square.view(9), square.view(torch.int64)]
    assert_same(shelf.round_trip(views), views)


def test_tensors_that_were_tied_can_fill_separate_ones(shelf):
    weight = torch.randn(400_000)
    assert_same(
        shelf.round_trip([weight, weight], [torch.zeros(400_000), torch.zeros(400_000)]), [weight] * 2
    )


def test_two_tensors_cannot_fill_one(shelf):
    live = torch.zeros(2)
    with pytest.raises(tierctl.Mismatch, match=r"value\.1 and value\.0 are one tensor here"):
        shelf.round_trip([torch.ones(2), torch.ones(2)], [live, live])


@pytest.mark.parametrize("kind", [list, collections.deque])
def test_a_history_that_grew_after_the_save_shrinks_again(shelf, kind):
    history = kind([torch.tensor(1.0)])
    shelf.save({"losses": history})
    history.append(torch.tensor(2.0))
    assert shelf.restore({"losses": history}) == {"losses": kind([1.0])}


def test_weights_that_the_checkpoint_lacks_are_an_error(shelf):
    one = torch.ones(1)
    for saved, live in [([one], [one, torch.nn.Parameter(one)]), ({0: one}, {0: one, 1: torch.ones(1)})]:
        with pytest.raises(tierctl.Mismatch, match=r"has no value\.1"):
            shelf.round_trip(saved, live)


def test_what_collects_gradients_still_does(shelf):
    weight, frozen = torch.nn.Parameter(torch.ones(2)), torch.nn.Parameter(torch.ones(2), requires_grad=False)
    saved = [weight, weight, frozen, torch.ones(2, requires_grad=True), weight * 2]
    restored = shelf.round_trip(saved)
    assert_same(restored, saved)
    assert [tensor.requires_grad for tensor in restored] == [True, True, False, True, False]
    assert restored[0] is restored[1]


def test_autograd_notices_a_restore_between_forward_and_backward(shelf):
    weight = torch.nn.Parameter(torch.ones(2))
    loss = weight.square().sum()
    shelf.round_trip(torch.zeros(2), weight)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def without_memory():
    freed = torch.zeros(6)
    views = [freed[:3], freed[3:]]
    freed.untyped_storage().resize_(0)
    return [*views, torch.zeros(3, device="meta"), torch.zeros(6, device="meta")[3:]]


@pytest.mark.parametrize("index", range(4))
def test_a_tensor_without_memory_is_neither_saved_nor_filled(shelf, index):
    with pytest.raises(tierctl.Mismatch, match="value has no memory"):
        shelf.round_trip(torch.ones(3), without_memory()[index])
    with pytest.raises(tierctl.Unsupported, match="value has no values"):
        shelf.save({"value": without_memory()[index]})


def test_each_save_reads_the_storage_that_a_parameter_has_by_then(site):
    model = torch.nn.Linear(64, 64)
    with tierctl.Checkpointer(site.policy(host={}, nvme={})) as ckpt:
        for step in range(5):
            for parameter in model.parameters():
                parameter.data = torch.full_like(parameter, step)
            ckpt.save(step, {"model": model}).wait()
    for step in range(5):
        saved = tierctl.load(site.policy_file, step)["model"]
        assert [tensor.unique().tolist() for tensor in saved.values()] == [[step], [step]]


SPARSE = {
    "coo": lambda dense: dense.to_sparse(),
    "hybrid": lambda dense: dense.to_sparse(1),
    "uncoalesced": lambda dense: torch.sparse_coo_tensor([[1, 0, 1], [2, 2, 2]], dense[0, :3], (4, 4)),
    "csr": lambda dense: dense.to_sparse_csr(),
    "csc": lambda dense: dense.to_sparse_csc(),
    "bsr": lambda dense: dense.to_sparse_bsr((2, 2)),
    "bsc": lambda dense: dense.to_sparse_bsc((2, 2)),
}


@pytest.mark.parametrize("name", SPARSE)
def test_a_sparse_tensor_keeps_its_layout(shelf, name):
    saved, live = SPARSE[name](torch.randn(4, 4).triu()), SPARSE[name](torch.eye(4))
    assert shelf.round_trip(saved, live) is live
    for restored in (live, shelf.load()["value"]):
        assert (restored.layout, restored._nnz()) == (saved.layout, saved._nnz())
        assert_same(restored.to_dense(), saved.to_dense())


def test_a_quantized_tensor_keeps_its_scales(shelf):
    values = torch.rand(4, 8)
    saved = [torch.quantize_per_tensor(values, 0.1, 1, dtype) for dtype in QUANTIZED]
    saved.append(torch.quantize_per_channel(values, torch.rand(4) + 0.1, torch.arange(4), 0, torch.qint8))
    saved += [saved[0][1:], saved[0].t()]
    for restored, expected in zip(shelf.round_trip(saved), saved, strict=True):
        assert (restored.dtype, restored.qscheme()) == (expected.dtype, expected.qscheme())
        assert_same(restored.dequantize(), expected.dequantize())


def read_only(array):
    array.flags.writeable = False
    return array


def test_arrays_keep_dtype_shape_and_values(shelf):
    arrays = [
        *(
            np.arange(6).astype(code).reshape(2, 3)
            for code in [*"?bBhHiIlLefdFD", ">i4", "M8[s]", "U3", "S2"]
        ),
        np.array([(1, [2.0, 3.0])], [("id", "i2"), ("at", "f4", (2,))]),
        np.array(2.5),
        np.empty((0, 3)),
        np.arange(12).reshape(3, 4).T,
        np.arange(9)[::-2],
        np.broadcast_to(np.arange(3), (2, 3)),
        read_only(np.arange(3)),
    ]
    restored = shelf.round_trip(arrays)
    assert_same(restored, arrays)
    assert all(array.flags.writeable for array in restored)


@pytest.mark.parametrize("size", [3, 300_000])
@pytest.mark.parametrize("step", [1, 2])
def test_an_array_that_fits_is_filled_in_place(shelf, size, step):
    live = np.zeros(size * step)[::step]
    assert shelf.round_trip(np.arange(float(size)), live) is live
    assert_same(live, np.arange(float(size)))


def test_an_array_that_does_not_fit_is_replaced(shelf):
    live = [np.zeros(0), np.zeros(3, np.int8), read_only(np.zeros(3))]
    assert_same(shelf.round_trip([np.ones(3) for _ in live], live), [np.ones(3)] * 3)


def test_an_array_that_was_saved_twice_stays_one(shelf):
    saved, live = np.ones(3), np.zeros(3)
    first, second = shelf.round_trip([saved, saved], [live, live])
    assert first is second is live and live.all()
