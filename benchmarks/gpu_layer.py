"""Times single layers on this GPU beside 16-bit matmul: eager and under CUDA graphs, with default and tuned tiles.

It needs no network, and leaves your own tuning results alone. With TRITON_INTERPRET=1 and --tiny it runs on a CPU,
which only shows that the script works.
"""

import argparse
import importlib.util
import itertools
import os
import sys
import tempfile
import time
import warnings
from collections.abc import Callable

import torch
from torch import Tensor, nn

from common import gpu_machine, header, row
from hf_quant_ext.nn import Slot, make_packed
from hf_quant_kernels import Scheme, timing
from hf_quant_kernels.selfcheck import random_weight
from hf_quant_kernels.triton import plans, programs, tuning

DEVICE = torch.empty(0, device="cuda" if torch.cuda.is_available() else "cpu").device
INT8, FP8 = (Scheme(8, None, 1, "none", number, "dynamic") for number in ("int", "fp8"))
SCHEMES = {"4-bit, group 64": Scheme(4, 64), "4-bit, group 128": Scheme(4, 128), "W8A8": INT8, "FP8": FP8}
# The interpreter cannot compute in bfloat16.
DTYPES = ({"bf16": torch.bfloat16} if DEVICE.type == "cuda" else {}) | {"fp16": torch.float16}
LLAMA_8B = [(4096, 4096), (1024, 4096), (14336, 4096), (4096, 14336)]
# Each timing cycles through copies of a layer that together exceed the GPU's cache.
OUT_OF_CACHE = 300_000_000

Shape = tuple[int, int]
Layer = Callable[[Tensor], Tensor]


def dense(shape: Shape, dtype: torch.dtype) -> Layer:
    return nn.Linear(*shape[::-1], bias=False, dtype=dtype, device=DEVICE)


def ours(scheme: Scheme) -> Callable[[Shape, torch.dtype], Layer]:
    def make(shape: Shape, dtype: torch.dtype) -> Layer:
        empty = nn.Linear(*shape[::-1], bias=False, device="meta")
        return make_packed(Slot(empty), random_weight(shape, scheme, dtype, device=DEVICE), dtype, "triton")

    return make


def torch_int4(shape: Shape, dtype: torch.dtype) -> Layer:
    nibbles = torch.randint(256, (shape[0], shape[1] // 2), device=DEVICE, dtype=torch.uint8)
    codes = torch.ops.aten._convert_weight_to_int4pack(nibbles, 8)
    grids = torch.rand(shape[1] // 128, shape[0], 2, device=DEVICE, dtype=dtype)
    return lambda x: torch.ops.aten._weight_int4pack_mm(x, codes, 128, grids)


def gemlite_layer(shape: Shape, dtype: torch.dtype) -> Layer:
    import gemlite

    layer = gemlite.GemLiteLinear(4, 128, shape[1], shape[0], gemlite.DType.FP16, gemlite.DType.FP16)
    scales, zeros = torch.rand(2, shape[0], shape[1] // 128, device=DEVICE, dtype=dtype)
    layer.pack(torch.randint(16, shape, device=DEVICE, dtype=torch.uint8), scales, zeros, None)
    return layer


def microseconds(
    make: Callable[[Shape, torch.dtype], Layer], dtype: torch.dtype, columns: dict[Shape, list[int]]
) -> list[tuple[float, float]]:
    """Eager and under a graph, for each shape and row count."""
    times = []
    for shape, counts in columns.items():
        copies = min(64, 2 * OUT_OF_CACHE // (shape[0] * shape[1])) if DEVICE.type == "cuda" else 1
        layers = [make(shape, dtype) for _ in range(copies)]
        for count in counts:
            x = torch.randn(count, shape[1], dtype=dtype, device=DEVICE)

            def run(x: Tensor = x, layers: list[Layer] = layers) -> list[Tensor]:
                return [layer(x) for layer in layers]

            eager, graph = (clock(run, DEVICE) * 1e6 / copies for clock in (timing.eager_seconds, timing.seconds))
            times.append((eager, graph))
    return times


def tables(name: str, makers: dict[str, Callable[..., Layer]], columns: dict[Shape, list[int]], note: str) -> bool:
    """False if one of ours failed."""
    dtype, failures, results = DTYPES[name], {}, {}
    for label, make in ({name: dense} | makers).items():
        try:
            results[label] = microseconds(make, dtype, columns)
        except Exception as error:  # one that cannot run here must not cost the others' figures
            failures[label] = str(error).splitlines()[0][:200]
    for place, mode in enumerate(("eager", "under a graph")):
        titles = [f"{n}x{k}, {count}" for (n, k), counts in columns.items() for count in counts]
        header(f"{mode}, {note}: µs (speed over {name}), by shape and rows", *titles)
        for label, times in results.items():
            pairs = zip(times, results[name], strict=True)
            row(label, *(f"{own[place]:.1f} ({base[place] / own[place]:.2f})" for own, base in pairs))
    for label, why in failures.items():
        print(f"{label} failed: {why}")
    return not failures.keys() & SCHEMES.keys()


def cases(schemes: list[Scheme], dtypes: list[torch.dtype], columns: dict[Shape, list[int]]) -> list[plans.Case]:
    found = []
    for scheme, dtype, (shape, counts) in itertools.product(schemes, dtypes, columns.items()):
        weight = random_weight(shape, scheme, dtype, device=DEVICE)
        found += [programs.case_of(weight, None, dtype, (count,)) for count in counts]
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("--minutes", type=float, default=6, help="no new layer is tuned after this long")
    given, start = parser.parse_args(), time.monotonic()
    if DEVICE.type != "cuda" and not given.tiny:
        sys.exit("This benchmark needs a CUDA or ROCm GPU.")
    warnings.filterwarnings("error", ".*Using .* instead")  # a fallback must not be timed as the kernel
    print(gpu_machine())
    decoding = {(16, 256): [1]} if given.tiny else {shape: [1, 16] for shape in [(8192, 8192), *LLAMA_8B]}
    columns = decoding if given.tiny else decoding | {(8192, 8192): [1, 16, 32, 64, 128, 256, 1024, 4096]}
    usual = cases(list(SCHEMES.values()), list(DTYPES.values()), columns)
    tuning.compile_ahead(((case, plans.default(case)) for case in usual), DEVICE)
    print(f"Compiled the default plans by {time.monotonic() - start:.0f} s.")
    peers = {
        "bf16": {"torch's int4": torch_int4},
        "fp16": {"GemLite": gemlite_layer} if importlib.util.find_spec("gemlite") else {},
    }
    makers = {label: ours(scheme) for label, scheme in SCHEMES.items()}
    sound = [tables(name, makers | peers[name], columns, "default tiles") for name in DTYPES]
    four_bit = [label for label, scheme in SCHEMES.items() if scheme.bits == 4]
    print()
    for shape, counts in decoding.items():
        if time.monotonic() - start > 60 * given.minutes:
            print(f"Out of time: {shape[0]}x{shape[1]} keeps its default tiles.")
            continue
        wanted = cases([SCHEMES[label] for label in four_bit], list(DTYPES.values()), {shape: counts})
        tuning.compile_ahead(((case, plan) for case in wanted for plan in plans.candidates(case)), DEVICE)
        for case in wanted:
            try:
                [(_, plan, speedup)] = tuning.tune(shape, case.scheme, case.dtype, DEVICE, [case.rows])
                print(f"{case}: {plan}, {speedup:.2f} times the default ({plans.default(case)})", flush=True)
            except RuntimeError as error:
                print(f"Tuning failed: {error}")
                sound.append(False)
    sound += [tables(name, {label: makers[label] for label in four_bit}, decoding, "tuned") for name in DTYPES]
    sys.exit(not all(sound))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["XDG_CACHE_HOME"]:
        main()
