"""Steps that every load shares."""

from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel

from ...checkpoints.inventory import Inventory, named_blocks
from ...formats import CheckpointError
from ...model.embeddings import tied_to
from ...model.structure import Layer, output_head
from ...nn import Slot, make_packed
from ...nn.packed import PARAMETERS
from ...utils.messages import format_names, warn


def account_for(inventory: Inventory) -> Inventory:
    """Refuses a checkpoint that would give random weights, or codes taken for weights."""
    inventory.check_floats()
    if lost := inventory.lost():
        raise CheckpointError(f"The checkpoint has no weights for {format_names(lost, 12)}")
    if surplus := inventory.surplus():  # as when the user asks for fewer layers
        warn(f"The config has fewer blocks than the checkpoint, so these are left out: {named_blocks(surplus)}.")
    return inventory


def share_with_embeddings(model: PreTrainedModel, tied: Tensor) -> bool:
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


def share_own_embedding(model: PreTrainedModel, layer: Layer) -> None:
    """For an embedding that has just been packed by itself. Those that were tied to it share its tensors."""
    first = layer.slot.module
    first.source = "own"
    for name, module in tied_to(model, layer).items():
        make_packed(Slot(module), first.packed, first.dtype, first.backend)
        vars(module).update(source="embedding", loading=first.loading)
        del model.all_tied_weights_keys[f"{name}.weight"]
        for field in first.packed.tensors():
            model.all_tied_weights_keys[f"{name}.{PARAMETERS[field]}"] = f"{layer.name}.{PARAMETERS[field]}"
