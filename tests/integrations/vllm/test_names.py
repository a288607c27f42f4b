"""What we say of each family against vLLM's own matching of names: VLLM_PYTHON=its/bin/python pytest -m vllm"""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import tiny
from hf_quant_ext import HqqExtConfig
from hf_quant_ext.formats import reader_for

pytestmark = [pytest.mark.vllm, pytest.mark.filterwarnings("ignore"), pytest.mark.xdist_group("names")]
# vLLM is run on loopback alone.
LOCAL = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1"}
# These let the official wheel build models with no GPU.
LOCAL |= {"VLLM_TARGET_DEVICE": "cpu", "CUDA_VISIBLE_DEVICES": ""}
WAYS = ["default", "awq", "head", "skip", "awq skip", "mixed", "rotated head", "rotated skip"]
# vLLM has no float form of gpt-oss's per-expert tensors, so those cannot be marked.
CASES = [f"{family}, {way}" for family in tiny.FAMILIES if family != "gpt_oss" for way in WAYS]
# vLLM runs a family that it has no model for on transformers' own code, and newer releases some others too.
ON_ITS_BACKEND = ["llama", "qwen3", "phi3", "starcoder2", "mixtral", "qwen3_moe"]
CASES += [f"{family}, {way}, transformers backend" for family in ON_ITS_BACKEND for way in WAYS]


def quantized(family, way):
    """None where the family has no head."""
    model = tiny.load(HqqExtConfig(group_size=32, effort="fast"), family)
    last = list(tiny.schemes(model))[-1]
    options = {
        "head": {"lm_head_bits": 8},
        "skip": {"modules_to_not_convert": [last]},
        "mixed": {"overrides": {last.rpartition(".")[0] if ".experts." in last else last: {"nbits": 8}}},
    }.get(way.split()[-1], {})
    if way.endswith("head") and model.get_output_embeddings() is None:
        return None
    model = tiny.load(HqqExtConfig(group_size=32, effort="fast", rotate="rotated" in way, **options), family)
    if family == "deepseek_v3":
        model.config.topk_method = "noaux_tc"  # as on the Hub; only vLLM reads it
    model.hf_quantizer.format = "awq" if "awq" in way else "compressed-tensors"
    return model


def write_marks(folder, transposed):
    """The checkpoint in floating point, with each quantized matrix filled with its bits, plus 16 if it is rotated."""
    config, tensors = json.loads((folder / "config.json").read_text())["quantization_config"], tiny.stored(folder)
    reader = reader_for(config)
    marks = {key: torch.zeros_like(tensor) for key, tensor in tensors.items() if not reader.weight_key(key)}
    for weight_key in set(map(reader.weight_key, tensors)) - {None}:
        shape, codes = reader.shape(weight_key, tensors), tensors.get(f"{weight_key}_packed")
        bits = 4.0 if codes is None else 32 * codes.shape[1] / shape[1]
        bits += 16 * (codes is not None and reader.rotates_inputs_of([weight_key.removesuffix(".weight")]))
        marks[weight_key] = torch.full(shape[::-1] if transposed and "head" not in weight_key else shape, bits)
    # transformers builds these towers without a level that the Hub's checkpoints have, and vLLM expects.
    marks = {re.sub(r"^vision_tower\.(?!vision_model)", "vision_tower.vision_model.", k): v for k, v in marks.items()}
    save_file(marks, folder / "marks")


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """For each case, our verdict and what vLLM got wrong."""
    root = tmp_path_factory.mktemp("names")
    for case in CASES:
        if (model := quantized(*case.split(", ")[:2])) is not None:
            model.save_pretrained(root / case)
            write_marks(root / case, case.startswith("gpt2"))
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"} | LOCAL
    command = [os.environ["VLLM_PYTHON"], Path(__file__).with_name("match.py"), root]
    result = subprocess.run(command, capture_output=True, text=True, env=environment | {"VLLM_PLUGINS": ""})
    assert result.returncode == 0, result.stderr[-3000:]
    found = json.loads(re.search(r"RESULTS (.*)", result.stdout)[1])
    cards = {case: (root / case / "README.md").read_text() for case in found}
    return {case: (re.search(r"Opens in vLLM \| (.*) \|", cards[case])[1], found[case]) for case in found}


@pytest.mark.parametrize("case", CASES)
def test_the_card_says_yes_just_where_vllm_finds_every_layer(case, results):
    if case not in results:
        pytest.skip("this family has no head")
    verdict, differences = results[case]
    assert verdict.startswith("yes") == (not differences), (verdict, differences[:4])
