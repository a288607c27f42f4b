"""How far a quantized model is from its base."""

import math
import time

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_quant_kernels import dequantize
from hf_quant_kernels.faults import relative_error

from ..algorithms.divergence import kl_divergence
from ..calibration.runner import watching
from ..calibration.samples import OnTokens
from ..model.structure import Layer, find_layers
from ..nn import float_weight

_ROWS = 128  # of each layer's inputs, for its error


@torch.no_grad()
def compare(model: PreTrainedModel, base: PreTrainedModel, windows: list[Tensor]) -> dict[str, float]:
    """Means over every position of `windows`, which are vectors of token ids. Losses leave out each last position."""
    sums = torch.zeros(4, dtype=torch.float64)
    for ids in windows:
        ours, theirs = (m(input_ids=ids[None].to(m.device)).logits[0].float().cpu() for m in (model, base))
        if ours.shape != theirs.shape:
            raise ValueError(f"the models have different vocabularies ({ours.shape[1]} and {theirs.shape[1]} tokens)")
        divergence = kl_divergence(theirs, ours).sum()
        losses = [F.cross_entropy(logits[:-1], ids[1:], reduction="sum") for logits in (ours, theirs)]
        sums += torch.stack([divergence, (ours.argmax(-1) == theirs.argmax(-1)).sum(), *losses])
    tokens = sum(map(len, windows))
    kl, agreeing, loss, base_loss = sums.tolist()
    return {
        "kl": kl / tokens,
        "top_token_agreement": agreeing / tokens,
        "perplexity": math.exp(loss / (tokens - len(windows))),
        "base_perplexity": math.exp(base_loss / (tokens - len(windows))),
        "tokens": tokens,
    }


def decode_speed(model: PreTrainedModel, prompt: Tensor, tokens: int = 32) -> float:
    """Tokens a second through `generate`, from the first new token to the last."""
    times: list[float] = []
    clock = OnTokens(lambda _: times.append(time.perf_counter()))
    ids = prompt[None].to(model.device)
    for count in (3, tokens + 1):  # the first run warms up
        times.clear()
        # No token ends the run. `min_new_tokens` would do that too, but takes a millisecond for each token.
        options = {"max_new_tokens": count, "eos_token_id": 1 << 30, "do_sample": False, "pad_token_id": 0}
        model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), streamer=clock, **options)
    return (len(times) - 2) / (times[-1] - times[1])


def _folded_scales(ours: Tensor, theirs: Tensor) -> tuple[Tensor, Tensor]:
    """Calibration multiplies rows and columns by scales that cancel elsewhere. This finds them, by least squares."""
    product, energy = ours * theirs, theirs.square()
    rows = torch.ones_like(ours[..., :1])

    def fitted(other: Tensor, dim: int) -> Tensor:
        scales = (other * product).sum(dim, keepdim=True) / (other.square() * energy).sum(dim, keepdim=True)
        return scales.nan_to_num(1)

    for _ in range(4):
        columns = fitted(rows, -2)
        rows = fitted(columns, -1)
    return torch.where(rows > 0, rows, 1), torch.where(columns > 0, columns, 1)


@torch.no_grad()
def layer_errors(model: PreTrainedModel, base: PreTrainedModel, window: Tensor) -> dict[str, float]:
    """Each quantized layer's own relative error: of its output on the base's inputs, or of experts' weights."""
    theirs: dict[str, Layer] = {layer.name: layer for layer in find_layers(base) if layer.slot.holder is None}
    inputs: dict[nn.Module, Tensor] = {}

    def keep(module: nn.Module, given: list[Tensor]) -> None:
        rows = given[0].reshape(-1, given[0].shape[-1])
        inputs[module] = rows[1 if len(rows) > 1 else 0 :][
            :: -(-len(rows) // _ROWS)
        ].float()  # the first token is like no other

    with watching({layer.slot.module for layer in theirs.values() if not layer.is_experts}, keep):
        base(input_ids=window[None].to(base.device))
    calibration = getattr(getattr(model, "hf_quantizer", None), "facts", {}).get("calibration")
    errors, folded = {}, calibration is not None and calibration.get("folded", True)
    for layer in find_layers(model):
        holder, other = layer.slot.holder, theirs.get(layer.name)
        if holder is None or other is None or other.shape != layer.shape:
            continue
        ours = dequantize(holder.packed, torch.float32)
        exact = float_weight(other.slot).to(ours)
        rows, columns = _folded_scales(ours, exact) if folded else (ours.new_ones(1, 1), ours.new_ones(1, 1))
        if (x := inputs.get(other.slot.module)) is None:
            ours = ours / rows / columns
        else:
            x = x.to(ours.device)
            ours, exact = (holder(x / columns) - holder(x[:1] * 0)) / rows.T, x @ exact.T
        errors[layer.name] = float(relative_error(ours, exact))
    return errors
