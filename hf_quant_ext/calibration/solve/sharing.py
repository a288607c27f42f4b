"""Divides a solve among ranks, each of which ends with the whole result."""

import itertools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from hf_quant_kernels import QuantizedWeight, Scheme

from ...utils import workspace


def gather_weights(
    own: list[QuantizedWeight], scheme: Scheme, width: int, device: torch.device
) -> list[QuantizedWeight]:
    """Every rank's, one rank after the other."""
    if (ranks := workspace.ranks()).count == 1:
        return own
    # Copies, since a view would be sent with all that it is a part of.
    parts = ranks.gather([weight.map(Tensor.clone).tensors() for weight in own], device)
    return [QuantizedWeight(**tensors, scheme=scheme, in_features=width) for tensors in itertools.chain(*parts)]


def by_rows(weight: Tensor, scheme: Scheme, solve: Callable[[Tensor], QuantizedWeight]) -> QuantizedWeight:
    """`solve` takes any rows of `weight` [N, K]. A scale that all rows share must be known to it."""
    rows = weight[workspace.ranks().share(len(weight), math.lcm(scheme.row_unit, scheme.shared_rows or 1))]
    return QuantizedWeight.join(
        gather_weights([solve(rows)] if len(rows) else [], scheme, weight.shape[1], weight.device)
    )
