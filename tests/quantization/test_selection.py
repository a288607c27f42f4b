import json

import pytest
import torch
from safetensors.torch import save_file

import tiny
from hf_quant_ext import BackendError, HqqExtConfig, set_backend, summary

pytestmark = pytest.mark.filterwarnings("ignore:vLLM runs sibling layers")


def quantized(family="llama", folder=None, **arguments):
    return tiny.schemes(tiny.load(HqqExtConfig(**arguments), family, folder))


def test_names_match_whole_segments():
    names = quantized("qwen2_moe", modules_to_not_convert=["model.layers.0.mlp.gate", "gate"])
    assert {"model.layers.0.mlp.shared_expert.gate_proj", "model.layers.0.mlp.experts.gate_up_proj"} <= names.keys()
    names = quantized(folder=tiny.source(num_hidden_layers=12), modules_to_not_convert=["layers.1"])
    assert {int(name.split(".")[2]) for name in names} == set(range(12)) - {1}


@pytest.mark.parametrize(
    "pattern", ["mlp", "layers.*.mlp", "*.mlp.*_proj", r"re:(gate|up|down)_proj$", "LlamaMLP", " mlp "]
)
def test_each_kind_of_pattern(pattern):
    assert {name.split(".")[3] for name in quantized(modules_to_not_convert=[pattern])} == {"self_attn"}


def test_a_skip_list_adds_to_the_defaults():
    model = tiny.load(HqqExtConfig(modules_to_not_convert=["q_proj"]), folder=tiny.source(tie_word_embeddings=True))
    reasons = {layer.name: layer.reason for layer in summary(model).layers if not layer.scheme}
    assert reasons["lm_head"] == "output head"
    assert reasons["model.layers.1.self_attn.q_proj"] == "modules_to_not_convert"
    assert model.lm_head.weight is model.model.embed_tokens.weight


def test_skips_are_saved_as_the_full_names_of_the_float_tensors(tmp_path):
    tiny.load(HqqExtConfig(modules_to_not_convert=["down_proj"])).save_pretrained(tmp_path)
    ignored = json.loads((tmp_path / "config.json").read_text())["quantization_config"]["ignore"]
    assert ignored == ["model.layers.0.mlp.down_proj", "model.layers.1.mlp.down_proj", "lm_head"]
    assert all(tiny.stored(tmp_path)[f"{name}.weight"].is_floating_point() for name in ignored)


def test_later_overrides_win(tmp_path):
    model = tiny.load(
        HqqExtConfig(overrides={"mlp": {"nbits": 3, "group_size": 32}, "layers.1.mlp.down_proj": {"nbits": 8}})
    )
    found = {name.removeprefix("model.layers."): scheme[:2] for name, scheme in tiny.schemes(model).items()}
    assert (found["0.self_attn.q_proj"], found["0.mlp.down_proj"], found["1.mlp.down_proj"]) == (
        (4, 64),
        (3, 32),
        (8, 32),
    )
    assert tiny.schemes(tiny.reload(model, tmp_path)) == tiny.schemes(model)


@pytest.mark.parametrize(
    "arguments", [{"modules_to_not_convert": ["dwon_proj"]}, {"overrides": {"dwon_proj": {"nbits": 8}}}]
)
def test_a_pattern_that_matches_nothing_offers_the_nearest_names(arguments):
    with pytest.warns(UserWarning, match="'dwon_proj' in .* matches no layer.*Did you mean 'down_proj'"):
        quantized(**arguments)


@pytest.mark.parametrize(
    ("arguments", "siblings"),
    [
        ({"modules_to_not_convert": ["k_proj"]}, "q_proj.*k_proj.*v_proj"),
        ({"overrides": {"up_proj": {"nbits": 8}}}, "gate_proj.*up_proj"),
    ],
)
def test_splitting_a_fused_set_is_said_before_any_work(arguments, siblings, monkeypatch):
    monkeypatch.setattr("hf_quant_ext.quantization.job.QuantizationJob.take", None)
    with tiny.no_warnings(), pytest.raises(UserWarning, match=siblings):
        quantized(**arguments)


@pytest.mark.filterwarnings("ignore:.*% of this model")
def test_a_width_that_the_group_does_not_divide_is_named_with_sizes_that_fit():
    with pytest.warns(UserWarning, match=r"128 does not divide the width \(200\) of .*0.mlp.down_proj.*fit: 8, -1"):
        model = tiny.load(HqqExtConfig(group_size=128), folder=tiny.source(intermediate_size=200))
    assert "does not divide its width of 200" in str(summary(model))


@pytest.mark.parametrize("size", [-1, None, 256])
def test_one_group_a_row(size, tmp_path):
    model = tiny.reload(tiny.load(HqqExtConfig(group_size=size)), tmp_path)
    assert model.model.layers[0].mlp.down_proj.weight_scale.shape == (64, 1)


@pytest.mark.parametrize("arguments", [{"modules_to_not_convert": ["layers"]}, {"group_size": 48}])
def test_quantizing_nothing_is_an_error(arguments):
    with pytest.raises(ValueError, match="Nothing would be quantized"):
        quantized(**arguments)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("data", [None, tiny.token_ids()])
def test_weights_that_are_not_finite_are_named(value, data, tmp_path):
    tensors = tiny.stored(tiny.source())
    tensors["model.layers.1.mlp.up_proj.weight"][3, 5] = value
    save_file(tensors, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text((tiny.source() / "config.json").read_text())
    with pytest.raises(ValueError, match=r"model.layers.1.mlp.up_proj: its weights hold NaN or infinite"):
        quantized(folder=tmp_path, calibration_data=data)


@pytest.mark.skipif(torch.cuda.is_available(), reason="Triton runs here")
def test_a_backend_that_cannot_run_is_refused_with_the_layer_and_the_cause(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET")
    with pytest.raises(
        BackendError, match=r"layers.0.self_attn.q_proj: the triton backend .* needs a CUDA or ROCm GPU"
    ):
        quantized(backend="triton")
    model = tiny.load(HqqExtConfig(overrides={"layers.1": {"group_size": 16}}, backend="reference"))
    with pytest.raises(BackendError, match=r"layers.1.self_attn.q_proj: the cpu backend .* multiple of 32"):
        set_backend(model, "cpu")
    assert {layer.kernel for layer in summary(model).layers if layer.scheme} == {"reference"}


def test_summary_counts_the_real_bytes():
    model = tiny.load(HqqExtConfig(), dtype=torch.bfloat16)
    report = summary(model)
    assert report.bits_per_weight == 4 + (16 + 4) / 64
    assert report.total_bytes == sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
    assert "model.layers.*.mlp.up_proj" in str(report)


def test_one_config_serves_several_models():
    config = HqqExtConfig()
    before = config.to_dict()
    assert len(tiny.schemes(tiny.load(config))) == 14
    assert len(tiny.schemes(tiny.load(config, "gpt2"))) == 8
    assert config.to_dict() == before
    assert len(tiny.schemes(tiny.load(before))) == 14
