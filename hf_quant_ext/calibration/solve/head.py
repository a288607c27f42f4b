"""Calibrates the output head, on what the quantized blocks give it."""

import torch
from torch import Tensor

from hf_quant_kernels import QuantizedWeight, Scheme
from hf_quant_kernels.transforms import rotate

from ...algorithms.recipe import CalibratedSolver, InputStatistics
from ..capture.block_inputs import BlockInputs
from .sharing import by_rows
from .statistics import HessianSum, real_rows, shrunk

# A head is far taller than any other layer, so this many of its weights are solved at once.
_WEIGHTS_AT_ONCE = 1 << 24
# An embedding that shares the head needs every column alike. It is given this share of the Hessian's median diagonal.
_FOR_EMBEDDING = 1.0


def input_statistics(
    calls: list[BlockInputs], width: int, device: torch.device, is_tied: bool
) -> InputStatistics | None:
    """None if no sample reached the head."""
    hessian = HessianSum()
    for call in calls:
        hessian.add(real_rows(call.hidden, call.mask).to(device, torch.float32))
    hessian.add_other_ranks(width, device)
    return shrunk(hessian.total(), _FOR_EMBEDDING if is_tied else 0.0) if hessian.tokens else None


def solve(solver: CalibratedSolver, inputs: InputStatistics, weight: Tensor, scheme: Scheme) -> QuantizedWeight:
    """`weight` [vocabulary, K], some rows at a time."""
    prepared = solver.prepare(inputs, scheme, [weight])
    parts = weight.split(max(1, _WEIGHTS_AT_ONCE // weight.shape[1] // scheme.row_unit) * scheme.row_unit)
    # For a scale that all the parts share.
    absmax = max(float(rotate(rows, scheme.rotation).abs().max()) for rows in parts)

    def solve_rows(rows: Tensor) -> QuantizedWeight:
        return solver.solve([rows], scheme, weight.dtype, [prepared], absmax)[0]

    return QuantizedWeight.join([by_rows(part, scheme, solve_rows) for part in parts])
