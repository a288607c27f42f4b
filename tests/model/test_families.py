"""The defaults, on every kind of model."""

import json
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForSequenceClassification

import tiny
from hf_quant_ext import HqqExtConfig, summary

MOES = ["mixtral", "qwen2_moe", "qwen3_moe", "granitemoe", "olmoe", "deepseek_v3", "gpt_oss", "llama4_text"]
NOT_ON_TEXT_ALONE = ["whisper", "vit", "clip", "siglip_vision_model"]
TOWERS = {
    "llava": ("vision_tower", "multi_modal_projector"),
    "smolvlm": ("vision_model", "connector"),
    "gemma3": ("vision_tower",),
    "qwen2_5_vl": ("visual",),
    "whisper": ("model.encoder",),
}


@torch.no_grad()
def error_on_text(model, plain):
    """Of the median token, as a few may go to another expert."""
    ids = torch.tensor(list(Path(__file__).parents[2].joinpath("LICENSE").read_bytes()[500:756])).view(2, 128)
    given = {"input_ids": ids} | ({"decoder_input_ids": ids} if model.config.is_encoder_decoder else {})
    found, expected = (each(**given)[0] for each in (model, plain))
    return float((found - expected).norm(dim=-1).median())


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_quantize_run_save_and_reload(family, tmp_path):
    plain, model = tiny.load(None, family), tiny.load(HqqExtConfig(group_size=32), family)
    assert tiny.is_calibrated(model) == (family not in NOT_ON_TEXT_ALONE)
    assert model.get_memory_footprint() < 0.8 * plain.get_memory_footprint()
    fast = tiny.load(HqqExtConfig(group_size=32, effort="fast"), family)
    assert 0 < tiny.share_lost(fast, plain) < 0.35 and tiny.error(fast, plain) < 0.3
    assert family in NOT_ON_TEXT_ALONE or error_on_text(model, plain) < error_on_text(fast, plain)
    fine = tiny.load(HqqExtConfig(nbits=8, group_size=32, backend="reference"), family)
    assert tiny.share_lost(fine, plain) < 0.02 and tiny.error(fine, plain) < 0.02
    model.save_pretrained(tmp_path)
    again, report = tiny.load(None, family, tmp_path, output_loading_info=True)
    assert not any(report.values())
    assert torch.equal(tiny.output(again), tiny.output(model))
    assert tiny.same_tensors(again.state_dict(), model.state_dict())
    again.save_pretrained(tmp_path / "again")
    assert tiny.same_tensors(tiny.stored(tmp_path / "again"), tiny.stored(tmp_path))


@pytest.mark.parametrize("family", MOES)
def test_experts_are_quantized_and_routers_are_not(family):
    plain, model = tiny.load(None, family), tiny.load(HqqExtConfig(backend="reference"), family)
    rows = {layer.name: layer for layer in summary(model).layers}
    experts = [row for name, row in rows.items() if ".experts." in name and "bias" not in name]
    routers = [row for name, row in rows.items() if name.endswith((".gate", ".router", "shared_expert_gate"))]
    assert experts and all(row.scheme and len(row.shape) == 3 for row in experts)
    assert routers and all((row.scheme, row.reason) == (None, "router") for row in routers)
    assert all(row.scheme for name, row in rows.items() if "shared_expert" in name and name.endswith("proj"))
    assert model.get_memory_footprint() < 0.4 * plain.get_memory_footprint()
    only_experts = HqqExtConfig(
        modules_to_not_convert=[name for name, row in rows.items() if len(row.shape) == 2 and row.scheme]
    )
    assert tiny.share_lost(tiny.load(only_experts, family), plain) < 0.3
    # transformers' own experts, on the same values, are the oracle for our routing.
    before = tiny.output(model)
    torch.testing.assert_close(tiny.output(model.dequantize()), before, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(
    ("family", "stem"),
    [
        ("mixtral", "model.layers.1.block_sparse_moe.experts.3.w3"),
        ("qwen3_moe", "model.layers.1.mlp.experts.3.up_proj"),
        ("granitemoe", "model.layers.1.block_sparse_moe.experts.3.up_proj"),
    ],
)
def test_experts_are_saved_one_by_one_under_the_names_that_vllm_reads(family, stem, tmp_path):
    model = tiny.load(HqqExtConfig(), family)
    model.save_pretrained(tmp_path)
    codes = next(p for name, p in model.named_parameters() if ".1." in name and "gate_up_proj.weight_packed" in name)
    assert torch.equal(tiny.stored(tmp_path)[f"{stem}.weight_packed"], codes[3].chunk(2)[1])


@pytest.mark.parametrize("family", TOWERS)
def test_encoders_and_projectors_stay_float_until_opted_in(family, tmp_path):
    def in_tower(names):
        return [name for name in names if any(part in name for part in TOWERS[family])]

    with tiny.no_warnings():
        model = tiny.load(HqqExtConfig(overrides={"k_proj": {}}), family)
    assert tiny.schemes(model) and not in_tower(tiny.schemes(model))
    opted = tiny.load(HqqExtConfig(group_size=32, overrides={TOWERS[family][0]: {"nbits": 8}}), family)
    assert {tiny.schemes(opted)[name].bits for name in in_tower(tiny.schemes(opted))} == {8}
    assert torch.equal(tiny.output(tiny.reload(opted, tmp_path, family)), tiny.output(opted))


@pytest.mark.parametrize("spelling", ["language_model.model.layers.0", "model.language_model.layers.0"])
def test_a_skip_works_in_either_spelling_and_the_saved_list_covers_the_files(spelling, tmp_path):
    with tiny.no_warnings():
        model = tiny.load(HqqExtConfig(modules_to_not_convert=[spelling, "vision_tower"]), "llava")
    assert {name.split(".")[3] for name in tiny.schemes(model)} == {"1"}
    model.save_pretrained(tmp_path)
    ignored = json.loads((tmp_path / "config.json").read_text())["quantization_config"]["ignore"]
    floats = [key for key, tensor in tiny.stored(tmp_path).items() if key.endswith(".weight") and tensor.dim() == 2]
    assert {key.removesuffix(".weight") for key in floats if "embed" not in key} <= set(ignored)
    assert "model.language_model.layers.0.mlp.up_proj" in ignored


def test_the_projection_inside_multihead_attention_is_left_alone():
    model = tiny.load(HqqExtConfig(), "siglip_vision_model")
    (row,) = [layer for layer in summary(model).layers if layer.name.endswith("head.attention.out_proj")]
    assert row.scheme is None and "MultiheadAttention" in row.reason


def test_conv1d_is_transposed_even_where_it_is_square():
    layers = [tiny.load(config, "gpt2").transformer.h[0].attn.c_proj for config in (None, HqqExtConfig(nbits=8))]
    x = torch.randn(3, 64)
    assert tiny.distance(layers[1](x), layers[0](x)) < 0.02
    assert tiny.distance(layers[1].weight, layers[0].weight) < 0.02


@pytest.mark.parametrize("saved", [False, True])
def test_a_new_task_head_stays_float_and_trains(saved, tmp_path):
    tiny.load(HqqExtConfig()).save_pretrained(tmp_path)
    given = {} if saved else {"quantization_config": HqqExtConfig()}
    model = AutoModelForSequenceClassification.from_pretrained(
        tmp_path if saved else tiny.source(), num_labels=64, **given
    )
    model(tiny.token_ids(), labels=torch.tensor([0, 1])).loss.backward()
    assert type(model.score) is torch.nn.Linear and model.score.weight.grad.abs().sum() > 0
    assert len(tiny.schemes(model)) == 14


def test_a_warning_says_when_much_of_the_model_cannot_be_quantized():
    folder = tiny.source(intermediate_size=200)
    with pytest.warns(UserWarning) as caught:
        tiny.load(HqqExtConfig(), folder=folder)
    assert any("% of this model's weights stay in floating point" in str(w.message) for w in caught)
    with tiny.no_warnings():
        tiny.load(HqqExtConfig(modules_to_not_convert=["mlp"]), folder=folder)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("family", ["llama", "gemma", "gpt2", "t5", "whisper", "gemma3"])
def test_lm_head_bits(family, bits, tmp_path):
    plain, model = tiny.load(HqqExtConfig(), family), tiny.load(HqqExtConfig(lm_head_bits=bits), family)
    tied = plain.get_output_embeddings().weight is plain.get_input_embeddings().weight
    again = tiny.reload(model, tmp_path, family)
    for found in (model, again):
        head, embedding = found.get_output_embeddings(), found.get_input_embeddings()
        assert head.scheme.bits == bits
        assert (getattr(embedding, "weight_packed", None) is head.weight_packed) == tied
        assert found.get_memory_footprint() < plain.get_memory_footprint() - 2 * head.weight.numel()
    assert tiny.distance(tiny.output(model), tiny.output(plain)) < (0.2 if bits == 4 else 0.03)
    assert torch.equal(tiny.output(again), tiny.output(model))
    again.tie_weights()
    assert torch.equal(tiny.output(again), tiny.output(model))
    again.save_pretrained(tmp_path / "again")
    assert tiny.same_tensors(tiny.stored(tmp_path / "again"), tiny.stored(tmp_path))
    again.dequantize()
    assert (again.get_output_embeddings().weight is again.get_input_embeddings().weight) == tied
    assert tiny.distance(tiny.output(tiny.reload(again, tmp_path / "float", family)), tiny.output(model)) < 0.03
