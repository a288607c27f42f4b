"""Compares a recording with the block itself, on random inputs and the cache that decoding uses."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers.cache_utils import DynamicLayer

from hf_quant_kernels.faults import relative_error
from hf_quant_kernels.replay.assembler import NotRecordable
from hf_quant_kernels.replay.program import History, Program

from .calls import BlockCall, put_together

_PAST = 7  # positions in the cache
# How far their attention scores lie apart. If all were alike, or one far ahead, a wrong scale would not show.
_SPREAD = 1.5
# Rounding costs up to a third of this, as where an activation falls on the other side of an int8 step.
_OUTPUT_TOLERANCE = 0.05
# Less has been rounded by then. A scale that is a tenth off costs twice this.
_ATTENTION_TOLERANCE = 0.02


class _Attention(TorchFunctionMode):
    """Notes what torch's attention is given, and what it gives."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func is F.scaled_dot_product_attention:
            self.query, self.result = args[0], result
            self.scale = (kwargs or {}).get("scale") or args[0].shape[-1] ** -0.5
        return result


class _OneLayer:
    """A cache of transformers' own layer."""

    def __init__(self, past: list[Tensor]) -> None:
        self.layer = DynamicLayer()
        if past:
            self.layer.update(*past)

    def __getattr__(self, name: str) -> Any:
        raise NotRecordable(f"it reads the cache's {name}")

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> Any:
        return self.layer.update(keys, values)


class _Step(NamedTuple):
    output: Tensor
    cached: list[Tensor]
    attention: _Attention


def _as_written(twin: nn.Module, call: BlockCall, past: list[Tensor]) -> _Step:
    args, kwargs = put_together(call._replace(cache=(cache := _OneLayer(past))))
    with _Attention() as attention:
        result = type(twin).forward(twin, *args, **kwargs)
    output = result[0] if type(result) is tuple else result
    if not output.isfinite().all():
        raise NotRecordable("it gives values that are not finite")
    return _Step(output, [cache.layer.keys, cache.layer.values], attention)


def _telling_past(first: _Step, program: Program, generator: torch.Generator) -> list[Tensor]:
    """Keys that compete with the new one, and values as large as its own."""
    (keys, values), (batch, count, key_size, value_size, dtype) = first.cached, program.heads
    queries = first.attention.query.float().reshape(batch, count, -1, key_size)
    reach = queries.square().sum(-1).mean(-1).sqrt()[..., None, None] * abs(first.attention.scale)
    noise = [
        torch.randn(batch, count, _PAST, size, generator=generator, dtype=torch.float32)
        for size in (key_size, value_size)
    ]
    past = keys + noise[0] * _SPREAD / reach.clamp(min=1e-3), noise[1] * values.float().square().mean().sqrt()
    return [part.to(dtype) for part in past]


def _error(found: Tensor, expected: Tensor, start: Tensor | float = 0.0) -> float:
    """For the middle row, over what was added to `start`."""
    return float(relative_error(found.float().reshape(expected.shape) - start, expected.float() - start, -1).median())


def errors(twin: nn.Module, program: Program, call: BlockCall, generator: torch.Generator) -> list[float]:
    """Of the block's output, its attention, and its new keys and values. Each is hardly seen in the others."""
    past = _telling_past(_as_written(twin, call._replace(mask=None), []), program, generator)
    if call.mask is not None:
        call = call._replace(mask=(torch.arange(_PAST + 1) != 1).expand(program.heads.batch, 1, 1, -1))
    expected, history = _as_written(twin, call, past), History(program.heads, *past)
    output = program.run(call.inputs, call.mask, history)[0]
    attended = program.attend(call.inputs, call.mask, History(program.heads, *past))
    new = [[part[:, :, -1] for part in pair] for pair in zip(history.tensors(), expected.cached, strict=True)]
    return [
        _error(output, expected.output, call.inputs[0]),
        _error(attended, expected.attention.result),
        *(_error(*pair) for pair in new),
    ]


def agrees(twin: nn.Module, program: Program, call: BlockCall, generator: torch.Generator) -> bool:
    output, *attention = errors(twin, program, call, generator)
    return output < _OUTPUT_TOLERANCE and all(error < _ATTENTION_TOLERANCE for error in attention)


def run_once(twin: nn.Module, call: BlockCall) -> None:
    """With nothing in the cache."""
    args, kwargs = put_together(call._replace(mask=None, cache=_OneLayer([])))
    type(twin).forward(twin, *args, **kwargs)
