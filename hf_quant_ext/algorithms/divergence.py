"""The measure of what a quantized model loses."""

import torch
from torch import Tensor


def kl_divergence(exact: Tensor, found: Tensor) -> Tensor:
    """For each row of two sets of logits. A token that the exact model rules out counts for nothing."""
    exact, found = exact.float().log_softmax(-1), found.float().log_softmax(-1)
    return torch.where(exact.isfinite(), exact.exp() * (exact - found), 0).sum(-1)
