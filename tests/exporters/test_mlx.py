"""Our MLX folders, in mlx-lm."""

import json

import pytest
import torch
import transformers

import exporting
import tiny
from exporting import distance, mlx_logits
from hf_quant_ext import CheckpointError, Fp4ExtConfig, HqqExtConfig, convert
from hf_quant_ext.nn import packed_modules
from hf_quant_ext.quantization.job import QuantizationJob


def exported(folder, config, family="llama", requantize=False, **changes):
    model = exporting.saved(config, folder / "saved", family, **changes)
    return model, convert(folder / "saved", folder / "out", "mlx", requantize=requantize)


@pytest.mark.parametrize("family", exporting.SETTINGS)
def test_mlx_lm_gives_our_logits(family, tmp_path):
    # It has no sliding window for Gemma 2.
    changes = {"sliding_window": 64} if family == "gemma2" else {}
    if family != "gemma3_text":
        changes["rope_parameters"] = {"rope_type": "default", "rope_theta": 300.0}
    model, result = exported(tmp_path, HqqExtConfig(effort="fast"), family, **changes)
    assert distance(mlx_logits(result.folder), model) < 1e-4 and result.added_error < 1e-6
    assert (result.folder / "tokenizer.json").is_file()


def test_every_width_a_tied_head_and_scaled_rope(tmp_path):
    widths = {"q_proj": 1, "k_proj": 2, "v_proj": 3, "o_proj": 5, "up_proj": 6, "down_proj": 8}
    overrides = {name: {"nbits": bits, "group_size": -1} for name, bits in widths.items()}
    rope = {"rope_type": "llama3", "rope_theta": 100.0, "factor": 8.0, "original_max_position_embeddings": 32}
    changes = {"tie_word_embeddings": True, "rope_parameters": rope | {"low_freq_factor": 1.0, "high_freq_factor": 4.0}}
    config = HqqExtConfig(4, 32, zero_point="float", effort="fast", overrides=overrides, lm_head_bits=8)
    with pytest.warns(UserWarning):
        model, result = exported(tmp_path, config, **changes)
    assert distance(mlx_logits(result.folder), model) < 1e-4
    tensors = tiny.stored(result.folder)
    assert tensors["model.embed_tokens.weight"].dtype == torch.uint32 and "lm_head.weight" not in tensors
    assert json.loads((result.folder / "config.json").read_text())["tie_word_embeddings"]


def test_other_grids_are_rounded_only_when_asked(tmp_path):
    with pytest.raises(CheckpointError, match=r"MLX cannot hold .*nvfp4"):
        exported(tmp_path, Fp4ExtConfig(effort="fast"), initializer_range=0.02)  # too small for E4M3 scales alone
    model, result = exported(tmp_path, Fp4ExtConfig(effort="fast"), requantize=True, initializer_range=0.02)
    assert 0.002 < result.added_error < 0.008 and distance(mlx_logits(result.folder), model) < 0.03


@pytest.mark.parametrize(("family", "cause"), [("gpt2", "rearranges the weights of gpt2"), ("t5", "causal models")])
def test_what_mlx_lm_would_misread_is_refused(family, cause, tmp_path):
    tiny.load(HqqExtConfig(effort="fast"), family).save_pretrained(tmp_path / "saved")
    with pytest.raises(CheckpointError, match=cause):
        convert(tmp_path / "saved", tmp_path / "out", "mlx")
    assert not (tmp_path / "out").exists()


def test_a_family_that_is_not_listed_is_tried_in_mlx_lm(tmp_path):
    model, result = exported(tmp_path / "sound", HqqExtConfig(effort="fast"), "olmo2")
    assert distance(mlx_logits(result.folder), model) < 1e-4
    with pytest.raises(CheckpointError, match="its logits differ by"):
        exported(tmp_path, HqqExtConfig(effort="fast"), "olmo2", hidden_act="relu")
    with pytest.raises(CheckpointError, match="mlx-lm has no opt model"):
        exported(tmp_path, HqqExtConfig(effort="fast"), "opt")
    assert not (tmp_path / "out").exists()


def test_fp4_keeps_its_codes_where_its_scales_fit(tmp_path):
    model, result = exported(tmp_path / "mx", Fp4ExtConfig("mxfp4", effort="fast"), "mixtral")
    assert not result.changed_layers and distance(mlx_logits(result.folder), model) < 1e-4
    model, result = exported(tmp_path / "nv", Fp4ExtConfig(effort="fast"), initializer_range=0.3)
    assert not result.changed_layers and distance(mlx_logits(result.folder), model) < 1e-4
    assert json.loads((result.folder / "config.json").read_text())["quantization"]["mode"] == "nvfp4"


TEXT = tiny.TEXT | {"vocab_size": exporting.VOCABULARY, "initializer_range": 0.12, "head_dim": 16}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 32}
UNLISTED = {
    **{name: {} for name in ("olmo2", "gemma", "phi", "starcoder2", "cohere", "stablelm", "helium", "glm4")},
    "smollm3": {"num_hidden_layers": 8},
    "seed_oss": {"rope_parameters": YARN},
    "olmoe": EXPERTS,
    "qwen2_moe": EXPERTS | {"shared_expert_intermediate_size": 64},
}


@pytest.mark.parametrize("family", ["qwen3", "granitemoe", *UNLISTED])
def test_the_command_writes_in_one_step_what_mlx_lm_generates_our_tokens_from(family, run, tmp_path, monkeypatch):
    tiny.needs("mlx_lm")
    import mlx.core
    from mlx_lm import load
    from mlx_lm.generate import generate_step

    models, finish = [], QuantizationJob.finish
    monkeypatch.setattr(QuantizationJob, "finish", lambda job: models.append(job.model) or finish(job))
    config = transformers.AutoConfig.for_model(family, **TEXT | UNLISTED.get(family, {}))
    for part in (transformers.AutoModelForCausalLM.from_config(config), exporting.tokenizer("gpt-2")):
        part.save_pretrained(tmp_path / "source")
    printed = run("quantize", tmp_path / "source", tmp_path / "out", "--to", "MLX", "--group-size", 32)
    assert "Calibrated on" in printed.out and "warning" not in printed.err
    for _, module in packed_modules(models[0]):
        module.backend = "reference"
    prompt = exporting.IDS[:1, :12]
    ours = models[0].generate(prompt, max_new_tokens=8, do_sample=False, eos_token_id=None)[0, 12:].tolist()
    steps = generate_step(mlx.core.array(prompt[0].tolist()), load(str(tmp_path / "out"))[0], max_tokens=8)
    assert [int(token) for token, _ in steps] == ours


@pytest.mark.parametrize(
    ("family", "changes", "flags", "cause"),
    [
        ("olmo2", {"hidden_act": "relu"}, [], "its logits differ by"),
        ("opt", {}, [], "mlx-lm has no opt model"),
        ("llama", {}, ["--method", "fp8"], "MLX cannot run"),
        ("llama", {}, ["--group-size", 16], "MLX cannot run"),
        ("llama", {}, ["--max-size", "1MB"], "does not go with --to mlx"),
    ],
)
def test_the_command_refuses_before_the_work(family, changes, flags, cause, run, tmp_path, monkeypatch):
    tiny.needs("mlx_lm")
    monkeypatch.setattr(QuantizationJob, "__init__", None)
    source = exporting.source(family, **changes)
    assert cause in run("quantize", source, tmp_path / "out", "--to", "mlx", *flags, status=1).err
    assert not list(tmp_path.iterdir())
