"""Keeps a small change to rounded weights from being rounded away."""

import torch
from torch import Tensor

from hf_quant_kernels import QuantizedWeight, Scheme, dequantize
from hf_quant_kernels.transforms import rotate

_FLOAT_STEPS = {8: 1 / 8, 4: 1 / 2}  # of the value, at most, by bits


def in_whole_steps(change: Tensor, old: QuantizedWeight, new: Scheme, generator: torch.Generator) -> Tensor:
    """`change` [N, K], rounded at random to the steps of the grid to come, so that it is right on average.

    The old weights lie on a grid that the solver finds again. A change of under half a step would round to nothing.
    """
    is_elsewhere = old.scheme.has_own_transform or new.is_trellis or old.scheme.rotation != new.rotation
    if is_elsewhere or old.scheme.bits > new.bits or (new.is_integer and not old.scheme.is_integer):
        return change  # the old values lie all over the new steps
    change = rotate(change, new.rotation)  # which is where the steps are
    if new.is_integer:
        (rows, columns), (height, width) = change.shape, old.scales.shape
        scales = old.scales.float().abs()[torch.arange(rows) % height].repeat_interleave(columns // width, 1)
        step = scales * (old.scheme.qmax / new.qmax)
    else:
        step = rotate(dequantize(old, torch.float32), new.rotation).abs() * _FLOAT_STEPS[new.bits]
    step = step.to(change.device)
    draws = torch.rand(change.shape, generator=generator).to(change.device)
    return rotate(torch.where(step > 0, (change / step + draws).floor() * step, change), new.rotation)


def cast_at_random(values: Tensor, dtype: torch.dtype, generator: torch.Generator) -> Tensor:
    """To one of the two nearest values, so that it is right on average. A gentle fine-tune is finer than bfloat16."""
    nearest = values.to(dtype)
    if dtype == values.dtype:
        return nearest
    rest = values - nearest
    other = nearest.nextafter((rest.sign() * torch.finfo(dtype).max).to(dtype))
    draws = torch.rand(values.shape, generator=generator).to(values.device)
    return torch.where(rest.abs() > draws * (other.float() - nearest.float()).abs(), other, nearest)
