"""The storage that every quantized module has."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

import hf_quant_kernels as kernels
from hf_quant_kernels import QuantizedWeight, Scheme, dequantize
from hf_quant_kernels.ops import serialize
from hf_quant_kernels.weight import PARAMETERS

from ..utils import compat

_SETTINGS = {"scheme", "packed_width", "backend"}


class _BoundCall:
    """Holds what `kernels.bind` gave. It changes in place, so that running a layer does not look like editing it."""

    call: Any = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _BoundCall, ()  # a copy of the layer has other addresses


class Packed(nn.Module):
    scheme: Scheme
    packed_width: int  # the weight's columns, before packing
    stored_dtype: torch.dtype
    scales_dtype: torch.dtype | None = None  # as they were when `stored_dtype` was set
    backend: str
    transposed = False  # the float weight is [K, N]
    bound: _BoundCall | None = None
    serialized = ""  # for the custom op

    def __setattr__(self, name: str, value: Any) -> None:
        if self.bound is not None:
            self.bound.call = None  # such as on a new backend
        super().__setattr__(name, value)
        if name in _SETTINGS and "weight_packed" in self._parameters:
            self._serialize()

    def _serialize(self) -> None:
        fields = [field for field, name in PARAMETERS.items() if name in self._parameters]
        self.serialized = serialize(self.scheme, self.packed_width, self.backend, fields)

    @property
    def dtype(self) -> torch.dtype:
        """Of the float weight that this stands for. It follows a cast of each parameter's data, as PEFT makes."""
        scales: Any = self._parameters.get("weight_scale")
        is_cast = self.scales_dtype is not None and scales.dtype != self.scales_dtype
        return scales.dtype if is_cast else self.stored_dtype

    @dtype.setter
    def dtype(self, dtype: torch.dtype) -> None:
        vars(self).update(stored_dtype=dtype, scales_dtype=None)

    def note_scales(self) -> None:
        """Called once the scales have their last dtype."""
        vars(self).update(stored_dtype=self.dtype, scales_dtype=self.packed.scales.dtype)

    def multiply(self, x: Tensor, ids: Tensor | None = None, order: Tensor | None = None) -> Tensor:
        """Without gradients, calls after the first go straight to the kernel."""
        repeatable = not (kernels.is_recorded() or torch.is_grad_enabled())
        call = self.bound.call if repeatable and self.bound is not None else None
        if call is not None and (out := call(x, self._parameters.values(), ids, order)) is not None:
            return out
        weight, bias = self.packed, self._parameters.get("bias")
        if ids is None:
            out = kernels.linear(x, weight, bias, self.backend)
        else:
            out = kernels.experts(x, weight, ids, self.backend, order)
        # accelerate's hooks may load and drop the weights around each call, and the C kernels would hold on to them.
        if repeatable and not x.is_meta and not (x.is_cpu and compat.OFFLOAD_HOOK in self.__dict__):
            if self.bound is None:
                self.bound = _BoundCall()
            self.bound.call = kernels.bind(x, weight, bias, self.backend)
        return out

    @property
    def packed(self) -> QuantizedWeight:
        held: Any = self._parameters
        tensors = {field: held[name] for field, name in PARAMETERS.items() if name in held}
        return QuantizedWeight(**tensors, scheme=self.scheme, in_features=self.packed_width)

    @property
    def float_shape(self) -> torch.Size:
        *stack, rows, columns = self.packed.shape
        return torch.Size((*stack, columns, rows) if self.transposed else (*stack, rows, columns))

    def store(self, weight: QuantizedWeight, dtype: torch.dtype, backend: str) -> None:
        """Take `weight`. Tensors that are parameters already stay the same objects, which is how two modules share."""
        self.scheme, self.packed_width, self.dtype, self.backend = weight.scheme, weight.in_features, dtype, backend
        for name in PARAMETERS.values():
            self._parameters.pop(name, None)
        for field, tensor in weight.tensors().items():
            parameter = tensor if isinstance(tensor, nn.Parameter) else nn.Parameter(tensor, requires_grad=False)
            setattr(parameter, compat.IS_INITIALIZED, True)
            self._parameters[PARAMETERS[field]] = parameter
        self._serialize()

    def dense(self, dtype: torch.dtype | None = None) -> Tensor:
        """The float weight, laid out as the model's own code expects."""
        weight = dequantize(self.packed, dtype or self.dtype)
        return weight.mT.contiguous() if self.transposed else weight

    def requires_grad_(self, requires_grad: bool = True) -> Any:
        for name, parameter in self.named_parameters():
            parameter.requires_grad_(requires_grad and name not in PARAMETERS.values())
        return self

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        self.dtype = fn(torch.empty(0, dtype=self.dtype, device=self.packed.codes.device)).dtype
        super()._apply(fn, recurse)
        self.note_scales()
        return self

    def extra_repr(self) -> str:
        return f"{'x'.join(map(str, self.packed.shape))}, {self.scheme}"
