"""`plan`'s sizes and memory beside real ones, on Linux. It runs the command of one row, and then a full context."""

import argparse
import json
import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

# In a process of its own, whose peak counts the weights that it maps.
RUN = """
import sys, torch, transformers, hf_quant_ext
model, tokens = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1]), int(sys.argv[2]) - 8
ids = torch.randint(model.config.vocab_size, (1, tokens))
model.generate(ids, attention_mask=torch.ones_like(ids), min_new_tokens=8, max_new_tokens=8)
print(open("/proc/self/status").read())
"""


def python(*words: object) -> str:
    return subprocess.run([sys.executable, *map(str, words)], check=True, capture_output=True, text=True).stdout


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--context", type=int, default=4096)
    parser.add_argument("--row", default="4 bits")
    given = parser.parse_args()
    offers = json.loads(python("-m", "hf_quant_ext", "plan", given.model, "--context", given.context, "--json"))[
        "offers"
    ]
    offer = next(offer for offer in offers if offer["name"] == given.row)
    with tempfile.TemporaryDirectory() as folder:
        python(
            "-m", "hf_quant_ext", "quantize", given.model, folder, *shlex.split(offer["command"])[4:], "--effort=fast"
        )
        size = sum(path.stat().st_size for path in Path(folder).glob("*.safetensors"))
        peak = 1024 * int(re.findall(r"VmHWM:\s*(\d+)", python("-c", RUN, folder, given.context))[0])
    for name, found in (("weights", size), ("total", peak)):
        planned = offer["bytes"][name]
        print(f"{name}: planned {planned / 1e6:.1f} MB, measured {found / 1e6:.1f} MB, ratio {planned / found:.4f}")


if __name__ == "__main__":
    main()
