"""Peak anonymous memory and time of `hf-quant-ext quantize` or `convert`, on Linux. Other flags go to the command.

With `random:N` for MODEL, it makes a random Llama of N layers, to show how both grow with depth. `random-fp8:N` is
that in FP8 blocks.
"""

import argparse
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from transformers import LlamaConfig, LlamaForCausalLM

from common import byte_tokenizer
from hf_quant_ext import Fp8ExtConfig, quantize


def random_model(kind: str, layers: int, folder: str) -> str:
    sizes = {"vocab_size": 4096, "hidden_size": 1024, "intermediate_size": 2048, "num_attention_heads": 16}
    model = LlamaForCausalLM._from_config(LlamaConfig(num_hidden_layers=layers, **sizes), dtype=torch.bfloat16)
    if kind == "random-fp8":
        quantize(model, Fp8ExtConfig(weight_granularity="block"))
    model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model")
    parser.add_argument("--convert", action="store_true")
    parser.add_argument("--out", help="keeps the result there")
    given, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        kind, _, layers = given.model.partition(":")
        model = random_model(kind, int(layers), f"{folder}/source") if layers else given.model
        words = ["convert" if given.convert else "quantize", model, given.out or f"{folder}/out", *flags]
        start, peak = time.perf_counter(), 0
        command = subprocess.Popen([sys.executable, "-m", "hf_quant_ext", *words])
        while command.poll() is None:
            found = re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{command.pid}/status").read_text())
            peak = max(peak, int(found[1]) if found else 0)
            time.sleep(0.02)
    print(f"Peak: {peak / 2**20:.2f} GiB of anonymous memory. {time.perf_counter() - start:.0f} s.")
    sys.exit(command.returncode)


if __name__ == "__main__":
    main()
