"""The Triton kernels, for CUDA and ROCm. Triton itself is imported on first use."""

import functools
import importlib
import os
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ..operands import checked, is_order_for
from ..scheme import Scheme
from ..weight import FLOATS, QuantizedWeight

if TYPE_CHECKING:
    from .bound import BoundMatmul


@functools.cache
def why_missing() -> str | None:
    try:
        importlib.import_module(".bound", __name__)
    except ImportError as error:
        return "Triton is not installed" if error.name == "triton" else f"Triton does not import ({error})"
    return None


def unsupported_reason(device: torch.device) -> str | None:
    """Why no Triton kernel can run on `device`, or None if they can."""
    if device.type != "cuda" and os.environ.get("TRITON_INTERPRET") != "1":
        return f"it needs a CUDA or ROCm GPU, and the layer is on {device}"
    return why_missing()


class TritonKernel:
    name = "triton"
    numbers = ("int", "fp8", "nvfp4", "mxfp4", "trellis")
    checks_at_launch = True  # it has a binary for each shape

    def serves(self, device: torch.device) -> bool:
        return device.type == "cuda"  # torch calls ROCm devices "cuda" too

    def refusal(self, scheme: Scheme, in_features: int, dtype: torch.dtype, device: torch.device) -> str | None:
        if scheme.number not in self.numbers:
            return f"it does not run {scheme.number} weights"
        return unsupported_reason(device) or (None if dtype in FLOATS else f"it does not compute in {dtype}")

    def linear(self, x: Tensor, weight: QuantizedWeight, bias: Tensor | None) -> Tensor:
        from . import matmul

        return matmul.multiply(*checked(x, weight, bias, None), None)

    def experts(self, x: Tensor, weight: QuantizedWeight, ids: Tensor, order: Tensor | None = None) -> Tensor:
        from . import matmul

        if order is not None and not is_order_for(order, ids, weight):
            raise ValueError(
                f"an order of {tuple(order.shape)} was not made for these ids and a weight of {weight.shape}"
            )
        return matmul.multiply(*checked(x, weight, None, ids), order)

    def expand(self, weight: QuantizedWeight, dtype: torch.dtype) -> Tensor:
        from . import matmul

        no_rows = weight.codes.new_empty(0, weight.in_features, dtype=dtype)
        return matmul.expand(checked(no_rows, weight, None, None)[1], dtype)

    def bind(self, x: Tensor, weight: QuantizedWeight, bias: Tensor | None) -> "BoundMatmul | None":
        from . import bound, matmul

        tensors = [tensor for tensor in (*weight.tensors().values(), bias) if tensor is not None]
        # Any other tensor is copied on each call, so it has no fixed address.
        fixed = all(tensor.is_contiguous() and matmul.is_aligned(tensor) for tensor in tensors)
        return bound.BoundMatmul(weight, bias, x.dtype) if fixed else None
