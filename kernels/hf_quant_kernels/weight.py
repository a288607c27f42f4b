"""The one weight type that passes between algorithms, checkpoint formats and kernels."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .packing import pack, unpack
from .scheme import Scheme, Shape
from .trellis import TILE, codes_of, tiles_of

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
# The tensors that a `QuantizedWeight` may have, and the parameter that holds each in a module.
PARAMETERS = {
    "codes": "weight_packed",
    "scales": "weight_scale",
    "zeros": "weight_zero_point",
    "input_scale": "input_scale",
    "block_scales": "weight_block_scale",
    "order": "weight_order",
    "tile_scales": "weight_tile_scale",
    "column_scales": "weight_column_scale",
}


@dataclasses.dataclass(eq=False, kw_only=True)
class QuantizedWeight:
    """A packed [N, K] matrix, or a stack [E, N, K] of them.

    The layout is compressed-tensors' `pack-quantized`: codes are packed along K and integer zeros along N.
    Every kernel reads it as it is, so a layer holds one copy and saves without repacking. A trellis has codes of the
    same shape, in which the words of each TILE rows are their tiles, one after another.
    """

    codes: Tensor
    scales: Tensor
    zeros: Tensor | None = None
    input_scale: Tensor | None = None  # [1], or [E, 1], for static activations
    block_scales: Tensor | None = None
    order: Tensor | None = None  # [K], or [E, K]: the input that each column meets
    tile_scales: Tensor | None = None
    column_scales: Tensor | None = None  # [K], or [E, K]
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
        """The three tensors that native matmuls read. Block or tile scales take the place of the zeros."""
        third = self.zeros if self.block_scales is None else self.block_scales
        return self.codes, self.scales, third if self.tile_scales is None else self.tile_scales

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
        whole = math.lcm(group or 1, (self.scheme.rotation or 1) if dim else self.scheme.row_unit)
        if start % whole or (end % whole and end != self.shape[dim]):
            what = "columns" if dim else "rows"
            raise ValueError(f"{what} {start} to {end} split a group or a block of a {self.scheme} weight")
        if dim == 1 and self.order is not None:
            raise ValueError(f"the columns of a {self.scheme} weight cannot be split")
        if self.scheme.is_trellis:
            return self._tiles(dim, start, end)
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

    def _tiles(self, dim: int, start: int, end: int) -> "QuantizedWeight":
        """`part`, for a trellis."""
        assert self.tile_scales is not None and self.column_scales is not None
        first, count = start // TILE, (end - start) // TILE
        codes = codes_of(tiles_of(self.codes, self.scheme.bits).narrow(dim, first, count).contiguous())
        part = self.replace(codes=codes, tile_scales=self.tile_scales.narrow(dim, first, count).contiguous())
        if dim == 0:
            return part.replace(scales=self.scales[start:end])
        return part.replace(column_scales=self.column_scales[start:end], in_features=end - start)

    def rows(self, chosen: Tensor) -> "QuantizedWeight":
        """The rows with these numbers, of a matrix whose groups lie along axis 1. They come in whole `row_unit`s."""
        if self.tile_scales is not None:
            tile_scales = self.tile_scales[chosen[::TILE] // TILE]
            return self.replace(codes=self.codes[chosen], scales=self.scales[chosen], tile_scales=tile_scales)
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
        tiles = [part.tile_scales for part in parts if part.tile_scales is not None]
        if not all(map(first.transforms_like, parts)):
            raise ValueError("matrices that run as one have their columns in different orders, or scale them otherwise")
        return first.replace(
            block_scales=torch.cat(blocks) if blocks else None,
            tile_scales=torch.cat(tiles) if tiles else None,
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

    def transforms_like(self, other: "QuantizedWeight") -> bool:
        """Whether a weight of the same scheme does the same to its inputs."""
        pairs = (self.order, other.order), (self.column_scales, other.column_scales)
        return all(ours is None or theirs is None or torch.equal(ours, theirs) for ours, theirs in pairs)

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
