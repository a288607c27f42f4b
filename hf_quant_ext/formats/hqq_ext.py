"""Our own format, for what no standard one holds. It stores a weight exactly as it sits in memory.

The packed codes take the float weight's name, in another shape, so that transformers without our import raises
and does not run on random weights. Experts stay stacked for the same reason.
"""

from typing import Any

from torch import Tensor

from hf_quant_kernels import QuantizedWeight, Scheme
from hf_quant_kernels.weight import PARAMETERS

from .base import Contents, Fetch, Shape, Spec, UnsupportedCheckpoint, Writer, packed_layout, whole_number

# What each field's key adds to the float weight's.
_TAILS = {field: "_" + name.removeprefix("weight_") for field, name in PARAMETERS.items()} | {"codes": ""}


def parse_scheme(fields: dict[str, Any]) -> Scheme:
    scheme = Scheme(**fields)
    whole_number(scheme.bits, "bits", 1, 8)
    for name in ("group_size", "shared_rows", "rotation"):
        if getattr(scheme, name) is not None:
            whole_number(getattr(scheme, name), name, 1)
    try:
        scheme.check()
    except ValueError as error:
        raise UnsupportedCheckpoint(str(error)) from None
    return scheme


class HqqExtCodec(Writer):
    name, methods, vllm_reader, stacks_experts = "hqq_ext", ("hqq", "trellis"), "plugin", True
    keys = ("groups", "ignore", "kv_cache")

    def __init__(self, config: dict[str, Any]) -> None:
        self._schemes = {name: parse_scheme(group["scheme"]) for group in config["groups"] for name in group["layers"]}
        self.kv_cache = bool(config.get("kv_cache"))

    def schemes(self) -> set[Scheme]:
        return set(self._schemes.values())

    def weight_key(self, key: str) -> str | None:
        weight_keys = (key.removesuffix(tail) for tail in _TAILS.values())
        return next(
            (weight_key for weight_key in weight_keys if weight_key.removesuffix(".weight") in self._schemes), None
        )

    def scheme(
        self, weight_key: str, names: list[str], classes: list[str], shape: Shape, fetch: Fetch
    ) -> Scheme | None:
        return self._schemes.get(names[0])

    def layout(self, weight_key: str, scheme: Scheme, shape: Shape, fetch: Fetch) -> dict[str, Spec]:
        return packed_layout({field: weight_key + tail for field, tail in _TAILS.items()}, scheme, shape)

    def decode(self, weight_key: str, tensors: dict[str, Tensor], scheme: Scheme, shape: Shape) -> QuantizedWeight:
        parts = {field: tensors[weight_key + _TAILS[field]] for field in scheme.shapes(shape)}
        if scheme.zero_point == "float":
            parts["zeros"] = parts["zeros"].to(parts["scales"].dtype)
        return QuantizedWeight(**parts, scheme=scheme, in_features=shape[-1])

    @staticmethod
    def encode(weight_key: str, weight: QuantizedWeight) -> dict[str, Tensor]:
        return {weight_key + _TAILS[field]: tensor for field, tensor in weight.tensors().items()}

    @classmethod
    def describe(cls, contents: Contents) -> dict[str, Any]:
        layers: dict[Scheme, list[str]] = {}
        for matrix in contents.matrices:
            layers.setdefault(matrix.scheme, []).append(matrix.names[0])
        return {
            "quant_method": cls.name,
            "groups": [{"scheme": scheme._asdict(), "layers": names} for scheme, names in layers.items()],
            "ignore": [names[0] for names in contents.kept],
            "kv_cache": contents.kv_cache,
        }
