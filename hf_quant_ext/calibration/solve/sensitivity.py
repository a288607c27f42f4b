"""Measures how much the output moves when each layer's weights or inputs do. Bits or bytes are spent by that."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.utils import logging

from ...algorithms.allocation import Sensitivity
from ...algorithms.recipe import Recipe
from ...data.samples import Batch
from ...model.structure import Layer, output_head
from ...utils import workspace
from ...utils.messages import format_names
from .gradients import fisher_probe, frozen

# Each backward pass keeps this many tokens' activations.
_TOKENS = 256


def _short_samples(batches: list[Batch]) -> list[Batch]:
    """The start of every text, and then what follows."""
    texts = [(b, row) for b in batches if b.keys() <= {"input_ids", "use_cache"} for row in b["input_ids"]]
    starts = range(0, max((len(row) for _, row in texts), default=0), _TOKENS)
    return [b | {"input_ids": row[None, at : at + _TOKENS]} for at in starts for b, row in texts if at < len(row)]


def _rounding_errors(x: Tensor, size: int) -> Tensor:
    """Squared and expected, with 8 bits and a scale for each block. A value under half a step is simply lost."""
    blocks = x.float().unflatten(-1, (-1, size))
    steps = blocks.abs().amax(-1, keepdim=True) / 127
    return torch.minimum(blocks.square(), steps.square() / 12).flatten(-2)


class _Fisher:
    """One layer's sums over the Fisher information's diagonal. Each gradient is reduced as soon as it exists."""

    def __init__(self, layer: Layer, input_blocks: tuple[int, ...]) -> None:
        self.layer, self._input_blocks = layer, input_blocks
        self.columns = torch.zeros(layer.shape[-1], device="cpu")  # [K], or for experts [E, K]
        self.inputs = torch.zeros(len(input_blocks), device="cpu")

    def _add(self, columns: Tensor) -> None:
        self.columns = self.columns + columns.cpu()

    def reduce_gradient(self, parameter: Tensor) -> None:
        assert parameter.grad is not None
        weight, grad = ((t.mT if self.layer.slot.transposed else t).float() for t in (parameter.data, parameter.grad))
        self._add((weight.square().mean(-1)[..., None, :] @ grad.square()).squeeze(-2))
        parameter.grad = None

    def follow_rows(self, _: nn.Module, inputs: Any, rows: Tensor) -> Tensor:
        """An embedding's own gradient would be as large as the table, and nearly all zeros."""
        energies = rows.detach().float().square().mean(-1, keepdim=True)

        def note(grad: Tensor) -> None:
            self._add((energies * grad.float().square()).flatten(0, -2).sum(0))

        rows.requires_grad_().register_hook(note)
        return rows.clone()

    def follow_logits(self, energies: Tensor, _: nn.Module, inputs: Any, logits: Tensor) -> Tensor:
        """A head's own gradient would be the largest tensor of the whole job. `energies` [N] are its rows'."""
        squares = inputs[0].detach().float().square().flatten(0, -2)

        def note(grad: Tensor) -> None:
            self._add((grad.float().square().flatten(0, -2) @ energies.to(grad.device)) @ squares)

        logits.requires_grad_().register_hook(note)
        return logits.clone()

    def follow_inputs(self, _: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        if not inputs or inputs[0].shape[-1] != self.layer.shape[-1]:
            return inputs
        own = inputs[0].view_as(inputs[0])  # its gradient has no share of the other layers that read it
        values = own.detach()

        def note(grad: Tensor) -> None:
            costs = grad.float().square()
            for at, size in enumerate(self._input_blocks):
                if values.shape[-1] % size == 0:
                    self.inputs[at] += (costs * _rounding_errors(values, size)).sum().cpu()

        own.requires_grad_().register_hook(note)
        return own, *inputs[1:]


def _hooks(model: PreTrainedModel, sums: list[_Fisher], rounds_inputs: bool) -> Iterator[Any]:
    head, followed = output_head(model), set()
    for own in sums:
        layer, module = own.layer, own.layer.slot.module
        weight = model.get_parameter(layer.key)
        if layer.is_embedding:
            yield module.register_forward_hook(own.follow_rows)
            continue
        if head is not None and module is head:
            energies = torch.cat([rows.float().square().mean(1) for rows in weight.split(4096)])
            yield module.register_forward_hook(functools.partial(own.follow_logits, energies))
            for tied in (x for x in model.modules() if isinstance(x, nn.Embedding) and x.weight is weight):
                yield tied.register_forward_hook(own.follow_rows)
        else:
            yield weight.requires_grad_().register_post_accumulate_grad_hook(own.reduce_gradient)
        if rounds_inputs and module not in followed:  # of experts, only the first projection's can be seen
            followed.add(module)
            yield module.register_forward_pre_hook(own.follow_inputs)


def measure(
    model: PreTrainedModel, layers: list[Layer], batches: list[Batch], recipe: Recipe, seed: int
) -> dict[str, Tensor]:
    """By each layer's name, what `read` takes."""
    sums = [_Fisher(layer, recipe.input_blocks) for layer in layers]
    generator, ranks = torch.Generator().manual_seed(seed), workspace.ranks()
    with frozen(model), contextlib.ExitStack() as hooks:
        for hook in _hooks(model, sums, bool(recipe.input_blocks)):
            hooks.enter_context(hook)
        own = (_short_samples(batches) or batches)[: -(-recipe.sensitivity_passes // ranks.count)]
        for batch in logging.tqdm(own, desc="Measuring sensitivity"):
            if (probe := fisher_probe(model(**batch), generator)).requires_grad:
                probe.backward()
    found, by_rank = {}, ranks.gather([(x.columns, x.inputs) for x in sums])
    for layer, *parts in zip(layers, *by_rank, strict=True):
        columns, inputs = (functools.reduce(torch.add, part) for part in zip(*parts, strict=True))
        # Scaling evens out a few very costly columns, which leaves the square of the mean root.
        weights = torch.atleast_2d(columns).sqrt().mean(1).square().sum() * layer.shape[-1]
        found[layer.name] = torch.cat([weights[None], inputs])
    if spoilt := [name for name, costs in found.items() if not costs.isfinite().all()]:
        raise ValueError(f"the gradients of {format_names(spoilt)} are not finite; try dtype=torch.bfloat16 or float32")
    return found


def read(measured: Tensor, recipe: Recipe) -> Sensitivity:
    weights, *inputs = measured.tolist()
    return Sensitivity(weights, dict(zip(recipe.input_blocks, inputs, strict=True)))
