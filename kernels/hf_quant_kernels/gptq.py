"""The inner loop of GPTQ: rounds a block of columns one by one, each making up for the errors of those before it.

Everything has a leading dimension of matrices that are solved together, and holds a column as a row, so [E, B, N].
"""

import torch
from torch import Tensor

from .cpu import native
from .reference import gptq_sweep
from .scheme import Scheme
from .triton import unsupported_reason


def round_block(targets: Tensor, weights: Tensor, ldl: Tensor, scales: Tensor, zeros: Tensor, scheme: Scheme) -> None:
    """`gptq_sweep` in one launch, or in C. All are float32, and contiguous but for `weights` and `ldl`."""
    if targets.is_cuda and scheme.number in ("int", "fp8") and not unsupported_reason(targets.device):
        from .triton.gptq import sweeper

        grid = Scheme(scheme.bits, None, number=scheme.number)  # all that the kernel depends on
        sweeper(targets.device, grid).get()(targets, weights, ldl, scales, zeros)
    elif targets.is_cpu and scheme.is_integer and native.extension is not None:
        for matrix in zip(targets, weights, scales, zeros, ldl, strict=True):
            _sweep_in_c(*matrix, scheme.qmax)
    else:
        gptq_sweep(targets, weights, ldl, scales, zeros, scheme)


def _sweep_in_c(targets: Tensor, weights: Tensor, scales: Tensor, zeros: Tensor, ldl: Tensor, qmax: int) -> None:
    alike, (columns, rows) = (targets, weights, scales, zeros), targets.shape
    is_sound = all(tensor.shape == targets.shape and tensor.is_contiguous() for tensor in alike)
    is_sound &= ldl.shape == (columns, columns) and ldl[0].is_contiguous()
    if not (is_sound and all(tensor.is_cpu and tensor.dtype == torch.float32 for tensor in (*alike, ldl))):
        raise ValueError("a sweep needs float32 matrices of one shape, whose rows are contiguous")
    addresses = [tensor.data_ptr() for tensor in (*alike, ldl)]
    native.extension.sweep((*addresses, columns, rows, ldl.stride(0), qmax, torch.get_num_threads()))
