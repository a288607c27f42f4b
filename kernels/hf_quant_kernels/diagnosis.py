"""Checks and times the kernels on one device, past the fallbacks that would hide a fault."""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .dispatch import KERNELS, Kernel
from .faults import WRONG_NUMBERS, failure_of, mismatch
from .ops import bind, linear
from .reference import REFERENCE
from .scheme import Scheme
from .selfcheck import disagreement, random_weight
from .timing import eager_seconds, seconds
from .triton import TritonKernel
from .weight import QuantizedWeight

_INT8, _FP8 = (Scheme(8, None, 1, "none", number, "dynamic") for number in ("int", "fp8"))
SCHEMES = (
    *(Scheme(bits, 64) for bits in (4, 3, 2, 1)),
    Scheme(8, 64, 1, "none"),
    Scheme(4, 64, 1, "float"),
    _INT8,
    _INT8._replace(activations="static"),
    _FP8,
    _FP8._replace(group_size=128, shared_rows=128),
)
# Long enough that K is split.
_CHECKED_SHAPE = (96, 1024)
_CHECKED_ROWS = (1, 16, 64, 4096)
TIMED_SHAPE = (4096, 4096)
# Copies of the timed layer are used in turn, as a model's layers never stay in a cache.
_COPIES = 8


class Check(NamedTuple):
    subject: str
    kernel: str
    problem: str | None  # why the kernel declined or failed
    wrong: bool  # it ran, and gave other numbers than the reference


class Timing(NamedTuple):
    """Microseconds for one call."""

    rows: int
    ours: float
    dense: float
    ours_in_a_graph: float | None
    dense_in_a_graph: float | None


def _checked(subject: str, kernel: str, find: Callable[[], str | None]) -> Check:
    try:
        problem = find()
    except Exception as error:  # compilers and drivers raise all kinds
        problem = failure_of(error)
    return Check(subject, kernel, problem, WRONG_NUMBERS in (problem or ""))


def _against_the_cpu(scheme: Scheme, dtype: torch.dtype, device: torch.device) -> str | None:
    weight = random_weight(_CHECKED_SHAPE, scheme, dtype)
    x = torch.randn(9, _CHECKED_SHAPE[1], generator=torch.Generator().manual_seed(0)).to(dtype)
    return mismatch(REFERENCE.linear(x.to(device), weight.to(device), None).cpu(), REFERENCE.linear(x, weight, None))


def _triton_checks(dtype: torch.dtype, device: torch.device) -> Iterator[Check]:
    from .triton import gptq, matmul, programs, sorting, tuned, tuning

    jobs: dict[Scheme, list[tuple[programs.Case, QuantizedWeight]]] = {}
    for scheme in SCHEMES:
        stack = random_weight((2, *_CHECKED_SHAPE), scheme, dtype).to(device)
        matrix = stack.expert(1).map(Tensor.clone)
        calls = [*((matrix, (rows,)) for rows in _CHECKED_ROWS), (stack, (1, 2)), (stack, (10, 2))]
        jobs[scheme] = [(programs.case_of(weight, None, dtype, shape), weight) for weight, shape in calls]
    plans = {case: tuned.plan_for(case, device) for cases in jobs.values() for case, _ in cases}
    tuning.compile_ahead(plans.items(), device)

    def first_fault(scheme: Scheme) -> str | None:
        for case, weight in jobs[scheme]:
            if fault := matmul.fault_of(programs.build(case, plans[case], device), case, weight, None):
                return f"{fault} for {case}, with {plans[case]}"
        return None

    for scheme in SCHEMES:
        yield _checked(str(scheme), "triton", functools.partial(first_fault, scheme))
    yield _checked("routing", "triton", lambda: sorting.fault_of(sorting.build(device), device))
    yield _checked("GPTQ", "triton", lambda: gptq.fault_of(gptq.build(device, SCHEMES[0]), device, SCHEMES[0]))


@torch.no_grad()
def checks(dtype: torch.dtype, device: torch.device) -> Iterator[Check]:
    """Of the first kernel that serves the device. If it declines, plain torch is compared with the CPU's."""
    kernel: Kernel = next(kernel for kernel in KERNELS if kernel.serves(device))
    if isinstance(kernel, TritonKernel) and not kernel.refusal(SCHEMES[0], _CHECKED_SHAPE[1], dtype, device):
        yield from _triton_checks(dtype, device)
        return
    for scheme in SCHEMES:
        refusal = kernel.refusal(scheme, _CHECKED_SHAPE[1], dtype, device)
        if refusal is None and kernel is not REFERENCE:
            yield _checked(str(scheme), kernel.name, functools.partial(disagreement, kernel, scheme, dtype, device))
        elif REFERENCE.refusal(scheme, _CHECKED_SHAPE[1], dtype, device):
            yield Check(str(scheme), "none", refusal, False)
        else:
            check = _checked(str(scheme), "reference", functools.partial(_against_the_cpu, scheme, dtype, device))
            yield check._replace(problem=check.problem or (refusal and f"{kernel.name} cannot run: {refusal}"))


def _as_a_module_calls(x: Tensor, weight: QuantizedWeight) -> Callable[[], Tensor | None]:
    linear(x, weight)
    bound, tensors = bind(x, weight, None, "auto"), list(weight.tensors().values())
    return functools.partial(linear, x, weight) if bound is None else functools.partial(bound, x, tensors)


def _microseconds(clock: Callable[..., float], calls: list[Callable[[], Tensor | None]], device: torch.device) -> float:
    return round(1e6 * clock(lambda: [call() for call in calls], device) / len(calls), 1)


@torch.no_grad()
def timings(dtype: torch.dtype, device: torch.device) -> Iterator[Timing]:
    """The default scheme beside a matmul in `dtype`, on whatever kernel a model would get."""
    weight = random_weight(TIMED_SHAPE, SCHEMES[0], dtype).to(device)
    packed = [weight.map(Tensor.clone) for _ in range(_COPIES)]
    dense = [torch.full(TIMED_SHAPE, 0.01, dtype=dtype, device=device) for _ in range(_COPIES)]
    for rows in (1, 16):
        x = torch.ones(rows, TIMED_SHAPE[1], dtype=dtype, device=device)
        ours = [_as_a_module_calls(x, matrix) for matrix in packed]
        theirs: list[Callable[[], Tensor | None]] = [functools.partial(F.linear, x, matrix) for matrix in dense]
        eager = [_microseconds(eager_seconds, calls, device) for calls in (ours, theirs)]
        graphs = [_microseconds(seconds, calls, device) if x.is_cuda else None for calls in (ours, theirs)]
        yield Timing(rows, eager[0], eager[1], graphs[0], graphs[1])
