"""Most CPUs multiply 16-bit floats ten to fifty times more slowly than float32, even with the casts counted."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only


class _Linear(torch.autograd.Function):
    """Keeps the 16-bit weight for the backward pass. Autograd would keep a float32 copy of the whole model."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x if weight.requires_grad else None, weight)
        return F.linear(x.float(), weight.float()).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None]:
        (x, weight), wide = ctx.saved_tensors, gradient.float()
        of_weight = None if x is None else wide.reshape(-1, len(weight)).T @ x.reshape(-1, x.shape[-1]).float()
        return wide @ weight.float(), of_weight


class _GroupedMatmul(torch.autograd.Function):
    """Experts: `x` [S, K] is sorted by expert, `weight` is [E, K, N], and `ends` [E] says where each one's rows end."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        bounds = enumerate(pairwise([0, *ends.tolist()]))
        ctx.rows = {expert: slice(start, end) for expert, (start, end) in bounds if start < end}
        product = x.new_zeros(len(x), weight.shape[-1])
        for expert, rows in ctx.rows.items():
            product[rows] = x[rows].float() @ weight[expert].float()
        return product

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None, None]:
        (x, weight), wide = ctx.saved_tensors, gradient.float()
        of_x, of_weight = torch.zeros_like(x), torch.zeros_like(weight) if weight.requires_grad else None
        for expert, rows in ctx.rows.items():
            of_x[rows] = wide[rows] @ weight[expert].float().T
            if of_weight is not None:
                of_weight[expert] = x[rows].float().T @ wide[rows]
        return of_x, of_weight, None


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    product = _Linear.apply(input, weight)
    return product if bias is None else product + bias


class Float32Matmuls(TorchFunctionMode):
    """Within it, this thread's 16-bit linear layers, experts and attention compute in float32 on a CPU."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_matmul = func in (F.linear, torch.addmm, torch._grouped_mm, F.scaled_dot_product_attention)
        if not (is_matmul and len(args) > 1 and args[1].is_cpu and args[1].dtype.itemsize == 2):
            return func(*args, **kwargs)
        if func is F.linear and args[1].dim() == 2:
            return _linear(*args, **kwargs)
        if func is torch.addmm and not kwargs:
            return _linear(args[1], args[2].T, args[0])
        options = {name for name, value in kwargs.items() if value is not None}
        if func is torch._grouped_mm and options == {"offs"} and [x.dim() for x in args] == [2, 3]:
            return _GroupedMatmul.apply(*args, kwargs["offs"])
        if func is F.scaled_dot_product_attention and torch.is_grad_enabled():  # only its backward pass is slow
            wide, named = tree_map_only(Tensor, lambda t: t.float() if t.is_floating_point() else t, (args, kwargs))
            return func(*wide, **named).to(args[0].dtype)
        return func(*args, **kwargs)
