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

from hf_quant_kernels.transforms import rotate

from ...algorithms.divergence import kl_divergence
from ...data import samples
from ...data.builtin import BuiltinText
from ...data.preprocessing import Preprocessing
from ...model.structure import Layer, find_layers, fused_sets
from ...utils.errors import CannotCalibrate
from ...utils.messages import cause, format_names, warn
from ..capture.runner import watching
from ..capture.upcast import Float32Matmuls

# What `eval` still calls a small loss.
_MOST_KL, _LEAST_COSINE = 0.05, 0.99
_TOKENS = 512
_ROWS_AT_ONCE = 32  # of logits, each of which has a number for every token of the vocabulary
# The shares of the layers that are given float inputs in turn, those with the largest spikes first.
_SHARES = (1 / 32, 1 / 16, 1 / 8, 1 / 4, 1 / 2)


def spare_outliers(model: PreTrainedModel, download: dict[str, Any]) -> None:
    try:
        damaged = _damaged_by_rounded_inputs(model, download)
    except Exception as error:  # a model's own code may fail in any way, and the user did not ask to run it
        warn(f"What int8 activations cost this model is not known, as it did not run on text ({cause(error)}).")
        return
    if damaged:
        _give_float_inputs(damaged)
        names = format_names(layer.name for layer in damaged)
        warn(
            f"int8 inputs would damage these layers, so they keep 16-bit ones: {names}. "
            'With calibration_data="builtin", SmoothQuant moves their outliers into the weights.'
        )


def _damaged_by_rounded_inputs(model: PreTrainedModel, download: dict[str, Any]) -> list[Layer]:
    """A few layers that need float inputs for the model to be sound. Those that servers fuse go together."""
    layers = [
        x for x in find_layers(model) if (held := x.slot.holder) and held.scheme.is_integer and held.scheme.activations
    ]
    if not layers or getattr(model, "main_input_name", None) != "input_ids":
        return []
    if any(parameter.is_meta for parameter in model.parameters()):
        raise ValueError("some of its layers are offloaded")
    if samples.rescales_weights(model):
        raise ValueError("it rescales its weights as it runs")
    with torch.no_grad(), Float32Matmuls():
        batches = _batches(model, download)
        spikes: dict[nn.Module, float] = dict.fromkeys((layer.slot.module for layer in layers), 0.0)

        def note_spike(module: Any, inputs: list[Tensor]) -> None:
            spikes[module] = max(spikes[module], _largest_spike(rotate(inputs[0], module.scheme.rotation)))

        with _float_inputs(layers), watching(spikes, note_spike):
            exact = [_output(model, batch) for batch in batches]
        if _is_sound(model, batches, exact):
            return []
        sets = sorted(fused_sets(layers), key=lambda same: spikes[same[0].slot.module], reverse=True)
        for share in _SHARES:
            worst = [layer for same in sets[: math.ceil(share * len(sets))] for layer in same]
            with _float_inputs(worst):
                if _is_sound(model, batches, exact):
                    return worst
    return layers


def _give_float_inputs(layers: Iterable[Layer]) -> None:
    for holder in filter(None, (layer.slot.holder for layer in layers)):
        holder.scheme = holder.scheme._replace(activations=None)


@contextlib.contextmanager
def _float_inputs(layers: list[Layer]) -> Iterator[None]:
    """On the reference kernel, since the C ones round even a weight-only layer's inputs, and would hide the damage."""
    settings = {holder: (holder.scheme, holder.backend) for layer in layers if (holder := layer.slot.holder)}
    _give_float_inputs(layers)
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


def _output(model: PreTrainedModel, batch: samples.Batch) -> Tensor:
    """[tokens, vocabulary] logits of a model that writes, or the [tokens, hidden] last states of any other."""
    if model.can_generate():
        return model(**batch).logits[0]
    return model(**batch, output_hidden_states=True).hidden_states[-1][0]


def _is_sound(model: PreTrainedModel, batches: list[samples.Batch], exact: list[Tensor]) -> bool:
    measure = kl_divergence if model.can_generate() else _cosine
    parts: list[Tensor] = []
    for batch, expected in zip(batches, exact, strict=True):
        parts += map(measure, expected.split(_ROWS_AT_ONCE), _output(model, batch).split(_ROWS_AT_ONCE))
    mean = float(torch.cat(parts).mean())
    return mean <= _MOST_KL if model.can_generate() else mean >= _LEAST_COSINE


def _cosine(expected: Tensor, found: Tensor) -> Tensor:
    return torch.cosine_similarity(expected.float(), found.float(), dim=-1)


def _largest_spike(inputs: Tensor) -> float:
    """How far a token's largest input lies above its median one, in `inputs` [..., K].

    The worst token counts and not the mean, since every later token attends to one that has such a spike.
    """
    sizes = inputs.float().abs()
    return float((sizes.amax(-1) / sizes.median(-1).values.clamp(min=1e-30)).max()) if sizes.numel() else 0.0
