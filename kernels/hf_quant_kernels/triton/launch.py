"""Launches the kernels of a plan. Nothing here waits for the device, or tunes."""

import functools
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from triton import cdiv

from ..operands import paired
from ..weight import QuantizedWeight
from . import eight_bit, kernels, plans
from .plans import Case, Plan
from .tuned import plan_for

# The most weights that are expanded at once.
_SLAB = 1 << 26
# Up to this many (token, expert) pairs, few share an expert, and sorting them costs more than it saves.
_UNSORTED_PAIRS = 16

_ZEROS = {"none": 0, "int": 1, "float": 2}
_FP8_CODES = 3


def case_of(x: Tensor, weight: QuantizedWeight, rows: int) -> Case:
    return Case(
        weight.shape[-2], weight.in_features, weight.scheme, x.dtype, plans.bucket(rows), _rounds_inputs(weight)
    )


def linear(x: Tensor, weight: QuantizedWeight, bias: Tensor | None, plan: Plan | None = None) -> Tensor:
    m, n = len(x), weight.shape[0]
    plan = plan or plan_for(case_of(x, weight, m), x.device)
    if m and plan.kernel == "expand":
        return _expand_and_multiply(x, weight, bias, plan)
    out = x.new_empty(m, n)
    if m:
        {"gemv": _gemv, "gemm": _gemm, "eight_bit": _eight_bit}[plan.kernel](x, weight, bias, None, out, plan)
    return out


def experts(x: Tensor, weight: QuantizedWeight, ids: Tensor) -> Tensor:
    count, n, _ = weight.shape
    out = x.new_zeros(*ids.shape, n)
    if not ids.numel():
        return out
    plan = plans.tiled(case_of(x, weight, cdiv(ids.numel(), count)), programs=1)
    if plan.kernel == "eight_bit":
        _eight_bit(x, weight, None, ids, out, plan)
    elif ids.numel() > _UNSORTED_PAIRS:
        _gemm(x, weight, None, ids, out, plan)
    else:
        _gemv(x, weight, None, ids, out, plans.GEMV)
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
    kernel: Any, grid: tuple[int, ...], operands: tuple[Any, ...], weight: QuantizedWeight, plan: Plan, **more: int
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
        SPAN=math.gcd(group, plan.bk),
        ZEROS=_FP8_CODES if scheme.number == "fp8" else _ZEROS[scheme.zero_point],
        BN=plan.bn,
        BK=plan.bk,
        num_warps=plan.warps,
        num_stages=plan.stages,
        **more,
    )


def _gemv(x: Tensor, weight: QuantizedWeight, bias: Tensor | None, ids: Tensor | None, out: Tensor, plan: Plan) -> None:
    slots, count = (1, 1) if ids is None else (ids.shape[1], weight.shape[0])
    grid = (cdiv(out.shape[-1], plan.bn), len(x) * slots)
    _launch(kernels.gemv, grid, (x, bias, ids, out, slots, count), weight, plan)


def _gemm(x: Tensor, weight: QuantizedWeight, bias: Tensor | None, ids: Tensor | None, out: Tensor, plan: Plan) -> None:
    n, split = out.shape[-1], plan.split
    m, slots = (len(x), 1) if ids is None else (ids.numel(), ids.shape[1])
    order, routes = (None, None) if ids is None else route(ids, weight.shape[0], plan.bm)
    parts = out if split == 1 else x.new_empty(split, m, n, dtype=torch.float32)
    grid = (cdiv(m, plan.bm) if routes is None else len(routes), cdiv(n, plan.bn), split)
    operands = (x, bias if split == 1 else None, order, routes, parts, m, slots)
    _launch(kernels.gemm, grid, operands, weight, plan, BM=plan.bm, SPLIT=split, UNROLL=plan.unroll)
    if split > 1:
        kernels.add_parts[cdiv(n, 512), m](parts, bias, out, m, n, SPLIT=split, BN=512)


def _expand_and_multiply(x: Tensor, weight: QuantizedWeight, bias: Tensor | None, plan: Plan) -> Tensor:
    n, k = weight.shape
    outputs, height = [], max(16, _SLAB // k // 16 * 16)
    for first in range(0, n, height):
        end = min(first + height, n)
        dense = x.new_empty(end - first, k)
        _launch(kernels.expand, (cdiv(end - first, plan.bn), cdiv(k, plan.bk)), (dense, first, end), weight, plan)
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


def _eight_bit(
    x: Tensor, weight: QuantizedWeight, bias: Tensor | None, ids: Tensor | None, out: Tensor, plan: Plan
) -> None:
    n, k = weight.shape[-2:]
    x, ids = paired(x, weight, ids)
    m, count, slots = (len(x), 1, 1) if ids is None else (ids.numel(), weight.shape[0], ids.shape[1])
    fp8, group = weight.scheme.number == "fp8", min(weight.scheme.group_size or k, k)
    rounded = torch.empty_like(x, dtype=torch.float8_e4m3fn if fp8 else torch.int8)
    x_scales = x.new_empty(len(x), cdiv(k, group), dtype=torch.float32)
    layout = {"K": k, "GROUP": group, "FP8": fp8}
    named = None if weight.input_scale is None else ids
    eight_bit.round_inputs[x_scales.shape](
        x, weight.input_scale, named, rounded, x_scales, count, **layout, BK=128 if group <= 128 else 1024
    )
    order, routes = (None, None) if ids is None else route(ids, count, plan.bm)
    operands = (
        rounded,
        x_scales,
        bias,
        order,
        routes,
        out,
        m,
        slots,
        weight.codes.view(rounded.dtype),
        weight.scales,
        n,
    )
    eight_bit.gemm[cdiv(m, plan.bm) if routes is None else len(routes), cdiv(n, plan.bn)](
        *operands, **layout, BM=plan.bm, BN=plan.bn, BK=plan.bk, num_warps=plan.warps, num_stages=plan.stages
    )
