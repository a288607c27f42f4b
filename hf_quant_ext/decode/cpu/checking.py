"""Compares a recording with the block itself, on random inputs and the cache that decoding uses."""

import sys
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.cache_utils import DynamicLayer

from hf_quant_kernels.faults import NotRecordable, relative_error
from hf_quant_kernels.kv_buffer import Heads, KVBuffer
from hf_quant_kernels.replay.program import Attention, Context, Program

from .calls import MASK, BlockCall, cross_heads, names_of, put_together
from .proxies import TwoCaches
from .recording import Recording

_PAST = 7  # positions in the cache
# How far their attention scores lie apart. If all were alike, or one far ahead, a wrong scale would not show.
_SPREAD = 1.5
# A soft cap shows only on scores far above it.
_LOUD_SPREAD = 500
# Rounding costs up to a third of this, as where an activation falls on the other side of an int8 step.
_OUTPUT_TOLERANCE = 0.05
# Less has been rounded by then. A scale that is a tenth off costs twice this.
_ATTENTION_TOLERANCE = 0.02
_LOUD_TOLERANCE = 0.2

_Pair = tuple[Tensor, Tensor]


class _Attended(NamedTuple):
    query: Tensor
    scale: float
    result: Tensor


class _OneLayer:
    """A cache of transformers' own layer."""

    def __init__(self, past: _Pair | None) -> None:
        self.layer = DynamicLayer()
        if past:
            self.layer.update(*past)

    def __getattr__(self, name: str) -> Any:
        raise NotRecordable(f"it reads the cache's {name}")

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> Any:
        return self.layer.update(keys, values)


class _Step(NamedTuple):
    output: Tensor
    cached: _Pair
    attended: list[_Attended]


def _noise(heads: Heads, generator: torch.Generator) -> _Pair:
    keys, values = (
        torch.randn(heads.batch, heads.number, _PAST, size, generator=generator, dtype=torch.float32, device="cpu")
        for size in (heads.key_size, heads.value_size)
    )
    return keys, values


def _first_call(call: BlockCall) -> BlockCall:
    """With no mask, and nothing in the cache but an encoder's keys."""
    cache: Any = _OneLayer(None)
    if heads := cross_heads(call.signature):
        cache = TwoCaches(cache, *(part.to(heads.dtype) for part in _noise(heads, torch.Generator().manual_seed(0))))
    no_bias = call.inputs[0].new_zeros(1, 1, 1, 1)
    masks = [None if name.endswith("mask") else no_bias for name in names_of(call.signature, MASK)]
    return call._replace(masks=masks, cache=cache)


def _run(replica: nn.Module, call: BlockCall) -> Tensor:
    args, kwargs = put_together(call)
    result = type(replica).forward(replica, *args, **kwargs)
    return result[0] if type(result) is tuple else result


def run_once(replica: nn.Module, call: BlockCall) -> None:
    _run(replica, _first_call(call))


def _as_written(replica: nn.Module, call: BlockCall) -> _Step:
    """It looks on from outside, since a block may act otherwise under another attention function's name."""
    queries: list[Tensor] = []
    attended: list[_Attended] = []

    def note(frame: FrameType, event: str, result: Any) -> None:
        if frame.f_code.co_name in ("sdpa_attention_forward", "eager_attention_forward"):
            if event == "call":
                queries.append(frame.f_locals["query"])
            elif event == "return" and result is not None:
                scale = frame.f_locals["scaling"] or queries[-1].shape[-1] ** -0.5
                attended.append(_Attended(queries[-1], scale, result[0]))

    sys.setprofile(note)
    try:
        output = _run(replica, call)
    finally:
        sys.setprofile(None)
    if not output.isfinite().all():
        raise NotRecordable("it gives values that are not finite")
    layer = (call.cache.self_attention_cache if cross_heads(call.signature) else call.cache).layer
    return _Step(output, (layer.keys, layer.values), attended)


def _telling_past(first: _Step, at: int, attention: Attention, spread: float, generator: torch.Generator) -> _Pair:
    """Keys that compete with the new one, and values as large as its own."""
    heads, attended = attention.heads, first.attended[at]
    queries = attended.query.float().reshape(heads.batch, heads.number, -1, heads.key_size)
    reach = queries.square().sum(-1).mean(-1).sqrt()[..., None, None] * abs(attended.scale)
    keys, values = _noise(heads, generator)
    if spread == _LOUD_SPREAD:  # so that each query has several such scores, and a clear winner among them
        keys = keys[:, :, :1] * torch.linspace(-2, 2, _PAST, dtype=torch.float32)[:, None]
    keys *= spread / reach.clamp(min=1e-3 * spread)
    if attention.new:
        keys, values = keys + first.cached[0][:, :, :1], values * first.cached[1].float().square().mean().sqrt()
    return keys.to(heads.dtype), values.to(heads.dtype)


def _masks(recording: Recording, call: BlockCall, generator: torch.Generator) -> list[Any]:
    """Each hides one position of the past, and from each new token those after it."""
    masks = list(call.masks)
    for attention, source in zip(recording.program.attentions, recording.sources, strict=True):
        dtype, length = attention.heads.dtype, _PAST + (attention.tokens if attention.new else 0)
        if source.mask is not None:
            shown = torch.ones(attention.heads.batch, 1, attention.tokens, length, dtype=torch.bool).tril(_PAST)
            shown[..., 1] = False
            masks[source.mask] = (~shown).to(dtype) * torch.finfo(dtype).min if recording.is_eager else shown
        if source.bias is not None:
            shape = 1, attention.query_heads, attention.tokens, length
            masks[source.bias] = torch.randn(shape, generator=generator).to(dtype)
    return masks


def _error(found: Tensor, expected: Tensor, start: Tensor | float = 0.0) -> float:
    """For the middle row, over what was added to `start`."""
    return float(relative_error(found.float().reshape(expected.shape) - start, expected.float() - start, -1).median())


def _errors(
    replica: nn.Module, recording: Recording, call: BlockCall, first: _Step, spread: float, generator: torch.Generator
) -> list[float]:
    """Of the block's output, its attention, and its new keys and values. Each is hardly seen in the others."""
    program, masks = recording.program, _masks(recording, call, generator)
    own, *cross = (_telling_past(first, at, each, spread, generator) for at, each in enumerate(program.attentions))
    cache: Any = _OneLayer(own)
    if cross_heads(call.signature):
        cache = TwoCaches(cache, *(cross[0] if cross else own))
    expected = _as_written(replica, call._replace(masks=masks, cache=cache))
    buffer = KVBuffer(program.attentions[0].heads, *own)
    pasts: list[Any] = [buffer, *cross]
    contexts = [
        Context(past, *(None if at is None else masks[at] for at in (source.mask, source.bias)))
        for past, source in zip(pasts, recording.sources, strict=True)
    ]
    output, attended = program.run(call.inputs, contexts)[0], program.attend(call.inputs, contexts)
    buffer.length += program.attentions[0].tokens
    pairs = [(found, written.result) for found, written in zip(attended, expected.attended, strict=True)]
    pairs += [(a[:, :, _PAST:], b[:, :, _PAST:]) for a, b in zip(buffer.tensors(), expected.cached, strict=True)]
    return [_error(output, expected.output, call.inputs[0]), *(_error(*pair) for pair in pairs)]


def gives(program: Program, inputs: list[Tensor], expected: Tensor) -> bool:
    """For a program without attention."""
    if not expected.isfinite().all():
        raise NotRecordable("it gives values that are not finite")
    return _error(program.run(inputs, ())[0], expected) < _ATTENTION_TOLERANCE


def agrees(replica: nn.Module, recording: Recording, call: BlockCall, generator: torch.Generator) -> bool:
    first = _as_written(replica, _first_call(call))
    if recording.graph_break:
        output = recording.graph_break.run(replica, recording.program, _first_call(call))[0]
        return _error(output, first.output, call.inputs[0]) < _OUTPUT_TOLERANCE
    if (
        recording.is_eager
        and not _errors(replica, recording, call, first, _LOUD_SPREAD, generator)[1] < _LOUD_TOLERANCE
    ):
        return False
    error, *others = _errors(replica, recording, call, first, _SPREAD, generator)
    return error < _OUTPUT_TOLERANCE and all(other < _ATTENTION_TOLERANCE for other in others)
