"""What native kernels check before a pointer leaves Python."""

from collections.abc import Iterable

import torch
from torch import Tensor

from . import routing
from .weight import FLOATS, QuantizedWeight

_checked: set[tuple[object, ...]] = set()


def checked(
    x: Tensor, weight: QuantizedWeight, bias: Tensor | None, ids: Tensor | None
) -> tuple[Tensor, QuantizedWeight, Tensor | None, Tensor | None]:
    """The same operands, contiguous, with ids as int64. Raises if they do not fit."""
    codes, tensors, device = weight.codes, weight.tensors(), x.device
    # The full check costs more than a small matmul, so it runs once for each signature.
    layouts = [(field, tensor.shape, tensor.dtype, tensor.device) for field, tensor in tensors.items()]
    signature = (weight.scheme, weight.in_features, device, ids is None, *layouts)
    if signature not in _checked:
        weight.check()
        if codes.device != device:
            raise ValueError(f"the input is on {device} and the weight on {codes.device}")
        if codes.dim() != (2 if ids is None else 3):
            raise ValueError(f"{'a linear layer' if ids is None else 'experts'} cannot use a weight of {weight.shape}")
        if weight.scales.dtype not in FLOATS:
            raise ValueError(f"scales must be float32, float16 or bfloat16, not {weight.scales.dtype}")
        _checked.add(signature)
    if x.dtype not in FLOATS or x.shape[-1:] != (weight.in_features,):
        raise ValueError(f"a weight of {weight.shape} cannot take a {x.dtype} input of {tuple(x.shape)}")
    if not all(map(Tensor.is_contiguous, tensors.values())):
        weight = weight.map(Tensor.contiguous)
    if bias is not None:
        if bias.shape != codes.shape[:1] or bias.device != device:
            raise ValueError(f"a weight of {weight.shape} cannot take a bias of {tuple(bias.shape)} on {bias.device}")
        bias = bias.contiguous()
    if ids is not None:
        if x.dim() != 2 or ids.dim() != 2 or len(ids) != len(x) or ids.device != device:
            raise ValueError(f"expert ids {tuple(ids.shape)} on {ids.device} do not fit inputs {tuple(x.shape)}")
        ids = ids.long().contiguous()
    return x.contiguous(), weight, bias, ids


def checked_for_c(
    x: Tensor, weight: QuantizedWeight, bias: Tensor | None, ids: Tensor | None
) -> tuple[Tensor, QuantizedWeight, Tensor | None, Tensor | None]:
    """Also with the bias in x's dtype, and a static scale in float32."""
    x, weight, bias, ids = checked(x, weight, bias, ids)
    if weight.input_scale is not None:
        weight = weight.replace(input_scale=weight.input_scale.float())
    return x, weight, None if bias is None else bias.to(x.dtype), ids


def is_order_for(order: Tensor | None, ids: Tensor, weight: QuantizedWeight) -> bool:
    """Whether it could be what `route` gives for these ids."""
    pairs, experts = ids.numel(), weight.shape[0]
    if order is None:
        return not routing.is_sorted(pairs, experts)
    wanted = (routing.order_length(pairs, experts),), torch.int32, ids.device, True
    return (order.shape, order.dtype, order.device, order.is_contiguous()) == wanted


def paired(x: Tensor, weight: QuantizedWeight, ids: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """Where each expert rounds or transforms in its own way, each (token, expert) pair is an input of its own."""
    if ids is None or (weight.input_scale is None and not weight.scheme.has_own_transform):
        return x, ids
    return x[:, None].expand(*ids.shape, -1).contiguous().flatten(0, 1), ids.view(-1, 1)


def extents(tensors: Iterable[Tensor | None]) -> list[tuple[int, int]]:
    """Where a layer's tensors lie. One that was cut short still starts at the same address."""
    return sorted([(tensor.data_ptr(), tensor.nbytes) for tensor in tensors if tensor is not None])
