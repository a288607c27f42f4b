"""The measure of what a quantized model loses."""

import torch
from torch import Tensor


def kl_divergence(exact: Tensor, found: Tensor) -> Tensor:
    """[T], for two sets of logits [T, vocabulary]. A model may rule tokens out.

    It sums p log(p / q) - p + q, which is never negative. Without the last two, rounding swamps a small divergence.
    """
    exact, found = exact.float().log_softmax(-1), found.float().log_softmax(-1)
    gap, p, q = found - exact, exact.exp(), found.exp()
    terms = torch.where(gap.abs() < 1, p * (gap.expm1() - gap), q - p - p * gap)
    return torch.where(exact.isneginf(), q, terms).sum(-1)
