"""Times each candidate plan for a layer, and saves the fastest that agrees with the reference."""

import contextlib
import os
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch
from torch import Tensor
from triton.runtime.errors import OutOfResources

from ..scheme import Scheme
from ..selfcheck import random_weight
from ..timing import seconds
from ..weight import QuantizedWeight
from . import matmul, plans, programs, tuned
from .launcher import on
from .plans import Case, LaunchPlan

# Copies of the weight are used in turn, up to this many bytes, as a model's layers never stay in the GPU's cache.
_OUT_OF_CACHE = 200_000_000
# Timings wander, so another plan must beat the default by this factor.
_MARGIN = 0.97


class Result(NamedTuple):
    case: Case
    plan: LaunchPlan
    speedup: float | None  # over the default; None if the plan was saved earlier


def compile_ahead(work: Iterable[tuple[Case, LaunchPlan]], device: torch.device) -> None:
    """Fills Triton's cache, on all cores. A plan that fails here is reported where it is used."""

    def build(pair: tuple[Case, LaunchPlan]) -> None:
        with contextlib.suppress(Exception):
            programs.build(*pair, device)

    pairs = list(dict.fromkeys(work))
    for pair in pairs[:1]:  # alone, since it sets up Triton's driver
        build(pair)
    with ThreadPoolExecutor(os.cpu_count()) as pool:  # the compiler and ptxas run without the GIL
        list(pool.map(build, pairs[1:]))


@torch.no_grad()
def tune(
    shape: tuple[int, ...],
    scheme: Scheme,
    dtype: torch.dtype,
    device: torch.device,
    buckets: Iterable[int] | None = None,
    again: bool = False,
    scale_dtype: torch.dtype | None = None,
) -> Iterator[Result]:
    """One result for each bucket of row counts, saved as it comes."""
    weight = random_weight(shape, scheme, scale_dtype or dtype, device=device)
    count = min(64, 1 + _OUT_OF_CACHE // weight.codes.nbytes) if device.type == "cuda" else 1
    copies = [weight.map(Tensor.clone) for _ in range(count)]
    cases = [programs.case_of(weight, None, dtype, (rows,)) for rows in buckets or plans.BUCKETS]
    saved = {case: None if again else tuned.saved_plan(case, device) for case in cases}
    compile_ahead(((case, plan) for case in cases if not saved[case] for plan in plans.candidates(case)), device)
    for case, earlier in saved.items():
        if earlier is not None:
            yield Result(case, earlier, None)
            continue
        with on(device):
            times = {plan: time for plan in plans.candidates(case) if (time := _timed(case, plan, copies)) is not None}
        if not times:
            raise RuntimeError(f"no tiles for {case} fit this GPU")
        first = next(iter(times))
        best = min(times, key=lambda plan: times[plan] * (_MARGIN if plan == first else 1))
        tuned.save(case, best, device)
        matmul.forget()
        yield Result(case, best, times[first] / times[best])


def _timed(case: Case, plan: LaunchPlan, copies: list[QuantizedWeight]) -> float | None:
    """None if this GPU has too little shared memory for the plan."""
    device = copies[0].codes.device
    try:
        program = programs.build(case, plan, device)
    except OutOfResources:
        return None
    if fault := matmul.fault_of(program, case, copies[0], None):
        raise RuntimeError(f"{plan} cannot run {case}: {fault}")
    x = torch.randn(case.rows, case.k, dtype=case.dtype, device=device)
    calls = [program.bind(weight, None, (case.rows,)) for weight in copies]
    return seconds(lambda: [call(x, None, None) for call in calls], device)
