"""A dispatch mode that takes torch's larger operations apart, so that a recorder need know only a few."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _pop_mode, _push_mode

from ..faults import NotRecordable

aten = torch.ops.aten


def _power(x: Tensor, exponent: float) -> Any:
    if exponent not in (2, 3, -0.5):
        return NotImplemented
    return x.rsqrt() if exponent < 0 else x * x if exponent == 2 else x * x * x


def _clamp(x: Tensor, min: float | None = None, max: float | None = None) -> Tensor:
    x = x if min is None else x.clamp_min(min)
    return x if max is None else x.clamp_max(max)


def _gelu(x: Tensor, approximate: str = "none") -> Tensor:
    wide = x.float()
    if approximate == "tanh":
        share = (wide * (wide * wide * 0.044715 + 1) * math.sqrt(8 / math.pi)).sigmoid()
    else:
        share = (wide * math.sqrt(0.5)).erf() * 0.5 + 0.5
    return (wide * share).to(x.dtype)


def _layer_norm(x: Tensor, shape: list[int], weight: Any, bias: Any, epsilon: float) -> Any:
    if len(shape) != 1:
        return NotImplemented
    wide = x.float()
    mean = wide.mean(-1, keepdim=True)
    centred = wide - mean
    scale = ((centred * centred).mean(-1, keepdim=True) + epsilon).rsqrt()
    out = centred * scale if weight is None else centred * scale * weight
    return (out if bias is None else out + bias).to(x.dtype), mean, scale


def _add_product(bias: Tensor, a: Tensor, b: Tensor, beta: float = 1, alpha: float = 1) -> Any:
    if beta != 1 or alpha != 1:
        return NotImplemented
    return a.mm(b) + bias


_RULES: dict[Any, Callable[..., Any]] = {
    aten.pow.Tensor_Scalar: _power,
    aten.neg.default: lambda x: x * -1,
    aten.relu.default: lambda x: x.clamp_min(0),
    aten.clamp.default: _clamp,
    aten.clamp_.default: lambda x, *limits, **named: x.copy_(_clamp(x, *limits, **named)),
    aten.gelu.default: _gelu,
    aten.native_layer_norm.default: _layer_norm,
    aten.addmm.default: _add_product,
    aten.stack.default: lambda parts, dim=0: torch.cat([part.unsqueeze(dim) for part in parts], dim),
}


class DecomposingMode(TorchDispatchMode):
    # torch's own methods also set flags of the whole process, which threads that record at once would leave wrong.
    def __enter__(self) -> Any:
        _push_mode(self)
        return self

    def __exit__(self, *exception: Any) -> None:
        _pop_mode()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """For steps that no operation of torch's stands for."""
        self.__exit__()
        try:
            yield
        finally:
            self.__enter__()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if subclasses := [kind for kind in types if kind is not Tensor]:
            raise NotRecordable(f"it computes on a {subclasses[0].__name__}")
        with self:
            # In inference mode, torch hands over operations that it would otherwise have taken apart.
            out = _RULES.get(func, func.decompose)(*args, **kwargs)
        return self.record(func, args, kwargs) if out is NotImplemented else out

    def record(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Runs an operation that has no parts."""
        raise NotImplementedError
