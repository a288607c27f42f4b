"""`quantize`, for a model that is already in memory."""

import copy
from typing import Any

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping

from ..checkpoints import modelfiles
from ..checkpoints.card.origin import source_folder, source_subfolder
from ..checkpoints.files import Files
from ..checkpoints.inventory import Carried, Inventory
from ..checkpoints.reading import Locator
from ..config import ExtConfig
from ..finetune import history, merging
from ..finetune.restoring import as_float, is_changed
from ..formats.section import DEQUANTIZED
from ..integrations.transformers.quantizer import ExtQuantizer
from ..model.naming import StoredNames, used_transforms
from ..model.structure import outermost_models
from ..nn import ExpandingWeight
from ..quantization.dequantize import dequantize
from ..quantization.job import quantize_module
from ..quantization.rollback import restored_on_failure
from ..quantization.source import QuantizedSource
from ..utils import compat
from ..utils.messages import format_names


def quantize(model: nn.Module, config: ExtConfig) -> Any:
    """Quantizes a model in place, as `from_pretrained` would have, and returns it. A failure leaves it as it was.

    Args:
        model: A transformers model, or a module that holds one, such as a `SentenceTransformer`. It may be quantized
            already. PEFT's adapters are merged first, and the result is their base.
        config: Such as `HqqExtConfig()`.
    """
    if not isinstance(config, ExtConfig):
        raise TypeError(f"config must be one of ours, such as HqqExtConfig(), not {type(config).__name__}")
    if not (isinstance(model, nn.Module) and outermost_models(model)):
        raise TypeError(f"model must be a transformers model or hold one, and {type(model).__name__} does not")
    if away := [name for name, parameter in model.named_parameters() if parameter.is_meta]:
        raise ValueError(
            f"These weights are offloaded or were never loaded: {format_names(away)}. Pass the config to "
            "from_pretrained, or use the quantize command."
        )
    with restored_on_failure(model):
        _copy_configs(model)
        adapter = merging.adapter_kind(model)
        if adapter:
            adapter = adapter if merging.is_switched_on(model) else None
            model = merging.merged(model)
        for part in outermost_models(model).values():
            _quantize(part, config, adapter)
    return model


def _copy_configs(model: nn.Module) -> None:
    """Other models may have been built from the same config object, and are not being quantized."""
    copies: dict[int, Any] = {}
    for module in model.modules():
        configs = {name: value for name, value in vars(module).items() if isinstance(value, PreTrainedConfig)}
        vars(module).update({name: copy.deepcopy(config, copies) for name, config in configs.items()})


def _drafts_in_source(model: PreTrainedModel) -> Carried:
    """A load without us has passed over any draft layers, so they are still only in its files."""
    folder = source_folder(model.config)
    if folder is None or (stored := modelfiles.config_in(folder)) is None:
        return Carried()
    if modelfiles.quantization_in(stored) or None not in modelfiles.variants(folder):
        return Carried()
    locator = Locator(model, get_model_conversion_mapping(model))
    return Inventory(model, Files(modelfiles.weight_files(folder)), locator).drafts()


def _as_source(model: PreTrainedModel) -> QuantizedSource:
    """Makes it a float model again, whose weights are expanded only when they are read."""
    quantizer, is_folded = model.hf_quantizer, history.has_folded_scales(model)
    format_name = quantizer.quantization_config.stored["quant_method"]
    dequantize(model, None, lazily=True)
    quantizer.remove_quantization_config(model)
    delattr(model.config, DEQUANTIZED)  # it warns of a change that would round away, and there is none
    weights = model.named_parameters(remove_duplicate=False)
    schemes = {key: weight.scheme for key, weight in weights if isinstance(weight, ExpandingWeight)}
    return QuantizedSource(format_name, schemes, is_folded)


def _quantize(model: PreTrainedModel, config: ExtConfig, adapter: str | None) -> None:
    carried = history.carried_by(model)
    source = None
    if history.our_quantizer(model) and not (adapter or is_changed(model)):
        facts, source = model.hf_quantizer.origin.saved(), _as_source(model)
    else:
        facts = as_float(model, config)
    facts["changed_in_memory"] = True
    carried = carried if carried.tensors else _drafts_in_source(model)
    vars(model).pop(history.FORMER_QUANTIZER, None)
    modes = {module: module.training for module in model.modules()}
    model.eval()
    model.config.dtype = model.dtype
    if getattr(model, compat.WEIGHT_CONVERSIONS, None) is None:  # as when it was built, and not loaded
        setattr(model, compat.WEIGHT_CONVERSIONS, get_model_conversion_mapping(model, add_legacy=False))
    quantizer = ExtQuantizer(config, pre_quantized=False)
    names, download = StoredNames(used_transforms(model)), {"subfolder": source_subfolder(model.config)}
    given = {"names": names, "download": download, "source": source, "carried": carried}
    quantizer.facts = quantize_module(model, quantizer.quantization_config, **given)
    quantizer.carried = carried
    vars(model).update(hf_quantizer=quantizer, is_quantized=True, quantization_method=config.quant_method)
    quantizer.postprocess_model(model)
    history.record(model, facts | ({"adapter": f"a {adapter} adapter"} if adapter else {}))
    for module, mode in modes.items():
        module.training = mode
