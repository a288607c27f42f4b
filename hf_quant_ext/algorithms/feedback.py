"""Rounds one column at a time, and lets the columns still to come make up for its error (GPTQ, in LDL form)."""

from typing import NamedTuple

import torch
from torch import Tensor

from hf_quant_kernels import gptq

# Added to the Hessian's diagonal, as a share of its median. The mean would be all outlier.
_DAMPING = 0.05
# More is added where tokens are few beside the width, and most correlations are chance.
_SCARCITY = 0.5


class Feedback(NamedTuple):
    order: Tensor  # [K] columns, first rounded first
    carry: Tensor  # [K, K] in that order: row j takes carry[j, i] of the error of each column i < j
    cost: Tensor  # [K] in the weight's own order: what a squared error costs once later columns have adapted


def prepare(hessian: Tensor, tokens: int, scales: Tensor | None = None) -> Feedback:
    """From the inputs' second moments [K, K], for inputs that will be divided by `scales`.

    Columns with large inputs go first, while most others can still adapt.
    """
    scales = torch.ones_like(hessian[0]) if scales is None else scales
    diagonal = hessian.diagonal() / scales.square()
    live = diagonal[diagonal > 0]
    usual = live.median() if len(live) else 1.0
    backwards = diagonal.argsort(stable=True)
    damping = _DAMPING + _SCARCITY * len(hessian) / tokens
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
    return Feedback(backwards.flip(0), lower.div_(pivots).T.flip(0, 1), cost)


def _stacked(tensors: list[Tensor]) -> Tensor:
    return tensors[0][None].contiguous() if len(tensors) == 1 else torch.stack(tensors)  # one may be large: no copy


def round_columns(
    weights: list[Tensor], grids: list[tuple[Tensor, Tensor]], group: int, feedbacks: list[Feedback], top: int | None
) -> list[Tensor]:
    """Codes [N, K] as floats, for matrices of one shape that are solved together.

    `grids` has the scales and zeros [N, groups] of each. `top` is the largest code, or None for FP8.
    """
    columns = _stacked([weight.T[known.order].float() for weight, known in zip(weights, feedbacks, strict=True)])
    scales, zeros = (_stacked([grid[part].T for grid in grids]) for part in (0, 1))
    orders, carry = _stacked([known.order for known in feedbacks]), _stacked([known.carry for known in feedbacks])
    matrices, groups = torch.arange(len(weights), device=columns.device)[:, None], orders // group
    codes = torch.empty_like(columns)
    for first in range(0, columns.shape[1], gptq.BLOCK):
        block = slice(first, first + gptq.BLOCK)
        # Each finished row of `columns` holds its error in place of its weights.
        targets = torch.baddbmm(columns[:, block], carry[:, block, :first], columns[:, :first])
        at = matrices, groups[:, block]
        gptq.round_block(targets, columns[:, block], carry[:, block, block], scales[at], zeros[at], top)
        codes[:, block] = targets
    columns[matrices, orders] = codes
    return list(columns.mT)
