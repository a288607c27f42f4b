"""Runs the float model beside the quantized one, so that each block can aim at it, and repay earlier blocks' errors."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..algorithms import regression
from ..algorithms.recipe import InputStatistics
from ..model.structure import Layer
from .lockstep import BlockInputs
from .runner import BlockRunner, watching
from .statistics import add_moments, first_token_weights, mirrored, real_rows, shrunk

# Each call's float activations: the input of some modules, and under None the block's output.
Targets = list[dict[nn.Module | None, Tensor]]


class Junction(NamedTuple):
    """Where a layer's output is next seen unchanged but for a factor. That is usually the residual stream."""

    reader: str | None  # the module that gets it as input, by its name within the block; None: the block's output
    gain: float

    def module(self, runner: BlockRunner) -> nn.Module | None:
        return None if self.reader is None else runner.block.get_submodule(self.reader)


def find_junction(runner: BlockRunner, probe: BlockInputs, layers: list[Layer]) -> Junction | None:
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
                return Junction(None if module is None else names[module], gain)
    return None


class FloatStream:
    """Holds each batch's float activations from one block to the next, on the CPU."""

    def __init__(self) -> None:
        self._outputs: dict[int, tuple[nn.Module, Tensor]] = {}

    def advance(self, runner: BlockRunner, calls: list[BlockInputs], readers: list[nn.Module | None]) -> Targets:
        """Where the model does more between two blocks than pass the output on, the two streams start level again."""
        targets = []
        for call in calls:
            block, hidden = self._outputs.pop(call.batch, (None, None))
            seen = runner.read(call, [*readers, None], hidden if block is call.follows else None)
            targets.append({module: activations.cpu() for module, activations in seen.items()})
            if None in targets[-1]:
                self._outputs[call.batch] = runner.block, targets[-1][None]
        return targets


class Tokens(NamedTuple):
    """One call's, without padding."""

    inputs: Tensor  # [T, K], as the block stands
    worth: Tensor  # [T, 1]: the factor by which each token's error counts
    errors: Tensor | None  # [T, N]: what the module's output lacks, for the junction to be as in the float model


def collect(
    runner: BlockRunner,
    module: nn.Module,
    junction: Junction | None,
    calls: list[BlockInputs],
    targets: Targets,
    most_energy: float | None,
) -> Iterator[Tokens]:
    """For each call that reaches the module."""
    reader = junction.module(runner) if junction else None
    for call, target in zip(calls, targets, strict=True):
        seen = runner.read(call, [module, reader] if junction else [module])
        if (x := seen.get(module)) is None:
            continue
        if x.dim() == 2 and len(x) == call.hidden.shape[:-1].numel():  # as experts take their tokens
            x = x.unflatten(0, call.hidden.shape[:-1])
        worth, errors = first_token_weights(x, call.mask), None
        if junction and reader in target and reader in seen:
            wanted = target[reader].to(x.device).reshape(*x.shape[:-1], -1)
            # The next norm divides an error by the size of its token.
            energy = wanted.square().mean(-1, keepdim=True)
            usual = float(energy.median()) + 1e-29
            energy = energy.clamp(min=0.1 * usual)
            lacking = (wanted - seen[reader].reshape_as(wanted)) / junction.gain
            if most_energy is not None:
                # Such a token's earlier errors are too large to repay, so they count no more than they did.
                limited = energy.clamp(max=most_energy * usual)
                energy, lacking = limited, lacking * (limited / energy).sqrt()
            worth, errors = worth * energy.rsqrt(), real_rows(lacking, call.mask)
        if len(rows := real_rows(x, call.mask)):
            yield Tokens(rows, real_rows(worth, call.mask), errors)


def aim(weight: Tensor, stream: Iterable[Tokens], panels: int, keeps_rows: bool) -> list[InputStatistics]:
    """Corrects a float weight for what its output lacks, and gives the statistics of each panel of its columns.

    Few tokens are cheaper to keep than their sums, and panels' sums are not enough.
    """
    hessians: list[Any] = [None] * panels
    tokens, products, kept = 0, None, []
    for inputs, worth, errors in stream:
        inputs, tokens = inputs * worth, tokens + len(inputs)
        hessians = list(map(add_moments, hessians, inputs.tensor_split(panels, 1)))
        if errors is not None and (keeps_rows or panels > 1):
            kept.append((inputs, errors * worth))
        elif errors is not None:
            products = torch.zeros_like(weight.T) if products is None else products
            products += inputs.T @ (errors * worth)
    if not tokens:
        return []
    hessians = list(map(mirrored, hessians))
    if kept:
        weight += regression.correction(*map(torch.cat, zip(*kept, strict=True)))
    elif products is not None:
        weight += regression.correction_from_sums(hessians[0], products, tokens)
    return [shrunk(hessian, tokens) for hessian in hessians]
