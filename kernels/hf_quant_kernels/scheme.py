"""How a matrix is quantized, and so which tensors it has."""

import math
from typing import Literal, NamedTuple, get_args

import torch

from .numbers import NUMBER_FORMATS, NumberFormat
from .packing import packed_length
from .trellis import TILE

ZeroPoint = Literal["none", "int", "float"]
ZERO_POINTS = get_args(ZeroPoint)
ACTIVATIONS: tuple[Literal["dynamic", "static"] | None, ...] = (None, "dynamic", "static")
ROTATIONS = tuple(1 << power for power in range(1, 15))
Shape = tuple[int, ...]


class Scheme(NamedTuple):
    """How a matrix is quantized: weight = (code - zero) * scale, with one scale and zero a group.

    On axis 1 a group is `group_size` neighbours in a row. On axis 0 it is `group_size` evenly spaced entries of
    a column, as in the hqq library. `group_size=None` is the whole row or column. With `zero_point="none"` the
    zero is 2 ** (bits - 1) and is not stored.

    `number` is a key of `NUMBER_FORMATS`. Only integers have a zero.
    `activations` rounds the inputs to the same format: "dynamic" with a scale for each token and group, "static" with
    a stored one. `shared_rows` rows have equal scales (None: all of them), which only a checkpoint stores once.

    The FP4 formats have two levels: a float scale for each row, times a one-byte block scale for each group. Our
    kernels run them weight-only, so their `activations` are for other readers.

    A layer may transform its inputs first (transforms.py). A `reordered` matrix holds its columns in another order than
    its inputs, as GPTQ's activation order needs. With a `rotation`, each so many inputs get a Hadamard transform.
    A trellis has a scale for each column before that, one for each tile, and one for each row after a like rotation of
    its outputs.

    Checkpoints store these fields by name.
    """

    bits: int
    group_size: int | None
    axis: int = 1
    zero_point: ZeroPoint = "int"
    number: str = "int"
    activations: Literal["dynamic", "static"] | None = None
    shared_rows: int | None = 1
    reordered: bool = False
    rotation: int | None = None

    @property
    def number_format(self) -> NumberFormat:
        return NUMBER_FORMATS[self.number]

    @property
    def is_integer(self) -> bool:
        return self.number_format.is_integer

    @property
    def is_weight_only_integer(self) -> bool:
        return self.is_integer and not self.activations

    @property
    def has_block_scales(self) -> bool:
        return self.number_format.block_scale is not None

    @property
    def has_short_groups(self) -> bool:
        return self.number_format.has_short_groups

    @property
    def is_trellis(self) -> bool:
        return self.number_format.is_trellis

    @property
    def transforms_inputs(self) -> bool:
        return self.reordered or self.rotation is not None

    @property
    def has_own_transform(self) -> bool:
        """Whether that takes a tensor, in which each matrix may differ."""
        return self.reordered or self.is_trellis

    @property
    def row_unit(self) -> int:
        """So many neighbouring rows are coded together."""
        return TILE if self.is_trellis else 1

    def column_unit(self, width: int) -> int:
        """So many neighbouring columns share a scale or a rotation, and must be solved together."""
        return TILE if self.is_trellis else math.lcm(self.group_size or width, self.rotation or 1)

    @property
    def rounds_inputs(self) -> bool:
        """On our own kernels."""
        return self.activations is not None and not self.has_block_scales

    @property
    def qmax(self) -> int:
        """The largest code."""
        return (1 << self.bits) - 1

    @property
    def fixed_zero(self) -> int:
        """The zero where none is stored."""
        return 1 << (self.bits - 1) if self.is_integer else 0

    def check(self) -> None:
        allowed = {"axis": (0, 1), "zero_point": ZERO_POINTS, "number": (*NUMBER_FORMATS,), "activations": ACTIVATIONS}
        for name, choices in allowed.items():
            if getattr(self, name) not in choices:
                raise ValueError(f"{name} is {getattr(self, name)!r}, not one of {choices}")
        if self.bits not in self.number_format.widths or (self.rounds_inputs and self.bits != 8):
            raise ValueError(f"{self} cannot have codes of {self.bits} bits")
        if not self.is_weight_only_integer and (self.axis, self.zero_point) != (1, "none"):
            raise ValueError(f"{self} needs symmetric codes on axis 1")
        if self.activations and self.is_integer and self.group_size:
            raise ValueError(f"{self} needs one scale a row")
        if (block := self.number_format.block_scale) and self.group_size != block.group_size:
            raise ValueError(f"{self.number} needs groups of {block.group_size}")
        if self.reordered and not (self.is_weight_only_integer and self.axis == 1):
            raise ValueError(f"{self} needs weight-only integers on axis 1")
        if self.rotation is not None and (self.rotation not in ROTATIONS or self.reordered):
            raise ValueError(f"a rotation is a power of two up to {ROTATIONS[-1]}, with no activation order: {self}")
        if self.is_trellis and self != trellis_scheme(self.bits):
            raise ValueError(f"a trellis has no groups, rounds no inputs, and has a rotation of {TILE}")

    def __str__(self) -> str:
        if self.is_trellis:
            return f"{self.bits}-bit trellis"
        parts = [f"{self.bits}-bit" if self.is_integer else self.number]
        if self.shared_rows == 1 or self.has_block_scales:
            parts.append(f"group {self.group_size}" if self.group_size else "per channel")
        else:
            parts.append(f"blocks of {self.shared_rows}x{self.group_size}" if self.shared_rows else "per tensor")
        if self.activations:
            parts.append(f"{self.activations} activations")
        elif self.is_integer:
            parts.append("symmetric" if self.zero_point == "none" else f"{self.zero_point} zeros")
        if self.reordered:
            parts.append("activation order")
        if self.rotation is not None:
            parts.append(f"rotated by {self.rotation}")
        return ", ".join(parts) + (", axis 0" if self.axis == 0 else "")

    def grid(self, rows: int, columns: int) -> tuple[int, int]:
        """The shape of the scales of a [rows, columns] matrix."""
        length = columns if self.axis == 1 else rows
        groups, rest = divmod(length, self.group_size or length)
        if rest and not self.has_short_groups:
            raise ValueError(f"group size {self.group_size} does not divide the width {length}")
        groups += rest > 0
        return (rows, groups) if self.axis == 1 else (groups, columns)

    def shapes(self, shape: Shape) -> dict[str, Shape]:
        """The tensors that a weight of `shape` has, by field name."""
        *stack, rows, columns = shape
        height, width = self.grid(rows, columns)
        if columns % (self.rotation or 1) or rows % self.row_unit:
            raise ValueError(f"blocks of {self.rotation} do not divide a matrix of {rows}x{columns}")
        shapes = {"codes": (*stack, rows, packed_length(columns, self.bits)), "scales": (*stack, height, width)}
        if self.zero_point != "none":
            shapes["zeros"] = (*stack, packed_length(height, self.bits) if self.zero_point == "int" else height, width)
        if self.activations == "static":
            shapes["input_scale"] = (*stack, 1)
        if self.has_block_scales:
            shapes |= {"block_scales": shapes["scales"], "scales": (*stack, rows, 1)}
        if self.reordered:
            shapes["order"] = (*stack, columns)
        if self.is_trellis:
            shapes |= {"tile_scales": (*stack, rows // TILE, columns // TILE), "column_scales": (*stack, columns)}
        return shapes

    def integer_dtype(self, field: str) -> torch.dtype | None:
        """None for a tensor that holds floats."""
        if field in ("codes", "order") or (field == "zeros" and self.zero_point == "int"):
            return torch.int32
        return torch.uint8 if field == "block_scales" else None


def trellis_scheme(bits: int) -> Scheme:
    return Scheme(bits, None, 1, "none", "trellis", rotation=TILE)
