"""What transformers makes of a standard-format checkpoint without our import."""

import copy
from typing import Any

import torch

from hf_quant_kernels import Scheme

from ..naming import StoredNames, split, used_transforms
from ..structure import Layer, output_head


def _packed(layers: list[Layer]) -> dict[Layer, Scheme]:
    return {layer: layer.slot.holder.scheme for layer in layers if layer.slot.holder}


def misreads(model: Any, layers: list[Layer], tied_to_packed: bool, format: str) -> str | None:
    """Why it would run on wrong weights with no error. Such a checkpoint is marked so that it raises."""
    packed, transforms = _packed(layers), used_transforms(model)
    experts = [layer for layer in layers if layer.is_experts]
    dense, names = [layer for layer in packed if not layer.is_experts], StoredNames(transforms)
    if tied_to_packed:
        return "this model's output head cannot be untied from its embedding"
    if format == "awq" and any(layer.slot.module is output_head(model) for layer in packed):
        return "it has no awq layer for an output head"
    if format == "awq" and any(layer.is_experts for layer in packed):
        return "it has no awq layer for experts"
    if any(layer.slot.transposed for layer in dense):
        return "it does not unpack Conv1D layers"
    if not all(names.is_native(layer) for layer in experts if layer in packed):
        return "it does not read this model's experts one by one"
    if len({packed.get(layer) for layer in experts}) > 1:
        return "it needs one scheme for all experts"
    reverses = [converter.reverse_transform() for converter in split(transforms)[1]]
    if any(reverse.rename_source_key(layer.key)[1] for layer in dense for reverse in reverses):
        return "it rearranges this model's weights as it loads them"
    return None


def fails(model: Any, layers: list[Layer], format: str) -> str | None:
    """Why it does not open the checkpoint, though nothing marks it, as of transformers 5.17 to 5.27."""
    packed = _packed(layers)
    if format != "compressed-tensors":
        return None
    for scheme in (scheme for layer, scheme in packed.items() if layer.is_experts):
        if scheme.group_size if scheme.number == "fp8" else scheme.zero_point == "int" or scheme.activations:
            return "it unpacks only symmetric weight-only experts, and FP8 ones with a scale a row"
    nameless = [
        x.name for x, scheme in packed.items() if not (x.is_experts or scheme.activations or scheme.number == "fp8")
    ]
    if nameless and _initializer_reads(model, nameless):
        return "this model's initializer reads `weight`, which a packed layer lacks there"
    return None


def _initializer_reads(model: Any, names: list[str]) -> bool:
    with torch.device("meta"), torch.random.fork_rng([]):
        try:
            empty = type(model)(copy.deepcopy(model.config))
            for name in names:
                del empty.get_submodule(name).weight
        except (TypeError, AttributeError):  # it needs more arguments, or was changed after loading
            return False
        try:
            empty.initialize_weights()
        except AttributeError:
            return True
    return False
