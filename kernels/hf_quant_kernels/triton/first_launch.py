"""No binary runs a model before it has agreed with plain torch on this GPU."""

import threading
from collections.abc import Callable, Mapping
from typing import Any, Generic, TypeVar

import torch

from ..faults import KernelFault, failure_of, warn_once
from .launcher import on

T = TypeVar("T")

_lock = threading.RLock()


def is_capturing(device: torch.device) -> bool:
    with on(device):
        return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


class FirstLaunch(Generic[T]):
    """Ways to do one job, best first. Each is built when it is needed, and dropped with a warning if it fails."""

    def __init__(
        self,
        job: str,
        device: torch.device,
        options: Mapping[str, Callable[[], T]],
        fault: Callable[..., str | None],
    ) -> None:
        """`fault` runs what an option built, and says what is wrong with the result."""
        self.checked: T | None = None
        self._job, self._device, self._options, self._fault = job, device, list(options.items()), fault

    def get(self, *operands: Any) -> T:
        """`operands` go to `fault`. Raises KernelFault if no option is left."""
        if self.checked is None:
            with _lock, torch.no_grad(), torch.autocast(self._device.type, enabled=False):
                return self._first_that_works(operands) if self.checked is None else self.checked
        return self.checked

    def _first_that_works(self, operands: tuple[Any, ...]) -> T:
        # A check waits for the device, which would end a capture, and its launches would become part of the graph.
        capturing = is_capturing(self._device)
        problems: list[tuple[str, str]] = []
        for name, build in self._options:
            try:
                built = build()
                problem = None if capturing else self._fault(built, *operands)
            except torch.OutOfMemoryError:
                raise  # no fault of the kernel's, and the fallback would need more
            except Exception as error:  # compilers and drivers raise all kinds
                problem = failure_of(error)
            if problem is not None:
                problems.append((name, problem))
                continue
            for failed, why in problems:
                warn_once(f"For {self._job}, {failed} cannot be used: {why}. Using {name} instead, which is slower.")
            if capturing:
                warn_once(
                    "A Triton kernel was first needed inside a CUDA graph capture, where it cannot be checked against "
                    "the reference. Run the same shapes once before capturing."
                )
            else:
                self.checked = built
            return built
        raise KernelFault(f"{problems[0][1]} for {self._job}")
