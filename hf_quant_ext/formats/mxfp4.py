"""gpt-oss's own format: stacked MXFP4 experts, and all else in floating point."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from hf_quant_kernels import QuantizedWeight, Scheme

from . import fp4
from .base import Contents, Fetch, Shape, Spec, UnsupportedCheckpoint, Writer

_SCHEME = fp4.fp4_scheme("mxfp4")
_GROUP_BYTES = 16


def _keys(weight_key: str) -> fp4.Keys:
    return fp4.Keys(f"{weight_key}_blocks", f"{weight_key}_scales")


class Mxfp4Codec(Writer):
    name, methods, stacks_experts, saves_as_itself = "mxfp4", ("fp4",), True, True
    vllm_reader, stock_packages, stock_note = "stock", (), "expanded where there are no Hub kernels for it"
    keys = ("modules_to_not_convert", "dequantize")

    def schemes(self) -> set[Scheme]:
        return {_SCHEME}

    def weight_key(self, key: str) -> str | None:
        return key.rpartition("_")[0] if key.endswith(("proj_blocks", "proj_scales")) else None

    def scheme(
        self, weight_key: str, names: list[str], classes: list[str], shape: Shape, fetch: Fetch
    ) -> Scheme | None:
        if len(shape) != 3:
            raise UnsupportedCheckpoint(f"the mxfp4 format holds only experts, unlike {names[0]}")
        return _SCHEME

    def scales_key(self, weight_key: str) -> str:
        return _keys(weight_key).block_scales

    def shape(self, weight_key: str, tensors: Mapping[str, Tensor]) -> Shape:
        *rows, groups = tensors[self.scales_key(weight_key)].shape
        return (*rows, groups * 2 * _GROUP_BYTES)

    def layout(self, weight_key: str, scheme: Scheme, shape: Shape, fetch: Fetch) -> dict[str, Spec]:
        codes = Spec([(*scheme.shapes(shape)["block_scales"], _GROUP_BYTES)], [torch.uint8])
        return fp4.layout(_keys(weight_key), scheme, shape) | {_keys(weight_key).codes: codes}

    def decode(self, weight_key: str, tensors: dict[str, Tensor], scheme: Scheme, shape: Shape) -> QuantizedWeight:
        return fp4.decode(_keys(weight_key), tensors, scheme, shape)

    @staticmethod
    def scheme_refusal(scheme: Scheme) -> str | None:
        is_held = scheme.number == _SCHEME.number and not scheme.transforms_inputs
        return None if is_held else "it holds only MXFP4 weights, with no rotation"

    @classmethod
    def refusal(cls, contents: Contents) -> str | None:
        fits = all(matrix.is_interleaved for matrix in contents.matrices) and not contents.kv_cache
        return (
            cls.refusal_of_schemes(contents)
            if fits and not contents.kept_experts
            else "it holds only gpt-oss's experts, and all of them"
        )

    @staticmethod
    def nearest_scheme(scheme: Scheme, width: int, common_group: int) -> Scheme:
        return _SCHEME

    @staticmethod
    def encode(weight_key: str, weight: QuantizedWeight) -> dict[str, Tensor]:
        keys = _keys(weight_key)
        tensors = fp4.encode(keys, weight)
        return tensors | {keys.codes: tensors[keys.codes].unflatten(-1, (-1, _GROUP_BYTES))}

    @classmethod
    def describe(cls, contents: Contents) -> dict[str, Any]:
        return {"quant_method": cls.name, "modules_to_not_convert": [names[0] for names in contents.kept]}
