"""The inner loop of a search among grids: what rounding to each would cost."""

import torch
from torch import Tensor

from .cpu import native
from .scheme import Scheme


def grid_errors(values: Tensor, costs: Tensor, scales: Tensor, zeros: Tensor, scheme: Scheme) -> Tensor:
    """The weighted squared errors [grids, groups, N], in steps of each grid. All are float32.

    Args:
        values: [groups, size, N].
        costs: [groups, size], for each column's error.
        scales: [grids, groups, N], and `zeros` likewise.
    """
    if not (values.is_cpu and scheme.is_integer and native.extension is not None):
        return in_torch(values, costs, scales, zeros, scheme)
    given = [tensor.contiguous() for tensor in (values, costs, scales, zeros)]
    is_sound = costs.shape == values.shape[:2] and scales.shape == zeros.shape == (len(scales), *values.shape[::2])
    if not (is_sound and all(tensor.is_cpu and tensor.dtype == torch.float32 for tensor in given)):
        raise ValueError("a trial of grids needs float32 tensors of matching shapes")
    errors = scales.new_empty(scales.shape)
    addresses = [tensor.data_ptr() for tensor in (*given, errors)]
    native.extension.grid_errors((*addresses, len(scales), *values.shape, scheme.qmax, torch.get_num_threads()))
    return errors


def in_torch(values: Tensor, costs: Tensor, scales: Tensor, zeros: Tensor, scheme: Scheme) -> Tensor:
    errors, exact, work = scales.new_empty(scales.shape), torch.empty_like(values), torch.empty_like(values)
    for inverse, zero, error in zip(*(x[:, :, None] for x in (scales.reciprocal(), zeros, errors)), strict=True):
        torch.addcmul(zero, values, inverse, out=exact)
        nearest = scheme.number_format.nearest(work.copy_(exact), scheme.bits)
        torch.bmm(costs[:, None], nearest.sub_(exact).square_(), out=error)
    return errors
