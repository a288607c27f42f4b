"""FP4 weights as bytes of two codes, with block scales. compressed-tensors, ModelOpt and gpt-oss share this."""

from typing import NamedTuple

import torch
from torch import Tensor

from hf_quant_kernels import NUMBER_FORMATS, QuantizedWeight, Scheme

from .base import FLOATS, SINGLE, CheckpointError, Shape, Spec

_BLOCK_DTYPES = {"nvfp4": torch.float8_e4m3fn, "mxfp4": torch.uint8}


class Keys(NamedTuple):
    """Where a format keeps a matrix's tensors. Only NVFP4 has the last two."""

    codes: str
    block_scales: str
    tensor_scale: str = ""
    input_scale: str = ""
    divides: bool = False  # those two are stored as their inverses


def fp4_scheme(number: str, rounds_inputs: bool = False) -> Scheme:
    block = NUMBER_FORMATS[number].block_scale
    assert block is not None
    scheme = Scheme(4, block.group_size, 1, "none", number)
    if number == "nvfp4":
        return scheme._replace(activations="static" if rounds_inputs else None, shared_rows=None)
    return scheme._replace(activations="dynamic" if rounds_inputs else None)


def layout(keys: Keys, scheme: Scheme, shape: Shape) -> dict[str, Spec]:
    blocks = scheme.shapes(shape)["block_scales"]
    specs = {
        keys.codes: Spec([(*shape[:-1], shape[-1] // 2)], [torch.uint8]),
        keys.block_scales: Spec([blocks], [_BLOCK_DTYPES[scheme.number]]),
    }
    if scheme.shared_rows is None:
        specs[keys.tensor_scale] = Spec(SINGLE, FLOATS)
    if scheme.activations == "static":
        specs[keys.input_scale] = Spec(SINGLE, FLOATS)
    return specs


def decode(keys: Keys, tensors: dict[str, Tensor], scheme: Scheme, shape: Shape) -> QuantizedWeight:
    codes = tensors[keys.codes].reshape(*shape[:-1], -1)
    codes = codes.clone() if codes.data_ptr() % 4 else codes  # a file aligns bytes to nothing

    def scale(key: str, *size: int) -> Tensor:
        if not 0 < (value := tensors[key].float().reshape(())) < torch.inf:
            raise CheckpointError(f"{key} is {float(value)}; it must be a positive number")
        # By way of the inverse in any case, so that saving it as one changes no bit.
        return (1 / (value if keys.divides else 1 / value)).repeat(*shape[:-2], *size)

    ones = torch.ones(*shape[:-1], 1, dtype=torch.float32, device=codes.device)
    return QuantizedWeight(
        codes=codes.view(torch.int32),
        scales=scale(keys.tensor_scale, shape[-2], 1) if scheme.shared_rows is None else ones,
        block_scales=tensors[keys.block_scales].view(torch.uint8),
        input_scale=scale(keys.input_scale, 1) if scheme.activations == "static" else None,
        scheme=scheme,
        in_features=shape[-1],
    )


def encode(keys: Keys, weight: QuantizedWeight) -> dict[str, Tensor]:
    assert weight.block_scales is not None
    scales, is_shared = weight.scales.float().flatten(), weight.scheme.shared_rows is None
    if not (scales == (scales[0] if is_shared else 1)).all():
        raise CheckpointError(f"The rows of {keys.codes} have scales that its format cannot hold; convert to hqq_ext")
    tensors = {
        keys.codes: weight.codes.view(torch.uint8),
        keys.block_scales: weight.block_scales.view(_BLOCK_DTYPES[weight.scheme.number]),
    }
    for key, scale in ((keys.tensor_scale, scales[:1] if is_shared else None), (keys.input_scale, weight.input_scale)):
        if scale is not None:
            tensors[key] = 1 / scale.float() if keys.divides else scale.float().clone()
    return tensors
