"""Experiments on a block. They run on one batch, the probe, and so on the one rank that has it."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor

from ...model.structure import Layer
from ...nn import float_weight
from ...utils import workspace
from ..capture.block_inputs import BlockInputs
from ..capture.runner import BlockRunner, token_errors
from ..capture.shared_inputs import SharedInput, as_described, described, find_shared_inputs

# What experiments have shown of the blocks' structure. Blocks that are built alike are traced once.
Traces = dict[str, list[Any]]


class Probe:
    def __init__(self, runner: BlockRunner, calls: list[BlockInputs], sizes: list[list[int]], traces: Traces) -> None:
        """`sizes` has the tokens of each rank's calls. The probe is the smallest of their first ones."""
        self._runner, self._calls, self._traces = runner, calls, traces
        self._rank = min(((own[0], rank) for rank, own in enumerate(sizes) if own), default=(0, 0))[1]
        self._expected: list[Tensor] | None = None

    @property
    def call(self) -> BlockInputs:
        """For use within an experiment."""
        return self._calls[0]

    def run(self, experiment: Callable[[], Any]) -> Any:
        """Every rank gets the result."""
        return workspace.ranks().from_rank(self._rank, experiment, self._runner.device)

    def _key(self, kind: type, sets: list[list[Layer]]) -> str:
        names = {module: name for name, module in self._runner.block.named_modules()}
        build = [(name, type(module)) for module, name in names.items()]
        layers = [[(names[x.slot.module], x.shape) for x in same] for same in sets]
        return repr((kind, build, layers, self._runner.device))

    def traced(self, kind: Any, sets: list[list[Layer]], trace: Callable[[int], Any]) -> list[Any]:
        """For each set of layers, a named tuple of that `kind`, or None."""
        if (key := self._key(kind, sets)) not in self._traces:
            found = self.run(lambda: [tuple(trace(number) or ()) for number in range(len(sets))])
            self._traces[key] = [kind(*fields) if fields else None for fields in found]
        return self._traces[key]

    def shared_inputs(self, layers: list[Layer]) -> list[SharedInput]:
        block, key = self._runner.block, self._key(SharedInput, [layers])
        if (found := self._traces.get(key)) is None:
            found = self.run(lambda: described(find_shared_inputs(self._runner, layers, self.call), block, layers))
            if all(earlier for _, _, earlier in found):  # or the probe has missed a layer, as it may an expert's
                self._traces[key] = found
        return as_described(found, block, layers)

    def expect(self, target: Tensor | None) -> None:
        """What errors are measured from: the float model's output, or else what the block gives as it is now."""

        def note() -> None:
            found = self._runner.run(self.call) if target is None else [self._runner.added_to(self.call, target)]
            self._expected = found[:1]

        self.run(note)

    def error(self, weights: Iterable[tuple[Layer, Tensor]]) -> float:
        """Of the block's output, with these weights in place."""

        def measure() -> float:
            assert self._expected is not None
            for layer, weight in weights:
                float_weight(layer.slot).copy_(weight)
            errors = token_errors(self._runner.run(self.call)[: len(self._expected)], self._expected)
            return float(errors[0].mean().nan_to_num(float("inf"))) if errors else 0.0

        return self.run(measure)
