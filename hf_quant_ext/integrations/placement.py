"""Steps that every load shares."""

from typing import Any

import torch
from torch import Tensor, nn

from hf_quant_kernels import BackendError, Scheme, prepare
from hf_quant_kernels.reference import REFERENCE

from ..checkpoints.inventory import Inventory, named_blocks
from ..devices import accelerators_in, placed_on
from ..formats import CheckpointError
from ..messages import listed, warn
from ..nn import Slot, make_packed, packed_modules
from ..structure import output_head


def account_for(inventory: Inventory) -> Inventory:
    """Refuses a checkpoint that would give random weights, or codes taken for weights."""
    inventory.check_floats()
    if lost := inventory.lost():
        raise CheckpointError(f"The checkpoint has no weights for {listed(lost, 12)}")
    if surplus := inventory.surplus():  # as when the user asks for fewer layers
        warn(f"The config has fewer blocks than the checkpoint, so these are left out: {named_blocks(surplus)}.")
    return inventory


def check_schemes(schemes: dict[str, Scheme], device_map: dict[str, Any]) -> None:
    """Refuses a weight, named by its key, on a device where not even plain torch can run it."""
    for key, scheme in schemes.items() if any(device.type != "cuda" for device in accelerators_in(device_map)) else ():
        # Offloaded layers run on the first accelerator.
        device = placed_on(device_map, key) or accelerators_in(device_map)[0]
        if refusal := REFERENCE.refusal(scheme, 0, torch.float32, device):
            raise BackendError(f"{key.removesuffix('.weight')}: {refusal}.")


def check_backends(model: nn.Module, backend: str | None = None) -> None:
    """Choose and check each layer's kernel now, so that a backend that cannot run is not first met in a forward."""
    for name, module in packed_modules(model):
        wanted, device = backend or module.backend, module.packed.codes.device
        # A model is often loaded on the CPU and then moved to its GPU.
        waiting = wanted == "triton" and device.type == "cpu" and torch.cuda.is_available()
        if device.type != "meta" and not waiting and not isinstance(module, nn.Embedding):
            try:
                prepare(module.packed, module._parameters.get("bias"), module.dtype, wanted)
            except BackendError as error:
                raise BackendError(f"{name}: {error}") from None


def share_with_embeddings(model: Any, tied: Tensor) -> bool:
    """Give the packed head's tensors to each embedding whose weight is `tied`. False if they cannot take them."""
    head: Any = output_head(model)
    modules = {name: m for name, m in model.named_modules() if m._parameters.get("weight") is tied}
    plain = all(isinstance(m, nn.Embedding) and m.max_norm is None for m in modules.values())
    if not plain or tied.is_meta or tied.device != head.packed.codes.device or tied.shape != head.float_shape:
        warn("The embedding cannot share the quantized head's weight here, so it stays in floating point, untied.")
        return False
    for module in modules.values():
        make_packed(Slot(module), head.packed, head.dtype, head.backend)
    head_name = next(name for name, module in model.named_modules() if module is head)
    first = next(iter(modules))
    model.all_tied_weights_keys[f"{head_name}.weight"] = model.all_tied_weights_keys.get(
        f"{first}.weight", f"{first}.weight"
    )
    return True
