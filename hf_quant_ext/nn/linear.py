"""Linear layers and embeddings."""

import functools
from typing import Any, Literal

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

import hf_quant_kernels as kernels
from hf_quant_kernels.ops import traced_linear
from hf_quant_kernels.weight import PARAMETERS

from ..utils import compat
from ..utils.messages import warn
from .lazy_weight import LazyWeight
from .packed import Packed

_STATE = (
    "scheme",
    "packed_width",
    "stored_dtype",
    "backend",
    "float_class",
    "loading",
    "bound",
    "serialized",
    "source",
    "scales_dtype",
    "_replayer",  # a head's
)
# On a layer that was written to: its packed weight, from which `quantize` tells what the change was.
CHANGED_FROM = "changed_from"


class PackedMatrix(Packed):
    """A module whose `weight` is packed."""

    float_class: type[nn.Module]
    loading = False  # transformers initializes by writing to `.weight`, which must do nothing here

    @property
    def weight(self) -> Tensor:
        if self.loading:
            return torch.empty(self.float_shape, dtype=self.dtype, device="meta")
        return self.dense() if torch.compiler.is_compiling() else LazyWeight(self)

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "weight":
            super().__setattr__(name, value)
        elif isinstance(value, LazyWeight) and isinstance(value.layer, PackedMatrix) and not value.views:
            self.store(value.layer.packed, value.dtype, self.backend)  # tying
        else:
            warn("A quantized layer's weight was changed, as by a LoRA merge, so that layer is now floating point.")
            self.take_change(value.values() if isinstance(value, LazyWeight) else value)

    def take_change(self, weight: Tensor) -> None:
        vars(self)[CHANGED_FROM] = self.packed.map(Tensor.detach).to("cpu")
        self.become_float(weight)

    def become_float(self, weight: Tensor) -> None:
        bias = self._parameters.pop("bias", ...)
        for name in PARAMETERS.values():
            self._parameters.pop(name, None)
        self._parameters["weight"] = weight if isinstance(weight, nn.Parameter) else nn.Parameter(weight, False)
        if bias is not ...:
            self._parameters["bias"] = bias
        change_class(self, self.float_class)
        for name in _STATE:
            self.__dict__.pop(name, None)


def change_class(module: nn.Module, kind: type[nn.Module]) -> None:
    """Also rebinds the forward methods that accelerate and transformers keep on the instance."""
    own = type(module).forward
    module.__class__ = kind
    for name in ("forward", compat.HOOKED_FORWARD):
        if getattr(module.__dict__.get(name), "__func__", None) is own:
            module.__dict__[name] = kind.forward.__get__(module)


class _PackedLinear(PackedMatrix):
    def forward(self, input: Tensor) -> Tensor:
        # Reading `device.type` is slow, and this runs for each layer of each token.
        kind = "cuda" if input.is_cuda else "cpu" if input.is_cpu or input.is_meta else input.device.type
        if torch.is_autocast_enabled(kind):
            input = input.to(torch.get_autocast_dtype(kind))
        if torch.compiler.is_compiling():
            held = self._parameters
            tensors: list[Any] = [held[name] for name in PARAMETERS.values() if name in held]
            return traced_linear(input, held.get("bias"), tensors, self.serialized)
        return self.multiply(input)


class QuantLinear(_PackedLinear, nn.Linear):  # type: ignore[override]
    pass


class QuantConv1D(_PackedLinear, Conv1D):
    transposed = True

    def __repr__(self) -> str:
        return f"QuantConv1D({self.extra_repr()})"


class QuantEmbedding(PackedMatrix, nn.Embedding):  # type: ignore[override]
    # Whose packed weight it holds. The head's is saved expanded, and another embedding's not at all.
    source: Literal["own", "head", "embedding"] = "head"

    def store(self, weight: kernels.QuantizedWeight, dtype: torch.dtype, backend: str) -> None:
        super().store(weight, dtype, backend)
        # The scales go first: sentence-transformers, like much code, takes a model's dtype from its first parameter.
        self._parameters[PARAMETERS["codes"]] = self._parameters.pop(PARAMETERS["codes"])

    def forward(self, input: Tensor) -> Tensor:
        return kernels.dequantize_rows(self.packed, input.flatten(), self.dtype).unflatten(0, input.shape)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _new_embedding, (self.float_class,), self.__getstate__()


@functools.cache
def embedding_class(float_class: type[nn.Module]) -> type[nn.Module]:
    """Subclasses, such as those that scale their output, keep their forward and reach ours through `super()`."""
    if float_class is nn.Embedding:
        return QuantEmbedding
    return type(f"Quant{float_class.__name__}", (float_class, QuantEmbedding), {})


def _new_embedding(float_class: Any) -> nn.Module:
    return object.__new__(embedding_class(float_class))
