"""Our own format, for what no standard one holds. It stores a weight exactly as it sits in memory.

The packed codes take the float weight's name, in another shape, so that transformers without our import raises
and does not run on random weights. Experts stay stacked for the same reason.
"""

from typing import Any

import torch
from torch import Tensor

from hf_quant_kernels import QuantizedWeight, Scheme

from .base import FLOATS, Contents, Fetch, Reader, Shape, Spec, Unsupported, whole_number

STACKS_EXPERTS = True
_TAILS = {"codes": "", "scales": "_scale", "zeros": "_zero_point", "input_scale": "_input_scale"}
_WORDS = {
    "axis": (0, 1),
    "zero_point": ("int", "float", "none"),
    "number": ("int", "fp8"),
    "activations": (None, "dynamic", "static"),
}


def refusal(contents: Contents) -> str | None:
    return None


def encode(stem: str, weight: QuantizedWeight) -> dict[str, Tensor]:
    return {stem + _TAILS[field]: tensor for field, tensor in weight.tensors().items()}


def describe(contents: Contents) -> dict[str, Any]:
    layers: dict[Scheme, list[str]] = {}
    for matrix in contents.matrices:
        layers.setdefault(matrix.scheme, []).append(matrix.names[0])
    return {
        "quant_method": "hqq_ext",
        "groups": [{"scheme": scheme._asdict(), "layers": names} for scheme, names in layers.items()],
        "ignore": [names[0] for names in contents.kept],
        "kv_cache": contents.kv_cache,
    }


def parse_scheme(fields: dict[str, Any]) -> Scheme:
    scheme = Scheme(**fields)
    whole_number(scheme.bits, "bits", 1, 8)
    for name in ("group_size", "shared_rows"):
        if getattr(scheme, name) is not None:
            whole_number(getattr(scheme, name), name, 1)
    for name, allowed in _WORDS.items():
        if getattr(scheme, name) not in allowed:
            raise Unsupported(f"{name} is {getattr(scheme, name)!r}")
    return scheme


class HqqExtReader(Reader):
    def __init__(self, config: dict[str, Any]) -> None:
        self._schemes = {name: parse_scheme(group["scheme"]) for group in config["groups"] for name in group["layers"]}
        self.kv_cache = bool(config.get("kv_cache"))

    def schemes(self) -> set[Scheme]:
        return set(self._schemes.values())

    def stem(self, key: str) -> str | None:
        stems = (key.removesuffix(tail) for tail in _TAILS.values())
        return next((stem for stem in stems if stem.removesuffix(".weight") in self._schemes), None)

    def scheme(self, stem: str, names: list[str], classes: list[str], shape: Shape, fetch: Fetch) -> Scheme | None:
        return self._schemes.get(names[0])

    def scales_key(self, stem: str) -> str:
        return f"{stem}_scale"

    def layout(self, stem: str, scheme: Scheme, shape: Shape, fetch: Fetch) -> dict[str, Spec]:
        codes, scales, zeros = scheme.shapes(shape)
        specs = {stem: Spec([codes], [torch.int32]), f"{stem}_scale": Spec([scales], FLOATS)}
        if zeros is not None:
            specs[f"{stem}_zero_point"] = Spec([zeros], FLOATS if scheme.zero_point == "float" else [torch.int32])
        if scheme.activations == "static":
            specs[f"{stem}_input_scale"] = Spec([(*shape[:-2], 1)], FLOATS)
        return specs

    def decode(self, stem: str, tensors: dict[str, Tensor], scheme: Scheme, shape: Shape) -> QuantizedWeight:
        scales, zeros = tensors[f"{stem}_scale"], tensors.get(f"{stem}_zero_point")
        if zeros is not None and zeros.is_floating_point():
            zeros = zeros.to(scales.dtype)
        return QuantizedWeight(tensors[stem], scales, zeros, scheme, shape[-1], tensors.get(f"{stem}_input_scale"))
