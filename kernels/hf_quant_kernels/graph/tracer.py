"""Notes torch's operations as they run. Tensors are known by their storage, so a view needs no node."""

import itertools
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..faults import NotRecordable
from .decomposing import DecomposingMode, aten
from .nodes import Graph, Node, Ref, found_in, replaced

# Their shapes depend on the data only if an index is a mask.
_INDEXING = (aten.index.Tensor, aten.index_put.default, aten.index_put_.default)


def _waits_for_values(func: Any, args: Any) -> bool:
    if func in _INDEXING:
        return any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in args[1])
    return torch.Tag.data_dependent_output in func.tags or torch.Tag.dynamic_output_shape in func.tags


class Tracer(DecomposingMode):
    """What is computed from no tensor of the model's and no input is a constant, and is not computed again."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device, self._numbers = device, itertools.count()
        self._buffers: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._nodes: list[Node] = []
        self._held: dict[int, Tensor] = {}
        self._constants: set[int] = set()

    def _new_buffer(self, tensor: Tensor) -> Ref:
        buffer = self._buffers[tensor.untyped_storage()] = next(self._numbers)
        return Ref.of(buffer, tensor)

    def ref(self, tensor: Tensor) -> Ref:
        """A tensor that no node has made is held, and read afresh on each run."""
        if tensor.untyped_storage() not in self._buffers:
            whole = tensor.detach()
            self._held[self._new_buffer(tensor).buffer] = whole.as_strided((1,), (1,), 0) if whole.numel() else whole
        return Ref.of(self._buffers[tensor.untyped_storage()], tensor)

    def add(self, op: Any, args: Sequence[Any], results: Sequence[Tensor], **kwargs: Any) -> None:
        """A node that gives the `results`, which must be new tensors."""
        refs, named = replaced((tuple(args), kwargs), Tensor, self.ref)
        self._nodes.append(Node(op, refs, named, tuple(map(self._new_buffer, results))))

    def finish(self, outputs: Sequence[Tensor]) -> Graph:
        refs = list(map(self.ref, outputs))
        return Graph(self._nodes, self._held, refs)

    def record(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if torch.Tag.nondeterministic_seeded in func.tags:
            raise NotRecordable("it draws random numbers")
        if func is aten.lift_fresh.default:
            self._constants.add(self.ref(args[0]).buffer)
        given = found_in((args, kwargs), Tensor)
        is_constant = all(self.ref(tensor).buffer in self._constants for tensor in given)
        if not is_constant and _waits_for_values(func, args):
            raise NotRecordable("it reads a tensor's values in Python")
        if func._schema.is_mutable:
            return self._in_place(func, args, kwargs)
        result = func(*args, **kwargs)
        results = found_in(result, Tensor)
        if all(tensor.untyped_storage() in self._buffers for tensor in results):  # views
            return result
        if is_constant:
            self._constants.update(self.ref(tensor).buffer for tensor in results)
        elif {tensor.device for tensor in results} - {tensor.device for tensor in given}:
            raise NotRecordable("it moves a tensor between devices")
        elif any(tensor.storage_offset() or tensor.untyped_storage() in self._buffers for tensor in results):
            raise NotRecordable(f"it uses {func}")
        else:
            self.add(func, args, results, **kwargs | ({"device": self._device} if kwargs.get("device") else {}))
        return result

    def _in_place(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)
        if any(argument.alias_info and argument.alias_info.is_write for argument in func._schema.arguments[1:]):
            raise NotRecordable(f"it uses {func}")
        target, (refs, named) = args[0], replaced((args, kwargs), Tensor, self.ref)
        old = refs[0].buffer
        if old in self._held and old not in self._constants:
            raise NotRecordable("it changes its inputs or its own tensors")
        whole = Ref(old, target.dtype, (target.untyped_storage().nbytes() // target.itemsize,), (1,))
        if old in self._constants:
            self._held[old] = whole.within(self._held[old]).clone()
        self._nodes.append(Node(func, refs, named, (self._new_buffer(target),), whole))
        return func(*args, **kwargs)
