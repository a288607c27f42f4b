"""Sums what a layer receives into the statistics that solvers take. Every Hessian is summed here."""

import itertools
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from ...algorithms import regression
from ...algorithms.activations import Sample
from ...algorithms.recipe import InputStatistics
from ...utils import workspace

_EXTREME_ROWS = 4
# Every token attends to a sink, so an error there spreads. The first token counts as this share of its whole sequence,
# and so do the later sinks together.
_SINK_SHARE = 0.125
_SINK_ENERGY = 100.0  # over the median token's
_TILE = 256
# How far a Hessian is shrunk toward the identity: this share of its median diagonal, times its width over its tokens.
_SHRINKAGE = 3.0


def _or_zeros(summed: Tensor | None, shape: tuple[int, ...], device: torch.device) -> Tensor:
    """A rank may have had no token."""
    return torch.zeros(shape, dtype=torch.float32, device=device) if summed is None else summed


class HessianSum:
    def __init__(self, rows: Tensor | None = None) -> None:
        self._lower: Tensor | None = None  # only that triangle is summed, which is half the work
        self.tokens = 0
        if rows is not None:
            self.add(rows)

    def add(self, rows: Tensor) -> None:
        """Adds rows.T @ rows, for `rows` [T, K]."""
        if self._lower is None:
            self._lower = rows.new_zeros(rows.shape[1], rows.shape[1])
        for start in range(0, rows.shape[1], _TILE):
            end = start + _TILE
            self._lower[start:end, :end].addmm_(rows[:, start:end].T, rows[:, :end])
        self.tokens += len(rows)

    def add_other_ranks(self, width: int, device: torch.device) -> None:
        ranks = workspace.ranks()
        self.tokens = sum(ranks.gather(self.tokens))
        if self.tokens:
            self._lower = ranks.add_up(_or_zeros(self._lower, (width, width), device))

    @property
    def is_finite(self) -> bool:
        return self._lower is not None and bool(self._lower.diagonal().isfinite().all())

    def total(self) -> InputStatistics:
        if (hessian := self._lower) is None or not self.is_finite:
            raise ValueError("its calibration inputs hold NaN or infinite values; try dtype=torch.bfloat16 or float32")
        for start in range(_TILE, len(hessian), _TILE):
            hessian[:start, start : start + _TILE] = hessian[start : start + _TILE, :start].T
        return InputStatistics(hessian, self.tokens)


def shrunk(statistics: InputStatistics, more: float = 0.0) -> InputStatistics:
    """In place. A correlation that few tokens show is mostly chance, and would hurt other text."""
    diagonal = statistics.hessian.diagonal()
    if len(live := diagonal[diagonal > 0]):
        diagonal.add_(live.median() * (more + _SHRINKAGE * len(diagonal) / statistics.tokens))
    return statistics


def real_rows(x: Tensor, mask: Tensor | None) -> Tensor:
    """`x` [..., K] as [T, K], without padding."""
    rows = x.reshape(-1, x.shape[-1])
    padded = mask is not None and x.shape[:-1] in (mask.shape, (mask.numel(),))
    return rows[mask.flatten().to(x.device)] if padded and mask is not None else rows


def sink_weights(x: Tensor, mask: Tensor | None, hidden: Tensor) -> Tensor:
    """Factors [..., 1] for the rows of `x` [..., K]. They are 1 but for attention's sinks.

    One is each sequence's first token. Others may follow, and are huge in the block's input, `hidden`.
    """
    if x.dim() != 3:
        return torch.ones_like(x[..., :1])
    is_real = torch.ones_like(x[..., 0], dtype=torch.bool)
    if mask is not None and mask.shape == is_real.shape:
        is_real = mask.to(is_real)
    is_first = is_real & (is_real.cumsum(1) == 1)
    shares = is_first.to(x.dtype)
    if hidden.is_floating_point() and hidden.shape[:-1] == is_real.shape:
        energy = hidden.to(x.device).float().square().mean(-1).masked_fill(~is_real, torch.nan)
        is_later = (energy > _SINK_ENERGY * energy[is_real].median()) & ~is_first
        shares += is_later / is_later.sum(1, keepdim=True).clamp(min=1)
    return (1 + _SINK_SHARE * x.shape[1] * shares[..., None]).sqrt()


class Tokens(NamedTuple):
    """What one batch gives a layer, without padding."""

    inputs: Tensor  # [T, K]
    weights: Tensor  # [T, 1]: the factor by which each token's error counts
    errors: Tensor | None  # [T, N]: what the layer should add to its output, to compensate for earlier layers


class InputSums:
    """Of one input, over all batches and ranks."""

    def __init__(self, panels: int = 1, keeps_rows: bool = False, sample_rows: int = 0) -> None:
        """
        Args:
            panels: The columns are cut into this many runs, each with a Hessian of its own.
            keeps_rows: Error compensation works from the tokens and not their sums, which is cheaper for few tokens.
            sample_rows: So many rows of each batch are kept, for a scheme that rounds activations.
        """
        self._panels = [HessianSum() for _ in range(panels)]
        self._keeps_rows, self._sample_rows = keeps_rows or panels > 1, sample_rows
        self._kept: list[tuple[Tensor, Tensor]] = []
        self._products: Tensor | None = None
        self._samples: list[Sample] = []

    def add(self, tokens: Tokens) -> None:
        weighted = tokens.inputs * tokens.weights
        for panel, columns in zip(self._panels, weighted.tensor_split(len(self._panels), 1), strict=True):
            panel.add(columns)
        if tokens.errors is not None and self._keeps_rows:
            self._kept.append((weighted, tokens.errors * tokens.weights))
        elif tokens.errors is not None:
            products = weighted.T @ (tokens.errors * tokens.weights)
            self._products = products if self._products is None else self._products.add_(products)
        if self._sample_rows:
            self._samples.append(_sample_of(tokens.inputs, self._sample_rows))

    def finish(self, weight: Tensor) -> list[InputStatistics]:
        """Each panel's statistics, or none if no token came. The layer's `weight` [N, K] is corrected in place."""
        ranks, device = workspace.ranks(), weight.device
        for panel, columns in zip(self._panels, weight.tensor_split(len(self._panels), 1), strict=True):
            panel.add_other_ranks(columns.shape[1], device)
        if not self._panels[0].tokens:
            return []
        own = self._kept, list(map(tuple, self._samples)), self._products is not None
        kept, samples, have_products = zip(*ranks.gather(own, device), strict=True)
        sample = Sample(*_joined(samples)) if any(samples) else None
        totals = [panel.total()._replace(sample=sample) for panel in self._panels]
        rows = ranks.share(len(weight))
        if any(kept):
            inputs, errors = _joined(kept)
            correction = regression.correction(inputs, errors[:, rows])
        elif any(have_products):
            products = ranks.add_up(_or_zeros(self._products, weight.T.shape, device))
            correction = regression.correction_from_sums(totals[0].hessian, products[:, rows], totals[0].tokens)
        else:
            return totals
        weight += torch.cat(ranks.gather(correction, device))
        return totals


def _joined(by_rank: Iterable[list[tuple[Tensor, ...]]]) -> list[Tensor]:
    """Each place of the tuples, over all ranks and batches."""
    return list(map(torch.cat, zip(*itertools.chain(*by_rank), strict=True)))


def _sample_of(x: Tensor, count: int) -> Sample:
    """The rows of `x` [T, K] that have the largest values, and `count` evenly spaced ones."""
    extreme = x.abs().amax(1).topk(min(_EXTREME_ROWS, len(x))).indices
    spaced = torch.linspace(0, len(x) - 1, min(count, len(x)) + 2)[1:-1].long().to(x.device)
    counts = torch.cat([x.new_ones(len(extreme)), x.new_full(spaced.shape, len(x) / len(spaced))])
    return Sample(x[torch.cat([extreme, spaced])], counts)
