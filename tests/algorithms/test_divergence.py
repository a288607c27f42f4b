"""The KL divergence, against torch's own in float64."""

import pytest
import torch
from torch.distributions import Categorical

from hf_quant_ext.algorithms.divergence import kl_divergence


@pytest.mark.parametrize("noise", [1e-4, 0.1, 30])
def test_it_is_right_for_models_that_are_close_or_far(noise):
    exact = torch.randn(16, 256)
    found = exact + noise * torch.randn(16, 256)
    exact[0, :100] = found[0, :50] = -torch.inf
    ours, theirs = (Categorical(logits=logits.double()) for logits in (found, exact))
    expected = torch.distributions.kl_divergence(theirs, ours)
    torch.testing.assert_close(kl_divergence(exact, found).double(), expected, rtol=0.01, atol=0)
