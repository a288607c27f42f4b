"""The one weight type that passes between algorithms, checkpoint formats and kernels."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from .packing import pack, packed_length, unpack

ZeroPoint = Literal["int", "float", "none"]
Shape = tuple[int, ...]


class Scheme(NamedTuple):
    """How a matrix is quantized: weight = (code - zero) * scale, with one scale and zero a group.

    On axis 1 a group is `group_size` neighbours in a row. On axis 0 it is `group_size` evenly spaced entries of
    a column, as in the hqq library. `group_size=None` is the whole row or column. With `zero_point="none"` the
    zero is 2 ** (bits - 1) and is not stored.

    With `number="fp8"` a code is a float8 e4m3 value, and a row's last group may be short. `activations` rounds
    the inputs to the same kind of number: "dynamic" with a scale for each token and group, "static" with a stored
    one. `shared_rows` rows have equal scales (None: all of them), which only a checkpoint stores once.
    """

    bits: int
    group_size: int | None
    axis: int = 1
    zero_point: ZeroPoint = "int"
    number: Literal["int", "fp8"] = "int"
    activations: Literal["dynamic", "static"] | None = None
    shared_rows: int | None = 1

    def __str__(self) -> str:
        parts = ["fp8" if self.number == "fp8" else f"{self.bits}-bit"]
        if self.shared_rows == 1:
            parts.append(f"group {self.group_size}" if self.group_size else "per channel")
        else:
            parts.append(f"blocks of {self.shared_rows}x{self.group_size}" if self.shared_rows else "per tensor")
        if self.activations:
            parts.append(f"{self.activations} activations")
        elif self.number == "int":
            parts.append("symmetric" if self.zero_point == "none" else f"{self.zero_point} zeros")
        return ", ".join(parts + ["axis 0"] * (self.axis == 0))

    def grid(self, rows: int, columns: int) -> tuple[int, int]:
        """The shape of the scales of a [rows, columns] matrix."""
        length = columns if self.axis == 1 else rows
        groups, rest = divmod(length, self.group_size or length)
        if rest and self.number == "int":
            raise ValueError(f"group size {self.group_size} does not divide the width {length}")
        groups += rest > 0
        return (rows, groups) if self.axis == 1 else (groups, columns)

    def shapes(self, shape: Shape) -> tuple[Shape, Shape, Shape | None]:
        """The shapes of the codes, scales and zeros of a weight of `shape`."""
        *stack, rows, columns = shape
        height, width = self.grid(rows, columns)
        zeros = {"int": (*stack, packed_length(height, self.bits), width), "float": (*stack, height, width)}
        return (*stack, rows, packed_length(columns, self.bits)), (*stack, height, width), zeros.get(self.zero_point)


class QuantizedWeight(NamedTuple):
    """A packed [N, K] matrix, or a stack [E, N, K] of them.

    The layout is compressed-tensors' `pack-quantized`: codes are packed along K and integer zeros along N.
    Every kernel reads it as it is, so a layer holds one copy and saves without repacking.
    """

    codes: Tensor
    scales: Tensor
    zeros: Tensor | None
    scheme: Scheme
    in_features: int
    input_scale: Tensor | None = None  # [1], or [E, 1], for static activations

    @classmethod
    def from_codes(cls, codes: Tensor, scales: Tensor, zeros: Tensor | None, scheme: Scheme) -> "QuantizedWeight":
        """Pack plain codes [..., N, K], and zeros that are shaped like the scales."""
        if zeros is None or scheme.zero_point == "none":
            zeros = None
        elif scheme.zero_point == "int":
            zeros = pack_zeros(zeros, scheme.bits)
        else:
            zeros = zeros.to(scales.dtype).contiguous()
        return cls(pack(codes.to(torch.uint8), scheme.bits), scales.contiguous(), zeros, scheme, codes.shape[-1])

    @classmethod
    def stack(cls, weights: "list[QuantizedWeight]") -> "QuantizedWeight":
        parts = [weight.tensors() for weight in weights]
        return weights[0].replace({field: torch.stack([part[field] for part in parts]) for field in parts[0]})

    def tensors(self) -> dict[str, Tensor]:
        return {field: value for field, value in zip(self._fields, self, strict=True) if isinstance(value, Tensor)}

    def replace(self, tensors: dict[str, Any]) -> "QuantizedWeight":
        return self._replace(**tensors)

    def map(self, change: Callable[[Tensor], Tensor]) -> "QuantizedWeight":
        return self.replace({field: change(tensor) for field, tensor in self.tensors().items()})

    @property
    def shape(self) -> Shape:
        return (*self.codes.shape[:-1], self.in_features)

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
        groups = slice(start // group, -(-end // group)) if group else slice(None)
        at = (groups,) if dim == 0 else (slice(None), groups)
        zeros = self.zeros
        if zeros is not None:
            zeros = self.plain_zeros()[at].contiguous()
            zeros = pack_zeros(zeros, self.scheme.bits) if self.scheme.zero_point == "int" else zeros
        part = self._replace(scales=self.scales[at].contiguous(), zeros=zeros)
        if dim == 0:
            return part._replace(codes=self.codes[start:end])
        return part._replace(codes=pack(self.plain_codes()[:, start:end], self.scheme.bits), in_features=end - start)

    @classmethod
    def join(cls, parts: "list[QuantizedWeight]") -> "QuantizedWeight":
        """Matrices of one axis-1 scheme, one under the other. A static input scale is the largest of theirs."""
        first = parts[0]
        if len(parts) == 1:
            return first
        zeros = None
        if first.zeros is not None:
            zeros = torch.cat([part.plain_zeros() for part in parts])
            zeros = pack_zeros(zeros, first.scheme.bits) if first.scheme.zero_point == "int" else zeros
        static = [part.input_scale for part in parts if part.input_scale is not None]
        return first._replace(
            codes=torch.cat([part.codes for part in parts]),
            scales=torch.cat([part.scales for part in parts]),
            zeros=zeros,
            input_scale=torch.stack(static).amax(0) if static else None,
        )

    def plain_codes(self) -> Tensor:
        return unpack(self.codes, self.scheme.bits, self.in_features)

    def plain_zeros(self) -> Tensor:
        """The zeros, shaped like the scales."""
        if self.zeros is None:
            return torch.full_like(self.scales, 1 << (self.scheme.bits - 1), dtype=torch.uint8)
        if self.scheme.zero_point == "float":
            return self.zeros
        return unpack_zeros(self.zeros, self.scheme.bits, self.scales.shape[-2])

    def check(self) -> None:
        """Raise unless the tensors are what the scheme says. Kernels index by the scheme alone."""
        if self.codes.dim() not in (2, 3) or not 1 <= self.scheme.bits <= 8:
            raise ValueError(f"cannot run {self.scheme} codes of shape {tuple(self.codes.shape)}")
        if not self.scales.is_floating_point():
            raise ValueError(f"scales must be floating point, not {self.scales.dtype}")
        bits, group_size, axis, zero_point, number, activations, _ = self.scheme
        if (activations or number == "fp8") and (bits, axis, zero_point) != (8, 1, "none"):
            raise ValueError(f"{self.scheme} needs symmetric 8-bit codes on axis 1")
        if activations and number == "int" and group_size:
            raise ValueError(f"{self.scheme} needs one scale a row")
        scale = self.input_scale
        found_scale = None if scale is None else (tuple(scale.shape), scale.device, scale.is_floating_point())
        if found_scale != (((*self.shape[:-2], 1), self.codes.device, True) if activations == "static" else None):
            raise ValueError(f"a {self.scheme} weight of shape {self.shape} cannot have the input scale {found_scale}")
        dtypes = torch.int32, self.scales.dtype, torch.int32 if self.scheme.zero_point == "int" else self.scales.dtype
        for name, tensor, shape, dtype in zip(
            self._fields, self[:3], self.scheme.shapes(self.shape), dtypes, strict=False
        ):
            found = None if tensor is None else (tuple(tensor.shape), tensor.dtype, tensor.device)
            wanted = None if shape is None else (shape, dtype, self.codes.device)
            if found != wanted:
                raise ValueError(f"a {self.scheme} weight of shape {self.shape} needs {name} {wanted}, not {found}")


def pack_zeros(zeros: Tensor, bits: int) -> Tensor:
    return pack(zeros.to(torch.uint8).mT, bits).mT.contiguous()


def unpack_zeros(words: Tensor, bits: int, rows: int) -> Tensor:
    return unpack(words.mT, bits, rows).mT
