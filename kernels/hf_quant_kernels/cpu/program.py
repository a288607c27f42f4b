"""A recorded run of tensor operations around one attention step, which C repeats on new inputs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from . import native

_NO_MASK = (0, 0, 0, 0, 0, 0)


class Heads(NamedTuple):
    """What a cache's keys and values must be like."""

    batch: int
    count: int
    key_size: int
    value_size: int
    dtype: torch.dtype

    @classmethod
    def of(cls, keys: Tensor, values: Tensor) -> "Heads | None":
        plain = all(type(tensor) is Tensor and tensor.is_cpu and tensor.dim() == 4 for tensor in (keys, values))
        if not plain or keys.shape[:3] != values.shape[:3] or keys.dtype != values.dtype:
            return None
        return cls(keys.shape[0], keys.shape[1], keys.shape[3], values.shape[3], keys.dtype)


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

    def extend(self) -> tuple[int, ...]:
        """Add a position for the caller to fill, and describe the keys and values."""
        if self._end == self._room:
            self._hold(*self.tensors())
        self._end += 1
        return self._views


@dataclass(frozen=True)
class Program:
    """Inputs must be contiguous CPU tensors like those that it was recorded on. Any thread may run it."""

    before: bytes  # the steps up to attention
    after: bytes
    memory_bytes: int
    outputs: list[tuple[torch.Size, torch.dtype]]
    heads: Heads
    new_key: Place
    new_value: Place
    constants: list[Tensor]  # keeps valid the addresses in the steps
    path: int

    def takes(self, mask: Tensor | None) -> bool:
        """Whether it can apply the mask: one for all heads, boolean or added to the scores."""
        return mask is None or (
            type(mask) is Tensor
            and mask.is_cpu
            and mask.dtype in (torch.bool, torch.float32, self.heads.dtype)
            and mask.shape[:-1] in ((self.heads.batch, 1, 1), (1, 1, 1))
        )

    def run(
        self,
        inputs: Sequence[Tensor],
        mask: Tensor | None,
        cache: History | Callable[[Tensor, Tensor], Sequence[Tensor]],
    ) -> list[Tensor]:
        """`cache` gains the new key and value. If it is a function, it returns all the keys and values."""
        memory = inputs[0].new_empty(self.memory_bytes, dtype=torch.uint8)
        outputs = [memory.new_empty(shape, dtype=dtype) for shape, dtype in self.outputs]
        bases, threads = (0, *map(Tensor.data_ptr, (memory, *inputs, *outputs))), torch.get_num_threads()
        native.extension.run(self.before, bases, (), threads, self.path)
        if isinstance(cache, History):
            heads, length = cache.heads, len(cache) + 1
        else:
            keys, values = cache(self.new_key.within(memory), self.new_value.within(memory))
            heads, length = Heads.of(keys, values), keys.shape[-2]  # type: ignore[assignment]
        if heads != self.heads:
            raise ValueError(f"the cache's keys and values do not fit the layer's, which are {self.heads}")
        if mask is not None and mask.shape[-1] not in (1, length):
            raise ValueError(f"the attention mask covers {mask.shape[-1]} positions, and the cache has {length}")
        past = (
            *(cache.extend() if isinstance(cache, History) else (*_view(keys), *_view(values))),
            *(_NO_MASK if mask is None else _view(mask.expand(heads.batch, 1, 1, length))),
            length,
            mask is not None and mask.dtype == torch.bool,
            isinstance(cache, History),
        )
        native.extension.run(self.after, bases, past, threads, self.path)
        return outputs
