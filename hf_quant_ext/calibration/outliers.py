"""Warns where int8 activations ruin a model that has not been smoothed. The weights alone do not show that."""

from typing import Any

import torch
from transformers import PreTrainedModel

from hf_quant_kernels import Scheme

from ..algorithms.divergence import kl_divergence
from ..nn import Packed, packed_modules
from ..utils.messages import cause, warn
from . import samples
from .builtin import BuiltinText
from .fallback import CannotCalibrate
from .preprocessing import Preprocessing

# About what 4-bit weights lose.
_MOST_KL = 0.08
_TOKENS = 512


def check_rounded_activations(model: PreTrainedModel, download: dict[str, Any]) -> None:
    schemes = {m: m.scheme for _, m in packed_modules(model) if m.scheme.is_integer and m.scheme.activations}
    if not (schemes and samples.can_write(model)) or any(parameter.is_meta for parameter in model.parameters()):
        return
    try:
        kl = _cost_of_rounding(model, schemes, BuiltinText.of(Preprocessing(model, download)))
    except CannotCalibrate:
        return
    except Exception as error:  # a model's own code may fail in any way, and the user did not ask to run it
        warn(f"What int8 activations cost this model is not known, as it did not run on text ({cause(error)}).")
        return
    if kl > _MOST_KL:
        warn(
            f"int8 activations cost this model a KL divergence of {kl:.2f}, which is more than 4-bit weights do. "
            'Pass calibration_data="builtin", so that SmoothQuant can move its outliers into the weights.'
        )


@torch.no_grad()
def _cost_of_rounding(model: PreTrainedModel, schemes: dict[Packed, Scheme], text: BuiltinText) -> float:
    """Compares the model with itself on the same weights, with activations left as they are."""
    batches = [samples.prepare_batch(model, {"input_ids": ids[None]}) for ids in text.samples(_TOKENS)]
    rounded = [model(**batch).logits[0] for batch in batches]
    try:
        for module, scheme in schemes.items():
            module.scheme = scheme._replace(activations=None)
        exact = [model(**batch).logits[0] for batch in batches]
    finally:
        for module, scheme in schemes.items():
            module.scheme = scheme
    return float(torch.cat(list(map(kl_divergence, exact, rounded))).mean())
