"""A Hessian as GPTQ takes it: an order of the columns, and its LDL factor in that order."""

from typing import NamedTuple

import torch
from torch import Tensor

from hf_quant_kernels.transforms import rotate

from .recipe import InputStatistics

# Added to the Hessian's diagonal, as a share of its median. The mean would be all outlier.
_DAMPING = 0.05
# More is added where tokens are few beside the width, and most correlations are chance.
_SCARCITY = 0.5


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


def factor_guessed(energies: Tensor, size: int) -> HessianFactor:
    """For uncorrelated inputs of these energies [K], once they are rotated in blocks of `size`.

    The rotation correlates each block's own columns, and no others. So `ldl` is [K, size]: its diagonal blocks alone.
    """
    blocks = torch.diag_embed((energies / _usual(energies) + _DAMPING).view(-1, size))
    blocks.diagonal(dim1=1, dim2=2).add_(blocks.amax((1, 2))[:, None], alpha=1e-5)  # covers float32's error
    lower = torch.linalg.cholesky(rotate(rotate(blocks, size).mT, size).flip(1, 2))
    pivots = lower.diagonal(dim1=1, dim2=2)
    ldl = (lower / pivots[:, None]).mT.flip(1, 2).reshape(-1, size)
    return HessianFactor(torch.arange(len(energies), device=ldl.device), ldl, pivots.square().flip(1).flatten())
