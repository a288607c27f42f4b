"""Peak anonymous memory and time of `hf-quant-ext quantize`, on Linux. Flags after MODEL go to the command.

With `random:N` for MODEL, it makes a random Llama of N layers, to show how both grow with depth. The result is
kept if the variable OUT names a folder for it.
"""

import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from transformers import LlamaConfig, LlamaForCausalLM

model, *flags = sys.argv[1:]
with tempfile.TemporaryDirectory() as folder:
    if model.startswith("random:"):
        sizes = {"vocab_size": 4096, "hidden_size": 1024, "intermediate_size": 2048, "num_attention_heads": 16}
        config = LlamaConfig(num_hidden_layers=int(model.removeprefix("random:")), **sizes)
        LlamaForCausalLM._from_config(config, dtype=torch.bfloat16).save_pretrained(model := f"{folder}/source")
    out = os.environ.get("OUT", f"{folder}/out")
    start, peak = time.perf_counter(), 0
    command = subprocess.Popen([sys.executable, "-m", "hf_quant_ext", "quantize", model, out, *flags])
    while command.poll() is None:
        found = re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{command.pid}/status").read_text())
        peak = max(peak, int(found[1]) if found else 0)
        time.sleep(0.02)
    print(f"Peak: {peak / 2**20:.2f} GiB of anonymous memory. {time.perf_counter() - start:.0f} s.")
    sys.exit(command.returncode)
