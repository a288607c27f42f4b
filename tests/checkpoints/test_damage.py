"""A damaged checkpoint raises an error that names the damage."""

import re

import pytest
import torch

import tiny
from hf_quant_ext import CheckpointError, Fp8ExtConfig, HqqExtConfig
from hf_quant_ext.checkpoints.ownership import enabled
from tiny import edited

OTHERS = tiny.DATA / "other_tools"
LAYER = "model.layers.1.mlp.up_proj"
TENSORS = {
    "autoawq": ["qweight", "qzeros", "scales"],
    "ct-w4a16-asym": ["weight_packed", "weight_scale", "weight_zero_point", "weight_shape"],
    "ct-fp8": ["weight", "weight_scale", "input_scale"],
    "ct-w8a8-static": ["weight", "weight_scale", "input_scale"],
    "hqq-v4": ["W_q", "scale", "zero"],
    "hqq_ext": ["weight", "weight_scale", "weight_zero_point"],
}
DAMAGE = {
    "missing": lambda tensors, key: tensors.pop(key),
    "misshapen": lambda tensors, key: tensors.update({key: torch.cat([tensors[key]] * 2)}),
    "mistyped": lambda tensors, key: tensors.update({key: tensors[key].float().to(torch.int16)}),
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("sound")
    tiny.load(HqqExtConfig(zero_point="float")).save_pretrained(root / "hqq_ext")
    tiny.load(HqqExtConfig(), "mixtral").save_pretrained(root / "experts")
    tiny.load(
        Fp8ExtConfig(kv_cache_quant_targets=["k_proj", "v_proj"], calibration_data=tiny.token_ids())
    ).save_pretrained(root / "cache")
    return {path.name: path for path in (*OTHERS.iterdir(), *root.iterdir())}


def refused(folder, named):
    with enabled(), pytest.raises(CheckpointError, match=re.escape(named)):
        tiny.load(folder=folder)


@pytest.mark.parametrize("kind", DAMAGE)
@pytest.mark.parametrize(
    ("name", "tensor"), [(name, tensor) for name, tensors in TENSORS.items() for tensor in tensors]
)
def test_one_tensor(folders, name, tensor, kind, tmp_path):
    key = f"{LAYER}.{tensor}"
    refused(edited(folders[name], tmp_path, tensors=lambda found: DAMAGE[kind](found, key)), key)


@pytest.mark.parametrize(
    ("name", "part", "named"),
    [
        *((name, LAYER, LAYER) for name in TENSORS),
        ("experts", "experts.2.", "expert 2"),
        ("experts", "1.block_sparse_moe.experts", "layers.1.mlp.experts"),
        ("autoawq", "lm_head", "lm_head"),
        ("cache", "1.self_attn.v_scale", "v_scale"),
    ],
)
def test_all_of_a_layers_tensors_missing(folders, name, part, named, tmp_path):
    refused(
        edited(folders[name], tmp_path, tensors=lambda found: [found.pop(key) for key in list(found) if part in key]),
        named,
    )


def test_eight_bit_codes_without_any_scale_are_not_read_as_numbers(folders, tmp_path):
    def strip(found):
        del found[f"{LAYER}.weight_scale"], found[f"{LAYER}.input_scale"]

    refused(edited(folders["ct-fp8"], tmp_path, tensors=strip), f"{LAYER}.weight_scale")


def test_scales_that_are_not_finite(folders, tmp_path):
    refused(
        edited(folders["autoawq"], tmp_path, tensors=lambda found: found[f"{LAYER}.scales"].fill_(torch.nan)), LAYER
    )


@pytest.mark.parametrize("change", [{"num_bits": 8}, {"group_size": 32}, {"group_size": 48}, {"symmetric": True}])
def test_a_config_that_disagrees_with_the_tensors(folders, change, tmp_path):
    folder = edited(
        folders["ct-w4a16-asym"], tmp_path, lambda config: config["config_groups"]["group_0"]["weights"].update(change)
    )
    refused(folder, "model.layers.0.")


@pytest.mark.parametrize("kept", [0, 5, 100, 100_000])
def test_a_truncated_file(folders, kept, tmp_path):
    path = edited(folders["autoawq"], tmp_path) / "model.safetensors"
    path.write_bytes(path.read_bytes()[:kept])
    refused(tmp_path, f"{path} is missing, truncated or damaged")


@pytest.mark.parametrize("name", ["hqq_ext", "experts"])
def test_a_newer_format_version(folders, name, tmp_path):
    refused(
        edited(folders[name], tmp_path, lambda config: config["hf_quant_ext"].update(format_version=3)),
        "format_version 3",
    )
