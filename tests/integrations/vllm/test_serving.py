"""A real vLLM against our own greedy tokens: VLLM_PYTHON=its/bin/python pytest -m vllm

That environment needs hf-quant-ext installed. Cases marked "stock" run with every plugin switched off.
"""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest
import torch

import tiny
from hf_quant_ext import AwqExtConfig, Fp8ExtConfig, HqqExtConfig, TrellisExtConfig, W8A8ExtConfig, set_backend

pytestmark = [pytest.mark.vllm, pytest.mark.filterwarnings("ignore")]
PROMPTS = tiny.token_ids(4, 10)
SIZES = {"hidden_size": 256, "intermediate_size": 512, "initializer_range": 0.08}
STOCK = {"VLLM_PLUGINS": ""}
CASES = {
    "stock hqq": (HqqExtConfig(), "", "bfloat16", STOCK),
    "stock mixed with head": (
        HqqExtConfig(lm_head_bits=4, overrides={"layers.1": {"group_size": 128}}),
        "",
        "bfloat16",
        STOCK,
    ),
    "stock awq": (AwqExtConfig(calib_size=4), "", "bfloat16", STOCK),
    "stock w8a8": (W8A8ExtConfig(), "", "float32", STOCK),
    "stock w8a8 static": (W8A8ExtConfig("static", calib_size=4), "", "float32", STOCK),
    "stock fp8": (Fp8ExtConfig(), "", "float32", STOCK),
    "our cpu kernel, awq": (
        AwqExtConfig(calib_size=4),
        "",
        "bfloat16",
        {"VLLM_DISABLED_KERNELS": "CPUWNA16LinearKernel"},
    ),
    "our cpu kernel, 4 and 8 bits": (HqqExtConfig(overrides={"mlp": {"nbits": 8}}), "", "float32", {}),
    "plugin, integer zeros": (HqqExtConfig(3, modules_to_not_convert=["k_proj"]), "hqq", "float32", {}),
    "plugin, float zeros": (HqqExtConfig(zero_point="float", lm_head_bits=8), "hqq", "float32", {}),
    "plugin, trellis": (TrellisExtConfig(overrides={"v_proj": {"nbits": 4}}), "", "float32", {}),
    "plugin, transformers 4": (None, "hqq", "float32", {}),
    "plugin, two ranks": (HqqExtConfig(zero_point="float", lm_head_bits=8), "", "float32", {}),
}


@pytest.mark.parametrize("name", CASES)
def test_vllm_agrees_with_our_greedy_tokens(name, tmp_path):
    config, quantization, dtype, variables = CASES[name]
    if config is None:
        model = tiny.load(folder=tiny.edited(tiny.DATA / "other_tools/hqq-v4", tmp_path))
        (tmp_path / "expected.safetensors").unlink()  # vLLM would read it as a shard
    else:
        model = tiny.load(config, folder=tiny.source(**SIZES), dtype=getattr(torch, dtype))
        model.save_pretrained(tmp_path)
    local = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1"}
    local |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"} | local | variables
    arguments = [tmp_path, quantization, dtype, "2" if "two ranks" in name else "1", json.dumps(PROMPTS.tolist())]
    command = [os.environ["VLLM_PYTHON"], Path(__file__).with_name("serve.py"), *arguments]
    result = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=600)
    assert result.returncode == 0, result.stdout[-2000:] + result.stderr[-3000:]
    assert ("Using HfQuantExtCpuKernel" in result.stdout + result.stderr) == name.startswith("our cpu kernel")
    theirs = torch.tensor(json.loads(re.search(r"TOKENS (.*)", result.stdout)[1]))
    set_backend(model.to(torch.float32), "reference")
    logits = model(torch.cat([PROMPTS, theirs], 1)).logits[:, PROMPTS.shape[1] - 1 : -1].detach()
    # Each token is ours too, given the same text before it, unless two were nearly tied.
    shortfall = (logits.amax(-1) - logits.gather(-1, theirs[..., None])[..., 0]) / logits.std()
    assert (shortfall == 0).float().mean() >= 0.8 and shortfall.quantile(0.95) < 0.3, shortfall
