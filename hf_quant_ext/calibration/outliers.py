"""Warns where int8 activations ruin a model that has not been smoothed. The weights alone do not show that."""

from typing import Any

import torch
from transformers import PreTrainedModel

from ..nn import packed_modules
from ..utils.messages import warn
from . import builtin, samples
from .preprocessing import Preprocessing

# About what 4-bit weights lose.
_MOST_KL = 0.08
_TOKENS = 512


def check_rounded_activations(model: PreTrainedModel, download: dict[str, Any]) -> None:
    """Compares the model with itself on the same weights, with activations left as they are."""
    schemes = {m: m.scheme for _, m in packed_modules(model) if m.scheme.is_integer and m.scheme.activations}
    if not (schemes and samples.can_write(model)) or any(parameter.is_meta for parameter in model.parameters()):
        return
    if builtin.obstacle(preprocessing := Preprocessing(model, download)):
        return
    ids = torch.stack(builtin.samples(preprocessing.tokenizer, samples.clamp_seq_len(model, builtin.WINDOW), _TOKENS))
    batch = samples.prepare_batch(model, {"input_ids": ids})
    logits = torch.no_grad()(lambda: model(**batch).logits)
    rounded = logits()
    try:
        for module, scheme in schemes.items():
            module.scheme = scheme._replace(activations=None)
        exact = logits()
    finally:
        for module, scheme in schemes.items():
            module.scheme = scheme
    pairs = ([row.float().log_softmax(-1) for row in pair] for pair in zip(exact, rounded, strict=True))
    kl = sum(float((p.exp() * (p - q)).nan_to_num(0).sum()) for p, q in pairs) / ids.numel()
    if kl > _MOST_KL:
        warn(
            f"int8 activations cost this model a KL divergence of {kl:.2f}, which is more than 4-bit weights do. "
            'Pass calibration_data="builtin", so that SmoothQuant can move its outliers into the weights.'
        )
