"""AutoAWQ's format. We write its GEMM layout, and read that and the GEMV layout."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from hf_quant_kernels import QuantizedWeight, Scheme
from hf_quant_kernels.packing import pack, unpack

from .base import FLOATS, GUARD, Contents, Fetch, Shape, Spec, UnsupportedCheckpoint, Writer, sibling_key, whole_number
from .gptq import GPTQ_KEYS

# The output column that each nibble of a word holds, from the lowest up, and the reverse.
_COLUMNS = (0, 2, 4, 6, 1, 3, 5, 7)
_NIBBLES = (0, 4, 1, 5, 2, 6, 3, 7)


def _skips(contents: Contents) -> list[str]:
    """Readers match these as substrings, so a name that also occurs inside a quantized layer's cannot be listed.

    That is a router `mlp.gate` beside a dense `mlp.gate_proj`, and no reader quantizes a router in any case.
    """
    quantized = "\n".join(name for matrix in contents.matrices for name in matrix.names)
    # vLLM asks about a module of experts as a whole.
    names = [*(name for names in contents.kept for name in names), *contents.kept_experts]
    names += [f"{part}." for part in contents.kept_parts]
    return list(dict.fromkeys(name for name in names if name not in quantized))


def _pack(values: Tensor) -> Tensor:
    """[N, X] to [X, N / 8]."""
    return pack(values.T.unflatten(1, (-1, 8))[..., _COLUMNS].flatten(1), 4)


def _unpack(words: Tensor) -> Tensor:
    return unpack(words, 4, 8 * words.shape[1]).unflatten(1, (-1, 8))[..., _NIBBLES].flatten(1).T


class AwqCodec(Writer):
    name, methods, saves_as_itself = "awq", ("awq",), True
    vllm_reader, skips_by_substring, stock_packages = "stock", True, ("gptqmodel",)
    marks = ("qweight", "qzeros", "scales")
    keys = (
        *("bits", "w_bit", "group_size", "q_group_size", "zero_point", "version", "format", "backend"),
        *("do_fuse", "fuse_max_seq_len", "modules_to_fuse"),
        *GPTQ_KEYS,  # GPTQModel and transformers write those for this format too
    )

    def __init__(self, config: dict[str, Any]) -> None:
        version = str(config.get("version") or config.get("format") or "gemm").lower()
        size = config.get("group_size", config.get("q_group_size", 128))
        if config.get("bits", config.get("w_bit", 4)) != 4:
            raise UnsupportedCheckpoint(f"awq at {config.get('bits', config.get('w_bit'))} bits")
        if version not in ("gemm", "gemv") or str(config.get("backend")).lower() == "llm-awq":
            raise UnsupportedCheckpoint(f"the awq layout {version!r} of backend {config.get('backend')!r}")
        self._gemv = version == "gemv"
        self._scheme = Scheme(4, None if size == -1 else whole_number(size, "group_size", 1))

    def scheme(
        self, weight_key: str, names: list[str], classes: list[str], shape: Shape, fetch: Fetch
    ) -> Scheme | None:
        # Writers disagree on what the skip list means, so the tensors say which layers are quantized.
        return self._scheme if any(fetch(sibling_key(weight_key, mark)) is not None for mark in self.marks) else None

    def scales_key(self, weight_key: str) -> str:
        return sibling_key(weight_key, "scales")

    def shape(self, weight_key: str, tensors: Mapping[str, Tensor]) -> Shape:
        height, words = tensors[sibling_key(weight_key, "qweight")].shape
        return (height, 8 * words) if self._gemv else (8 * words, height)

    def layout(self, weight_key: str, scheme: Scheme, shape: Shape, fetch: Fetch) -> dict[str, Spec]:
        if len(shape) != 2 or shape[self._gemv] % 8:
            raise UnsupportedCheckpoint(f"the awq format cannot hold {weight_key}, of shape {list(shape)}")
        (rows, columns), groups = shape, scheme.grid(*shape)[1]
        shapes = [(columns, rows // 8), (groups, rows // 8), (groups, rows)]
        if self._gemv:
            step = max(1, 128 // (scheme.group_size or 128))  # rows of zeros are padded to this many words
            words = -(-groups // (8 * step)) * step
            shapes = [(rows, columns // 8), (rows, words), (rows, 8 * words)]
        dtypes = [(torch.int32,), (torch.int32,), FLOATS]
        return {
            sibling_key(weight_key, mark): Spec([s], d) for mark, s, d in zip(self.marks, shapes, dtypes, strict=True)
        }

    def decode(self, weight_key: str, tensors: dict[str, Tensor], scheme: Scheme, shape: Shape) -> QuantizedWeight:
        codes, zeros, scales = (tensors[sibling_key(weight_key, mark)] for mark in self.marks)
        if not self._gemv:
            return QuantizedWeight.from_codes(_unpack(codes), scales.T, _unpack(zeros), scheme)
        groups = scheme.grid(*shape)[1]
        return QuantizedWeight.from_codes(
            unpack(codes, 4, shape[1]), scales[:, :groups], unpack(zeros, 4, groups), scheme
        )

    @staticmethod
    def scheme_refusal(scheme: Scheme) -> str | None:
        fits = (scheme.bits, scheme.axis) == (4, 1) and scheme.is_weight_only_integer and scheme.zero_point != "float"
        if scheme.transforms_inputs:
            return "it holds no activation order, and no rotation"
        return None if fits else "it holds only 4-bit weights with integer zeros"

    @classmethod
    def refusal(cls, contents: Contents) -> str | None:
        if refusal := super().refusal(contents):
            return refusal
        if any(matrix.role == "embedding" for matrix in contents.matrices):
            return "it holds no quantized embedding"
        if len({matrix.scheme.group_size for matrix in contents.matrices}) > 1:
            return "it has one group size for all layers"
        if any(matrix.rows % 8 for matrix in contents.matrices):
            return "it needs output widths that 8 divides"
        return "it has no key-value cache scales" if contents.kv_cache else None

    @staticmethod
    def nearest_scheme(scheme: Scheme, width: int, common_group: int) -> Scheme:
        return Scheme(4, common_group)  # which holds larger groups exactly, with repeated scales

    @staticmethod
    def encode(weight_key: str, weight: QuantizedWeight) -> dict[str, Tensor]:
        return {
            sibling_key(weight_key, "qweight"): _pack(weight.plain_codes()),
            sibling_key(weight_key, "qzeros"): _pack(weight.plain_zeros()),
            sibling_key(weight_key, "scales"): weight.scales.T.contiguous(),
        }

    @classmethod
    def describe(cls, contents: Contents) -> dict[str, Any]:
        # transformers rejects a backend that it does not know.
        return ({"backend": GUARD} if contents.stock_misreads else {}) | {
            "quant_method": cls.name,
            "bits": 4,
            "group_size": contents.matrices[0].scheme.group_size or -1,
            "zero_point": True,  # symmetric weights store zeros of 8, as vLLM misreads `false`
            "version": "gemm",
            "modules_to_not_convert": _skips(contents),
            "lm_head": any(matrix.role == "head" for matrix in contents.matrices),
        }

    @classmethod
    def stock_refusal(cls, config: dict[str, Any]) -> str | None:
        is_unguarded = config.get("lm_head") and config.get("backend") != GUARD
        return "it would give the model a random head" if is_unguarded else None

    @staticmethod
    def stock_misreads(contents: Contents) -> str | None:
        roles = {matrix.role for matrix in contents.matrices}
        what = "an output head" if "head" in roles else "experts" if "expert" in roles else None
        return what and f"it has no awq layer for {what}"
