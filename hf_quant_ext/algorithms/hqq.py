"""HQQ, half-quadratic quantization (Badri and Shaji, 2023): alternate between rounding and closed-form fits.

Groups are the columns of a [group size, groups] matrix here, so that sums run along contiguous vectors.
"""

import torch
from torch import Tensor

# The loss is an Lp norm with this p, made quadratic by splitting off a sparse error at this penalty.
_P = 0.7
_BETA = 10.0
_SMALLEST_OUTLIER = _BETA ** (1 / (_P - 2))


def inliers(groups: Tensor, residual: Tensor) -> Tensor:
    """`groups` less the part of the residual that the Lp norm writes off as outliers."""
    size = residual.abs()
    if size.max() <= _SMALLEST_OUTLIER:
        return groups
    return groups - residual.sign() * (size - size.pow(_P - 1) / _BETA).clamp_(min=0)


def classic(groups: Tensor, qmax: int, steps: int = 20) -> tuple[Tensor, Tensor]:
    """The published solver: each group's range fixes its scale, and only its float zero moves."""
    low, high = groups.amin(0), groups.amax(0)
    scale = torch.where(high > low, (high - low) / qmax, 1.0)
    zero, best = -low / scale, torch.inf
    for _ in range(steps):
        codes = (groups / scale + zero).round_().clamp_(0, qmax)
        residual = groups - (codes - zero) * scale
        zero = (codes - inliers(groups, residual) / scale).mean(0)
        error = float(residual.abs().mean())
        if error >= best:
            break
        best = error
    return scale, zero


def step(
    groups: Tensor, weights: Tensor, scale: Tensor, zero: Tensor, qmax: int, move_zero: bool
) -> tuple[Tensor, Tensor]:
    """One alternation that also fits the scale, by weighted least squares."""
    codes = (groups / scale).add_(zero).round_().clamp_(0, qmax).sub_(zero)
    target = inliers(groups, torch.addcmul(groups, codes, scale, value=-1))
    mean_code = mean_target = torch.zeros_like(scale)
    if move_zero:
        total = weights.sum(0)
        mean_code, mean_target = (weights * codes).sum(0) / total, (weights * target).sum(0) / total
        codes -= mean_code
    weighted = weights * codes
    fitted = (weighted * target).sum(0) / (weighted * codes).sum(0)
    moved = zero + mean_code - mean_target / fitted
    usable = (fitted * scale.sign() > 0) & moved.isfinite() & fitted.isfinite()
    return torch.where(usable, fitted, scale), torch.where(usable, moved, zero)
