"""NVIDIA ModelOpt's FP8 and NVFP4. Read only."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from hf_quant_kernels import QuantizedWeight, Scheme

from . import fp4, unpacked
from .base import Codec, Fetch, Shape, Spec, UnsupportedCheckpoint, sibling_key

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


class ModelOptCodec(Codec):
    name, methods, vllm_reader = "modelopt", ("fp8", "fp4"), "stock"
    marks = ("weight_scale", "weight_scale_2", "input_scale")

    def __init__(self, config: dict[str, Any]) -> None:
        settings = config.get("quantization") or config
        if (algorithm := str(settings["quant_algo"]).upper()) not in _SCHEMES:
            raise UnsupportedCheckpoint(f"ModelOpt's quant_algo {settings['quant_algo']!r}")
        self._scheme = _SCHEMES[algorithm]
        if self._scheme.has_block_scales and settings.get("group_size", 16) != 16:
            raise UnsupportedCheckpoint(f"NVFP4 in groups of {settings['group_size']}")

    def schemes(self) -> set[Scheme]:
        return {self._scheme}

    def scheme(
        self, weight_key: str, names: list[str], classes: list[str], shape: Shape, fetch: Fetch
    ) -> Scheme | None:
        if fetch(key := sibling_key(weight_key, "pre_quant_scale")) is not None:
            raise UnsupportedCheckpoint(f"inputs that are scaled first ({key})")
        return self._scheme  # a layer that it ignores has none of the marks

    def shape(self, weight_key: str, tensors: Mapping[str, Tensor]) -> Shape:
        *rows, columns = tensors[weight_key].shape
        return (*rows, columns * 8 // self._scheme.bits)

    def layout(self, weight_key: str, scheme: Scheme, shape: Shape, fetch: Fetch) -> dict[str, Spec]:
        if scheme.has_block_scales:
            return fp4.layout(_keys(weight_key), scheme, shape)
        return unpacked.layout(weight_key, self.scales_key(weight_key), scheme, shape)

    def decode(self, weight_key: str, tensors: dict[str, Tensor], scheme: Scheme, shape: Shape) -> QuantizedWeight:
        if scheme.has_block_scales:
            return fp4.decode(_keys(weight_key), tensors, scheme, shape)
        return unpacked.decode(weight_key, self.scales_key(weight_key), tensors, scheme, shape)
