"""Rounds one column at a time, and lets the columns still to come make up for its error (GPTQ, in LDL form)."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

_BLOCK = 64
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


def round_columns(
    weight: Tensor, scales: Tensor, zeros: Tensor, group: int, feedback: Feedback, nearest: Callable[[Tensor], Tensor]
) -> Tensor:
    """Codes [N, K] as floats, on the grids `scales` and `zeros` [N, groups]. `nearest` maps reals to codes."""
    order, carry, _ = feedback
    columns = weight.T[order].float().contiguous()
    scales, zeros = scales.T.contiguous(), zeros.T.contiguous()
    groups = (order // group).tolist()
    codes = torch.empty_like(columns)
    for first in range(0, len(columns), _BLOCK):
        end = min(first + _BLOCK, len(columns))
        # Each finished row of `columns` holds its error in place of its weights.
        targets = torch.addmm(columns[first:end], carry[first:end, :first], columns[:first])
        errors = columns[first:end].T
        for j, target, taken in zip(range(first, end), targets, carry[first:end, first:end], strict=True):
            scale, zero = scales[groups[j]], zeros[groups[j]]
            target.addmv_(errors[:, : j - first], taken[: j - first])
            code = codes[j] = nearest(torch.addcdiv(zero, target, scale))
            columns[j].addcmul_(zero - code, scale)
    return columns.index_copy_(0, order, codes).T
