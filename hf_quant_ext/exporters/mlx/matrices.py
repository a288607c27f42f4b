"""A packed weight as MLX's tensors. Its affine mode has our bit stream, with a value of scale * code + bias."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from hf_quant_kernels import QuantizedWeight, Scheme, dequantize
from hf_quant_kernels.packing import pack

from ...algorithms.solve import each_matrix, solve
from ..base import Rounding, matrices

_GROUPS, _BITS = (128, 64, 32), (2, 3, 4, 5, 6, 8)
NEEDS = "it needs integers in groups that 32 divides, or FP4 whose scales fit without a tensor's own, with no rotation"


class Encoded(NamedTuple):
    tensors: dict[str, Tensor]
    settings: dict[str, Any] | None  # None: it had to be expanded


def _group_for(scheme: Scheme, width: int) -> int | None:
    if not scheme.is_integer or scheme.axis == 0 or scheme.transforms_inputs:
        return None
    return next((size for size in _GROUPS if (scheme.group_size or width) % size == 0), None)


def always_holds(scheme: Scheme, width: int) -> bool:
    """Whatever the values. Those of a scheme with a scale for the whole tensor may not fit."""
    is_fp4 = scheme.has_block_scales and scheme.shared_rows == 1 and not scheme.transforms_inputs
    return is_fp4 or _group_for(scheme, width) is not None


def _whole_block_scales(weight: QuantizedWeight) -> Tensor | None:
    """For FP4. A linear layer of MLX's has no float scale, so that must fold into the one-byte scales exactly."""
    block = weight.scheme.number_format.block_scale
    if block is None or weight.scheme.transforms_inputs or weight.in_features % _GROUPS[-1]:
        return None
    codes = block.encode(scales := weight.group_scales())
    is_blank = ~(weight.plain_codes() & 7).unflatten(-1, (-1, block.group_size)).any(-1).bool()
    return codes if ((block.decode(codes) == scales) | is_blank).all() else None


def holds(weight: QuantizedWeight) -> bool:
    return _group_for(weight.scheme, weight.in_features) is not None or _whole_block_scales(weight) is not None


def encode(name: str, weight: QuantizedWeight, dtype: torch.dtype, rounding: Rounding) -> Encoded:
    """What it does not hold is rounded to 8 bits."""
    if (block_scales := _whole_block_scales(weight)) is not None:
        settings = {"group_size": weight.scheme.group_size, "bits": 4, "mode": weight.scheme.number}
        return Encoded({"weight": weight.codes.view(torch.uint32), "scales": block_scales}, settings)
    source, group = weight, _group_for(weight.scheme, weight.in_features)
    if group is None and weight.in_features % _GROUPS[-1]:
        dense = dequantize(weight, torch.float32)
        rounding.add(name, dense, dense.to(dtype).float())
        return Encoded({"weight": dense.to(dtype)}, None)
    if group is None:
        group = _GROUPS[-1]
        weight = each_matrix(solve, dequantize(weight, torch.float32), Scheme(8, group, 1, "none"), dtype)
    repeats = weight.in_features // group // weight.scales.shape[-1]
    bits = next(bits for bits in _BITS if bits >= weight.scheme.bits)
    scales, zeros = (part.float().repeat_interleave(repeats, -1) for part in (weight.scales, weight.plain_zeros()))
    scales, biases = scales.to(dtype), (-zeros * scales).to(dtype)
    grids = zip(*(part.view(-1, *part.shape[-2:], 1).float() for part in (scales, biases)), strict=True)
    for before, matrix, (scale, bias) in zip(matrices(source), matrices(weight), grids, strict=True):
        after = (matrix.plain_codes().unflatten(-1, (-1, group)).double() * scale + bias).flatten(-2)
        rounding.add(name, dequantize(before, torch.float32), after.float())
    codes = weight.codes if bits == weight.scheme.bits else pack(weight.plain_codes(), bits)
    tensors = {"weight": codes.view(torch.uint32), "scales": scales, "biases": biases}
    return Encoded(tensors, {"group_size": group, "bits": bits, "mode": "affine"})
