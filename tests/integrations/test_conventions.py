"""What code written for transformers' own quantizers counts on."""

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model
from transformers import AutoModel, AwqConfig

import tiny
from hf_quant_ext import AwqExtConfig, Fp8ExtConfig, HqqExtConfig, W8A8ExtConfig, summary
from hf_quant_ext.config import patterns

OTHERS = tiny.DATA / "other_tools"


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("llama", HqqExtConfig(3, zero_point="float")),
        ("gemma", HqqExtConfig(lm_head_bits=4)),
        ("gpt2", W8A8ExtConfig(lm_head_bits=8)),
        ("mixtral", HqqExtConfig()),
        ("t5", HqqExtConfig(lm_head_bits=8)),
        ("llama", Fp8ExtConfig("static", "tensor", ["k_proj", "v_proj"], calibration_data=tiny.token_ids())),
    ],
)
def test_parameters_are_counted_as_in_the_float_model(family, config, tmp_path):
    plain, model = tiny.load(None, family), tiny.load(config, family)
    for found in (model, tiny.reload(model, tmp_path, family)):
        assert found.num_parameters() == plain.num_parameters()
        assert found.num_parameters(exclude_embeddings=True) == plain.num_parameters(exclude_embeddings=True)
        assert found.num_parameters(True) == sum(p.numel() for p in found.parameters() if p.requires_grad)


def test_pefts_trainable_share_is_the_float_models():
    models = [get_peft_model(tiny.load(config), LoraConfig(r=2)) for config in (None, HqqExtConfig())]
    assert models[0].get_nb_trainable_parameters() == models[1].get_nb_trainable_parameters()


@pytest.mark.parametrize(
    ("name", "config", "kernel"),
    [
        ("autoawq", AwqConfig(), "cpu"),
        ("autoawq", AwqExtConfig(backend="reference"), "reference"),
        ("ct-fp8", Fp8ExtConfig(backend="reference"), "reference"),
        ("hqq-v4", HqqExtConfig(backend="reference"), "reference"),
    ],
)
def test_a_config_of_the_same_method_may_stand_beside_another_tools_checkpoint(name, config, kernel):
    with pytest.warns(UserWarning, match="its own settings are used"):
        model = tiny.load(config, folder=OTHERS / name)
    assert {layer.kernel for layer in summary(model).layers if layer.scheme} == {kernel}


def test_a_config_of_another_method_is_not_passed_over():
    assert {scheme.bits for scheme in tiny.schemes(tiny.load(HqqExtConfig(3), folder=OTHERS / "autoawq")).values()} == {
        3
    }
    with pytest.raises(ValueError, match="quantized already, as awq, so FineGrainedFP8Config cannot be applied"):
        tiny.load(transformers.FineGrainedFP8Config(), folder=OTHERS / "autoawq")


def test_a_tied_head_survives_a_save_without_it(tmp_path):
    model = tiny.load(HqqExtConfig(lm_head_bits=8, backend="reference"), "gemma")
    model.save_pretrained(tmp_path / "whole")
    AutoModel.from_pretrained(tmp_path / "whole").save_pretrained(tmp_path / "body")
    with pytest.warns(UserWarning, match="its own settings are used"):
        again = tiny.load(HqqExtConfig(backend="reference"), "gemma", tmp_path / "body")
    torch.testing.assert_close(tiny.output(again), tiny.output(model))


def test_exact_names_are_looked_up_and_not_matched_against_every_layer(monkeypatch):
    names, matches, tried = list(tiny.schemes(tiny.load(HqqExtConfig()))), patterns.matches, []
    monkeypatch.setattr(patterns, "matches", lambda pattern, *rest: tried.append(pattern) or matches(pattern, *rest))
    idle = {f"model.layers.{number}.mlp": {} for number in range(2, 1100)}
    with pytest.warns(UserWarning, match="no layer of this model") as caught:
        model = tiny.load(HqqExtConfig(overrides={name: {"nbits": 8} for name in names} | idle))
    assert {scheme.bits for scheme in tiny.schemes(model).values()} == {8}
    assert not tried and len(caught) < 10


@pytest.mark.parametrize("status", ["frozen", "initialized"])
@pytest.mark.parametrize("config", [HqqExtConfig(), W8A8ExtConfig(), Fp8ExtConfig()], ids=lambda config: config.method)
def test_codes_under_a_status_that_stock_misreads_are_ours_to_open(config, status, tmp_path):
    def edit(settings):
        del settings["hf_quant_ext"]
        settings["quantization_status"] = status

    (model := tiny.load(config)).save_pretrained(tmp_path / "ours")
    again = tiny.load(folder=tiny.edited(tmp_path / "ours", tmp_path / "theirs", edit))
    assert torch.equal(tiny.output(again), tiny.output(model))
