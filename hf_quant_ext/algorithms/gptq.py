"""GPTQ, in LDL form: rounds one column at a time, and lets the columns still to come make up for its error."""

from collections.abc import Callable

import torch
from torch import Tensor

from hf_quant_kernels import QuantizedWeight, Scheme, gptq
from hf_quant_kernels.reference import GPTQ_BLOCK
from hf_quant_kernels.transforms import rotate

from .factors import HessianFactor, factor_hessian, factor_rotated
from .grid import Grid
from .recipe import CalibratedSolver, InputStatistics
from .solve import find_grid

# Called before each block of columns is rounded, with their values [E, B, N] and their places in the weight [E, B].
# It may write new scales and zeros [E, groups, N] for them.
RefitGrid = Callable[[Tensor, Tensor, Tensor, Tensor], None]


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
    columns = stacked([w.index_select(1, factor.order).T.float() for w, factor in zip(weights, factors, strict=True)])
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
