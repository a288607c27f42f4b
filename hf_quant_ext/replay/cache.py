"""Lets transformers' growing cache layers take a token without copying all the others."""

from typing import Any

from torch import Tensor
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from hf_quant_kernels.cpu.program import Heads, History, Past

from .watch import is_known


def _settling(name: str) -> property:
    def get(layer: "_Growing") -> Tensor:
        return getattr(layer.settle(), name)

    return property(get, lambda layer, value: setattr(layer.settle(), name, value))


class _Growing(DynamicLayer):
    """A layer whose keys and values are in a `History`. Touching either makes it the stock layer again."""

    history: History
    keys, values = _settling("keys"), _settling("values")

    def settle(self) -> Any:
        # Contiguous and unshared, as `torch.cat` would have left them.
        keys, values = (tensor.contiguous() for tensor in self.__dict__.pop("history").tensors())
        self.__class__ = DynamicSlidingWindowLayer if self.is_sliding else DynamicLayer
        self.__dict__.update(keys=keys, values=values)
        return self

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.settle().__reduce_ex__(protocol)


class GrowingLayer(_Growing):
    def get_seq_length(self) -> int:
        return len(self.history)


class GrowingWindowLayer(_Growing, DynamicSlidingWindowLayer):
    pass


_GROWING = {DynamicLayer: GrowingLayer, DynamicSlidingWindowLayer: GrowingWindowLayer}


def past_of(cache: Any, index: int, heads: Heads) -> Past | None:
    """What a program's `run` takes as its cache, or None for a layer that may want more than keys and values."""
    layer: Any = cache.layers[index] if index < len(cache.layers) else None
    kind = type(layer)
    if kind in _GROWING and _may_grow(layer) and Heads.of(layer.keys, layer.values) == heads:
        layer.history = History(heads, layer.keys, layer.values)
        layer.__class__ = kind = _GROWING[kind]
        del vars(layer)["keys"], vars(layer)["values"]
    if kind in (GrowingLayer, GrowingWindowLayer) and _may_grow(layer):
        return layer.history
    if is_known(getattr(cache.layer_class_to_replicate if layer is None else kind, "update", None)):
        return lambda keys, values: cache.update(keys, values, index)
    return None


def _may_grow(layer: Any) -> bool:
    state = vars(layer)
    return state["is_initialized"] and "update" not in state and not state.get("record_past")


def count_token(cache: Any, index: int) -> None:
    """The rest of a window's update, after a program has added to its history."""
    if type(layer := cache.layers[index]) is GrowingWindowLayer:
        layer.cumulative_length += 1
        layer.history.keep_last(layer.sliding_window - 1)
