"""The grids of llama.cpp's block types. Their scales are float16, or in the K types a float16 times a small integer."""

import torch
from torch import Tensor

from hf_quant_kernels import Scheme

from .grid import Grid
from .solve import find_grid

SUPER_BLOCK = 256
Q4_K, Q5_K, Q6_K = Scheme(4, 32, 1, "float"), Scheme(5, 32, 1, "float"), Scheme(6, 16, 1, "none")
# The largest integer of a K type's scales: six bits where it has minimums, and otherwise a signed byte.
SIX_BITS, SIGNED_BYTE = 63, 127
_SMALLEST_HALF = 2.0**-24


def in_two_levels(values: Tensor, largest: int, group_size: int) -> tuple[Tensor, Tensor]:
    """Each group's value [N, groups] as a float16 [N, super-blocks, 1] times an integer [N, super-blocks, groups].

    The largest of a super-block always gets the largest integer, so doing this to the product finds the same factors.
    """
    values = values.unflatten(-1, (-1, SUPER_BLOCK // group_size))
    peak = values.abs().amax(-1, keepdim=True)
    unit = (peak / largest).half().float().clamp_(min=_SMALLEST_HALF)
    integers = (values / unit).round_().clamp_(-largest, largest)
    return unit, torch.where(values.abs() == peak, values.sign() * largest, integers)


def _scales_in_two_levels(scales: Tensor, largest: int, group_size: int) -> Tensor:
    unit, integers = in_two_levels(scales, largest, group_size)
    return (unit * torch.where(integers == 0, 1, integers)).flatten(-2)


def find_ggml_grid(
    weight: Tensor, scheme: Scheme, dtype: torch.dtype, absmax: float | None, costs: Tensor | None
) -> Grid:
    """It is held in float32, whatever the model's dtype."""
    if scheme not in (Q4_K, Q5_K, Q6_K):
        return find_grid(weight, scheme, torch.float16, absmax, costs)._replace(dtype=torch.float32)
    free, size = find_grid(weight, scheme, torch.float32, absmax, costs), scheme.group_size
    assert size is not None
    if scheme == Q6_K:
        return free._replace(scales=_scales_in_two_levels(free.scales, SIGNED_BYTE, size))
    # A value is scale * code - minimum, and no minimum is negative.
    ends = -free.zeros * free.scales, (scheme.qmax - free.zeros) * free.scales
    low, high = torch.minimum(*ends).clamp(max=0), torch.maximum(*ends)
    scales = _scales_in_two_levels((high - low) / scheme.qmax, SIX_BITS, size)
    centred = (scales * scheme.qmax - high - low) / 2
    unit, integers = in_two_levels(centred.clamp(min=0), SIX_BITS, size)
    return Grid(scales, (unit * integers).flatten(-2) / scales, torch.float32)
