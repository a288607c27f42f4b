"""One 4096x4096 layer on the CPU. Copies of it are used in turn, so that none stays in the cache."""

import itertools
import time
from collections.abc import Callable
from typing import Any

import torch

from common import header, machine, row
from hf_quant_kernels import Scheme
from hf_quant_kernels.cpu import CpuKernel, instruction_sets
from hf_quant_kernels.scheme import trellis_scheme
from hf_quant_kernels.selfcheck import random_weight

SIDE = 4096
OUT_OF_CACHE = 400_000_000
ROUNDS = 8


def milliseconds(run: Callable[[Any], Any], copies: list[Any], seconds: float = 0.1) -> float:
    """The median."""
    times, end = [], time.perf_counter() + seconds
    for copy in itertools.cycle(copies):
        start = time.perf_counter()
        run(copy)
        times.append(time.perf_counter() - start)
        if start > end and len(times) > 2:
            break
    return 1e3 * sorted(times)[len(times) // 2]


def bandwidth() -> float:
    """GB a second: the best of torch's reductions and its matrix-vector product over memory that is not cached."""
    floats, vector = torch.ones(OUT_OF_CACHE // 4 // SIDE, SIDE), torch.ones(SIDE)
    reads = [torch.sum, lambda m: m.view(torch.int32).max(), lambda m: m @ vector]
    return max(floats.nbytes / milliseconds(read, [floats], 0.2) / 1e6 for read in reads)


def main() -> None:
    # With ATEN_CPU_CAPABILITY=avx2, torch and we both keep to AVX2 on a processor that has more.
    path = "avx2" if torch.backends.cpu.get_cpu_capability() == "AVX2" else instruction_sets()[0]
    kernel = CpuKernel(path)
    speed, rows = 0.0, (1, 16, 256)
    cases = {}

    def add(label: str, tensors: list[torch.Tensor], dtype: torch.dtype, run: Callable[..., Any]) -> None:
        size = sum(tensor.nbytes for tensor in tensors)
        copies = [[tensor.clone() for tensor in tensors] for _ in range(OUT_OF_CACHE // size)]
        cases[label] = size, copies, [torch.randn(count, SIDE).to(dtype) for count in rows], run

    for dtype in (torch.float32, torch.bfloat16):
        add(str(dtype).removeprefix("torch."), [torch.randn(SIDE, SIDE).to(dtype)], dtype, torch.nn.functional.linear)
    packed = torch.ops.aten._convert_weight_to_int4pack_for_cpu(torch.randint(16, (SIDE, SIDE), dtype=torch.int32), 1)
    grids = torch.rand(SIDE // 64, SIDE, 2).bfloat16()
    int4 = torch.ops.aten._weight_int4pack_mm_for_cpu
    add("torch's int4 kernel", [packed, grids], torch.bfloat16, lambda x, codes, scales: int4(x, codes, 64, scales))
    schemes = [Scheme(bits, 64) for bits in (2, 3, 4)] + [Scheme(8, 64, 1, "none")]
    schemes += [Scheme(4, 64, rotation=64), trellis_scheme(3)]
    for scheme in schemes + [Scheme(8, None, 1, "none", number, "dynamic") for number in ("int", "fp8")]:
        weight = random_weight((SIDE, SIDE), scheme, torch.bfloat16)

        def run(x: torch.Tensor, codes: Any, scales: Any, zeros: Any = None, weight: Any = weight) -> torch.Tensor:
            return kernel.linear(x, weight.replace(codes=codes, scales=scales, zeros=zeros), None)

        add(f"ours: {scheme}", list(weight.tensors().values()), torch.bfloat16, run)
    # Rounds alternate and the best counts, as a shared machine's speed drifts.
    rounds: dict[str, list[list[float]]] = {label: [] for label in cases}
    for _ in range(ROUNDS):
        speed = max(speed, bandwidth())
        for label, (_, copies, inputs, call) in cases.items():
            rounds[label].append([milliseconds(lambda copy, x=x, call=call: call(x, *copy), copies) for x in inputs])
    print(f"{machine()}. Our path: {path}. Memory reads at {speed:.1f} GB/s.")
    header("weights", *(f"{count} rows, ms" for count in rows), "share of bandwidth at 1 row")
    for label, found in rounds.items():
        best = [min(times) for times in zip(*found, strict=True)]
        row(label, *best, f"{cases[label][0] / best[0] / 1e6 / speed:.0%}")


if __name__ == "__main__":
    main()
