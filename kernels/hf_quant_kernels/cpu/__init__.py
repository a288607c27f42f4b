"""The C kernels. Integer weights meet int8 activations, rounded in blocks of 32 unless the scheme says how."""

import importlib
from types import ModuleType

import torch
from torch import Tensor

from ..operands import FLOATS, checked
from ..weight import QuantizedWeight, Scheme

# The enums of csrc/problem.h.
_DTYPES = {dtype: number for number, dtype in enumerate(FLOATS)}
_ZEROS = {"none": 0, "int": 1, "float": 2}
_BLOCK = 32


def _load() -> tuple[ModuleType | None, str]:
    try:
        return importlib.import_module("._native", __name__), ""
    except ModuleNotFoundError:
        return None, "its C extension was not built (install a C compiler, then reinstall hf-quant-ext)"
    except ImportError as error:
        return None, f"its C extension does not load ({error})"


_native, _why_missing = _load()


def instruction_sets() -> tuple[str, ...]:
    """The code paths that this processor can run, fastest first."""
    return _native.instruction_sets() if _native else ()


class CpuKernel:
    name = "cpu"

    def __init__(self, instruction_set: str | None = None) -> None:
        self._path = instruction_sets().index(instruction_set) if instruction_set else 0

    def serves(self, device: torch.device) -> bool:
        return device.type == "cpu"

    def refusal(self, scheme: Scheme, in_features: int, dtype: torch.dtype, device: torch.device) -> str | None:
        if _native is None:
            return _why_missing
        if device.type != "cpu":
            return f"the layer is on {device}"
        if dtype not in FLOATS:
            return f"it does not compute in {dtype}"
        if scheme.axis != 1:
            return "it needs groups along axis 1"
        if in_features % _BLOCK or (scheme.group_size or 0) % _BLOCK:
            return f"it needs widths and groups that are a multiple of {_BLOCK}"
        return None

    def linear(self, x: Tensor, weight: QuantizedWeight, bias: Tensor | None) -> Tensor:
        return self._run(*checked(x, weight, bias, None))

    def experts(self, x: Tensor, weight: QuantizedWeight, ids: Tensor) -> Tensor:
        return self._run(*checked(x, weight, None, ids))

    def _run(self, x: Tensor, weight: QuantizedWeight, bias: Tensor | None, ids: Tensor | None) -> Tensor:
        codes, scales, zeros, scheme, in_features, input_scale = weight
        if _native is None or not x.is_cpu or scheme.axis != 1:
            raise ValueError(self.refusal(scheme, in_features, x.dtype, x.device))
        if input_scale is not None and ids is not None:
            # Each expert rounds with its own scale, so each (token, expert) pair is an input of its own.
            shape, x, ids = ids.shape, x.repeat_interleave(ids.shape[1], 0), ids.view(-1, 1)
        else:
            shape = x.shape[:-1] if ids is None else ids.shape
        out_features = codes.shape[-2]
        out = x.new_empty((*shape, out_features))
        _native.matmul(
            x.data_ptr(),
            codes.data_ptr(),
            scales.data_ptr(),
            0 if zeros is None else zeros.data_ptr(),
            0 if input_scale is None else input_scale.data_ptr(),
            0 if bias is None else bias.data_ptr(),
            0 if ids is None else ids.data_ptr(),
            out.data_ptr(),
            x.numel() // in_features,
            1 if ids is None else ids.shape[1],
            1 if ids is None else codes.shape[0],
            out_features,
            in_features,
            scheme.bits,
            scheme.group_size or in_features,
            _ZEROS[scheme.zero_point],
            scheme.number == "fp8",
            scheme.activations is not None,
            _DTYPES[x.dtype],
            _DTYPES[scales.dtype],
            torch.get_num_threads(),
            self._path,
        )
        return out
