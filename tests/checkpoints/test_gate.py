"""Nothing is published that lacks weights or a config, or that holds a number that is not finite."""

import pytest
import torch
from transformers import PreTrainedModel

import tiny
from hf_quant_ext import HqqExtConfig


def with_value(source, folder, key, value):
    return tiny.edited(source, folder, tensors=lambda tensors: tensors[key].view(-1)[3:4].fill_(value))


@pytest.mark.parametrize(
    ("key", "value", "flags"),
    [
        ("model.norm.weight", torch.nan, ()),
        ("model.norm.weight", 1e5, ("--dtype", "float16")),
        ("model.embed_tokens.weight", -torch.inf, ()),
    ],
)
def test_a_float_tensor_that_is_not_finite_is_named(run, key, value, flags, tmp_path):
    source = with_value(tiny.source(), tmp_path / "source", key, value)
    assert f"infinite values: {key}" in run("quantize", source, tmp_path / "out", *flags, status=1).err
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("target", ["awq", "bf16", "mlx"])
def test_no_conversion_passes_one_on(run, target, tmp_path):
    tiny.load(HqqExtConfig()).save_pretrained(tmp_path / "sound")
    source = with_value(tmp_path / "sound", tmp_path / "source", "model.norm.weight", torch.nan)
    assert "model.norm.weight" in run("convert", source, tmp_path / "out", "--to", target, status=1).err


def test_a_save_after_training_has_diverged_keeps_the_old_model(tmp_path):
    model = tiny.load(HqqExtConfig())
    model.model.register_buffer("upper_bound", torch.tensor(torch.inf))  # as Gemma 4 has
    model.save_pretrained(tmp_path)
    before = tiny.contents(tmp_path)
    model.lm_head.weight.data[0, 0] = torch.nan
    with pytest.raises(ValueError, match=r"lm_head\.weight"):
        model.save_pretrained(tmp_path)
    assert tiny.contents(tmp_path) == before


@pytest.mark.parametrize("lost", ["config.json", "model.safetensors"])
def test_a_result_that_is_not_whole_replaces_nothing(run, lost, tmp_path, monkeypatch):
    save = PreTrainedModel.save_pretrained

    def save_and_lose(model, folder, **options):
        save(model, folder, **options)
        (folder / lost).unlink()

    out = tiny.edited(tiny.source(), tmp_path / "out")
    before = tiny.contents(out)
    monkeypatch.setattr(PreTrainedModel, "save_pretrained", save_and_lose)
    assert lost in run("quantize", tiny.source(), out, "--overwrite", status=1).err
    assert tiny.contents(out) == before
