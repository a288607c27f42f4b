"""YAQA's rounding: rows, too, make up for each other's errors, as far as the model's output cannot tell them apart."""

from collections.abc import Callable

import torch
from torch import Tensor

from hf_quant_kernels import QuantizedWeight, Scheme, dequantize

from .factors import factor_hessian
from .recipe import InputStatistics, RowSolver

# Rows are rounded in this many passes of GPTQ. Rows that are rounded together cannot compensate for each other.
_PASSES = 48
_FEWEST_ROWS = 16


def solve_rows(
    weight: Tensor, scheme: Scheme, outputs: InputStatistics, solve: Callable[[Tensor], QuantizedWeight]
) -> QuantizedWeight:
    """`outputs` has the Hessian [N, N] of the layer's outputs, and `solve` quantizes any rows of the weight [N, K]."""
    rows = factor_hessian(outputs, scheme.row_unit, keeps_order=True)
    remaining, solved = weight[rows.order], []
    step = max(_FEWEST_ROWS, -(-len(weight) // (_PASSES * scheme.row_unit)) * scheme.row_unit)
    for first in range(0, len(weight), step):
        run = slice(first, first + step)
        # Each finished row of `remaining` holds its error in place of its weights.
        correction = rows.ldl[run, :first] @ remaining[:first]
        correction = torch.linalg.solve_triangular(rows.ldl[run, run], correction, upper=False, unitriangular=True)
        solved.append(solve(remaining[run] + correction))
        remaining[run] -= dequantize(solved[-1], torch.float32)
    return QuantizedWeight.join(solved).rows(rows.order.argsort())


YAQA = RowSolver("YAQA", solve_rows)
