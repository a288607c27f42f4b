"""How much each token counts when a layer compensates for earlier errors."""

import torch

from hf_quant_ext.calibration.solve.error_compensation import residual_errors


def test_a_huge_token_keeps_some_weight_where_the_recipe_asks_but_not_its_old_errors():
    target = torch.ones(9, 4)
    target[3] = 1000
    errors, weights = residual_errors(target, target * 0.99, 1.0, max_energy=None)
    limited_errors, limited_weights = residual_errors(target, target * 0.99, 1.0, max_energy=100.0)
    torch.testing.assert_close(weights[2:5, 0], torch.tensor([1, 0.001, 1]))
    torch.testing.assert_close(limited_weights[2:5, 0], torch.tensor([1, 0.1, 1]))
    torch.testing.assert_close(limited_errors * limited_weights, errors * weights)
