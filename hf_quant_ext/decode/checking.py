"""Compares a replayed step with the model's own, on the same tokens and cache."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from hf_quant_kernels.faults import relative_error
from hf_quant_kernels.kv_buffer import KVBuffer

from .arguments import MASK_NAME, ModelCall
from .tracing import Recording
from .twins import twin_of

# Rounding adds up over all the blocks. Each kernel has had a closer check of its own.
_TOLERANCE = 0.1


def _as_written(model: nn.Module, call: ModelCall) -> tuple[Any, dict[int, tuple[Tensor, Tensor]]]:
    """The result, and each layer's new keys and values. The cache stays as it is, and is copied a layer at a time."""
    cache, new, twin = copy.copy(call.cache), {}, twin_of(model)

    def update(keys: Tensor, values: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
        new[layer_idx] = keys, values
        return copy.copy(call.cache.layers[layer_idx]).update(keys, values)

    cache.update = update
    given = call.settings | call.inputs | {call.cache_name: cache, MASK_NAME: call.mask}
    return type(twin).forward(twin, **given), new


def _centred(logits: Tensor) -> Tensor:
    """What all logits have in common changes no probability, and may be far larger than the rest."""
    return logits.float() - logits.float().mean(-1, keepdim=True)


def agrees(model: nn.Module, call: ModelCall, recording: Recording, result: Any, pasts: list[KVBuffer]) -> bool:
    """For the middle sequence, since a router whose best scores tie may rightly choose other experts."""
    expected, new = _as_written(model, call)
    found, wanted = ([x for x in tree_leaves(each) if type(x) is Tensor] for each in (result, expected))
    if [(x.shape, x.dtype) for x in found] != [(x.shape, x.dtype) for x in wanted]:
        return False
    pairs = [(_centred(one), _centred(other)) for one, other in zip(found, wanted, strict=True) if one.dim() == 3]
    for attention, past in zip(recording.attentions, pasts, strict=True):
        pairs += zip(past.next_slot(), new[attention.layer], strict=True)
    errors = [relative_error(one.flatten(1), other.flatten(1), 1).median() for one, other in pairs]
    return bool(torch.stack(errors).max() < _TOLERANCE)
