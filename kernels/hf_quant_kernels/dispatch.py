"""Chooses a kernel from one ordered list, and checks it against the reference before trusting it."""

import functools
from collections.abc import Collection, Hashable, Iterable
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from .cpu import CpuKernel
from .faults import BackendError, warn_once
from .reference import REFERENCE
from .scheme import Scheme
from .selfcheck import disagreement
from .triton import TritonKernel
from .weight import QuantizedWeight


class Bound(Protocol):
    def __call__(
        self, x: Tensor, tensors: Iterable[Tensor | None], ids: Tensor | None = None, order: Tensor | None = None
    ) -> Tensor | None:
        """`tensors` are the layer's own now. None means that this call must take the ordinary way."""


class Kernel(Hashable, Protocol):
    name: str
    checks_at_launch: bool  # and raises KernelFault. Others get a small problem when they are chosen.

    @property
    def numbers(self) -> Collection[str]:
        """The number formats that it runs. `refusal` refuses the rest."""

    def serves(self, device: torch.device) -> bool:
        """Whether `backend="auto"` considers this kernel on `device`."""

    def refusal(self, scheme: Scheme, in_features: int, dtype: torch.dtype, device: torch.device) -> str | None:
        """Why this kernel cannot run such a layer, or None if it can."""

    def linear(self, x: Tensor, weight: QuantizedWeight, bias: Tensor | None) -> Tensor:
        """x [..., K] to [..., N]."""

    def experts(self, x: Tensor, weight: QuantizedWeight, ids: Tensor, order: Tensor | None = None) -> Tensor:
        """x [T, K] through the experts ids [T, S] to [T, S, N]. An id outside the stack gives zeros."""

    def expand(self, weight: QuantizedWeight, dtype: torch.dtype) -> Tensor:
        """The dense matrix."""

    def bind(self, x: Tensor, weight: QuantizedWeight, bias: Tensor | None) -> Bound | None:
        """A quicker way to repeat a call that has just succeeded, on inputs like `x`, if there is one."""


KERNELS: tuple[Kernel, ...] = (TritonKernel(), CpuKernel(), REFERENCE)
BACKENDS = ("auto", *(kernel.name for kernel in KERNELS))
_QUICKER = (
    ' That expands every weight for every token. The CPU is probably quicker (device="cpu" or device_map="cpu"), and'
    " so is model.dequantize() if the float model fits."
)

# What is wrong with a kernel for a scheme, dtype and device, or None if it passed its check.
_verdicts: dict[tuple[Kernel, Scheme, torch.dtype, torch.device], str | None] = {}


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
        refusal = kernel.refusal(scheme, in_features, dtype, device) or _verdict(kernel, scheme, dtype, device)
        if refusal is not None:
            reason = f"the {kernel.name} backend cannot run here: {refusal}"
            continue
        if reason is not None:
            warn_once(f"{reason}. Using the slower torch kernels instead.{'' if device.type == 'cpu' else _QUICKER}")
        elif kernel is REFERENCE and backend == "auto":
            reason = f"there are no fast kernels for {device.type}"
            warn_once(f"hf-quant-ext has no fast kernels for {device.type}, so it uses plain torch there.{_QUICKER}")
        return Choice(kernel, reason)
    raise BackendError(reason)


def _verdict(kernel: Kernel, scheme: Scheme, dtype: torch.dtype, device: torch.device) -> str | None:
    key = kernel, scheme, dtype, device
    if key not in _verdicts:
        _verdicts[key] = (
            None if kernel.checks_at_launch or kernel is REFERENCE else disagreement(kernel, scheme, dtype, device)
        )
    return _verdicts[key]


def reject(kernel: Kernel, scheme: Scheme, dtype: torch.dtype, device: torch.device, reason: str) -> None:
    """From now on, `choose` passes over the kernel for such layers."""
    _verdicts[kernel, scheme, dtype, device] = reason
    choose.cache_clear()


def forget_choices() -> None:
    """Choose, check and warn afresh."""
    _verdicts.clear()
    choose.cache_clear()
    warn_once.cache_clear()
