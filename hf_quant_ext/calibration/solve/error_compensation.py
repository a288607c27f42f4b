"""Runs the float model beside the quantized one, so that each block can compensate for earlier blocks' errors."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from ...model.structure import Layer
from ..capture.block_inputs import BlockInputs
from ..capture.runner import BlockRunner, watching

# Each call's activations in the float model: the inputs of some modules, and under None the block's output.
Targets = list[dict[nn.Module | None, Tensor]]


class ResidualAdd(NamedTuple):
    """Where a layer's output joins the residual stream, or is otherwise next seen unchanged but for a factor."""

    reader: str | None  # the module that gets it as input, by its name within the block; None: the block's output
    gain: float

    def module(self, runner: BlockRunner) -> nn.Module | None:
        return None if self.reader is None else runner.block.get_submodule(self.reader)


def find_residual_add(runner: BlockRunner, probe: BlockInputs, layers: list[Layer]) -> ResidualAdd | None:
    """For the layers that read one input. It adds noise to their output, and looks for it."""
    layer = layers[0]
    if len(layers) > 1 or layer.shape[-2] != probe.hidden.shape[-1] or not probe.hidden.is_floating_point():
        return None
    names = {module: name for name, module in runner.block.named_modules() if module._parameters}
    noises = []

    def disturb(_: nn.Module, output: Tensor) -> Tensor:
        noise = torch.randn(output.shape, generator=torch.Generator().manual_seed(0), device="cpu")
        noises.append(noise.to(output) * output.square().mean().sqrt())
        return output + noises[0]

    before = runner.read(probe, [*names, None])
    with watching([layer.slot.module], after=disturb):
        after = runner.read(probe, [*names, None])
    for module, moved in after.items():
        is_comparable = moved.is_floating_point() and module in before and len(noises) == 1
        if is_comparable and moved.numel() == before[module].numel() == noises[0].numel():
            change, noise = (moved - before[module]).flatten(), noises[0].flatten()
            gain = float(change @ noise / noise.square().sum())
            if (change - gain * noise).norm() < 0.02 * change.norm():
                return ResidualAdd(None if module is None else names[module], gain)
    return None


class FloatStream:
    """Holds each batch's float activations from one block to the next, on the CPU."""

    def __init__(self) -> None:
        self._outputs: dict[int, tuple[nn.Module, Tensor]] = {}

    def advance(self, runner: BlockRunner, calls: list[BlockInputs], readers: list[nn.Module | None]) -> Targets:
        """Where the model changes a block's output before the next block, the float stream restarts from there."""
        targets = []
        for call in calls:
            block, hidden = self._outputs.pop(call.batch, (None, None))
            seen = runner.read(call, [*readers, None], hidden if block is call.follows else None)
            targets.append({module: activations.cpu() for module, activations in seen.items()})
            if None in targets[-1]:
                self._outputs[call.batch] = runner.block, targets[-1][None]
        return targets


def residual_errors(target: Tensor, found: Tensor, gain: float, max_energy: float | None) -> tuple[Tensor, Tensor]:
    """What a layer's output lacks [..., N], and a weight for each token [..., 1].

    Args:
        target: The residual stream [..., N] after the layer, in the float model.
        found: The same in the quantized model.
        gain: The factor on the layer's output as it is added.
        max_energy: The most that a token's energy counts as, over the median token's.
    """
    # The next norm divides an error by the size of its token.
    energy = target.square().mean(-1, keepdim=True)
    median = float(energy.median()) + 1e-29
    energy = energy.clamp(min=0.1 * median)
    errors = (target - found) / gain
    if max_energy is not None:
        # A huge token then weighs more. Its errors are too large to compensate for, so they shrink by as much.
        limited = energy.clamp(max=max_energy * median)
        energy, errors = limited, errors * (limited / energy).sqrt()
    return errors, energy.rsqrt()
