"""How much each token counts when a layer aims at the float model."""

from types import SimpleNamespace

import torch

from hf_quant_ext.calibration.float_stream import Junction, collect


def test_a_huge_token_keeps_some_worth_where_the_recipe_asks_but_not_its_old_errors():
    layer, wanted = torch.nn.Identity(), torch.ones(1, 9, 4)
    wanted[0, 3] = 1000
    runner = SimpleNamespace(read=lambda *_: {layer: torch.ones(1, 9, 2), None: wanted * 0.99})
    free, limited = (
        next(collect(runner, layer, Junction(None, 1.0), [SimpleNamespace(mask=None)], [{None: wanted}], most_energy))
        for most_energy in (None, 100.0)
    )
    torch.testing.assert_close(free.worth[2:5, 0], torch.tensor([1, 0.001, 1]))
    torch.testing.assert_close(limited.worth[2:5, 0], torch.tensor([1, 0.1, 1]))
    torch.testing.assert_close(limited.errors * limited.worth, free.errors * free.worth)
