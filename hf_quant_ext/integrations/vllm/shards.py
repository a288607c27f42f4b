"""From a vLLM layer's stored tensors to the weights that one rank runs. Imports nothing of vLLM.

vLLM renames and fuses layers, so their names are no guide to the config. The tensors' own shapes give the scheme.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from hf_quant_kernels import QuantizedWeight, Scheme
from hf_quant_kernels.packing import packed_length
from hf_quant_kernels.scheme import trellis_scheme
from hf_quant_kernels.weight import PARAMETERS

from ...formats import CheckpointError
from ...formats.hqq import SETTINGS, HqqCodec

_OF_A_TRELLIS = {field: PARAMETERS[field] for field in ("tile_scales", "column_scales")}
PACKED_NAMES = ("weight", "weight_packed", "weight_scale", "weight_zero_point", "weight_shape", *_OF_A_TRELLIS.values())
HQQ_NAMES = ("weight", "W_q", "scale", "zero", *SETTINGS)

Weight = QuantizedWeight | Tensor


class Cut(NamedTuple):
    """One logical matrix of a fused layer: its full height, and the rows of it that this rank runs."""

    height: int
    start: int
    end: int


def decode(name: str, tensors: dict[str, Tensor], shape: tuple[int, int], asymmetric: bool) -> Weight:
    """`asymmetric` says that every scheme in the checkpoint has zero points, so their absence is damage."""
    if tensors.keys() == {"weight"} and tensors["weight"].is_floating_point():
        if tensors["weight"].shape != shape:
            raise CheckpointError(f"{name}.weight has the shape {list(tensors['weight'].shape)}, not {list(shape)}")
        return tensors["weight"]
    if tensors.keys() & set(HqqCodec.marks):
        reader, weight_key = HqqCodec({}), f"{name}.weight"
        named = {f"{name}.{key}": tensor for key, tensor in tensors.items()}
        scheme = reader.examine(weight_key, [name], [], shape, named.get)[0]
        return reader.decode(weight_key, named, scheme, shape)
    codes = tensors.get("weight_packed", tensors.get("weight"))
    scales, zeros = tensors.get("weight_scale"), tensors.get("weight_zero_point")
    if codes is None or scales is None or scales.dim() != 2 or not scales.numel() or (asymmetric and zeros is None):
        raise CheckpointError(f"{name} lacks some of its quantized tensors; it has {', '.join(tensors) or 'none'}")
    bits = next((bits for bits in range(1, 9) if codes.shape == (shape[0], packed_length(shape[1], bits))), None)
    if bits is None:
        raise CheckpointError(f"{name} has codes of {list(codes.shape)}, which do not fit a layer of {list(shape)}")
    axis = int(len(scales) == shape[0])
    size = shape[axis] // scales.shape[axis] if scales.shape[axis] > 1 else None
    scheme = Scheme(bits, size, axis, "none" if zeros is None else "float" if zeros.is_floating_point() else "int")
    if more := {field: tensors[stored] for field, stored in _OF_A_TRELLIS.items() if stored in tensors}:
        scheme = trellis_scheme(bits)
    weight = QuantizedWeight(codes=codes, scales=scales, zeros=zeros, **more, scheme=scheme, in_features=shape[1])
    try:
        weight.check()
    except ValueError as error:
        raise CheckpointError(f"{name}: {error}") from None
    return weight


def _part(weight: Weight, dim: int, start: int, end: int) -> Weight:
    if (start, end) == (0, weight.shape[dim]):
        return weight
    return (
        weight.part(dim, start, end) if isinstance(weight, QuantizedWeight) else weight.narrow(dim, start, end - start)
    )


def local_weights(stored: list[tuple[Weight, list[Cut]]], columns: tuple[int, int]) -> list[Weight]:
    """This rank's rows and columns of each stored matrix, joined into one where their schemes allow."""
    parts = []
    for weight, cuts in stored:
        whole, offset = all((cut.start, cut.end) == (0, cut.height) for cut in cuts), 0
        for cut in [Cut(weight.shape[0], 0, weight.shape[0])] if whole else cuts:
            parts.append(_part(_part(weight, 0, offset + cut.start, offset + cut.end), 1, *columns))
            offset += cut.height
    packed = [part for part in parts if isinstance(part, QuantizedWeight)]
    if not packed:
        return [torch.cat([part for part in parts if isinstance(part, Tensor)])]
    alike = len(packed) == len(parts) and len({part.scheme for part in packed}) == 1 and packed[0].scheme.axis == 1
    return [QuantizedWeight.join(packed)] if alike and all(map(packed[0].transforms_like, packed)) else parts
