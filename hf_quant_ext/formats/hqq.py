"""`hqq`, as transformers 4 saved it. Read only.

Each layer's settings are stored as small tensors beside its codes. Those decide, however the config is spelled.
"""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from hf_quant_kernels import QuantizedWeight, Scheme

from .base import FLOATS, CheckpointError, Codec, Fetch, Shape, Spec, UnsupportedCheckpoint, sibling_key

# The bits of a code's slot, for each width that the library offers. 1.58 is three levels.
_SLOT_BITS = {1: 1, 1.58: 2, 2: 2, 3: 3, 4: 4, 5: 8, 6: 8, 8: 8}
SETTINGS = (
    *("nbits", "group_size", "axis", "shape", "packing", "channel_wise", "optimize", "round_zero", "view_as_float"),
    *("compute_dtype", "unpack_view_dtype", "quant_scale", "quant_zero", "offload_meta"),
    *("encoded_state_dict", "stores_quant_config"),
)


def _setting(fetch: Fetch, weight_key: str, name: str, default: float | None = None) -> Any:
    tensor = fetch(sibling_key(weight_key, name))
    if tensor is None and default is not None:
        return default
    if tensor is None or tensor.numel() != 1:
        raise CheckpointError(
            f"{sibling_key(weight_key, name)} is {'missing' if tensor is None else 'not a single number'}"
        )
    return round(tensor.item(), 2)


def _arrangement(fetch: Fetch, weight_key: str, shape: Shape) -> tuple[int, int, tuple[int, int]]:
    """The bits of a slot, the axis, and the shape in which the library saw the weight: each group along that axis."""
    bits, axis = _setting(fetch, weight_key, "nbits"), _setting(fetch, weight_key, "axis")
    size = _setting(fetch, weight_key, "group_size", 0)
    if bits not in _SLOT_BITS or axis not in (0, 1) or len(shape) != 2:
        raise UnsupportedCheckpoint(f"{weight_key} has nbits={bits} and axis={axis}")
    if not _setting(fetch, weight_key, "channel_wise", 1):
        raise UnsupportedCheckpoint(f"{weight_key} has channel_wise=False")
    for name in ("quant_scale", "quant_zero"):
        if _setting(fetch, weight_key, name, 0):
            raise UnsupportedCheckpoint(f"{weight_key} has {name}=True, which stores its scales or zeros quantized")
    if size < 0 or (size and math.prod(shape) % size):
        raise CheckpointError(
            f"{sibling_key(weight_key, 'group_size')} is {size}, which does not fit a layer of {list(shape)}"
        )
    if not size:
        return _SLOT_BITS[bits], axis, (shape[0], shape[1])
    groups = math.prod(shape) // size
    return _SLOT_BITS[bits], axis, (groups, size) if axis == 1 else (size, groups)


class HqqCodec(Codec):
    name, methods, vllm_reader = "hqq", ("hqq",), "plugin"
    # The tensors say all that these do.
    keys = ("quant_config", "skip_modules", "dynamic_config", "nbits", "group_size", "axis", "view_as_float")
    marks = ("W_q", "scale", "zero", "nbits")

    def scheme(
        self, weight_key: str, names: list[str], classes: list[str], shape: Shape, fetch: Fetch
    ) -> Scheme | None:
        if all(fetch(sibling_key(weight_key, mark)) is None for mark in self.marks):
            return None
        bits, axis, seen = _arrangement(fetch, weight_key, shape)
        if axis == 0 and shape[0] % seen[0]:
            raise UnsupportedCheckpoint(
                f"{weight_key} has axis-0 groups of {seen[0]} that straddle its {shape[0]} rows"
            )
        # Where groups straddle rows, smaller groups with repeated scales hold the same values.
        size = math.gcd(seen[axis], shape[axis])
        return Scheme(bits, None if size == shape[axis] else size, axis, "float")

    def scales_key(self, weight_key: str) -> str:
        return sibling_key(weight_key, "scale")

    def shape(self, weight_key: str, tensors: Mapping[str, Tensor]) -> Shape:
        return tuple(tensors[sibling_key(weight_key, "shape")].flatten().tolist())

    def layout(self, weight_key: str, scheme: Scheme, shape: Shape, fetch: Fetch) -> dict[str, Spec]:
        bits, axis, (height, width) = _arrangement(fetch, weight_key, shape)
        slots, dtype = (10, torch.int32) if bits == 3 else (8 // bits, torch.uint8)
        codes = Spec([(-(-height // slots), width)], [dtype])
        if _setting(fetch, weight_key, "view_as_float", 0):
            stored = fetch(sibling_key(weight_key, "W_q"))
            codes = Spec(
                [(-(-height // slots), width * dtype.itemsize // (2 if stored is None else stored.itemsize))], FLOATS
            )
        grid = Spec([(height, 1) if axis == 1 else (1, width)], FLOATS)
        settings = {sibling_key(weight_key, name): Spec(None, None, required=name == "shape") for name in SETTINGS}
        return settings | {
            sibling_key(weight_key, "W_q"): codes,
            sibling_key(weight_key, "scale"): grid,
            sibling_key(weight_key, "zero"): grid,
        }

    def decode(self, weight_key: str, tensors: dict[str, Tensor], scheme: Scheme, shape: Shape) -> QuantizedWeight:
        if tuple(tensors[sibling_key(weight_key, "shape")].flatten().tolist()) != shape:
            raise CheckpointError(
                f"{sibling_key(weight_key, 'shape')} does not match the layer, which is {list(shape)}"
            )
        bits, _, (height, _) = _arrangement(tensors.get, weight_key, shape)
        words = tensors[sibling_key(weight_key, "W_q")].view(torch.int32 if bits == 3 else torch.uint8)
        # The highest slots of all the words hold the first rows, the next slots the next rows, and so on.
        shifts = range(27 if bits == 3 else 8 - bits, -1, -bits)
        codes = torch.cat([((words >> shift) & ((1 << bits) - 1)).to(torch.uint8) for shift in shifts])[:height]
        grid = scheme.grid(*shape)
        scales, zeros = (tensors[sibling_key(weight_key, name)].flatten() for name in ("scale", "zero"))
        scales, zeros = (part.repeat_interleave(math.prod(grid) // len(part)).view(grid) for part in (scales, zeros))
        return QuantizedWeight.from_codes(codes.reshape(shape), scales, zeros, scheme)
