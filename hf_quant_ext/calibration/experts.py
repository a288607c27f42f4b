"""Calibrates fused experts. Each has its own statistics, and as many as memory allows are solved together."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hf_quant_kernels import QuantizedWeight, Scheme

from ..algorithms.recipe import InputStatistics, Recipe
from ..model.structure import Layer
from ..nn import float_weight
from ..nn.experts import Experts, activate
from ..utils.devices import total_memory
from .statistics import add_moments, mirrored

# The memory for a batch of experts. It does not follow what is free, so that a run can be repeated exactly.
_CPU_BATCH_BYTES = 1 << 27
_DEVICE_SHARE = 1 / 8


def batch_size(pair: list[Layer], device: torch.device) -> tuple[int, int]:
    """How many experts are solved together, and the bytes that each takes."""
    each = sum(4 * (2 * columns**2 + 3 * rows * columns) for _, rows, columns in (layer.shape for layer in pair))
    budget = _CPU_BATCH_BYTES if device.type == "cpu" else total_memory(device) * _DEVICE_SHARE
    return max(1, min(pair[0].shape[0], int(budget // each))), each


def _up_rows(module: Experts, width: int, device: torch.device) -> slice | None:
    """The rows of the first projection that the activation passes on linearly, found by trying."""
    if module.has_bias or not module.has_gate:
        return None
    hidden = torch.linspace(-9, 9, 4 * width, device=device).view(4, width).cos() * 20
    factors = torch.linspace(0.5, 2, width // 2, device=device)
    for rows in (slice(width // 2, None), slice(0, width // 2)):
        scaled = hidden.clone()
        scaled[:, rows] *= factors
        if torch.allclose(activate(module, scaled), activate(module, hidden) * factors, rtol=1e-4, atol=1e-6):
            return rows
    return None


def solve_experts(
    recipe: Recipe, pair: list[Layer], schemes: list[Scheme], dtype: torch.dtype, x: Tensor, ids: Tensor
) -> tuple[list[QuantizedWeight], int]:
    """Both projections, and how many experts no token chose. Those with few tokens are given others' as well."""
    module = pair[0].slot.module
    first, second = (float_weight(layer.slot) for layer in pair)
    solver, scaling = recipe.calibrated_solver, recipe.scaling
    up = _up_rows(module, first.shape[1], first.device) if scaling and not scaling.needs_sample else None
    x, ids = x.to(first.device), ids.to(first.device)

    def prepared(number: int) -> list[tuple[Tensor, Any]]:
        chosen = (ids == number).any(1)
        others = (~chosen).nonzero()[:, 0]
        spare = min(len(others), max(0, max(first.shape[2], second.shape[2]) - int(chosen.sum())))
        others = others[torch.linspace(0, max(0, len(others) - 1), spare).long()]
        rows = torch.cat([x[chosen], x[others]])
        bias = getattr(module, f"{pair[0].slot.attribute}_bias")[number] if module.has_bias else None
        hidden, scales = activate(module, F.linear(rows, first[number], bias)), None
        inputs = [InputStatistics(mirrored(add_moments(None, part)), len(rows)) for part in (rows, hidden)]
        matrices = [first[number].clone(), second[number].clone()]
        if scaling and up is not None:
            scales = scaling.find(matrices[1:], inputs[1], schemes[1], torch.arange(second.shape[2], device=x.device))
            matrices[0][up] /= scales[:, None]
            matrices[1] *= scales
        return [(matrices[0], solver.prepare(inputs[0], None)), (matrices[1], solver.prepare(inputs[1], scales))]

    solved: list[list[QuantizedWeight]] = [[], []]
    size = batch_size(pair, first.device)[0]
    for start in range(0, len(first), size):
        batch = [prepared(number) for number in range(start, min(start + size, len(first)))]
        for place, (results, scheme) in enumerate(zip(solved, schemes, strict=True)):
            results += solver.solve([e[place][0] for e in batch], scheme, dtype, [e[place][1] for e in batch], None)
        del batch  # before the next is made
    idle = len(first) - len(ids[ids < len(first)].unique())
    return [QuantizedWeight.stack(results) for results in solved], idle
