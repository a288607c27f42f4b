"""How much each token counts, in a Hessian and when a layer compensates for earlier errors."""

import torch

from hf_quant_ext.calibration.solve.error_compensation import residual_errors
from hf_quant_ext.calibration.solve.statistics import sink_weights


def test_a_huge_token_keeps_some_weight_where_the_recipe_asks_but_not_its_old_errors():
    target = torch.ones(9, 4)
    target[3] = 1000
    errors, weights = residual_errors(target, target * 0.99, 1.0, max_energy=None)
    limited_errors, limited_weights = residual_errors(target, target * 0.99, 1.0, max_energy=100.0)
    torch.testing.assert_close(weights[2:5, 0], torch.tensor([1, 0.001, 1]))
    torch.testing.assert_close(limited_weights[2:5, 0], torch.tensor([1, 0.1, 1]))
    torch.testing.assert_close(limited_errors * limited_weights, errors * weights)


def test_the_first_token_counts_as_an_eighth_of_its_text_and_so_do_the_later_sinks_together():
    hidden, mask = torch.ones(2, 16, 4), torch.ones(2, 16, dtype=torch.bool)
    mask[1, :3] = False
    hidden[0, [0, 5, 9]], hidden[0, 12], hidden[1, 1] = 50, 5, 50  # the last is padding
    expected = torch.ones(2, 16)
    expected[0, 0], expected[0, [5, 9]], expected[1, 3] = 3, 2, 3
    torch.testing.assert_close(sink_weights(torch.ones(2, 16, 8), mask, hidden)[..., 0].square(), expected)
