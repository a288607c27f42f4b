"""The format of AutoGPTQ and GPTQModel. Its tensors are ours, transposed. Read only."""

import math
import re
from collections.abc import Mapping
from typing import Any, Literal

import torch
from torch import Tensor

from hf_quant_kernels import QuantizedWeight, Scheme
from hf_quant_kernels.packing import pack, packed_length, unpack

from . import group_index
from .base import (
    FLOATS,
    CheckpointError,
    Codec,
    Fetch,
    Shape,
    Spec,
    UnsupportedCheckpoint,
    per_row_group,
    refuse_unknown,
    sibling_key,
    whole_number,
)
from .records import AUTO_ROUND_RECORDS

# AutoGPTQ describes a checkpoint only in this file.
SIDE_FILE = "quantize_config.json"
# Version 1 stores each zero less one. GPTQModel subtracts from whole words, so a zero of 0 borrows from the next.
Lowered = Literal[None, "each", "words"]
_ONES = {2: 0x55555555, 4: 0x11111111, 8: 0x01010101}
# What AutoGPTQ, GPTQModel, optimum and auto-round write for this format.
GPTQ_KEYS: tuple[str, ...] = (
    *("bits", "group_size", "sym", "desc_act", "static_groups", "dynamic", "lm_head", "pack_dtype", "meta"),
    *("checkpoint_format", "format", "is_marlin_format", "method", "modules_in_block_to_quantize"),
    *("damp_percent", "damp_auto_increment", "true_sequential", "act_group_aware", "mse", "dataset", "tokenizer"),
    *("model_name_or_path", "model_file_base_name", "model_seqlen", "block_name_to_quantize", "pad_token_id"),
    *("module_name_preceding_first_block", "cache_block_outputs", "max_input_length", "backend", "use_cuda_fp16"),
    *("use_exllama", "disable_exllama", "exllama_config", "modules_to_not_convert"),
    *AUTO_ROUND_RECORDS,
)


def integer_scheme(settings: Mapping[str, Any], reordered: bool = False) -> Scheme:
    bits, size = settings["bits"], settings.get("group_size", 128)
    if whole_number(bits, "bits", 1) not in (2, 3, 4, 8):
        raise UnsupportedCheckpoint(f"gptq's packing at {bits} bits")
    size = None if size == -1 else whole_number(size, "group_size", 1)
    return Scheme(bits, size, 1, "none" if settings.get("sym", True) else "int", reordered=reordered and bool(size))


def compiled(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except re.error as error:
        raise UnsupportedCheckpoint(f"the pattern {pattern!r}, which is not valid") from error


def _ordered_scheme(settings: Mapping[str, Any]) -> Scheme:
    is_static = settings.get("static_groups") or (settings.get("meta") or {}).get("static_groups")
    return integer_scheme(settings, bool(settings.get("desc_act")) and not is_static)


class GptqCodec(Codec):
    name, methods, keys = "gptq", (), GPTQ_KEYS
    marks = ("qweight", "qzeros", "scales", "g_idx")
    vllm_reader = "stock"
    stock_packages: tuple[str, ...] = ("optimum", "gptqmodel")
    _lowered: Lowered
    _stored_sizes: dict[str, int]  # by weight key, the group size on disk where it is not the scheme's

    def __init__(self, config: dict[str, Any]) -> None:
        version = str(config.get("checkpoint_format") or config.get("format") or "gptq").lower()
        if version not in ("gptq", "gptq_v2") or config.get("is_marlin_format"):
            raise UnsupportedCheckpoint(f"the gptq layout {'marlin' if version == 'gptq' else version!r}")
        if config.get("pack_dtype", "int32") != "int32":
            raise UnsupportedCheckpoint(f"codes that are packed in {config['pack_dtype']}")
        for settings in (config, *(config.get("dynamic") or {}).values()):
            if extra := next((name for name in ("adapter", "rotation") if settings.get(name)), None):
                raise UnsupportedCheckpoint(f"GPTQModel's {extra}")
        for settings in (config.get("dynamic") or {}).values():
            refuse_unknown(settings, GPTQ_KEYS)
        is_gptqmodel = "gptqmodel" in str((config.get("meta") or {}).get("quantizer"))
        self._lowered = None if version == "gptq_v2" else "words" if is_gptqmodel else "each"
        self._usual, self._stored_sizes = _ordered_scheme(config), {}
        self._patterns = [
            (compiled(re.sub("^[+-]:", "", key)), None if key.startswith("-:") else _ordered_scheme(config | settings))
            for key, settings in (config.get("dynamic") or {}).items()
        ]

    def _configured(self, names: list[str]) -> Scheme | None:
        return next((scheme for pattern, scheme in self._patterns if pattern.match(names[0])), self._usual)

    def scheme(
        self, weight_key: str, names: list[str], classes: list[str], shape: Shape, fetch: Fetch
    ) -> Scheme | None:
        # The config does not list the layers that its writer passed over, so the tensors say which are quantized.
        is_marked = any(fetch(sibling_key(weight_key, mark)) is not None for mark in self.marks)
        if not is_marked or (scheme := self._configured(names)) is None:
            return None
        scheme = per_row_group(scheme, shape)
        if scheme.group_size and shape[-1] % scheme.group_size:
            # The last group is short. Smaller groups with repeated scales hold the same values.
            self._stored_sizes[weight_key] = scheme.group_size
            return scheme._replace(group_size=math.gcd(scheme.group_size, shape[-1]))
        return scheme

    def scales_key(self, weight_key: str) -> str:
        return sibling_key(weight_key, "scales")

    def shape(self, weight_key: str, tensors: Mapping[str, Tensor]) -> Shape:
        words, rows = tensors[sibling_key(weight_key, "qweight")].shape
        return rows, words * 32 // (self._configured([weight_key.removesuffix(".weight")]) or self._usual).bits

    def layout(self, weight_key: str, scheme: Scheme, shape: Shape, fetch: Fetch) -> dict[str, Spec]:
        if len(shape) != 2:
            raise UnsupportedCheckpoint(f"the {self.name} format cannot hold {weight_key}, of shape {list(shape)}")
        rows, columns = shape
        groups = -(-columns // self._stored_size(weight_key, scheme, shape))
        specs = [
            Spec([(packed_length(columns, scheme.bits), rows)], [torch.int32]),
            Spec([(groups, packed_length(rows, scheme.bits))], [torch.int32]),
            Spec([(groups, rows)], FLOATS),
            group_index.spec(shape, required=scheme.reordered),
        ]
        return {sibling_key(weight_key, mark): spec for mark, spec in zip(self.marks, specs, strict=True)}

    def _stored_size(self, weight_key: str, scheme: Scheme, shape: Shape) -> int:
        return self._stored_sizes.get(weight_key) or scheme.group_size or shape[-1]

    def _zeros(self, words: Tensor, bits: int, rows: int) -> Tensor:
        """[groups, N]"""
        if self._lowered == "words" and bits in _ONES:
            return unpack(words + _ONES[bits], bits, rows)
        zeros = unpack(words, bits, rows)
        return (zeros + 1) & ((1 << bits) - 1) if self._lowered else zeros

    def decode(self, weight_key: str, tensors: dict[str, Tensor], scheme: Scheme, shape: Shape) -> QuantizedWeight:
        codes_key, zeros_key, scales_key, index_key = (sibling_key(weight_key, mark) for mark in self.marks)
        zeros = self._zeros(tensors[zeros_key], scheme.bits, shape[0])
        if scheme.zero_point == "none" and (zeros != scheme.fixed_zero).any():
            raise CheckpointError(
                f"{zeros_key} holds zeros other than {scheme.fixed_zero}, but quantization_config says that it is "
                "symmetric. Its sym, or its version of the format, is wrong."
            )
        size = self._stored_size(weight_key, scheme, shape)
        groups = torch.arange(0, shape[1], scheme.group_size or shape[1], device=zeros.device) // size
        weight = QuantizedWeight(
            codes=tensors[codes_key].T.contiguous(),
            scales=tensors[scales_key][groups].T.contiguous(),
            zeros=pack(zeros[groups], scheme.bits).T.contiguous() if scheme.zero_point == "int" else None,
            scheme=scheme,
            in_features=shape[1],
        )
        return group_index.gathered(index_key, tensors[index_key], weight, size) if index_key in tensors else weight

    @classmethod
    def vllm_refusal(cls, config: dict[str, Any], schemes: set[Scheme]) -> str | None:
        is_read = all(scheme.zero_point == "none" and scheme.bits in (4, 8) for scheme in schemes)
        return None if is_read else "it reads only symmetric gptq of 4 or 8 bits; convert the checkpoint"
