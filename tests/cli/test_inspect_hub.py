"""`inspect` on a name, with a folder standing in for the Hub."""

import json
import subprocess
import sys

import pytest
import torch

import tiny
from hf_quant_ext import Fp8ExtConfig


@pytest.mark.parametrize("name", ["autoawq", "hqq-v4", "sharded", "modelopt-nvfp4"])
def test_a_name_gives_what_its_folder_gives_without_the_weights(name, hub, run, tmp_path):
    hub.folder = tiny.DATA / "other_tools" / name
    if name == "sharded":
        hub.folder, config = tmp_path, Fp8ExtConfig("static", "tensor", calibration_data=tiny.token_ids(16, 64))
        tiny.load(config).save_pretrained(tmp_path, max_shard_size="70KB")
    elif name == "modelopt-nvfp4":  # described only in a file of its own
        hub.folder = tiny.edited(hub.folder, tmp_path)
        config = json.loads((tmp_path / "config.json").read_text())
        (tmp_path / "config.json").write_text(json.dumps(config | {"quantization_config": None}))
    found = json.loads(run("inspect", "some/model", "--json").out)
    assert found == json.loads(run("inspect", hub.folder, "--json").out) and found["schemes"]
    assert hub.sent < found["bytes"] / 2


def test_damage_on_the_hub_is_reported(hub, run, tmp_path):
    hub.folder = tiny.edited(tiny.DATA / "other_tools/autoawq", tmp_path / "cut")
    weights = hub.folder / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-9])
    assert "some/model/model.safetensors is missing, truncated" in run("inspect", "some/model", status=1).out
    weights.unlink()
    assert "some/model has no model.safetensors" in run("inspect", "some/model", status=1).err
    torch.save({}, hub.folder / "pytorch_model.bin")
    assert "no header to read" in run("inspect", "some/model", status=1).err


def test_the_first_rows_need_no_torch():
    code = "import sys; sys.modules['torch'] = None; from hf_quant_ext.cli import main; main()"
    command = [sys.executable, "-c", code, "inspect", tiny.DATA / "other_tools/autoawq"]
    printed = subprocess.run(command, capture_output=True, text=True).stdout
    assert "awq" in printed and "group_size=64" in printed and "kB" in printed


@pytest.mark.hub
def test_a_real_model(run):
    found = json.loads(run("inspect", "HuggingFaceTB/SmolLM2-1.7B-Instruct", "--json").out)
    assert (found["format"], found["damage"], round(found["bytes"] / 1e8)) == ("not quantized", [], 34)
