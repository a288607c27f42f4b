import json

import pytest
import torch
from transformers import DynamicCache

import tiny
from hf_quant_ext import (
    AwqExtConfig,
    Fp4ExtConfig,
    Fp8Cache,
    Fp8ExtConfig,
    HqqExtConfig,
    TrellisExtConfig,
    W8A8ExtConfig,
    summary,
)
from hf_quant_ext.calibration.activations import static

DATA = tiny.token_ids(16, 64, seed=1)


def error(model, folder=None, family="llama"):
    return tiny.distance(tiny.output(model), tiny.output(tiny.load(None, family, folder)))


@pytest.mark.parametrize("activations", ["dynamic", "static"])
@pytest.mark.parametrize("granularity", ["channel", "tensor"])
@pytest.mark.parametrize(
    ("kind", "dtype", "limit"), [(W8A8ExtConfig, torch.int8, 0.02), (Fp8ExtConfig, torch.float8_e4m3fn, 0.06)]
)
def test_what_is_saved_and_that_fused_layers_share_their_scales(kind, dtype, limit, granularity, activations, tmp_path):
    model = tiny.load(kind(activations, granularity, calib_size=4))
    assert error(model) < limit and tiny.share_lost(model, tiny.load()) < 0.1
    assert summary(model).bits_per_weight < 8.5
    assert tiny.same_tensors(tiny.reload(model, tmp_path).state_dict(), model.state_dict())
    config, tensors = json.loads((tmp_path / "config.json").read_text())["quantization_config"], tiny.stored(tmp_path)
    assert (config["config_groups"]["group_0"]["targets"], config["ignore"]) == (["Linear"], ["lm_head"])
    assert config["format"] == ("int-quantized" if kind is W8A8ExtConfig else "float-quantized")
    for fused in (["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"], ["mlp.gate_proj", "mlp.up_proj"]):
        names = [f"model.layers.1.{name}" for name in fused]
        assert {tensors[f"{name}.weight"].dtype for name in names} == {dtype}
        for scale in ["weight_scale"] * (granularity == "tensor") + ["input_scale"] * (activations == "static"):
            assert len({tensors[f"{name}.{scale}"].item() for name in names}) == 1
        assert (f"{names[0]}.input_scale" in tensors) == (activations == "static")


def test_a_partial_block_rounds_the_grid_up(tmp_path):
    folder = tiny.source(hidden_size=256, intermediate_size=192)
    model = tiny.reload(tiny.load(Fp8ExtConfig(weight_granularity="block"), folder=folder), tmp_path)
    tensors = tiny.stored(tmp_path)
    assert [tensors[f"model.layers.0.mlp.{name}.weight_scale"].shape for name in ("up_proj", "down_proj")] == [
        (2, 2)
    ] * 2
    stem = "model.layers.0.mlp.up_proj.weight"
    corner = tensors[stem][128:, 128:].float() * tensors[f"{stem}_scale"][1, 1]
    assert torch.equal(model.model.layers[0].mlp.up_proj.dense()[128:, 128:], corner)
    assert tiny.distance(corner, tiny.stored(folder)[stem][128:, 128:]) < 0.04
    assert tiny.share_lost(model, tiny.load(folder=folder)) < 0.1 and error(model, folder) < 0.1


def test_static_mode_smooths_outlier_channels_into_the_weights(tmp_path):
    def unbalance(tensors):
        for layer in range(2):
            tensors[f"model.layers.{layer}.post_attention_layernorm.weight"][7] *= 300
            for name in ("gate", "up"):
                tensors[f"model.layers.{layer}.mlp.{name}_proj.weight"][:, 7] /= 300

    folder = tiny.edited(tiny.source(), tmp_path, tensors=unbalance)
    smoothed = tiny.load(W8A8ExtConfig("static", force_static=True, calibration_data=DATA), folder=folder)
    assert error(smoothed, folder) < 0.6 * error(tiny.load(W8A8ExtConfig(), folder=folder), folder)


def test_a_static_scale_is_chosen_on_the_largest_inputs_after_smoothing(tmp_path, monkeypatch):
    """Before smoothing, other tokens have the largest values."""
    peaks, choose = [], static.static_scale
    monkeypatch.setattr("hf_quant_ext.calibration.solve.blocks._SAMPLE_ROWS", 0)
    monkeypatch.setattr(static, "static_scale", lambda x, *more: peaks.append(x.rows.abs().max()) or choose(x, *more))
    model = tiny.load(W8A8ExtConfig("static", calibration_data=DATA), folder=tiny.with_outliers("llama", tmp_path))
    first_inputs = model.model.layers[0].input_layernorm(model.model.embed_tokens(DATA))
    torch.testing.assert_close(peaks[0], first_inputs.abs().max())


def test_a_layer_that_one_scale_cannot_serve_stays_dynamic_unless_forced(tmp_path):
    # OLMo 2 has no norm before its attention, so one huge token reaches q, k and v as it is.
    folder = tiny.edited(
        tiny.source("olmo2"), tmp_path / "float", tensors=lambda t: t["model.embed_tokens.weight"][252].mul_(500)
    )
    data = DATA.clone()
    data[:, 0] = 252
    with pytest.warns(UserWarning, match="stay dynamic.*layers.0.self_attn.q_proj"):
        model = tiny.load(W8A8ExtConfig("static", calibration_data=data), "olmo2", folder)
    kinds = {name.split(".")[-1]: scheme.activations for name, scheme in tiny.schemes(model).items() if ".0." in name}
    assert [kinds[name] for name in ("q_proj", "k_proj", "v_proj")] == ["dynamic"] * 3
    forced = tiny.load(W8A8ExtConfig("static", force_static=True, calibration_data=data), "olmo2", folder)
    assert {scheme.activations for scheme in tiny.schemes(forced).values()} == {"static"}
    expected, *found = (m(data[:4]).logits[:, 1:].detach() for m in (tiny.load(None, "olmo2", folder), model, forced))
    assert tiny.distance(found[0], expected) < 0.3 * tiny.distance(found[1], expected)
    assert tiny.schemes(tiny.reload(model, tmp_path / "out", "olmo2")) == tiny.schemes(model)


@pytest.mark.parametrize("kind", [W8A8ExtConfig, Fp8ExtConfig])
def test_experts_are_dynamic_and_a_warning_says_so(kind, tmp_path):
    with pytest.warns(UserWarning, match="Experts get .* dynamic activations"):
        model = tiny.load(kind("static", "tensor", calibration_data=DATA), "mixtral")
    found = {("experts" in name, s.activations, s.shared_rows) for name, s in tiny.schemes(model).items()}
    assert found == {(True, "dynamic", 1), (False, "static", None)}
    assert torch.equal(tiny.output(tiny.reload(model, tmp_path, "mixtral")), tiny.output(model))


@pytest.mark.parametrize("family", ["qwen3", "gemma2"])
@torch.no_grad()
def test_the_fp8_cache_uses_the_saved_scales_and_halves_the_memory(family, tmp_path):
    config = Fp8ExtConfig(kv_cache_quant_targets=["k_proj", "v_proj"], calibration_data=DATA)
    model = tiny.reload(tiny.load(config, family, dtype=torch.bfloat16), tmp_path, family)
    caches = [DynamicCache(config=model.config), Fp8Cache(model)]
    logits = [model(DATA, past_key_values=cache).logits for cache in caches]
    assert 0 < tiny.distance(logits[1], logits[0]) < 0.08
    sizes = [sum(layer.keys.nbytes + layer.values.nbytes for layer in cache.layers) for cache in caches]
    assert sizes[0] == 2 * sizes[1]
    for name, held in (("k_scale", caches[0].layers[1].keys), ("v_scale", caches[0].layers[1].values)):
        saved = tiny.stored(tmp_path)[f"model.layers.1.self_attn.{name}"]
        assert saved.item() == pytest.approx(2 * held.abs().max().item() / 448, rel=0.1)
    options = {"min_new_tokens": 5, "max_new_tokens": 5, "num_beams": 2}
    assert model.generate(DATA[:2, :9], past_key_values=Fp8Cache(model), **options).shape == (2, 14)


@pytest.mark.parametrize("method", [HqqExtConfig, W8A8ExtConfig, Fp4ExtConfig, TrellisExtConfig, AwqExtConfig])
@torch.no_grad()
def test_cache_scales_go_beside_any_weights_and_change_none(method, tmp_path):
    settings = {"effort": "fast", "calibration_data": DATA if method is AwqExtConfig else None}
    model = tiny.reload(tiny.load(method(kv_cache_quant_targets=["k_proj", "v_proj"], **settings)), tmp_path)
    expected = tiny.load(method(**settings))(DATA).logits
    assert torch.equal(model(DATA).logits, expected)
    assert 0 < tiny.distance(model(DATA, past_key_values=Fp8Cache(model)).logits, expected) < 0.08
    assert tiny.stored(tmp_path)["model.layers.1.self_attn.v_scale"].numel() == 1
    stored = model.config.quantization_config.to_dict()
    assert stored["kv_cache"] if method is TrellisExtConfig else stored["kv_cache_scheme"]["type"] == "float"


def test_an_fp8_cache_needs_scales_and_scales_need_a_decoder():
    with pytest.raises(ValueError, match="kv_cache_quant_targets"):
        Fp8Cache(tiny.load(Fp8ExtConfig()))
    with pytest.raises(ValueError, match="needs calibration_data here, because no tokenizer"):
        tiny.load(HqqExtConfig(kv_cache_quant_targets=["k_proj", "v_proj"]), folder=tiny.without_tokenizer())
    with pytest.raises(ValueError, match="needs a decoder-only model"):
        tiny.load(Fp8ExtConfig(kv_cache_quant_targets=["k_proj", "v_proj"], calibration_data=DATA), "t5")
