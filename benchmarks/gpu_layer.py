"""Times single layers on this GPU under CUDA graphs, beside bf16, torch's int4 kernel, and Humming if it is installed.

It needs no network, and uses the default tiles whatever you have tuned. With --tiny it runs in Triton's interpreter,
which only shows that the script works.
"""

import argparse
import importlib.util
import os
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

if "--tiny" in sys.argv and not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when a kernel is defined
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    importlib.import_module("interpreter").install()

from common import gpu_machine, header, row
from hf_quant_ext.nn import Slot, make_packed
from hf_quant_kernels import Scheme, timing
from hf_quant_kernels.scheme import trellis_scheme
from hf_quant_kernels.selfcheck import random_weight
from hf_quant_kernels.triton import plans, programs, tuning

DEVICE, DTYPE = torch.empty(0, device="cuda" if torch.cuda.is_available() else "cpu").device, torch.bfloat16
INT8, FP8 = (Scheme(8, None, 1, "none", number, "dynamic") for number in ("int", "fp8"))
SCHEMES = {"ours, 4 bits": Scheme(4, 64), "ours, 3 bits": Scheme(3, 64), "ours, W8A8": INT8, "ours, FP8": FP8}
SCHEMES |= {"ours, 4 bits, rotated": Scheme(4, 64, rotation=64), "ours, 3-bit trellis": trellis_scheme(3)}
# Each timing cycles through copies of a layer that together exceed the GPU's cache.
OUT_OF_CACHE = 300_000_000

Shape = tuple[int, int]
Layer = Callable[[Tensor], Tensor]
Maker = Callable[[Shape], Layer]


class Table(NamedTuple):
    shape: Shape
    rows: list[int]


# The most telling first. The others are a Llama-8B's.
TABLES = [
    Table((8192, 8192), [1, 2, 16, 32, 64, 128, 256, 1024]),
    *(Table(shape, [1, 16, 64]) for shape in [(4096, 4096), (14336, 4096), (4096, 14336)]),
]


def dense(shape: Shape) -> Layer:
    return nn.Linear(*shape[::-1], bias=False, dtype=DTYPE, device=DEVICE)


def ours(scheme: Scheme) -> Maker:
    def make(shape: Shape) -> Layer:
        empty = nn.Linear(*shape[::-1], bias=False, device="meta")
        return make_packed(Slot(empty), random_weight(shape, scheme, DTYPE, device=DEVICE), DTYPE, "triton")

    return make


def torch_int4(shape: Shape) -> Layer:
    nibbles = torch.randint(256, (shape[0], shape[1] // 2), device=DEVICE, dtype=torch.uint8)
    codes = torch.ops.aten._convert_weight_to_int4pack(nibbles, 8)
    grids = torch.rand(shape[1] // 64, shape[0], 2, device=DEVICE, dtype=DTYPE)
    return lambda x: torch.ops.aten._weight_int4pack_mm(x, codes, 64, grids)


def humming(shape: Shape) -> Layer:
    from humming.layer import HummingLayer

    settings = {"dtype": "uint4", "group_size": 64, "has_zero_point": True}
    layer = HummingLayer(*shape, weight_config=settings, torch_dtype=DTYPE).to(DEVICE)
    layer.load_from_unquantized(torch.randn(shape, dtype=DTYPE, device=DEVICE))
    layer.transform()
    return layer


def microseconds(make: Maker, table: Table) -> list[float]:
    (n, k), times = table.shape, []
    layers = [make(table.shape) for _ in range(min(64, 2 * OUT_OF_CACHE // (n * k)) if DEVICE.type == "cuda" else 1)]
    for count in table.rows:
        x = torch.randn(count, k, dtype=DTYPE, device=DEVICE)
        times.append(timing.seconds(lambda x=x: [layer(x) for layer in layers], DEVICE) * 1e6 / len(layers))
    return times


def compile_ours(table: Table) -> None:
    weights = [random_weight(table.shape, scheme, DTYPE, device=DEVICE) for scheme in SCHEMES.values()]
    cases = [programs.case_of(weight, None, DTYPE, (count,)) for weight in weights for count in table.rows]
    tuning.compile_ahead(((case, plans.default(case)) for case in cases), DEVICE)


def print_table(table: Table, peers: dict[str, Maker]) -> None:
    compile_ours(table)
    header(f"{table.shape[0]}x{table.shape[1]}: µs (speed over bf16), by rows", *map(str, table.rows))
    row("bf16", *(base := microseconds(dense, table)))

    def print_row(label: str, make: Maker) -> None:
        row(label, *(f"{own:.1f} ({b / own:.2f})" for own, b in zip(microseconds(make, table), base, strict=True)))

    for label, scheme in SCHEMES.items():
        print_row(label, ours(scheme))
    for label, make in peers.items():
        try:
            print_row(label, make)
        except Exception as error:  # a peer that cannot run here must not cost the other figures
            row(label, f"failed: {error!r:.200}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("--minutes", type=float, default=6, help="no new table is begun after this long")
    given, start = parser.parse_args(), time.monotonic()
    if DEVICE.type != "cuda" and not given.tiny:
        sys.exit("This benchmark needs a CUDA or ROCm GPU.")
    warnings.filterwarnings("error", ".*Using .* instead")  # a fallback must not be timed as the kernel
    print(gpu_machine())
    peers = {"torch's int4": torch_int4} | ({"Humming": humming} if importlib.util.find_spec("humming") else {})
    for table in [Table((16, 256), [1, 2])] if given.tiny else TABLES:
        if time.monotonic() - start > 60 * given.minutes:
            sys.exit("Out of time.")
        print_table(table, peers)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["XDG_CACHE_HOME"]:
        main()
