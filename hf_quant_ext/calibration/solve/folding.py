"""Finds where a layer's input scales can be folded into earlier weights, by experiment, and proves each fold."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...model.structure import Layer
from ...nn import Slot, float_weight
from ..capture.block_inputs import BlockInputs
from ..capture.runner import BlockRunner, token_errors, watching
from ..capture.shared_inputs import SharedInput

_NEAREST = 6  # earlier modules that are tried for each group
# Squared and relative. float32 leaves about 1e-12, and a wrong fold 1e-4 or more.
_TOLERANCE = 1e-7


class Fold(NamedTuple):
    producer: str  # its name within the block
    source: Tensor  # [K]: the producer's channel that each input is proportional to
    offset: float = 0.0  # a norm's gain is its weight plus this


def _input_under(
    runner: BlockRunner, probe: BlockInputs, consumer: nn.Module, producer: nn.Module, factors: Tensor | None
) -> Tensor | None:
    """The consumer's input when the producer's output channels are multiplied by `factors`."""

    def multiply(_: nn.Module, output: Any) -> Any:
        fits = factors is not None and isinstance(output, Tensor) and output.shape[-1:] == factors.shape
        return output * factors if fits else output

    with watching([producer], after=multiply):
        found = runner.read(probe, [consumer]).get(consumer)
    return None if found is None else found.reshape(-1, found.shape[-1])


def _sources(before: Tensor, after: Tensor | None, factors: Tensor) -> Tensor | None:
    """Each column's channel, if the column was simply multiplied by that channel's factor."""
    if after is None or after.shape != before.shape:
        return None
    if before.is_mps:  # which has no float64
        found = _sources(before.cpu(), after.cpu(), factors.cpu())
        return None if found is None else found.to(before.device)
    before, after = before.double(), after.double()
    energy = before.square().sum(0)
    live, ratio = energy > 0, (before * after).sum(0) / energy.clamp(min=1e-300)
    if not live.any() or (ratio[live] < 1.4).any():
        return None
    source = ((ratio - 1.5) * len(factors)).round().long().clamp(0, len(factors) - 1)
    if not live.all():  # a column that was always 0 shows nothing, so it must follow from the others
        shifts = (source - torch.arange(len(source), device=source.device))[live].unique()
        source = torch.arange(len(source), device=source.device) + shifts[0]
        if len(shifts) > 1 or source.min() < 0 or source.max() >= len(factors):
            return None
    return source if ((after - before * factors[source]).square().sum(0) <= 1e-8 * energy).all() else None


def _trace(
    runner: BlockRunner, probe: BlockInputs, consumer: nn.Module, producer: nn.Module, width: int, before: Tensor
) -> Tensor | None:
    channels = torch.arange(width, device=runner.device)
    factors = 1.5 + channels / width  # distinct, so a ratio names its channel

    def under(chosen: Tensor) -> Tensor | None:
        only = torch.ones_like(factors).index_copy_(0, chosen, factors[chosen])
        return _input_under(runner, probe, consumer, producer, only)

    after = under(channels)
    if (source := _sources(before, after, factors)) is not None or width <= before.shape[1]:
        return source
    # A fused layer: only its values, or its up half, pass through linearly. The first token attends to itself alone,
    # whatever the queries and keys are, which gives the values away.
    guesses = [_sources(before[:1], None if after is None else after[:1], factors)]
    guesses += [channels[-before.shape[1] :], channels[: before.shape[1]]]
    found = (_sources(before, under(guess.unique()), factors) for guess in guesses if guess is not None)
    return next((source for source in found if source is not None), None)


def discover(runner: BlockRunner, probe: BlockInputs, group: SharedInput, planned: list[Layer]) -> Fold | None:
    """Layers that stay in floating point are never changed, so none may be the producer or share the input."""
    consumer, linears = group.layers[0].slot.module, {layer.slot.module: layer for layer in planned}
    before = _input_under(runner, probe, consumer, consumer, None) if group.exclusive else None
    if before is None:
        return None
    names = {module: name for name, module in runner.block.named_modules()}
    expected = runner.run(probe)
    for producer in group.earlier[:_NEAREST]:
        weight = producer._parameters.get("weight")
        if producer not in linears and (weight is None or weight.shape != before.shape[1:]):
            continue
        width = linears[producer].shape[0] if producer in linears else before.shape[1]
        if (source := _trace(runner, probe, consumer, producer, width, before)) is None:
            continue
        for offset in (0.0,) if producer in linears else (0.0, 1.0):
            fold = Fold(names[producer], source, offset)
            apply(runner, group, fold, 0.5 + 1.5 * (source % 5) / 4)
            holds = unchanged(runner, probe, expected)
            runner.reset()
            if holds:
                return fold
    return None


def unchanged(runner: BlockRunner, probe: BlockInputs, expected: list[Tensor]) -> bool:
    # A few tokens may pick another expert, from noise alone.
    errors = token_errors(runner.run(probe), expected)
    return all(float((~(error <= _TOLERANCE)).float().mean()) <= 0.02 for error in errors if len(error))


def exactly_foldable(runner: BlockRunner, fold: Fold, scales: Tensor) -> Tensor:
    """The nearest scales [K] for which a norm's new weight is exact in its dtype, so that folding adds no error."""
    weight = runner.block.get_submodule(fold.producer).weight
    assert isinstance(weight, Tensor)
    if weight.dim() != 1:
        return scales
    gain = weight.data[fold.source] + fold.offset
    exact = gain / ((gain / scales - fold.offset).to(runner.dtype(weight)).float() + fold.offset)
    return torch.where(gain == 0, scales, torch.where(exact.isfinite() & (exact > 0), exact, 1.0))


def apply(runner: BlockRunner, group: SharedInput, fold: Fold, scales: Tensor) -> list[Tensor]:
    """Multiplies the group's columns by `scales` [K], and divides the producer. Returns the vectors that changed."""
    producer: Any = runner.block.get_submodule(fold.producer)
    is_norm = producer.weight.dim() == 1
    weight = producer.weight.data if is_norm else float_weight(Slot(producer))
    divisor = weight.new_ones(len(weight)).index_copy_(0, fold.source, scales)
    if is_norm:
        weight.add_(fold.offset).div_(divisor).sub_(fold.offset)
    else:
        weight.div_(divisor[:, None])
    bias = producer._parameters.get("bias")
    if bias is not None:
        bias.data.div_(divisor)
    for layer in group.layers:
        float_weight(layer.slot).mul_(scales)
    return [vector for vector in (producer.weight, bias) if vector is not None and vector.dim() == 1]
