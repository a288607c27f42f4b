"""Stands for a float weight while a model that is quantized already is quantized again."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from hf_quant_kernels import QuantizedWeight, Scheme, dequantize

from ..utils import compat

_aten = torch.ops.aten


class ExpandingWeight(Tensor):
    """Each operation on it expands the packed weight anew, and keeps nothing. It cannot be written to."""

    read: Callable[[], QuantizedWeight]
    scheme: Scheme
    transposed: bool  # it is [..., K, N]
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(
        cls, read: Callable[[], QuantizedWeight], scheme: Scheme, like: Tensor, device: torch.device, transposed: bool
    ) -> "ExpandingWeight":
        """`like` has the float weight's shape and dtype."""
        with torch.inference_mode(False):
            weight = Tensor._make_wrapper_subclass(cls, like.shape, like.stride(), dtype=like.dtype, device=device)
        weight.read, weight.scheme, weight.transposed = read, scheme, transposed
        setattr(weight, compat.IS_INITIALIZED, True)
        return weight

    def _expand(self, device: torch.device | None = None, expert: int | None = None) -> Tensor:
        packed = self.read() if expert is None else self.read().expert(expert)
        dense = dequantize(packed.to(device or self.device), self.dtype)
        dense = dense.mT if self.transposed else dense
        return dense.contiguous() if self.is_contiguous() else dense.mT.contiguous().mT

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, first = kwargs or {}, args[0]
        if isinstance(first, cls):
            if func._schema.is_mutable:
                raise RuntimeError("The weights of a quantized source cannot be changed in place.")
            # A matmul keeps the transposed weight for its backward pass, so that must not be a float copy either.
            is_swap = func is _aten.transpose.int and {dim % first.dim() - first.dim() for dim in args[1:]} == {-1, -2}
            if (turns := is_swap or func is _aten.t.default) or func in (_aten.detach.default, _aten.alias.default):
                like = torch.empty_strided(first.shape, first.stride(), dtype=first.dtype, device="meta")
                return cls(
                    first.read, first.scheme, like.mT if turns else like, first.device, first.transposed != turns
                )
            if func is _aten.select.int and first.dim() == 3 and args[1] == 0:
                return first._expand(expert=args[2])
            if func is _aten._to_copy.default:  # the packed weight is the smaller one to move
                return func(first._expand(kwargs.get("device")), **kwargs)
        args, kwargs = tree_map_only(cls, cls._expand, (args, kwargs))
        return func(*args, **kwargs)


def expanded(tensor: Tensor, device: torch.device | None = None) -> Tensor:
    """An ordinary tensor with its values."""
    if isinstance(tensor, ExpandingWeight):
        return tensor._expand(device)
    return tensor if device is None else tensor.to(device)
