"""Measured sensitivities, beside the KL that the errors really cause."""

import gguf
import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from hf_quant_ext.algorithms.divergence import kl_divergence
from hf_quant_ext.calibration.solve import sensitivity
from hf_quant_ext.config.gguf import GgufConfig
from hf_quant_ext.model.structure import find_layers

RECIPE = GgufConfig().recipe()
IDS = torch.randint(300, (6, 200), generator=torch.Generator().manual_seed(0))
LAYERS = ["model.layers.0.self_attn.v_proj", "model.layers.0.mlp.up_proj", "lm_head"]


def made(is_tied=False):
    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 4, "num_hidden_layers": 1}
    config = LlamaConfig(vocab_size=300, initializer_range=0.03, tie_word_embeddings=is_tied, **sizes)
    return LlamaForCausalLM(config).eval().requires_grad_(False)


def measured(model, name):
    layers = [layer for layer in find_layers(model) if layer.name in LAYERS]
    return sensitivity.read(sensitivity.measure(model, layers, [{"input_ids": IDS}], RECIPE, 0)[name], RECIPE)


def twice_the_kl(model, expected):
    return 2 * float(kl_divergence(expected.double().log_softmax(-1), model(IDS).logits.double()).sum())


@pytest.mark.parametrize(("name", "is_tied"), [*((name, False) for name in LAYERS), ("lm_head", True)])
def test_it_predicts_the_loss_from_errors_in_the_weights(name, is_tied):
    model = made(is_tied)
    predicted, expected, weight = measured(model, name).weights, model(IDS).logits, model.get_submodule(name).weight
    weight += 0.01 * weight.std() * torch.randn_like(weight)
    assert 1e-4 * predicted == pytest.approx(twice_the_kl(model, expected), rel=0.25)


@pytest.mark.parametrize("name", LAYERS[1:])
def test_it_predicts_the_loss_from_ggmls_rounding_of_the_inputs(name):
    def rounded(_, inputs):
        kind = gguf.GGMLQuantizationType.Q8_0
        return torch.tensor(gguf.dequantize(gguf.quantize(inputs[0].numpy(), kind), kind))

    model = made()
    model.model.norm.weight[7] = model.model.layers[0].post_attention_layernorm.weight[7] = 20
    predicted, expected = measured(model, name).inputs, model(IDS).logits
    model.get_submodule(name).register_forward_pre_hook(rounded)
    assert predicted[32] == pytest.approx(twice_the_kl(model, expected), rel=0.25)
    assert 5 * predicted[32] < predicted[256] < 8 * predicted[32]  # the outlier reaches eight times as many


def test_gradients_that_overflow_are_refused():
    model = made()
    model.model.norm.weight[0] = 1e30
    with pytest.raises(ValueError, match=r"gradients of .* are not finite"):
        measured(model, "lm_head")
