"""What a block is given in place of its cache, its masks and its attention function, while it is recorded."""

from collections import defaultdict
from types import SimpleNamespace
from typing import Any, NamedTuple

from torch import Tensor
from transformers.cache_utils import EncoderDecoderCache

from hf_quant_kernels.faults import NotRecordable
from hf_quant_kernels.replay.recorder import Recorder

from ..proxies import LengthProxy, TensorProxy, check_idle
from .calls import BlockCall, cross_heads


class _AllUpdated(dict[int, bool]):
    def get(self, *_: Any) -> Any:
        return True


class TwoCaches(EncoderDecoderCache):
    """Each layer of its cross-attention holds the same keys and values. `read` gains the layers that are asked for."""

    def __init__(self, own: Any, keys: Tensor, values: Tensor) -> None:
        self.read: dict[int, Any] = defaultdict(lambda: SimpleNamespace(keys=keys, values=values))
        self.__dict__.update(self_attention_cache=own, cross_attention_cache=SimpleNamespace(layers=self.read))
        self.is_updated = _AllUpdated()

    def get_seq_length(self, layer_idx: int = 0) -> Any:
        return LengthProxy()


class Source(NamedTuple):
    """Where an attention step's context comes from."""

    layer: int  # in the cache
    mask: int | None  # among the call's masks
    bias: int | None


def place_among(value: Any, others: list[Any]) -> int | None:
    return next((at for at, other in enumerate(others) if other is value), None)


class Proxy:
    """The cache and the attention function."""

    def __init__(self, recorder: Recorder, call: BlockCall, is_eager: bool) -> None:
        self._recorder, self._call, self.is_eager = recorder, call, is_eager
        self._own, self._encoders = (TensorProxy.make(), TensorProxy.make()), (TensorProxy.make(), TensorProxy.make())
        self._no_weights = TensorProxy.make() if is_eager else None  # eager attention returns them, and C does not
        self.cache: Any = TwoCaches(self, *self._encoders) if cross_heads(call.signature) else self
        self.updates: list[tuple[Tensor, Tensor, int]] = []
        self.sources: list[Source] = []

    def __getattr__(self, name: str) -> Any:
        raise NotRecordable(f"it reads the cache's {name}")

    def update(self, keys: Tensor, values: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        self.updates.append((keys, values, layer_idx))
        return self._own

    def attend(
        self, query: Tensor, key: Any, value: Any, attention_mask: Any, scaling: float | None = None, **options: Any
    ) -> tuple[Tensor, Tensor | None]:
        added = attention_mask, options.pop("position_bias", None)
        mask, bias = (place_among(given, self._call.masks) for given in added)
        cap, sinks = (options.pop(name, None) if self.is_eager else None for name in ("softcap", "s_aux"))
        check_idle(options)
        scale = query.shape[-1] ** -0.5 if scaling is None else scaling
        if (added[0] is None, added[1] is None) != (mask is None, bias is None):
            raise NotRecordable("it makes a mask of its own")
        write = self._recorder.assembler
        with self._recorder.paused():
            if key is self._own[0] and value is self._own[1] and len(self.updates) == 1:
                new_keys, new_values, layer = self.updates[0]
                out = write.attend(query, new_keys, new_values, scale, cap or 0.0, sinks)
            elif key is self._encoders[0] and value is self._encoders[1] and len(self.cache.read) == 1:
                (layer,) = self.cache.read
                out = write.attend(query, None, None, scale, cap or 0.0, sinks, cross_heads(self._call.signature))
            else:
                raise NotRecordable("it does not attend to just what the cache holds")
        self.sources.append(Source(layer, mask, bias))
        return out, self._no_weights
