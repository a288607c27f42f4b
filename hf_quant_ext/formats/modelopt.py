"""NVIDIA ModelOpt's FP8 and NVFP4. Read only."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from hf_quant_kernels import QuantizedWeight, Scheme

from . import fp4, unpacked
from .base import Codec, Fetch, Shape, Spec, UnsupportedCheckpoint, refuse_unknown, sibling_key

# Older releases describe a checkpoint only in this file.
SIDE_FILE = "hf_quant_config.json"
_SCHEMES = {
    "FP8": Scheme(8, None, 1, "none", "fp8", "static", None),
    "FP8_PER_CHANNEL_PER_TOKEN": Scheme(8, None, 1, "none", "fp8", "dynamic"),
    "NVFP4": fp4.fp4_scheme("nvfp4", rounds_inputs=True),
    "W4A16_NVFP4": fp4.fp4_scheme("nvfp4"),
}


def _keys(weight_key: str) -> fp4.Keys:
    return fp4.Keys(weight_key, f"{weight_key}_scale", f"{weight_key}_scale_2", sibling_key(weight_key, "input_scale"))


def _parsed(settings: Mapping[str, Any]) -> Scheme:
    if (algorithm := str(settings["quant_algo"]).upper()) not in _SCHEMES:
        raise UnsupportedCheckpoint(f"ModelOpt's quant_algo {settings['quant_algo']!r}")
    if _SCHEMES[algorithm].has_block_scales and settings.get("group_size", 16) != 16:
        raise UnsupportedCheckpoint(f"NVFP4 in groups of {settings['group_size']}")
    return _SCHEMES[algorithm]


class ModelOptCodec(Codec):
    name, methods, vllm_reader = "modelopt", ("fp8", "fp4"), "stock"
    keys = (
        *("quantization", "quant_algo", "group_size", "quantized_layers", "kv_cache_quant_algo", "kv_cache_scheme"),
        *("config_groups", "ignore", "exclude_modules", "producer"),
    )
    marks = ("weight_scale", "weight_scale_2", "input_scale")
    declares_kv_cache = False  # it leaves out scales of 1

    def __init__(self, config: dict[str, Any]) -> None:
        settings = config.get("quantization") or config
        self._schemes: dict[str, Scheme] = {}  # by the name of a layer or of a module above it
        if str(settings["quant_algo"]).upper() == "MIXED_PRECISION":
            for name, own in settings["quantized_layers"].items():
                self._schemes[name] = _parsed(own)
                refuse_unknown(own, ("quant_algo", "group_size"))
        else:
            self._schemes[""] = _parsed(settings)  # a layer that it ignores has none of the marks
        if settings is not config:
            refuse_unknown(settings, self.keys)
        cache = settings.get("kv_cache_scheme")
        is_fp8 = isinstance(cache, dict) and (cache.get("num_bits"), cache.get("type")) == (8, "float")
        self.kv_cache = is_fp8 or "FP8" in (cache, settings.get("kv_cache_quant_algo"))

    def schemes(self) -> set[Scheme]:
        return set(self._schemes.values())

    def cache_scale_key(self, attention: str, name: str) -> str:
        return f"{attention}.{name[0]}_proj.{name}"

    def _configured(self, weight_key: str) -> Scheme | None:
        parts = weight_key.split(".")
        names = (".".join(parts[:count]) for count in reversed(range(len(parts))))
        return next((self._schemes[name] for name in names if name in self._schemes), None)

    def scheme(
        self, weight_key: str, names: list[str], classes: list[str], shape: Shape, fetch: Fetch
    ) -> Scheme | None:
        if fetch(key := sibling_key(weight_key, "pre_quant_scale")) is not None:
            raise UnsupportedCheckpoint(f"inputs that are scaled first ({key})")
        return self._configured(weight_key)

    def shape(self, weight_key: str, tensors: Mapping[str, Tensor]) -> Shape:
        *rows, columns = tensors[weight_key].shape
        scheme = self._configured(weight_key)
        return (*rows, columns * 8 // (scheme.bits if scheme else 8))

    def layout(self, weight_key: str, scheme: Scheme, shape: Shape, fetch: Fetch) -> dict[str, Spec]:
        if scheme.has_block_scales:
            return fp4.layout(_keys(weight_key), scheme, shape)
        return unpacked.layout(weight_key, self.scales_key(weight_key), scheme, shape)

    def decode(self, weight_key: str, tensors: dict[str, Tensor], scheme: Scheme, shape: Shape) -> QuantizedWeight:
        if scheme.has_block_scales:
            return fp4.decode(_keys(weight_key), tensors, scheme, shape)
        return unpacked.decode(weight_key, self.scales_key(weight_key), tensors, scheme, shape)
