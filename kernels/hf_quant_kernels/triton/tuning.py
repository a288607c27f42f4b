"""Times each candidate plan for a layer, and saves the fastest that agrees with the reference."""

import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.runtime.errors import OutOfResources

from ..reference import REFERENCE
from ..selfcheck import TOLERANCE, random_weight
from ..weight import Scheme
from . import launch, plans, tuned
from .plans import Case, Plan

# Copies of the weight are used in turn, up to this many bytes, as a model's layers never stay in the GPU's cache.
_OUT_OF_CACHE = 200_000_000
# Timings wander, so another plan must beat the default by this factor.
_MARGIN = 0.97


class Result(NamedTuple):
    case: Case
    plan: Plan
    speedup: float | None  # over the default; None if the plan was saved earlier


def seconds(run: Callable[[], Any], device: torch.device) -> float:
    """On a GPU it is timed under a graph, so that launches from Python do not count."""
    if device.type == "cuda":
        from triton.testing import do_bench_cudagraph

        return do_bench_cudagraph(run, rep=20, return_mode="median") / 1e3
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


@torch.no_grad()
def tune(
    shape: tuple[int, ...],
    scheme: Scheme,
    dtype: torch.dtype,
    device: torch.device,
    buckets: Iterable[int] | None = None,
    again: bool = False,
) -> Iterator[Result]:
    """One result for each bucket of row counts, saved as it comes."""
    weight = random_weight(shape, scheme, dtype).to(device)
    count = min(64, 1 + _OUT_OF_CACHE // weight.codes.nbytes) if device.type == "cuda" else 1
    copies = [weight.map(Tensor.clone) for _ in range(count)]
    for rows in buckets or plans.BUCKETS:
        x = torch.randn(rows, shape[1], generator=torch.Generator().manual_seed(0), device="cpu").to(device, dtype)
        case = launch.case_of(x, weight, rows)
        if not again and (saved := tuned.saved_plan(case, device)):
            yield Result(case, saved, None)
            continue
        expected, times = REFERENCE.linear(x, weight, None).float(), {}
        with torch.cuda.device_of(x):
            for plan in plans.candidates(case):
                try:
                    error = float((launch.linear(x, weight, None, plan) - expected).norm() / expected.norm())
                except OutOfResources:  # this GPU has less shared memory
                    continue
                if not error < TOLERANCE:
                    raise RuntimeError(f"{plan} differs from the reference by {error:.0%} for {case}")
                times[plan] = seconds(lambda x=x, plan=plan: [launch.linear(x, w, None, plan) for w in copies], device)  # type: ignore[misc]
        if not times:
            raise RuntimeError(f"no tiles for {case} fit this GPU")
        first = next(iter(times))
        best = min(times, key=lambda plan: times[plan] * (_MARGIN if plan == first else 1))
        tuned.save(case, best, device)
        yield Result(case, best, times[first] / times[best])
