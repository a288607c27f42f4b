"""The steps for operations on indices and masks, with which routers choose experts."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..faults import NotRecordable
from .assembler import Assembler

aten = torch.ops.aten


def _at_index_zero(x: Tensor, dim: int, shape: torch.Size) -> Tensor:
    strides = list(x.stride())
    strides[dim] = 0
    return x.as_strided(shape, strides)


def _gather(write: Assembler, x: Tensor, dim: int, indices: Tensor, sparse_grad: bool = False) -> Tensor:
    out = write.new(x.gather(dim, indices.clamp(0, x.shape[dim] - 1)))
    write.indexed("take", out, _at_index_zero(x, dim, indices.shape), indices, x.shape[dim], x.stride(dim))
    return out


def _rows(write: Assembler, table: Tensor, given: list[Tensor | None]) -> Tensor:
    if len(given) != 1 or (indices := given[0]) is None or indices.dtype != torch.int64:
        raise NotRecordable("it indexes in a way that C lacks")
    out = write.new(table.new_zeros(*indices.shape, *table.shape[1:]))
    spread = indices[(..., *[None] * (table.dim() - 1))].expand(out.shape)
    write.indexed("take", out, table[0].expand(out.shape), spread, len(table), table.stride(0))
    return out


def _put_value(write: Assembler, x: Tensor, dim: int, indices: Tensor, value: float) -> Tensor:
    write.will_change(x)
    values = write.constant(x.new_full((), value)).expand(indices.shape)
    write.indexed("put", _at_index_zero(x, dim, indices.shape), values, indices, x.shape[dim], x.stride(dim))
    return x


def _zeros_like(write: Assembler, x: Tensor, **options: Any) -> Tensor:
    write.map("copy", out := write.new(torch.zeros_like(x, **options)), 0.0)
    return out


def _not(write: Assembler, mask: Tensor) -> Tensor:
    write.map("subtract", out := write.new(~mask), 1.0, mask)
    return out


def _masked_fill(write: Assembler, x: Tensor, mask: Tensor, value: float) -> Tensor:
    """A sum of two parts, of which one is 0. A product with the mask would make NaN of an infinite value."""
    out, filled = (write.new(x.masked_fill(mask, value)) for _ in range(2))
    write.map("keep_where", out, x, _not(write, mask))
    write.map("keep_where", filled, value, mask)
    write.map("add", out, out, filled)
    return out


# Each takes the assembler and the operation's arguments, and gives its result.
WRITERS: dict[Any, Callable[..., Tensor]] = {
    aten.gather.default: _gather,
    aten.index.Tensor: _rows,
    aten.scatter_.value: _put_value,
    aten.zeros_like.default: _zeros_like,
    aten.bitwise_not.default: _not,
    aten.masked_fill.Scalar: _masked_fill,
}
