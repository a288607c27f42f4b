"""Lets transformers' growing cache layers take a token without copying all the others."""

from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from hf_quant_kernels.cpu.program import Heads, History, Past

from .watch import is_known


def _settling(name: str, place: int) -> property:
    # torch.compile cannot change an object's class, so there the layer holds a plain pair and settles later.
    def read(layer: "_Growing") -> Tensor:
        return layer.pair()[place] if torch.compiler.is_compiling() else getattr(layer.settle(), name)

    def write(layer: "_Growing", value: Tensor) -> None:
        if torch.compiler.is_compiling():
            layer.history = [value if at == place else old for at, old in enumerate(layer.pair())]
        else:
            setattr(layer.settle(), name, value)

    return property(read, write)


class _Growing(DynamicLayer):
    """A layer whose keys and values are in a `History`. Touching either makes it the stock layer again."""

    history: History | list[Tensor]
    keys, values = _settling("keys", 0), _settling("values", 1)

    def pair(self) -> list[Tensor]:
        if isinstance(self.history, History):
            # Contiguous and unshared, as `torch.cat` would have left them.
            return [tensor.contiguous() for tensor in self.history.tensors()]
        return self.history

    def settle(self) -> Any:
        keys, values = self.pair()
        del self.history
        self.__class__ = DynamicSlidingWindowLayer if self.is_sliding else DynamicLayer
        self.__dict__.update(keys=keys, values=values)
        return self

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.settle().__reduce_ex__(protocol)


class GrowingLayer(_Growing):
    def get_seq_length(self) -> int:
        return len(self.history) if isinstance(self.history, History) else super().get_seq_length()


class GrowingWindowLayer(_Growing, DynamicSlidingWindowLayer):
    pass


_GROWING = {DynamicLayer: GrowingLayer, DynamicSlidingWindowLayer: GrowingWindowLayer}


def past_of(cache: Any, index: int, heads: Heads) -> Past | None:
    """What a program's `run` takes as its cache, or None for a layer that may want more than keys and values."""
    layer: Any = cache.layers[index] if index < len(cache.layers) else None
    if type(getattr(layer, "history", None)) is list and isinstance(layer, _Growing):
        layer.settle()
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
    layer: Any = cache.layers[index]
    if type(layer) is GrowingWindowLayer and isinstance(layer.history, History):
        layer.cumulative_length += 1
        layer.history.keep_last(layer.sliding_window - 1)
