"""How decoding scales with threads, beside llama.cpp if it is installed. Rounds alternate, and the median counts."""

import argparse
import importlib.util
import statistics
import tempfile
from pathlib import Path

import torch

from common import LARGE, header, machine, row
from cpu_layer import bandwidth
from cpu_model import DECODED, PROMPT, make

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default=LARGE)
parser.add_argument("--threads", type=int, nargs="+", help="by default, each power of two and all that torch would use")
parser.add_argument("--sequences", type=int, default=1)
parser.add_argument("--rounds", type=int, default=5)
given = parser.parse_args()
most = torch.get_num_threads()
counts = given.threads or sorted({most, *(2**power for power in range(most.bit_length()))})
kinds = ["ours", *(["llama.cpp"] if importlib.util.find_spec("llama_cpp") else [])]
prompts = torch.randint(1000, (given.sequences, PROMPT), generator=torch.Generator().manual_seed(0))
print(f"{given.model} on {machine()}")

speeds: dict[tuple[int, str], list[float]] = {(count, kind): [] for count in counts for kind in kinds}
with tempfile.TemporaryDirectory() as folder:
    runners = {kind: make(kind, given.model, Path(folder), PROMPT + 2 * DECODED, given.sequences) for kind in kinds}
    for _ in range(given.rounds):
        for (count, kind), found in speeds.items():
            torch.set_num_threads(count)
            found.append(given.sequences * runners[kind].decode(prompts, DECODED))

header("threads", "memory, GB/s", *(f"{kind}: tokens/s (over the first row's)" for kind in kinds))
medians = {key: statistics.median(found) for key, found in speeds.items()}
for count in counts:
    torch.set_num_threads(count)
    cells = [f"{medians[count, kind]:.3g} ({medians[count, kind] / medians[counts[0], kind]:.2f})" for kind in kinds]
    row(count, bandwidth(), *cells)
