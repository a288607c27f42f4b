"""Quantizes one block from its inputs: scaling, weighted grids and error feedback."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from hf_quant_kernels import QuantizedWeight, Scheme, dequantize

from ..algorithms import activations, feedback, scaling
from ..algorithms.solve import each_matrix, round_to_nearest, solve
from ..messages import naming_errors
from ..nn import float_weight
from ..structure import Layer, fused_sets
from . import folding
from .bench import Bench, token_errors
from .experts import solve_experts
from .lockstep import Call
from .statistics import Group, find_groups, gather, mirrored

# A layer stays dynamic if a static scale leaves more than this squared relative error, and twice dynamic's.
_STATIC_DAMAGE = 1e-3


@dataclass
class Solution:
    weights: dict[Layer, QuantizedWeight] = field(default_factory=dict)
    vectors: dict[Tensor, Tensor] = field(default_factory=dict)  # new values for norm weights and biases
    unreached: list[str] = field(default_factory=list)
    idle_experts: int = 0


class BlockSolver:
    def __init__(self, schemes: dict[str, Scheme], force_static: bool) -> None:
        self.schemes, self.force_static = schemes, force_static
        self._folds: dict[Any, list[folding.Fold | None]] = {}  # blocks that are built alike are traced once

    @torch.no_grad()
    def solve(self, block: nn.Module, layers: list[Layer], calls: list[Call], device: torch.device) -> Solution:
        bench = Bench(block, device)
        try:
            return _Block(self, bench, layers, calls).solve()
        finally:
            bench.close()

    def folds(self, bench: Bench, groups: list[Group], layers: list[Layer], probe: Call) -> list[folding.Fold | None]:
        names = {module: name for name, module in bench.block.named_modules()}
        build = [(name, type(module)) for module, name in names.items()]
        key = repr((build, [[(names[x.slot.module], x.shape) for x in group.layers] for group in groups], bench.device))
        if key not in self._folds:
            self._folds[key] = [folding.discover(bench, probe, group, layers) for group in groups]
        return self._folds[key]


class _Block:
    def __init__(self, solver: BlockSolver, bench: Bench, layers: list[Layer], calls: list[Call]) -> None:
        self.solver, self.bench, self.layers, self.probe = solver, bench, layers, calls[0] if calls else None
        self.schemes = {layer: solver.schemes[layer.name] for layer in layers}
        self.dense = [layer for layer in layers if not layer.is_experts]
        self.pairs = fused_sets([layer for layer in layers if layer.is_experts])
        self.groups = find_groups(bench, self.dense, calls[0]) if calls else []
        sampled = any(scheme.activations for scheme in self.schemes.values())
        self.routed = gather(bench, self.groups, [pair[0].slot.module for pair in self.pairs], calls, sampled)
        self.hessians: dict[Group, Tensor] = {}
        for group in self.groups:
            if group.hessian is not None:
                with naming_errors(group.layers[0].name):
                    self.hessians[group] = mirrored(group.hessian)

    def solve(self) -> Solution:
        """The first attempt that beats plain rounding on the whole block's output, or else the best."""
        if self.probe is None:
            return self._attempt({}, calibrated=False)
        expected = self.bench.run(self.probe)
        scales = self._proven_scales(self.probe, expected)
        if any(scheme.activations for scheme in self.schemes.values()):
            return self._attempt(scales)  # the error that matters here is the activations', and the scales weighed it
        self.bench.reset()
        plain = self._error({x: round_to_nearest(float_weight(x.slot), self.schemes[x]) for x in self.layers}, expected)
        tried = []
        for chosen, calibrated in [(scales, True)] * bool(scales) + [({}, True), ({}, False)]:
            solution = self._attempt(chosen, calibrated)
            error = self._error({x: dequantize(w, torch.float32) for x, w in solution.weights.items()}, expected)
            if error <= plain:
                return solution
            tried.append((error, solution))
        return min(tried, key=lambda pair: pair[0])[1]

    def _error(self, weights: dict[Layer, Tensor], expected: list[Tensor]) -> float:
        assert self.probe is not None
        for layer, weight in weights.items():
            float_weight(layer.slot).copy_(weight)
        errors = token_errors(self.bench.run(self.probe), expected)
        return float(errors[0].mean().nan_to_num(torch.inf)) if errors else 0.0

    def _proven_scales(self, probe: Call, expected: list[Tensor]) -> dict[Group, tuple[folding.Fold, Tensor]]:
        if all(scheme.number == "fp8" for scheme in self.schemes.values()):
            return {}  # a float's precision does not depend on its scale
        found = {}
        for group, fold in zip(self.groups, self.solver.folds(self.bench, self.groups, self.dense, probe), strict=True):
            if fold is None or group not in self.hessians:
                continue
            scheme, weights = self.schemes[group.layers[0]], [float_weight(layer.slot) for layer in group.layers]
            if scheme.activations:
                scales = scaling.for_activations(weights, group.sample(), scheme, fold.source)
            else:
                size = scheme.group_size or len(fold.source)
                scales = scaling.for_weights(weights, self.hessians[group].diagonal(), size, fold.source)
            found[group] = fold, folding.storable(self.bench, fold, scales)

        def holds(chosen: dict[Group, tuple[folding.Fold, Tensor]]) -> bool:
            self._fold(chosen)
            return folding.unchanged(self.bench, probe, expected)

        if not found or holds(found):
            return found
        found = {group: pair for group, pair in found.items() if holds({group: pair})}
        return found if holds(found) else {}

    def _fold(self, scales: dict[Group, tuple[folding.Fold, Tensor]]) -> list[Tensor]:
        self.bench.reset()
        return [vector for group, pair in scales.items() for vector in folding.apply(self.bench, group, *pair)]

    def _dtype(self, layer: Layer) -> torch.dtype:
        return self.bench.dtype(getattr(layer.slot.module, layer.slot.attribute))

    def _attempt(self, scales: dict[Group, tuple[folding.Fold, Tensor]], calibrated: bool = True) -> Solution:
        solution = Solution(vectors={v: v.data.to(self.bench.dtype(v), copy=True) for v in self._fold(scales)})
        peaks = {}
        for same in fused_sets([layer for layer in self.dense if self.schemes[layer].shared_rows is None]):
            peaks.update(dict.fromkeys(same, max(float(float_weight(layer.slot).abs().max()) for layer in same)))
        for group, hessian in self.hessians.items() if calibrated else ():
            known = feedback.prepare(hessian, group.tokens, scales[group][1] if group in scales else None)
            matrices = [float_weight(layer.slot) for layer in group.layers]
            kinds = {(self.schemes[layer], self._dtype(layer)) for layer in group.layers}
            if len(kinds) == 1 and self.schemes[group.layers[0]].shared_rows == 1:  # rows are independent
                whole, start = solve(torch.cat(matrices), *kinds.pop(), known), 0
                for layer in group.layers:
                    solution.weights[layer] = whole.part(0, start, start := start + layer.shape[0]).map(Tensor.clone)
            else:
                for layer, matrix in zip(group.layers, matrices, strict=True):
                    solution.weights[layer] = solve(
                        matrix, self.schemes[layer], self._dtype(layer), known, peaks.get(layer)
                    )
        for pair in self.pairs if calibrated else ():
            if (inputs := self.routed.get(pair[0].slot.module)) is not None:
                with naming_errors(pair[0].name):
                    schemes = [self.schemes[layer] for layer in pair]
                    weights, idle = solve_experts(pair, schemes, self._dtype(pair[0]), inputs[0], inputs[1])
                solution.weights.update(zip(pair, weights, strict=True))
                solution.idle_experts += idle
        reached = {layer for group in self.hessians for layer in group.layers}
        for layer in (layer for layer in self.layers if layer not in solution.weights):
            dense, scheme = float_weight(layer.slot), self.schemes[layer]
            solution.weights[layer] = each_matrix(solve, dense, scheme, self._dtype(layer), peak=peaks.get(layer))
            if layer not in reached and layer.slot.module not in self.routed:
                solution.unreached.append(layer.name)
        self._set_input_scales(solution, scales)
        return solution

    def _set_input_scales(self, solution: Solution, scales: dict[Group, tuple[folding.Fold, Tensor]]) -> None:
        """Siblings that servers fuse share one static scale, or are all dynamic."""
        found: dict[Layer, Tensor] = {}
        for group in self.hessians:
            for layer in (layer for layer in group.layers if self.schemes[layer].activations == "static"):
                sample = group.sample().divided(scales[group][1]) if group in scales else group.sample()
                weight, scheme = float_weight(layer.slot), self.schemes[layer]
                scale = activations.static_scale(sample, weight, scheme)
                static, dynamic = (activations.rounding_error(sample, weight, scheme, s) for s in (scale, None))
                if self.solver.force_static or static <= max(_STATIC_DAMAGE, 2 * dynamic):
                    found[layer] = scale
        for same in fused_sets([layer for layer in self.dense if self.schemes[layer].activations == "static"]):
            for layer in same:
                packed = solution.weights[layer]
                if all(other in found for other in same):
                    scale = torch.stack([found[other] for other in same]).amax(0)
                    solution.weights[layer] = packed._replace(
                        input_scale=scale.clamp(min=2.0**-24).to(packed.scales.dtype)
                    )
                else:
                    solution.weights[layer] = packed._replace(scheme=packed.scheme._replace(activations="dynamic"))
