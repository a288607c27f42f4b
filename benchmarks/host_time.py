"""The Python that one decoded layer costs on a GPU, beside a tiny `F.linear` on the CPU. Needs no GPU.

The kernel is compiled for an H100, and launched on a driver that runs nothing. So the time is ours alone: a real launch
adds Triton's launcher and the driver.
"""

import statistics
import sys
import timeit
from pathlib import Path

import torch
import torch.nn.functional as F

from common import header, machine, row
from hf_quant_ext.nn import QuantExperts, Slot, make_packed
from hf_quant_kernels import Scheme
from hf_quant_kernels.selfcheck import random_weight

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import idle_driver

CALLS, ROUNDS, DTYPE = 2000, 31, torch.bfloat16


def main() -> None:
    driver = idle_driver.install("sm_90")
    small, matrix, x = torch.ones(1, 1, 8), torch.ones(8, 8), torch.ones(1, 1, 4096, dtype=DTYPE)
    calls = {"a tiny F.linear": lambda: F.linear(small, matrix)}
    for scheme in (Scheme(4, 64), Scheme(8, None, 1, "none", "int", "dynamic")):
        empty = torch.nn.Linear(4096, 4096, bias=False, device="meta")
        layer = make_packed(Slot(empty), random_weight((4096, 4096), scheme, DTYPE), DTYPE, "triton")
        calls[f"4096x4096, {scheme}"] = lambda layer=layer: layer(x)
    experts, token, ids = QuantExperts(), x[0], torch.arange(8)[None]
    experts.store(random_weight((8, 256, 4096), Scheme(4, 64), DTYPE), DTYPE, "triton")
    calls["a projection of 8 experts"] = lambda: experts(token, ids)
    times: dict[str, list[float]] = {name: [] for name in calls}
    launches = {}
    for _ in range(ROUNDS):
        for name, call in calls.items():
            driver.launches.clear()
            times[name].append(timeit.timeit(call, number=CALLS) / CALLS)
            launches[name] = len(driver.launches) / CALLS
    print(machine())
    header("through the module, 1 row", "µs", "over F.linear", "launches")
    for name, own in times.items():
        ratios = [mine / base for mine, base in zip(own, times["a tiny F.linear"], strict=True)]
        row(name, 1e6 * statistics.median(own), statistics.median(ratios), launches[name])


if __name__ == "__main__":
    main()
