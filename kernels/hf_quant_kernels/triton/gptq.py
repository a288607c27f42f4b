"""`gptq_sweep` in one launch."""

import functools
from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..faults import WRONG_NUMBERS
from ..reference import GPTQ_BLOCK, gptq_sweep
from ..scheme import Scheme
from .eight_bit import nearest
from .first_launch import FirstLaunch
from .launcher import Launcher

_ROWS = 32
Sweeper = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], None]


# A block is a view into a larger tensor, so nothing is assumed of its address.
@triton.jit(
    do_not_specialize=["targets", "weights", "ldl", "scales", "zeros", "n", "count", "apart", "carry_apart", "pitch"]
)
def sweep(
    targets, weights, ldl, scales, zeros, n, count, apart, carry_apart, pitch,
    QMAX: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """ROWS rows of one matrix, which do not depend on its other rows. A QMAX of 0 means FP8."""
    matrix = tl.program_id(1).to(tl.int64)
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    columns, real = tl.arange(0, BLOCK), rows < n
    owed = tl.zeros((BLOCK, ROWS), tl.float32)  # to each column, by those before it
    for j in range(count):
        at, weight_at = (matrix * count + j) * n + rows, weights + matrix * apart + j * n + rows
        scale, zero = tl.load(scales + at, mask=real, other=1.0), tl.load(zeros + at, mask=real, other=0.0)
        target, weight = tl.load(targets + at, mask=real, other=0.0), tl.load(weight_at, mask=real, other=0.0)
        exact = zero + (target + tl.sum(tl.where(columns[:, None] == j, owed, 0.0), 0)) / scale
        if QMAX == 0:
            code = nearest(exact, True)
        else:
            code = (tl.minimum(tl.maximum(exact, 0.0), QMAX) + 12582912.0) - 12582912.0  # rounds as `nearest` does
        error = weight + (zero - code) * scale
        tl.store(targets + at, code, mask=real)
        tl.store(weight_at, error, mask=real)
        later = (columns > j) & (columns < count)
        owed += tl.load(ldl + matrix * carry_apart + columns * pitch + j, mask=later, other=0.0)[:, None] * error


def build(device: torch.device, scheme: Scheme) -> Sweeper:
    # Matrices may lie more than 2 ** 31 apart, so those two examples make their arguments int64.
    leading: tuple[torch.dtype | int, ...] = (*[torch.float32] * 5, 2, 2, 1 << 40, 1 << 40, 2)
    qmax = scheme.qmax if scheme.is_integer else 0
    # With one warp, no thread can overwrite a value that another has yet to read.
    launch = Launcher(sweep, device, leading, warps=1, QMAX=qmax, BLOCK=GPTQ_BLOCK, ROWS=_ROWS).bind()

    def run(targets: Tensor, weights: Tensor, ldl: Tensor, scales: Tensor, zeros: Tensor) -> None:
        matrices, count, n = targets.shape
        sizes = n, count, weights.stride(0), *ldl.stride()[:2]
        launch((-(-n // _ROWS), matrices, 1), targets, weights, ldl, scales, zeros, *sizes)

    return run


def fault_of(run: Sweeper, device: torch.device, scheme: Scheme) -> str | None:
    generator = torch.Generator().manual_seed(0)
    weights = torch.randn(2, 12, 40, generator=generator, dtype=torch.float32, device="cpu").to(device)
    ldl = torch.randn(2, 12, 12, generator=generator, dtype=torch.float32, device="cpu").to(device) / 4
    step = 4 / (scheme.qmax if scheme.is_integer else scheme.number_format.max_value)
    grid = torch.full_like(weights, step), torch.full_like(weights, scheme.fixed_zero)
    found, expected = (weights.clone(), weights.clone()), (weights.clone(), weights.clone())
    run(*found, ldl, *grid)
    gptq_sweep(*expected, ldl, *grid, scheme)
    # A near tie may round the other way, which then moves the rest of its row.
    agreed = (found[0] == expected[0]) & torch.isclose(found[1], expected[1], atol=1e-4)
    return None if float(agreed.float().mean()) > 0.9 else WRONG_NUMBERS


@functools.cache
def sweeper(device: torch.device, scheme: Scheme) -> FirstLaunch[Sweeper]:
    options: dict[str, Callable[[], Sweeper]] = {
        "the Triton kernel": lambda: build(device, scheme),
        "plain torch": lambda: functools.partial(gptq_sweep, scheme=scheme),
    }
    return FirstLaunch("GPTQ", device, options, lambda run: fault_of(run, device, scheme))
