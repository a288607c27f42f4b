"""Merges PEFT's adapters into their layers, one layer at a time."""

import sys
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from ..algorithms.dither import cast_at_random
from ..model.embeddings import tie_flags
from ..nn.linear import PackedMatrix
from ..utils import compat, workspace
from ..utils.messages import with_layer_name
from .merge_check import MergeCheck


def _adapter_configs(model: nn.Module) -> list[Any]:
    if "peft" not in sys.modules:
        return []
    return [config for module in model.modules() for config in getattr(module, "peft_config", {}).values()]


def adapter_kind(model: nn.Module) -> str | None:
    """Such as "LORA", if the model has an adapter."""
    return next((config.peft_type.value for config in _adapter_configs(model)), None)


def is_switched_on(model: nn.Module) -> bool:
    """Whether its adapters act on any layer."""
    from peft.tuners.tuners_utils import BaseTunerLayer

    layers = [module for module in model.modules() if isinstance(module, BaseTunerLayer)]
    return not layers or not all(layer.disable_adapters for layer in layers)


def check_mergeable(model: nn.Module) -> None:
    for config in _adapter_configs(model):
        if config.is_prompt_learning or config.is_adaption_prompt:
            raise ValueError(
                f"A {config.peft_type.value} adapter is not a change to the weights, so it cannot be merged. "
                "Quantize the base model, and load the adapter onto that."
            )
        if getattr(config, "layer_replication", None):
            raise ValueError(
                "An adapter with layer_replication repeats blocks that share their weights, so it cannot be merged. "
                "Quantize the base model, and load the adapter onto that."
            )


def merged(model: nn.Module) -> nn.Module:
    """The model without PEFT's wrappers. It writes into no tensor of the model's, so it can be undone."""
    from peft import PeftMixedModel, PeftModel
    from peft.tuners.tuners_utils import BaseTuner, BaseTunerLayer
    from peft.utils.other import AuxiliaryTrainingWrapper

    check_mergeable(model)
    generator = torch.Generator().manual_seed(0)

    def unwrapped(name: str, module: Any) -> nn.Module:
        if isinstance(module, PeftModel | PeftMixedModel):
            return unwrapped(name, module.base_model)
        if isinstance(module, BaseTuner):
            return unwrapped(name, module.model)
        if isinstance(module, AuxiliaryTrainingWrapper):
            return unwrapped(name, module.unload_and_optionally_merge_module(not module.disable_adapters, False, None))
        if isinstance(module, BaseTunerLayer):
            if module.disable_adapters and not module.merged:
                return unwrapped(name, module.base_layer)
            with with_layer_name(name):
                return unwrapped(name, _merged_layer(name, module, generator))
        for part, child in module.named_children():
            module._modules[part] = unwrapped(f"{name}.{part}".lstrip("."), child)
        if isinstance(module, PreTrainedModel):
            _forget_adapters(module)
        return module

    return unwrapped("", model)


@torch.no_grad()
def _merged_layer(name: str, layer: Any, generator: torch.Generator) -> nn.Module:
    """The merge is done in float32, on copies. A packed layer's weight stays so, until its change is taken out."""
    base = layer.get_base_layer()
    if was_packed := isinstance(base, PackedMatrix):
        base.take_change(base.dense(torch.float32))
    dtypes = {key: parameter.dtype for key, parameter in base.named_parameters()}
    for key, parameter in base.named_parameters():
        owner, _, attribute = key.rpartition(".")
        base.get_submodule(owner)._parameters[attribute] = nn.Parameter(parameter.to(torch.float32, copy=True), False)
    if layer.disable_adapters:  # and merged, which PEFT undoes at the next call
        layer.unmerge()
    check = MergeCheck(layer)
    if hasattr(layer, "unload_and_optionally_merge_module"):
        base = layer.unload_and_optionally_merge_module(not layer.disable_adapters, False, None)
    else:
        if not (layer.merged or layer.disable_adapters):
            layer.merge()
        base = layer.get_base_layer()  # some kinds of adapter put their own module in its place
    tensors = {key: parameter.data for key, parameter in base.named_parameters()}
    if not all(tensor.isfinite().all() for tensor in tensors.values()):
        raise ValueError("its adapter holds NaN or infinite values")
    check.compare(base)
    if not was_packed:
        tensors = {key: cast_at_random(t.float(), dtypes.get(key, t.dtype), generator) for key, t in tensors.items()}
        for key, tensor in workspace.current().spill(f"merged.{name}", tensors).items():
            base.get_parameter(key).data = tensor
    return base


def _forget_adapters(model: PreTrainedModel) -> None:
    vars(model).pop("peft_config", None)
    if vars(model).pop(compat.HAS_ADAPTER, False):  # `load_adapter` has left the adapter's renamings there
        setattr(model, compat.WEIGHT_CONVERSIONS, None)
    # A head that was trained apart from its embedding is no longer tied to it.
    parameters = dict(model.named_parameters(remove_duplicate=False))
    ties = model.all_tied_weights_keys
    if parted := [key for key, source in ties.items() if parameters.get(key) is not parameters.get(source)]:
        model.all_tied_weights_keys = {key: source for key, source in ties.items() if key not in parted}
        for config in tie_flags(model.config):
            config.tie_word_embeddings = False
