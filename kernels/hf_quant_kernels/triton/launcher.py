"""Compiles a kernel once, and launches it with almost no Python. Nothing else knows how Triton launches."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
import triton
from torch import Tensor

Grid = tuple[int, int, int]
Launch = Callable[..., None]  # takes a grid and the arguments that vary

ANY_SIZE = 2  # an example of a size that a kernel is not specialized on
# These releases call a compiled kernel's launcher alike. Others get the public call, which costs a few microseconds.
DIRECT = triton.__version__.startswith(("3.6.", "3.7.", "3.8.", "3.9."))


class _Pointer:
    """Stands for any tensor of a dtype that starts on 16 bytes. Triton's own stand-in also promises less than 2 GB."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype

    def data_ptr(self) -> int:
        return 0


def _each(values: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    if type(values) is tuple:
        return tuple([_each(value, kind, change) for value in values])
    return change(values) if isinstance(values, kind) else values


def on(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


class Launcher:
    """A kernel's arguments are tensors and sizes that vary, the layer's tensors, its sizes, and constants, in order."""

    def __init__(
        self,
        kernel: Any,
        device: torch.device,
        leading: tuple[Any, ...],
        sizes: tuple[Any, ...] = (),
        warps: int = 4,
        stages: int = 3,
        registers: int | None = None,
        **constants: Any,
    ) -> None:
        """`leading` has a dtype for each tensor, and an example of each size that varies. Tuples of them may nest."""
        self._kernel, self._device = kernel, device
        self._last = (*sizes, *(constants[name] for name in kernel.arg_names[len(leading) + len(sizes) :]))
        arguments = _each(leading, torch.dtype, _Pointer)
        options = {"num_warps": warps, "num_stages": stages} | ({"maxnreg": registers} if registers else {})
        with on(device):
            self.compiled = kernel.warmup(*arguments, *self._last, grid=(1,), **options)
            if self.compiled is not None:  # the interpreter compiles nothing
                self.compiled[1, 1, 1]  # loads it, or raises if this GPU is too small for it
                self._index = triton.runtime.driver.active.get_current_device()

    def bind(self, *tensors: Any) -> Launch:
        """The result keeps the tensors' addresses, and not the tensors."""
        kernel, compiled, device = self._kernel, self.compiled, self._device
        if compiled is None:
            return lambda grid, *varying: kernel[grid](*varying, *tensors, *self._last)
        fixed = (*_each(tensors, Tensor, Tensor.data_ptr), *self._last)

        def launch_publicly(grid: Grid, *varying: Any) -> None:
            with on(device):
                compiled[grid](*varying, *fixed)

        if not DIRECT:
            return launch_publicly
        driver, index = triton.runtime.driver.active, self._index
        current_device, current_stream = driver.get_current_device, driver.get_current_stream
        run, function, metadata = compiled.run, compiled.function, compiled.packed_metadata

        def launch(grid: Grid, *varying: Any) -> None:
            if current_device() == index:
                # The Nones are a profiler's hooks and their argument.
                run(*grid, current_stream(index), function, metadata, None, None, None, *varying, *fixed)
            else:
                launch_publicly(grid, *varying)

        return launch
