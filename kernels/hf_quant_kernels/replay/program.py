"""A recorded run of tensor operations around one attention step, which C repeats on new inputs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..cpu import native

_NO_MASK = (0,) * 7
_FASTEST_ISA = 0  # of `native.instruction_sets`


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

    def take_position(self) -> tuple[tuple[int, ...], int]:
        """The keys and values as C reads them, and the position in them that it must fill."""
        if self._end == self._room:
            self._hold(*self.tensors())
        self._end += 1
        return self._views, self._end - self._start - 1


Past = History | Callable[[Tensor, Tensor], Sequence[Tensor]]


@dataclass(frozen=True)
class Program:
    """Inputs must be contiguous CPU tensors like those that it was recorded on. Any thread may run it."""

    steps: bytes
    split: int  # where attention starts in them
    rest: int  # and where it ends
    memory_bytes: int
    outputs: list[Tensor]  # one like each
    heads: Heads
    new_key: Place
    new_value: Place
    attended: Place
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
        addresses = [*map(Tensor.data_ptr, inputs), *map(Tensor.data_ptr, outputs)]
        if isinstance(past, History):
            self._run(self.steps, (0, 0, *addresses), self.memory_bytes, self._grown(past, mask))
            return outputs
        memory = inputs[0].new_empty(self.memory_bytes, dtype=torch.uint8)
        bases = (0, memory.data_ptr(), *addresses)
        self._run(self.steps[: self.split], bases, 0, ())
        keys, values = past(self.new_key.within(memory), self.new_value.within(memory))
        self._check_heads(Heads.of(keys, values))
        masking, length = _masking(mask, keys.shape[2]), keys.shape[2]
        self._run(self.steps[self.split :], bases, 0, (*_view(keys), *_view(values), *masking, length, -1))
        return outputs

    def attend(self, inputs: Sequence[Tensor], mask: Tensor | None, past: History) -> Tensor:
        """Runs only as far as attention, and gives its result."""
        memory = inputs[0].new_empty(self.memory_bytes, dtype=torch.uint8)
        bases = (0, memory.data_ptr(), *map(Tensor.data_ptr, inputs))
        self._run(self.steps[: self.rest], bases, 0, self._grown(past, mask))
        return self.attended.within(memory)

    def _check_heads(self, heads: Heads | None) -> None:
        if heads != self.heads:
            raise ValueError(f"the cache's keys and values do not fit the layer's, which are {self.heads}")

    def _grown(self, past: History, mask: Tensor | None) -> tuple[int, ...]:
        """Adds a position to `past`, and describes it as the `Past` of csrc/program.h."""
        self._check_heads(past.heads)
        masking = _masking(mask, len(past) + 1)
        views, position = past.take_position()
        return *views, *masking, position + 1, position

    @staticmethod
    def _run(steps: bytes, bases: tuple[int, ...], memory_bytes: int, past: tuple[int, ...]) -> None:
        native.extension.run(steps, bases, memory_bytes, past, torch.get_num_threads(), _FASTEST_ISA)


def _masking(mask: Tensor | None, length: int) -> tuple[int, ...]:
    """The mask as a view, and whether it is boolean."""
    if mask is None:
        return _NO_MASK
    (rows, _, _, covered), strides = mask.shape, mask.stride()
    if covered not in (1, length):
        raise ValueError(f"the attention mask covers {covered} positions, and the cache has {length}")
    steps = strides[0] if rows > 1 else 0, 0, 0, strides[3] if covered > 1 else 0
    return mask.data_ptr(), native.DTYPES.get(mask.dtype, 0), *steps, mask.dtype == torch.bool
