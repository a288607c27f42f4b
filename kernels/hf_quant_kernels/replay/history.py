"""Keys and values that C adds to in place."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..cpu import native


class Heads(NamedTuple):
    """What a cache's keys and values must be like."""

    batch: int
    number: int
    key_size: int
    value_size: int
    dtype: torch.dtype

    @classmethod
    def of(cls, keys: Tensor, values: Tensor) -> "Heads | None":
        if not (type(keys) is type(values) is Tensor and keys.is_cpu and values.is_cpu):
            return None
        one, other, dtype = keys.shape, values.shape, keys.dtype
        if len(one) != 4 or len(other) != 4 or (one[:3], dtype) != (other[:3], values.dtype):
            return None
        return cls(one[0], one[1], one[3], other[3], dtype)


def view_of(tensor: Tensor) -> tuple[int, ...]:
    """A `View` of csrc/program.h."""
    return tensor.data_ptr(), native.DTYPES[tensor.dtype], *tensor.stride()


class History:
    """Keys and values with room after them, so that a new token does not copy those before it."""

    def __init__(self, heads: Heads, keys: Tensor, values: Tensor) -> None:
        self.heads, self.length = heads, keys.shape[2]
        self._hold(keys, values, 0)

    def _hold(self, keys: Tensor, values: Tensor, tokens: int) -> None:
        self._start, self._room = 0, self.length + tokens + max(128, self.length // 4)
        self._buffers = [old.new_empty(*old.shape[:2], self._room, old.shape[3]) for old in (keys, values)]
        for buffer, old in zip(self._buffers, (keys, values), strict=True):
            buffer[:, :, : self.length] = old
        self._views = (*view_of(self._buffers[0]), *view_of(self._buffers[1]))

    def tensors(self) -> list[Tensor]:
        return [buffer[:, :, self._start : self._start + self.length] for buffer in self._buffers]

    def keep_last(self, count: int) -> None:
        if self.length > count:
            self._start, self.length = self._start + self.length - count, count
            keys, values = self.tensors()
            self._views = (*view_of(keys), *view_of(values))

    def make_room(self, tokens: int) -> tuple[tuple[int, ...], int]:
        """The keys and values as C reads them, and the first position that it must fill.

        What it writes there counts only once `length` is raised.
        """
        if self._start + self.length + tokens > self._room:
            keys, values = self.tensors()
            self._hold(keys, values, tokens)
        return self._views, self.length


class Pages(NamedTuple):
    """One layer of a paged cache, for one step. All its sequences lie end to end, as a batch of one."""

    keys: Tensor  # [slots, heads, size]
    values: Tensor
    read: Tensor  # the slot of each position, the new ones too
    write: Tensor  # the slot of each new token

    @property
    def length(self) -> int:
        return self.read.shape[0]

    @property
    def heads(self) -> Heads | None:
        keys, values = self.keys, self.values
        if not (keys.is_cpu and values.is_cpu and keys.dim() == values.dim() == 3):
            return None
        (_, number, key_size), (_, other_number, value_size) = keys.shape, values.shape
        alike = (number, keys.dtype) == (other_number, values.dtype)
        return Heads(1, number, key_size, value_size, keys.dtype) if alike else None

    def views(self) -> tuple[int, ...]:
        return *_slots_as_positions(self.keys), *_slots_as_positions(self.values)

    def slots(self, tokens: int) -> tuple[int, ...]:
        """The last words of a `Past`, as csrc/module.c reads them."""
        read, write = self.read, self.write
        if not (_is_list_of_slots(read) and _is_list_of_slots(write) and write.shape[0] == tokens):
            raise ValueError(f"the paged cache's indices do not fit a step of {tokens} tokens")
        return read.data_ptr(), write.data_ptr(), tokens, min(self.keys.shape[0], self.values.shape[0])


def _slots_as_positions(tensor: Tensor) -> tuple[int, ...]:
    slot, head, element = tensor.stride()
    return tensor.data_ptr(), native.DTYPES[tensor.dtype], 0, head, slot, element


def _is_list_of_slots(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.dtype == torch.int64 and tensor.stride() == (1,)
