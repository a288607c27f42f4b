"""NVFP4's input scales, from what the finished model's layers receive. Servers round with them; our kernels do not."""

from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from hf_quant_kernels import Scheme
from hf_quant_kernels.transforms import rotate

from ...algorithms.scale_search import tensor_scale
from ...data.samples import Batch, last_logits_only
from ...model.structure import Layer, fused_sets
from ...utils import workspace
from ..capture.runner import watching


@torch.no_grad()
def calibrate(model: PreTrainedModel, batches: list[Batch], layers: list[Layer], schemes: dict[str, Scheme]) -> None:
    """Fused siblings share a scale, as all experts of a projection do. A layer that nothing reaches gets none."""
    static = [x for x in layers if schemes[x.name].has_block_scales and schemes[x.name].activations == "static"]
    holders: dict[Layer, Any] = {layer: layer.slot.holder for layer in static}
    peaks: dict[nn.Module, float] = {}

    def note(module: Any, inputs: list[Any]) -> None:
        if inputs[0].numel():
            peaks[module] = max(peaks.get(module, 0.0), float(rotate(inputs[0], module.scheme.rotation).abs().max()))

    with watching(list(holders.values()), note):
        for batch in batches if static else ():
            model(**batch | last_logits_only(model))
    by_rank = workspace.ranks().gather({x.name: peaks[holders[x]] for x in static if holders[x] in peaks})
    sets = fused_sets([x for x in static if not x.is_experts]) + [[x] for x in static if x.is_experts]
    for same in sets:
        seen = [found[layer.name] for found in by_rank for layer in same if layer.name in found]
        for layer in same:
            holder, scheme = holders[layer], schemes[layer.name]
            if seen:
                scale = holder.packed.scales.new_full((*layer.shape[:-2], 1), tensor_scale(max(seen), scheme))
                weight = holder.packed.replace(scheme=scheme, input_scale=scale)
            else:
                weight = holder.packed.replace(scheme=scheme._replace(activations=None))
            holder.store(weight, holder.dtype, holder.backend)
