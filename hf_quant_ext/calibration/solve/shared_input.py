"""Runs a recipe's solvers on the layers that read one input."""

import functools
import itertools
from typing import NamedTuple

import torch
from torch import Tensor

from hf_quant_kernels import QuantizedWeight, Scheme

from ...algorithms.recipe import InputStatistics, Recipe
from .sharing import by_rows

# No row counts for less than this share of the usual one.
_LEAST_COST = 0.02
# Theory asks for the root. A little less allows for the noise in costs that few tokens have measured.
_COST_POWER = 0.4


class Matrix(NamedTuple):
    weight: Tensor  # [N, K]
    scheme: Scheme
    dtype: torch.dtype
    absmax: float | None  # which siblings share
    outputs: InputStatistics | None  # for a row solver
    row_costs: Tensor | None  # [N]: the diagonal of such a Hessian, where there is no more


def solve_layers(recipe: Recipe, matrices: list[Matrix], panels: list[InputStatistics]) -> list[QuantizedWeight]:
    """`panels` has the statistics of each run of columns that is solved by itself."""
    return list(map(_unweighted, _solve(recipe, matrices, panels), matrices))


def _row_factors(matrix: Matrix) -> Tensor | None:
    """Rows that are coded together share their error, so a row that goes in larger comes out better."""
    costs = matrix.row_costs if matrix.outputs is None else matrix.outputs.hessian.diagonal()
    if costs is None or matrix.scheme.row_unit == 1 or not costs.any():
        return None
    return ((costs / costs[costs > 0].median()).clamp(max=1e4) + _LEAST_COST)[:, None] ** _COST_POWER


def _weighted(*matrices: Matrix) -> Tensor:
    """Their rows, one matrix after the other, each multiplied by its factor."""
    whole = torch.cat([matrix.weight for matrix in matrices])
    for rows, matrix in zip(whole.split([len(matrix.weight) for matrix in matrices]), matrices, strict=True):
        if (factors := _row_factors(matrix)) is not None:
            rows.mul_(factors)
    return whole


def _weighted_outputs(matrix: Matrix) -> InputStatistics:
    assert matrix.outputs is not None
    if (factors := _row_factors(matrix)) is None:
        return matrix.outputs
    return matrix.outputs._replace(hessian=(matrix.outputs.hessian / factors).div_(factors.T))


def _unweighted(weight: QuantizedWeight, matrix: Matrix) -> QuantizedWeight:
    factors = _row_factors(matrix)
    return weight if factors is None else weight.replace(scales=(weight.scales / factors).to(weight.scales.dtype))


def _solve(recipe: Recipe, matrices: list[Matrix], panels: list[InputStatistics]) -> list[QuantizedWeight]:
    solver, first = recipe.calibrated_solver, matrices[0]
    parts = [matrix.weight.tensor_split(len(panels), 1) for matrix in matrices]
    by_transform = {(matrix.scheme.rotation, matrix.scheme.is_trellis): matrix.scheme for matrix in matrices}
    prepared = {
        transform: [solver.prepare(panel, scheme, weights) for panel, *weights in zip(panels, *parts, strict=True)]
        for transform, scheme in by_transform.items()
    }

    def solve(like: Matrix, weight: Tensor) -> QuantizedWeight:
        own = prepared[like.scheme.rotation, like.scheme.is_trellis]
        return by_rows(weight, like.scheme, lambda x: solver.in_panels(x, like.scheme, like.dtype, own, like.absmax))

    if (row_solver := recipe.row_solver) and all(matrix.outputs is not None for matrix in matrices):
        return [
            row_solver.solve(
                _weighted(matrix), matrix.scheme, _weighted_outputs(matrix), functools.partial(solve, matrix)
            )
            for matrix in matrices
        ]
    if len({(matrix.scheme, matrix.dtype) for matrix in matrices}) > 1 or first.scheme.shared_rows != 1:
        return [solve(matrix, _weighted(matrix)) for matrix in matrices]
    # Rows are independent, so one pass serves all the layers.
    whole = solve(first, _weighted(*matrices))
    ends = itertools.accumulate((len(matrix.weight) for matrix in matrices), initial=0)
    return [whole.part(0, start, end).map(Tensor.clone) for start, end in itertools.pairwise(ends)]
