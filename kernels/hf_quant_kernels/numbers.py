"""The number formats that a code can have. Kernels and checkpoint formats accept them by name, and refuse the rest."""

import functools
from collections.abc import Callable, Container
from typing import NamedTuple, NoReturn

import torch
from torch import Tensor

from . import trellis


class BlockScale(NamedTuple):
    """A one-byte code for each group's scale, which the row's float scale then multiplies."""

    group_size: int
    encode: Callable[[Tensor], Tensor]  # to the nearest code that is not 0, saturating
    decode: Callable[[Tensor], Tensor]
    largest_code: int  # those above are NaN or negative


class NumberFormat(NamedTuple):
    """A weight is (value - zero) * scale. Values are held as float32, and their codes as uint8."""

    widths: Container[int]  # the bits that a code may have
    max_value: float  # an absmax over this is a symmetric scale
    nearest: Callable[[Tensor, int], Tensor]  # the nearest values at a width, saturating; it may write into its input
    encode: Callable[[Tensor], Tensor]
    decode: Callable[[Tensor], Tensor]
    is_integer: bool = False  # evenly spaced and unsigned, with a zero point. Other formats hold their own sign.
    dtype: torch.dtype | None = None  # torch's signed one-byte type for it, if there is one
    block_scale: BlockScale | None = None
    has_short_groups: bool = False  # a row's last group may be short
    is_symmetric: bool = True  # otherwise a negative scale gives another grid
    is_trellis: bool = False  # a value depends on several codes, as trellis.py describes


E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
IQ4_NL = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
# Quantiles of the normal distribution, from QLoRA.
NF4 = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635),
    *(-0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725),
    *(0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)


def _tensor(table: tuple[float, ...], device: torch.device) -> Tensor:
    return torch.tensor(table, dtype=torch.float32, device=device)


def _look_up(table: tuple[float, ...], codes: Tensor) -> Tensor:
    return _tensor(table, codes.device).index_select(0, codes.flatten().int()).view(codes.shape)


def _place_in(table: tuple[float, ...], values: Tensor) -> Tensor:
    """Of the nearest entry in an ascending table."""
    entries = _tensor(table, values.device)
    return torch.bucketize(values.contiguous(), (entries[1:] + entries[:-1]) / 2).to(torch.uint8)


def _from_table(table: tuple[float, ...]) -> NumberFormat:
    return NumberFormat(
        widths=(4,),
        max_value=-table[0],
        nearest=lambda values, bits: _look_up(table, _place_in(table, values)),
        encode=functools.partial(_place_in, table),
        decode=functools.partial(_look_up, table),
        is_symmetric=False,
    )


@functools.cache
def _iq4_nl_by_halves(device: torch.device) -> Tensor:
    """The nearest value for each half from -128 on. No midpoint lies within a half, and a search is far slower."""
    return _look_up(IQ4_NL, _place_in(IQ4_NL, torch.arange(-127.75, 128, 0.5, dtype=torch.float32, device=device)))


def _nearest_iq4_nl(values: Tensor, bits: int) -> Tensor:
    places = values.mul_(2).add_(256).clamp_(0, 511).int()
    return _iq4_nl_by_halves(values.device).index_select(0, places.flatten()).view(values.shape)


def _nearest_e2m1(values: Tensor, bits: int) -> Tensor:
    # A step is half of the power of two below the value, and never under 0.5.
    power = (values.clamp_(-6, 6).view(torch.int32) & 0x7F800000).view(torch.float32)
    step = power.clamp_(min=1).mul_(0.5)
    return values.div_(step).round_().mul_(step)


def _encode_e2m1(values: Tensor) -> Tensor:
    # As a half, a value over 2 ** 14 has its two exponent bits and its one mantissa bit side by side.
    half = (values * 2.0**-14).half().view(torch.int16)
    return (half >> 9 & 7 | half >> 12 & 8).to(torch.uint8)


def _e2m1(block_scale: BlockScale) -> NumberFormat:
    decode = functools.partial(_look_up, (*E2M1, *(-value for value in E2M1)))
    return NumberFormat((4,), 6.0, _nearest_e2m1, _encode_e2m1, decode, block_scale=block_scale)


def _not_one_by_one(*_: object) -> NoReturn:
    raise ValueError("trellis codes have values only together, in whole tiles")


_E4M3_SCALES = BlockScale(
    group_size=16,
    encode=lambda scales: scales.clamp(2.0**-9, 448).to(torch.float8_e4m3fn).view(torch.uint8),
    decode=lambda codes: (codes.short() << 7).view(torch.float16).float() * 256,
    largest_code=0x7E,
)
_E8M0_SCALES = BlockScale(
    group_size=32,
    encode=lambda scales: (scales.log2().round() + 127).clamp(1, 254).to(torch.uint8),
    decode=lambda codes: (codes.int() << 23).view(torch.float32),
    largest_code=0xFE,
)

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
        has_short_groups=True,
    ),
    "nvfp4": _e2m1(_E4M3_SCALES),
    "mxfp4": _e2m1(_E8M0_SCALES),
    "iq4_nl": _from_table(IQ4_NL)._replace(nearest=_nearest_iq4_nl),
    "iq4_xs": _from_table(IQ4_NL)._replace(nearest=_nearest_iq4_nl),  # the same values, under a super-block's scales
    "nf4": _from_table(NF4),
    "trellis": NumberFormat(
        widths=tuple(trellis.MULTIPLIERS),
        max_value=trellis.LARGEST_VALUE,
        nearest=_not_one_by_one,
        encode=_not_one_by_one,
        decode=_not_one_by_one,
        is_trellis=True,
    ),
}
