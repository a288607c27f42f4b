"""What a layer does to its inputs before its stored matrix meets them: it reorders them, or scales and rotates them.

The layer as a whole still stands for the float weight, so nothing outside it changes.
"""

import functools

import torch
from torch import Tensor

from .weight import QuantizedWeight

# A larger rotation is a product of several, each of which is a small matmul.
_LARGEST_FACTOR = 64


def _signs(size: int, device: torch.device) -> Tensor:
    """Sylvester's Hadamard matrix."""
    pair = torch.ones(2, 2, dtype=torch.float32, device=device)
    pair[1, 1].neg_()
    return functools.reduce(torch.kron, [pair] * (size.bit_length() - 1))


def rotate(values: Tensor, size: int | None) -> Tensor:
    """An orthonormal Hadamard transform on each `size` neighbours of the last dimension. It is its own inverse.

    The result is float32. Without a size, it is `values` itself.
    """
    if size is None:
        return values
    factor = min(size, _LARGEST_FACTOR)
    with torch.autocast(values.device.type, enabled=False):
        blocks = values.float().reshape(-1, factor) @ (_signs(factor, values.device) * factor**-0.5)
    if factor < size:
        blocks = rotate(blocks.view(-1, size // factor, factor).mT, size // factor).mT
    return blocks.reshape(values.shape)


def transform_inputs(x: Tensor, weight: QuantizedWeight) -> Tensor:
    """What the stored matrix sees of `x` [..., K], in x's dtype."""
    if weight.order is not None:
        return x.index_select(-1, weight.order)
    scaled = x if weight.column_scales is None else x.float() * weight.column_scales.float()
    return rotate(scaled, weight.scheme.rotation).to(x.dtype)


def restore_columns(stored: Tensor, weight: QuantizedWeight) -> Tensor:
    """From rows [..., K] of the stored matrix to those of the weight that the layer stands for."""
    if weight.order is not None:
        return stored.index_select(-1, weight.order.argsort())
    rows = rotate(stored, weight.scheme.rotation)
    return rows if weight.column_scales is None else rows * weight.column_scales.float()
