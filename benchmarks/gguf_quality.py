"""Our GGUF files beside llama-quantize's, all run in llama.cpp: KL divergence from its float16 file.

LLAMA_CPP=its/prefix python benchmarks/gguf_quality.py CALIBRATION.txt TEST.txt CODE.py --types q4_0 iq4_nl
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from transformers import AutoTokenizer

from common import SMALL, WINDOW, header, machine, row, windows, write_float_gguf
from hf_quant_ext.algorithms.divergence import kl_divergence

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import llama_programs

# llama-quantize's nearest mixtures in size.
THEIRS = {"q4_k": "Q4_K_S", "q5_k": "Q5_K_S", "q3_k": "Q3_K_S"}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("calibration", type=Path, help="llama.cpp's importance matrix gets sixteen windows of this")
parser.add_argument("texts", type=Path, nargs="+", help="to measure on; a .jsonl file holds chats")
parser.add_argument("--types", nargs="+", default=["q4_0", "iq4_nl"])
parser.add_argument("--model", default=SMALL)
parser.add_argument("--windows", type=int, default=6)
parser.add_argument("--flags", nargs="+", default=[""], help='for our command, such as "--effort best"; a row for each')
parser.add_argument("--folder", type=Path, help="keeps the files here, and uses those that it finds")
parser.add_argument("--like", type=Path, help="the model's float GGUF, for a family that needs a template")
parser.add_argument("--max-size", action="store_true", help="a row for that flag too, at the size of each of our files")
parser.add_argument("--plain", action="store_true", help="a row for llama-quantize without an importance matrix too")
given = parser.parse_args()
scratch = tempfile.TemporaryDirectory()
folder, threads = given.folder or Path(scratch.name), torch.get_num_threads()
texts = [windows(given.model, path, given.windows) for path in given.texts]

if not (plain := given.like or folder / "float.gguf").exists():
    write_float_gguf(given.model, plain)
if not (importance := folder / "importance.gguf").exists():
    text = AutoTokenizer.from_pretrained(given.model).decode(windows(given.model, given.calibration, 16).flatten())
    (folder / "text").write_text(text, "utf-8")
    options = ["-c", WINDOW, "-t", threads, "--no-ppl"]
    llama_programs.run("llama-imatrix", "-m", plain, "-f", folder / "text", "-o", importance, *options)
expected = [llama_programs.logits(plain, ids, WINDOW).log_softmax(-1) for ids in texts]


def measure(label: str, command: list[object], path: Path, first: list[float] | None) -> list[float]:
    start = time.perf_counter()
    if not path.exists():
        subprocess.run(list(map(str, command)), check=True, capture_output=True)
    seconds, found = time.perf_counter() - start, []
    for ids, wanted in zip(texts, expected, strict=True):
        by_token = kl_divergence(wanted, llama_programs.logits(path, ids))
        found += [float(by_token.mean()), float(by_token[:, 1:].mean())]
    shares = [f"{kl:.4f} ({kl / base:.2f})" for kl, base in zip(found, first or found, strict=True)]
    row(label, f"{path.stat().st_size / 1e6:.1f}", f"{seconds:.0f}", *shares)
    return found


def ours(label: str, flags: list[object], first: list[float]) -> Path:
    out, like = folder / f"ours-{label.replace(' ', '')}.gguf", ["--like", given.like] if given.like else []
    command = [sys.executable, "-m", "hf_quant_ext", "quantize", given.model, out, *like, *flags]
    measure(f"ours, {label}", command, out, first)
    return out


print(f"{given.model} on {machine()}. Shares are of llama.cpp's KL with an importance matrix.")
header(
    "file", "MB", "seconds", *(name for x in given.texts for name in (f"{x.name}: KL (share)", "after the first token"))
)
for kind in given.types:
    name, program = THEIRS.get(kind, kind.upper()), llama_programs.PREFIX / "bin/llama-quantize"
    out = folder / f"{name}-importance.gguf"
    best = measure(
        f"{name}, importance matrix", [program, "--imatrix", importance, plain, out, name, threads], out, None
    )
    if given.plain:
        out = folder / f"{name}-plain.gguf"
        measure(name, [program, plain, out, name, threads], out, best)
    for flags in given.flags:
        out = ours(f"{kind} {flags}".strip(), ["--gguf-type", kind, *flags.split()], best)
        if given.max_size:
            ours(f"the size of {kind} {flags}".strip(), ["--max-size", out.stat().st_size, *flags.split()], best)
