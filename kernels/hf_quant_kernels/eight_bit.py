"""Rounding to int8 and float8 e4m3, for weights and activations alike."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .weight import Scheme

# What a peak is divided by to give its scale. compressed-tensors takes half of int8's whole range.
PEAK = {"int": 127.5, "fp8": 448.0}
_TINY = 1e-30


def nearest(values: Tensor, number: str) -> Tensor:
    """The nearest int8 or e4m3 values, as float32. Values past the range saturate."""
    if number == "int":
        return values.round().clamp_(-128, 127)
    return values.clamp(-448, 448).to(torch.float8_e4m3fn).float()


def spread(scales: Tensor, group_size: int | None, width: int) -> Tensor:
    """One scale a group to something that broadcasts over `width` columns."""
    return scales.repeat_interleave(group_size, -1)[..., :width] if group_size else scales


def peaks(values: Tensor, group_size: int | None) -> Tensor:
    """The largest magnitude of each group along the last dimension."""
    if not group_size:
        return values.abs().amax(-1, keepdim=True)
    return F.pad(values.abs(), (0, -values.shape[-1] % group_size)).unflatten(-1, (-1, group_size)).amax(-1)


def round_activations(x: Tensor, scheme: Scheme, input_scale: Tensor | None) -> Tensor:
    """What the matmul sees of `x`, in float32."""
    x = x.float()
    if input_scale is None:
        # By a tensor: on a GPU, torch multiplies by a plain number's inverse, and ties then fall otherwise.
        scale = peaks(x, scheme.group_size) / x.new_full((), PEAK[scheme.number])
        scale = spread(scale, scheme.group_size, x.shape[-1])
    else:
        scale = input_scale.float()
    scale = scale.clamp(min=_TINY)
    return nearest(x / scale, scheme.number) * scale
