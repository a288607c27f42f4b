"""Chooses a kernel from one ordered list, and checks it against the reference before trusting it."""

import functools
import warnings
from collections.abc import Hashable
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from .cpu import CpuKernel
from .reference import REFERENCE
from .selfcheck import disagreement
from .triton import TritonKernel
from .weight import QuantizedWeight, Scheme


class Kernel(Hashable, Protocol):
    name: str

    def serves(self, device: torch.device) -> bool:
        """Whether `backend="auto"` considers this kernel on `device`."""

    def refusal(self, scheme: Scheme, in_features: int, dtype: torch.dtype, device: torch.device) -> str | None:
        """Why this kernel cannot run such a layer, or None if it can."""

    def linear(self, x: Tensor, weight: QuantizedWeight, bias: Tensor | None) -> Tensor:
        """x [..., K] to [..., N]."""

    def experts(self, x: Tensor, weight: QuantizedWeight, ids: Tensor) -> Tensor:
        """x [T, K] through the experts ids [T, S] to [T, S, N]. An id outside the stack gives zeros."""


KERNELS: tuple[Kernel, ...] = (TritonKernel(), CpuKernel(), REFERENCE)
BACKENDS = ("auto", *(kernel.name for kernel in KERNELS))


class BackendError(RuntimeError):
    """The backend that was asked for cannot run here."""


class Choice(NamedTuple):
    kernel: Kernel
    reason: str | None = None  # why a faster kernel was passed over


def check_backend(backend: str) -> None:
    if backend not in BACKENDS:
        raise ValueError(f"backend must be one of {', '.join(map(repr, BACKENDS))}, not {backend!r}")


@functools.cache
def choose(backend: str, scheme: Scheme, in_features: int, dtype: torch.dtype, device: torch.device) -> Choice:
    """The first kernel that can run the layer. "auto" warns when it falls back; a named backend raises."""
    check_backend(backend)
    reason = None
    for kernel in KERNELS:
        if not (kernel.serves(device) if backend == "auto" else kernel.name == backend):
            continue
        refusal = kernel.refusal(scheme, in_features, dtype, device) or _first_use(kernel, scheme, dtype, device)
        if refusal is None:
            return Choice(kernel, reason)
        reason = f"the {kernel.name} backend cannot run here: {refusal}"
        if backend == "auto":
            _warn_once(f"{reason}. Using the slower torch kernels instead.")
    raise BackendError(reason)


@functools.cache
def _first_use(kernel: Kernel, scheme: Scheme, dtype: torch.dtype, device: torch.device) -> str | None:
    return None if kernel is REFERENCE else disagreement(kernel, scheme, dtype, device)


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)


def forget_choices() -> None:
    """Choose, check and warn afresh."""
    for cached in (choose, _first_use, _warn_once):
        cached.cache_clear()
