"""The Triton kernels, for CUDA and ROCm. Triton itself is imported on first use."""

import importlib.util
import os

import torch
from torch import Tensor

from ..operands import FLOATS, checked
from ..weight import QuantizedWeight, Scheme


class TritonKernel:
    name = "triton"

    def serves(self, device: torch.device) -> bool:
        return device.type == "cuda"  # torch calls ROCm devices "cuda" too

    def refusal(self, scheme: Scheme, in_features: int, dtype: torch.dtype, device: torch.device) -> str | None:
        if importlib.util.find_spec("triton") is None:
            return "Triton is not installed"
        if device.type != "cuda" and os.environ.get("TRITON_INTERPRET") != "1":
            return f"it needs a CUDA or ROCm GPU, and the layer is on {device}"
        if dtype not in FLOATS:
            return f"it does not compute in {dtype}"
        return None

    def linear(self, x: Tensor, weight: QuantizedWeight, bias: Tensor | None) -> Tensor:
        from . import launch

        x, weight, bias, _ = checked(x, weight, bias, None)
        with torch.cuda.device_of(x):
            out = launch.linear(x.view(-1, weight.in_features), weight, bias)
        return out.view(*x.shape[:-1], weight.shape[0])

    def experts(self, x: Tensor, weight: QuantizedWeight, ids: Tensor) -> Tensor:
        from . import launch

        x, weight, _, routed = checked(x, weight, None, ids)
        assert routed is not None
        with torch.cuda.device_of(x):
            return launch.experts(x, weight, routed)
