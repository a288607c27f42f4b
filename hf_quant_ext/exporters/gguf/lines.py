"""Finds, from values alone, which rows or columns of a model's weights a matrix was made of.

A line is a row or a column. Its first signs survive rounding and any positive factor, so they are the key that it is
looked up by. Its values then confirm the match.
"""

import functools
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy
import torch
from torch import Tensor

from ...algorithms.ggml_types import SMALLEST_HALF
from ...nn import expanded

# A shorter line has too few signs to be told from the others.
SHORTEST = 32
_SIGNS = 64
_SLAB = 1 << 21  # values that are compared at once
# A line's distance from its source, as a share of its norm: twice the worst of bfloat16's rounding.
_TOLERANCE = 2.0**-7
# A converter may scale a few runs of rows. A factor for each row is some training's work.
_MOST_RUNS = 8


class Source(NamedTuple):
    """One matrix of the model, read along one axis."""

    name: str
    matrix: int  # its place in a stack of experts
    by_columns: bool


class Run(NamedTuple):
    """The lines of a tensor that come from one source."""

    source: Source
    places: Tensor  # in the tensor, counted through its stack
    lines: Tensor  # in the source
    factors: Tensor


class Match(NamedTuple):
    by_columns: bool  # the tensor's lines are its columns
    runs: list[Run]
    padding: int  # lines of zeros, which have no source


def _keys(lines: Tensor) -> Tensor:
    signs = numpy.zeros((len(lines), _SIGNS), bool)
    signs[:, : lines.shape[1]] = lines[:, :_SIGNS].signbit().numpy()
    return torch.from_numpy(numpy.packbits(signs, axis=1).view(numpy.int64)[:, 0]) ^ lines.shape[1] << 32


def _is_filled(lines: Tensor) -> Tensor:
    """Whether each has any value but zero. Its first few nearly always tell."""
    filled = lines[:, :_SIGNS].any(1)
    filled[~filled] = lines[~filled].any(1)
    return filled


def _factors(found: Tensor, wanted: Tensor) -> Tensor:
    """What each line of the model's, `found`, is multiplied by to give its line of `wanted`. NaN if nothing does."""
    if found.shape != wanted.shape:
        return torch.full((len(found),), torch.nan)
    if torch.equal(found.to(wanted.dtype), wanted):
        return torch.ones(len(found))
    found, wanted = found.float(), wanted.float()
    allowed = _TOLERANCE * wanted.norm(dim=1) + SMALLEST_HALF * wanted.shape[1] ** 0.5
    fitted = (found * wanted).sum(1) / found.square().sum(1)
    is_multiple = ((wanted - found * fitted[:, None]).norm(dim=1) <= allowed) & (fitted > 0)
    return torch.where((wanted - found).norm(dim=1) <= allowed, 1, torch.where(is_multiple, fitted, torch.nan))


def _ranks(keys: Tensor) -> Tensor:
    """How many equal keys come before each."""
    ordered, order = keys.sort(stable=True)
    return torch.empty_like(order).index_copy_(0, order, torch.arange(len(keys)) - torch.searchsorted(ordered, ordered))


class LineIndex:
    """It holds 20 bytes for each line, and reads the weights from where they are mapped."""

    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        """Each of `weights` is [N, K] or [E, N, K]."""
        self._weights, self._sources, keys = weights, [], [torch.empty(0, dtype=torch.int64)]
        self._matrix = functools.lru_cache(1)(self._read)
        for name, weight in weights.items():
            for number in range(weight.shape[0] if weight.dim() == 3 else 1):
                for source in (Source(name, number, False), Source(name, number, True)):
                    if (lines := self._lines(source)).shape[1] >= SHORTEST:
                        self._sources.append(source)
                        keys.append(_keys(lines))
        self._starts = torch.tensor(list(map(len, keys))).cumsum(0)
        self._keys, self._numbers = torch.cat(keys).sort(stable=True)
        # Equal lines are handed out in turn, so that a block that was copied gets its own codes.
        self._taken = torch.zeros(len(self._keys) + 1, dtype=torch.int32)

    def _read(self, name: str, number: int) -> Tensor:
        weight = self._weights[name]
        return expanded(weight[number] if weight.dim() == 3 else weight, torch.device("cpu"))

    def _lines(self, source: Source) -> Tensor:
        matrix = self._matrix(source.name, source.matrix)
        return matrix.T if source.by_columns else matrix

    def filled_lines(self, source: Source) -> Tensor:
        """Those that float16 does not round to zeros, as it does the rows of a dead expert."""
        lines = self._lines(source)
        return torch.maximum(lines.amax(1), -lines.amin(1)) >= SMALLEST_HALF

    def _by_source(self, numbers: Tensor) -> Iterator[tuple[Source, Tensor, Tensor]]:
        """For lines of the model: each of their sources, where in `numbers` its lines are, and which of its own."""
        owners, order = (torch.searchsorted(self._starts, numbers, right=True) - 1).sort(stable=True)
        owners, counts = owners.unique_consecutive(return_counts=True)
        for owner, places in zip(owners.tolist(), order.split(counts.tolist()), strict=True):
            yield self._sources[owner], places, numbers[places] - self._starts[owner]

    def _compare(self, stack: Tensor, places: Tensor, numbers: Tensor) -> Tensor:
        factors, step = torch.empty(len(places)), max(1, _SLAB // stack.shape[2])
        for source, at, lines in self._by_source(numbers):
            for slab, own in zip(at.split(step), lines.split(step), strict=True):
                wanted = stack[places[slab] // stack.shape[1], places[slab] % stack.shape[1]]
                factors[slab] = _factors(self._lines(source)[own], wanted)
        return factors

    def _match_lines(self, stack: Tensor, by_columns: bool) -> Match | None:
        keys = torch.cat([_keys(lines) for lines in stack])
        first = torch.searchsorted(self._keys, keys)
        counts = torch.searchsorted(self._keys, keys, right=True) - first
        turns, numbers = self._taken[first] + _ranks(keys), torch.full_like(keys, -1)
        factors, pending, tries = torch.ones(len(keys)), torch.cat(list(map(_is_filled, stack))).nonzero()[:, 0], 0
        while len(pending):
            if counts[pending].min() <= tries:
                return None
            tried = self._numbers[first[pending] + (turns[pending] + tries) % counts[pending]]
            found = self._compare(stack, pending, tried)
            fits = found.isfinite()
            numbers[pending[fits]], factors[pending[fits]] = tried[fits], found[fits]
            pending, tries = pending[~fits], tries + 1
        places = (numbers >= 0).nonzero()[:, 0]
        steps = factors.log().view(len(stack), -1).diff().abs() > _TOLERANCE
        if not len(places) or steps.sum(1).max() > _MOST_RUNS:
            return None
        self._taken.index_add_(0, first[places], torch.ones(len(places), dtype=torch.int32))
        runs = [Run(x, places[at], lines, factors[places[at]]) for x, at, lines in self._by_source(numbers[places])]
        return Match(by_columns, runs, len(keys) - len(places))

    def match(self, values: Tensor) -> Match | None:
        """For a tensor [..., N, K]: by its rows, or else by its columns. None if any line has no source."""
        stack = values.view(-1, *values.shape[-2:])
        for lines, by_columns in ((stack, False), (stack.mT, True)):
            if lines.shape[2] >= SHORTEST and (found := self._match_lines(lines, by_columns)):
                return found
        return None
