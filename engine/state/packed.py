"""Sparse and quantized tensors, taken apart into ordinary ones and put together again."""

from typing import Any

import torch

from tierctl.engine.state.converters import Converter, by_name

_COMPRESSED = {
    "csr": (torch.sparse_csr, "crow_indices", "col_indices"),
    "bsr": (torch.sparse_bsr, "crow_indices", "col_indices"),
    "csc": (torch.sparse_csc, "ccol_indices", "row_indices"),
    "bsc": (torch.sparse_bsc, "ccol_indices", "row_indices"),
}


def _raw_bytes(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def _encode(tensor: torch.Tensor) -> list[Any]:
    tensor = tensor.detach()
    if tensor.is_quantized:
        if tensor.qscheme() == torch.per_tensor_affine:
            scaling: list[Any] = [tensor.q_scale(), tensor.q_zero_point()]
        else:
            scaling = [
                tensor.q_per_channel_scales(),
                tensor.q_per_channel_zero_points(),
                tensor.q_per_channel_axis(),
            ]
        tensor = tensor.contiguous()
        start = tensor.storage_offset() * tensor.element_size()
        data = _raw_bytes(tensor)[start : start + tensor.numel() * tensor.element_size()]
        return ["quantized", tensor.shape, tensor.dtype, scaling, data]
    if tensor.layout == torch.sparse_coo:
        return ["coo", tensor.shape, tensor._indices(), tensor._values(), tensor.is_coalesced()]
    for name, (layout, compressed, plain) in _COMPRESSED.items():
        if tensor.layout == layout:
            return [
                name,
                tensor.shape,
                getattr(tensor, compressed)(),
                getattr(tensor, plain)(),
                tensor.values(),
            ]
    raise TypeError("nested and mkldnn tensors cannot be saved; save ordinary ones")


def _decode(parts: list[Any]) -> torch.Tensor:
    kind, shape, *rest = parts
    if kind == "coo":
        return torch.sparse_coo_tensor(rest[0], rest[1], shape, is_coalesced=rest[2], check_invariants=True)
    if kind != "quantized":
        layout = _COMPRESSED[kind][0]
        return torch.sparse_compressed_tensor(
            rest[0], rest[1], rest[2], shape, layout=layout, check_invariants=True
        )
    dtype, scaling, data = rest
    where = {"dtype": dtype, "device": data.device}
    if len(scaling) == 2:
        tensor = torch._empty_affine_quantized(shape, scale=scaling[0], zero_point=scaling[1], **where)
    else:
        channels = dict(zip(("scales", "zero_points", "axis"), scaling, strict=True))
        tensor = torch._empty_per_channel_affine_quantized(shape, **channels, **where)
    _raw_bytes(tensor)[: len(data)].copy_(data)
    return tensor


PACKED = by_name["packed tensor"] = Converter("packed tensor", _encode, _decode)
