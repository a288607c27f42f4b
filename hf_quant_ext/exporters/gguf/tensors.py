"""A model's weights as GGUF's tensors: their names, their types, and llama.cpp's changes to their values."""

import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel

from hf_quant_kernels import QuantizedWeight, dequantize

from ...algorithms.ggml_types import Q8_0
from ...config.gguf import PLAIN_SOLVER
from ...config.gguf.layout import FileTensor, Layout
from ...formats import UnsupportedCheckpoint
from ...utils.messages import with_layer_name
from ..base import Rounding, Weight, gate_and_up, is_tied, matrices, named_weights
from . import blocks
from .families import HEAD, OUTSIDE_BLOCKS, Family
from .hyperparameters import head_size

_KEY = re.compile(r"(?:layers\.(?P<block>\d+)\.)?(?P<module>.+?)(?:\.(?P<kind>weight|bias))?")
_FLOAT_TYPES = {torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"}
_FLOAT_DTYPES = {name: dtype for dtype, name in _FLOAT_TYPES.items()}
NVFP4 = "NVFP4"


class Entry(NamedTuple):
    """One tensor of the file."""

    key: str  # the model's
    name: str
    weight: Weight
    half: int | None  # of each expert's rows, if it takes only one

    @property
    def shape(self) -> tuple[int, ...]:
        shape = tuple(self.weight.shape)
        return shape if self.half is None else (shape[0], shape[1] // 2, shape[2])


def entries_of(model: PreTrainedModel, family: Family) -> list[Entry]:
    """Raises for a weight that llama.cpp has no place for. The model may be empty."""
    entries = []
    for key, weight in named_weights(model.get_decoder()):
        if key.endswith((".k_scale", ".v_scale")):  # llama.cpp finds its own scales for its cache
            continue
        parts: Any = _KEY.fullmatch(key)
        names = (family.names if parts["block"] else OUTSIDE_BLOCKS).get(parts["module"], "").split()
        if not names or (parts["kind"] == "bias" and names[0] not in family.biases):
            raise UnsupportedCheckpoint(f"llama.cpp's {family.architecture} model has no place for {key}")
        prefix = f"blk.{parts['block']}." if parts["block"] else ""
        for number, name in enumerate(names):
            entries.append(
                Entry(key, f"{prefix}{name}.{parts['kind'] or 'weight'}", weight, number if names[1:] else None)
            )
    if not is_tied(model):
        if not family.has_own_head:
            raise UnsupportedCheckpoint(f"llama.cpp's {family.architecture} model needs its head tied to its embedding")
        entries += [Entry(f"lm_head.{key}", f"{HEAD}.{key}", x, None) for key, x in named_weights(model.lm_head)]
    return entries


def layout_of(empty: PreTrainedModel, family: Family, metadata_bytes: int) -> Layout:
    names = {module: name for name, module in empty.named_modules()}
    decoder, head, tensors = names[empty.get_decoder()], names[empty.get_output_embeddings()], []
    for entry in entries_of(empty, family):
        is_head = entry.name == f"{HEAD}.weight" or (entry.name == "token_embd.weight" and is_tied(empty))
        layer = head if is_head else f"{decoder}.{entry.key.removesuffix('.weight')}"
        each = 4 if _is_small(entry) else (empty.config.dtype or torch.float32).itemsize
        tensors.append(FileTensor(entry.name, entry.shape, each * math.prod(entry.shape), (layer,)))
    return Layout(tensors, metadata_bytes, empty.config.get_text_config())


def _is_small(entry: Entry) -> bool:
    """llama.cpp adds and multiplies by vectors only in float32, and its own files have routers so too."""
    return len(entry.shape) == 1 or "ffn_gate_inp" in entry.name


def type_of(entry: Entry, has_tensor_scales: bool) -> str | None:
    """The name of the smallest type that holds it, if any does."""
    if isinstance(entry.weight, QuantizedWeight):
        kind = blocks.smallest_that_holds(entry.weight)
        is_scaled = has_tensor_scales and entry.name.startswith("blk.")
        return None if kind is None or (kind.name == NVFP4 and not is_scaled) else kind.name
    return "F32" if _is_small(entry) else _FLOAT_TYPES.get(entry.weight.dtype, "F32")


def scale_entry(entry: Entry) -> Entry:
    """For NVFP4, the one float scale of each matrix, by which llama.cpp multiplies its outputs."""
    assert isinstance(entry.weight, QuantizedWeight)
    return Entry(entry.key, entry.name.replace(".weight", ".scale"), entry.weight.scales[..., 0, 0].reshape(-1), None)


def type_to_round_to(entry: Entry) -> str:
    """Where none holds it. A second rounding to few bits would double the error."""
    return Q8_0.name if Q8_0.divides(entry.shape[-1]) else "F16"


class Encoder:
    def __init__(self, gguf: Any, model: PreTrainedModel, family: Family) -> None:
        self._gguf, self._family, self._head_size = gguf, family, head_size(model.config.get_text_config())
        self.rounding = Rounding()

    def encode(self, entry: Entry, kind: str) -> Tensor:
        """Its bytes."""
        weight = entry.weight if entry.half is None else gate_and_up(entry.weight)[entry.half]
        if isinstance(weight, QuantizedWeight):
            slabs = [slab for matrix in matrices(weight.to("cpu")) for slab in _slabs(matrix)]
            data = torch.cat([self._encode_rows(entry.key, slab, kind) for slab in slabs])
        else:
            offset = self._family.norm_offset if entry.name.endswith("norm.weight") else 0
            data = weight.to("cpu", _FLOAT_DTYPES[kind])
            data = data + offset if offset else data
        if self._family.rotates_neighbours and re.search(r"\.attn_[qk]\.(weight|bias)", entry.name):
            data = data.unflatten(0, (-1, 2, self._head_size // 2)).transpose(1, 2)
        return data.contiguous().flatten().view(torch.uint8)

    def _encode_rows(self, key: str, weight: QuantizedWeight, kind: str) -> Tensor:
        """The gguf package reads them back, so what is reported is what another program finds."""
        before, block_type = dequantize(weight, torch.float32), blocks.BLOCK_TYPES.get(kind)
        with with_layer_name(key):
            if block_type is None:
                data = before.half().view(torch.uint8)
            elif block_type.holds(weight):
                data = block_type.encode(weight)
            else:
                data = block_type.encode(PLAIN_SOLVER.solve(before, Q8_0.scheme, torch.float32, None))
        after = torch.from_numpy(self._gguf.dequantize(data.numpy(), self._gguf.GGMLQuantizationType[kind]))
        after = after * weight.scales.float() if kind == NVFP4 else after
        if not after.isfinite().all():
            raise UnsupportedCheckpoint(f"The values of {key} are too large for GGUF's float16")
        # Two ways of writing one grid differ in float32's last bit, which is no rounding.
        is_same = float((after - before).abs().max()) <= 1e-6 * float(before.abs().max())
        self.rounding.add(key.removesuffix(".weight"), before, before if is_same else after)
        return data


def _slabs(matrix: QuantizedWeight) -> Iterator[QuantizedWeight]:
    rows, unit = matrix.shape[0], matrix.scheme.row_unit
    step = max(1, blocks.rows_at_once(matrix.in_features) // unit) * unit
    if matrix.scheme.axis == 0:  # whose groups run through all the rows
        return iter([matrix])
    return (matrix.part(0, start, min(start + step, rows)) for start in range(0, rows, step))
