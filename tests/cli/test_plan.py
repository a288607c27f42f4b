"""`plan`. The oracles are the files that its commands write, and the cache that a model fills."""

import json
import shlex
from pathlib import Path

import pytest
import torch
from transformers import DynamicCache

import exporting
import tiny
from hf_quant_ext import Fp8ExtConfig

WIDE = {"hidden_size": 256, "intermediate_size": 512}


def planned(run, *arguments):
    return json.loads(run("plan", *arguments, "--json").out)


def follow(run, offer):
    """Runs its commands, quickly, and gives the size of the last one's result."""
    for number, command in enumerate(offer["command"].split(" && ")):
        _, *words = shlex.split(command)
        run(*words, "--overwrite", *([] if number else ["--effort", "fast"]))
    return tiny.weight_bytes(words[2]) or Path(words[2]).stat().st_size


@pytest.mark.parametrize(
    ("family", "runtime"),
    [
        ("llama", "transformers"),
        ("gemma2", "transformers"),
        ("mixtral", "vllm"),
        ("gpt_oss", "transformers"),
        ("phi3", "vllm"),
        ("llama", "mlx"),
        ("qwen2", "llama.cpp"),
    ],
)
def test_its_sizes_are_those_of_the_files(family, runtime, run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = (exporting.source if runtime == "llama.cpp" else tiny.source)(family, **WIDE)
    offers = planned(run, source, "--runtime", runtime)["offers"]
    assert len(offers) >= 3
    for offer in (offers[0], offers[len(offers) // 2], offers[-1]):
        assert offer["bytes"]["weights"] == pytest.approx(follow(run, offer), rel=0.02), offer["name"]


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2", "falcon", "deepseek_v3", "gpt_oss", "llava", "mamba"])
@torch.no_grad()
def test_its_cache_is_the_models(family, run):
    source = tiny.source(family, **({"sliding_window": 40} if family in ("gemma2", "gpt_oss") else {}))
    found = planned(run, source, "--context", 100)["offers"][0]["bytes"]["cache"]
    if family == "mamba":
        assert found == 0
        return
    cache = DynamicCache(config=(model := tiny.load(None, family, source)).config)
    model(input_ids=tiny.token_ids(1, 100).clamp(max=200), past_key_values=cache)
    assert found == pytest.approx(sum(x.keys.nbytes + x.values.nbytes for x in cache.layers), rel=0.01)


def test_it_fills_the_memory_that_it_is_given(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = tiny.source(**WIDE)
    totals = [offer["bytes"]["total"] for offer in planned(run, source)["offers"]]
    memory = (totals[0] + totals[1]) // 2
    offers = planned(run, source, "--memory", memory)["offers"]
    assert [offer["fits"] for offer in offers] == [offer["bytes"]["total"] <= memory for offer in offers]
    [mixed] = [offer for offer in offers if "--max-size" in offer["command"]]
    room = memory - mixed["bytes"]["cache"] - mixed["bytes"]["working"]
    assert mixed["fits"] and 0.97 * room <= follow(run, mixed) <= room
    best = next(offer for offer in offers if offer["fits"])
    assert best["command"] in run("plan", source, "--memory", memory).out
    assert "Nothing fits" in run("plan", source, "--memory", "1MB").out


def test_an_fp8_cache_is_offered_where_it_makes_the_difference(run):
    arguments = tiny.source(max_position_embeddings=100_000), "--context", 100_000
    least = min(offer["bytes"]["total"] for offer in planned(run, *arguments)["offers"])
    fitting = [offer for offer in planned(run, *arguments, "--memory", least - 1)["offers"] if offer["fits"]]
    assert fitting and all("--kv-cache-quant-targets" in offer["command"] for offer in fitting)


def test_a_quantized_source_is_offered_no_more_bits(run):
    facts = planned(run, tiny.DATA / "other_tools/gptq-sym")
    assert "8 bits" in facts["left_out"] and "4 bits" in [offer["name"] for offer in facts["offers"]]


def test_a_name_gives_what_its_folder_gives_without_the_weights(hub, run, tmp_path):
    hub.folder = tmp_path
    tiny.load(Fp8ExtConfig(), folder=tiny.source(**WIDE)).save_pretrained(tmp_path, max_shard_size="500KB")
    remote, local = (planned(run, name) for name in ("some/model", tmp_path))
    assert [offer["bytes"] for offer in remote["offers"]] == [offer["bytes"] for offer in local["offers"]]
    assert hub.sent < 0.02 * remote["download"] and "quantize some/model " in remote["offers"][0]["command"]


@pytest.mark.parametrize(
    ("family", "flags", "said"),
    [
        ("llama", ["--memory", "lots"], "--memory must be a size"),
        ("llama", ["--runtime", "onnx"], "--runtime must be one of"),
        ("bloom", ["--runtime", "llama.cpp"], "We write no GGUF for bloom"),
        ("mamba", ["--runtime", "vllm"], "vLLM would not open it"),
    ],
)
def test_what_cannot_be_planned_is_named(family, flags, said, run):
    assert said in run("plan", tiny.source(family), *flags, status=1).err
