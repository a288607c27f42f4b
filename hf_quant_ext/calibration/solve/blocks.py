"""Quantizes one block from its inputs: folds the recipe's channel scales, and runs its solver."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from hf_quant_kernels import QuantizedWeight, Scheme, dequantize

from ...algorithms.activations import Sample
from ...algorithms.recipe import InputStatistics, Recipe
from ...algorithms.solve import each_matrix, round_to_nearest
from ...model.structure import Layer, fused_sets, shared_absmax
from ...nn import float_weight
from ...utils import workspace
from ...utils.messages import with_layer_name
from ..activations.static import with_input_scales
from ..capture.block_inputs import BlockInputs
from ..capture.runner import BlockRunner, running_packed
from ..capture.shared_inputs import SharedInput
from ..effort import Effort
from . import folding
from .error_compensation import FloatStream, ResidualAdd, Targets, find_residual_add, residual_errors
from .experts import Routed, capturing_routing, gather_routing, solve_experts
from .gradients import output_statistics, row_costs
from .probe import Probe, Traces
from .shared_input import Matrix, solve_layers
from .statistics import InputSums, Tokens, real_rows, shrunk, sink_weights

# Solving a block's inputs one after another runs it once for each. With more than this, as where each expert is a
# module, they are all solved in one stage.
_MAX_STAGES = 12
_SAMPLE_ROWS = 1024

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
        # Rounded activations leave far more error than the weights do, and no weight compensates for it.
        compensates = effort.compensates_errors and not any(scheme.rounds_inputs for scheme in schemes.values())
        self.stream = FloatStream() if compensates else None
        self.gradients: dict[nn.Module, dict[int, Tensor]] = {}  # at the blocks' outputs, for a row solver
        self.traces: Traces = {}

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


class _Block:
    def __init__(self, solver: BlockSolver, runner: BlockRunner, layers: list[Layer], calls: list[BlockInputs]) -> None:
        self.solver, self.runner, self.layers, self.calls = solver, runner, layers, calls
        self.sizes = workspace.ranks().gather([call.hidden.shape[:-1].numel() for call in calls])  # by rank
        self.is_reached, self.probe = any(self.sizes), Probe(runner, calls, self.sizes, solver.traces)
        self.schemes = {layer: solver.schemes[layer.name] for layer in layers}
        self.dense = [layer for layer in layers if not layer.is_experts]
        self.pairs = fused_sets([layer for layer in layers if layer.is_experts])
        self.groups = self.probe.shared_inputs(self.dense) if self.is_reached else []
        self.recipe = solver.recipe
        self.rounds_inputs = any(scheme.rounds_inputs for scheme in self.schemes.values())
        self.is_sequential = self.is_reached and solver.stream is not None and len(self.groups) <= _MAX_STAGES
        self.residual_adds: dict[nn.Module, ResidualAdd] = {}
        if self.is_sequential:
            sets = [group.layers for group in self.groups] + [pair[1:] for pair in self.pairs]
            found = self.probe.traced(ResidualAdd, sets, lambda n: find_residual_add(runner, self.probe.call, sets[n]))
            self.residual_adds = {same[0].slot.module: add for same, add in zip(sets, found, strict=True) if add}
        readers = [add.module(runner) for add in self.residual_adds.values()]
        self.targets: Targets = solver.stream.advance(runner, calls, readers) if solver.stream else []
        self.reached: set[Layer] = set()
        self.outputs: dict[Layer, InputStatistics] = {}  # for a row solver
        self.row_costs: dict[Layer, Tensor] = {}  # where rows are coded together

    def _observe(self, number: int, modules: list[nn.Module], compensates: bool) -> dict[nn.Module, Tokens]:
        """Runs the block on one of its calls, and gives what these modules receive."""
        call, found = self.calls[number], {}
        adds = {module: add for module, add in self.residual_adds.items() if compensates and module in modules}
        readers = {module: add.module(self.runner) for module, add in adds.items()}
        seen = self.runner.read(call, [*modules, *readers.values()])
        for module in (module for module in modules if module in seen):
            x = seen[module]
            if x.dim() == 2 and len(x) == call.hidden.shape[:-1].numel():  # as experts take their tokens
                x = x.unflatten(0, call.hidden.shape[:-1])
            weights, errors = sink_weights(x, call.mask, call.hidden), None
            if module in adds and (reader := readers[module]) in seen and reader in self.targets[number]:
                target = self.targets[number][reader].to(x.device).reshape(*x.shape[:-1], -1)
                limit = self.recipe.max_token_energy
                lacking, by_size = residual_errors(target, seen[reader].reshape_as(target), adds[module].gain, limit)
                weights, errors = weights * by_size, real_rows(lacking, call.mask)
            if len(rows := real_rows(x, call.mask)):
                found[module] = Tokens(rows, real_rows(weights, call.mask), errors)
        return found

    def _statistics(
        self, groups: list[SharedInput], to_solve: bool
    ) -> Iterator[tuple[SharedInput, list[InputStatistics]]]:
        """For each input that any token reaches. `to_solve` cuts it into panels, and compensates for earlier errors."""
        tokens = sum(map(sum, self.sizes))
        sample_rows = max(16, _SAMPLE_ROWS // sum(map(len, self.sizes))) if self.rounds_inputs else 0
        sums = {
            group.module: InputSums(
                self._panel_count(group) if to_solve else 1, tokens < group.layers[0].shape[1], sample_rows
            )
            for group in groups
        }
        for number in range(len(self.calls)) if groups else ():
            received = self._observe(number, list(sums), compensates=to_solve)
            for module in list(received):
                sums[module].add(received.pop(module))  # and freed, before the next call runs
        for group in groups:
            with with_layer_name(group.layers[0].name):
                panels = sums.pop(group.module).finish(float_weight(group.layers[0].slot))
            if panels:
                yield group, panels

    def solve(self) -> Solution:
        """The first attempt that beats plain rounding on the whole block's output, or else the best."""
        if not self.is_reached:
            return self._attempt({}, calibrated=False)
        scales = self._proven_scales()
        if self.rounds_inputs:
            return self._attempt(scales)  # the error that matters here is the activations', and the scales weighed it
        if self.recipe.scaling is not None:  # whose trials have changed the weights
            self.runner.reset()
        self.probe.expect(self.targets[0].get(None) if self.is_sequential and self.calls else None)
        plain = self.probe.error((x, round_to_nearest(float_weight(x.slot), self.schemes[x])) for x in self.layers)
        tried = []
        fallbacks: list[tuple[_Scales, bool]] = [({}, True), ({}, False)]
        for chosen, calibrated in [(scales, True), *fallbacks] if scales else fallbacks:
            solution = self._attempt(chosen, calibrated)
            stale = [x for x in self.layers if x.is_experts or not (calibrated and x in self.reached)]
            weights = ((x, dequantize(solution.weights[x], torch.float32)) for x in stale)
            if (error := self.probe.error(weights)) <= plain:
                return solution
            tried.append((error, solution))
        return min(tried, key=lambda pair: pair[0])[1]

    def _proven_scales(self) -> _Scales:
        if (scaling := self.recipe.scaling) is None:
            return {}
        found, sets = {}, [group.layers for group in self.groups]
        folds = self.probe.traced(
            folding.Fold, sets, lambda n: folding.discover(self.runner, self.probe.call, self.groups[n], self.dense)
        )
        foldable = {group: fold for group, fold in zip(self.groups, folds, strict=True) if fold is not None}
        for group, (inputs,) in self._statistics(list(foldable), to_solve=False):
            weights = [float_weight(layer.slot) for layer in group.layers]
            scales = scaling.find(weights, inputs, self.schemes[group.layers[0]], foldable[group].source)
            found[group] = foldable[group], folding.exactly_foldable(self.runner, foldable[group], scales)
        proven = self.probe.run(lambda: {self.groups.index(g): pair[1] for g, pair in self._holding(found).items()})
        return {self.groups[number]: (foldable[self.groups[number]], scales) for number, scales in proven.items()}

    def _holding(self, found: _Scales) -> _Scales:
        """Those that leave the block's output as it is."""
        expected = self.runner.run(self.probe.call)

        def holds(chosen: _Scales) -> bool:
            self._fold(chosen)
            return folding.unchanged(self.runner, self.probe.call, expected)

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
        samples: dict[Layer, Sample] = {}
        if calibrated:
            with contextlib.ExitStack() as solved:
                samples = self._solve_dense(solution, absmax, solved)
                self._solve_experts(solution)
        for layer in (layer for layer in self.layers if layer not in solution.weights):
            dense, scheme, dtype = float_weight(layer.slot), self.schemes[layer], self._dtype(layer)
            solution.weights[layer] = each_matrix(self.recipe.solver.solve, dense, scheme, dtype, absmax.get(layer))
            if layer not in self.reached:
                solution.unreached.append(layer.name)
        solution.weights |= with_input_scales(solution.weights, samples, self.recipe.force_static)
        return solution

    def _solve_dense(
        self, solution: Solution, absmax: dict[Layer, float], solved: contextlib.ExitStack
    ) -> dict[Layer, Sample]:
        """Each stage sees the rounding of those before it. Returns samples of the inputs, where those are rounded."""
        if (gradients := self.solver.gradients.pop(self.runner.block, None)) is not None and self.is_sequential:
            self.outputs = output_statistics(self.runner, self.dense, self.calls, gradients)
        if self.is_sequential and any(self.schemes[x].row_unit > 1 and x not in self.outputs for x in self.dense):
            self.row_costs = row_costs(self.runner, self.dense, self.calls)
        samples = {}
        for stage in [[group] for group in self.groups] if self.is_sequential else [self.groups]:
            for group, panels in self._statistics(stage, to_solve=True):
                panels = panels if self.solver.stream is None else list(map(shrunk, panels))
                self.reached.update(group.layers)
                matrices = [self._matrix(layer, absmax.get(layer)) for layer in group.layers]
                for layer, weight in zip(group.layers, solve_layers(self.recipe, matrices, panels), strict=True):
                    solution.weights[layer] = weight
                    float_weight(layer.slot).copy_(dequantize(weight, torch.float32))
                    solved.enter_context(running_packed(layer.slot.module, weight))
                    if panels[0].sample is not None:
                        samples[layer] = panels[0].sample
                del panels, matrices  # before the next stage's are summed
        return samples

    def _panel_count(self, group: SharedInput) -> int:
        schemes = [self.schemes[layer] for layer in group.layers]
        return self.solver.effort.panel_count(group.layers[0].shape[1], schemes, self.recipe.super_block)

    def _matrix(self, layer: Layer, absmax: float | None) -> Matrix:
        outputs, costs = self.outputs.pop(layer, None), self.row_costs.get(layer)
        return Matrix(float_weight(layer.slot), self.schemes[layer], self._dtype(layer), absmax, outputs, costs)

    def _routed(self, number: int, module: nn.Module) -> list[Routed]:
        with capturing_routing(module, self.calls[number].mask) as seen:
            if not self.is_sequential:
                self.runner.run(self.calls[number])
                return seen
            received = self._observe(number, [module], compensates=True)
        # A module that runs twice in a block has weights for its first tokens alone.
        return [seen[0].compensating(received[module])] if len(seen) == 1 and received else seen

    def _solve_experts(self, solution: Solution) -> None:
        for pair in self.pairs:
            own = [part for number in range(len(self.calls)) for part in self._routed(number, pair[0].slot.module)]
            if (routed := gather_routing(own)) is None:
                continue
            schemes = [self.schemes[layer] for layer in pair]
            with with_layer_name(pair[0].name):
                weights, idle = solve_experts(self.recipe, pair, schemes, self._dtype(pair[0]), routed)
            solution.weights.update(zip(pair, weights, strict=True))
            solution.idle_experts += idle
            self.reached.update(pair)
