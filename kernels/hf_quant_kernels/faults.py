"""How a kernel's failure is found and reported."""

import functools
import warnings

import torch
from torch import Tensor

# Rounding costs under 1%, and the CPU's int8 activations about as much. A wrong kernel is off by tens of percent.
TOLERANCE = 0.06
WRONG_NUMBERS = "it differs from the reference"


class BackendError(RuntimeError):
    """The backend that was asked for cannot run here."""


class KernelFault(RuntimeError):
    """A kernel failed on a layer that it had accepted."""


class NotRecordable(Exception):
    """Says what a recording cannot repeat, as the end of a sentence about a module."""


def relative_error(found: Tensor, expected: Tensor, dim: int | None = None, order: float = 2) -> Tensor:
    """The norm of the difference over that of `expected`, in all or along `dim`."""
    expected = expected.float()
    error, size = (torch.linalg.vector_norm(part, order, dim) for part in (found.float() - expected, expected))
    return error / size.clamp(min=1e-30)


def difference(found: Tensor, expected: Tensor) -> float:
    """Over all values or at the worst one, whichever is larger: one wrong tile hardly moves a norm."""
    return float(relative_error(found, expected).maximum(relative_error(found, expected, order=torch.inf)))


def mismatch(found: Tensor, expected: Tensor) -> str | None:
    error = difference(found, expected)
    return None if error < TOLERANCE else f"{WRONG_NUMBERS} by {error:.0%}"


def failure_of(error: Exception) -> str:
    # A compiler's message quotes the kernel's source first, and names the cause last.
    cause = str(error).strip().rpartition("\n")[2]
    return f"it failed to build or launch ({type(error).__name__}: {cause})"


@functools.cache
def warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)
