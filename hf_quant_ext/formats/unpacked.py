"""Weights stored one byte each, with scales for a tensor, a row or a block: compressed-tensors and `fp8` share this."""

import torch
from torch import Tensor

from hf_quant_kernels import QuantizedWeight, Scheme

from .base import FLOATS, CheckpointError, Shape, Spec, beside

_SINGLE = [(1,), (), (1, 1)]


def layout(stem: str, scales_key: str, scheme: Scheme, shape: Shape) -> dict[str, Spec]:
    *stack, rows, groups = scheme.shapes(shape)[1]
    if scheme.shared_rows is None:
        scales = _SINGLE
    else:
        scales = [(*stack, -(-rows // scheme.shared_rows), groups), *[(*stack, rows)] * (scheme.group_size is None)]
    specs = {
        stem: Spec([shape], [torch.float8_e4m3fn if scheme.number == "fp8" else torch.int8]),
        scales_key: Spec(scales, FLOATS),
    }
    if scheme.activations == "static":
        specs[beside(stem, "input_scale")] = Spec(_SINGLE, FLOATS)
    return specs


def decode(stem: str, scales_key: str, tensors: dict[str, Tensor], scheme: Scheme, shape: Shape) -> QuantizedWeight:
    codes, scales = tensors[stem].view(torch.uint8), tensors[scales_key]
    grid = scheme.shapes(shape)[1]
    if scheme.number == "int":
        codes = codes + (1 << (scheme.bits - 1))  # wraps, as two's complement needs
        if int(codes.max()) >> scheme.bits:
            raise CheckpointError(f"{stem} holds values outside {scheme.bits} bits")
    elif int((codes | 0x80).max()) == 0xFF:
        raise CheckpointError(f"{stem} holds NaN")
    if scheme.shared_rows is None:
        scales = scales.reshape(()).expand(grid)
    else:
        scales = scales.reshape(*shape[:-2], -1, grid[-1]).repeat_interleave(scheme.shared_rows, -2)[
            ..., : shape[-2], :
        ]
    weight = QuantizedWeight.from_codes(codes, scales, None, scheme)
    if scheme.activations == "static":
        return weight._replace(input_scale=tensors[beside(stem, "input_scale")].reshape(()).repeat(*shape[:-2], 1))
    return weight


def encode(stem: str, weight: QuantizedWeight) -> dict[str, Tensor]:
    codes, shared = weight.codes.view(torch.uint8)[:, : weight.in_features], weight.scheme.shared_rows
    values = codes.view(torch.float8_e4m3fn) if weight.scheme.number == "fp8" else (codes ^ 0x80).view(torch.int8)
    scales = weight.scales[::shared] if shared else weight.scales[0]
    tensors = {stem: values.contiguous(), f"{stem}_scale": scales.clone(memory_format=torch.contiguous_format)}
    if weight.input_scale is not None:
        tensors[beside(stem, "input_scale")] = weight.input_scale.clone()
    return tensors
