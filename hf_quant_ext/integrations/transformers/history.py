"""What was done to a quantized model's weights, which decides what an adapter fits and where it can be merged."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from ...checkpoints.modelfiles import ADAPTER_CONFIG, ADAPTER_NOTE, read_json
from ...checkpoints.origin import Origin
from ...config import METHODS, ExtConfig
from ...formats import AwqCodec


def our_quantizer(model: nn.Module) -> Any:
    """None for a float model, and for one that another library runs."""
    quantizer = vars(model).get("hf_quantizer")
    return quantizer if isinstance(getattr(quantizer, "quantization_config", None), ExtConfig) else None


def has_folded_scales(model: nn.Module) -> bool:
    """Whether any of its layers read other coordinates than the float model's do."""
    return any(map(_folds, filter(None, map(our_quantizer, model.modules()))))


def _folds(quantizer: Any) -> bool:
    config, calibration = quantizer.quantization_config, quantizer.facts.get("calibration")
    if config.method not in METHODS:
        return config.stored.get("quant_method") == AwqCodec.name
    folds = calibration is not None and calibration.get("folded", config.recipe().scaling is not None)
    return bool(folds or quantizer.facts.get("folded_before"))


def float_source(model: PreTrainedModel) -> dict[str, Any] | None:
    """The arguments of `from_pretrained` that give the very weights that were quantized, if any do."""
    quantizer = model.hf_quantizer
    if quantizer.quantization_config.method not in METHODS or quantizer.facts.keys() & {"adapter", "changed_in_memory"}:
        return None
    named = quantizer.origin.base_model and {"pretrained_model_name_or_path": quantizer.origin.base_model}
    return vars(quantizer).get("loaded_from") or named or None


def record(model: PreTrainedModel, history: dict[str, Any]) -> None:
    """For weights that did not come straight from their origin. `history` has fields of our key."""
    quantizer = model.hf_quantizer
    quantizer.origin = Origin(*map(history.get, Origin._fields))
    quantizer.facts |= {name: value for name, value in history.items() if name not in Origin._fields}
    quantizer.refresh(model)


def note_base_of_adapters(model: nn.Module, folder: Path, names: Iterable[str]) -> None:
    """After a save of adapters. If their base was quantized as it loaded, they name a float one that may not fit."""
    for place in (folder, *(folder / name for name in names)):
        if not (place / ADAPTER_CONFIG).is_file():
            continue
        if has_folded_scales(model):
            (place / ADAPTER_NOTE).write_text(json.dumps({"base_has_folded_scales": True}) + "\n")
        else:
            (place / ADAPTER_NOTE).unlink(missing_ok=True)


def needs_folded_base(adapter: Path) -> bool:
    return (adapter / ADAPTER_NOTE).is_file() and bool(read_json(adapter / ADAPTER_NOTE).get("base_has_folded_scales"))
