"""Kills, several ranks, and a light start."""

import socket
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

import tiny
from hf_quant_ext import HqqExtConfig, W8A8ExtConfig
from hf_quant_ext.utils import workspace

# Forks once for each moment, and each child dies just before that many file operations have been made.
KILLED_AT_EVERY_STAGE = """
import os, random, signal, sys
from pathlib import Path
from safetensors.torch import load_file
from transformers import LlamaForCausalLM
import hf_quant_ext.cli.quantize, hf_quant_ext.integrations.transformers.quantizer
from hf_quant_ext.cli import main

source, out = map(Path, sys.argv[1:3])

def run(*flags, die_at=None):
    if (child := os.fork()) == 0:
        count = 0
        def hook(event, arguments):
            nonlocal count
            if event.startswith(("os.", "open")) and ".partial" in str(arguments):
                count += 1
                if die_at in (count, (event, Path(str(arguments[0])).name)):
                    os.kill(os.getpid(), signal.SIGKILL)
        sys.addaudithook(hook)
        sys.argv = ["hf-quant-ext", "quantize", str(source), str(out), "--overwrite", *flags]
        try:
            main()
        except SystemExit as end:
            os._exit(end.code or 0)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

def files():
    return {path.name: path.read_bytes() for path in out.iterdir()}

assert run() == 0
new, killed = files(), 0
at_random = random.Random(0).sample(range(1, 80), int(sys.argv[3]))
for moment in [*at_random, ("os.rename", "out"), ("os.rename", "hf-quant-ext-draft")]:
    assert run("--nbits", "8") == 0
    old = files()
    killed += run(die_at=moment) == -signal.SIGKILL
    assert not out.exists() or files() in (old, new), moment
    assert run() == 0 and files() == new, moment
    assert [path.name for path in out.parent.iterdir()] == ["out"]
print("killed", killed)
"""
TENSOR_PARALLEL = """
import sys, torch, hf_quant_ext
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

for folder in sys.argv[1:]:
    model = AutoModelForCausalLM.from_pretrained(folder, tp_plan="auto")
    hf_quant_ext.set_backend(model, "reference")
    with torch.no_grad():
        logits = model(torch.arange(3, 15)[None]).logits.contiguous()
    shape = torch.tensor(model.model.layers[0].self_attn.o_proj.packed.shape)
    save_file({"logits": logits, "shape": shape}, f"{folder}/rank{torch.distributed.get_rank()}")
torch.distributed.destroy_process_group()
"""


def two_ranks(*arguments):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    ]
    result = subprocess.run([*launcher, *map(str, arguments)], capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr[-4000:]


@pytest.fixture(autouse=True)
def _cpu_on_loopback(monkeypatch):
    for name, value in {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}.items():
        monkeypatch.setenv(name, value)


def test_help_imports_no_torch():
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "hf_quant_ext", "quantize", "--help"], capture_output=True, text=True
    )
    assert "--group-size" in result.stdout and "torch" not in result.stderr and "transformers" not in result.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
@pytest.mark.parametrize("at_random", [1, 6])
def test_a_kill_never_leaves_a_wrong_output_and_the_next_run_finishes_it(at_random, tmp_path):
    said = tiny.python(KILLED_AT_EVERY_STAGE, tiny.without_tokenizer(), tmp_path / "out", at_random)
    assert said.endswith(f"killed {at_random + 2}\n")


@pytest.mark.parametrize("config", [HqqExtConfig(effort="fast"), W8A8ExtConfig()], ids=["hqq", "w8a8"])
def test_a_rank_does_not_read_the_layers_that_others_solve(config, tmp_path, request):
    torch.use_deterministic_algorithms(True)  # which fills new tensors with NaN
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    with workspace.using(workspace.FolderWorkspace(tmp_path, rank=1, ranks=2)), tiny.no_warnings():
        tiny.load(config)
    assert 0 < len(list(tmp_path.iterdir())) < 14


def test_tensor_parallel_ranks_hold_half_each_and_give_the_same_logits(tmp_path):
    cases = {
        "llama": HqqExtConfig(3, 32),
        "gemma": HqqExtConfig(4, 32, 1, "float"),
        "mixtral": HqqExtConfig(4, 32),
        "qwen3": HqqExtConfig(8, 32, lm_head_bits=8),
    }
    for family, config in cases.items():
        tiny.load(config, family).save_pretrained(tmp_path / family)
    (tmp_path / "script.py").write_text(TENSOR_PARALLEL)
    two_ranks(tmp_path / "script.py", *(tmp_path / family for family in cases))
    for family in cases:
        whole = tiny.load(None, family, tmp_path / family).dequantize()(torch.arange(3, 15)[None]).logits.detach()
        for rank in range(2):
            found = load_file(tmp_path / family / f"rank{rank}")
            assert tiny.distance(found["logits"], whole) < 1e-5, family
            assert found["shape"].tolist() == [64, 32]
