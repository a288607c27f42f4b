"""Quantizes one matrix under any scheme, with or without statistics of its inputs."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hf_quant_kernels import QuantizedWeight, Scheme
from hf_quant_kernels.eight_bit import PEAK, nearest, peaks, spread
from hf_quant_kernels.gptq import nearest_codes

from . import grids
from .feedback import Feedback, round_columns
from .importance import column_importance

# Weights solved at once. On a CPU they and their temporaries stay in the cache.
_CHUNK = {"cpu": 1 << 17}
_LARGE_CHUNK = 1 << 24


def check_finite(weight: Tensor) -> None:
    if not (weight.max().isfinite() and weight.min().isfinite()):
        raise ValueError("its weights hold NaN or infinite values")


@torch.no_grad()
def solve(
    weight: Tensor, scheme: Scheme, dtype: torch.dtype, feedback: Feedback | None = None, peak: float | None = None
) -> QuantizedWeight:
    """`weight` [N, K], with scales in `dtype`. `peak` lets siblings share a per-tensor scale."""
    if feedback is not None and scheme.axis == 1:
        return solve_together([weight], scheme, dtype, [feedback], peak)[0]
    scales, zeros = _scales_and_zeros(weight, scheme, dtype, feedback, peak)
    return QuantizedWeight.from_codes(_round(weight, scales, zeros, scheme), scales.to(dtype), zeros, scheme)


@torch.no_grad()
def solve_together(
    weights: list[Tensor], scheme: Scheme, dtype: torch.dtype, feedbacks: list[Feedback], peak: float | None = None
) -> list[QuantizedWeight]:
    """GPTQ on matrices of one shape, such as experts, in one pass over the columns."""
    found = [_scales_and_zeros(w, scheme, dtype, known, peak) for w, known in zip(weights, feedbacks, strict=True)]
    codes = round_columns(weights, found, scheme.group_size or weights[0].shape[1], feedbacks, _top(scheme))
    return [
        QuantizedWeight.from_codes(_as_bytes(plain, scheme), scales.to(dtype), zeros, scheme)
        for plain, (scales, zeros) in zip(codes, found, strict=True)
    ]


def _scales_and_zeros(
    weight: Tensor, scheme: Scheme, dtype: torch.dtype, feedback: Feedback | None, peak: float | None
) -> tuple[Tensor, Tensor]:
    check_finite(weight)
    importance = column_importance(weight) if feedback is None else feedback.cost
    if scheme.shared_rows != 1:
        scales = _shared_scales(weight, scheme, dtype, peak)
        return scales, torch.full_like(scales, 0 if scheme.number == "fp8" else 128)
    if scheme.number == "fp8":
        scales = torch.cat([_fp8_scales(rows.float(), importance, dtype) for rows in _chunks(weight)])
        return scales, torch.zeros_like(scales)
    return _grids(weight, importance, scheme, dtype, coarse=feedback is not None)


def each_matrix(solver: Callable[..., QuantizedWeight], weight: Tensor, *args: Any, **kwargs: Any) -> QuantizedWeight:
    """`solver` on a matrix, or on each matrix of a stack of experts."""
    if weight.dim() == 2:
        return solver(weight, *args, **kwargs)
    return QuantizedWeight.stack([solver(matrix, *args, **kwargs) for matrix in weight])


def round_to_nearest(weight: Tensor, scheme: Scheme) -> Tensor:
    """The values that plain rounding on each group's full range gives: the result that any method must beat."""
    groups, top = weight.unflatten(-1, (-1, scheme.group_size or weight.shape[-1])), (1 << scheme.bits) - 1
    low, high = groups.amin(-1, keepdim=True).clamp(max=0), groups.amax(-1, keepdim=True).clamp(min=0)
    if scheme.zero_point == "none":
        high = torch.maximum(high, -low)
        low = -high
    scale = ((high - low) / top).clamp(min=1e-30)
    zero = (-low / scale).round()
    return (groups / scale).add_(zero).round_().clamp_(0, top).sub_(zero).mul_(scale).flatten(-2)


def _chunks(matrix: Tensor) -> tuple[Tensor, ...]:
    return matrix.split(max(1, _CHUNK.get(matrix.device.type, _LARGE_CHUNK) // matrix.shape[1]))


def _grids(
    weight: Tensor, importance: Tensor, scheme: Scheme, dtype: torch.dtype, coarse: bool
) -> tuple[Tensor, Tensor]:
    height, width = scheme.grid(*weight.shape)
    fitted = []
    if scheme.axis == 1:
        size = weight.shape[1] // width
        importance = importance.view(width, size)
        importance = (importance / importance.amax(1, keepdim=True)).T[:, None]
        for rows in _chunks(weight):
            groups = rows.reshape(-1, size).T.to(torch.float32, memory_format=torch.contiguous_format).contiguous()
            weights = importance.expand(size, len(rows), width).flatten(1)
            fitted.append(grids.fit(groups, weights, scheme, dtype, coarse))
    else:  # a group lies within one column, so its inputs are all alike
        for part in _chunks(weight.reshape(-1, height * width).T):
            groups = part.T.float().contiguous()
            fitted.append(grids.fit(groups, torch.ones_like(groups), scheme, dtype, coarse))
    scales, zeros = (torch.cat(parts).view(height, width) for parts in zip(*fitted, strict=True))
    return scales, zeros


def _stored(scales: Tensor, dtype: torch.dtype, number: str) -> Tensor:
    """Rounded upward, so that the peak is not clipped, unless the largest code would then overflow `dtype`."""
    scales = scales.clamp(grids.smallest_scale(dtype), torch.finfo(dtype).max / PEAK[number] * 0.99)
    rounded = scales.to(dtype)
    return torch.where(rounded < scales, rounded.nextafter(rounded.new_tensor(torch.inf)), rounded).float()


def _shared_scales(weight: Tensor, scheme: Scheme, dtype: torch.dtype, peak: float | None) -> Tensor:
    found = torch.cat([peaks(rows, scheme.group_size) for rows in _chunks(weight)]).float()
    rows = scheme.shared_rows or len(weight)
    found = F.pad(found, (0, 0, 0, -len(found) % rows)).unflatten(0, (-1, rows)).amax(1).clamp(min=peak or 0.0)
    return _stored(found / PEAK[scheme.number], dtype, scheme.number).repeat_interleave(rows, 0)[: len(weight)]


def _fp8_scales(rows: Tensor, importance: Tensor, dtype: torch.dtype) -> Tensor:
    """FP8's steps repeat with each doubling, so the scales worth trying lie within one."""
    unit = peaks(rows, None) / PEAK["fp8"]
    scales = torch.stack([_stored(unit * 2 ** (step / 8), dtype, "fp8") for step in range(8)])
    errors = [((nearest(rows / scale, "fp8") * scale - rows) / scales[0]).square_() @ importance for scale in scales]
    return scales.gather(0, torch.stack(errors).argmin(0)[None, :, None])[0]


def _top(scheme: Scheme) -> int | None:
    return None if scheme.number == "fp8" else (1 << scheme.bits) - 1


def _as_bytes(codes: Tensor, scheme: Scheme) -> Tensor:
    return codes.to(torch.float8_e4m3fn).view(torch.uint8) if scheme.number == "fp8" else codes.to(torch.uint8)


def _round(weight: Tensor, scales: Tensor, zeros: Tensor, scheme: Scheme) -> Tensor:
    codes, done = torch.empty(weight.shape, dtype=torch.uint8, device=weight.device), 0
    for rows in _chunks(weight):
        at = torch.arange(done, done + len(rows), device=weight.device) % len(scales)
        group = scheme.group_size if scheme.axis == 1 else None
        scale, zero = spread(scales[at], group, weight.shape[1]), spread(zeros[at], group, weight.shape[1])
        plain = nearest_codes(torch.addcdiv(zero, rows.float(), scale), _top(scheme))
        codes[done : done + len(rows)] = _as_bytes(plain, scheme)
        done += len(rows)
    return codes
