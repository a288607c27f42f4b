"""Quantizes one block from its inputs: folds the recipe's channel scales, and runs its solver."""

import itertools
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from hf_quant_kernels import QuantizedWeight, Scheme, dequantize

from ..algorithms import activations
from ..algorithms.recipe import Recipe
from ..algorithms.solve import each_matrix, round_to_nearest
from ..model.structure import Layer, fused_sets, shared_absmax
from ..nn import float_weight
from ..utils.messages import with_layer_name
from . import folding
from .experts import solve_experts
from .lockstep import BlockInputs
from .runner import BlockRunner, token_errors
from .statistics import SharedInput, find_shared_inputs, gather

# A layer stays dynamic if a static scale leaves more than this squared relative error, and twice dynamic's.
_STATIC_DAMAGE = 1e-3

# Each input's channel scales, and where they fold.
_Scales = dict[SharedInput, tuple[folding.Fold, Tensor]]


@dataclass
class Solution:
    weights: dict[Layer, QuantizedWeight] = field(default_factory=dict)
    vectors: dict[Tensor, Tensor] = field(default_factory=dict)  # new values for norm weights and biases
    unreached: list[str] = field(default_factory=list)
    idle_experts: int = 0


class BlockSolver:
    def __init__(self, schemes: dict[str, Scheme], recipe: Recipe) -> None:
        self.schemes, self.recipe = schemes, recipe
        self._folds: dict[Any, list[folding.Fold | None]] = {}  # blocks that are built alike are traced once

    @torch.no_grad()
    def solve(self, block: nn.Module, layers: list[Layer], calls: list[BlockInputs], device: torch.device) -> Solution:
        runner = BlockRunner(block, device)
        try:
            return _Block(self, runner, layers, calls).solve()
        finally:
            runner.close()

    def folds(
        self, runner: BlockRunner, groups: list[SharedInput], layers: list[Layer], probe: BlockInputs
    ) -> list[folding.Fold | None]:
        names = {module: name for name, module in runner.block.named_modules()}
        build = [(name, type(module)) for module, name in names.items()]
        key = repr(
            (build, [[(names[x.slot.module], x.shape) for x in group.layers] for group in groups], runner.device)
        )
        if key not in self._folds:
            self._folds[key] = [folding.discover(runner, probe, group, layers) for group in groups]
        return self._folds[key]


class _Block:
    def __init__(self, solver: BlockSolver, runner: BlockRunner, layers: list[Layer], calls: list[BlockInputs]) -> None:
        self.solver, self.runner, self.layers, self.probe = solver, runner, layers, calls[0] if calls else None
        self.schemes = {layer: solver.schemes[layer.name] for layer in layers}
        self.dense = [layer for layer in layers if not layer.is_experts]
        self.pairs = fused_sets([layer for layer in layers if layer.is_experts])
        self.groups = find_shared_inputs(runner, self.dense, calls[0]) if calls else []
        sampled = any(scheme.activations for scheme in self.schemes.values())
        self.routed = gather(runner, self.groups, [pair[0].slot.module for pair in self.pairs], calls, sampled)
        self.inputs = {group: group.statistics() for group in self.groups if group.tokens}

    def solve(self) -> Solution:
        """The first attempt that beats plain rounding on the whole block's output, or else the best."""
        if self.probe is None:
            return self._attempt({}, calibrated=False)
        expected = self.runner.run(self.probe)
        scales = self._proven_scales(self.probe, expected)
        if any(scheme.activations for scheme in self.schemes.values()):
            return self._attempt(scales)  # the error that matters here is the activations', and the scales weighed it
        self.runner.reset()
        plain = self._error({x: round_to_nearest(float_weight(x.slot), self.schemes[x]) for x in self.layers}, expected)
        tried = []
        fallbacks: list[tuple[_Scales, bool]] = [({}, True), ({}, False)]
        for chosen, calibrated in [(scales, True), *fallbacks] if scales else fallbacks:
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
        errors = token_errors(self.runner.run(self.probe), expected)
        return float(errors[0].mean().nan_to_num(torch.inf)) if errors else 0.0

    def _proven_scales(self, probe: BlockInputs, expected: list[Tensor]) -> _Scales:
        if (scaling := self.solver.recipe.scaling) is None:
            return {}
        found = {}
        for group, fold in zip(
            self.groups, self.solver.folds(self.runner, self.groups, self.dense, probe), strict=True
        ):
            if fold is None or group not in self.inputs:
                continue
            weights = [float_weight(layer.slot) for layer in group.layers]
            scales = scaling.find(weights, self.inputs[group], self.schemes[group.layers[0]], fold.source)
            found[group] = fold, folding.exactly_foldable(self.runner, fold, scales)

        def holds(chosen: _Scales) -> bool:
            self._fold(chosen)
            return folding.unchanged(self.runner, probe, expected)

        if not found or holds(found):
            return found
        found = {group: pair for group, pair in found.items() if holds({group: pair})}
        return found if holds(found) else {}

    def _fold(self, scales: _Scales) -> list[Tensor]:
        self.runner.reset()
        return [vector for group, pair in scales.items() for vector in folding.apply(self.runner, group, *pair)]

    def _dtype(self, layer: Layer) -> torch.dtype:
        return self.runner.dtype(getattr(layer.slot.module, layer.slot.attribute))

    def _attempt(self, scales: _Scales, calibrated: bool = True) -> Solution:
        solution = Solution(vectors={v: v.data.to(self.runner.dtype(v), copy=True) for v in self._fold(scales)})
        absmax = shared_absmax(self.dense, self.solver.schemes)
        if calibrated:
            for group in self.inputs:
                solution.weights |= self._solve_group(group, scales[group][1] if group in scales else None, absmax)
            self._solve_experts(solution)
        reached, solve = {layer for group in self.inputs for layer in group.layers}, self.solver.recipe.solver.solve
        for layer in (layer for layer in self.layers if layer not in solution.weights):
            dense, scheme = float_weight(layer.slot), self.schemes[layer]
            solution.weights[layer] = each_matrix(solve, dense, scheme, self._dtype(layer), absmax.get(layer))
            if layer not in reached and layer.slot.module not in self.routed:
                solution.unreached.append(layer.name)
        self._set_input_scales(solution, scales)
        return solution

    def _solve_group(
        self, group: SharedInput, scales: Tensor | None, absmax: dict[Layer, float]
    ) -> dict[Layer, QuantizedWeight]:
        solver, layers = self.solver.recipe.calibrated_solver, group.layers
        prepared = solver.prepare(self.inputs[group], scales)

        def solve(matrix: Tensor, like: Layer) -> QuantizedWeight:
            return solver.solve([matrix], self.schemes[like], self._dtype(like), [prepared], absmax.get(like))[0]

        if len({(self.schemes[x], self._dtype(x)) for x in layers}) > 1 or self.schemes[layers[0]].shared_rows != 1:
            return {layer: solve(float_weight(layer.slot), layer) for layer in layers}
        # Rows are independent, so one pass serves all the layers.
        whole = solve(torch.cat([float_weight(layer.slot) for layer in layers]), layers[0])
        ends = zip(layers, itertools.accumulate(layer.shape[0] for layer in layers), strict=True)
        return {layer: whole.part(0, end - layer.shape[0], end).map(Tensor.clone) for layer, end in ends}

    def _solve_experts(self, solution: Solution) -> None:
        for pair in self.pairs:
            if (routed := self.routed.get(pair[0].slot.module)) is not None:
                schemes = [self.schemes[layer] for layer in pair]
                with with_layer_name(pair[0].name):
                    weights, idle = solve_experts(self.solver.recipe, pair, schemes, self._dtype(pair[0]), *routed)
                solution.weights.update(zip(pair, weights, strict=True))
                solution.idle_experts += idle

    def _set_input_scales(self, solution: Solution, scales: _Scales) -> None:
        """Siblings that servers fuse share one static scale, or are all dynamic."""
        found: dict[Layer, Tensor] = {}
        for group, inputs in self.inputs.items():
            for layer in (layer for layer in group.layers if self.schemes[layer].activations == "static"):
                assert inputs.sample is not None
                sample = inputs.sample.divided(scales[group][1]) if group in scales else inputs.sample
                weight, scheme = float_weight(layer.slot), self.schemes[layer]
                scale = activations.static_scale(sample, weight, scheme)
                static, dynamic = (activations.rounding_error(sample, weight, scheme, s) for s in (scale, None))
                if self.solver.recipe.force_static or static <= max(_STATIC_DAMAGE, 2 * dynamic):
                    found[layer] = scale
        for same in fused_sets([layer for layer in self.dense if self.schemes[layer].activations == "static"]):
            for layer in same:
                packed = solution.weights[layer]
                if all(other in found for other in same):
                    scale = torch.stack([found[other] for other in same]).amax(0)
                    solution.weights[layer] = packed.replace(
                        input_scale=scale.clamp(min=2.0**-24).to(packed.scales.dtype)
                    )
                else:
                    solution.weights[layer] = packed.replace(scheme=packed.scheme._replace(activations="dynamic"))
