"""Scales and rotates a matrix until it looks like Gaussian noise, and codes that on a trellis with GPTQ's feedback."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from hf_quant_kernels import QuantizedWeight, Scheme, trellis
from hf_quant_kernels.tile_sweep import round_tiles
from hf_quant_kernels.transforms import rotate
from hf_quant_kernels.trellis import TILE

from .factors import HessianFactor, factor_guessed, factor_rotated
from .gptq import GPTQ, stacked
from .importance import column_importance
from .range_search import smallest_scale
from .recipe import CalibratedSolver, InputStatistics, Solver
from .solve import HQQ, LARGE_CHUNK, check_finite, chunks

# The codebook's spread over that of the values, by bits. More bits can afford to reach further into the tails.
_GAINS = {2: 1.04, 3: 1.1, 4: 1.15}
# The squared error that is left of Gaussian noise, as a share of its variance.
TRELLIS_ERRORS = {2: 0.075, 3: 0.019, 4: 0.005}
# The nearest codes are smaller than their values, by about that share. At 2 bits, that adds up over a model's layers.
_STRETCHES = {2: 1.03, 3: 1.0, 4: 1.0}
# A column is divided by the root of its weights' size, and multiplied by its inputs' energy to this power.
_INPUT_POWER = 0.15
# A row is divided by its size to this power. At 1 all rows have the same relative error, and at 0 the same error.
_ROW_POWER = 0.5
# Column scales stay within this factor of 1, which keeps the scaled inputs inside float16.
_LIMIT = 64.0
# So many rows are rotated at a time, which spares several copies of the matrix.
_BAND = 16 * TILE


class Columns(NamedTuple):
    """Of one input, or one panel of it. Layers that read the same input share this, and so transform it once."""

    scales: Tensor  # [K]
    factor: HessianFactor  # in the rotated coordinates


def _signs(count: int, seed: int, device: torch.device) -> Tensor:
    """They keep a matrix with a pattern, such as a diagonal, from rotating into a few huge values."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(2, (count,), generator=generator, device="cpu").to(device) * 2.0 - 1


def _sizes(values: Tensor, dim: int) -> Tensor:
    """The root mean square, in a way that neither tiny nor huge weights take out of float32."""
    peak = values.abs().amax(dim, keepdim=True).clamp(min=1e-37)
    return (values / peak).square_().mean(dim, keepdim=True).sqrt_() * peak


def _relative(values: Tensor) -> Tensor:
    """To the median of those that are not zero."""
    live = values[values > 0]
    return values / live.median() if len(live) else torch.ones_like(values)


def _column_scales(weights: list[Tensor], energies: Tensor) -> Tensor:
    shares = torch.zeros_like(energies)
    for rows in (part.float() for weight in weights for part in chunks(weight)):
        shares += (rows / _sizes(rows, 1).clamp(min=1e-37)).square_().sum(0)
    scales = _relative(shares) ** 0.25 / _relative(energies).clamp(min=0.05) ** _INPUT_POWER
    # Both 16-bit dtypes then hold them exactly.
    return scales.clamp(1 / _LIMIT, _LIMIT).bfloat16().float() * _signs(len(scales), 0, scales.device)


def _row_scales(weight: Tensor, column_scales: Tensor, dtype: torch.dtype) -> Tensor:
    """[N, 1]. A row of zeros has a scale of zero."""
    sizes = torch.cat([_sizes(rows.float() / column_scales, 1) for rows in chunks(weight)])
    scales = sizes * _relative(sizes).clamp(min=1e-12) ** (_ROW_POWER - 1)
    return (scales.clamp(max=torch.finfo(dtype).max) * _signs(len(weight), 1, weight.device)[:, None]).to(dtype)


def _rotated(weight: Tensor, row_scales: Tensor, column_scales: Tensor) -> Tensor:
    """The values to code, as [K, N]."""
    values = (weight.float() / column_scales).div_(torch.where(row_scales == 0, torch.inf, row_scales.float()))
    return rotate(rotate(values, TILE).T, TILE)


def _code(columns: Tensor, factors: list[HessianFactor], bits: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The words [E, N / TILE, K / TILE, ...] and the scales of the tiles of E matrices, which come as [E, K, N].

    Their columns are in the factors' order, and so are the results. A column that is done holds its error.
    """
    unit = _GAINS[bits] / float(trellis.codebook(bits).square().mean().sqrt())
    ldl = stacked([factor.ldl for factor in factors])
    words, scales = [], []
    for first in range(0, columns.shape[1], TILE):
        block = slice(first, first + TILE)
        if ldl.shape[2] == TILE:  # only its diagonal blocks
            targets, within = columns[:, block].clone(), ldl[:, block]
        else:
            targets = torch.baddbmm(columns[:, block], ldl[:, block, :first], columns[:, :first])
            within = ldl[:, block, block]
        # Taken only now, since the feedback has made the values larger.
        sizes = targets.unflatten(2, (-1, TILE)).square().mean((1, 3)).sqrt_()
        scales.append((sizes * unit).clamp_(min=smallest_scale(dtype)).to(dtype))
        words.append(round_tiles(targets, columns[:, block], within, scales[-1].float(), bits))
    return torch.stack(words, 2), torch.stack(scales, 2)


@torch.no_grad()
def _solve_panels(
    matrices: list[Tensor], scheme: Scheme, dtype: torch.dtype, inputs: list[list[Columns]]
) -> list[QuantizedWeight]:
    """Matrices of one shape, each with the `Columns` of each of its panels. All the panels are coded in one pass."""
    column_scales = [torch.cat([panel.scales for panel in panels]) for panels in inputs]
    factors = [panel.factor for panels in inputs for panel in panels]
    (rows, width), count = matrices[0].shape, len(inputs[0])
    columns = column_scales[0].new_empty(len(matrices) * count, width // count, rows)
    row_scales = []
    for matrix, scales, panels, own in zip(matrices, column_scales, inputs, columns.view(-1, width, rows), strict=True):
        check_finite(matrix)
        row_scales.append(_row_scales(matrix, scales, dtype))
        order = torch.cat([panel.factor.order + number * width // count for number, panel in enumerate(panels)])
        for start in range(0, rows, _BAND):
            band = slice(start, start + _BAND)
            own[:, band] = _rotated(matrix[band], row_scales[-1][band], scales)[order]
    columns *= _STRETCHES[scheme.bits]
    words, tile_scales = _code(columns, factors, scheme.bits, dtype)
    for own_words, own_scales, factor in zip(words, tile_scales, factors, strict=True):
        places = (factor.order[::TILE] // TILE).argsort()
        own_words[:], own_scales[:] = own_words[:, places], own_scales[:, places]
    return [
        QuantizedWeight(
            codes=trellis.codes_of(torch.cat(own_words.unbind(), 1)),
            scales=row_scales[number],
            tile_scales=torch.cat(own_scales.unbind(), 1),
            column_scales=column_scales[number].to(dtype),
            scheme=scheme,
            in_features=width,
        )
        for number, (own_words, own_scales) in enumerate(zip(words.split(count), tile_scales.split(count), strict=True))
    ]


def solve(weight: Tensor, scheme: Scheme, dtype: torch.dtype, absmax: float | None = None) -> QuantizedWeight:
    """Without data, the inputs' energies are guessed. Here and below, other schemes go to HQQ or GPTQ."""
    if not scheme.is_trellis:
        return HQQ.solve(weight, scheme, dtype, absmax)
    check_finite(weight)
    energies = column_importance(weight)
    scales = _column_scales([weight], energies)
    columns = Columns(scales, factor_guessed(energies * scales.square(), TILE))
    parts = weight.split(max(1, LARGE_CHUNK // weight.shape[1] // TILE) * TILE)
    return QuantizedWeight.join([_solve_panels([rows], scheme, dtype, [[columns]])[0] for rows in parts])


def _prepare(inputs: InputStatistics, scheme: Scheme, weights: list[Tensor]) -> Columns | HessianFactor:
    if not scheme.is_trellis:
        return GPTQ.prepare(inputs, scheme, weights)
    scales = _column_scales(weights, inputs.hessian.diagonal())
    return Columns(scales, factor_rotated(inputs, TILE, scales, run=TILE))


def _solve_each(
    weights: list[Tensor], scheme: Scheme, dtype: torch.dtype, prepared: list[Any], absmax: float | None
) -> list[QuantizedWeight]:
    if not scheme.is_trellis:
        return GPTQ.solve(weights, scheme, dtype, prepared, absmax)
    return _solve_panels(weights, scheme, dtype, [[columns] for columns in prepared])


def _solve_in_panels(
    weight: Tensor, scheme: Scheme, dtype: torch.dtype, prepared: list[Any], absmax: float | None
) -> QuantizedWeight:
    if not scheme.is_trellis:
        return GPTQ.in_panels(weight, scheme, dtype, prepared, absmax)
    return _solve_panels([weight], scheme, dtype, [prepared])[0]


TRELLIS = Solver("trellis coding", solve)
TRELLIS_GPTQ = CalibratedSolver("trellis coding with GPTQ's feedback", _prepare, _solve_each, _solve_in_panels)
