"""The input scales of layers whose activations are static."""

import torch
from torch import Tensor

from hf_quant_kernels import QuantizedWeight
from hf_quant_kernels.transforms import rotate

from ...algorithms.activations import Sample, rounding_error, static_scale
from ...model.structure import Layer, fused_sets
from ...nn import float_weight

# A layer stays dynamic if a static scale leaves more than this squared relative error, and twice dynamic's.
_STATIC_DAMAGE = 1e-3


def with_input_scales(
    weights: dict[Layer, QuantizedWeight], samples: dict[Layer, Sample], is_forced: bool
) -> dict[Layer, QuantizedWeight]:
    """Those of a block's weights that are static. Siblings that servers fuse share one scale, or are all dynamic."""
    static_layers = [
        x for x, weight in weights.items() if weight.scheme.activations == "static" and weight.scheme.rounds_inputs
    ]
    found: dict[Layer, Tensor] = {}
    for layer, sample in ((layer, samples[layer]) for layer in static_layers if layer in samples):
        scheme = weights[layer].scheme
        weight, sample = rotate(float_weight(layer.slot), scheme.rotation), sample.rotated(scheme)
        scale = static_scale(sample, weight, scheme)
        static, dynamic = (rounding_error(sample, weight, scheme, tried) for tried in (scale, None))
        if is_forced or static <= max(_STATIC_DAMAGE, 2 * dynamic):
            found[layer] = scale
    finished = {}
    for same in fused_sets(static_layers):
        for layer in same:
            packed = weights[layer]
            if all(other in found for other in same):
                scale = torch.stack([found[other] for other in same]).amax(0)
                finished[layer] = packed.replace(input_scale=scale.clamp(min=2.0**-24).to(packed.scales.dtype))
            else:
                finished[layer] = packed.replace(scheme=packed.scheme._replace(activations="dynamic"))
    return finished
