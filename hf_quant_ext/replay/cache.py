"""Lets transformers' growing cache layers take a token without copying all the others."""

import functools
import threading
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache, DynamicLayer, DynamicSlidingWindowLayer, EncoderDecoderCache
from transformers.generation.continuous_batching.cache import PagedAttentionCache

from hf_quant_kernels.replay.history import Heads, History, Pages
from hf_quant_kernels.replay.program import Update

from .calls import BlockCall, cross_pair, is_plain_cache
from .origins import is_known
from .paging import paged_past_of

# Several threads may read one cache.
_settling_lock = threading.Lock()


def _pair(history: History | list[Tensor]) -> list[Tensor]:
    if isinstance(history, History):
        # Contiguous and unshared, as `torch.cat` would have left them.
        return [tensor.contiguous() for tensor in history.tensors()]
    return history


def _settle(layer: DynamicLayer) -> None:
    """Makes it the stock layer again, with the same keys and values."""
    with _settling_lock:
        if (history := vars(layer).get("history")) is not None:
            vars(layer).update(zip(("keys", "values"), _pair(history), strict=True))
            del layer.history
            layer.__class__ = _stock_class(layer)


def _stock_class(layer: DynamicLayer) -> Any:
    return DynamicSlidingWindowLayer if layer.is_sliding else DynamicLayer


def _settling(name: str, place: int) -> property:
    # torch.compile cannot change an object's class, so there the layer holds a plain pair and settles later.
    def read(layer: "_Growing") -> Tensor:
        if torch.compiler.is_compiling():
            return _pair(layer.history)[place]
        _settle(layer)
        return vars(layer)[name]

    def write(layer: "_Growing", value: Tensor) -> None:
        if torch.compiler.is_compiling():
            layer.history = [value if at == place else old for at, old in enumerate(_pair(layer.history))]
        else:
            _settle(layer)
            layer.__dict__[name] = value

    return property(read, write)


class _Growing(DynamicLayer):
    """A layer whose keys and values are in a `History`. Whoever takes them may edit them, so that ends it."""

    history: History | list[Tensor]
    keys, values = _settling("keys", 0), _settling("values", 1)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A copy is a stock layer, and this one stays as it is."""
        with _settling_lock:
            state = dict(vars(self))
        if (history := state.pop("history", None)) is not None:
            state.update(zip(("keys", "values"), _pair(history), strict=True))
        return object.__new__, (_stock_class(self),), state


class GrowingLayer(_Growing):
    def get_seq_length(self) -> int:
        history = getattr(self, "history", None)
        return history.length if isinstance(history, History) else DynamicLayer.get_seq_length(self)


class GrowingWindowLayer(_Growing, DynamicSlidingWindowLayer):
    pass


_GROWING = {DynamicLayer: GrowingLayer, DynamicSlidingWindowLayer: GrowingWindowLayer}


@functools.lru_cache(maxsize=64)
def _is_own_update(function: Any, owner: type) -> bool:
    """Whether it is the method that transformers wrote for that class, which a `History` does the work of."""
    return is_known(function) and getattr(function, "__qualname__", None) == f"{owner.__name__}.update"


def _own_cache(call: BlockCall) -> Any:
    cache = call.cache
    return cache.self_attention_cache if type(cache) is EncoderDecoderCache else cache


def is_empty(call: BlockCall) -> bool:
    """But for this call's own tokens, which the first layer may have taken already."""
    return type(call.cache) is not PagedAttentionCache and call.cache.get_seq_length() <= call.inputs[0].shape[1]


def cross_past_of(call: BlockCall, index: int, heads: Heads) -> tuple[Tensor, Tensor] | None:
    pair = cross_pair(call.cache, index)
    return pair if pair and Heads.of(*pair) == heads and pair[0].numel() else None


def past_of(call: BlockCall, index: int, heads: Heads) -> History | Pages | Update | None:
    """What a program takes as its own past, or None for a cache that may want more than keys and values."""
    if type(cache := _own_cache(call)) is PagedAttentionCache:
        return paged_past_of(call, index, heads)
    if not is_plain_cache(type(cache)) or "update" in vars(cache) or not _is_own_update(Cache.update, Cache):
        return None
    layer: Any = cache.layers[index] if index < len(cache.layers) else None
    if isinstance(layer, _Growing) and type(layer.history) is list:
        _settle(layer)
    if (kind := type(layer)) in _GROWING and _may_grow(layer) and Heads.of(layer.keys, layer.values) == heads:
        layer.history = History(heads, layer.keys, layer.values)
        layer.__class__ = _GROWING[kind]
        del vars(layer)["keys"], vars(layer)["values"]
    if (history := _history_in(layer, heads)) is not None:
        return history
    if is_known(getattr(cache.layer_class_to_replicate if layer is None else layer, "update", None)):
        return lambda keys, values: cache.update(keys, values, index)
    return None


def _history_in(layer: Any, heads: Heads) -> History | None:
    if type(layer) not in (GrowingLayer, GrowingWindowLayer) or type(history := layer.history) is not History:
        return None
    return history if history.heads == heads and _may_grow(layer) else None


def past_like(call: BlockCall, index: int, other: History) -> History | None:
    """A layer's past, if it is as long as the `other` that `past_of` has just found in the same cache."""
    layers = _own_cache(call).layers
    history = _history_in(layers[index], other.heads) if index < len(layers) else None
    return history if history is not None and history.length == other.length else None


def _may_grow(layer: DynamicLayer) -> bool:
    state, stock = vars(layer), _stock_class(layer)
    return (
        state["is_initialized"]
        and "update" not in state
        and _is_own_update(stock.update, stock)
        and not state.get("record_past")
        and state.get("sliding_window", 2) > 1  # transformers keeps every token in a window of one
    )


def holds_past(call: BlockCall, index: int, past: History | Pages, length: int) -> bool:
    """A paged cache keeps no length of its own: it is all in the call."""
    if not isinstance(past, History):
        return True
    return vars(_own_cache(call).layers[index]).get("history") is past and past.length == length


def count_tokens(call: BlockCall, index: int, history: object) -> None:
    """The rest of an update, after a program has written the new keys and values. Only a `History` has any."""
    if not isinstance(history, History):
        return
    layer, tokens = _own_cache(call).layers[index], call.inputs[0].shape[1]
    history.length += tokens
    if layer.is_sliding:
        layer.cumulative_length += tokens
        history.keep_last(layer.sliding_window - 1)
