"""GPTQ, in LDL form: rounds one column at a time, and lets the columns still to come make up for its error."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from hf_quant_kernels import QuantizedWeight, Scheme, gptq
from hf_quant_kernels.reference import GPTQ_BLOCK

from .grid import Grid
from .recipe import CalibratedSolver, InputStatistics
from .solve import find_grid

# Added to the Hessian's diagonal, as a share of its median. The mean would be all outlier.
_DAMPING = 0.05
# More is added where tokens are few beside the width, and most correlations are chance.
_SCARCITY = 0.5


class HessianFactor(NamedTuple):
    order: Tensor  # [K] columns, first rounded first
    carry: Tensor  # [K, K] in that order: row j takes carry[j, i] of the error of each column i < j
    cost: Tensor  # [K] in the weight's own order: what a squared error costs once later columns have adapted


def factor_hessian(inputs: InputStatistics, scales: Tensor | None = None, run: int = 1) -> HessianFactor:
    """For inputs that will be divided by `scales`.

    Columns with large inputs go first, while most others can still adapt. Each `run` of neighbours stays together.
    """
    hessian = inputs.hessian
    scales = torch.ones_like(hessian[0]) if scales is None else scales
    diagonal = hessian.diagonal() / scales.square()
    live = diagonal[diagonal > 0]
    usual = live.median() if len(live) else 1.0
    runs = diagonal.reshape(-1, run)
    starts = runs.amax(1).argsort(stable=True)
    backwards = (starts[:, None] * run + runs.argsort(stable=True)[starts]).flatten()
    damping = _DAMPING + _SCARCITY * len(hessian) / inputs.tokens
    while True:
        ordered = hessian[backwards[:, None], backwards].div_(scales[backwards] * usual).div_(scales[backwards, None])
        # The small share of each entry covers float32's error in the largest ones.
        ordered.diagonal().mul_(1 + damping * 1e-3).add_(damping)
        lower, failed = torch.linalg.cholesky_ex(ordered)
        if not failed:
            break
        damping *= 10
        if damping > 1e6:
            raise ValueError("its calibration inputs are too large for float32")
    del ordered
    pivots = lower.diagonal().clone()
    cost = torch.empty_like(pivots).index_copy_(0, backwards, pivots.square())
    return HessianFactor(backwards.flip(0), lower.div_(pivots).T.flip(0, 1), cost)


def stacked(tensors: list[Tensor]) -> Tensor:
    return tensors[0][None].contiguous() if len(tensors) == 1 else torch.stack(tensors)  # one may be large: no copy


def columns_in_order(weights: list[Tensor], factors: list[HessianFactor]) -> Tensor:
    """[matrices, K, N], which the caller may change."""
    return stacked([weight.T[factor.order].float() for weight, factor in zip(weights, factors, strict=True)])


def block_targets(columns: Tensor, carry: Tensor, size: int) -> Iterator[tuple[slice, Tensor]]:
    """Each block's columns, moved to make up for those before. The caller leaves a block's errors in `columns`."""
    for first in range(0, columns.shape[1], size):
        block = slice(first, first + size)
        yield block, torch.baddbmm(columns[:, block], carry[:, block, :first], columns[:, :first])


@torch.no_grad()
def gptq_solve(
    weights: list[Tensor],
    scheme: Scheme,
    dtype: torch.dtype,
    factors: list[HessianFactor],
    absmax: float | None = None,
    in_c: bool = True,
) -> list[QuantizedWeight]:
    """Matrices of one shape, such as experts, share one pass over the columns."""
    grids = [find_grid(w, scheme, dtype, absmax, f.cost) for w, f in zip(weights, factors, strict=True)]
    rounded = _round_columns(weights, grids, scheme, factors, in_c)
    return [grid.pack(scheme.number_format.encode(values), scheme) for values, grid in zip(rounded, grids, strict=True)]


def _round_columns(
    weights: list[Tensor], grids: list[Grid], scheme: Scheme, factors: list[HessianFactor], in_c: bool
) -> list[Tensor]:
    """The codes' values [N, K]."""
    columns = columns_in_order(weights, factors)
    group = scheme.group_size or columns.shape[1]
    scales, zeros = stacked([grid.scales.T for grid in grids]), stacked([grid.zeros.T for grid in grids])
    orders, carry = stacked([factor.order for factor in factors]), stacked([factor.carry for factor in factors])
    matrices, groups = torch.arange(len(weights), device=columns.device)[:, None], orders // group
    codes = torch.empty_like(columns)
    for block, targets in block_targets(columns, carry, GPTQ_BLOCK):
        at = matrices, groups[:, block]
        gptq.round_block(targets, columns[:, block], carry[:, block, block], scales[at], zeros[at], scheme, in_c)
        codes[:, block] = targets
    columns[matrices, orders] = codes
    return list(columns.mT)


GPTQ = CalibratedSolver("GPTQ on searched ranges", factor_hessian, gptq_solve)
# For effort="fast", which gives release 0.1.0's tensors to the last bit.
CLASSIC_GPTQ = GPTQ._replace(solve=functools.partial(gptq_solve, in_c=False))
