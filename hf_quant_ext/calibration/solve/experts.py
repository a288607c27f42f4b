"""Calibrates fused experts. Each has its own statistics, and as many as memory allows are solved together."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hf_quant_kernels import QuantizedWeight, Scheme, dequantize

from ...algorithms import regression
from ...algorithms.recipe import InputStatistics, Recipe
from ...model.structure import Layer
from ...nn import float_weight
from ...nn.experts import Experts, activate, route_sorted, takes_sorted_tokens, traits
from ...utils import workspace
from ...utils.devices import total_memory
from ..capture.runner import watching
from .sharing import gather_weights
from .statistics import HessianSum, Tokens, real_rows, shrunk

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
    """What a module of experts receives, and with error compensation, the last two fields of its `Tokens`."""

    inputs: Tensor  # [T, K]
    ids: Tensor  # [T, S]
    gates: Tensor  # [T, S]
    weights: Tensor | None = None  # [T, 1]
    errors: Tensor | None = None  # [T, N]

    def compensating(self, tokens: Tokens) -> "Routed":
        """Unchanged for experts that take sorted tokens, whose rows are not those of the block."""
        if len(tokens.weights) != len(self.inputs):
            return self
        return self._replace(
            weights=tokens.weights.cpu(), errors=None if tokens.errors is None else tokens.errors.cpu()
        )


@contextlib.contextmanager
def capturing_routing(module: Experts, mask: Tensor | None) -> Iterator[list[Routed]]:
    """Fills up, on the CPU, with what the module receives from one batch."""
    seen: list[Routed] = []

    def note(_: Any, inputs: list[Any]) -> None:
        if not takes_sorted_tokens(module):
            seen.append(Routed(*(real_rows(given, mask).cpu() for given in inputs[:3])))
            return
        count = module.down_proj.shape[0]
        parts = [real_rows(x, None if mask is None else mask.repeat(count, 1)) for x in route_sorted(module, inputs[0])]
        seen.append(Routed(*(part[parts[1][:, 0] < count].cpu() for part in parts)))

    with watching([module], note):
        yield seen


def gather_routing(own: list[Routed]) -> Routed | None:
    """Of all batches and ranks. None if no token reaches the module."""
    copies = [tuple(None if x is None else x.clone() for x in part) for part in own]  # a view is sent with its whole
    parts = list(itertools.chain(*workspace.ranks().gather(copies)))
    fields: list[Any] = [
        None if any(x is None for x in field) else torch.cat(field) for field in zip(*parts, strict=True)
    ]
    return Routed(*fields) if parts else None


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
        self.weights = None
        if routed.weights is not None:
            borrowed = _BORROWED * routed.gates.abs().mean()
            self.weights = routed.weights[self.tokens] * self.gates.abs().clamp(min=borrowed)
        self.wanted = self.hidden(self.first)

    def hidden(self, first: Tensor) -> Tensor:
        return activate(self.module, F.linear(self.routed.inputs[self.tokens], first, self.bias))

    def statistics(self, rows: Tensor) -> InputStatistics:
        if self.weights is None:
            return HessianSum(rows).total()
        return shrunk(HessianSum(rows * self.weights).total())

    def fold(self, find_scales: Callable[..., Tensor], scheme: Scheme, up: slice) -> None:
        columns = torch.arange(self.second.shape[1], device=self.second.device)
        scales = find_scales([self.second], HessianSum(self.wanted).total(), scheme, columns)
        self.first[up] /= scales[:, None]
        self.second *= scales
        self.wanted /= scales

    def second_inputs(self, first: QuantizedWeight) -> InputStatistics:
        """With error compensation, the second matrix first moves to make up for the rounding of `first`."""
        if self.weights is None:
            return self.statistics(self.wanted)
        hidden = self.hidden(dequantize(first, torch.float32))
        errors = (self.wanted - hidden) @ self.second.T
        if self.routed.errors is not None and not getattr(self.module, "has_post_expert_norm", False):
            # A token's experts share its error, in proportion to their gates.
            total = self.routed.gates[self.tokens].square().sum(1, keepdim=True).clamp(min=1e-12)
            errors += self.routed.errors[self.tokens] * (self.gates / total)
        self.second += regression.correction(hidden * self.weights, errors * self.weights)
        return self.statistics(hidden)


def solve_experts(
    recipe: Recipe, pair: list[Layer], schemes: list[Scheme], dtype: torch.dtype, routed: Routed
) -> tuple[list[QuantizedWeight], int]:
    """Both projections, and how many experts no token chose. Each rank solves some of them."""
    count, height, _ = pair[0].shape
    device, solver, scaling = float_weight(pair[0].slot).device, recipe.calibrated_solver, recipe.scaling
    up = _up_rows(pair[0].slot.module, height, device) if scaling and not scaling.needs_sample else None
    routed = Routed(*(None if part is None else part.to(device) for part in routed))  # type: ignore[arg-type]
    firsts: list[QuantizedWeight] = []
    seconds: list[QuantizedWeight] = []
    size = batch_size(pair, device)[0]
    own = range(count)[workspace.ranks().share(count)]
    for start in range(0, len(own), size):
        batch = [_Expert(pair, number, routed) for number in own[start : start + size]]
        if scaling and up is not None:
            for expert in batch:
                expert.fold(scaling.find, schemes[1], up)
        prepared = [solver.prepare(e.statistics(routed.inputs[e.tokens]), schemes[0], [e.first]) for e in batch]
        firsts += solver.solve([expert.first for expert in batch], schemes[0], dtype, prepared, None)
        prepared = [
            solver.prepare(e.second_inputs(first), schemes[1], [e.second])
            for e, first in zip(batch, firsts[start:], strict=True)
        ]
        seconds += solver.solve([expert.second for expert in batch], schemes[1], dtype, prepared, None)
        del batch, prepared  # before the next are made
    idle = count - len(routed.ids[routed.ids < count].unique())
    solved = zip((firsts, seconds), schemes, (layer.shape[2] for layer in pair), strict=True)
    return [QuantizedWeight.stack(gather_weights(*parts, device)) for parts in solved], idle
