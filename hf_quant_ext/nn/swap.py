"""Turns a float module into its quantized form and back, in place."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from hf_quant_kernels import QuantizedWeight

from .experts import QuantExperts, projections, traits, use_kernels
from .linear import PackedMatrix, QuantConv1D, QuantLinear, change_class, embedding_class
from .packed import Packed


class Slot(NamedTuple):
    """Where a float weight sits: `weight` on a layer, or a projection on a module of experts."""

    module: Any
    attribute: str = "weight"

    @property
    def transposed(self) -> bool:
        return isinstance(self.module, Conv1D) if self.attribute == "weight" else traits(self.module).is_transposed

    @property
    def holder(self) -> Packed | None:
        """The module that holds the packed weight, if it is packed."""
        found = self.module if self.attribute == "weight" else getattr(self.module, self.attribute)
        return found if isinstance(found, Packed) else None


def float_weight(slot: Slot) -> Tensor:
    """The weight as [N, K] or [E, N, K], sharing its memory."""
    weight = getattr(slot.module, slot.attribute).data
    return weight.mT if slot.transposed else weight


def make_packed(slot: Slot, weight: QuantizedWeight, dtype: torch.dtype, backend: str) -> Packed:
    module, holder = slot.module, slot.holder
    if holder is None:
        del module._parameters[slot.attribute]
        if slot.attribute != "weight":
            holder = QuantExperts().train(module.training)
            holder.transposed = slot.transposed
            module.add_module(slot.attribute, holder)
            use_kernels(module, True)
        else:
            module.float_class = type(module)
            if isinstance(module, nn.Embedding):
                change_class(module, embedding_class(slot.module.float_class))
            else:
                change_class(module, QuantConv1D if isinstance(module, Conv1D) else QuantLinear)
            holder = module
    holder.store(weight, dtype, backend)
    return holder


def make_dense(slot: Slot, weight: nn.Parameter) -> None:
    """`weight` is laid out as the model's own code expects."""
    module = slot.module
    if isinstance(module, PackedMatrix):
        module.become_float(weight)
        return
    module._modules.pop(slot.attribute, None)
    module._parameters[slot.attribute] = weight
    if not any(isinstance(getattr(module, name), Packed) for name in projections(module)):
        use_kernels(module, False)


def packed_modules(model: nn.Module) -> Iterator[tuple[str, Packed]]:
    return ((name, module) for name, module in model.named_modules() if isinstance(module, Packed))
