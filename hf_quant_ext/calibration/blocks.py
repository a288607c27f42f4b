"""Quantizes one block from its inputs: folds the recipe's channel scales, and runs its solver."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from hf_quant_kernels import QuantizedWeight, Scheme, dequantize

from ..algorithms.recipe import InputStatistics, Recipe
from ..algorithms.solve import each_matrix, round_to_nearest
from ..model.structure import Layer, fused_sets, shared_absmax
from ..nn import float_weight
from ..utils.messages import with_layer_name
from . import folding
from .effort import Effort
from .experts import Routed, solve_experts
from .float_stream import FloatStream, Junction, Targets, Tokens, aim, collect, find_junction
from .gradients import output_statistics
from .lockstep import BlockInputs
from .runner import BlockRunner, token_errors
from .static_scales import with_input_scales
from .statistics import SharedInput, find_shared_inputs, gather, shrunk

# Solving inputs in turn runs the block for each. With more, as where each expert is a module, they are solved at once.
MOST_TURNS = 12

# Each input's channel scales, and where they fold.
_Scales = dict[SharedInput, tuple[folding.Fold, Tensor]]


@dataclass
class Solution:
    weights: dict[Layer, QuantizedWeight] = field(default_factory=dict)
    vectors: dict[Tensor, Tensor] = field(default_factory=dict)  # new values for norm weights and biases
    unreached: list[str] = field(default_factory=list)
    idle_experts: int = 0


class BlockSolver:
    def __init__(self, schemes: dict[str, Scheme], recipe: Recipe, effort: Effort) -> None:
        self.schemes, self.recipe, self.effort = schemes, recipe, effort
        # Rounded activations leave far more error than the weights do, and it cannot be repaid.
        is_followed = effort.follows_float and not any(scheme.rounds_inputs for scheme in schemes.values())
        self.stream = FloatStream() if is_followed else None
        self.gradients: dict[nn.Module, dict[int, Tensor]] = {}  # at the blocks' outputs, for a row solver
        self._traced: dict[Any, list[Any]] = {}

    @torch.no_grad()
    def solve(self, block: nn.Module, layers: list[Layer], calls: list[BlockInputs], device: torch.device) -> Solution:
        with contextlib.closing(BlockRunner(block, device)) as runner:
            return _Block(self, runner, layers, calls).solve()

    @torch.no_grad()
    def pass_over(self, block: nn.Module, layers: list[Layer], calls: list[BlockInputs], device: torch.device) -> None:
        """For a block that an earlier run has solved. The float stream and the traces go on as they did then."""
        self.gradients.pop(block, None)
        if self.stream is not None:
            with contextlib.closing(BlockRunner(block, device)) as runner:
                _Block(self, runner, layers, calls)

    def traced(self, what: str, runner: BlockRunner, sets: list[list[Layer]], trace: Callable[[int], Any]) -> list[Any]:
        """The result of an experiment on each set of layers. Blocks that are built alike are traced once."""
        names = {module: name for name, module in runner.block.named_modules()}
        build = [(name, type(module)) for module, name in names.items()]
        key = repr((what, build, [[(names[x.slot.module], x.shape) for x in same] for same in sets], runner.device))
        if key not in self._traced:
            self._traced[key] = list(map(trace, range(len(sets))))
        return self._traced[key]


class _Block:
    def __init__(self, solver: BlockSolver, runner: BlockRunner, layers: list[Layer], calls: list[BlockInputs]) -> None:
        self.solver, self.runner, self.layers, self.calls = solver, runner, layers, calls
        self.probe = calls[0] if calls else None
        self.schemes = {layer: solver.schemes[layer.name] for layer in layers}
        self.dense = [layer for layer in layers if not layer.is_experts]
        self.pairs = fused_sets([layer for layer in layers if layer.is_experts])
        self.groups = find_shared_inputs(runner, self.dense, calls[0]) if calls else []
        self.recipe = solver.recipe
        self.in_turn = bool(calls) and solver.stream is not None and len(self.groups) <= MOST_TURNS
        self.junctions: dict[nn.Module, Junction | None] = {}
        if self.in_turn:
            writers = [group.layers for group in self.groups] + [pair[1:] for pair in self.pairs]
            found = solver.traced("junctions", runner, writers, lambda n: find_junction(runner, calls[0], writers[n]))
            self.junctions = {same[0].slot.module: junction for same, junction in zip(writers, found, strict=True)}
        readers = [junction.module(runner) for junction in self.junctions.values() if junction]
        self.targets: Targets = solver.stream.advance(runner, calls, readers) if solver.stream else []
        self.reached: set[Layer] = set()
        self.routed: dict[nn.Module, list[Tensor]] = {}
        self.outputs: dict[Layer, InputStatistics] = {}
        self.inputs: dict[SharedInput, InputStatistics] = {}

    def _gather(self, groups: list[SharedInput]) -> None:
        sampled = any(scheme.rounds_inputs for scheme in self.schemes.values())
        self.routed = gather(self.runner, groups, [pair[0].slot.module for pair in self.pairs], self.calls, sampled)

    def solve(self) -> Solution:
        """The first attempt that beats plain rounding on the whole block's output, or else the best."""
        if self.probe is None:
            return self._attempt({}, calibrated=False)
        if self.recipe.scaling or not self.in_turn:
            self._gather(self.groups)
        self.inputs = {group: group.statistics() for group in self.groups if group.tokens}
        expected = self.runner.run(self.probe)
        scales = self._proven_scales(self.probe, expected)
        if any(scheme.rounds_inputs for scheme in self.schemes.values()):
            return self._attempt(scales)  # the error that matters here is the activations', and the scales weighed it
        if self.in_turn and None in self.targets[0] and expected:
            expected[0] = (
                expected[0] + self.targets[0][None].to(expected[0].device) - self.runner.read(self.probe, [None])[None]
            )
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
        if (scaling := self.recipe.scaling) is None:
            return {}
        found = {}
        folds = self.solver.traced(
            "folds",
            self.runner,
            [group.layers for group in self.groups],
            lambda n: folding.discover(self.runner, probe, self.groups[n], self.dense),
        )
        for group, fold in zip(self.groups, folds, strict=True):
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
        if calibrated and self.in_turn:
            self._solve_in_turn(solution, absmax)
        elif calibrated:
            for group, inputs in self.inputs.items():
                if self.solver.stream is not None:
                    inputs = shrunk(inputs.hessian.clone(), inputs.tokens)
                solution.weights |= self._solve_group(
                    group, [inputs], scales[group][1] if group in scales else None, absmax
                )
        if calibrated:
            self._solve_experts(solution)
        solve = self.recipe.solver.solve
        for layer in (layer for layer in self.layers if layer not in solution.weights):
            dense, scheme = float_weight(layer.slot), self.schemes[layer]
            solution.weights[layer] = each_matrix(solve, dense, scheme, self._dtype(layer), absmax.get(layer))
            if layer not in self.reached and layer.slot.module not in self.routed:
                solution.unreached.append(layer.name)
        samples = {
            layer: inputs.sample.divided(scales[group][1]) if group in scales else inputs.sample
            for group, inputs in self.inputs.items()
            for layer in group.layers
            if self.schemes[layer].activations == "static"
            and self.schemes[layer].rounds_inputs
            and inputs.sample is not None
        }
        solution.weights |= with_input_scales(solution.weights, samples, self.recipe.force_static)
        return solution

    def _solve_in_turn(self, solution: Solution, absmax: dict[Layer, float]) -> None:
        """Each layer sees the rounding of those before it. Those that feed a junction also repay its error."""
        if gradients := self.solver.gradients.pop(self.runner.block, None):
            self.outputs = output_statistics(self.runner, self.dense, self.calls, gradients)
        tokens = sum(call.hidden.shape[:-1].numel() for call in self.calls)
        for group in self.groups:
            first = group.layers[0]
            with with_layer_name(first.name):
                stream, is_few = self._collect(first.slot.module), tokens < first.shape[1]
                statistics = aim(float_weight(first.slot), stream, self._panel_count(group), is_few)
            for layer, weight in (self._solve_group(group, statistics, None, absmax) if statistics else {}).items():
                solution.weights[layer] = weight
                float_weight(layer.slot).copy_(dequantize(weight, torch.float32))
            del statistics  # before the next group's are made
        if self.pairs:
            self._gather([])

    def _collect(self, module: nn.Module) -> Iterator[Tokens]:
        return collect(self.runner, module, self.junctions[module], self.calls, self.targets, self.recipe.most_energy)

    def _panel_count(self, group: SharedInput) -> int:
        sizes = [self.schemes[layer].group_size for layer in group.layers]
        return self.solver.effort.panel_count(group.layers[0].shape[1], sizes, self.recipe.super_block)

    def _solve_group(
        self, group: SharedInput, panels: list[InputStatistics], scales: Tensor | None, absmax: dict[Layer, float]
    ) -> dict[Layer, QuantizedWeight]:
        """`panels` has the statistics of each run of columns that is solved by itself."""
        solver, layers = self.recipe.calibrated_solver, group.layers
        prepared = [solver.prepare(inputs, scales) for inputs in panels]
        self.reached.update(layers)

        def solve(matrix: Tensor, like: Layer) -> QuantizedWeight:
            parts = list(matrix.tensor_split(len(panels), 1))
            solved = solver.solve(parts, self.schemes[like], self._dtype(like), prepared, absmax.get(like))
            return QuantizedWeight.side_by_side(solved)

        if (by_rows := self.recipe.row_solver) and all(layer in self.outputs for layer in layers):
            return {
                x: by_rows.solve(float_weight(x.slot), self.outputs.pop(x), functools.partial(solve, like=x))
                for x in layers
            }
        if len({(self.schemes[x], self._dtype(x)) for x in layers}) > 1 or self.schemes[layers[0]].shared_rows != 1:
            return {layer: solve(float_weight(layer.slot), layer) for layer in layers}
        # Rows are independent, so one pass serves all the layers.
        whole = solve(torch.cat([float_weight(layer.slot) for layer in layers]), layers[0])
        ends = zip(layers, itertools.accumulate(layer.shape[0] for layer in layers), strict=True)
        return {layer: whole.part(0, end - layer.shape[0], end).map(Tensor.clone) for layer, end in ends}

    def _solve_experts(self, solution: Solution) -> None:
        for pair in self.pairs:
            if (received := self.routed.get(module := pair[0].slot.module)) is not None:
                routed = Routed(*received)
                routed = routed.aimed(list(self._collect(module))) if self.in_turn else routed
                schemes = [self.schemes[layer] for layer in pair]
                with with_layer_name(pair[0].name):
                    weights, idle = solve_experts(self.recipe, pair, schemes, self._dtype(pair[0]), routed)
                solution.weights.update(zip(pair, weights, strict=True))
                solution.idle_experts += idle
