"""GPTQ, in LDL form: rounds one column at a time, and lets the columns still to come make up for its error."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from hf_quant_kernels import QuantizedWeight, Scheme, gptq
from hf_quant_kernels.reference import GPTQ_BLOCK
from hf_quant_kernels.transforms import rotate

from .grid import Grid
from .recipe import CalibratedSolver, InputStatistics
from .solve import find_grid

# Added to the Hessian's diagonal, as a share of its median. The mean would be all outlier.
_DAMPING = 0.05
# More is added where tokens are few beside the width, and most correlations are chance.
_SCARCITY = 0.5


# Called before each block of columns is rounded, with their values [E, B, N] and their places in the weight [E, B].
# It may write new scales and zeros [E, groups, N] for them.
RefitGrid = Callable[[Tensor, Tensor, Tensor, Tensor], None]


class HessianFactor(NamedTuple):
    order: Tensor  # [K] columns, first rounded first
    ldl: Tensor  # [K, K] the LDL factor, in that order: column j takes ldl[j, i] of the error of each column i < j
    cost: Tensor  # [K] in the weight's own order: what a squared error costs once later columns have adapted


def _usual(diagonal: Tensor) -> Tensor | float:
    live = diagonal[diagonal > 0]
    return live.median() if len(live) else 1.0


def factor_rotated(inputs: InputStatistics, size: int, scales: Tensor | None = None, run: int = 1) -> HessianFactor:
    """For the inputs once they are multiplied by `scales` [K], and rotated in blocks of `size`."""
    hessian, diagonal = torch.empty_like(inputs.hessian), inputs.hessian.diagonal()
    for start in range(0, len(hessian), size):  # a band at a time, so that one more matrix is enough
        band = inputs.hessian[start : start + size]
        band = band if scales is None else band * scales * scales[start : start + size, None]
        hessian[start : start + size] = rotate(rotate(band, size).T, size).T
    # A rotation spreads each outlier over its block, which would raise the median, and with it the damping.
    usual = _usual(diagonal if scales is None else diagonal * scales.square())
    return factor_hessian(inputs._replace(hessian=hessian), run, keeps_order=True, usual=usual)


def factor_hessian(
    inputs: InputStatistics, run: int = 1, keeps_order: bool = False, usual: Tensor | float | None = None
) -> HessianFactor:
    """In activation order: columns with large inputs go first.

    Each `run` of neighbouring columns stays together, and with `keeps_order` is rounded from its first to its last.
    The damping is a share of the `usual` entry of the diagonal, by default its median.
    """
    hessian = inputs.hessian
    diagonal = hessian.diagonal()
    usual = _usual(diagonal) if usual is None else usual
    runs = diagonal.reshape(-1, run)
    starts = runs.amax(1).argsort(stable=True)
    within = torch.arange(run - 1, -1, -1, device=runs.device) if keeps_order else runs.argsort(stable=True)[starts]
    backwards = (starts[:, None] * run + within).flatten()
    damping = _DAMPING + _SCARCITY * len(hessian) / inputs.tokens
    while True:
        ordered = hessian[backwards[:, None], backwards].div_(usual)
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


@torch.no_grad()
def round_columns(
    weights: list[Tensor],
    grids: list[Grid],
    scheme: Scheme,
    factors: list[HessianFactor],
    block_size: int = GPTQ_BLOCK,
    refit: RefitGrid | None = None,
) -> list[QuantizedWeight]:
    """Rounds E matrices [N, K] of one shape, such as experts, to their grids in one pass over the columns."""
    # [E, K, N]. A column that is done holds its error in place of its weights.
    columns = stacked([weight.T[factor.order].float() for weight, factor in zip(weights, factors, strict=True)])
    scales, zeros = stacked([grid.scales.T for grid in grids]), stacked([grid.zeros.T for grid in grids])
    orders, ldl = stacked([factor.order for factor in factors]), stacked([factor.ldl for factor in factors])
    matrices = torch.arange(len(weights), device=columns.device)[:, None]
    codes = torch.empty_like(columns)
    for first in range(0, columns.shape[1], block_size):
        block = slice(first, first + block_size)
        targets = torch.baddbmm(columns[:, block], ldl[:, block, :first], columns[:, :first])
        if refit is not None:
            refit(targets, orders[:, block], scales, zeros)
        groups = matrices, orders[:, block] // (scheme.group_size or columns.shape[1])
        gptq.round_block(targets, columns[:, block], ldl[:, block, block], scales[groups], zeros[groups], scheme)
        codes[matrices, orders[:, block]] = targets
    del columns
    return [
        grid._replace(scales=scale.contiguous(), zeros=zero).pack(scheme.number_format.encode(values), scheme)
        for grid, scale, zero, values in zip(grids, scales.mT, zeros.mT, codes.mT, strict=True)
    ]


@torch.no_grad()
def gptq_solve(
    weights: list[Tensor], scheme: Scheme, dtype: torch.dtype, factors: list[HessianFactor], absmax: float | None = None
) -> list[QuantizedWeight]:
    """Matrices [N, K], on grids that are searched beforehand."""
    weights = [rotate(weight, scheme.rotation) for weight in weights]
    grids = [find_grid(w, scheme, dtype, absmax, f.cost) for w, f in zip(weights, factors, strict=True)]
    return round_columns(weights, grids, scheme, factors)


def _prepare(inputs: InputStatistics, scheme: Scheme, weights: list[Tensor]) -> HessianFactor:
    return factor_hessian(inputs) if scheme.rotation is None else factor_rotated(inputs, scheme.rotation)


GPTQ = CalibratedSolver("GPTQ on searched ranges", _prepare, gptq_solve)
