"""Our MLX folders, in mlx-lm."""

import json

import pytest
import torch

import exporting
import tiny
from exporting import distance, mlx_logits
from hf_quant_ext import CheckpointError, Fp4ExtConfig, HqqExtConfig, convert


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
        exported(tmp_path, Fp4ExtConfig(effort="fast"))
    model, result = exported(tmp_path, Fp4ExtConfig(effort="fast"), requantize=True)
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
