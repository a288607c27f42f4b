"""How much each weight's error matters, guessed from the weights alone."""

import torch
from torch import Tensor

_ROWS_AT_ONCE = 256


def column_importance(weight: Tensor) -> Tensor:
    """An estimate of the mean squared inputs [K], from a weight [N, K].

    In trained models the few inputs that are very large meet columns whose norm is far from the usual one, in
    either direction. A column with an ordinary norm gets about 1. The constants were tuned on SmolLM2-135M.
    """
    absmax = max(float(weight.max()), -float(weight.min()), 1e-30)
    energy = torch.stack([(rows.float() / absmax).square().sum(0) for rows in weight.split(_ROWS_AT_ONCE)]).sum(0)
    level = energy.clamp(min=1e-30).log()
    distance = (level - level.median()).abs()
    surprise = distance / distance.median().clamp(min=0.02)
    return 1 + 0.15 * (surprise - 1).clamp(0, 30).square()
