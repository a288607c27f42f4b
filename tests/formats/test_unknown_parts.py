"""A key or a tensor that we do not understand refuses another tool's checkpoint, and sound variants are read."""

import json
import random

import pytest
import torch

import tiny
from hf_quant_ext import CheckpointError, Fp4ExtConfig, convert, set_backend

OTHERS = tiny.DATA / "other_tools"
NAMES = sorted(path.name for path in OTHERS.iterdir() if path.is_dir() and path.name != "source")
KEYS = ["rotation_config", "spinquant_config", "hadamard", "online_transform", "smooth_inputs"]
MODULES = [
    "model",
    "model.layers.0",
    "model.layers.1.self_attn",
    "model.layers.1.mlp.down_proj",
    "model.layers.0.mlp.up_proj.pre",
]
DOWN = "model.layers.0.mlp.down_proj"


def expanded(folder, out):
    convert(folder, out, "bf16")
    return tiny.stored(out)


def settings_in(config):
    """The config itself, and each part of it that describes some layers."""
    groups = list(config.get("config_groups", {}).values()) if config["quant_method"] != "modelopt" else []
    return [config, *groups, *(group["weights"] for group in groups)]


@pytest.mark.parametrize("name", NAMES)
def test_an_unknown_setting_is_refused_unless_it_is_empty(name, run, tmp_path):
    draw = random.Random(name)
    key, value = draw.choice(KEYS), draw.choice([True, {"block_size": 32}, "r1", 0])
    odd = tiny.edited(
        OTHERS / name, tmp_path / "odd", lambda config: draw.choice(settings_in(config)).update({key: value})
    )
    assert key in run("inspect", odd, status=1).out
    with pytest.raises(CheckpointError, match=key):
        convert(odd, tmp_path / "out", "bf16")
    run("inspect", tiny.edited(OTHERS / name, tmp_path / "empty", lambda config: config.update({key: None})))


@pytest.mark.parametrize("name", NAMES)
def test_an_unknown_tensor_is_refused(name, run, tmp_path):
    draw = random.Random(name)
    key = f"{draw.choice(MODULES)}.{draw.choice(['rotation', 'R1', 'signs'])}"
    odd = tiny.edited(OTHERS / name, tmp_path / "odd", tensors=lambda tensors: tensors.update({key: torch.eye(8)}))
    assert key in run("inspect", odd, status=1).out
    with pytest.raises(CheckpointError, match=key):
        convert(odd, tmp_path / "out", "bf16")


def test_the_python_route_refuses_them_too(tmp_path):
    rotated = tiny.edited(
        OTHERS / "auto-round", tmp_path / "key", lambda config: config.update(rotation_config={"a": 1})
    )
    with pytest.raises(CheckpointError, match="rotation_config"):
        tiny.load(folder=rotated)
    rotation = {f"{DOWN}.hadamard_matrix": torch.eye(32)}
    with pytest.raises(CheckpointError, match="hadamard_matrix"):
        tiny.load(folder=tiny.edited(OTHERS / "auto-round", tmp_path / "tensor", tensors=lambda t: t.update(rotation)))


def test_a_bias_that_the_model_lacks_is_harmless_only_if_it_is_zero(tmp_path):
    def with_bias(name, value):
        bias = {f"{DOWN}.bias": torch.full((64,), value)}
        return tiny.edited(OTHERS / "gptq-sym", tmp_path / name, tensors=lambda tensors: tensors.update(bias))

    assert tiny.same_tensors(
        expanded(with_bias("zero", 0.0), tmp_path / "a"), expanded(OTHERS / "gptq-sym", tmp_path / "b")
    )
    with pytest.raises(CheckpointError, match=f"{DOWN}.bias"):
        convert(with_bias("one", 1.0), tmp_path / "out")


def test_modelopts_mixed_precision_gives_each_layer_its_own_values(tmp_path):
    def mix(tensors):
        for key in [key for key in tensors if ".self_attn." in key]:
            del tensors[key]
        tensors.update({key: t for key, t in tiny.stored(OTHERS / "modelopt-fp8").items() if ".self_attn." in key})

    layers = {f"model.layers.{n}.mlp": {"quant_algo": "NVFP4", "group_size": 16} for n in range(2)}
    layers |= {f"model.layers.{n}.self_attn.{x}_proj": {"quant_algo": "FP8"} for n in range(2) for x in "qkvo"}
    settings = {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    mixed = tiny.edited(OTHERS / "modelopt-nvfp4", tmp_path / "mixed", lambda config: config.update(settings), mix)
    fp8, fp4 = (expanded(OTHERS / f"modelopt-{name}", tmp_path / name) for name in ("fp8", "nvfp4"))
    assert tiny.same_tensors(
        expanded(mixed, tmp_path / "out"), {key: (fp8 if ".self_attn." in key else fp4)[key] for key in fp4}
    )


def test_modelopts_cache_scales_are_kept(tmp_path):
    scales = {
        f"model.layers.{n}.self_attn.{x}_proj.{x}_scale": torch.tensor(n + ord(x) / 100) for n in range(2) for x in "kv"
    }
    cache = {"kv_cache_scheme": {"dynamic": False, "num_bits": 8, "type": "float"}}
    source = tiny.edited(
        OTHERS / "modelopt-fp8", tmp_path / "in", lambda c: c.update(cache), lambda t: t.update(scales)
    )
    stored = tiny.stored(convert(source, tmp_path / "out").folder)
    for key, scale in scales.items():
        assert stored[key.replace("k_proj.", "").replace("v_proj.", "")] == scale
    assert json.loads((tmp_path / "out/config.json").read_text())["quantization_config"]["kv_cache_scheme"]


def test_another_tools_nvfp4_experts_are_ours_to_open(tmp_path):
    def as_another_tools(config):
        del config["hf_quant_ext"]
        for group in config["config_groups"].values():
            group.pop("open_with_import_hf_quant_ext", None)

    model = tiny.load(Fp4ExtConfig(effort="fast", backend="reference"), "qwen3_moe")
    model.save_pretrained(tmp_path / "ours")
    found = tiny.load(None, "qwen3_moe", tiny.edited(tmp_path / "ours", tmp_path / "theirs", as_another_tools))
    set_backend(found, "reference")
    assert torch.equal(tiny.output(found), tiny.output(model))
