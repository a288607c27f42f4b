"""How a kernel's failure is found and reported."""

import functools
import warnings

from torch import Tensor

# Rounding costs under 1%, and the CPU's int8 activations about as much. A wrong kernel is off by tens of percent.
TOLERANCE = 0.06
WRONG_NUMBERS = "it differs from the reference"


class BackendError(RuntimeError):
    """The backend that was asked for cannot run here."""


class KernelFault(RuntimeError):
    """A kernel failed on a layer that it had accepted."""


def difference(found: Tensor, expected: Tensor) -> float:
    """Relative, over all values or at the worst one, whichever is larger: one wrong tile hardly moves a norm."""
    expected = expected.float()
    error, tiny = found.float() - expected, 1e-30
    return float((error.norm() / (expected.norm() + tiny)).maximum(error.abs().max() / (expected.abs().max() + tiny)))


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
