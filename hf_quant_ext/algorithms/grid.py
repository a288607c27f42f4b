"""The values that a matrix may be rounded to. A solver finds a grid first, and chooses the codes after."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from hf_quant_kernels import QuantizedWeight, Scheme


class Grid(NamedTuple):
    scales: Tensor  # [N, groups], in float32
    zeros: Tensor
    dtype: torch.dtype  # which holds both exactly
    tensor_scale: float = 1.0  # the factor in `scales` that block scales leave out

    def pack(self, codes: Tensor, scheme: Scheme) -> QuantizedWeight:
        if (block := scheme.number_format.block_scale) is None:
            return QuantizedWeight.from_codes(codes, self.scales.to(self.dtype), self.zeros, scheme)
        rows = torch.full_like(self.scales[:, :1], self.tensor_scale, dtype=self.dtype)
        weight = QuantizedWeight.from_codes(codes, rows, None, scheme)
        return weight.replace(block_scales=block.encode(self.scales / self.tensor_scale))


# Takes a weight [N, K], the model's dtype, and perhaps an absmax that siblings share.
FindGrid = Callable[[Tensor, Scheme, torch.dtype, float | None], Grid]
