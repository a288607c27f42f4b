"""Compares a template's norms, biases and routers with the model's. They are copied, so they must be its own."""

from collections.abc import Iterable, Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

_COMPARED = 1 << 14  # values of each
# Distances between directions: that which rounding to bfloat16 stays under, and that of a tensor after training.
_SAME, _RELATED = 2.0**-8, 0.1
_SAME_WHEN_SORTED = 1e-5


def _stacked(tensors: Iterable[Tensor]) -> Tensor:
    return torch.stack([tensor.flatten()[:_COMPARED].to("cpu", torch.float64) for tensor in tensors])


def _distances(theirs: Tensor, ours: Tensor) -> Tensor:
    """[theirs, ours]. A converter may scale a tensor, and adds 1 to some norms."""
    return torch.minimum(*(torch.cdist(F.normalize(theirs), F.normalize(ours + offset)) for offset in (0, 1)))


def changed_tensors(template: Mapping[str, Tensor], model: Iterable[Tensor]) -> list[str]:
    """Those that hold NaN, or that are blank or nearly one of the model's, which the template otherwise lacks.

    A converter may also split a tensor or apply a function to it. The result is like no other, and passes.
    """
    changed, own = [name for name, tensor in template.items() if tensor.isnan().any()], list(model)
    for count in {tensor.numel() for tensor in template.values()} & {tensor.numel() for tensor in own}:
        names = [name for name, tensor in template.items() if tensor.numel() == count]
        theirs, ours = _stacked(template[name] for name in names), _stacked(x for x in own if x.numel() == count)
        distances = _distances(theirs, ours)
        is_same = (distances < _SAME) | (_distances(theirs.sort().values, ours.sort().values) < _SAME_WHEN_SORTED)
        is_suspect = ((distances < _RELATED) | ~theirs.any(1, keepdim=True)) & ~is_same.any(0)
        flags = is_suspect.any(1) & ~is_same.any(1)
        changed += [name for name, is_changed in zip(names, flags.tolist(), strict=True) if is_changed]
    return changed
