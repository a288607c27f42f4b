"""Gives a quantized weight another scheme, where that changes none of its values."""

import torch

from hf_quant_kernels import QuantizedWeight, Scheme


def _has_same_tensors(scheme: Scheme, wanted: Scheme) -> bool:
    """But for an input scale. Rows that share a scale each hold it, so they may as well not share."""
    rows = 1 if wanted.shared_rows == 1 else scheme.shared_rows
    return (
        scheme._replace(activations=wanted.activations, shared_rows=rows) == wanted and wanted.activations != "static"
    )


def exactly(weight: QuantizedWeight, wanted: Scheme) -> QuantizedWeight | None:
    """The same values under `wanted`, if it can hold them."""
    scheme, width = weight.scheme, weight.in_features
    if scheme == wanted:
        return weight
    if _has_same_tensors(scheme, wanted):
        return weight.replace(scheme=wanted, input_scale=None)
    if weight.order is not None:
        unordered = weight.replace(order=None, scheme=scheme._replace(reordered=False))
        return exactly(unordered, wanted) if (weight.order.diff() > 0).all() else None
    if not might_hold(scheme, wanted) or (scheme.group_size or width) % (wanted.group_size or width):
        return None
    zeros = weight.plain_zeros().float()
    # Wider codes move up to a symmetric grid's middle.
    shift = wanted.fixed_zero - scheme.fixed_zero if wanted.zero_point == "none" else 0
    fits = zeros.round().clamp(0, wanted.qmax) if wanted.zero_point == "int" else zeros
    if not torch.equal(zeros, fits) or (wanted.zero_point == "none" and (zeros != scheme.fixed_zero).any()):
        return None
    repeats = (scheme.group_size or width) // (wanted.group_size or width)
    scales, zeros = (part.repeat_interleave(repeats, -1) for part in (weight.scales.data, zeros))
    return QuantizedWeight.from_codes(weight.plain_codes() + int(shift), scales, zeros, wanted)


def might_hold(scheme: Scheme, wanted: Scheme) -> bool:
    """If not, `exactly` gives None whatever the values are."""
    if scheme == wanted or _has_same_tensors(scheme, wanted):
        return True
    are_integers = scheme.is_weight_only_integer and wanted.is_weight_only_integer and scheme.axis == wanted.axis == 1
    return are_integers and scheme.bits <= wanted.bits and scheme.rotation == wanted.rotation
