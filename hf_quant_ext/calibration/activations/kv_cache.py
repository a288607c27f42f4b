"""Scales for an FP8 key-value cache, from what the cache of the finished model really holds."""

from typing import Any

import torch
from torch import nn
from transformers import Cache, PreTrainedModel

from hf_quant_kernels import NUMBER_FORMATS

from ...data.builtin import BuiltinText
from ...data.preprocessing import Preprocessing
from ...data.samples import Batch, batched, last_logits_only, prepare_batch
from ...model.structure import CACHE_SCALES
from ...utils import workspace
from ...utils.errors import CannotCalibrate
from ..capture.upcast import Float32Matmuls

_HEADROOM = 2  # for peaks that the samples did not reach; FP8 loses no precision by it
_TOKENS = 2048


def attention_modules(model: PreTrainedModel) -> list[Any]:
    decoder = model.get_decoder() if model.can_generate() and not model.config.is_encoder_decoder else nn.Module()
    found = [m for m in decoder.modules() if hasattr(m, "k_proj") and isinstance(getattr(m, "layer_idx", None), int)]
    if not found:
        raise ValueError(
            f"kv_cache_quant_targets needs a decoder-only model with k_proj and v_proj, not {type(model).__name__}"
        )
    return found


def built_in_batches(model: PreTrainedModel, download: dict[str, Any]) -> list[Batch]:
    """For a model whose weights are not calibrated."""
    try:
        return list(batched(BuiltinText.of(Preprocessing(model, download)).samples(_TOKENS)))
    except CannotCalibrate as reason:
        raise ValueError(f"kv_cache_quant_targets needs calibration_data here, because {reason}.") from None


def calibrate_alone(model: PreTrainedModel, batches: list[Batch]) -> None:
    with Float32Matmuls():
        calibrate(model, [prepare_batch(model, batch) for batch in batches])


@torch.no_grad()
def calibrate(model: PreTrainedModel, batches: list[Batch]) -> None:
    modules = attention_modules(model)
    absmax = torch.zeros(len(modules), 2)
    for batch in batches:
        output = model(**batch | {"use_cache": True} | last_logits_only(model))
        layers = next(value for value in output.values() if isinstance(value, Cache)).layers  # its name varies
        held = [(layers[module.layer_idx].keys, layers[module.layer_idx].values) for module in modules]
        absmax = absmax.maximum(torch.tensor([[float(part.abs().max()) for part in pair] for pair in held]))
    absmax = torch.stack(workspace.ranks().gather(absmax)).amax(0)
    for module, pair in zip(modules, absmax * _HEADROOM / NUMBER_FORMATS["fp8"].max_value, strict=True):
        for name, scale in zip(CACHE_SCALES, pair.clamp(min=2.0**-24), strict=True):
            device = next(module.parameters()).device
            module.register_parameter(name, nn.Parameter(scale.view(1).to(device, model.dtype, copy=True), False))
