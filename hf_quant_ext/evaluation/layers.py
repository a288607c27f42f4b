"""Where the error is made."""

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_quant_kernels import dequantize
from hf_quant_kernels.faults import relative_error

from ..calibration.capture.runner import watching
from ..data.samples import Batch
from ..model.structure import ROUTER, Layer, find_layers, kept_parts
from ..nn import float_weight
from .measures import outputs_of

_ROWS = 128  # of each layer's inputs, for its error


def _folded_scales(ours: Tensor, theirs: Tensor) -> tuple[Tensor, Tensor]:
    """Calibration multiplies rows and columns by scales that cancel elsewhere. This finds them, by least squares."""
    product, energy = ours * theirs, theirs.square()
    rows = torch.ones_like(ours[..., :1])

    def fitted(other: Tensor, dim: int) -> Tensor:
        scales = (other * product).sum(dim, keepdim=True) / (other.square() * energy).sum(dim, keepdim=True)
        return scales.nan_to_num(1)

    for _ in range(4):
        columns = fitted(rows, -2)
        rows = fitted(columns, -1)
    return torch.where(rows > 0, rows, 1), torch.where(columns > 0, columns, 1)


def unreached_parts(model: PreTrainedModel, batch: Batch) -> list[str]:
    """Towers and projectors that have quantized layers, of which this batch runs none."""
    packed = [layer for layer in find_layers(model) if layer.slot.holder is not None]
    parts = {
        name: {layer.slot.module for layer in packed if f"{layer.name}.".startswith(f"{name}.")}
        for name, reason in kept_parts(model).items()
        if reason != ROUTER
    }
    reached: set[nn.Module] = set()
    if watched := set().union(*parts.values()):
        with watching(watched, lambda module, _: reached.add(module)):
            outputs_of(model, batch)
    return [name for name, modules in parts.items() if modules and not modules & reached]


@torch.no_grad()
def layer_errors(model: PreTrainedModel, base: PreTrainedModel, batch: Batch) -> dict[str, float]:
    """Each quantized layer's own relative error: of its output on the base's inputs, or of experts' weights."""
    theirs: dict[str, Layer] = {layer.name: layer for layer in find_layers(base)}
    inputs: dict[nn.Module, Tensor] = {}

    def keep(module: nn.Module, given: list[Tensor]) -> None:
        rows = given[0].reshape(-1, given[0].shape[-1])
        first = 1 if len(rows) > 1 else 0  # the first token is like no other
        inputs[module] = rows[first :: -(-len(rows) // _ROWS)].float()

    with watching({layer.slot.module for layer in theirs.values() if not layer.is_experts}, keep):
        outputs_of(base, batch)
    calibration = getattr(getattr(model, "hf_quantizer", None), "facts", {}).get("calibration")
    errors, folded = {}, calibration is not None and calibration.get("folded", True)
    for layer in find_layers(model):
        holder, other = layer.slot.holder, theirs.get(layer.name)
        if holder is None or other is None or other.shape != layer.shape:
            continue
        ours = dequantize(holder.packed, torch.float32)
        source = other.slot.holder
        exact = (float_weight(other.slot) if source is None else dequantize(source.packed, torch.float32)).to(ours)
        rows, columns = _folded_scales(ours, exact) if folded else (ours.new_ones(1, 1), ours.new_ones(1, 1))
        if (x := inputs.get(other.slot.module)) is None:
            ours = ours / rows / columns
        else:
            x = x.to(ours.device)
            ours, exact = (holder(x / columns) - holder(x[:1] * 0)) / rows.T, x @ exact.T
        errors[layer.name] = float(relative_error(ours, exact))
    return errors
