"""Weights stored one byte each, with scales for a tensor, a row or a block: compressed-tensors and `fp8` share this."""

import torch
from torch import Tensor

from hf_quant_kernels import QuantizedWeight, Scheme

from .base import FLOATS, SINGLE, CheckpointError, Shape, Spec, sibling_key


def _dtype(scheme: Scheme) -> torch.dtype:
    assert scheme.number_format.dtype is not None
    return scheme.number_format.dtype


def layout(weight_key: str, scales_key: str, scheme: Scheme, shape: Shape) -> dict[str, Spec]:
    *stack, rows, groups = scheme.shapes(shape)["scales"]
    if scheme.shared_rows is None:
        scales = SINGLE
    else:
        full = (*stack, -(-rows // scheme.shared_rows), groups)
        scales = [full] if scheme.group_size else [full, (*stack, rows)]
    specs = {weight_key: Spec([shape], [_dtype(scheme)]), scales_key: Spec(scales, FLOATS)}
    if scheme.activations == "static":
        specs[sibling_key(weight_key, "input_scale")] = Spec(SINGLE, FLOATS)
    return specs


def decode(
    weight_key: str, scales_key: str, tensors: dict[str, Tensor], scheme: Scheme, shape: Shape
) -> QuantizedWeight:
    codes, scales = tensors[weight_key].view(torch.uint8), tensors[scales_key]
    grid = scheme.shapes(shape)["scales"]
    if scheme.is_integer:
        codes = codes + scheme.fixed_zero  # wraps, as two's complement needs
        if int(codes.max()) >> scheme.bits:
            raise CheckpointError(f"{weight_key} holds values outside {scheme.bits} bits")
    elif int((codes | 0x80).max()) == 0xFF:
        raise CheckpointError(f"{weight_key} holds NaN")
    if scheme.shared_rows is None:
        scales = scales.reshape(()).expand(grid)
    else:
        scales = scales.reshape(*shape[:-2], -1, grid[-1]).repeat_interleave(scheme.shared_rows, -2)
        scales = scales[..., : shape[-2], :]
    weight = QuantizedWeight.from_codes(codes, scales, None, scheme)
    if scheme.activations == "static":
        return weight.replace(
            input_scale=tensors[sibling_key(weight_key, "input_scale")].reshape(()).repeat(*shape[:-2], 1)
        )
    return weight


def encode(weight_key: str, weight: QuantizedWeight) -> dict[str, Tensor]:
    codes, shared = weight.codes.view(torch.uint8)[:, : weight.in_features], weight.scheme.shared_rows
    values = (codes ^ weight.scheme.fixed_zero if weight.scheme.is_integer else codes).view(_dtype(weight.scheme))
    scales = weight.scales[::shared] if shared else weight.scales[0]
    tensors = {
        weight_key: values.contiguous(),
        f"{weight_key}_scale": scales.clone(memory_format=torch.contiguous_format),
    }
    if weight.input_scale is not None:
        tensors[sibling_key(weight_key, "input_scale")] = weight.input_scale.clone()
    return tensors
