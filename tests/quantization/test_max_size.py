"""`max_size`. The oracle is the size of the saved files."""

import json
import random
import re

import pytest
import torch

import tiny
from hf_quant_ext import HqqExtConfig, TrellisExtConfig
from hf_quant_ext.algorithms.allocation import Option, choose

WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 4, "vocab_size": 1024}


def saved_size(config, folder, family="llama", **changes):
    model = tiny.load(config, family, tiny.source(family, **WIDE | changes))
    model.save_pretrained(folder)
    return model, tiny.weight_bytes(folder)


@pytest.mark.parametrize("family", ["llama", "gemma", "mixtral", "gpt_oss"])
def test_it_lands_just_under_its_limit(family, tmp_path):
    _, usual = saved_size(HqqExtConfig(effort="fast"), tmp_path, family)
    for share in (0.6, 0.85, 1.0):
        limit = int(share * usual)
        model, found = saved_size(HqqExtConfig(max_size=limit, effort="fast"), tmp_path, family)
        assert 0.97 * limit <= found <= limit, share
        assert torch.equal(tiny.output(tiny.load(None, family, tmp_path)), tiny.output(model))


def test_a_trellis_with_cache_scales_does_too(tmp_path):
    config = TrellisExtConfig(max_size="1.1MB", effort="fast", kv_cache_quant_targets=["k_proj", "v_proj"])
    assert 0.97 * 1.1e6 <= saved_size(config, tmp_path)[1] <= 1.1e6


def test_bytes_go_where_they_remove_the_most_error(tmp_path):
    def damp(tensors):
        for name in ("mlp.down_proj", "self_attn.o_proj"):
            tensors[f"model.layers.0.{name}.weight"] *= 0.01

    source = tiny.edited(tiny.source(), tmp_path, tensors=damp)
    guessed, measured = (
        tiny.load(HqqExtConfig(max_size="168kB", effort=x), folder=source) for x in ("fast", "balanced")
    )
    bits = {name: scheme.bits for name, scheme in tiny.schemes(measured).items()}
    assert bits["model.layers.0.mlp.down_proj"] < bits["model.layers.1.mlp.down_proj"]
    plain = tiny.load(folder=source)
    assert tiny.error(measured, plain) < tiny.error(guessed, plain)
    assert torch.equal(measured.model.layers[1].input_layernorm.weight, plain.model.layers[1].input_layernorm.weight)


def test_it_keeps_the_usual_readers_until_it_cannot(run, tmp_path):
    _, usual = saved_size(HqqExtConfig(effort="fast"), tmp_path, "gemma")
    with tiny.no_warnings():
        model, _ = saved_size(HqqExtConfig(max_size=int(1.1 * usual), effort="fast"), tmp_path, "gemma")
    assert {scheme.bits for scheme in tiny.schemes(model).values()} == {4, 8}
    facts = json.loads(run("inspect", tmp_path, "--json").out)
    assert facts["vllm"]["opens"] and facts["transformers"]["opens"]
    with pytest.warns(UserWarning, match="stock transformers and vLLM cannot open this"):
        saved_size(HqqExtConfig(max_size=int(0.8 * usual), effort="fast"), tmp_path, "gemma")
    facts = json.loads(run("inspect", tmp_path, "--json").out)
    assert not facts["vllm"]["opens"] and not facts["transformers"]["opens"]


def test_what_the_user_has_set_stays(tmp_path):
    settings = {"overrides": {"o_proj": {"nbits": 8}}, "lm_head_bits": 4, "modules_to_not_convert": "layers.0.mlp"}
    model, found = saved_size(HqqExtConfig(group_size=32, max_size="3MB", effort="fast", **settings), tmp_path)
    schemes = tiny.schemes(model)
    assert found <= 3e6 and "model.layers.0.mlp.up_proj" not in schemes
    assert (schemes["model.layers.1.self_attn.o_proj"].bits, schemes["lm_head"].bits) == (8, 4)
    assert {scheme.group_size for name, scheme in schemes.items() if "layers" in name} == {32}


def test_too_small_a_size_is_refused_before_the_work_with_the_least_that_is_met(run, monkeypatch, tmp_path):
    with monkeypatch.context() as patch:
        patch.setattr("hf_quant_ext.quantization.job.QuantizationJob.take", None)
        said = run("quantize", tiny.source(), tmp_path / "out", "--max-size", "10kB", status=1).err
    least = int(re.search(r"\((\d+) bytes", said)[1])
    run("quantize", tiny.source(), tmp_path / "out", "--max-size", least - 1, status=1)
    run("quantize", tiny.source(), tmp_path / "out", "--max-size", least, "--effort", "fast")
    assert tiny.weight_bytes(tmp_path / "out") <= least


def test_sizes_as_people_write_them():
    for given, count in (("4.5GB", 45e8), (" 4.5 gb ", 45e8), ("2GiB", 2**31), ("900M", 9e8), (4e9, 4e9), (77, 77)):
        assert HqqExtConfig(max_size=given).max_size == count
    for given in ("4,5GB", "big", "", 0, -1, True, "1e400", "4 GBytes", float("nan")):
        with pytest.raises(ValueError, match="max_size must be a size"):
            HqqExtConfig(max_size=given)
    for other in ({"nbits": 3}, {"target_bits": 3}):
        with pytest.raises(ValueError, match="does not go with"):
            HqqExtConfig(max_size="1GB", **other)


@pytest.mark.parametrize("seed", range(5))
def test_no_upgrade_that_fits_is_left(seed):
    draw = random.Random(seed)
    items = [[Option(draw.randint(1, 50), draw.random()) for _ in range(4)] for _ in range(9)]
    budget = sum(min(options).price for options in items) + draw.randint(0, 120)
    chosen = [options[pick] for options, pick in zip(items, choose(items, budget), strict=True)]
    left = budget - sum(option.price for option in chosen)
    assert left >= 0
    for options, own in zip(items, chosen, strict=True):
        assert not any(0 < other.price - own.price <= left and other.error < own.error for other in options)


def test_a_checkpoint_that_is_not_tied_as_it_says_never_passes_the_limit_silently(tmp_path):
    source = tiny.edited(
        tiny.source("gemma"), tmp_path, tensors=lambda x: x.update({"lm_head.weight": torch.randn(256, 64)})
    )
    with pytest.raises(ValueError, match="was missed"):
        tiny.load(HqqExtConfig(max_size="70kB", effort="fast"), "gemma", source)
