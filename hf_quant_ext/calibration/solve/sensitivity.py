"""Measures how much the output moves when each layer's weights do. A budget of bits or bytes is spent by that."""

import contextlib
import functools
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.utils import logging

from ...data.samples import Batch
from ...model.structure import Layer
from ...utils import workspace
from .gradients import fisher_probe, frozen

# Each backward pass keeps this many tokens' activations, and this many passes are enough to rank layers.
_TOKENS = 256
_PASSES = 16


def _short_samples(batches: list[Batch]) -> list[Batch]:
    """The start of every text, and then what follows."""
    texts = [(b, row) for b in batches if b.keys() <= {"input_ids", "use_cache"} for row in b["input_ids"]]
    starts = range(0, max((len(row) for _, row in texts), default=0), _TOKENS)
    return [b | {"input_ids": row[None, at : at + _TOKENS]} for at in starts for b, row in texts if at < len(row)]


def measure(model: PreTrainedModel, layers: list[Layer], batches: list[Batch], seed: int) -> dict[Layer, float]:
    """From the Fisher information's diagonal. Each gradient is reduced to one number a column as soon as it exists."""
    columns: dict[str, Any] = dict.fromkeys((layer.name for layer in layers), 0)

    def reduce(layer: Layer, parameter: Tensor) -> None:
        assert parameter.grad is not None
        weight, grad = ((t.mT if layer.slot.transposed else t).float() for t in (parameter.data, parameter.grad))
        columns[layer.name] += (weight.square().mean(-1)[..., None, :] @ grad.square()).squeeze(-2)
        parameter.grad = None

    def follow_rows(layer: Layer, _: nn.Module, inputs: Any, rows: Tensor) -> Tensor:
        """An embedding's own gradient would be as large as the table, and nearly all zeros."""
        energies = rows.detach().float().square().mean(-1, keepdim=True)

        def note(grad: Tensor) -> None:
            columns[layer.name] += (energies * grad.float().square()).flatten(0, -2).sum(0)

        rows.requires_grad_().register_hook(note)
        return rows.clone()

    generator, ranks = torch.Generator().manual_seed(seed), workspace.ranks()
    with frozen(model), contextlib.ExitStack() as hooks:
        for layer in layers:
            if layer.is_embedding:
                hooks.enter_context(layer.slot.module.register_forward_hook(functools.partial(follow_rows, layer)))
                continue
            weight = model.get_parameter(layer.key).requires_grad_()
            hooks.enter_context(weight.register_post_accumulate_grad_hook(functools.partial(reduce, layer)))
        own = (_short_samples(batches) or batches)[: -(-_PASSES // ranks.count)]
        for batch in logging.tqdm(own, desc="Measuring sensitivity"):
            if (probe := fisher_probe(model(**batch), generator)).requires_grad:
                probe.backward()
    by_rank = ranks.gather({name: torch.as_tensor(found).float().cpu() for name, found in columns.items()})
    # Scaling evens out a few very costly columns, which leaves the square of the mean root.
    roots = {layer: torch.atleast_2d(sum(found[layer.name] for found in by_rank)).sqrt() for layer in layers}
    return {layer: float(root.mean(1).square().sum()) * layer.shape[-1] for layer, root in roots.items()}
