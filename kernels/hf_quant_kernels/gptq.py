"""The inner loop of GPTQ: rounds a block of columns one by one, each making up for the errors of those before it.

Everything has a leading dimension of matrices that are solved together, and holds a column as a row, so [E, B, N].
"""

from torch import Tensor

from .reference import gptq_sweep
from .triton import TritonKernel, obstacle
from .weight import Scheme


def round_block(targets: Tensor, weights: Tensor, carry: Tensor, scales: Tensor, zeros: Tensor, scheme: Scheme) -> None:
    """`gptq_sweep`, in one launch where Triton runs. All are float32, and contiguous but for `weights` and `carry`."""
    if targets.is_cuda and scheme.number in TritonKernel.numbers and not obstacle(targets.device):
        from .triton.gptq import sweeper

        grid = Scheme(scheme.bits, None, number=scheme.number)  # all that the kernel depends on
        sweeper(targets.device, grid).get()(targets, weights, carry, scales, zeros)
    else:
        gptq_sweep(targets, weights, carry, scales, zeros, scheme)
