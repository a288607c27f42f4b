"""A key-value cache that holds float8."""

import functools
from typing import Any

from torch import Tensor
from transformers import PreTrainedModel
from transformers.cache_utils import DynamicCache, DynamicLayer

from hf_quant_kernels import NUMBER_FORMATS

from ...model.structure import cache_scale_owners

_FP8 = NUMBER_FORMATS["fp8"]


class _ScaledLayer:
    """Mixed into one of transformers' cache layers, which then stores bytes."""

    scales: tuple[float, float]

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
        pairs = zip((key_states, value_states), self.scales, strict=True)
        # As uint8, since torch cannot concatenate or index float8 on every device.
        stored = [_FP8.encode(_FP8.nearest(states.float() / scale, 8)) for states, scale in pairs]
        held = zip(super().update(*stored, *args, **kwargs), self.scales, strict=True)  # type: ignore[misc]
        return tuple((_FP8.decode(codes) * scale).to(key_states.dtype) for codes, scale in held)


@functools.cache
def _scaled_class(kind: type) -> type:
    return type(f"Fp8{kind.__name__}", (_ScaledLayer, kind), {})


class Fp8Cache(DynamicCache):
    """Half the memory of a 16-bit cache: `model.generate(..., past_key_values=Fp8Cache(model))`.

    The model must have been quantized with `kv_cache_quant_targets`. Make a new cache for each call.
    """

    def __init__(self, model: PreTrainedModel) -> None:
        owners = cache_scale_owners(model)
        if not owners:
            raise ValueError(
                "This model has no key-value scales. Quantize it with "
                'Fp8ExtConfig(kv_cache_quant_targets=["k_proj", "v_proj"]).'
            )
        super().__init__(config=model.config)
        for module in owners:
            layer = self.layers[module.layer_idx]
            if not isinstance(layer, DynamicLayer):
                raise ValueError(f"layer {module.layer_idx} keeps a {type(layer).__name__}, which cannot hold float8")
            kind: Any = type(layer)
            scaled: Any = object.__new__(_scaled_class(kind))
            vars(scaled).update(vars(layer), scales=(float(module.k_scale), float(module.v_scale)))
            self.layers[module.layer_idx] = scaled
