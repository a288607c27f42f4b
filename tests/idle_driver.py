"""Triton's real compiler and caches for a GPU that is not here, on a driver that only records launches.

For a process without TRITON_INTERPRET. Tensors stay on the CPU.
"""

import ctypes
import types
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import JITFunction

import hf_quant_kernels.triton
from hf_quant_kernels import ops
from hf_quant_kernels.triton import attention, matmul, programs
from hf_quant_kernels.triton.gpus import Gpu

# A common GPU of each kind, and the shared memory that a program may have there, in kB.
TARGETS = {
    "sm_75": (Gpu(75, 40), 64),
    "sm_80": (Gpu(80, 108), 163),
    "sm_86": (Gpu(86, 82), 99),
    "sm_89": (Gpu(89, 128), 99),
    "sm_90": (Gpu(90, 132), 227),
    "sm_100": (Gpu(100, 148), 227),
    "sm_120": (Gpu(120, 170), 99),
    "gfx942": (Gpu(0, 304), 64),
}
_DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32, "i32": torch.int32, "i64": torch.int64}


class IdleDriver:
    def __init__(self, name):
        self.name, self.launches, self.stream, self.device = name, [], 0, 0
        self.gpu, shared = TARGETS[name]
        self.utils = types.SimpleNamespace(
            load_binary=lambda *_: (1, 1, 0, 0, 1024),
            unload_module=lambda _: None,
            get_device_properties=lambda _: {"max_shared_mem": shared * 1024},
        )

    def get_current_device(self):
        return self.device

    def get_current_stream(self, device):
        return self.stream

    def get_current_target(self):
        return GPUTarget("hip", self.name, 64) if self.gpu.is_amd else GPUTarget("cuda", self.gpu.capability, 32)

    def launcher_cls(self, source, metadata):
        return lambda x, y, z, stream, *_: self.launches.append((metadata.name, stream))


class InterpretingDriver(IdleDriver):
    """Also carries out each launch in the interpreter, from nothing but what Triton's launcher would be given."""

    def launcher_cls(self, source, metadata):
        def launch(x, y, z, stream, function, packed, about, on_enter, on_exit, *arguments):
            self.launches.append((metadata.name, stream))
            given = map(_as_given, arguments, source.signature.values())
            with mock.patch.object(
                JITFunction, "__call__", lambda self, *a, **k: InterpretedFunction(self.fn)(*a, **k)
            ):
                InterpretedFunction(source.fn.fn)[x, y, z](*given)

        return launch


def _as_given(argument, kind):
    if isinstance(kind, tuple):
        return tuple(map(_as_given, argument, kind))
    return _at(argument, kind) if kind[0] == "*" and isinstance(argument, int) else argument


def _at(address, kind):
    """The interpreter reads memory by address, so the first element stands for a whole tensor."""
    dtype = _DTYPES[kind[1:]]
    return torch.frombuffer((ctypes.c_char * dtype.itemsize).from_address(address), dtype=dtype)


def install(name, interpret=False):
    """From now on `backend="triton"` takes tensors on the CPU for ones on this GPU."""
    driver = (InterpretingDriver if interpret else IdleDriver)(name)
    triton.runtime.driver.set_active(driver)
    programs.gpu_of = attention.gpu_of = lambda device: driver.gpu
    hf_quant_kernels.triton.unsupported_reason = ops.unsupported_reason = lambda device: None
    if not interpret:  # nothing is computed, so nothing can be checked
        matmul.fault_of = matmul.sorting.fault_of = lambda *_: None
    return driver
