"""The time and the memory that `--like` takes to read a template and match it with the model, on Linux."""

import argparse
import re
import threading
import time
from pathlib import Path

from common import load, machine
from hf_quant_ext.checkpoints.gguf_file import GgufFile
from hf_quant_ext.config.gguf import GgufConfig
from hf_quant_ext.exporters.gguf.placement import Placement
from hf_quant_ext.model.naming import StoredNames
from hf_quant_ext.quantization.selection import select


def own_bytes() -> int:
    """Without mapped files, which the system takes back when it needs the room."""
    return 1024 * int(re.findall(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def watch(samples: list[int]) -> None:
    while True:
        samples.append(own_bytes())
        time.sleep(0.005)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model")
parser.add_argument("template", type=Path)
given = parser.parse_args()
model = load(given.model, dtype="auto")
selection, samples = select(model, GgufConfig(), StoredNames([])), [own_bytes()]
threading.Thread(target=watch, args=(samples,), daemon=True).start()
start = time.perf_counter()
placement = Placement(GgufFile(given.template), model, selection)
seconds, added = time.perf_counter() - start, max(samples) - samples[0]
print(f"{given.model} on {machine()}: {len(placement.rows)} tensors in {seconds:.1f} s, adding {added / 1e6:.0f} MB.")
