"""The inner loop of GPTQ: rounds a block of columns one by one, each making up for the errors of those before it.

Everything has a leading dimension of matrices that are solved together, and holds a column as a row, so [E, B, N].
"""

import torch
from torch import Tensor

from .eight_bit import nearest
from .triton import obstacle

BLOCK = 64  # the most columns in a block


def nearest_codes(values: Tensor, top: int | None) -> Tensor:
    """Whole numbers from 0 to `top`, or for None FP8 values. It may write into `values`."""
    return nearest(values, "fp8") if top is None else values.round_().clamp_(0, top)


def sweep(targets: Tensor, weights: Tensor, carry: Tensor, scales: Tensor, zeros: Tensor, top: int | None) -> None:
    """In plain torch. `targets` become the codes and `weights` their errors.

    Column j aims at its target plus carry[:, j, i] of the error of each column i < j.
    """
    columns = zip(*(tensor.split(1, 1) for tensor in (targets, weights, carry, scales, zeros)), strict=True)
    for j, (target, weight, taken, scale, zero) in enumerate(columns):
        target.baddbmm_(taken[..., :j], weights[:, :j])
        target.copy_(nearest_codes(torch.addcdiv(zero, target, scale, out=target), top))
        weight.addcmul_(zero - target, scale)


def round_block(
    targets: Tensor, weights: Tensor, carry: Tensor, scales: Tensor, zeros: Tensor, top: int | None
) -> None:
    """`sweep`, in one launch where Triton runs. All are float32, and contiguous but for `weights` and `carry`."""
    if targets.is_cuda and not obstacle(targets.device):
        from .triton.gptq import sweeper

        sweeper(targets.device, top).get()(targets, weights, carry, scales, zeros)
    else:
        sweep(targets, weights, carry, scales, zeros, top)
