"""A key-value cache that holds float8."""

import functools
from typing import Any

from torch import Tensor
from transformers import PreTrainedModel
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from hf_quant_kernels.kv_buffer import Scales, from_fp8, to_fp8

from ..model.structure import cache_scale_owners


class Fp8Storage:
    """Mixed into one of transformers' cache layers, which then stores bytes."""

    scales: Scales

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
        stored = map(to_fp8, (key_states, value_states), self.scales)
        held = zip(super().update(*stored, *args, **kwargs), self.scales, strict=True)  # type: ignore[misc]
        return tuple(from_fp8(codes, scale, key_states.dtype) for codes, scale in held)


class Fp8Layer(Fp8Storage, DynamicLayer):
    pass


class Fp8WindowLayer(Fp8Storage, DynamicSlidingWindowLayer):
    pass


@functools.cache
def _fp8_class(kind: type) -> type:
    replayed: dict[type, type] = {DynamicLayer: Fp8Layer, DynamicSlidingWindowLayer: Fp8WindowLayer}
    return replayed.get(kind) or type(f"Fp8{kind.__name__}", (Fp8Storage, kind), {})


class Fp8Cache(DynamicCache):
    """Half the memory of a 16-bit cache: `model.generate(..., past_key_values=Fp8Cache(model))`.

    The model must have been quantized with `kv_cache_quant_targets`. Make a new cache for each call.
    """

    def __init__(self, model: PreTrainedModel) -> None:
        owners = cache_scale_owners(model)
        if not owners:
            raise ValueError(
                'This model has no key-value scales. Quantize it with kv_cache_quant_targets=["k_proj", "v_proj"].'
            )
        super().__init__(config=model.config)
        for module in owners:
            layer = self.layers[module.layer_idx]
            if not isinstance(layer, DynamicLayer):
                raise ValueError(f"layer {module.layer_idx} keeps a {type(layer).__name__}, which cannot hold float8")
            kind: Any = type(layer)
            scaled: Any = object.__new__(_fp8_class(kind))
            vars(scaled).update(vars(layer), scales=(float(module.k_scale), float(module.v_scale)))
            self.layers[module.layer_idx] = scaled
