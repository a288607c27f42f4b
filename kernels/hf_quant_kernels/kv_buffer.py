"""Keys and values that a kernel adds to in place."""

import struct
from typing import NamedTuple

import torch
from torch import Tensor

from .numbers import NUMBER_FORMATS

_LEAST_SPARE = 128
_FP8 = NUMBER_FORMATS["fp8"]

# Of the keys and of the values, in a cache that holds float8.
Scales = tuple[float, float]


def to_fp8(states: Tensor, scale: float) -> Tensor:
    """As uint8, since torch cannot concatenate or index float8 on every device."""
    return _FP8.encode(_FP8.nearest(states.float() / scale, 8))


def from_fp8(codes: Tensor, scale: float, dtype: torch.dtype) -> Tensor:
    return (_FP8.decode(codes) * scale).to(dtype)


class Heads(NamedTuple):
    """What a cache's keys and values must be like."""

    batch: int
    number: int
    key_size: int
    value_size: int
    dtype: torch.dtype
    device: torch.device = torch.device("cpu")

    @classmethod
    def of(cls, keys: Tensor, values: Tensor) -> "Heads | None":
        if not (type(keys) is type(values) is Tensor):
            return None
        one, other, dtype, device = keys.shape, values.shape, keys.dtype, keys.device
        if len(one) != 4 or len(other) != 4 or (one[:3], dtype, device) != (other[:3], values.dtype, values.device):
            return None
        return cls(one[0], one[1], one[3], other[3], dtype, device)


class KVBuffer:
    """Keys and values with room after them, so that a new token does not copy those before it.

    Each is contiguous [batch, heads, capacity, size], of which `length` slots from `start` on are in use. With
    `scales`, they hold what `to_fp8` gives.
    """

    def __init__(self, heads: Heads, keys: Tensor, values: Tensor, scales: Scales | None = None) -> None:
        self.heads, self.length, self.scales = heads, keys.shape[2], scales
        self.scale_bits: tuple[int, int] = struct.unpack("2I", struct.pack("2f", *(scales or (0, 0))))  # for kernels
        self._hold(keys, values, 0)

    def _hold(self, keys: Tensor, values: Tensor, tokens: int) -> None:
        capacity = self.length + tokens + max(_LEAST_SPARE, self.length // 4)
        buffers = [old.new_empty(*old.shape[:2], capacity, old.shape[3]) for old in (keys, values)]
        for buffer, old in zip(buffers, (keys, values), strict=True):
            buffer[:, :, : self.length] = old
        self._buffers, self.start, self.capacity = buffers, 0, capacity
        self.addresses = buffers[0].data_ptr(), buffers[1].data_ptr()

    def tensors(self) -> list[Tensor]:
        return [buffer[:, :, self.start : self.start + self.length] for buffer in self._buffers]

    def next_slot(self) -> list[Tensor]:
        """The key and value that a kernel has written, and that do not count yet. They are floats in any case."""
        pair = [buffer.narrow(2, self.start + self.length, 1) for buffer in self._buffers]
        if self.scales is None:
            return pair
        return [from_fp8(codes, scale, self.heads.dtype) for codes, scale in zip(pair, self.scales, strict=True)]

    def keep_last(self, count: int) -> None:
        if self.length > count:
            self.start, self.length = self.start + self.length - count, count

    def make_room(self, tokens: int) -> None:
        """What a kernel writes there counts only once `length` is raised."""
        if self.start + self.length + tokens > self.capacity:
            keys, values = self.tensors()
            self._hold(keys, values, tokens)
