"""Calibrates fused experts. Each has its own statistics, and as many as memory allows are solved together."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hf_quant_kernels import QuantizedWeight, Scheme, dequantize

from ..algorithms import regression
from ..algorithms.recipe import InputStatistics, Recipe
from ..model.structure import Layer
from ..nn import float_weight
from ..nn.experts import Experts, activate, traits
from ..utils.devices import total_memory
from .float_stream import Tokens
from .statistics import add_moments, mirrored, shrunk

# The memory for a batch of experts. It does not follow what is free, so that a run can be repeated exactly.
_CPU_BATCH_BYTES = 1 << 27
_DEVICE_SHARE = 1 / 8
# A token counts by its gate. One that chose other experts counts by this share of the usual gate.
_BORROWED = 0.5


def batch_size(pair: list[Layer], device: torch.device) -> tuple[int, int]:
    """How many experts are solved together, and the bytes that each takes."""
    each = sum(4 * (2 * columns**2 + 3 * rows * columns) for _, rows, columns in (layer.shape for layer in pair))
    budget = _CPU_BATCH_BYTES if device.type == "cpu" else total_memory(device) * _DEVICE_SHARE
    return max(1, min(pair[0].shape[0], int(budget // each))), each


def _up_rows(module: Experts, width: int, device: torch.device) -> slice | None:
    """The rows of the first projection that the activation passes on linearly, found by trying."""
    if traits(module).has_bias or not traits(module).has_gate:
        return None
    hidden = torch.linspace(-9, 9, 4 * width, device=device).view(4, width).cos() * 20
    factors = torch.linspace(0.5, 2, width // 2, device=device)
    for rows in (slice(width // 2, None), slice(0, width // 2)):
        scaled = hidden.clone()
        scaled[:, rows] *= factors
        if torch.allclose(activate(module, scaled), activate(module, hidden) * factors, rtol=1e-4, atol=1e-6):
            return rows
    return None


class Routed(NamedTuple):
    """What a module of experts receives, and where it aims at the float model, what it should make up for."""

    inputs: Tensor  # [T, K]
    ids: Tensor  # [T, S]
    gates: Tensor  # [T, S]
    worth: Tensor | None = None  # [T, 1]
    errors: Tensor | None = None  # [T, N]

    def aimed(self, parts: list[Tokens]) -> "Routed":
        """Unchanged if the module runs twice in a block, as `parts` then has only its first tokens."""
        if sum(len(part.worth) for part in parts) != len(self.inputs):
            return self
        errors = [part.errors for part in parts if part.errors is not None]
        worth = torch.cat([part.worth for part in parts])
        return self._replace(worth=worth, errors=torch.cat(errors) if len(errors) == len(parts) else None)


def _plain_statistics(rows: Tensor) -> InputStatistics:
    return InputStatistics(mirrored(add_moments(None, rows)), len(rows))


class _Expert:
    """One expert's two matrices, and its tokens. With few of its own, it is given other experts' as well."""

    def __init__(self, pair: list[Layer], number: int, routed: Routed) -> None:
        self.module, self.routed = pair[0].slot.module, routed
        self.first, self.second = (float_weight(layer.slot)[number].clone() for layer in pair)
        self.bias = (
            getattr(self.module, f"{pair[0].slot.attribute}_bias")[number] if traits(self.module).has_bias else None
        )
        is_chosen = routed.ids == number
        own, others = is_chosen.any(1).nonzero()[:, 0], (~is_chosen.any(1)).nonzero()[:, 0]
        spare = min(len(others), max(0, max(layer.shape[2] for layer in pair) - len(own)))
        self.tokens = torch.cat([own, others[torch.linspace(0, max(0, len(others) - 1), spare).long()]])
        self.gates = (routed.gates * is_chosen).sum(1, keepdim=True)[self.tokens]
        self.worth = None
        if routed.worth is not None:
            borrowed = _BORROWED * routed.gates.abs().mean()
            self.worth = routed.worth[self.tokens] * self.gates.abs().clamp(min=borrowed)
        self.scales: Tensor | None = None
        self.wanted = self.hidden(self.first)

    def hidden(self, first: Tensor) -> Tensor:
        return activate(self.module, F.linear(self.routed.inputs[self.tokens], first, self.bias))

    def statistics(self, rows: Tensor) -> InputStatistics:
        if self.worth is None:
            return _plain_statistics(rows)
        return shrunk(add_moments(None, rows * self.worth), len(rows))

    def fold(self, find_scales: Callable[..., Tensor], scheme: Scheme, up: slice) -> None:
        columns = torch.arange(self.second.shape[1], device=self.second.device)
        self.scales = find_scales([self.second], _plain_statistics(self.wanted), scheme, columns)
        self.first[up] /= self.scales[:, None]
        self.second *= self.scales

    def second_inputs(self, first: QuantizedWeight) -> tuple[InputStatistics, Tensor | None]:
        """And the scales that they will be divided by. The second matrix moves to make up for the first's rounding."""
        if self.worth is None:
            return self.statistics(self.wanted), self.scales
        hidden = self.hidden(dequantize(first, torch.float32))
        errors = ((self.wanted if self.scales is None else self.wanted / self.scales) - hidden) @ self.second.T
        is_linear = not getattr(self.module, "has_post_expert_norm", False)
        if (
            self.routed.errors is not None and is_linear
        ):  # a token's experts share its error, in proportion to their gates
            total = self.routed.gates[self.tokens].square().sum(1, keepdim=True).clamp(min=1e-12)
            errors += self.routed.errors[self.tokens] * (self.gates / total)
        self.second += regression.correction(hidden * self.worth, errors * self.worth)
        return self.statistics(hidden), None


def solve_experts(
    recipe: Recipe, pair: list[Layer], schemes: list[Scheme], dtype: torch.dtype, routed: Routed
) -> tuple[list[QuantizedWeight], int]:
    """Both projections, and how many experts no token chose."""
    count, height, _ = pair[0].shape
    device, solver, scaling = float_weight(pair[0].slot).device, recipe.calibrated_solver, recipe.scaling
    up = _up_rows(pair[0].slot.module, height, device) if scaling and not scaling.needs_sample else None
    routed = Routed(*(None if part is None else part.to(device) for part in routed))  # type: ignore[arg-type]
    firsts: list[QuantizedWeight] = []
    seconds: list[QuantizedWeight] = []
    size = batch_size(pair, device)[0]
    for start in range(0, count, size):
        batch = [_Expert(pair, number, routed) for number in range(start, min(start + size, count))]
        if scaling and up is not None:
            for expert in batch:
                expert.fold(scaling.find, schemes[1], up)
        prepared = [solver.prepare(expert.statistics(routed.inputs[expert.tokens]), None) for expert in batch]
        firsts += solver.solve([expert.first for expert in batch], schemes[0], dtype, prepared, None)
        prepared = [solver.prepare(*e.second_inputs(first)) for e, first in zip(batch, firsts[start:], strict=True)]
        seconds += solver.solve([expert.second for expert in batch], schemes[1], dtype, prepared, None)
        del batch, prepared  # before the next are made
    idle = count - len(routed.ids[routed.ids < count].unique())
    return [QuantizedWeight.stack(firsts), QuantizedWeight.stack(seconds)], idle
