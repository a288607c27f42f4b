"""A recorded run of tensor operations around one attention step, which C repeats on new inputs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from . import native

_NO_MASK = (0, 0, 0, 0, 0, 0)
_FASTEST_PATH = 0  # of `native.instruction_sets`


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
        if (
            len(one) != 4
            or len(other) != 4
            or (one[0], one[1], one[2], dtype) != (other[0], other[1], other[2], values.dtype)
        ):
            return None
        return cls(one[0], one[1], one[3], other[3], dtype)


class Place(NamedTuple):
    """A tensor in a program's working memory. The offset counts elements."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    def within(self, memory: Tensor) -> Tensor:
        return memory.view(self.dtype).as_strided(self.shape, self.strides, self.offset)


def _view(tensor: Tensor) -> tuple[int, ...]:
    return tensor.data_ptr(), native.DTYPES.get(tensor.dtype, 0), *tensor.stride()


class History:
    """Keys and values with room after them, so that a new token does not copy those before it."""

    def __init__(self, heads: Heads, keys: Tensor, values: Tensor) -> None:
        self.heads = heads
        self._hold(keys, values)

    def _hold(self, keys: Tensor, values: Tensor) -> None:
        self._start, self._end = 0, keys.shape[2]
        self._room = self._end + max(128, self._end // 4)
        self._buffers = [old.new_empty(*old.shape[:2], self._room, old.shape[3]) for old in (keys, values)]
        for buffer, old in zip(self._buffers, (keys, values), strict=True):
            buffer[:, :, : self._end] = old
        self._views = (*_view(self._buffers[0]), *_view(self._buffers[1]))

    def __len__(self) -> int:
        return self._end - self._start

    def tensors(self) -> list[Tensor]:
        return [buffer[:, :, self._start : self._end] for buffer in self._buffers]

    def keep_last(self, count: int) -> None:
        if len(self) > count:
            self._start = self._end - count
            keys, values = self.tensors()
            self._views = (*_view(keys), *_view(values))

    def next_length(self) -> int:
        return self._end - self._start + 1

    def take_position(self) -> tuple[tuple[int, ...], int]:
        """The keys and values as C reads them, and the position in them that it must fill."""
        if self._end == self._room:
            self._hold(*self.tensors())
        self._end += 1
        return self._views, self._end - self._start - 1


class Slots:
    """Keys and values of a fixed length, in which `position` is the next to fill. None: they are complete."""

    def __init__(self, keys: Tensor, values: Tensor, position: int | None) -> None:
        self.heads, self._keys, self._values, self._position = Heads.of(keys, values), keys, values, position

    def next_length(self) -> int:
        return self._keys.shape[2]

    def take_position(self) -> tuple[tuple[int, ...], int]:
        if self._position is not None and not 0 <= self._position < self._keys.shape[2]:
            raise IndexError(f"position {self._position} is outside a cache of {self._keys.shape[2]} positions")
        return (*_view(self._keys), *_view(self._values)), -1 if self._position is None else self._position


Past = History | Slots | Callable[[Tensor, Tensor], Sequence[Tensor]]


@dataclass(frozen=True)
class Program:
    """Inputs must be contiguous CPU tensors like those that it was recorded on. Any thread may run it."""

    steps: bytes
    split: int  # where attention starts in them
    memory_bytes: int
    outputs: list[Tensor]  # one like each
    heads: Heads
    new_key: Place
    new_value: Place
    constants: list[Tensor]  # keeps valid the addresses in the steps

    def takes(self, mask: Tensor | None) -> bool:
        """Whether it can apply the mask: one for all heads, boolean or added to the scores."""
        return mask is None or (
            type(mask) is Tensor
            and mask.is_cpu
            and mask.dtype in (torch.bool, torch.float32, self.heads.dtype)
            and mask.shape[:-1] in ((self.heads.batch, 1, 1), (1, 1, 1))
        )

    def run(self, inputs: Sequence[Tensor], mask: Tensor | None, past: Past) -> list[Tensor]:
        """`past` gains the new key and value. If it is a function, it returns all the keys and values."""
        outputs = [torch.empty_like(output) for output in self.outputs]
        addresses, threads = [*map(Tensor.data_ptr, inputs), *map(Tensor.data_ptr, outputs)], torch.get_num_threads()
        if isinstance(past, History | Slots):
            steps, bases, needed = self.steps, (0, 0, *addresses), self.memory_bytes
        else:
            memory = inputs[0].new_empty(self.memory_bytes, dtype=torch.uint8)
            steps, bases, needed = self.steps[self.split :], (0, memory.data_ptr(), *addresses), 0
            native.extension.run(self.steps[: self.split], bases, 0, (), threads, _FASTEST_PATH)
            keys, values = past(self.new_key.within(memory), self.new_value.within(memory))
            past = Slots(keys, values, None)
        if past.heads != self.heads:
            raise ValueError(f"the cache's keys and values do not fit the layer's, which are {self.heads}")
        length, masking = past.next_length(), _NO_MASK
        if mask is not None:
            (rows, _, _, covered), strides = mask.shape, mask.stride()
            if covered not in (1, length):
                raise ValueError(f"the attention mask covers {covered} positions, and the cache has {length}")
            masking = (
                mask.data_ptr(),
                native.DTYPES.get(mask.dtype, 0),
                strides[0] * (rows > 1),
                0,
                0,
                strides[3] * (covered > 1),
            )
        views, position = past.take_position()
        described = (*views, *masking, length, position, mask is not None and mask.dtype == torch.bool)
        native.extension.run(steps, bases, needed, described, threads, _FASTEST_PATH)
        return outputs
