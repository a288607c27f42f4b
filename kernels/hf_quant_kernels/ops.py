"""The calls that layers make. Custom ops serve autograd and `torch.compile`; eager inference skips them."""

import ast
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import routing
from .dispatch import Bound, Kernel, choose, reject
from .faults import KernelFault
from .scheme import Scheme
from .triton import unsupported_reason
from .weight import PARAMETERS, QuantizedWeight


def linear(x: Tensor, weight: QuantizedWeight, bias: Tensor | None = None, backend: str = "auto") -> Tensor:
    """`F.linear` of x [..., K] on a packed weight [N, K]. Gradients reach `x` and `bias`."""
    if _traced(x) or (bias is not None and _traced(bias)):
        return traced_linear(x, bias, *_flatten(weight, backend))
    return _run(x, weight, bias, None, backend)


def experts(
    x: Tensor, weight: QuantizedWeight, ids: Tensor, backend: str = "auto", order: Tensor | None = None
) -> Tensor:
    """Send each row of x [T, K] through its experts ids [T, S] of a stack [E, N, K], giving [T, S, N].

    Projections with the same pairs can share an `order` from `route`.
    """
    if _traced(x):
        return _op(x, None)(x, None, ids, order, *_flatten(weight, backend))
    return _run(x, weight, None, ids, backend, order)


def route(ids: Tensor, count: int, backend: str = "auto") -> Tensor | None:
    """The order of the pairs in `ids` [T, S] among `count` experts, or None if the kernel has no use for one."""
    on_triton = backend == "triton" or (backend == "auto" and ids.is_cuda)
    if not (on_triton and routing.is_sorted(ids.numel(), count)):
        return None
    return _route(ids, count) if is_recorded() or ids.is_meta else _sort(ids, count)


def _sort(ids: Tensor, count: int) -> Tensor:
    if unsupported_reason(ids.device):
        return routing.sort_pairs(ids, count)
    from .triton.sorting import sorter

    plain = ids.dtype == torch.int64 and ids.is_contiguous()
    return sorter(ids.device).get()(ids if plain else ids.long().contiguous(), count)


_route = torch.library.custom_op("hf_quant_kernels::route", _sort, mutates_args=())
_route.register_fake(lambda ids, count: ids.new_empty(routing.order_length(ids.numel(), count), dtype=torch.int32))


def prepare(weight: QuantizedWeight, bias: Tensor | None, dtype: torch.dtype, backend: str) -> None:
    """Choose a layer's kernel, and have one that checks itself at first launch do so for one row."""
    device = weight.codes.device
    kernel = choose(backend, weight.scheme, weight.in_features, dtype, device).kernel
    # Which binary experts run depends on how they are called.
    if kernel.checks_at_launch and weight.codes.dim() == 2:
        _run(torch.zeros(1, weight.in_features, dtype=dtype, device=device), weight, bias, None, backend)


def bind(x: Tensor, weight: QuantizedWeight, bias: Tensor | None, backend: str) -> Bound | None:
    """A quicker way to repeat a call that has just succeeded, without gradients, where the kernel has one."""
    return choose(backend, weight.scheme, weight.in_features, x.dtype, x.device).kernel.bind(x, weight, bias)


def _op(x: Tensor, bias: Tensor | None) -> Any:
    learns = torch.is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad))
    return _matmul if learns else torch.ops.hf_quant_kernels.infer.default


def is_recorded() -> bool:
    """Whether a tracer is watching, which would not see a call through raw pointers."""
    return torch.compiler.is_compiling() or torch.jit.is_tracing() or torch._C._len_torch_dispatch_stack() > 0


def _traced(x: Tensor) -> bool:
    return is_recorded() or (x.requires_grad and torch.is_grad_enabled()) or x.is_meta


def _on_a_kernel(
    work: Callable[[Kernel], Tensor], weight: QuantizedWeight, dtype: torch.dtype, device: torch.device, backend: str
) -> Tensor:
    """If the kernel fails at its first launch, the next one does the work, or `choose` raises."""
    while True:
        kernel = choose(backend, weight.scheme, weight.in_features, dtype, device).kernel
        try:
            return work(kernel)
        except KernelFault as fault:
            reject(kernel, weight.scheme, dtype, device, str(fault))


def _run(
    x: Tensor,
    weight: QuantizedWeight,
    bias: Tensor | None,
    ids: Tensor | None,
    backend: str,
    order: Tensor | None = None,
) -> Tensor:
    def multiply(kernel: Kernel) -> Tensor:
        return kernel.linear(x, weight, bias) if ids is None else kernel.experts(x, weight, ids, order)

    return _on_a_kernel(multiply, weight, x.dtype, x.device, backend)


def serialize(scheme: Scheme, in_features: int, backend: str, fields: list[str]) -> str:
    """All that a custom op needs beside a weight's tensors. As one value, it is one guard for `torch.compile`."""
    return " ".join([",".join(fields), backend, *[repr(value) for value in (in_features, *scheme)]])


@functools.cache
def _parse(settings: str) -> tuple[Scheme, int, str, list[str]]:
    fields, backend, *values = settings.split(" ")
    in_features, *scheme = map(ast.literal_eval, values)
    return Scheme(*scheme), in_features, backend, fields.split(",")


def _flatten(weight: QuantizedWeight, backend: str) -> tuple[list[Tensor], str]:
    fields = [field for field in PARAMETERS if getattr(weight, field) is not None]
    return [getattr(weight, field) for field in fields], serialize(weight.scheme, weight.in_features, backend, fields)


def unflatten(tensors: list[Tensor], settings: str) -> tuple[QuantizedWeight, str]:
    """A custom op's weight and backend."""
    scheme, in_features, backend, fields = _parse(settings)
    return QuantizedWeight(**dict(zip(fields, tensors, strict=True)), scheme=scheme, in_features=in_features), backend


def traced_linear(x: Tensor, bias: Tensor | None, tensors: list[Tensor], settings: str) -> Tensor:
    """`linear` as a custom op. `settings` come from `serialize`."""
    return _op(x, bias)(x, bias, None, None, tensors, settings)


def _multiply(
    x: Tensor, bias: Tensor | None, ids: Tensor | None, order: Tensor | None, tensors: list[Tensor], settings: str
) -> Tensor:
    weight, backend = unflatten(tensors, settings)
    return _run(x, weight, bias, ids, backend, order)


def _fake(x: Tensor, bias: Any, ids: Tensor | None, order: Any, tensors: list[Tensor], settings: str) -> Tensor:
    return x.new_empty(*(x.shape[:-1] if ids is None else ids.shape), tensors[0].shape[-2])


_matmul = torch.library.custom_op("hf_quant_kernels::matmul", _multiply, mutates_args=())
_matmul.register_fake(_fake)
# The same without autograd, whose Python wrapper costs a compiled model more than a small layer's matmul.
_library = torch.library.Library("hf_quant_kernels", "FRAGMENT")
_library.define(f"infer{torch.library.infer_schema(_multiply, mutates_args=())}")
_library.impl("infer", _multiply, "CompositeExplicitAutograd")
torch.library.register_fake("hf_quant_kernels::infer", _fake, lib=_library)


@torch.library.custom_op("hf_quant_kernels::input_gradient", mutates_args=())
def _input_gradient(grad: Tensor, ids: Tensor | None, tensors: list[Tensor], settings: str) -> Tensor:
    # Expanded again here, so that training never keeps a dense weight between the two passes.
    # The rounding of activations counts as the identity.
    weight, backend = unflatten(tensors, settings)
    weight = weight.replace(scheme=weight.scheme._replace(activations=None), input_scale=None)

    def dense(matrix: QuantizedWeight) -> Tensor:
        return _on_a_kernel(lambda kernel: kernel.expand(matrix, grad.dtype), matrix, grad.dtype, grad.device, backend)

    if ids is None:
        return (grad @ dense(weight)).to(grad.dtype)
    out = grad.new_zeros(len(ids), weight.in_features)
    for number in ids.unique().tolist():
        if 0 <= number < len(weight.codes):
            tokens, slots = torch.where(ids == number)
            out.index_add_(0, tokens, (grad[tokens, slots] @ dense(weight.expert(number))).to(out))
    return out


@_input_gradient.register_fake
def _(grad: Tensor, ids: Tensor | None, tensors: list[Tensor], settings: str) -> Tensor:
    return grad.new_empty(*(grad.shape[:-1] if ids is None else ids.shape[:1]), _parse(settings)[1])


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, _, ids, _, tensors, ctx.settings = inputs
    ctx.save_for_backward(ids, *tensors)


def _backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    ids, *tensors = ctx.saved_tensors
    to_x = _input_gradient(grad, ids, tensors, ctx.settings) if ctx.needs_input_grad[0] else None
    to_bias = grad.reshape(-1, grad.shape[-1]).sum(0) if ctx.needs_input_grad[1] else None
    return to_x, to_bias, None, None, [None] * len(tensors), None


_matmul.register_autograd(_backward, setup_context=_remember)
