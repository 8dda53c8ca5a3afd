"""The converter for sparse and quantized tensors, which stores them as several ordinary tensors."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tierctl.engine.state.flatten.converters import Converter, by_name, torch_dtype
from tierctl.tiers.format.record import is_shape

QUANTIZED = frozenset({torch.qint8, torch.quint8, torch.qint32, torch.quint4x2, torch.quint2x4})
"""The quantized dtypes. A part holds such a tensor as bytes and scales, never under its own dtype."""

_MAX_PER_BYTE = 4
_COO = str(torch.sparse_coo)
_COMPRESSED = {
    "torch.sparse_csr": (torch.sparse_csr, Tensor.crow_indices, Tensor.col_indices),
    "torch.sparse_bsr": (torch.sparse_bsr, Tensor.crow_indices, Tensor.col_indices),
    "torch.sparse_csc": (torch.sparse_csc, Tensor.ccol_indices, Tensor.row_indices),
    "torch.sparse_bsc": (torch.sparse_bsc, Tensor.ccol_indices, Tensor.row_indices),
}
"""Each compressed layout by its stored name, with the methods that return its two kinds of indices."""


def traits(tensor: Tensor) -> list[Any]:
    """Returns the layout, dtype and shape, which a live tensor must share with the saved one."""
    return [str(tensor.layout), str(tensor.dtype), list(tensor.shape)]


def resize_for_copy(live: Tensor, value: Any) -> None:
    """Resizes a compressed sparse tensor to store as many elements as `value`, which `copy_` requires."""
    if str(live.layout) in _COMPRESSED and value is not live:
        with torch.no_grad():
            live.resize_as_sparse_(value.to(live.device))


def _raw_bytes(tensor: Tensor) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def _encode(tensor: Tensor) -> dict[str, Any]:
    tensor = tensor.detach()
    if tensor.is_quantized:
        return _encode_quantized(tensor.contiguous())
    if tensor.is_sparse:
        return {"indices": tensor._indices(), "values": tensor._values(), "coalesced": tensor.is_coalesced()}
    if str(tensor.layout) not in _COMPRESSED:
        raise TypeError("nested and mkldnn tensors are not supported; save ordinary ones")
    _, compressed, plain = _COMPRESSED[str(tensor.layout)]
    return {"compressed": compressed(tensor), "indices": plain(tensor), "values": tensor.values()}


def _encode_quantized(tensor: Tensor) -> dict[str, Any]:
    start = tensor.storage_offset() * tensor.element_size()
    data = _raw_bytes(tensor)[start : start + tensor.numel() * tensor.element_size()]
    if tensor.qscheme() == torch.per_tensor_affine:
        return {"bytes": data, "scale": tensor.q_scale(), "zero_point": tensor.q_zero_point()}
    return {
        "bytes": data,
        "scales": tensor.q_per_channel_scales(),
        "zero_points": tensor.q_per_channel_zero_points(),
        "axis": tensor.q_per_channel_axis(),
    }


def _decode(parts: dict[str, Any], layout: str, dtype: str, shape: list[int]) -> Tensor:
    if layout == _COO:
        return torch.sparse_coo_tensor(
            parts["indices"], parts["values"], shape, is_coalesced=parts["coalesced"], check_invariants=True
        )
    if layout in _COMPRESSED:
        return _decode_compressed(parts, _COMPRESSED[layout][0], shape)
    return _decode_quantized(parts, torch_dtype(dtype.removeprefix("torch.")), shape)


def _decode_compressed(parts: dict[str, Any], layout: torch.layout, shape: list[int]) -> Tensor:
    """Rebuilds a compressed sparse tensor, after torch has checked its indices.

    An index out of bounds would crash a later kernel. torch's check also requires sorted rows, which scipy's
    matrices and torch's own products may lack, so the check runs on a sorted copy.
    """
    compressed, indices, values = parts["compressed"], parts["indices"], parts["values"]
    in_order = indices
    if indices.numel():
        positions = torch.arange(indices.shape[-1], device=indices.device).expand_as(indices).contiguous()
        rows = torch.searchsorted(compressed.long(), positions, right=True)
        in_order = indices.gather(-1, (rows * max(shape) + indices).argsort(-1))
    build = partial(torch.sparse_compressed_tensor, layout=layout)
    build(compressed, in_order, values, shape, check_invariants=True)
    return build(compressed, indices, values, shape, check_invariants=False)


def _decode_quantized(parts: dict[str, Any], dtype: torch.dtype, shape: list[int]) -> Tensor:
    data = parts["bytes"]
    if dtype not in QUANTIZED or not is_shape(shape) or math.prod(shape) > _MAX_PER_BYTE * data.numel():
        raise ValueError("its dtype, shape and bytes do not form a valid quantized tensor")
    options: dict[str, Any] = {"dtype": dtype, "device": data.device}
    if "axis" in parts:
        options |= {name: parts[name] for name in ("scales", "zero_points", "axis")}
        tensor = torch._empty_per_channel_affine_quantized(shape, **options)
    else:
        options |= {name: parts[name] for name in ("scale", "zero_point")}
        tensor = torch._empty_affine_quantized(shape, **options)
    _raw_bytes(tensor).zero_()
    _raw_bytes(tensor)[: len(data)].copy_(data)
    return tensor


PACKED = by_name["packed tensor"] = Converter("packed tensor", _encode, _decode, traits)
