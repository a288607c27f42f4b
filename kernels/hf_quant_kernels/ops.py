"""The calls that layers make. Custom ops serve autograd and `torch.compile`; eager inference skips them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .cpu import BoundLinear, CpuKernel
from .dispatch import choose
from .reference import dequantize
from .weight import QuantizedWeight, Scheme


def linear(x: Tensor, weight: QuantizedWeight, bias: Tensor | None = None, backend: str = "auto") -> Tensor:
    """`F.linear` on a packed weight. Gradients reach `x` and `bias`."""
    if _traced(x) or (bias is not None and _traced(bias)):
        return _op(x, bias)(x, bias, None, *_flatten(weight), backend)
    return _run(x, weight, bias, None, backend)


def experts(x: Tensor, weight: QuantizedWeight, ids: Tensor, backend: str = "auto") -> Tensor:
    """Send each row of x [T, K] through its experts ids [T, S] of a stack [E, N, K], giving [T, S, N]."""
    if _traced(x):
        return _op(x, None)(x, None, ids, *_flatten(weight), backend)
    return _run(x, weight, None, ids, backend)


def bind(x: Tensor, weight: QuantizedWeight, bias: Tensor | None, backend: str) -> BoundLinear | None:
    """A quicker way to repeat `linear` without gradients on inputs like `x`, where the kernel has one."""
    kernel = choose(backend, weight.scheme, weight.in_features, x.dtype, x.device).kernel
    # A static scale or a bias that must be cast is copied on each call, so it has no fixed address.
    fixed = weight.input_scale is None and (bias is None or bias.dtype == x.dtype)
    return BoundLinear(kernel, x, weight, bias) if isinstance(kernel, CpuKernel) and fixed else None


def _op(x: Tensor, bias: Tensor | None) -> Any:
    learns = torch.is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad))
    return _matmul if learns else torch.ops.hf_quant_kernels.infer.default


def is_recorded() -> bool:
    """Whether a tracer is watching, which would not see a call through raw pointers."""
    return torch.compiler.is_compiling() or torch.jit.is_tracing() or torch._C._len_torch_dispatch_stack() > 0


def _traced(x: Tensor) -> bool:
    return is_recorded() or (x.requires_grad and torch.is_grad_enabled()) or x.is_meta


def _run(x: Tensor, weight: QuantizedWeight, bias: Tensor | None, ids: Tensor | None, backend: str) -> Tensor:
    kernel = choose(backend, weight.scheme, weight.in_features, x.dtype, x.device).kernel
    return kernel.linear(x, weight, bias) if ids is None else kernel.experts(x, weight, ids)


# A custom op takes tensors and integers, so the scheme's words travel as their places in these.
_NUMBERS: tuple[Any, ...] = ("int", "fp8")
_ACTIVATIONS: tuple[Any, ...] = (None, "dynamic", "static")
_ZEROS: tuple[Any, ...] = ("none", "int", "float")


def _flatten(weight: QuantizedWeight) -> tuple[Any, ...]:
    bits, group_size, axis, zero_point, number, activations, shared_rows = weight.scheme
    words = [_ZEROS.index(zero_point), _NUMBERS.index(number), _ACTIVATIONS.index(activations)]
    layout = [weight.in_features, bits, group_size or 0, axis, *words, shared_rows or 0]
    return weight.codes, weight.scales, weight.zeros, weight.input_scale, layout


def unflatten(tensors: Sequence[Any], layout: list[int]) -> QuantizedWeight:
    in_features, bits, group_size, axis, zero_point, number, activations, shared_rows = layout
    words = _ZEROS[zero_point], _NUMBERS[number], _ACTIVATIONS[activations]
    scheme = Scheme(bits, group_size or None, axis, *words, shared_rows or None)
    return QuantizedWeight(tensors[0], tensors[1], tensors[2], scheme, in_features, tensors[3])


def _multiply(
    x: Tensor,
    bias: Tensor | None,
    ids: Tensor | None,
    codes: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    input_scale: Tensor | None,
    layout: list[int],
    backend: str,
) -> Tensor:
    return _run(x, unflatten((codes, scales, zeros, input_scale), layout), bias, ids, backend)


def _fake(x: Tensor, bias: Tensor | None, ids: Tensor | None, codes: Tensor, *_: Any) -> Tensor:
    return x.new_empty(*(x.shape[:-1] if ids is None else ids.shape), codes.shape[-2])


_matmul = torch.library.custom_op("hf_quant_kernels::matmul", _multiply, mutates_args=())
_matmul.register_fake(_fake)
# The same without autograd, whose Python wrapper costs a compiled model more than a small layer's matmul.
_library = torch.library.Library("hf_quant_kernels", "FRAGMENT")
_library.define(f"infer{torch.library.infer_schema(_multiply, mutates_args=())}")
_library.impl("infer", _multiply, "CompositeExplicitAutograd")
torch.library.register_fake("hf_quant_kernels::infer", _fake, lib=_library)


@torch.library.custom_op("hf_quant_kernels::input_gradient", mutates_args=())
def _input_gradient(
    grad: Tensor, ids: Tensor | None, codes: Tensor, scales: Tensor, zeros: Tensor | None, layout: list[int]
) -> Tensor:
    # Expanded again here, so that training never keeps a dense weight between the two passes.
    # The rounding of activations counts as the identity.
    weight = unflatten((codes, scales, zeros, None), layout)
    if ids is None:
        return (grad @ dequantize(weight, grad.dtype)).to(grad.dtype)
    out = grad.new_zeros(len(ids), weight.in_features)
    for number in ids.unique().tolist():
        if 0 <= number < len(codes):
            tokens, slots = torch.where(ids == number)
            out.index_add_(0, tokens, (grad[tokens, slots] @ dequantize(weight.expert(number), grad.dtype)).to(out))
    return out


@_input_gradient.register_fake
def _(grad: Tensor, ids: Tensor | None, *weight: Any) -> Tensor:
    return grad.new_empty(*(grad.shape[:-1] if ids is None else ids.shape[:1]), weight[-1][0])


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[2:6])
    ctx.layout = inputs[7]


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    to_x = _input_gradient(grad, *ctx.saved_tensors, ctx.layout) if ctx.needs_input_grad[0] else None
    to_bias = grad.reshape(-1, grad.shape[-1]).sum(0) if ctx.needs_input_grad[1] else None
    return to_x, to_bias, *[None] * 7


_matmul.register_autograd(_backward, setup_context=_remember)
