"""The grids of llama.cpp's block types. Their scales are float16, or in the K types a float16 times a small integer."""

import itertools

import torch
from torch import Tensor

from hf_quant_kernels import QuantizedWeight, Scheme

from .factors import HessianFactor, factor_hessian
from .gptq import GPTQ, round_columns, stacked
from .grid import Grid
from .importance import column_importance
from .solve import chunks, find_grid

BLOCK, SUPER_BLOCK = 32, 256
Q4_K, Q5_K, Q6_K = Scheme(4, 32, 1, "float"), Scheme(5, 32, 1, "float"), Scheme(6, 16, 1, "none")
# The largest integer of a K type's scales: six bits where it has minimums, and otherwise a signed byte.
SIX_BITS, SIGNED_BYTE = 63, 127
_SMALLEST_HALF = 2.0**-24
# The widest group of a super-block is left this much room to grow, by the search or as GPTQ moves its weights.
_HEADROOM = 1.04
# The integers that are tried, around those that fit a group's range.
_SCALE_STEPS, _MINIMUM_STEPS = range(-5, 6), range(-3, 4)


def nearest_unit(values: Tensor) -> Tensor:
    return values.half().float().clamp_(min=_SMALLEST_HALF)


def _ends(groups: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """A value is scale * code - minimum, and no minimum is negative."""
    return groups.amin(dim).clamp(max=0), groups.amax(dim)


def units_of(weight: Tensor, scheme: Scheme) -> Tensor:
    """[N, blocks, kinds]: the float16 factor of each block's scales, and of its minimum. Only K types have any."""
    if scheme not in (Q4_K, Q5_K, Q6_K):
        return weight.new_empty(len(weight), weight.shape[1] // BLOCK, 0, dtype=torch.float32)
    low, high = (end.float() for end in _ends(weight.unflatten(1, (-1, SUPER_BLOCK // BLOCK, BLOCK)), -1))
    if scheme == Q6_K:
        wanted = [torch.maximum(high, -low) / scheme.fixed_zero / SIGNED_BYTE]
    else:
        wanted = [(high - low) / scheme.qmax / SIX_BITS, -low / SIX_BITS]
    units = nearest_unit(torch.stack(wanted, -1).amax(2) * _HEADROOM)
    return units.repeat_interleave(SUPER_BLOCK // BLOCK, 1)


def _search_with_minimums(rows: Tensor, costs: Tensor, units: Tensor, qmax: int) -> tuple[Tensor, Tensor]:
    """Scales and zeros [N, groups]. Fitting them freely and rounding them after would lose what the fit had gained."""
    groups = rows.T.float().contiguous().unflatten(0, (-1, BLOCK))  # [groups, BLOCK, N], along which sums are quick
    weights, (scale_unit, minimum_unit) = costs.view(-1, 1, BLOCK), units.permute(2, 1, 0)[:, :, None]
    low, high = (end[:, None] for end in _ends(groups, 1))
    scale_steps, minimum_steps = (groups.new_tensor(steps) for steps in (_SCALE_STEPS, _MINIMUM_STEPS))
    fitting = ((high - low) / qmax / scale_unit).round_() - 1  # a little clipping is usually best
    scales = (fitting + scale_steps.view(-1, 1, 1, 1, 1)).clamp_(1, SIX_BITS) * scale_unit
    centred = ((scales * qmax - high - low) / 2 / minimum_unit).round_()
    zeros = (centred + minimum_steps.view(-1, 1, 1, 1)).clamp_(0, SIX_BITS) * minimum_unit / scales
    errors, exact, work = torch.empty_like(zeros), torch.empty_like(groups), torch.empty_like(groups)
    inverses = scales.reciprocal()
    for scale, minimum in itertools.product(range(len(_SCALE_STEPS)), range(len(_MINIMUM_STEPS))):
        torch.addcmul(zeros[scale, minimum], groups, inverses[scale, 0], out=exact)
        torch.round(exact, out=work).clamp_(0, qmax).sub_(exact).square_()
        torch.bmm(weights, work, out=errors[scale, minimum])
    best = errors.mul_((scales / scale_unit).square_()).flatten(0, 1).min(0, keepdim=True).indices
    scales, zeros = (tried.expand_as(errors).flatten(0, 1).gather(0, best)[0, :, 0].T for tried in (scales, zeros))
    return scales, zeros


def search(weight: Tensor, scheme: Scheme, costs: Tensor, units: Tensor) -> Grid:
    """For whole blocks [N, K] of a matrix, with their `costs` [K] and `units`. The grid is held in float32."""
    if scheme in (Q4_K, Q5_K):
        rows = chunks(weight)
        pairs = zip(rows, units.split(len(rows[0])), strict=True)
        found = [_search_with_minimums(part, costs, own, scheme.qmax) for part, own in pairs]
        scales, zeros = map(torch.cat, zip(*found, strict=True))
        return Grid(scales, zeros, torch.float32)
    if scheme != Q6_K:
        return find_grid(weight, scheme, torch.float16, None, costs, is_final=True)._replace(dtype=torch.float32)
    free = find_grid(weight, scheme, torch.float32, None, costs, is_final=True)
    integers = (free.scales.unflatten(1, (units.shape[1], -1)) / units).round_().clamp_(-SIGNED_BYTE, SIGNED_BYTE)
    return free._replace(scales=(units * torch.where(integers == 0, 1, integers)).flatten(1))


def find_ggml_grid(weight: Tensor, scheme: Scheme, dtype: torch.dtype, absmax: float | None) -> Grid:
    return search(weight, scheme, column_importance(weight), units_of(weight, scheme))


def _gptq_solve(
    weights: list[Tensor], scheme: Scheme, dtype: torch.dtype, factors: list[HessianFactor], absmax: float | None = None
) -> list[QuantizedWeight]:
    """Searches each block's grid when GPTQ gets there.

    In a group of 32, a search gains up to a tenth from a grid that suits these very values, and GPTQ moves the values.
    """
    costs = stacked([factor.cost for factor in factors])
    units = stacked([units_of(weight, scheme).transpose(0, 1) for weight in weights])
    group, matrices = scheme.group_size or BLOCK, torch.arange(len(weights), device=costs.device)[:, None]

    def refit(targets: Tensor, order: Tensor, scales: Tensor, zeros: Tensor) -> None:
        # The search takes all the matrices' blocks side by side, with their columns as they are stored.
        stored, places = order.sort()
        own_units = units[matrices[:, 0], stored[:, 0] // BLOCK].transpose(0, 1)
        grid = search(targets[matrices, places].flatten(0, 1).T, scheme, costs[matrices, stored].flatten(), own_units)
        groups = matrices, stored[:, ::group] // group
        scales[groups], zeros[groups] = (found.T.unflatten(0, (len(weights), -1)) for found in grid[:2])

    shape = scheme.grid(*weights[0].shape)
    blank = Grid(costs.new_zeros(shape), costs.new_zeros(shape), torch.float32)
    return round_columns(weights, [blank] * len(weights), scheme, factors, BLOCK, refit)


GGML_GPTQ = GPTQ._replace(prepare=lambda inputs, *_: factor_hessian(inputs, BLOCK), solve=_gptq_solve)
