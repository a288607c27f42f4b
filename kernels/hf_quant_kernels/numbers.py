"""The number formats that a code can have. Kernels and checkpoint formats accept them by name, and refuse the rest."""

from collections.abc import Callable, Container
from typing import NamedTuple

import torch
from torch import Tensor


class NumberFormat(NamedTuple):
    """A weight is (value - zero) * scale. Values are held as float32, and their codes as uint8."""

    widths: Container[int]  # the bits that a code may have
    max_value: float  # an absmax over this is a symmetric scale
    nearest: Callable[[Tensor, int], Tensor]  # the nearest values at a width, saturating; it may write into its input
    encode: Callable[[Tensor], Tensor]
    decode: Callable[[Tensor], Tensor]
    is_integer: bool = False  # evenly spaced and unsigned, with a zero point. Other formats hold their own sign.
    dtype: torch.dtype | None = None  # torch's signed one-byte type for it, if there is one


NUMBER_FORMATS = {
    "int": NumberFormat(
        widths=range(1, 9),
        max_value=127.5,  # at 8 bits. compressed-tensors takes half of int8's whole range.
        nearest=lambda values, bits: values.round_().clamp_(0, (1 << bits) - 1),
        encode=lambda values: values.to(torch.uint8),
        decode=Tensor.float,
        is_integer=True,
        dtype=torch.int8,
    ),
    "fp8": NumberFormat(
        widths=(8,),
        max_value=448.0,
        nearest=lambda values, bits: values.clamp(-448, 448).to(torch.float8_e4m3fn).float(),
        encode=lambda values: values.to(torch.float8_e4m3fn).view(torch.uint8),
        decode=lambda codes: codes.view(torch.float8_e4m3fn).float(),
        dtype=torch.float8_e4m3fn,
    ),
}
