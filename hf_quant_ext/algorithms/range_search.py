"""Chooses each group's scale and zero: a search over ranges, then HQQ steps from the best."""

import torch
from torch import Tensor

from hf_quant_kernels import Scheme

from . import hqq

# The widest and narrowest grid tried, as shares of a group's range, and how many are tried. Fewer bits clip more.
_RANGES = {1: (1.0, 0.2, 9), 2: (1.0, 0.45, 12), 3: (1.12, 0.7, 14), 4: (1.14, 0.86, 14), 8: (1.012, 0.996, 5)}
_FLOAT_STEPS = 3


def fit(groups: Tensor, weights: Tensor, scheme: Scheme, dtype: torch.dtype, coarse: bool) -> tuple[Tensor, Tensor]:
    """Scales and zeros [G] that `dtype` holds exactly, for `groups` [size, G]. `weights` weigh their squared errors.

    A `coarse` search serves where GPTQ will move the weights before they are rounded.
    """
    qmax, free = scheme.qmax, scheme.zero_point == "float"
    scale, zero = _search(groups, weights, scheme, coarse)
    for _ in range(_FLOAT_STEPS if free else 1):
        scale, zero = hqq.step(groups, weights, scale, zero, qmax, free)
    scale, zero = round_to_dtype(scale, zero, qmax, dtype)
    if free:
        other = round_to_dtype(*hqq.classic(groups, qmax), qmax, dtype)
        better = _error(groups, weights, *other, qmax) < _error(groups, weights, scale, zero, qmax)
        scale, zero = torch.where(better, other[0], scale), torch.where(better, other[1], zero)
    return _keep_constants(groups, scale, zero, scheme, dtype)


def round_to_dtype(scale: Tensor, zero: Tensor, qmax: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Rounded to `dtype`, with no scale of 0 and no code that would overflow it."""
    limits = torch.finfo(dtype)
    zero = zero.clamp(-limits.max, limits.max).to(dtype).float()
    largest = limits.max / torch.maximum(zero.abs(), (qmax - zero).abs()) * (1 - limits.eps)
    size = torch.minimum(scale.abs(), largest).clamp(min=smallest_scale(dtype))
    return size.copysign(scale).to(dtype).float(), zero


def smallest_scale(dtype: torch.dtype) -> float:
    return 2.0**-24 if dtype == torch.float16 else 2.0**-120


def _error(groups: Tensor, weights: Tensor, scale: Tensor, zero: Tensor, qmax: int) -> Tensor:
    residual = (groups / scale).add_(zero).round_().clamp_(0, qmax).sub_(zero).mul_(scale).sub_(groups)
    return residual.square_().mul_(weights).sum(0)


def _search(groups: Tensor, weights: Tensor, scheme: Scheme, coarse: bool) -> tuple[Tensor, Tensor]:
    qmax, middle = scheme.qmax, scheme.fixed_zero
    low, high = groups.amin(0), groups.amax(0)
    if scheme.zero_point == "int":
        low, high = low.clamp(max=0), high.clamp(min=0)
    if scheme.zero_point != "none":
        unit = (high - low) / qmax
    elif scheme.bits < 8:
        # One more code lies below the zero than above it. A negative scale gives it to a positive absmax.
        unit = torch.where(high > -low, -high, -low) / middle
    else:
        unit = torch.maximum(high, -low) / (middle - 1)
    unit = torch.where(unit.abs() < 1e-37, 1e-37, unit)
    # In units of the plain grid's step, errors neither overflow nor vanish when squared.
    plain, centre = groups / unit, (high + low) / 2 / unit
    least = torch.full_like(unit, torch.inf)
    best, best_zero, work = torch.ones_like(unit), torch.full_like(unit, middle), torch.empty_like(plain)
    widest, narrowest, count = _RANGES.get(scheme.bits, (1.04, 0.94, 8))
    if coarse:
        widest, count = min(widest, 1.05), count // 2
    for share in torch.linspace(widest, narrowest, count).tolist():
        zero = best_zero if scheme.zero_point == "none" else qmax / 2 - centre / share
        if scheme.zero_point == "int":
            zero = zero.round_().clamp_(0, qmax)
        exact = torch.add(zero, plain, alpha=1 / share)
        torch.round(exact, out=work).clamp_(0, qmax).sub_(exact).square_().mul_(weights)
        error = work.sum(0).mul_(share * share)
        better = error < least
        least, best_zero = torch.minimum(error, least), torch.where(better, zero, best_zero)
        best.masked_fill_(better, share)
    return best * unit, best_zero


def _keep_constants(
    groups: Tensor, scale: Tensor, zero: Tensor, scheme: Scheme, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """A group of one repeated value gets that value as its step, which holds it exactly."""
    value = groups[0]
    constant = (groups.amin(0) == groups.amax(0)) & (value.abs() >= smallest_scale(dtype))
    if scheme.zero_point == "none":
        step = -value if scheme.bits < 8 else value.abs()
    else:
        step = value.abs()
        zero = torch.where(constant, (value < 0).float(), zero)
    if scheme.zero_point == "float":
        zero = torch.where(groups.abs().amax(0) < smallest_scale(dtype), 0.0, zero)
    return torch.where(constant, step.to(dtype).float(), scale), zero
