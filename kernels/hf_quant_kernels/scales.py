"""Absmax scales for groups of values, and the rounding of activations with them."""

import torch.nn.functional as F
from torch import Tensor

from .scheme import Scheme

_TINY = 1e-30


def spread(scales: Tensor, group_size: int | None, width: int) -> Tensor:
    """Scales [..., groups] to a shape that broadcasts over [..., width]."""
    return scales.repeat_interleave(group_size, -1)[..., :width] if group_size else scales


def in_groups(values: Tensor, group_size: int | None) -> Tensor:
    """The last dimension as [groups, group size]. A short last group is padded with zeros."""
    size = group_size or values.shape[-1]
    return F.pad(values, (0, -values.shape[-1] % size)).unflatten(-1, (-1, size))


def absmax(values: Tensor, group_size: int | None) -> Tensor:
    return in_groups(values.abs(), group_size).amax(-1)


def round_activations(x: Tensor, scheme: Scheme, input_scale: Tensor | None) -> Tensor:
    """What the matmul sees of `x` [..., K], in float32."""
    x, number = x.float(), scheme.number_format
    if input_scale is None:
        # By a tensor: on a GPU, torch multiplies by a plain number's inverse, and ties then fall otherwise.
        scale = absmax(x, scheme.group_size) / x.new_full((), number.max_value)
        scale = spread(scale, scheme.group_size, x.shape[-1])
    else:
        scale = input_scale.float()
    scale = scale.clamp(min=_TINY)
    values = x / scale
    return (values.round_().clamp_(-128, 127) if number.is_integer else number.nearest(values, 8)) * scale
