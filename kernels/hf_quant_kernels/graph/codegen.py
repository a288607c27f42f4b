"""Writes the Triton source of a fused kernel. A program computes a run of one row, and all that this depends on.

Each value is rounded to its own dtype on the way, so the results are those of torch's separate kernels.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch

from .lowering import WIDEST_ROW, Formula
from .nodes import Ref

_TILE = 512  # of a row that is not summed


class Section(NamedTuple):
    """Results of one shape, which the same programs store. `formulas` has those that they need, by buffer."""

    stored: list[Ref]
    formulas: dict[int, Formula]

    @property
    def width(self) -> int:
        return self.stored[0].shape[-1]

    @property
    def _summed_widths(self) -> list[int]:
        return [formula.reads[0].shape[-1] for formula in self.formulas.values() if formula.kind == "row_sum"]

    @property
    def block(self) -> int:
        return min(_power_of_two(self.width), WIDEST_ROW if self._summed_widths else _TILE)

    @property
    def widest(self) -> int:
        """The most values that a program holds at once."""
        return max([self.block, *map(_power_of_two, self._summed_widths)])

    @property
    def tiles(self) -> int:
        return -(-self.width // self.block)

    @property
    def programs(self) -> int:
        return self.stored[0].numel // self.width * self.tiles


class _Place(NamedTuple):
    """Expressions for a row, for columns in it, and for which of those exist."""

    row: str
    columns: str
    mask: str | None


def _power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()


def _type(dtype: torch.dtype) -> str:
    return str(dtype).replace("torch", "tl")


def _row_dimensions(out: Ref, read: Ref) -> list[tuple[int, int]]:
    """For each dimension of `out`'s rows, innermost first: its size and the read's stride. Neighbours may merge."""
    merged: list[tuple[int, int]] = []
    for _, size, stride in sorted(zip(out.strides[:-1], out.shape[:-1], read.strides[:-1], strict=True)):
        if size > 1 and merged and stride == merged[-1][0] * merged[-1][1]:
            merged[-1] = merged[-1][0] * size, merged[-1][1]
        elif size > 1:
            merged.append((size, stride))
    return merged


def stays_in_a_row(out: Ref, read: Ref, source: Ref) -> bool:
    """Whether each row of `out` reads from a single row of the `source`, so that it can compute those values itself."""
    width = source.shape[-1]
    reach = sum((size - 1) * (stride % width) for size, stride in _row_dimensions(out, read))
    last = read.offset % width + reach + (read.shape[-1] - 1) * read.strides[-1]
    return read.dtype == source.dtype and last < width


def _linear(terms: Sequence[tuple[str, int]], constant: int) -> str:
    parts = [name if factor == 1 else f"{name} * {factor}" for name, factor in terms if factor and name != "0"]
    return " + ".join(parts + [str(constant)] * bool(constant)) or "0"


class _Writer:
    def __init__(self, section: Section, prefix: str, inputs: dict[tuple[int, torch.dtype], str]) -> None:
        self.lines: list[str] = []
        self._section, self._prefix, self._inputs = section, prefix, inputs
        self._names: dict[str, str] = {}
        self._values: dict[tuple[int, _Place], str] = {}

    def name(self, expression: str) -> str:
        """Each distinct expression is computed once."""
        if expression.isalnum():
            return expression
        if expression not in self._names:
            self._names[expression] = f"{self._prefix}{len(self._names)}"
            self.lines.append(f"{self._names[expression]} = {expression}")
        return self._names[expression]

    def place(self, row: str, width: int, block: int, tile: str = "0") -> _Place:
        columns = self.name(_linear([(tile, block), (f"tl.arange(0, {block})", 1)], 0))
        return _Place(row, columns, self.name(f"{columns} < {width}") if width % block else None)

    def value(self, buffer: int, place: _Place) -> str:
        if (buffer, place) not in self._values:
            formula = self._section.formulas[buffer]
            value = self.name(self._computed(formula, place))
            if formula.out.dtype != torch.float32:
                value = self.name(f"{value}.to({_type(formula.out.dtype)}).to(tl.float32)")
            self._values[buffer, place] = value
        return self._values[buffer, place]

    def _computed(self, formula: Formula, place: _Place) -> str:
        out, reads = formula.out, formula.reads
        if formula.kind == "pointwise":
            return formula.expression.format(*(self._read(out, read, place) for read in reads))
        if formula.kind == "row_sum":
            width = reads[0].shape[-1]
            whole = self.place(place.row, width, _power_of_two(width))
            terms = f"tl.where({whole.columns} < {width}, {self._read(out, reads[0], whole)}, 0.0)"
            return formula.expression.format(f"tl.sum({terms}, 0)")
        value, start = "0.0", 0
        for read in reads:
            columns = self.name(f"{place.columns} + {-start}")
            inside = self.name(f"({columns} >= 0) & ({columns} < {read.shape[-1]})")
            part = self._read(out, read, _Place(place.row, columns, inside))
            value, start = self.name(f"tl.where({inside}, {part}, {value})"), start + read.shape[-1]
        return value

    def _indices(self, out: Ref, read: Ref, row: str) -> list[tuple[str, int]]:
        """The row's index along each dimension, with the read's stride."""
        dimensions, inner, indices = _row_dimensions(out, read), 1, []
        for at, (size, stride) in enumerate(dimensions, 1):
            if stride and row != "0":
                index = row if inner == 1 else f"{row} // {inner}"
                indices.append((self.name(index if at == len(dimensions) else f"{index} % {size}"), stride))
            inner *= size
        return indices

    def _read(self, out: Ref, read: Ref, place: _Place) -> str:
        indices = self._indices(out, read, place.row)
        along = place.columns, read.strides[-1] if read.shape[-1] > 1 else 0
        mask = place.mask if along[1] else None
        if source := self._section.formulas.get(read.buffer):
            width = source.out.shape[-1]
            row = _linear([(index, stride // width) for index, stride in indices], read.offset // width)
            columns = _linear([*((index, stride % width) for index, stride in indices), along], read.offset % width)
            return self.value(read.buffer, _Place(self.name(row), self.name(columns), mask))
        pointer = self._inputs.setdefault((read.buffer, read.dtype), f"in{len(self._inputs)}")
        masking = f", mask={mask}, other=0.0" if mask else ""
        return self.name(f"tl.load({pointer} + ({_linear([*indices, along], read.offset)}){masking}).to(tl.float32)")


def write(sections: Sequence[Section]) -> tuple[str, list[tuple[int, torch.dtype]]]:
    """The source of a function `fused`, and the buffers that it reads.

    It takes those, then each section's results, and then each section's first program.
    """
    inputs: dict[tuple[int, torch.dtype], str] = {}
    body, outputs = [], itertools.count()
    for at, section in enumerate(sections):
        writer = _Writer(section, f"s{at}v", inputs)
        program = writer.name(f"program - start{at}")
        row, tile = program, "0"
        if section.tiles > 1:
            row, tile = writer.name(f"{program} // {section.tiles}"), writer.name(f"{program} % {section.tiles}")
        place = writer.place(row, section.width, section.block, tile)
        values = [writer.value(ref.buffer, place) for ref in section.stored]  # all loads come before any store
        for value in values:
            target = f"out{next(outputs)} + {row} * {section.width} + {place.columns}"
            writer.lines.append(f"tl.store({target}, {value}, mask={place.mask})")
        body.append(f"if (program >= start{at}) & (program < start{at + 1}):")
        body += [f"    {line}" for line in writer.lines]
    starts = [f"start{at}" for at in range(len(sections) + 1)]
    parameters = [*inputs.values(), *(f"out{at}" for at in range(next(outputs))), *starts]
    lines = [f"def fused({', '.join(parameters)}):", "program = tl.program_id(0)", *body]
    return "\n    ".join(lines) + "\n", list(inputs)
