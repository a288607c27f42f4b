"""A recorded run of tensor operations and attention steps, which C repeats on new inputs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..cpu import native
from ..kv_buffer import Heads, KVBuffer
from .pages import Pages

_NO_VIEW, _NO_SLOTS, _NO_SCALES = (0,) * 6, (0,) * 4, (0, 0)
_FASTEST_ISA = 0  # of `native.instruction_sets`

# Takes the new keys and values, and gives all of them.
Update = Callable[[Tensor, Tensor], Sequence[Tensor]]
# As `read_call` in csrc/module.c takes it.
Call = tuple[bytes, tuple[int, ...], int, tuple[int, ...]]


class Place(NamedTuple):
    """A tensor in a program's working memory. The offset counts elements."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    def within(self, memory: Tensor) -> Tensor:
        return memory.view(self.dtype).as_strided(self.shape, self.strides, self.offset)


class Context(NamedTuple):
    """What an attention step reads besides its queries. The keys and values of cross-attention are just a pair."""

    past: KVBuffer | Pages | Update | tuple[Tensor, Tensor]
    mask: Tensor | None
    bias: Tensor | None


class Attention(NamedTuple):
    """One of a program's attention steps."""

    heads: Heads
    query_heads: int
    tokens: int
    end: int  # among the bytes of the steps
    out: Place
    new: tuple[Place, Place] | None  # its keys and values, unless it is cross-attention

    def takes(self, mask: Any, bias: Any) -> bool:
        """Both are added to the scores, but a mask may be boolean, and is one for all heads."""
        return (mask is None or self._covers(mask, 1, torch.bool)) and (
            bias is None or self._covers(bias, self.query_heads, torch.float32)
        )

    def _covers(self, given: Any, heads: int, other_dtype: torch.dtype) -> bool:
        return (
            type(given) is Tensor
            and given.is_cpu
            and given.dtype in (self.heads.dtype, torch.float32, other_dtype)
            and len(shape := given.shape) == 4
            and (shape[0] in (1, self.heads.batch) and shape[1] in (1, heads) and shape[2] in (1, self.tokens))
        )

    def describe(self, past: Any, mask: Tensor | None, bias: Tensor | None) -> tuple[int, ...]:
        """As the `Past` of csrc/program.h."""
        kind = type(past)
        if (Heads.of(*past) if kind is tuple else past.heads) != self.heads:
            raise ValueError(f"the cache's keys and values do not fit the layer's, which are {self.heads}")
        slots: tuple[int, ...] = _NO_SLOTS
        if kind is KVBuffer:
            past.make_room(self.tokens)
            views, empty, length = _views_of(past), past.length, past.length + self.tokens
        elif kind is Pages:
            views, empty, length, slots = past.views(), 0, past.length, past.slots(self.tokens)
        else:
            views, empty, length = (*_view_of(past[0]), *_view_of(past[1])), -1, past[0].shape[2]
        scales = past.scale_bits if kind is KVBuffer else _NO_SCALES
        return *views, *_broadcast(mask, length), *_broadcast(bias, length), length, empty, *slots, *scales


def _view_of(tensor: Tensor) -> tuple[int, ...]:
    """A `View` of csrc/program.h."""
    return tensor.data_ptr(), native.DTYPES[tensor.dtype], *tensor.stride()


def _views_of(past: KVBuffer) -> tuple[int, ...]:
    """From plain numbers, as this runs for each block of each token."""
    _, number, key_size, value_size, dtype, _ = past.heads
    (keys, values), slots = past.addresses, past.capacity
    code, itemsize = (native.extension.E4M3, 1) if past.scales else (native.DTYPES[dtype], dtype.itemsize)
    skipped = past.start * itemsize
    return (
        *(keys + skipped * key_size, code, number * slots * key_size, slots * key_size, key_size, 1),
        *(values + skipped * value_size, code, number * slots * value_size, slots * value_size, value_size, 1),
    )


def _broadcast(mask: Tensor | None, length: int) -> tuple[int, ...]:
    if mask is None:
        return _NO_VIEW
    shape = mask.shape
    if shape[3] not in (1, length):
        raise ValueError(f"the attention mask covers {shape[3]} positions, and the cache has {length}")
    strides = [stride if size > 1 else 0 for size, stride in zip(shape, mask.stride(), strict=True)]
    return mask.data_ptr(), native.STEP_DTYPES[mask.dtype], *strides


def run_all(*calls: Call) -> None:
    """One after another, without a return to Python."""
    native.extension.run(calls, torch.get_num_threads(), _FASTEST_ISA)


@dataclass(frozen=True)
class Program:
    """Inputs must be contiguous CPU tensors like those that it was recorded on. Any thread may run it."""

    steps: bytes
    pause: int  # where Python may step in: before the first attention step, or in its place
    memory_bytes: int
    outputs: list[Tensor]  # one like each
    attentions: tuple[Attention, ...]  # only the first adds to its keys and values
    constants: list[Tensor]  # keeps valid the addresses in the steps

    def call_on(self, addresses: Sequence[int], contexts: Sequence[Context]) -> Call:
        """What to give `run_all`, for inputs and then outputs at these addresses. No past may be an `Update`."""
        return self.steps, (0, 0, *addresses), self.memory_bytes, self._pasts(contexts)

    def run(self, inputs: Sequence[Tensor], contexts: Sequence[Context]) -> list[Tensor]:
        """The first past gains the new keys and values. The caller raises the length of a `KVBuffer`."""
        update, new = (contexts[0].past, self.attentions[0].new) if contexts else (None, None)
        if not callable(update) or new is None:
            outputs = [*map(torch.empty_like, self.outputs)]
            run_all(self.call_on([*map(Tensor.data_ptr, (*inputs, *outputs))], contexts))
            return outputs

        def updated(memory: Tensor) -> list[Context]:
            keys, values = update(new[0].within(memory), new[1].within(memory))
            return [contexts[0]._replace(past=(keys, values)), *contexts[1:]]

        return self.run_around(inputs, updated)

    def run_around(self, inputs: Sequence[Tensor], between: Callable[[Tensor], Sequence[Context]]) -> list[Tensor]:
        """At the pause, `between` gets the working memory."""
        outputs, memory = [*map(torch.empty_like, self.outputs)], self._memory()
        bases = (0, memory.data_ptr(), *map(Tensor.data_ptr, inputs), *map(Tensor.data_ptr, outputs))
        run_all((self.steps[: self.pause], bases, 0, ()))
        contexts = between(memory)
        run_all((self.steps[self.pause :], bases, 0, self._pasts(contexts)))
        return outputs

    def attend(self, inputs: Sequence[Tensor], contexts: Sequence[Context]) -> list[Tensor]:
        """Runs only as far as the last attention step, and gives the result of each."""
        memory = self._memory()
        bases = (0, memory.data_ptr(), *map(Tensor.data_ptr, inputs))
        run_all((self.steps[: self.attentions[-1].end], bases, 0, self._pasts(contexts)))
        return [attention.out.within(memory) for attention in self.attentions]

    def _memory(self) -> Tensor:
        return self.outputs[0].new_empty(self.memory_bytes, dtype=torch.uint8)

    def _pasts(self, contexts: Sequence[Context]) -> tuple[int, ...]:
        words: tuple[int, ...] = ()
        for attention, context in zip(self.attentions, contexts, strict=True):
            words += attention.describe(*context)
        return words
