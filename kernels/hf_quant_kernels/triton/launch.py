"""Picks a kernel and its tiles by the number of input rows. Nothing here waits for the device, or tunes."""

import functools
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from triton import cdiv

from ..weight import QuantizedWeight
from . import eight_bit, kernels

# Past this many rows the weight is reused so often that expanding it for the vendor's matmul wins.
_FUSED_ROWS = 256
# The most weights that are expanded at once.
_SLAB = 1 << 26
# K is split until about two programs run on each multiprocessor of a large GPU.
_PROGRAMS = 256
# Up to this many (token, expert) pairs, few share an expert, and sorting them costs more than it saves.
_UNSORTED_PAIRS = 16

_ZEROS = {"none": 0, "int": 1, "float": 2}
_FP8_CODES = 3


def linear(x: Tensor, weight: QuantizedWeight, bias: Tensor | None) -> Tensor:
    m, n = len(x), weight.shape[0]
    if _rounds_inputs(weight):
        return _eight_bit(x, weight, bias, None, x.new_empty(m, n))
    if m > _FUSED_ROWS:
        return _expand_and_multiply(x, weight, bias)
    out = x.new_empty(m, n)
    if m == 1:
        _gemv(x, weight, bias, None, out)
    elif m:
        _split_gemm(x, weight, bias, out)
    return out


def experts(x: Tensor, weight: QuantizedWeight, ids: Tensor) -> Tensor:
    count, n, _ = weight.shape
    out = x.new_zeros(*ids.shape, n)
    if _rounds_inputs(weight):
        return _eight_bit(x, weight, None, ids, out)
    if ids.numel() > _UNSORTED_PAIRS:
        tiles = _gemm_tiles(cdiv(ids.numel(), count), x.dtype, weight)
        order, plan = route(ids, count, tiles["BM"])
        grid = (len(plan), cdiv(n, tiles["BN"]), 1)
        _launch(kernels.gemm, grid, (x, None, order, plan, out, ids.numel(), ids.shape[1]), weight, SPLIT=1, **tiles)
    elif ids.numel():
        _gemv(x, weight, None, ids, out)
    return out


def route(ids: Tensor, count: int, tile: int) -> tuple[Tensor, Tensor]:
    """Pairs sorted by expert, and each tile's (expert, first, end). Spare tiles are empty, so no size is read back."""
    ranked, order = ids.flatten().sort(stable=True)
    bounds = torch.searchsorted(ranked, torch.arange(count + 1, device=ids.device))
    sizes = (bounds.diff() + tile - 1) // tile
    ends = sizes.cumsum(0)
    number = torch.arange(min(len(order), len(order) // tile + count), device=ids.device)
    expert = torch.searchsorted(ends, number, right=True).clamp(max=count - 1)
    first = bounds[expert] + (number - (ends - sizes)[expert]) * tile
    return order, torch.stack([expert, first, bounds[expert + 1]], 1)


def _launch(
    kernel: Any, grid: tuple[int, ...], operands: tuple[Any, ...], weight: QuantizedWeight, **tiles: int
) -> None:
    scheme, k = weight.scheme, weight.in_features
    group = (scheme.group_size or k) if scheme.axis == 1 else 1
    kernel[grid](
        *operands,
        weight.codes,
        weight.scales,
        weight.zeros,
        weight.shape[-2],
        weight.scales.shape[-2],
        K=k,
        BITS=scheme.bits,
        GROUP=group,
        SPAN=math.gcd(group, tiles["BK"]),
        ZEROS=_FP8_CODES if scheme.number == "fp8" else _ZEROS[scheme.zero_point],
        **tiles,
    )


def _gemv(x: Tensor, weight: QuantizedWeight, bias: Tensor | None, ids: Tensor | None, out: Tensor) -> None:
    slots, count = (1, 1) if ids is None else (ids.shape[1], weight.shape[0])
    grid = (cdiv(out.shape[-1], 8), len(x) * slots)
    _launch(kernels.gemv, grid, (x, bias, ids, out, slots, count), weight, BN=8, BK=512, num_warps=4)


def _gemm_tiles(m: int, dtype: torch.dtype, weight: QuantizedWeight) -> dict[str, int]:
    # Float32, axis 0 and straddling codes each need more registers for a weight.
    light = dtype != torch.float32 and weight.scheme.axis == 1 and 32 % weight.scheme.bits == 0
    if m <= 16:
        return {"BM": 16, "BN": 64, "BK": 128 if light else 32, "num_warps": 4, "num_stages": 3}
    if m <= 64 or not light:
        return {"BM": 32, "BN": 64, "BK": 64 if light else 32, "num_warps": 4, "num_stages": 3}
    return {"BM": 128, "BN": 128, "BK": 64, "num_warps": 8, "num_stages": 3}


def _split_gemm(x: Tensor, weight: QuantizedWeight, bias: Tensor | None, out: Tensor) -> None:
    m, n = out.shape
    tiles = _gemm_tiles(m, x.dtype, weight)
    grid = (cdiv(m, tiles["BM"]), cdiv(n, tiles["BN"]))
    split = 1
    while (
        split < 8 and split * math.prod(grid) < _PROGRAMS and cdiv(weight.in_features, tiles["BK"]) % (2 * split) == 0
    ):
        split *= 2
    if split == 1:
        _launch(kernels.gemm, (*grid, 1), (x, bias, None, None, out, m, 1), weight, SPLIT=1, **tiles)
        return
    parts = x.new_empty(split, m, n, dtype=torch.float32)
    _launch(kernels.gemm, (*grid, split), (x, None, None, None, parts, m, 1), weight, SPLIT=split, **tiles)
    kernels.add_parts[cdiv(n, 512), m](parts, bias, out, m, n, SPLIT=split, BN=512)


def _expand_and_multiply(x: Tensor, weight: QuantizedWeight, bias: Tensor | None) -> Tensor:
    n, k = weight.shape
    outputs, height = [], max(16, _SLAB // k // 16 * 16)
    for first in range(0, n, height):
        end = min(first + height, n)
        dense = x.new_empty(end - first, k)
        _launch(kernels.expand, (cdiv(end - first, 16), cdiv(k, 256)), (dense, first, end), weight, BN=16, BK=256)
        outputs.append(F.linear(x, dense, None if bias is None else bias[first:end]).to(x.dtype))
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs, 1)


@functools.cache
def has_fp8_units(device: torch.device) -> bool:
    """Whether the device multiplies e4m3 values. AMD's first FP8 units use another encoding."""
    if device.type != "cuda":
        return True  # the interpreter
    return torch.version.hip is None and torch.cuda.get_device_capability(device) >= (8, 9)


def _rounds_inputs(weight: QuantizedWeight) -> bool:
    scheme = weight.scheme
    if scheme.number == "fp8" and ((scheme.group_size or 0) % 32 or not has_fp8_units(weight.codes.device)):
        return False  # weight-only, which is a little more accurate
    return scheme.activations is not None


def _eight_bit(x: Tensor, weight: QuantizedWeight, bias: Tensor | None, ids: Tensor | None, out: Tensor) -> Tensor:
    n, k = weight.shape[-2:]
    m, count, slots = (len(x), 1, 1) if ids is None else (ids.numel(), weight.shape[0], ids.shape[1])
    if not m:
        return out
    if ids is not None and weight.input_scale is not None:
        x, slots = x.repeat_interleave(slots, 0), 1  # each expert rounds with its own scale
    fp8, group = weight.scheme.number == "fp8", min(weight.scheme.group_size or k, k)
    rounded = torch.empty_like(x, dtype=torch.float8_e4m3fn if fp8 else torch.int8)
    x_scales = x.new_empty(len(x), cdiv(k, group), dtype=torch.float32)
    layout = {"K": k, "GROUP": group, "FP8": fp8}
    named = None if weight.input_scale is None else ids
    eight_bit.round_inputs[x_scales.shape](
        x, weight.input_scale, named, rounded, x_scales, count, **layout, BK=128 if group <= 128 else 1024
    )
    each = cdiv(m, count)
    bm, bn, warps = (16, 64, 4) if each <= 16 else (64, 64, 4) if each <= 128 else (128, 128, 8)
    order, plan = (None, None) if ids is None else route(ids, count, bm)
    operands = (rounded, x_scales, bias, order, plan, out, m, slots, weight.codes.view(rounded.dtype), weight.scales, n)
    eight_bit.gemm[cdiv(m, bm) if plan is None else len(plan), cdiv(n, bn)](
        *operands, **layout, BM=bm, BN=bn, BK=128 if group == k else math.gcd(group, 128), num_warps=warps, num_stages=3
    )
    return out
