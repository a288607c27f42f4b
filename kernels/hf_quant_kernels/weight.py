"""The one weight type that passes between algorithms, checkpoint formats and kernels."""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, get_args

import torch
from torch import Tensor

from .numbers import NUMBER_FORMATS, NumberFormat
from .packing import pack, packed_length, unpack

ZeroPoint = Literal["none", "int", "float"]
ZERO_POINTS = get_args(ZeroPoint)
ACTIVATIONS: tuple[Literal["dynamic", "static"] | None, ...] = (None, "dynamic", "static")
FLOATS = (torch.float32, torch.float16, torch.bfloat16)
Shape = tuple[int, ...]
# The tensors that a `QuantizedWeight` may have, and the parameter that holds each in a module.
PARAMETERS = {
    "codes": "weight_packed",
    "scales": "weight_scale",
    "zeros": "weight_zero_point",
    "input_scale": "input_scale",
    "block_scales": "weight_block_scale",
    "order": "weight_order",
}


class Scheme(NamedTuple):
    """How a matrix is quantized: weight = (code - zero) * scale, with one scale and zero a group.

    On axis 1 a group is `group_size` neighbours in a row. On axis 0 it is `group_size` evenly spaced entries of
    a column, as in the hqq library. `group_size=None` is the whole row or column. With `zero_point="none"` the
    zero is 2 ** (bits - 1) and is not stored.

    `number` is a key of `NUMBER_FORMATS`. Only integers have a zero.
    `activations` rounds the inputs to the same format: "dynamic" with a scale for each token and group, "static" with
    a stored one. `shared_rows` rows have equal scales (None: all of them), which only a checkpoint stores once.

    The FP4 formats have two levels: a float scale for each row, times a one-byte block scale for each group. Our
    kernels run them weight-only, so their `activations` are for other readers. A `reordered` matrix holds its columns
    in another order than its inputs, as GPTQ's activation order needs.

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

    def __str__(self) -> str:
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
        shapes = {"codes": (*stack, rows, packed_length(columns, self.bits)), "scales": (*stack, height, width)}
        if self.zero_point != "none":
            shapes["zeros"] = (*stack, packed_length(height, self.bits) if self.zero_point == "int" else height, width)
        if self.activations == "static":
            shapes["input_scale"] = (*stack, 1)
        if self.has_block_scales:
            shapes |= {"block_scales": shapes["scales"], "scales": (*stack, rows, 1)}
        if self.reordered:
            shapes["order"] = (*stack, columns)
        return shapes

    def integer_dtype(self, field: str) -> torch.dtype | None:
        """None for a tensor that holds floats."""
        if field in ("codes", "order") or (field == "zeros" and self.zero_point == "int"):
            return torch.int32
        return torch.uint8 if field == "block_scales" else None


@dataclasses.dataclass(eq=False, kw_only=True)
class QuantizedWeight:
    """A packed [N, K] matrix, or a stack [E, N, K] of them.

    The layout is compressed-tensors' `pack-quantized`: codes are packed along K and integer zeros along N.
    Every kernel reads it as it is, so a layer holds one copy and saves without repacking.
    """

    codes: Tensor
    scales: Tensor
    zeros: Tensor | None = None
    input_scale: Tensor | None = None  # [1], or [E, 1], for static activations
    block_scales: Tensor | None = None
    order: Tensor | None = None  # [K], or [E, K]: the input that each column meets
    scheme: Scheme
    in_features: int

    @classmethod
    def from_codes(cls, codes: Tensor, scales: Tensor, zeros: Tensor | None, scheme: Scheme) -> "QuantizedWeight":
        """Pack plain codes [..., N, K], and zeros that are shaped like the scales."""
        if zeros is not None and scheme.zero_point == "float":
            zeros = zeros.to(scales.dtype)
        words, zeros = pack(codes.to(torch.uint8), scheme.bits), _stored_zeros(zeros, scheme)
        return cls(codes=words, scales=scales.contiguous(), zeros=zeros, scheme=scheme, in_features=codes.shape[-1])

    @classmethod
    def empty(cls, shape: Shape, scheme: Scheme, dtype: torch.dtype, device: Any = "meta") -> "QuantizedWeight":
        tensors = {
            field: torch.empty(size, dtype=scheme.integer_dtype(field) or dtype, device=device)
            for field, size in scheme.shapes(shape).items()
        }
        return cls(**tensors, scheme=scheme, in_features=shape[-1])

    @classmethod
    def stack(cls, weights: "list[QuantizedWeight]") -> "QuantizedWeight":
        parts = [weight.tensors() for weight in weights]
        return weights[0].replace(**{field: torch.stack([part[field] for part in parts]) for field in parts[0]})

    def tensors(self) -> dict[str, Tensor]:
        return {field: value for field, value in vars(self).items() if isinstance(value, Tensor)}

    def operands(self) -> tuple[Tensor, Tensor, Tensor | None]:
        """The three tensors that native kernels read. Block scales take the place of the zeros, which FP4 lacks."""
        return self.codes, self.scales, self.zeros if self.block_scales is None else self.block_scales

    def replace(self, **fields: Any) -> "QuantizedWeight":
        return QuantizedWeight(**vars(self) | fields)

    def map(self, change: Callable[[Tensor], Tensor]) -> "QuantizedWeight":
        return self.replace(**{field: change(tensor) for field, tensor in self.tensors().items()})

    @property
    def shape(self) -> Shape:
        return (*self.codes.shape[:-1], self.in_features)

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors().values())

    def expert(self, number: int) -> "QuantizedWeight":
        """One matrix of a stack, as a view."""
        return self.map(lambda tensor: tensor[number])

    def to(self, device: torch.device | str) -> "QuantizedWeight":
        return self.map(lambda tensor: tensor.to(device))

    def part(self, dim: int, start: int, end: int) -> "QuantizedWeight":
        """Rows (`dim=0`) or columns (`dim=1`) [start, end) of a matrix. The cut must not split a group."""
        group = self.scheme.group_size if dim == self.scheme.axis else 1
        if dim == 0 and self.scheme.axis == 0:
            raise ValueError(f"the rows of a {self.scheme} weight cannot be split")
        if group and (start % group or (end % group and end != self.shape[dim])):
            raise ValueError(f"columns {start} to {end} split a group of a {self.scheme} weight")
        if dim == 1 and self.order is not None:
            raise ValueError(f"the columns of a {self.scheme} weight cannot be split")
        groups = slice(start // group, -(-end // group)) if group else slice(None)
        at = (groups,) if dim == 0 else (slice(None), groups)
        if self.block_scales is None:
            zeros = None if self.zeros is None else _stored_zeros(self.plain_zeros()[at], self.scheme)
            part = self.replace(scales=self.scales[at].contiguous(), zeros=zeros)
        else:
            scales = self.scales[start:end] if dim == 0 else self.scales
            part = self.replace(scales=scales, block_scales=self.block_scales[at].contiguous())
        if dim == 0:
            return part.replace(codes=self.codes[start:end])
        return part.replace(codes=pack(self.plain_codes()[:, start:end], self.scheme.bits), in_features=end - start)

    def rows(self, chosen: Tensor) -> "QuantizedWeight":
        """The rows with these numbers, of a matrix whose groups lie along axis 1."""
        zeros = _stored_zeros(self.plain_zeros()[chosen], self.scheme)
        blocks = None if self.block_scales is None else self.block_scales[chosen]
        return self.replace(codes=self.codes[chosen], scales=self.scales[chosen], zeros=zeros, block_scales=blocks)

    @classmethod
    def join(cls, parts: "list[QuantizedWeight]") -> "QuantizedWeight":
        """Matrices of one axis-1 scheme, one under the other. A static input scale is the largest of theirs."""
        first = parts[0]
        if len(parts) == 1:
            return first
        static = [part.input_scale for part in parts if part.input_scale is not None]
        blocks = [part.block_scales for part in parts if part.block_scales is not None]
        orders = [part.order for part in parts if part.order is not None]
        if not all(torch.equal(order, orders[0]) for order in orders):
            raise ValueError("matrices that run as one have their columns in different orders")
        return first.replace(
            block_scales=torch.cat(blocks) if blocks else None,
            codes=torch.cat([part.codes for part in parts]),
            scales=torch.cat([part.scales for part in parts]),
            zeros=_stored_zeros(torch.cat([part.plain_zeros() for part in parts]), first.scheme),
            input_scale=torch.stack(static).amax(0) if static else None,
        )

    @classmethod
    def side_by_side(cls, parts: "list[QuantizedWeight]") -> "QuantizedWeight":
        """Matrices of one weight-only, axis-1 scheme, each of whole groups and whole words."""
        if len(parts) == 1:
            return parts[0]
        tensors = {field: torch.cat([part.tensors()[field] for part in parts], -1) for field in parts[0].tensors()}
        if parts[0].block_scales is not None:
            if not all(torch.equal(part.scales, parts[0].scales) for part in parts):
                raise ValueError("the parts of a row have different float scales")
            tensors["scales"] = parts[0].scales
        return parts[0].replace(**tensors, in_features=sum(part.in_features for part in parts))

    def plain_codes(self) -> Tensor:
        return unpack(self.codes, self.scheme.bits, self.in_features)

    def group_scales(self, rows: Tensor | slice = slice(None)) -> Tensor:
        """Each group's whole scale, in float32."""
        scales, block = self.scales[rows].float(), self.scheme.number_format.block_scale
        return scales if block is None or self.block_scales is None else scales * block.decode(self.block_scales[rows])

    def as_stored(self) -> "QuantizedWeight":
        """With its columns taken in the order in which they lie, as kernels take them."""
        return self if self.order is None else self.replace(order=None, scheme=self.scheme._replace(reordered=False))

    def plain_zeros(self) -> Tensor:
        """The zeros, shaped like the scales."""
        if self.zeros is None:
            return torch.full_like(self.scales, self.scheme.fixed_zero, dtype=torch.uint8)
        if self.scheme.zero_point == "float":
            return self.zeros
        return unpack(self.zeros.mT, self.scheme.bits, self.scales.shape[-2]).mT

    def check(self) -> None:
        """Raise unless the tensors are what the scheme says. Kernels index by the scheme alone."""
        self.scheme.check()
        if self.codes.dim() not in (2, 3):
            raise ValueError(f"cannot run {self.scheme} codes of shape {tuple(self.codes.shape)}")
        if not self.scales.is_floating_point():
            raise ValueError(f"scales must be floating point, not {self.scales.dtype}")
        found = {field: (tuple(t.shape), t.dtype, t.device) for field, t in self.tensors().items()}
        wanted = {}
        for field, shape in self.scheme.shapes(self.shape).items():
            dtype = self.scheme.integer_dtype(field) or self.scales.dtype
            if field == "input_scale" and self.input_scale is not None and self.input_scale.is_floating_point():
                dtype = self.input_scale.dtype
            wanted[field] = shape, dtype, self.codes.device
        if wrong := next((field for field in wanted | found if found.get(field) != wanted.get(field)), None):
            problem = f"needs {wrong} {wanted.get(wrong)}, not {found.get(wrong)}"
            raise ValueError(f"a {self.scheme} weight of shape {self.shape} {problem}")


def _stored_zeros(zeros: Tensor | None, scheme: Scheme) -> Tensor | None:
    """From zeros that are shaped like the scales."""
    if zeros is None or scheme.zero_point == "none":
        return None
    return (pack(zeros.to(torch.uint8).mT, scheme.bits).mT if scheme.zero_point == "int" else zeros).contiguous()
