"""GPTQ's `g_idx`, which gives each input's group. In activation order, a group's columns lie all over the row."""

import torch
from torch import Tensor

from hf_quant_kernels import QuantizedWeight
from hf_quant_kernels.packing import pack

from .base import CheckpointError, Shape, Spec


def spec(shape: Shape, required: bool) -> Spec:
    return Spec([shape[-1:]], [torch.int32, torch.int64], required)


def gathered(key: str, index: Tensor, weight: QuantizedWeight, stored_size: int | None = None) -> QuantizedWeight:
    """`weight` has its columns in the inputs' order. The result has each group's side by side, as kernels need."""
    width, size = weight.in_features, stored_size or weight.scheme.group_size or weight.in_features
    groups, order = index.sort(stable=True)
    if not torch.equal(groups.long(), torch.arange(width, device=index.device) // size):
        raise CheckpointError(f"{key} must name each group from 0 to {width // size - 1} exactly {size} times")
    if weight.scheme.reordered:
        return weight.replace(codes=pack(weight.plain_codes()[:, order], weight.scheme.bits), order=order.int())
    if not torch.equal(groups, index):
        raise CheckpointError(f"{key} puts groups in activation order, but quantization_config does not say so")
    return weight
