"""Lets transformers' growing cache layers take a token without copying all the others."""

import functools
import threading
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache, DynamicLayer, DynamicSlidingWindowLayer

from hf_quant_kernels.replay.program import Heads, History, Past

from .origins import is_known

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
        return len(history) if isinstance(history, History) else DynamicLayer.get_seq_length(self)


class GrowingWindowLayer(_Growing, DynamicSlidingWindowLayer):
    pass


_GROWING = {DynamicLayer: GrowingLayer, DynamicSlidingWindowLayer: GrowingWindowLayer}


@functools.lru_cache(maxsize=64)
def _is_own_update(function: Any, owner: type) -> bool:
    """Whether it is the method that transformers wrote for that class, which a `History` does the work of."""
    return is_known(function) and getattr(function, "__qualname__", None) == f"{owner.__name__}.update"


def past_of(cache: Cache, index: int, heads: Heads) -> Past | None:
    """What a program's `run` takes as its cache, or None for a cache that may want more than keys and values."""
    layer: Any = cache.layers[index] if index < len(cache.layers) else None
    if "update" in vars(cache) or not _is_own_update(Cache.update, Cache):
        return None
    if isinstance(layer, _Growing) and type(layer.history) is list:
        _settle(layer)
    kind = type(layer)
    if kind in _GROWING and _may_grow(layer) and Heads.of(layer.keys, layer.values) == heads:
        layer.history = History(heads, layer.keys, layer.values)
        layer.__class__ = kind = _GROWING[kind]
        del vars(layer)["keys"], vars(layer)["values"]
    if kind in (GrowingLayer, GrowingWindowLayer) and _may_grow(layer) and layer.history.heads == heads:
        return layer.history
    if is_known(getattr(cache.layer_class_to_replicate if layer is None else layer, "update", None)):
        return lambda keys, values: cache.update(keys, values, index)
    return None


def _may_grow(layer: DynamicLayer) -> bool:
    state, stock = vars(layer), _stock_class(layer)
    return (
        state["is_initialized"]
        and "update" not in state
        and _is_own_update(stock.update, stock)
        and not state.get("record_past")
        and state.get("sliding_window", 2) > 1  # transformers keeps every token in a window of one
    )


def count_token(cache: Cache, index: int, past: Past) -> None:
    """The rest of a window's update, after a program has added to its history."""
    layer: Any = cache.layers[index]
    if isinstance(past, History) and layer.is_sliding:
        layer.cumulative_length += 1
        past.keep_last(layer.sliding_window - 1)
