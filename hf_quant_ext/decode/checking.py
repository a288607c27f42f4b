"""Compares a replayed step with the model's own, on the same tokens and cache."""

import copy
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from hf_quant_kernels.faults import relative_error
from hf_quant_kernels.kv_buffer import KVBuffer

from .arguments import MASK_NAME, ModelCall
from .replicas import replica_of
from .tracing import Recording

# Rounding adds up over all the blocks. Each kernel has had a closer check of its own.
_TOLERANCE = 0.1
# Some models make more of a rounding error, as when they round their inputs. A replay may differ by this many times
# what the model itself does, once the values in its cache are off by about their last bit in bfloat16.
_TIMES_THE_NOISE, _JITTER = 3, 2.0**-7


class _Step(NamedTuple):
    result: Any
    new: list[Sequence[Tensor]]  # each attention's keys and values


def _as_written(model: nn.Module, call: ModelCall, recording: Recording, jitter: float = 0) -> _Step:
    """The cache stays as it is, and is copied a layer at a time."""
    cache, new, replica = copy.copy(call.cache), {}, replica_of(model)

    def update(keys: Tensor, values: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        new[layer_idx] = keys, values
        keys, values = copy.copy(call.cache.layers[layer_idx]).update(keys, values)
        if jitter:
            signs = 1 - 2 * (torch.arange(values.shape[-1], device=values.device) % 2)
            values = values * (1 + jitter * signs).to(values.dtype)
        return keys, values

    cache.update = update
    given = call.settings | call.inputs | call.growing | {call.cache_name: cache, MASK_NAME: call.mask}
    return _Step(type(replica).forward(replica, **given), [new[attention.layer] for attention in recording.attentions])


def _outputs(step: _Step) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(step.result) if type(leaf) is Tensor]


def _compared(step: _Step) -> list[Tensor]:
    """In the order in which they are computed. What all logits have in common changes no probability."""
    logits = [output.float() for output in _outputs(step) if output.dim() == 3]
    return [*itertools.chain(*step.new), *(each - each.mean(-1, keepdim=True) for each in logits)]


def _errors(found: _Step, expected: _Step) -> Tensor:
    """For the middle sequence, since a router whose best scores tie may rightly choose other experts."""
    pairs = zip(_compared(found), _compared(expected), strict=True)
    return torch.stack([relative_error(one.flatten(1), other.flatten(1), 1).median() for one, other in pairs]).cpu()


def agrees(model: nn.Module, call: ModelCall, recording: Recording, result: Any, pasts: list[KVBuffer]) -> bool:
    found, expected = _Step(result, [past.next_slot() for past in pasts]), _as_written(model, call, recording)
    if [(x.shape, x.dtype) for x in _outputs(found)] != [(x.shape, x.dtype) for x in _outputs(expected)]:
        return False
    if (errors := _errors(found, expected)).max() < _TOLERANCE:
        return True
    noise = _errors(_as_written(model, call, recording, _JITTER), expected).cummax(0).values
    return bool((errors < (_TIMES_THE_NOISE * noise).clamp(min=_TOLERANCE)).all())
