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
        self, job: str, device: torch.device, options: Mapping[str, Callable[[], T]], fault: Callable[..., str | None]
    ) -> None:
        """`fault` runs what an option built, and says what is wrong with the result."""
        self.checked: T | None = None
        self._job, self._device, self._options, self._fault = job, device, list(options.items()), fault

    def get(self, *operands: Any) -> T:
        """`operands` go to `fault`. Raises KernelFault if no option is left."""
        if self.checked is None:
            if is_capturing(self._device):
                return self._unchecked()
            with _lock, torch.no_grad(), torch.autocast(self._device.type, enabled=False):
                if self.checked is None:
                    self.checked = self._first_that_works(operands)
        return self.checked

    def _unchecked(self) -> T:
        """A check waits for the device, which would end a capture. CUDA also loads no new binary during one."""
        advice = "Run the same shapes once before capturing."
        try:
            built = self._options[0][1]()
        except Exception as error:  # which says nothing against the kernel
            raise RuntimeError(f"The kernel for {self._job} cannot load during a graph capture. {advice}") from error
        warn_once(f"A Triton kernel was first needed inside a CUDA graph capture, so it runs unchecked. {advice}")
        return built

    def _first_that_works(self, operands: tuple[Any, ...]) -> T:
        problems: list[tuple[str, str]] = []
        for name, build in self._options:
            try:
                built = build()
                problem = self._fault(built, *operands)
            except torch.OutOfMemoryError:
                raise  # no fault of the kernel's, and the fallback would need more
            except Exception as error:  # compilers and drivers raise all kinds
                problem = failure_of(error)
            if problem is None:
                for failed, why in problems:
                    warn_once(f"For {self._job}, {failed} is dropped: {why}. Using {name} instead, which is slower.")
                return built
            problems.append((name, problem))
        raise KernelFault(f"{problems[0][1]} for {self._job}")
