"""Writes the steps of csrc/program.h. Tensors stand for places in memory, so a view needs no step of its own."""

import struct
from array import array
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..cpu import native
from ..weight import QuantizedWeight
from .program import Heads, Place, Program

# The first two bases of a call: none, for constants, and the working memory. Inputs and then outputs follow.
_CONSTANT, _WORKING = 0, 1
# Past this, a float matmul of several rows is faster in torch.
_MOST_DENSE_WORK = 1 << 22

Words = Sequence[int]


class NotRecordable(Exception):
    """Says what a program cannot do, as the end of a sentence about a module."""


class _Step(NamedTuple):
    op: str  # a key of `native.OPS`
    shape: Words
    operands: list[Words]
    numbers: list[int]


def _padded(values: Iterable[int], filler: int) -> list[int]:
    values = list(values)
    if len(values) > native.extension.DIMS:
        raise NotRecordable(f"it computes on more than {native.extension.DIMS} dimensions")
    return [filler] * (native.extension.DIMS - len(values)) + values


def _encode(steps: list[_Step]) -> bytes:
    words = array("Q")
    for op, shape, operands, numbers in steps:
        for part in ((native.OPS[op], len(operands), len(numbers)), shape, *operands, numbers):
            words.extend(part)
    return words.tobytes()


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
        self._attention: tuple[int, Heads, Place, Place, Place] | None = None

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

    def _operand(self, tensor: Tensor | None, strides: Iterable[int] = (), integers: bool = False) -> Words:
        if tensor is None:
            return [0] * (3 + native.extension.DIMS)
        if not (tensor.dtype == torch.int64 if integers else tensor.dtype in native.DTYPES):
            raise NotRecordable(f"it computes in {tensor.dtype}")
        return *self._locate(tensor), native.DTYPES.get(tensor.dtype, 0), *_padded(strides, 0)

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
        operands = [self._operand(tensor, (strides[at] for _, strides in dims)) for at, tensor in enumerate(tensors)]
        self._add(op, (size for size, _ in dims), operands)

    def along(self, op: str, dim: int, out: Tensor, x: Tensor, indices: Tensor | None = None) -> None:
        """A reduction, softmax or top-k. `out` keeps the dimension `dim`."""
        out, x = out.movedim(dim, -1), x.movedim(dim, -1)
        operands = [self._operand(tensor, tensor.stride()) for tensor in (out, x)]
        if indices is not None:
            if not indices.movedim(dim, -1).is_contiguous():
                raise NotRecordable("it ranks along a dimension that is not the last")
            operands.append(self._operand(indices, integers=True))
        self._add(op, x.shape, operands, out.shape[-1:])

    def dense(self, out: Tensor, x: Tensor, weight: Tensor) -> None:
        """out [m, n] = x [m, k] @ weight [n, k].T"""
        if x.stride(1) != 1 or weight.stride(1) != 1 or (len(x) > 1 and len(x) * weight.numel() > _MOST_DENSE_WORK):
            raise NotRecordable("it has a floating-point matmul that torch runs faster")
        self._add("dense", (len(x), *weight.shape), [self._operand(t, t.stride()) for t in (out, x, weight)])

    def packed(self, out: Tensor, x: Tensor, weight: QuantizedWeight, bias: Tensor | None, ids: Tensor | None) -> None:
        """The operands are as `operands.checked_for_c` gives them. Layers that read one input share a step."""
        if any(self._locate(part)[0] != _CONSTANT for part in weight.replace(input_scale=None).tensors().values()):
            raise NotRecordable("its packed weights are not contiguous")
        shape = (x.numel() // weight.in_features, 1 if ids is None else ids.shape[1])
        inputs = [self._operand(x), self._operand(ids, integers=True), self._operand(weight.input_scale)]
        words = native.describe(weight)
        shared = words[native.JOINED_FROM :]
        # Joining runs this layer earlier, before a bias that is not a constant would be ready.
        key = str((shape, inputs, shared, None if bias is None or self._locate(bias)[0] == _CONSTANT else id(out)))
        step = self._joinable.get(key)
        if step is None or len(step.operands) == len(inputs) + 2 * native.extension.MOST_JOINED:
            step = self._joinable[key] = self._add("packed", shape, inputs)
        step.operands.extend([self._operand(out), self._operand(bias)])
        step.numbers.extend(words)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """One token's [batch, heads, 1, size] each, to [batch, 1, heads, size]. The past comes with each run."""
        heads = Heads.of(key, value)
        if self._attention or heads is None or key.shape[2] != 1 or not heads.number or query.shape[1] % heads.number:
            raise NotRecordable("it does not attend once, for one token")
        if query.shape != (heads.batch, query.shape[1], 1, heads.key_size) or query.stride(3) != 1:
            raise NotRecordable("its queries are not laid out as usual")
        if max(heads.key_size, heads.value_size) > native.extension.MOST_HEAD_SIZE:
            raise NotRecordable(f"its heads are wider than {native.extension.MOST_HEAD_SIZE}")
        out = self.new(query.new_zeros(heads.batch, 1, query.shape[1], heads.value_size))
        self._attention = len(self._steps), heads, self._place(key), self._place(value), self._place(out)
        operands = [self._operand(tensor, tensor.stride()) for tensor in (out, query, key, value)]
        shape = heads.batch, query.shape[1], heads.number, heads.key_size
        self._add("attend", shape, operands, [heads.value_size, *struct.unpack("I", struct.pack("f", scale))])
        return out

    def _place(self, tensor: Tensor) -> Place:
        base, offset = self._locate(tensor)
        if base != _WORKING:
            raise NotRecordable("it does not compute its own keys and values")
        return Place(tensor.dtype, tuple(tensor.shape), tensor.stride(), offset // tensor.element_size())

    def finish(self, outputs: Sequence[Tensor]) -> Program:
        if self._attention is None:
            raise NotRecordable("it does not use transformers' attention interface")
        if self._bases + len(outputs) > native.extension.MOST_BASES:
            raise NotRecordable("it has too many inputs and outputs")
        copies = [output.new_empty(output.shape) for output in outputs]
        for base, (copy, output) in enumerate(zip(copies, outputs, strict=True), self._bases):
            self._places[_storage(copy)] = base, 0
            self.map("copy", copy, output)
        split, heads, key, value, attended = self._attention
        start, end = len(_encode(self._steps[:split])), len(_encode(self._steps[: split + 1]))
        steps = _encode(self._steps)
        return Program(steps, start, end, self._memory_bytes, copies, heads, key, value, attended, self._constants)
