"""Moves a layer's float weights, before they are rounded, so that it makes up for errors that came before it."""

import torch
from torch import Tensor

# How much of the best fit is applied. All of it fits the calibration tokens' own noise.
_SHARE = 0.5
# The ridge, as a share of the Hessian's median diagonal. More is added where tokens are few beside the width.
_RIDGE, _SCARCITY = 0.05, 3.0


def correction(inputs: Tensor, errors: Tensor) -> Tensor:
    """What to add to a weight [N, K], so that on inputs [T, K] it also gives some of `errors` [T, N]."""
    tokens, width = inputs.shape
    if tokens >= width:
        return correction_from_sums(inputs.T @ inputs, inputs.T @ errors, tokens)
    # The dual form gives the same result, at a cost for each weight that does not grow with the width.
    return _solved(inputs @ inputs.T, errors, _ridge(inputs.square().sum(0), tokens)).T @ inputs


def correction_from_sums(hessian: Tensor, products: Tensor, tokens: int) -> Tensor:
    """The same, from inputs.T @ inputs [K, K] and inputs.T @ errors [K, N]."""
    return _solved(hessian.clone(), products, _ridge(hessian.diagonal(), tokens)).T


def _ridge(energies: Tensor, tokens: int) -> Tensor:
    return energies.median() * (_RIDGE + _SCARCITY * len(energies) / tokens)


def _solved(gram: Tensor, right: Tensor, ridge: Tensor) -> Tensor:
    gram.diagonal().mul_(1 + 1e-4).add_(ridge)  # the share of each entry covers float32's error in the largest
    lower, failed = torch.linalg.cholesky_ex(gram)
    # It fails where most columns have no inputs at all, and then nothing is corrected.
    return torch.zeros_like(right) if failed else torch.cholesky_solve(right * _SHARE, lower)
