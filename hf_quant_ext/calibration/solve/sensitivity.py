"""`target_bits`: measures how much the output moves when each layer's weights do, and gives out widths by that."""

import contextlib
import functools
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.utils import logging

from ...algorithms.allocation import allocate
from ...config import ExtConfig
from ...data.samples import Batch
from ...model.selection import Selection
from ...model.structure import Layer, fused_sets
from .gradients import fisher_probe, frozen

# Each backward pass keeps this many tokens' activations, and this many passes are enough to rank layers.
_TOKENS = 256
_PASSES = 16


def measure(model: PreTrainedModel, layers: list[Layer], batches: list[Batch], seed: int) -> dict[Layer, float]:
    """From the Fisher information's diagonal. Each gradient is reduced to one number a column as soon as it exists."""
    columns: dict[Layer, Any] = dict.fromkeys(layers, 0)

    def reduce(layer: Layer, parameter: Tensor) -> None:
        assert parameter.grad is not None
        weight, grad = ((t.mT if layer.slot.transposed else t).float() for t in (parameter.data, parameter.grad))
        columns[layer] += (weight.square().mean(-1)[..., None, :] @ grad.square()).squeeze(-2)
        parameter.grad = None

    texts = [
        {**b, "input_ids": row[None, :_TOKENS]}
        for b in batches
        if b.keys() <= {"input_ids", "use_cache"}
        for row in b["input_ids"]
    ]
    generator = torch.Generator().manual_seed(seed)
    with frozen(model), contextlib.ExitStack() as hooks:
        for layer in layers:
            weight = model.get_parameter(layer.key).requires_grad_()
            hooks.enter_context(weight.register_post_accumulate_grad_hook(functools.partial(reduce, layer)))
        for batch in logging.tqdm((texts or batches)[:_PASSES], desc="Measuring sensitivity"):
            fisher_probe(model(**batch), generator).backward()
    # Scaling evens out a few very costly columns, which leaves the square of the mean root.
    roots = {
        layer: torch.as_tensor(found).float().reshape(-1, layer.shape[-1] if torch.is_tensor(found) else 1).sqrt()
        for layer, found in columns.items()
    }
    return {layer: float(root.mean(1).square().sum()) * layer.shape[-1] for layer, root in roots.items()}


def choose_widths(
    model: PreTrainedModel,
    config: ExtConfig,
    target: float,
    selection: Selection,
    layers: list[Layer],
    batches: list[Batch],
) -> None:
    """Layers whose overrides set `nbits` keep it, and count toward the average."""
    sets = [same for same in fused_sets(layers) if not any("nbits" in selection.changes[layer.name] for layer in same)]
    free = [layer for same in sets for layer in same]
    fixed = sum(layer.numel * selection.schemes[layer.name].bits for layer in set(layers) - set(free))
    found = measure(model, free, batches, config.seed) if free else {}
    sensitivities = [sum(found[layer] for layer in same) for same in sets]
    sizes = [sum(layer.numel for layer in same) for same in sets]
    budget = target * sum(layer.numel for layer in layers) - fixed
    widths = allocate(sensitivities, sizes, budget, config.recipe().width_errors)
    for same, width in zip(sets, widths, strict=True):
        for layer in same:
            # Zeros follow the width, and all else stays as it was fitted to the layer.
            scheme = config.scheme(selection.changes[layer.name] | {"nbits": width}, layer.is_experts)
            fitted = selection.schemes[layer.name]
            zeros = scheme.zero_point if scheme.number == fitted.number else fitted.zero_point
            selection.schemes[layer.name] = fitted._replace(bits=width, zero_point=zeros)
