"""Whether a model's layers can run where they are, and on the kernels that were asked for."""

from typing import Any

import torch
from torch import nn

from hf_quant_kernels import BackendError, Scheme, check_backend, prepare
from hf_quant_kernels.dispatch import KERNELS
from hf_quant_kernels.reference import REFERENCE

from ..nn import float_weight, packed_modules
from ..utils.devices import accelerators_in, placed_on
from .selection import Selection


def check_schemes(schemes: dict[str, Scheme], device_map: dict[str, Any]) -> None:
    """Refuses a weight, named by its key, on a device where not even plain torch can run it."""
    accelerators = accelerators_in(device_map)
    if all(device.type == "cuda" for device in accelerators):
        return
    for key, scheme in schemes.items():
        device = placed_on(device_map, key) or accelerators[0]  # where offloaded layers run
        if refusal := REFERENCE.refusal(scheme, 0, torch.float32, device):
            raise BackendError(f"{key.removesuffix('.weight')}: {refusal}.")


def check_named_backend(backend: str, selection: Selection) -> None:
    """Refuses one that could run a layer on no device here, before any work is done."""
    if (kernel := next((kernel for kernel in KERNELS if kernel.name == backend), None)) is None:
        return
    devices = [torch.device(kind) for kind in (("cpu", "cuda") if torch.cuda.is_available() else ("cpu",))]
    for layer in selection.chosen():
        scheme, dtype = selection.schemes[layer.name], float_weight(layer.slot).dtype
        refusals = [kernel.refusal(scheme, layer.shape[-1], dtype, device) for device in devices]
        if all(refusals):
            raise BackendError(f"{layer.name}: the {backend} backend cannot run here: {refusals[0]}")


def check_backends(model: nn.Module, backend: str | None = None) -> None:
    """Choose and check each layer's kernel now, so that a backend that cannot run is not first met in a forward."""
    kinds = set()
    for name, module in packed_modules(model):
        wanted, weight, bias = backend or module.backend, module.packed, module._parameters.get("bias")
        device = weight.codes.device
        kind = wanted, device, weight.shape, weight.scheme, weight.scales.dtype, module.dtype, bias is None
        # A model is often loaded on the CPU and then moved to its GPU.
        waiting = wanted == "triton" and device.type == "cpu" and torch.cuda.is_available()
        if not (kind in kinds or device.type == "meta" or waiting or isinstance(module, nn.Embedding)):
            kinds.add(kind)
            try:
                prepare(weight, bias, module.dtype, wanted)
            except BackendError as error:
                raise BackendError(f"{name}: {error}") from None


def set_backend(model: nn.Module, name: str) -> None:
    """Run every quantized layer on `"auto"`, `"triton"`, `"cpu"` or `"reference"`. If one cannot, none changes."""
    check_backend(name)
    modules = [module for _, module in packed_modules(model)]
    if not modules:
        raise ValueError(f"This {type(model).__name__} has no layer that hf-quant-ext runs.")
    check_backends(model, name)
    for module in modules:
        module.backend = name
