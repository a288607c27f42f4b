"""One layer's calls, with all checks made and all arguments settled, for each shape of input that it has seen."""

import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from ..operands import extents, is_order_for
from ..weight import QuantizedWeight
from . import matmul, programs

# Prompts come in every length, and each is seen once.
_MOST_SHAPES = 16


class BoundMatmul:
    """It holds no tensor, so a layer that is offloaded or replaced frees its memory."""

    def __init__(self, weight: QuantizedWeight, bias: Tensor | None, dtype: torch.dtype) -> None:
        tensors = weight.tensors() | ({} if bias is None else {"bias": bias})
        self._tensors = {field: weakref.ref(tensor) for field, tensor in tensors.items()}
        self._scheme, self._width, self._dtype, self._device = (
            weight.scheme,
            weight.in_features,
            dtype,
            weight.codes.device,
        )
        self._shapes = [(tensor.shape, tensor.dtype) for tensor in tensors.values()]
        self._calls: dict[Any, programs.BoundCall] = {}
        self._extents = known = extents(tensors.values())
        # Once memory is freed, its address may come back as another tensor.
        self._watched = [weakref.ref(t.untyped_storage(), lambda _: known.clear()) for t in tensors.values()]

    def __call__(
        self, x: Tensor, tensors: Iterable[Tensor | None], ids: Tensor | None = None, order: Tensor | None = None
    ) -> Tensor | None:
        """`tensors` are the layer's own now. None means that this call must take the ordinary way."""
        if (
            type(x) is not Tensor
            or x.dtype is not self._dtype
            or x.device != self._device
            or not x.is_contiguous()
            or x.data_ptr() % 16
            or extents(tensors) != self._extents
        ):
            return None
        key: Any = x.shape
        if ids is not None:
            if ids.dtype is not torch.int64 or ids.device != self._device or not ids.is_contiguous():
                return None
            key = key, ids.shape, None if order is None else order.shape
        call = self._calls.get(key) or self._bind(key, x, ids, order)
        return None if call is None else call(x, ids, order)

    def _bind(self, key: Any, x: Tensor, ids: Tensor | None, order: Tensor | None) -> programs.BoundCall | None:
        held: dict[str, Any] = {field: reference() for field, reference in self._tensors.items()}
        if [None if tensor is None else (tensor.shape, tensor.dtype) for tensor in held.values()] != self._shapes:
            return None
        bias = held.pop("bias", None)
        weight = QuantizedWeight(**held, scheme=self._scheme, in_features=self._width)
        shape = tuple(x.shape[:-1] if ids is None else ids.shape)
        if x.shape[-1:] != (weight.in_features,) or 0 in shape or (ids is None) != (weight.codes.dim() == 2):
            return None
        if ids is not None and (len(shape) != 2 or x.shape[:-1] != shape[:1] or not is_order_for(order, ids, weight)):
            return None
        program = matmul.program_for(programs.case_of(weight, bias, x.dtype, shape), x.device).checked
        if program is None:
            return None
        if len(self._calls) >= _MOST_SHAPES:
            self._calls.clear()
        call = self._calls[key] = program.bind(weight, bias, shape)
        return call
