"""Finds the layers that int8 inputs would damage in a model that has not been smoothed, and gives them float inputs.

The weights alone do not show those layers, so the quantized model is run on a little text.
"""

import contextlib
import math
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..algorithms.divergence import kl_divergence
from ..model.structure import Layer, find_layers, fused_sets
from . import samples
from .builtin import BuiltinText
from .fallback import CannotCalibrate
from .preprocessing import Preprocessing
from .widening import Float32Matmuls

# What `eval` still calls a small loss.
_MOST_KL = 0.05
_TOKENS = 512
_ROWS_AT_ONCE = 32  # of logits, each of which has a number for every token of the vocabulary
# The shares of the layers that are given float inputs in turn, the most damaged first.
_SHARES = (1 / 32, 1 / 16, 1 / 8, 1 / 4, 1 / 2)


def damaged_by_rounded_inputs(model: PreTrainedModel, download: dict[str, Any]) -> list[Layer]:
    """The fewest layers that need float inputs for the model to be sound. Those that servers fuse go together."""
    layers = [
        x for x in find_layers(model) if (held := x.slot.holder) and held.scheme.is_integer and held.scheme.activations
    ]
    if not (layers and samples.can_write(model)) or any(parameter.is_meta for parameter in model.parameters()):
        return []
    if samples.rescales_weights(model):
        raise ValueError("it rescales its weights as it runs")
    with torch.no_grad(), Float32Matmuls():
        batches = _batches(model, download)
        with _float_inputs(layers):
            exact = [model(**batch).logits[0] for batch in batches]
        if _divergence(model, batches, exact) <= _MOST_KL:
            return []
        damage = _damage(model, batches, layers)
        sets = sorted(fused_sets(layers), key=lambda same: -max(damage.get(x.slot.module, 0) for x in same))
        for share in _SHARES:
            worst = [layer for same in sets[: math.ceil(share * len(sets))] for layer in same]
            with _float_inputs(worst):
                if _divergence(model, batches, exact) <= _MOST_KL:
                    return worst
    return layers


def give_float_inputs(layers: Iterable[Layer]) -> None:
    for holder in filter(None, (layer.slot.holder for layer in layers)):
        holder.scheme = holder.scheme._replace(activations=None)


@contextlib.contextmanager
def _float_inputs(layers: list[Layer]) -> Iterator[None]:
    """On the reference kernel, since the C ones round even a weight-only layer's inputs, and would hide the damage."""
    settings = {holder: (holder.scheme, holder.backend) for layer in layers if (holder := layer.slot.holder)}
    give_float_inputs(layers)
    for holder in settings:
        holder.backend = "reference" if holder.packed.codes.is_cpu else holder.backend
    try:
        yield
    finally:
        for holder, (scheme, backend) in settings.items():
            holder.scheme, holder.backend = scheme, backend


def _batches(model: PreTrainedModel, download: dict[str, Any]) -> list[samples.Batch]:
    try:
        rows = BuiltinText.of(Preprocessing(model, download)).samples(_TOKENS)
    except CannotCalibrate:  # outliers lie in the same channels whatever the tokens are
        size = samples.clamp_seq_len(model, _TOKENS // 4)
        generator = torch.Generator().manual_seed(0)
        rows = [torch.randint(samples.vocabulary_size(model), (size,), generator=generator, device="cpu")]
    return [samples.prepare_batch(model, {"input_ids": ids[None]}) for ids in rows]


def _divergence(model: PreTrainedModel, batches: list[samples.Batch], exact: list[Tensor]) -> float:
    parts: list[Tensor] = []
    for batch, expected in zip(batches, exact, strict=True):
        parts += map(kl_divergence, expected.split(_ROWS_AT_ONCE), model(**batch).logits[0].split(_ROWS_AT_ONCE))
    return float(torch.cat(parts).mean())


def _damage(model: PreTrainedModel, batches: list[samples.Batch], layers: list[Layer]) -> dict[nn.Module, float]:
    """For each module, how much rounding its inputs changes a token's output, as a share of that output's size."""
    by_module: dict[nn.Module, list[Layer]] = {}
    for layer in layers:
        by_module.setdefault(layer.slot.module, []).append(layer)
    damage = dict.fromkeys(by_module, 0.0)

    def compare(module: nn.Module, args: Any, kwargs: Any, rounded: Tensor) -> Tensor:
        with _float_inputs(by_module[module]):
            exact = module.forward(*args, **kwargs)
        energy = exact.float().square().sum(-1).clamp(min=1e-30)
        damage[module] += float(((rounded - exact).float().square().sum(-1) / energy).mean())
        return exact  # so that each layer is judged on sound inputs

    with contextlib.ExitStack() as hooks:
        for module in by_module:
            hooks.enter_context(module.register_forward_hook(compare, with_kwargs=True))
        for batch in batches:
            model(**batch)
    return damage
