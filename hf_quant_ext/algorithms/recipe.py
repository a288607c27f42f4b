"""A method is a recipe of algorithms. Its config returns one, and the engine runs whatever that holds."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hf_quant_kernels import QuantizedWeight, Scheme

from .activations import Sample
from .allocation import GRID_ERRORS


class InputStatistics(NamedTuple):
    hessian: Tensor  # [K, K]: the sum of x.T @ x
    tokens: int
    sample: Sample | None = None  # only for schemes that round activations, and never for experts


class Solver(NamedTuple):
    """Quantizes a matrix from its weights alone. It is given the scales' dtype, and perhaps an absmax to share."""

    name: str
    solve: Callable[[Tensor, Scheme, torch.dtype, float | None], QuantizedWeight]
    is_required: bool = False  # the user asked for this very solver, so calibration may not take its place


class CalibratedSolver(NamedTuple):
    """`prepare` runs once for each input and transform, and is shown the matrices that read it.

    `solve` takes matrices, each with such a result.
    """

    name: str
    prepare: Callable[[InputStatistics, Scheme, list[Tensor]], Any]
    solve: Callable[[list[Tensor], Scheme, torch.dtype, list[Any], float | None], list[QuantizedWeight]]
    # Takes the place of `in_panels`, where a row's panels have a scale in common.
    solve_panels: Callable[[Tensor, Scheme, torch.dtype, list[Any], float | None], QuantizedWeight] | None = None

    def in_panels(
        self, weight: Tensor, scheme: Scheme, dtype: torch.dtype, prepared: list[Any], absmax: float | None
    ) -> QuantizedWeight:
        """One matrix, whose columns are cut into a run for each of `prepared`."""
        if self.solve_panels is not None:
            return self.solve_panels(weight, scheme, dtype, prepared, absmax)
        parts = list(weight.tensor_split(len(prepared), 1))
        return QuantizedWeight.side_by_side(self.solve(parts, scheme, dtype, prepared, absmax))


class RowSolver(NamedTuple):
    """Uses the statistics of a matrix's outputs. It is given a function that quantizes any of the matrix's rows."""

    name: str
    solve: Callable[[Tensor, Scheme, InputStatistics, Callable[[Tensor], QuantizedWeight]], QuantizedWeight]


class Scaling(NamedTuple):
    """Finds channel scales [K] for the matrices that read one input. The engine folds them into the layer before."""

    name: str
    find: Callable[[list[Tensor], InputStatistics, Scheme, Tensor], Tensor]
    needs_sample: bool = False


class Recipe(NamedTuple):
    solver: Solver  # without data, and for what calibration does not reach
    calibrated_solver: CalibratedSolver
    scaling: Scaling | None = None
    target_bits: float | None = None  # widths are chosen by sensitivity, to this average
    force_static: bool = False  # no layer falls back to dynamic activations
    gains_from_text: bool = False  # enough to calibrate on the built-in text by default
    row_solver: RowSolver | None = None  # for effort="best"
    embedding_solver: Solver | None = None  # if not HQQ
    super_block: int | None = None  # so many columns' scales are found together, where that divides the width
    max_token_energy: float | None = None  # as a multiple of the median's; limits how little a huge token counts
    least_tokens: int = 0  # of the built-in text, where more than a narrow model's usual share pays
    width_errors: Mapping[int, float] = GRID_ERRORS  # the widths that `target_bits` chooses among
    sensitivity_passes: int = 16  # each on a short text
    input_blocks: tuple[int, ...] = ()  # the runtime may round inputs to 8 bits, in blocks of any of these sizes

    def algorithms(self, calibrated: bool) -> list[str]:
        """Their names, in the order in which they run."""
        if not calibrated:
            return [self.solver.name]
        widths = self.target_bits and "widths by Fisher information"
        return [name for name in (widths, self.scaling and self.scaling.name, self.calibrated_solver.name) if name]
