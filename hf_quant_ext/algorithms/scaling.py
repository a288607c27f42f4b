"""AWQ and SmoothQuant: multiply a weight's columns and divide its inputs, so that rounding hurts less.

`source` [K] names the upstream channel of each input. Inputs with one source must share a scale.
"""

import torch
from torch import Tensor

from hf_quant_kernels import Scheme
from hf_quant_kernels.scales import absmax
from hf_quant_kernels.transforms import rotate

from .activations import rounding_error, static_scale
from .recipe import InputStatistics, Scaling

# A group's range is taken as this norm of it, which unlike the maximum responds to every column.
_POWER = 8
# A column costs its inputs' energy to this power. Under 1, as GPTQ recovers most from the largest.
_STRENGTH = 0.8
_STEPS = 24
_MOST_ROWS = 1024
# Scales stay within this factor of 1, which keeps folded weights and activations inside float16.
_LIMIT = 32.0


def _pooled(values: Tensor, source: Tensor, how: str) -> Tensor:
    pools = values.new_zeros(int(source.max()) + 1)
    if how == "sum" and values.is_cuda:  # there a scatter adds in any order, and a run would not repeat
        return pools.index_put_((source,), values, accumulate=True)[source]
    return pools.scatter_reduce_(0, source, values, how, include_self=False)[source]


def _balanced(weights: list[Tensor]) -> Tensor:
    """Evenly spaced rows of each matrix, scaled so that its relative error counts as much as the others'."""
    parts = [weight[:: -(-len(weight) * len(weights) // _MOST_ROWS)].float() for weight in weights]
    return torch.cat([part / part.norm().clamp(min=1e-30) for part in parts])


def awq_scales(weights: list[Tensor], inputs: InputStatistics, scheme: Scheme, source: Tensor) -> Tensor:
    """Scales [K] that minimize the expected output error: each group's squared range times its columns' cost.

    Raising a column's scale cuts its own cost and widens its group.
    Each step moves toward the balance of the two, starting from no scaling, and the best point is kept.
    """
    energies, group = inputs.hessian.diagonal(), scheme.group_size or len(source)
    power = 2 if scheme.rotation else _POWER  # a rotation makes a range follow the sum of the squares
    cost = (energies / energies.median().clamp(min=1e-30)).clamp(0.05, 1e12).pow(_STRENGTH)
    rows = _balanced(weights).abs_().T.unflatten(0, (-1, group))  # [groups, group, N]
    reach = rows.amax(1, keepdim=True).clamp(min=1e-30)
    powers, energy = (rows / reach).pow_(power), reach.square()
    scales = best = torch.ones_like(cost).view(-1, group)
    least = torch.inf
    for _ in range(_STEPS):
        raised = scales.pow(power)
        norms = (raised[:, None] @ powers).clamp_(min=1e-30)
        ranges = norms.pow(2 / power) * energy
        costs = cost.view(-1, group) / scales.square()
        widening = (powers @ (ranges / norms).mT)[..., 0] * raised * costs.sum(1, keepdim=True)
        saving = ranges.sum(2) * costs
        if (loss := float(saving.sum())) < least:
            best, least = scales, loss
        balance = _pooled(saving.flatten(), source, "sum") / _pooled(widening.flatten(), source, "sum").clamp(min=1e-30)
        scales = (scales * balance.clamp(1e-6, 1e6).pow(1 / (power + 2)).view_as(scales)).clamp(1 / _LIMIT, _LIMIT)
    return best.flatten()


def smoothquant_scales(weights: list[Tensor], statistics: InputStatistics, scheme: Scheme, source: Tensor) -> Tensor:
    """Scales [K] at the strength with the least error from both roundings. The identity is also a candidate."""
    rows, sample = _balanced(weights), statistics.sample
    assert sample is not None
    inputs = _pooled(sample.rows.abs().amax(0), source, "amax")
    inputs = inputs.clamp(min=float(inputs.median()) * 0.1 + 1e-30)
    columns = _pooled(rows.abs().amax(0), source, "amax").clamp(min=1e-30)
    candidates = [torch.ones_like(inputs)]
    for strength in (0.4, 0.5, 0.6, 0.7, 0.85):
        scales = inputs.pow(strength) / columns.pow(1 - strength)
        candidates.append((scales / scales.median()).clamp(1 / _LIMIT, _LIMIT**2))

    def error(scales: Tensor) -> float:
        moved, weight = sample.divided(scales).rotated(scheme), rotate(rows * scales, scheme.rotation)
        static = static_scale(moved, weight, scheme) if scheme.activations == "static" else None
        steps = absmax(weight, None) / 127
        steps = steps if scheme.shared_rows else steps.max().expand_as(steps)
        from_weights = moved.rows.square().sum(1) * steps.square().sum() / 12
        return rounding_error(moved, weight, scheme, static) + float(from_weights @ moved.shares(weight))

    return min(candidates, key=error)


AWQ = Scaling("AWQ scaling", awq_scales)
SMOOTHQUANT = Scaling("SmoothQuant", smoothquant_scales, needs_sample=True)
