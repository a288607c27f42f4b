"""The C kernels. Integer weights meet int8 activations, rounded in blocks of 32 unless the scheme says how."""

from collections.abc import Iterable

import torch
from torch import Tensor

from ..operands import checked_for_c, extents, paired
from ..reference import dequantize
from ..scheme import Scheme
from ..weight import FLOATS, QuantizedWeight
from . import native
from .native import instruction_sets


class CpuKernel:
    name = "cpu"
    numbers = tuple(native.NUMBERS)
    checks_at_launch = False

    def __init__(self, instruction_set: str | None = None) -> None:
        self._isa = instruction_sets().index(instruction_set) if instruction_set else 0

    def serves(self, device: torch.device) -> bool:
        return device.type == "cpu"

    def refusal(self, scheme: Scheme, in_features: int, dtype: torch.dtype, device: torch.device) -> str | None:
        if native.extension is None:
            return native.why_missing
        if device.type != "cpu":
            return f"the layer is on {device}"
        if scheme.number not in self.numbers:
            return f"it does not run {scheme.number} weights"
        if dtype not in FLOATS:
            return f"it does not compute in {dtype}"
        if scheme.axis != 1:
            return "it needs groups along axis 1"
        block = native.extension.BLOCK
        if in_features % block or ((scheme.group_size or 0) % block and not scheme.has_block_scales):
            return f"it needs widths and groups that are a multiple of {block}"
        return None

    def linear(self, x: Tensor, weight: QuantizedWeight, bias: Tensor | None) -> Tensor:
        return self._run(*checked_for_c(x, weight, bias, None))

    def experts(self, x: Tensor, weight: QuantizedWeight, ids: Tensor, order: Tensor | None = None) -> Tensor:
        return self._run(*checked_for_c(x, weight, None, ids))

    def expand(self, weight: QuantizedWeight, dtype: torch.dtype) -> Tensor:
        return dequantize(weight, dtype)

    def bind(self, x: Tensor, weight: QuantizedWeight, bias: Tensor | None) -> "BoundLinear | None":
        # A static scale or a bias that must be cast is copied on each call, so it has no fixed address.
        fixed = weight.input_scale is None and (bias is None or bias.dtype == x.dtype)
        return BoundLinear(self, x, weight, bias) if fixed and weight.codes.dim() == 2 else None

    def _run(self, x: Tensor, weight: QuantizedWeight, bias: Tensor | None, ids: Tensor | None) -> Tensor:
        if refusal := self.refusal(weight.scheme, weight.in_features, x.dtype, x.device):
            raise ValueError(refusal)
        shape = x.shape[:-1] if ids is None else ids.shape
        x, ids = paired(x, weight, ids)
        out = x.new_empty((*shape, weight.shape[-2]))
        tokens, slots = x.numel() // weight.in_features, 1 if ids is None else ids.shape[1]
        settings = self.settings(weight, bias, ids, x.dtype)
        native.extension.matmul(x.data_ptr(), out.data_ptr(), tokens, slots, torch.get_num_threads(), *settings)
        return out

    def settings(
        self, weight: QuantizedWeight, bias: Tensor | None, ids: Tensor | None, dtype: torch.dtype
    ) -> tuple[int, ...]:
        """The arguments of the C function that do not depend on the input, in the order of csrc/module.c."""
        addresses = [0 if tensor is None else tensor.data_ptr() for tensor in (weight.input_scale, bias, ids)]
        return (*addresses, native.DTYPES[dtype], self._isa, *native.describe(weight))


class BoundLinear:
    """One layer's call with its checks already made. On a small layer they cost more than the matmul."""

    def __init__(self, kernel: CpuKernel, x: Tensor, weight: QuantizedWeight, bias: Tensor | None) -> None:
        _, weight, bias, _ = checked_for_c(x, weight, bias, None)
        # Aliases, so that the memory stays valid even if the layer's own tensors are given other data.
        self._held = [tensor.detach() for tensor in (*weight.tensors().values(), bias) if tensor is not None]
        self._extents = extents(self._held)
        self._settings, self._dtype, self._shape = kernel.settings(weight, bias, None, x.dtype), x.dtype, weight.shape

    def __call__(
        self, x: Tensor, tensors: Iterable[Tensor | None], ids: Tensor | None = None, order: Tensor | None = None
    ) -> Tensor | None:
        """`tensors` are the layer's own now. None means that this call must take the ordinary way."""
        (rows, width), shape = self._shape, x.shape
        if (
            type(x) is not Tensor
            or x.dtype is not self._dtype
            or shape[-1:] != (width,)
            or not (x.is_cpu and x.is_contiguous())
        ):
            return None
        if extents(tensors) != self._extents:
            return None
        out = x.new_empty((*shape[:-1], rows))
        native.extension.matmul(
            x.data_ptr(), out.data_ptr(), x.numel() // width, 1, torch.get_num_threads(), *self._settings
        )
        return out
