"""Quantizes a matrix without data: chooses its scales and zeros, and rounds each weight to the nearest code."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hf_quant_kernels import QuantizedWeight, Scheme
from hf_quant_kernels.gptq import round_block
from hf_quant_kernels.reference import GPTQ_BLOCK
from hf_quant_kernels.scales import absmax as group_absmax
from hf_quant_kernels.scales import in_groups, spread
from hf_quant_kernels.transforms import rotate

from . import range_search, scale_search
from .factors import factor_guessed
from .grid import FindGrid, Grid
from .importance import column_importance
from .recipe import Solver

# Weights solved at once. On a CPU they and their temporaries stay in the cache.
_CHUNK = {"cpu": 1 << 17}
LARGE_CHUNK = 1 << 24


def check_finite(weight: Tensor) -> None:
    if not (weight.max().isfinite() and weight.min().isfinite()):
        raise ValueError("its weights hold NaN or infinite values")


def find_grid(
    weight: Tensor,
    scheme: Scheme,
    dtype: torch.dtype,
    absmax: float | None,
    costs: Tensor | None = None,
    is_final: bool = False,
) -> Grid:
    """`costs` [K] are what GPTQ pays for each column's error. Without them, that is guessed.

    With them the search is coarse, unless the weights are final: GPTQ will hardly move them before it rounds them.
    """
    check_finite(weight)
    importance, unit = column_importance(weight) if costs is None else costs, 1.0
    if scheme.has_block_scales:
        unit = scale_search.tensor_scale(absmax or max(float(weight.max()), -float(weight.min())), scheme)
        scales = torch.cat([scale_search.block_scales(x.float(), importance, scheme, unit) for x in chunks(weight)])
    elif scheme.shared_rows != 1:
        scales = _shared_scales(weight, scheme, dtype, absmax)
    elif not scheme.number_format.is_symmetric:
        scales = torch.cat([scale_search.signed_scales(x.float(), importance, scheme) for x in chunks(weight)])
        scales = range_search.round_to_dtype(scales, torch.zeros_like(scales), scheme.qmax, dtype)[0]
    elif not scheme.is_integer:
        scales = torch.cat([_float_scales(rows.float(), importance, scheme, dtype) for rows in chunks(weight)])
    else:
        return Grid(
            *_integer_grids(weight, importance, scheme, dtype, coarse=costs is not None and not is_final), dtype
        )
    return Grid(scales, torch.full_like(scales, scheme.fixed_zero), dtype, unit)


@torch.no_grad()
def solve(
    weight: Tensor, scheme: Scheme, dtype: torch.dtype, absmax: float | None = None, find: FindGrid = find_grid
) -> QuantizedWeight:
    """`weight` [N, K], with scales in `dtype`. `absmax` lets siblings share a per-tensor scale."""
    if scheme.rotation == GPTQ_BLOCK and scheme.axis == 1 and scheme.bits < 8:
        return _solve_rotated(weight, scheme, dtype, absmax)
    weight = rotate(weight, scheme.rotation)
    grid = find(weight, scheme, dtype, absmax)
    return grid.pack(_round(weight, grid.scales, grid.zeros, scheme), scheme)


def _solve_rotated(weight: Tensor, scheme: Scheme, dtype: torch.dtype, absmax: float | None) -> QuantizedWeight:
    """Once rotated, all columns look alike, so plain rounding cannot spare the important ones. GPTQ's feedback can."""
    check_finite(weight)
    factor, width = factor_guessed(column_importance(weight), GPTQ_BLOCK), weight.shape[1]
    weight = rotate(weight, GPTQ_BLOCK)
    grid = find_grid(weight, scheme, dtype, absmax, factor.cost)
    groups = (factor.order // (scheme.group_size or width)).view(-1, GPTQ_BLOCK)
    ldl, codes, step = factor.ldl.view(-1, GPTQ_BLOCK, GPTQ_BLOCK), [], max(1, LARGE_CHUNK // 4 // width)
    for rows, scales, zeros in zip(*(x.split(step) for x in (weight, grid.scales, grid.zeros)), strict=True):
        blocks = rows.T.contiguous().view(-1, GPTQ_BLOCK, len(rows))
        scales, zeros = scales.T[groups].contiguous(), zeros.T[groups].contiguous()
        round_block(blocks, blocks.clone(), ldl, scales, zeros, scheme)
        codes.append(scheme.number_format.encode(blocks.flatten(0, 1).T))
    return grid.pack(torch.cat(codes), scheme)


HQQ = Solver("HQQ on searched ranges", solve)
RTN = Solver("round-to-nearest", solve)  # at 8 bits, the search and HQQ's steps hardly move an absmax scale
SCALE_SEARCH = Solver("round-to-nearest on searched scales", solve)


def each_matrix(solver: Callable[..., QuantizedWeight], weight: Tensor, *args: Any, **kwargs: Any) -> QuantizedWeight:
    """`solver` on a matrix [N, K], or on each of a stack of experts [E, N, K]."""
    if weight.dim() == 2:
        return solver(weight, *args, **kwargs)
    return QuantizedWeight.stack([solver(matrix, *args, **kwargs) for matrix in weight])


def round_to_nearest(weight: Tensor, scheme: Scheme) -> Tensor:
    """`weight` [..., K] after plain rounding on each group's full range: the result that any method must beat."""
    if scheme.is_trellis:
        scheme = Scheme(scheme.bits, scheme.rotation)
    groups, qmax = weight.unflatten(-1, (-1, scheme.group_size or weight.shape[-1])), scheme.qmax
    if not scheme.is_integer:
        scale = (groups.abs().amax(-1, keepdim=True) / scheme.number_format.max_value).clamp(min=1e-30)
        if (block := scheme.number_format.block_scale) and scheme.shared_rows == 1:  # no other scale refines it
            scale = block.decode(block.encode(scale))
        return scheme.number_format.nearest(groups / scale, scheme.bits).mul_(scale).flatten(-2)
    low, high = groups.amin(-1, keepdim=True).clamp(max=0), groups.amax(-1, keepdim=True).clamp(min=0)
    if scheme.zero_point == "none":
        high = torch.maximum(high, -low)
        low = -high
    scale = ((high - low) / qmax).clamp(min=1e-30)
    zero = (-low / scale).round()
    return (groups / scale).add_(zero).round_().clamp_(0, qmax).sub_(zero).mul_(scale).flatten(-2)


def chunks(matrix: Tensor) -> tuple[Tensor, ...]:
    return matrix.split(max(1, _CHUNK.get(matrix.device.type, LARGE_CHUNK) // matrix.shape[1]))


def _integer_grids(
    weight: Tensor, importance: Tensor, scheme: Scheme, dtype: torch.dtype, coarse: bool
) -> tuple[Tensor, Tensor]:
    height, width = scheme.grid(*weight.shape)
    fitted = []
    if scheme.axis == 1:
        size = weight.shape[1] // width
        importance = importance.view(width, size)
        importance = (importance / importance.amax(1, keepdim=True)).T[:, None]
        for rows in chunks(weight):
            groups = rows.reshape(-1, size).T.to(torch.float32, memory_format=torch.contiguous_format).contiguous()
            weights = importance.expand(size, len(rows), width).flatten(1)
            fitted.append(range_search.fit(groups, weights, scheme, dtype, coarse))
    else:  # a group lies within one column, so its inputs are all alike
        for part in chunks(weight.reshape(-1, height * width).T):
            groups = part.T.float().contiguous()
            fitted.append(range_search.fit(groups, torch.ones_like(groups), scheme, dtype, coarse))
    scales, zeros = (torch.cat(parts).view(height, width) for parts in zip(*fitted, strict=True))
    return scales, zeros


def _stored(scales: Tensor, dtype: torch.dtype, scheme: Scheme) -> Tensor:
    """Rounded upward, so that the absmax is not clipped, unless the largest code would then overflow `dtype`."""
    scales = scales.clamp(
        range_search.smallest_scale(dtype), torch.finfo(dtype).max / scheme.number_format.max_value * 0.99
    )
    rounded = scales.to(dtype)
    return torch.where(rounded < scales, rounded.nextafter(rounded.new_tensor(torch.inf)), rounded).float()


def _shared_scales(weight: Tensor, scheme: Scheme, dtype: torch.dtype, absmax: float | None) -> Tensor:
    found = torch.cat([group_absmax(rows, scheme.group_size) for rows in chunks(weight)]).float()
    rows = scheme.shared_rows or len(weight)
    found = F.pad(found, (0, 0, 0, -len(found) % rows)).unflatten(0, (-1, rows)).amax(1).clamp(min=absmax or 0.0)
    scales = _stored(found / scheme.number_format.max_value, dtype, scheme)
    return scales.repeat_interleave(rows, 0)[: len(weight)]


def _float_scales(rows: Tensor, importance: Tensor, scheme: Scheme, dtype: torch.dtype) -> Tensor:
    """A float's steps repeat with each doubling, so the scales worth trying lie within one."""
    number, group, width = scheme.number_format, scheme.group_size, rows.shape[1]
    unit = group_absmax(rows, group) / number.max_value
    tried, errors = torch.stack([_stored(unit * 2 ** (step / 8), dtype, scheme) for step in range(8)]), []
    wide = spread(tried, group, width)
    for scale in wide:
        error = ((number.nearest(rows / scale, scheme.bits) * scale - rows) / wide[0]).square_()
        errors.append(in_groups(error * importance, group).sum(-1) if group else (error @ importance)[:, None])
    return tried.gather(0, torch.stack(errors).argmin(0)[None])[0]


def _round(weight: Tensor, scales: Tensor, zeros: Tensor, scheme: Scheme) -> Tensor:
    codes, done = torch.empty(weight.shape, dtype=torch.uint8, device=weight.device), 0
    number, group = scheme.number_format, scheme.group_size if scheme.axis == 1 else None
    for rows in chunks(weight):
        at = torch.arange(done, done + len(rows), device=weight.device) % len(scales)
        scale, zero = spread(scales[at], group, weight.shape[1]), spread(zeros[at], group, weight.shape[1])
        values = number.nearest(torch.addcdiv(zero, rows.float(), scale), scheme.bits)
        codes[done : done + len(rows)] = number.encode(values)
        done += len(rows)
    return codes
