"""Calibrates fused experts. Each has its own statistics, and as many as memory allows go through GPTQ together."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hf_quant_kernels import QuantizedWeight, Scheme

from ..algorithms import feedback, scaling
from ..algorithms.solve import solve_together
from ..devices import total_memory
from ..nn import float_weight
from ..nn.experts import activate
from ..structure import Layer
from .statistics import add_moments, mirrored

# The memory for a batch of experts. It does not follow what is free, so that a run can be repeated exactly.
_CPU_BATCH_BYTES = 1 << 27
_DEVICE_SHARE = 1 / 8


def batch_size(pair: list[Layer], device: torch.device) -> tuple[int, int]:
    """How many experts are solved together, and the bytes that each takes."""
    each = sum(4 * (2 * columns**2 + 3 * rows * columns) for _, rows, columns in (layer.shape for layer in pair))
    budget = _CPU_BATCH_BYTES if device.type == "cpu" else total_memory(device) * _DEVICE_SHARE
    return max(1, min(pair[0].shape[0], int(budget // each))), each


def _up_rows(module: Any, width: int, device: torch.device) -> slice | None:
    """The rows of the first projection that the activation passes on linearly, found by trying."""
    hidden = torch.linspace(-9, 9, 4 * width, device=device).view(4, width).cos() * 20
    factors = torch.linspace(0.5, 2, width // 2, device=device)
    for rows in (slice(width // 2, None), slice(0, width // 2)) if module.has_gate and not module.has_bias else ():
        scaled = hidden.clone()
        scaled[:, rows] *= factors
        if torch.allclose(activate(module, scaled), activate(module, hidden) * factors, rtol=1e-4, atol=1e-6):
            return rows
    return None


def solve_experts(
    pair: list[Layer], schemes: list[Scheme], dtype: torch.dtype, x: Tensor, ids: Tensor
) -> tuple[list[QuantizedWeight], int]:
    """Both projections, and how many experts no token chose. Those with few tokens are given others' as well."""
    module = pair[0].slot.module
    first, second = (float_weight(layer.slot) for layer in pair)
    weight_only = schemes[1].number == "int" and not schemes[1].activations
    up = _up_rows(module, first.shape[1], first.device) if weight_only else None
    x, ids = x.to(first.device), ids.to(first.device)

    def prepared(number: int) -> list[tuple[Tensor, feedback.Feedback]]:
        chosen = (ids == number).any(1)
        others = (~chosen).nonzero()[:, 0]
        spare = min(len(others), max(0, max(first.shape[2], second.shape[2]) - int(chosen.sum())))
        others = others[torch.linspace(0, max(0, len(others) - 1), spare).long()]
        rows = torch.cat([x[chosen], x[others]])
        bias = getattr(module, f"{pair[0].slot.attribute}_bias")[number] if module.has_bias else None
        inputs = rows, activate(module, F.linear(rows, first[number], bias))
        hessians, scales = [mirrored(add_moments(None, part)) for part in inputs], None
        matrices = [first[number].clone(), second[number].clone()]
        if up is not None:
            width = second.shape[2]
            source = torch.arange(width, device=first.device)
            scales = scaling.for_weights(matrices[1:], hessians[1].diagonal(), schemes[1].group_size or width, source)
            matrices[0][up] /= scales[:, None]
            matrices[1] *= scales
        known = feedback.prepare(hessians[0], len(rows)), feedback.prepare(hessians[1], len(rows), scales)
        return list(zip(matrices, known, strict=True))

    solved: list[list[QuantizedWeight]] = [[], []]
    size = batch_size(pair, first.device)[0]
    for start in range(0, len(first), size):
        batch = [prepared(number) for number in range(start, min(start + size, len(first)))]
        for place, (results, scheme) in enumerate(zip(solved, schemes, strict=True)):
            results += solve_together([one[place][0] for one in batch], scheme, dtype, [one[place][1] for one in batch])
        del batch  # before the next is made
    idle = len(first) - len(ids[ids < len(first)].unique())
    return [QuantizedWeight.stack(results) for results in solved], idle
