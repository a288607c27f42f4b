"""GPTQ for llama.cpp's block types. It searches each block's grid when it gets there.

In a group of 32, a search gains up to a tenth from a grid that happens to suit these very values. A grid that was found
beforehand loses that, since GPTQ moves the values.
"""

import functools

import torch
from torch import Tensor

from hf_quant_kernels import QuantizedWeight, Scheme, gptq

from . import ggml_grids
from .ggml_grids import BLOCK
from .gptq import HessianFactor, block_targets, columns_in_order, factor_hessian, stacked
from .grid import Grid
from .recipe import CalibratedSolver
from .solve import check_finite


@torch.no_grad()
def _solve(
    weights: list[Tensor], scheme: Scheme, dtype: torch.dtype, factors: list[HessianFactor], absmax: float | None = None
) -> list[QuantizedWeight]:
    """As `gptq_solve`. Each factor's order keeps a block's columns together."""
    for weight in weights:
        check_finite(weight)
    columns = columns_in_order(weights, factors)
    orders, carry, costs = (stacked(list(field)) for field in zip(*factors, strict=True))
    units = stacked([ggml_grids.units_of(weight, scheme).transpose(0, 1) for weight in weights])
    count, width, height = columns.shape
    group, matrices = scheme.group_size or width, torch.arange(count, device=columns.device)[:, None]
    scales, zeros = columns.new_empty(2, count, width // group, height)
    codes = torch.empty_like(columns)
    for block, targets in block_targets(columns, carry, BLOCK):
        # The search takes all the matrices' blocks side by side, with their columns as they are stored.
        stored, places = orders[:, block].sort()
        grid = ggml_grids.search(
            targets[matrices, places].flatten(0, 1).T,
            scheme,
            costs[matrices, stored].flatten(),
            units[matrices[:, 0], stored[:, 0] // BLOCK].transpose(0, 1),
        )
        own = matrices, stored[:, ::group] // group
        scales[own], zeros[own] = (found.T.unflatten(0, (count, -1)) for found in (grid.scales, grid.zeros))
        at = matrices, orders[:, block] // group
        gptq.round_block(targets, columns[:, block], carry[:, block, block], scales[at], zeros[at], scheme, in_c=True)
        codes[matrices, orders[:, block]] = targets
    return [
        Grid(scale.T.contiguous(), zero.T.contiguous(), torch.float32).pack(
            scheme.number_format.encode(values.T), scheme
        )
        for scale, zero, values in zip(scales, zeros, codes, strict=True)
    ]


GGML_GPTQ = CalibratedSolver("GPTQ on searched ranges", functools.partial(factor_hessian, run=BLOCK), _solve)
