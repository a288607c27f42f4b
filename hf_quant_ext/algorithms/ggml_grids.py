"""The grids of llama.cpp's block types. Their scales are float16, or in a super-block a float16 times an integer."""

from typing import NamedTuple

import torch
from torch import Tensor

from hf_quant_kernels import QuantizedWeight, Scheme
from hf_quant_kernels.grid_errors import grid_errors

from .factors import HessianFactor, factor_hessian
from .ggml_types import BLOCK, IQ4_XS, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, SMALLEST_HALF, SUPER_BLOCK, GgmlType, type_with
from .gptq import GPTQ, round_columns, stacked
from .grid import Grid
from .importance import column_importance
from .solve import chunks, find_grid


class _Search(NamedTuple):
    # The largest multiple gives a super-block's widest group this share of its range. GPTQ may yet widen it.
    reach: float
    # The multiples that are tried, as steps from those that just cover a group.
    scale_steps: range
    minimum_steps: range = range(0)


_SEARCHES = {
    Q2_K: _Search(1.05, range(-5, 2), range(-2, 3)),
    Q3_K: _Search(1.2, range(-4, 8)),
    IQ4_XS: _Search(1.04, range(-2, 7)),
    Q4_K: _Search(1.04, range(-6, 5), range(-3, 4)),
    Q5_K: _Search(1.04, range(-6, 5), range(-3, 4)),
    Q6_K: _Search(1.04, range(-2, 14)),
}


def nearest_unit(values: Tensor) -> Tensor:
    return values.half().float().clamp_(min=SMALLEST_HALF)


def _covering(groups: Tensor, dim: int, scheme: Scheme) -> list[Tensor]:
    """The scale that just covers each group, and its minimum if the scheme has any. No minimum is negative."""
    low, high = groups.amin(dim).float().clamp(max=0), groups.amax(dim).float()
    if scheme.zero_point == "none":
        return [torch.maximum(high, -low) / (scheme.fixed_zero or scheme.number_format.max_value)]
    return [(high - low) / scheme.qmax, -low]


def units_of(weight: Tensor, kind: GgmlType) -> Tensor:
    """[N, blocks, kinds]: the float16 factor of each block's scales, and of its minimums. Only in super-blocks."""
    if not kind.largest_multiple:
        return weight.new_empty(len(weight), weight.shape[1] // BLOCK, 0, dtype=torch.float32)
    groups = weight.unflatten(1, (weight.shape[1] // SUPER_BLOCK, -1, kind.scheme.group_size or BLOCK))
    widest = torch.stack(_covering(groups, -1, kind.scheme), -1).amax(2)
    units = nearest_unit(widest * (_SEARCHES[kind].reach / kind.largest_multiple))
    return units.repeat_interleave(SUPER_BLOCK // BLOCK, 1)


def _candidates(groups: Tensor, units: Tensor, kind: GgmlType) -> tuple[Tensor, Tensor]:
    """Scales and zeros [grids, groups, N]."""
    scheme, search = kind.scheme, _SEARCHES[kind]
    covering, *minimums = _covering(groups, 1, scheme)
    scale_steps, minimum_steps = (
        groups.new_tensor(x).view(-1, 1, 1) for x in (search.scale_steps, search.minimum_steps)
    )
    scales = ((covering / units[0]).round_() + scale_steps).clamp_(1, kind.largest_multiple).mul_(units[0])
    if not minimums:  # the codes are lopsided, so a negative scale gives another grid
        scales = torch.cat([scales, -scales])
        return scales, torch.full_like(scales, scheme.fixed_zero)
    centred = ((minimums[0] + (scales - covering) * (scheme.qmax / 2)) / units[1]).round_()
    zeros = (centred + minimum_steps[..., None]).clamp_(0, kind.largest_multiple).mul_(units[1] / scales)
    return scales.repeat(len(minimum_steps), 1, 1), zeros.flatten(0, 1)


def _search_multiples(rows: Tensor, costs: Tensor, units: Tensor, kind: GgmlType) -> tuple[Tensor, Tensor]:
    """Scales and zeros [N, groups]. Fitting them freely and rounding them after would lose what the fit had gained."""
    size = kind.scheme.group_size or BLOCK
    groups = rows.T.float().contiguous().unflatten(0, (-1, size))  # [groups, size, N], along which sums are quick
    units = units.permute(2, 1, 0).repeat_interleave(BLOCK // size, 1)
    scales, zeros = _candidates(groups, units, kind)
    errors = grid_errors(groups, costs.view(-1, size), scales, zeros, kind.scheme)
    best = errors.mul_((scales / units[0]).square_()).min(0, keepdim=True).indices
    return scales.gather(0, best)[0].T, zeros.gather(0, best)[0].T


def search(weight: Tensor, kind: GgmlType, costs: Tensor, units: Tensor) -> Grid:
    """For whole blocks [N, K] of a matrix, with their `costs` [K] and `units`. The grid is held in float32."""
    if kind.largest_multiple:
        rows = chunks(weight)
        pairs = zip(rows, units.split(len(rows[0])), strict=True)
        found = [_search_multiples(part, costs, own, kind) for part, own in pairs]
        scales, zeros = map(torch.cat, zip(*found, strict=True))
        return Grid(scales, zeros, torch.float32)
    scales, zeros, *_ = find_grid(weight, kind.scheme, torch.float16, None, costs, is_final=True)
    if kind.scheme.zero_point == "float":  # the block holds their product
        zeros = (scales * zeros).half().float() / scales
    return Grid(scales, zeros, torch.float32)


def find_ggml_grid(weight: Tensor, scheme: Scheme, dtype: torch.dtype, absmax: float | None) -> Grid:
    kind = type_with(scheme, weight.shape[1])
    return search(weight, kind, column_importance(weight), units_of(weight, kind))


def _gptq_solve(
    weights: list[Tensor], scheme: Scheme, dtype: torch.dtype, factors: list[HessianFactor], absmax: float | None = None
) -> list[QuantizedWeight]:
    """Searches each block's grid when GPTQ gets there.

    In a group of 32, a search gains up to a tenth from a grid that suits these very values, and GPTQ moves the values.
    """
    kind, costs = type_with(scheme, weights[0].shape[1]), stacked([factor.cost for factor in factors])
    units = stacked([units_of(weight, kind).transpose(0, 1) for weight in weights])
    group, matrices = scheme.group_size or BLOCK, torch.arange(len(weights), device=costs.device)[:, None]

    def refit(targets: Tensor, order: Tensor, scales: Tensor, zeros: Tensor) -> None:
        # The search takes all the matrices' blocks side by side, with their columns as they are stored.
        stored, places = order.sort()
        own_units = units[matrices[:, 0], stored[:, 0] // BLOCK].transpose(0, 1)
        grid = search(targets[matrices, places].flatten(0, 1).T, kind, costs[matrices, stored].flatten(), own_units)
        groups = matrices, stored[:, ::group] // group
        scales[groups], zeros[groups] = (found.T.unflatten(0, (len(weights), -1)) for found in grid[:2])

    shape = scheme.grid(*weights[0].shape)
    blank = Grid(costs.new_zeros(shape), costs.new_zeros(shape), torch.float32)
    return round_columns(weights, [blank] * len(weights), scheme, factors, BLOCK, refit)


GGML_GPTQ = GPTQ._replace(prepare=lambda inputs, *_: factor_hessian(inputs, BLOCK), solve=_gptq_solve)
