"""What we write for other readers, and say about them. tests/integrations/vllm/test_names.py asks vLLM itself."""

import json
import re
import sys
from types import SimpleNamespace

import pytest
from transformers import AwqConfig

import tiny
from hf_quant_ext import AwqExtConfig, Fp8ExtConfig, HqqExtConfig, W8A8ExtConfig

DATA = tiny.token_ids(8, 64)


def saved(config, family, folder, source=None):
    tiny.load(config, family, source).save_pretrained(folder)
    return json.loads((folder / "config.json").read_text())["quantization_config"]


def is_listed(name, entries):
    """As compressed-tensors defines it."""
    return any(re.match(entry[3:], name) if entry.startswith("re:") else entry == name for entry in entries)


def test_skips_still_match_under_the_names_that_vllm_gives_whispers_layers(tmp_path):
    ignored = saved(HqqExtConfig(modules_to_not_convert=["decoder.layers.0.fc2"]), "whisper", tmp_path)["ignore"]
    for name in ("encoder.layers.0.layers.mlp.fc1", "encoder.layers.0.self_attn.qkv_proj", "decoder.layers.0.mlp.fc2"):
        assert is_listed(f"model.{name}", ignored)
    for name in ("decoder.layers.0.mlp.fc1", "decoder.layers.0.encoder_attn.q_proj", "decoder.layers.10.mlp.fc2"):
        assert not is_listed(f"model.{name}", ignored)


def test_a_head_is_found_under_any_prefix(tmp_path):
    groups = saved(HqqExtConfig(lm_head_bits=8), "gemma3", tmp_path)["config_groups"].values()
    [targets] = [group["targets"] for group in groups if group["weights"]["num_bits"] == 8]
    assert all(is_listed(f"{prefix}lm_head", targets) for prefix in ("", "language_model.", "thinker.language_model."))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("family", "bits"), [("llama", 4), ("mixtral", None), ("gpt2", None)])
def test_stock_transformers_raises_on_an_awq_model_that_it_would_misread(family, bits, tmp_path):
    config = saved(AwqExtConfig(calibration_data=DATA, lm_head_bits=bits), family, tmp_path)
    with pytest.raises(ValueError, match="open_with_import_hf_quant_ext"):
        AwqConfig.from_dict(config)
    assert "Opens in stock transformers | no" in (tmp_path / "README.md").read_text()
    assert tiny.schemes(tiny.load(None, family, tmp_path))
    assert AwqConfig.from_dict(saved(AwqExtConfig(calibration_data=DATA), "llama", tmp_path)).bits == 4


@pytest.mark.filterwarnings("ignore")
def test_awq_lists_a_module_of_experts_that_is_kept(tmp_path):
    config = AwqExtConfig(calibration_data=DATA, modules_to_not_convert=["layers.0.mlp.experts"])
    skips = saved(config, "mixtral", tmp_path)["modules_to_not_convert"]
    found = [any(skip in f"model.layers.{number}.block_sparse_moe.experts" for skip in skips) for number in (0, 1)]
    assert found == [True, False]


@pytest.mark.parametrize(
    ("family", "config", "said"),
    [
        ("llama", Fp8ExtConfig(weight_granularity="block"), "fused parts that 128 divides"),
        ("qwen3_moe", HqqExtConfig(group_size=-1), "one group a row only on Marlin"),
    ],
)
def test_shapes_that_vllm_refuses_are_said_before_the_work(family, config, said, monkeypatch):
    monkeypatch.setattr("hf_quant_ext.quantization.job.QuantizationJob.take", None)
    with pytest.warns(UserWarning, match=said), pytest.raises(TypeError):
        tiny.load(config, family)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("family", "config", "said"),
    [
        ("llama", HqqExtConfig(), "yes, as it is; only the format was checked"),
        ("opt", HqqExtConfig(lm_head_bits=8), "no, its model for this family cannot have a quantized head"),
        ("gemma2", HqqExtConfig(lm_head_bits=8), "no, its model for this family cannot have a quantized head"),
        ("llama", Fp8ExtConfig(weight_granularity="block"), "no, its FP8 blocks"),
        ("qwen3_moe", HqqExtConfig(group_size=-1), "no, it runs experts with one group a row"),
        ("t5", HqqExtConfig(), "no, it has no t5 model"),
        ("mamba", HqqExtConfig(), "no, it does not quantize"),
        ("llama", W8A8ExtConfig(), "yes, but not on Blackwell"),
        ("llama", HqqExtConfig(zero_point="float", overrides={"k_proj": {"nbits": 8}}), "yes, with the plugin"),
    ],
)
def test_the_card_and_inspect_give_one_verdict(run, family, config, said, tmp_path):
    saved(config, family, tmp_path)
    assert f"| Opens in vLLM | {said}" in (tmp_path / "README.md").read_text()
    assert said in run("inspect", tmp_path).out


@pytest.mark.parametrize(
    ("family", "said"),
    [("llama", "yes, as it is"), ("phi", "yes, as it is"), ("bloom", "no, it has no model for BloomForCausalLM")],
)
def test_an_installed_vllm_is_asked_for_its_models(run, family, said, tmp_path, monkeypatch):
    saved(HqqExtConfig(), family, tmp_path)
    registry = SimpleNamespace(get_supported_archs=lambda: ["LlamaForCausalLM"])
    monkeypatch.setitem(sys.modules, "vllm", SimpleNamespace(ModelRegistry=registry))
    assert re.search(f"vLLM +{said} *\n", run("inspect", tmp_path).out)
