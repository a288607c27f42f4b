"""Writes the steps of csrc/program.h. Tensors stand for places in memory, so a view needs no step of its own."""

import itertools
import struct
from array import array
from collections.abc import Container, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..cpu import native
from ..faults import NotRecordable
from ..kv_buffer import Heads
from ..weight import QuantizedWeight
from .program import Attention, Place, Program

# The first two bases of a call: none, for constants, and the working memory. Inputs and then outputs follow.
_CONSTANT, _WORKING = 0, 1
# Up to so many rows, a float matmul waits for memory. Past both limits, it is left to torch and any matrix units.
_MOST_DENSE_ROWS, _MOST_DENSE_WORK = 8, 1 << 22

Words = Sequence[int]
_INDICES = (torch.int64,)
# The steps that may give something other than floats.
_ON_INDICES, _ON_MASKS = ("copy", "larger", "smaller"), ("copy", "subtract")


class _Step(NamedTuple):
    op: str  # a key of `native.OPS`
    shape: Words
    operands: list[Words]
    numbers: list[int]


def suits_dense(rows: int, weight: Tensor) -> bool:
    most_rows = 1 if weight.dtype == torch.float16 else _MOST_DENSE_ROWS
    return weight.stride(1) == 1 and (rows <= most_rows or rows * weight.numel() <= _MOST_DENSE_WORK)


def _padded(values: Iterable[int], filler: int) -> list[int]:
    values = list(values)
    if len(values) > native.extension.DIMS:
        raise NotRecordable(f"it computes on more than {native.extension.DIMS} dimensions")
    return [filler] * (native.extension.DIMS - len(values)) + values


def _encode(step: _Step) -> bytes:
    op, shape, operands, numbers = step
    words = itertools.chain((native.OPS[op], len(operands), len(numbers)), shape, *operands, numbers)
    return array("Q", words).tobytes()


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


class Assembler:
    def __init__(self, inputs: Sequence[Tensor], constants: Iterable[Tensor]) -> None:
        self._places = {_storage(tensor): (_CONSTANT, _storage(tensor)) for tensor in constants}
        self._places |= {_storage(tensor): (_WORKING + 1 + at, 0) for at, tensor in enumerate(inputs)}
        self._bases, self._memory_bytes = _WORKING + 1 + len(inputs), 0
        self._steps: list[_Step] = []
        self._alive: list[Tensor] = []  # a freed tensor's address could come to name another
        self._constants: list[Tensor] = []
        self._joinable: dict[object, _Step] = {}
        self._attentions: list[Attention] = []  # until `finish`, their `end` counts steps
        self._pause: int | None = None

    def new(self, tensor: Tensor) -> Tensor:
        """Give a result its place in the working memory."""
        self._places[_storage(tensor)] = _WORKING, self._memory_bytes
        self._memory_bytes += -(-tensor.untyped_storage().nbytes() // 64) * 64
        self._alive.append(tensor)
        return tensor

    def constant(self, tensor: Tensor) -> Tensor:
        self._places[_storage(tensor)] = _CONSTANT, _storage(tensor)
        self._alive.append(tensor)
        return tensor

    def will_change(self, tensor: Tensor) -> None:
        if self._locate(tensor)[0] != _WORKING:
            raise NotRecordable("it changes its inputs or its own tensors")
        self._joinable.clear()

    def _locate(self, tensor: Tensor) -> tuple[int, int]:
        if not tensor.numel():  # it has no address to be known by
            raise NotRecordable("it computes on an empty tensor")
        if _storage(tensor) not in self._places:
            raise NotRecordable("it reads a tensor that is neither an input nor its own")
        base, offset = self._places[_storage(tensor)]
        if base == _CONSTANT:
            self._constants.append(tensor.detach())
        return base, offset + tensor.data_ptr() - _storage(tensor)

    def _operand(
        self, tensor: Tensor | None, strides: Iterable[int] = (), dtypes: Container[torch.dtype] = native.DTYPES
    ) -> Words:
        if tensor is None:
            return [0] * (3 + native.extension.DIMS)
        base, offset = self._locate(tensor)
        # Steps compute in float32. It holds the indices that they find themselves, but not every integer.
        if tensor.dtype not in dtypes or (tensor.dtype == torch.int64 and base != _WORKING):
            raise NotRecordable(f"it computes in {tensor.dtype}")
        return base, offset, native.STEP_DTYPES[tensor.dtype], *_padded(strides, 0)

    def _add(self, op: str, shape: Iterable[int], operands: list[Words], numbers: Iterable[int] = ()) -> _Step:
        self._steps.append(_Step(op, _padded(shape, 1), operands, list(numbers)))
        return self._steps[-1]

    def map(self, op: str, out: Tensor, *inputs: Tensor | float) -> None:
        """Element by element, with broadcasting."""
        if not out.numel():
            return
        given = [
            x if isinstance(x, Tensor) else self.constant(out.new_full((), x, dtype=torch.float32)) for x in inputs
        ]
        tensors = [out, *(tensor.expand(out.shape) for tensor in given)]
        # Rows as long as they can be: dimensions in the output's order, merged where every tensor allows it.
        dims: list[tuple[int, list[int]]] = []
        for dim in sorted((dim for dim, size in enumerate(out.shape) if size > 1), key=out.stride, reverse=True):
            size, strides = out.shape[dim], [tensor.stride(dim) for tensor in tensors]
            merges = dims and dims[-1][1] == [size * stride for stride in strides]
            dims.append((size * dims.pop()[0] if merges else size, strides))
        is_exact = out.is_floating_point() or (op in _ON_INDICES and given[0].dtype == out.dtype)
        dtypes = native.STEP_DTYPES if is_exact or (out.dtype == torch.bool and op in _ON_MASKS) else native.DTYPES
        operands = [
            self._operand(tensor, (strides[at] for _, strides in dims), dtypes) for at, tensor in enumerate(tensors)
        ]
        self._add(op, (size for size, _ in dims), operands)

    def along(self, op: str, dim: int, out: Tensor, x: Tensor, indices: Tensor | None = None) -> None:
        """A reduction, softmax or top-k. `out` keeps the dimension `dim`."""
        out, x = out.movedim(dim, -1), x.movedim(dim, -1)
        operands = [self._operand(tensor, tensor.stride()) for tensor in (out, x)]
        if indices is not None:
            if not indices.movedim(dim, -1).is_contiguous():
                raise NotRecordable("it ranks along a dimension that is not the last")
            operands.append(self._operand(indices, dtypes=_INDICES))
        self._add(op, x.shape, operands, out.shape[-1:])

    def indexed(self, op: str, out: Tensor, x: Tensor, indices: Tensor, size: int, stride: int) -> None:
        """All three have one shape. An index moves the place in `x` for "take", and in `out` for "put"."""
        operands = [self._operand(out, out.stride()), self._operand(x, x.stride())]
        self._add(op, out.shape, [*operands, self._operand(indices, indices.stride(), _INDICES)], (size, stride))

    def dense(self, out: Tensor, x: Tensor, weight: Tensor) -> None:
        """out [m, n] = x [m, k] @ weight [n, k].T"""
        if x.stride(1) != 1 or not suits_dense(len(x), weight):
            raise NotRecordable("it has a floating-point matmul that torch runs faster")
        self._add("dense", (len(x), *weight.shape), [self._operand(t, t.stride()) for t in (out, x, weight)])

    def packed(self, out: Tensor, x: Tensor, weight: QuantizedWeight, bias: Tensor | None, ids: Tensor | None) -> None:
        """The operands are as `operands.checked_for_c` gives them. Layers that read one input share a step."""
        if any(self._locate(part)[0] != _CONSTANT for part in weight.replace(input_scale=None).tensors().values()):
            raise NotRecordable("its packed weights are not contiguous")
        shape = (x.numel() // weight.in_features, 1 if ids is None else ids.shape[1])
        inputs = [self._operand(x), self._operand(ids, dtypes=_INDICES), self._operand(weight.input_scale)]
        words = native.describe(weight)
        shared = words[native.JOINED_FROM :]
        # Joining runs this layer earlier, before a bias that is not a constant would be ready.
        key = str((shape, inputs, shared, None if bias is None or self._locate(bias)[0] == _CONSTANT else id(out)))
        step = self._joinable.get(key)
        if step is None or len(step.operands) == len(inputs) + 2 * native.extension.MOST_JOINED:
            step = self._joinable[key] = self._add("packed", shape, inputs)
        step.operands.extend([self._operand(out), self._operand(bias)])
        step.numbers.extend(words)

    def attend(
        self,
        query: Tensor,
        key: Tensor | None,
        value: Tensor | None,
        scale: float,
        cap: float = 0.0,
        sinks: Tensor | None = None,
        heads: Heads | None = None,
    ) -> Tensor:
        """From [batch, heads, tokens, size] to [batch, tokens, heads, size]. The past comes with each run.

        Cross-attention has no new key and value, and gives the `heads` of its past instead.
        """
        new = None if key is None or value is None else (key, value)
        if len(self._attentions) != (0 if new else 1) or query.dim() != 4:
            raise NotRecordable("it does not attend once to its own tokens, and then at most once to an encoder's")
        heads, (batch, count, tokens, size) = Heads.of(*new) if new else heads, query.shape
        if heads is None or not heads.number or count % heads.number or (new and new[0].shape[2] != tokens):
            raise NotRecordable("its keys and values are not laid out as usual")
        if (batch, size) != (heads.batch, heads.key_size) or query.stride(3) != 1:
            raise NotRecordable("its queries are not laid out as usual")
        if max(heads.key_size, heads.value_size) > native.extension.MOST_HEAD_SIZE:
            raise NotRecordable(f"its heads are wider than {native.extension.MOST_HEAD_SIZE}")
        if sinks is not None and sinks.shape != (count,):
            raise NotRecordable("it does not have one attention sink a head")
        out = self.new(query.new_zeros(batch, tokens, count, heads.value_size))
        if new:
            self.pause()
        operands = [self._operand(t, () if t is None else t.stride()) for t in (out, query, key, value, sinks)]
        numbers = len(self._attentions), tokens, heads.value_size, *struct.unpack("2I", struct.pack("2f", scale, cap))
        places = new and (self.place(new[0]), self.place(new[1]))
        self._attentions.append(Attention(heads, count, tokens, len(self._steps) + 1, self.place(out), places))
        self._add("attend", (batch, count, heads.number, size), operands, numbers)
        return out

    def pause(self) -> None:
        """Marks the one place where Python may step in."""
        if self._pause is not None:
            raise NotRecordable("several of its parts use the cache")
        self._pause = len(self._steps)

    def place(self, tensor: Tensor) -> Place:
        base, offset = self._locate(tensor)
        if base != _WORKING:
            raise NotRecordable("it hands on a tensor that it did not compute")
        return Place(tensor.dtype, tuple(tensor.shape), tensor.stride(), offset // tensor.element_size())

    def finish(self, outputs: Sequence[Tensor]) -> Program:
        if self._bases + len(outputs) > native.extension.MOST_BASES:
            raise NotRecordable("it has too many inputs and outputs")
        copies = [output.new_empty(output.shape) for output in outputs]
        for base, (copy, output) in enumerate(zip(copies, outputs, strict=True), self._bases):
            self._places[_storage(copy)] = base, 0
            self.map("copy", copy, output)
        steps = list(map(_encode, self._steps))
        starts = [0, *itertools.accumulate(map(len, steps))]
        attentions = tuple(each._replace(end=starts[each.end]) for each in self._attentions)
        pause = starts[-1 if self._pause is None else self._pause]
        return Program(b"".join(steps), pause, self._memory_bytes, copies, attentions, self._constants)
