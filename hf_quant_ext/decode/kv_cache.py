"""Lets transformers' growing cache layers take a token without copying all the others."""

import functools
import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache, DynamicLayer, DynamicSlidingWindowLayer, EncoderDecoderCache

from hf_quant_kernels.kv_buffer import Heads, KVBuffer

from .fp8_cache import Fp8Layer, Fp8Storage, Fp8WindowLayer
from .origins import is_known

# Several threads may read one cache.
_settling_lock = threading.Lock()


def _pair(buffer: KVBuffer | list[Tensor]) -> list[Tensor]:
    if isinstance(buffer, KVBuffer):
        # Contiguous and unshared, as `torch.cat` would have left them.
        return [tensor.contiguous() for tensor in buffer.tensors()]
    return buffer


def _settle(layer: DynamicLayer) -> None:
    """Gives it back its class, with the same keys and values."""
    with _settling_lock:
        if (buffer := vars(layer).get("buffer")) is not None:
            vars(layer).update(zip(("keys", "values"), _pair(buffer), strict=True))
            del layer.buffer
            layer.__class__ = _SETTLED[type(layer)]


def _stock_class(layer: DynamicLayer) -> Any:
    return DynamicSlidingWindowLayer if layer.is_sliding else DynamicLayer


def _settling(name: str, place: int) -> property:
    # torch.compile cannot change an object's class, so there the layer holds a plain pair and settles later.
    def read(layer: "_Growing") -> Tensor:
        if torch.compiler.is_compiling():
            return _pair(layer.buffer)[place]
        _settle(layer)
        return vars(layer)[name]

    def write(layer: "_Growing", value: Tensor) -> None:
        if torch.compiler.is_compiling():
            layer.buffer = [value if at == place else old for at, old in enumerate(_pair(layer.buffer))]
        else:
            _settle(layer)
            layer.__dict__[name] = value

    return property(read, write)


class _Growing(DynamicLayer):
    """A layer whose keys and values are in a `KVBuffer`. Whoever takes them may edit them, so that ends it."""

    buffer: KVBuffer | list[Tensor]
    keys, values = _settling("keys", 0), _settling("values", 1)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A copy has settled, and this one stays as it is."""
        with _settling_lock:
            kind, state = _SETTLED.get(type(self), type(self)), dict(vars(self))
        if (buffer := state.pop("buffer", None)) is not None:
            state.update(zip(("keys", "values"), _pair(buffer), strict=True))
        return object.__new__, (kind,), state


class GrowingLayer(_Growing):
    def get_seq_length(self) -> int:
        buffer = getattr(self, "buffer", None)
        return buffer.length if isinstance(buffer, KVBuffer) else DynamicLayer.get_seq_length(self)


class GrowingWindowLayer(_Growing, DynamicSlidingWindowLayer):
    pass


class GrowingFp8Layer(Fp8Storage, GrowingLayer):
    pass


class GrowingFp8WindowLayer(Fp8Storage, GrowingWindowLayer):
    pass


_GROWING: dict[type, type] = {
    DynamicLayer: GrowingLayer,
    DynamicSlidingWindowLayer: GrowingWindowLayer,
    Fp8Layer: GrowingFp8Layer,
    Fp8WindowLayer: GrowingFp8WindowLayer,
}
_SETTLED = {growing: settled for settled, growing in _GROWING.items()}


@functools.lru_cache(maxsize=64)
def _is_own_update(function: Any, owner: type) -> bool:
    """Whether it is the method that transformers wrote for that class, which a `KVBuffer` does the work of."""
    return is_known(function) and getattr(function, "__qualname__", None) == f"{owner.__name__}.update"


def is_plain_cache(kind: type) -> bool:
    return getattr(kind, "update", None) is Cache.update and EncoderDecoderCache not in kind.__mro__


def has_stock_update(cache: Any) -> bool:
    return is_plain_cache(type(cache)) and "update" not in vars(cache) and _is_own_update(Cache.update, Cache)


def _may_grow(layer: DynamicLayer) -> bool:
    state, stock = vars(layer), _stock_class(layer)
    return (
        state["is_initialized"]
        and "update" not in state
        and _is_own_update(stock.update, stock)
        and not state.get("record_past")
        and state.get("sliding_window", 2) > 1  # transformers keeps every token in a window of one
    )


def buffer_of(layer: Any, heads: Heads) -> KVBuffer | None:
    """A stock layer's keys and values move into one. None if the layer is of another kind, or has other heads."""
    if isinstance(layer, _Growing) and type(layer.buffer) is list:
        _settle(layer)
    if (kind := type(layer)) in _GROWING and _may_grow(layer):
        scales = layer.scales if isinstance(layer, Fp8Storage) else None
        if Heads.of(layer.keys, layer.values) == (heads._replace(dtype=torch.uint8) if scales else heads):
            layer.buffer = KVBuffer(heads, layer.keys, layer.values, scales)
            layer.__class__ = _GROWING[kind]
            del vars(layer)["keys"], vars(layer)["values"]
    if type(layer) not in _SETTLED:
        return None
    return layer.buffer if layer.buffer.heads == heads and _may_grow(layer) else None


def length_of(cache: Any) -> int | str:
    """A string says why no recording of a whole step can take this cache."""
    if not has_stock_update(cache) or cache.offloading:
        return f"its cache is a {type(cache).__name__} that does not simply grow"
    if cache.layers and type(cache.layers[0]) not in (*_GROWING, *_SETTLED):
        return f"its cache has a {type(cache.layers[0]).__name__}"
    return cache.get_seq_length() or "its cache is empty"


def buffers_of(cache: Any, wanted: Sequence[tuple[int, Heads]], length: int) -> list[KVBuffer] | str:
    """For those layers, each with room for one more token."""
    layers, buffers = cache.layers, []
    for index, heads in wanted:
        if index >= len(layers) or (buffer := buffer_of(layer := layers[index], heads)) is None:
            return "its cache is of another kind"
        is_whole = buffer.length == (min(length, layer.sliding_window - 1) if layer.is_sliding else length)
        if not is_whole or (layer.is_sliding and layer.cumulative_length != length):
            return "the layers of its cache differ in length"
        buffer.make_room(1)
        buffers.append(buffer)
    return buffers


def count_tokens(layer: Any, tokens: int) -> None:
    """The rest of an update, after a kernel has written the new keys and values into the layer's buffer."""
    layer.buffer.length += tokens
    if layer.is_sliding:
        layer.cumulative_length += tokens
        layer.buffer.keep_last(layer.sliding_window - 1)
