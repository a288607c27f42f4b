"""Chooses each group's scale where the codes are not evenly spaced. `importance` [K] weighs squared errors."""

import math

import torch
from torch import Tensor

from hf_quant_kernels import Scheme

# The block scales that are tried, as steps from the one that puts the absmax on the largest code. FP4's widest gap
# lies between its two largest values, so a scale that leaves the largest unused is often better.
_BLOCK_STEPS = {"nvfp4": range(-2, 7), "mxfp4": range(-1, 2)}
# Room for those larger scales, and for weights that calibration moves.
_HEADROOM = 2
# Where in a lopsided table a group's absmax is tried, as shares of the table's two ends.
_SHARES = (0.88, 0.94, 1.0, 1.06, 1.12)


def tensor_scale(absmax: float, scheme: Scheme) -> float:
    """A power of two, which any dtype holds and any reader divides by exactly. A float's steps lose nothing by it."""
    block = scheme.number_format.block_scale
    if block is None or scheme.shared_rows == 1:
        return 1.0
    largest = float(block.decode(torch.tensor([block.largest_code], dtype=torch.uint8, device="cpu")))
    wanted = _HEADROOM * absmax / (largest * scheme.number_format.max_value)
    return 2.0 ** math.ceil(math.log2(max(wanted, 2.0**-24)))


def block_scales(rows: Tensor, importance: Tensor, scheme: Scheme, unit: float) -> Tensor:
    """[N, groups], each of them `unit` times what a block scale can be."""
    number, block = scheme.number_format, scheme.number_format.block_scale
    assert block is not None
    groups, weights = _as_columns(rows / unit, importance, block.group_size)
    first = block.encode(groups.abs().amax(0) / number.max_value).int()
    base = block.decode(first.to(torch.uint8))
    least, best = torch.full_like(base, torch.inf), base
    for step in _BLOCK_STEPS[scheme.number]:
        scale = block.decode((first + step).clamp_(1, block.largest_code).to(torch.uint8))
        exact = groups / scale
        error = number.nearest(exact.clone(), scheme.bits).sub_(exact).square_().mul_(weights).sum(0)
        error *= (scale / base).square()
        least, best = torch.minimum(error, least), torch.where(error < least, scale, best)
    return (best * unit).view(len(rows), -1)


def signed_scales(rows: Tensor, importance: Tensor, scheme: Scheme) -> Tensor:
    """[N, groups], for a table whose two ends differ. Each trial's scale is refitted to the values that it chose."""
    number = scheme.number_format
    groups, weights = _as_columns(rows, importance, scheme.group_size or rows.shape[1])
    low, high = groups.amin(0), groups.amax(0)
    peak = torch.where(high > -low, high, low)
    groups = groups / torch.where(peak.abs() < 1e-37, 1e-37, peak)
    weighted = groups * weights
    most, best = torch.zeros_like(peak), torch.zeros_like(peak)
    for end in number.decode(torch.tensor([0, scheme.qmax], dtype=torch.uint8, device="cpu")).tolist():
        for share in _SHARES:
            values = number.nearest(groups * (end * share), scheme.bits)
            product = (weighted * values).sum(0)
            scale = product / values.square_().mul_(weights).sum(0).clamp_(min=1e-30)
            explained = scale * product
            most, best = torch.maximum(explained, most), torch.where(explained > most, scale, best)
    return (best * peak).view(len(rows), -1)


def _as_columns(rows: Tensor, importance: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """Each group as a column, along which sums are quick, and its entries' weights."""
    importance = importance.view(-1, size)
    weights = (importance / importance.amax(1, keepdim=True)).T[:, None].expand(size, len(rows), -1)
    return rows.reshape(-1, size).T.contiguous(), weights.flatten(1)
