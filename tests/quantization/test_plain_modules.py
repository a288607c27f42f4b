"""The job needs no transformers model."""

import copy

import pytest
import torch
from torch import nn

import tiny
from hf_quant_ext import Fp4ExtConfig, Fp8ExtConfig, HqqExtConfig, W8A8ExtConfig
from hf_quant_ext.quantization.job import quantize_module


def network():
    return nn.Sequential(nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 64), nn.LayerNorm(64), nn.Linear(64, 2))


@pytest.mark.parametrize(
    ("config", "most"),
    [
        (HqqExtConfig(), 0.15),
        (Fp4ExtConfig(), 0.15),
        (W8A8ExtConfig(), 0.02),
        (Fp8ExtConfig("dynamic", "tensor"), 0.07),
    ],
    ids=["hqq", "fp4", "w8a8", "fp8"],
)
@torch.no_grad()
def test_a_plain_module_is_quantized(config, most):
    module, x = network(), torch.randn(32, 64)
    plain = copy.deepcopy(module)
    record = quantize_module(module, config)
    assert tiny.schemes(module).keys() == {"0", "2"} and record["kept"] == {"it is too small to gain": ["4"]}
    assert 0 < tiny.distance(module[:4](x), plain[:4](x)) < most


def test_it_gets_the_weights_that_a_load_gives():
    layer = nn.Sequential(tiny.load().model.layers[0].mlp.up_proj)
    assert "no transformers model" in quantize_module(layer, HqqExtConfig())["uncalibrated"]
    loaded = tiny.load(HqqExtConfig(effort="fast")).model.layers[0].mlp.up_proj
    assert tiny.same_tensors(layer[0].state_dict(), loaded.state_dict())


def test_patterns_and_shared_weights_are_respected():
    module = nn.ModuleDict({name: nn.Linear(64, 64) for name in ("first", "again", "kept", "wide")})
    module.again.weight = module.first.weight
    with pytest.warns(UserWarning, match="stay in floating point"):
        quantize_module(module, HqqExtConfig(modules_to_not_convert="kept", overrides={"wide": {"nbits": 8}}))
    assert {name: scheme.bits for name, scheme in tiny.schemes(module).items()} == {"wide": 8}
    assert module.again.weight is module.first.weight


def test_a_config_that_needs_data_is_refused():
    with pytest.raises(ValueError, match="needs calibration, and Sequential is no transformers model"):
        quantize_module(network(), HqqExtConfig(calibration_data="builtin"))
