"""The `fp8` method, per tensor as AutoFP8 wrote it and in blocks as DeepSeek and Qwen publish. Read only."""

from typing import Any

from torch import Tensor

from hf_quant_kernels import QuantizedWeight, Scheme

from . import unpacked
from .base import Fetch, Reader, Shape, Spec, Unsupported, whole_number


class Fp8Reader(Reader):
    marks = ("weight_scale", "weight_scale_inv", "input_scale")
    kv_cache = True  # its config does not say, so scales are read wherever they are found

    def __init__(self, config: dict[str, Any]) -> None:
        activations, block = config.get("activation_scheme", "dynamic"), config.get("weight_block_size")
        if activations not in (("dynamic",) if block else ("dynamic", "static")):
            raise Unsupported(f"activation_scheme {activations!r} with weight_block_size {block}")
        if config.get("fmt", "e4m3") != "e4m3":
            raise Unsupported(f"the fp8 encoding {config['fmt']!r}")
        if activations == "static" and "weight_block_size" in config:
            raise Unsupported("static activations as transformers stores them (activation_scale)")
        rows, columns = (whole_number(side, "weight_block_size", 1) for side in block) if block else (None, None)
        self._scheme = Scheme(8, columns, 1, "none", "fp8", activations, rows)
        self._tail = "_scale_inv" if block else "_scale"  # both multiply

    def scheme(self, stem: str, names: list[str], classes: list[str], shape: Shape, fetch: Fetch) -> Scheme | None:
        weight = fetch(stem)
        if fetch(f"{stem}_scale_inv") is not None:
            self._tail = "_scale_inv"  # transformers uses this name for per-tensor scales too
        marked = fetch(self.scales_key(stem)) is not None or (weight is not None and weight.element_size() == 1)
        return self._scheme if marked else None

    def scales_key(self, stem: str) -> str:
        return stem + self._tail

    def layout(self, stem: str, scheme: Scheme, shape: Shape, fetch: Fetch) -> dict[str, Spec]:
        return unpacked.layout(stem, self.scales_key(stem), scheme, shape)

    def decode(self, stem: str, tensors: dict[str, Tensor], scheme: Scheme, shape: Shape) -> QuantizedWeight:
        return unpacked.decode(stem, self.scales_key(stem), tensors, scheme, shape)
