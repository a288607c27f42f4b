"""The `fp8` method, per tensor as AutoFP8 wrote it and in blocks as DeepSeek and Qwen publish. Read only."""

from typing import Any

from torch import Tensor

from hf_quant_kernels import QuantizedWeight, Scheme

from . import unpacked
from .base import Codec, Fetch, Shape, Spec, UnsupportedCheckpoint, whole_number
from .records import AUTO_ROUND_RECORDS


class Fp8Codec(Codec):
    name, methods = "fp8", ("fp8",)
    keys = (
        *("activation_scheme", "weight_block_size", "fmt", "scale_fmt", "dequantize"),
        *("ignored_layers", "modules_to_not_convert", "modules_to_convert", "kv_cache_scheme"),
        *AUTO_ROUND_RECORDS,
    )
    marks = ("weight_scale", "weight_scale_inv", "input_scale")
    kv_cache, declares_kv_cache = True, False  # its config does not say, so scales are read wherever they are found
    vllm_reader, stock_note, stock_gets_unsupported = "stock", "expanded where there is no FP8 GPU", True

    def __init__(self, config: dict[str, Any]) -> None:
        activations, block = config.get("activation_scheme", "dynamic"), config.get("weight_block_size")
        if activations not in (("dynamic",) if block else ("dynamic", "static")):
            raise UnsupportedCheckpoint(f"activation_scheme {activations!r} with weight_block_size {block}")
        if config.get("fmt", "e4m3") != "e4m3":
            raise UnsupportedCheckpoint(f"the fp8 encoding {config['fmt']!r}")
        if activations == "static" and "weight_block_size" in config:
            raise UnsupportedCheckpoint("static activations as transformers stores them (activation_scale)")
        rows, columns = (whole_number(side, "weight_block_size", 1) for side in block) if block else (None, None)
        self._scheme = Scheme(8, columns, 1, "none", "fp8", activations, rows)
        self._tail = "_scale_inv" if block else "_scale"  # both multiply

    def scheme(
        self, weight_key: str, names: list[str], classes: list[str], shape: Shape, fetch: Fetch
    ) -> Scheme | None:
        weight = fetch(weight_key)
        if fetch(f"{weight_key}_scale_inv") is not None:
            self._tail = "_scale_inv"  # transformers uses this name for per-tensor scales too
        marked = fetch(self.scales_key(weight_key)) is not None or (weight is not None and weight.element_size() == 1)
        return self._scheme if marked else None

    def scales_key(self, weight_key: str) -> str:
        return weight_key + self._tail

    def layout(self, weight_key: str, scheme: Scheme, shape: Shape, fetch: Fetch) -> dict[str, Spec]:
        return unpacked.layout(weight_key, self.scales_key(weight_key), scheme, shape)

    def decode(self, weight_key: str, tensors: dict[str, Tensor], scheme: Scheme, shape: Shape) -> QuantizedWeight:
        return unpacked.decode(weight_key, self.scales_key(weight_key), tensors, scheme, shape)

    @classmethod
    def stock_opens(cls, config: dict[str, Any]) -> bool:
        return "weight_block_size" in config  # it misreads AutoFP8's checkpoints, which lack this key

    @classmethod
    def stock_refusal(cls, config: dict[str, Any]) -> str | None:
        return None if config.get("weight_block_size") else "it does not read per-tensor fp8"
