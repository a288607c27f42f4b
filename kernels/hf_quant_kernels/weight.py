"""The one weight type that passes between algorithms, checkpoint formats and kernels."""

from typing import Literal, NamedTuple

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
    """

    bits: int
    group_size: int | None
    axis: int = 1
    zero_point: ZeroPoint = "int"

    def __str__(self) -> str:
        group = f"group {self.group_size}" if self.group_size else "per channel"
        zeros = "symmetric" if self.zero_point == "none" else f"{self.zero_point} zeros"
        return f"{self.bits}-bit, {group}, {zeros}" + (", axis 0" if self.axis == 0 else "")

    def grid(self, rows: int, columns: int) -> tuple[int, int]:
        """The shape of the scales of a [rows, columns] matrix."""
        length = columns if self.axis == 1 else rows
        groups, rest = divmod(length, self.group_size or length)
        if rest:
            raise ValueError(f"group size {self.group_size} does not divide the width {length}")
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
        zeros = [weight.zeros for weight in weights if weight.zeros is not None]
        return weights[0]._replace(
            codes=torch.stack([weight.codes for weight in weights]),
            scales=torch.stack([weight.scales for weight in weights]),
            zeros=torch.stack(zeros) if zeros else None,
        )

    @property
    def shape(self) -> Shape:
        return (*self.codes.shape[:-1], self.in_features)

    def expert(self, number: int) -> "QuantizedWeight":
        """One matrix of a stack, as a view."""
        zeros = None if self.zeros is None else self.zeros[number]
        return self._replace(codes=self.codes[number], scales=self.scales[number], zeros=zeros)

    def to(self, device: torch.device | str) -> "QuantizedWeight":
        zeros = None if self.zeros is None else self.zeros.to(device)
        return self._replace(codes=self.codes.to(device), scales=self.scales.to(device), zeros=zeros)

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
