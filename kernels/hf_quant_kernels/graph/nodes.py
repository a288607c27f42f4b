"""A list of operations on numbered buffers. No node writes to a buffer that another has made."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Ref(NamedTuple):
    """A tensor, as a view of a buffer. The offset counts elements."""

    buffer: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    @classmethod
    def of(cls, buffer: int, tensor: Tensor) -> "Ref":
        return cls(buffer, tensor.dtype, tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    def within(self, base: Tensor) -> Tensor:
        """`base` is any tensor that starts where the buffer does."""
        if base.dtype != self.dtype:
            rest = base.untyped_storage().nbytes() // base.itemsize - base.storage_offset()
            base = base.as_strided((rest,), (1,)).view(self.dtype)
        elif not self.offset and base.shape == self.shape and base.stride() == self.strides:
            return base
        return base.as_strided(self.shape, self.strides, base.storage_offset() + self.offset)


def replaced(value: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    """With `change` applied to each `kind` in nested lists, tuples and dicts."""
    if isinstance(value, kind):
        return change(value)
    if type(value) in (list, tuple):
        return type(value)([replaced(part, kind, change) for part in value])
    return {key: replaced(part, kind, change) for key, part in value.items()} if type(value) is dict else value


def found_in(value: Any, kind: type) -> list[Any]:
    found: list[Any] = []
    replaced(value, kind, found.append)
    return found


@dataclass(eq=False)
class Node:
    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    outputs: tuple[Ref, ...]
    # For an operation in place: the whole buffer of its first argument. It works on a copy of that.
    overwrites: Ref | None = None

    @functools.cached_property
    def reads(self) -> list[Ref]:
        return found_in((self.args, self.kwargs), Ref)

    def run(self, buffers: dict[int, Tensor]) -> None:
        args, kwargs = replaced((self.args, self.kwargs), Ref, lambda ref: ref.within(buffers[ref.buffer]))
        if self.overwrites is None:
            results = found_in(self.op(*args, **kwargs), Tensor)
        else:
            results = [self.overwrites.within(buffers[self.overwrites.buffer]).clone()]
            self.op(self.outputs[0].within(results[0]), *args[1:], **kwargs)
        for ref, result in zip(self.outputs, results, strict=True):
            buffers[ref.buffer] = result


def _backwards(nodes: Sequence[Node], wanted: Iterable[Ref]) -> Iterator[tuple[Node, set[int]]]:
    """The nodes that `wanted` depends on, last first, each with the buffers that no later one reads."""
    needed = {ref.buffer for ref in wanted}
    for node in reversed(nodes):
        if any(ref.buffer in needed for ref in node.outputs):
            last_read = {ref.buffer for ref in node.reads} - needed
            needed |= last_read
            yield node, last_read


class Graph:
    """The nodes that the outputs depend on. `held` has the other buffers: weights, inputs and constants."""

    def __init__(self, nodes: Sequence[Node], held: dict[int, Tensor], outputs: Sequence[Ref]) -> None:
        self._steps = list(_backwards(nodes, outputs))[::-1]
        self.nodes, self.outputs = [node for node, _ in self._steps], outputs
        used = {ref.buffer for node in self.nodes for ref in node.reads} | {ref.buffer for ref in outputs}
        self.held = {buffer: tensor for buffer, tensor in held.items() if buffer in used}

    def run(self) -> list[Tensor]:
        buffers = dict(self.held)
        for node, last_read in self._steps:
            node.run(buffers)
            for buffer in last_read:
                del buffers[buffer]
        return [ref.within(buffers[ref.buffer]) for ref in self.outputs]
