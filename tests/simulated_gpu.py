"""Pretend GPUs. Tensors stay on the CPU; their storage carries a device's label, and mixing labels raises.

Inside `devices("cuda")`, "cuda:0" and "cuda:1" work in `.to()`, `device=` and `device_map=`, memory runs out, TF32
follows torch's setting, and Triton's kernels run in its interpreter. Custom ops and backward passes run unlabelled.
simulated_capture.py adds streams and graphs.
"""

import contextlib
import functools
import gc
import threading
import types
import weakref
from collections import Counter
from pathlib import Path
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

import simulated_capture

CPU, META = torch.device("cpu"), torch.device("meta")
_MATMULS = {"linear": 0, "matmul": 0, "__matmul__": 0, "mm": 0, "bmm": 0, "addmm": 1, "addmm_": 1, "baddbmm": 1}
_ANY_MIX = {"copy_", "__set__", "_has_compatible_shallow_copy_type", "view_as", "expand_as", "backward"}
_WAITS = {"item", "tolist", "__bool__", "__float__", "__int__", "nonzero", "unique"}
_REAL_GENERATOR = torch.Generator
held = Counter()  # bytes by device; for the CPU, those that no file backs


def _storage(tensor):
    """None for a tensor that is on the meta device, or stands for others."""
    if tensor.is_cpu and type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__:
        return tensor.untyped_storage()
    return None


def where(tensor):
    with torch._C.DisableTorchFunction():
        storage = _storage(tensor)
        return tensor.device if storage is None else getattr(storage, "label", CPU)


def _tensors_in(value):
    """torch's pytree would take most of the simulation's time."""
    if isinstance(value, Tensor):
        return [value]
    return [tensor for part in value for tensor in _tensors_in(part)] if isinstance(value, tuple | list) else []


def _is_mapped(address):
    for line in Path("/proc/self/maps").read_text().splitlines():
        span, *_, name = line.split()
        start, end = (int(part, 16) for part in span.split("-"))
        if start <= address < end:
            return name.startswith("/")
    return False


def _wait_for(tensor):
    """Shows a tracer that the host reads it, as the copy from a real device would."""
    if torch._C._len_torch_dispatch_stack() and tensor.numel():
        tensor.flatten()[0].item()


def _linear_in_float32(*args, **kwargs):
    return torch.nn.functional.linear(*(None if part is None else part.float() for part in args), **kwargs).bfloat16()


def _tf32(x):
    if x.dtype != torch.float32:
        return x
    return ((x.contiguous().view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)


class _Generator(_REAL_GENERATOR):
    def __new__(cls, device="cpu"):
        generator = super().__new__(cls)
        generator.kind = torch.device(device).type
        return generator

    def __init__(self, device="cpu"):
        pass


class Simulation:
    """What happened: peak bytes by device, bytes moved by (from, to), waits for the device, and kernels launched."""

    def __init__(self, kind, memory):
        self.kind, self.memory, self.current = kind, memory, 0
        self.peak, self.moved, self.waits, self.launches = Counter(), Counter(), Counter(), []
        self.cuda = simulated_capture.Cuda()
        gc.collect()  # or an earlier model would be freed later, and count as room gained
        self.before = held.copy()

    def used(self, device):
        return held[self.device(device)] - self.before[self.device(device)]

    def device(self, name=None):
        device = (
            torch.device(self.kind, self.current if name is None else name)
            if name is None or isinstance(name, int)
            else torch.device(name)
        )
        return device if device.type in ("cpu", "meta") else torch.device(device.type, device.index or 0)

    def label(self, tensor, device, by=""):
        if device.type == "mps" and tensor.dtype in (torch.float64, torch.float8_e4m3fn):
            raise TypeError(f"MPS does not support {tensor.dtype}")
        if (storage := _storage(tensor)) is None or hasattr(storage, "label") or device == META:
            return tensor
        storage.label, count = device, storage.nbytes()
        if device == CPU and by in ("asarray", "frombuffer") and count and _is_mapped(storage.data_ptr()):
            return tensor
        held[device] += count
        weakref.finalize(storage, held.subtract, {device: count})
        used = held[device] - self.before[device]
        self.peak[device] = max(self.peak[device], used)
        if used > self.memory and device != CPU:
            raise torch.OutOfMemoryError(f"{device} is out of memory")
        return tensor

    def operate(self, device, func, name, args, kwargs):
        return self.cuda.operate(device, func, name, args, kwargs, _tensors_in, lambda tensor: where(tensor) == CPU)

    def move(self, tensor, device, dtype=None, copy=False):
        source = where(tensor)
        if device == META:
            return tensor.to(device, dtype)
        if device == source and dtype not in (None, tensor.dtype) and self.cuda.thread.graph is not None:
            return self.label(self.operate(device, Tensor.to, "to", (tensor, dtype), {}), device)
        if device != source:
            self.cuda.refuse("a copy between devices")
            if device == CPU:
                _wait_for(tensor)
            self.moved[source.type, device.type] += tensor.nbytes
        return self.label(tensor.to(CPU, dtype, copy=copy or device != source), device)


class _Mode(TorchFunctionMode):
    def __init__(self, simulation):
        super().__init__()
        self.simulation = simulation

    def __torch_function__(self, func, types, args=(), kwargs=None):
        sim, kwargs, name = self.simulation, dict(kwargs or {}), getattr(func, "__name__", "")
        if name == "__get__":
            what = getattr(func.__self__, "__name__", "")
            if what in ("is_cpu", "is_cuda", "is_mps", "is_xpu"):
                return where(args[0]).type == what[3:]
            return where(args[0]) if what == "device" else func(*args)
        if name == "histc" and not args[0].is_floating_point():  # only CUDA has it for integers
            return sim.label(func(args[0].float(), *args[1:], **kwargs).to(args[0].dtype), where(args[0]))
        if name == "copy_" and where(args[0]) != CPU and isinstance(args[1], Tensor):
            if where(args[1]) == CPU:
                sim.cuda.refuse("a copy from the host")
            return sim.operate(where(args[0]), func, name, args, kwargs)
        kwargs.pop("pin_memory", None)
        if name in ("device", "_parse_to") or name in _ANY_MIX:
            return func(*args, **kwargs)
        if name in ("cpu", "cuda"):
            return sim.move(args[0], sim.device(args[1] if args[1:] else name))
        if name in ("to", "type_as"):
            given = [*args[1:], kwargs.get("device"), kwargs.get("dtype")]
            if isinstance(given[0], Tensor):
                given = [where(given[0]), given[0].dtype]
            device = next((g for g in given if type(g) in (str, int, torch.device)), None)
            if device is not None:
                dtype = next((g for g in given if isinstance(g, torch.dtype)), None)
                return sim.move(args[0], sim.device(device), dtype, kwargs.get("copy", False))
        tensors = _tensors_in([*args, *kwargs.values()])
        places = {place for t in tensors if (place := where(t)) != CPU or t.dim()}
        if name in ("__getitem__", "__setitem__"):  # indices may be on the CPU, and a value is copied
            places = set(map(where, _tensors_in(args[1]))) - {CPU} | {where(args[0])}
        if len(places - {META}) > 1:
            raise RuntimeError(
                f"Expected all tensors to be on the same device, but {name} got {sorted(map(str, places))}"
            )
        device = next(iter(places), CPU)
        if kwargs.get("device") is not None:
            device = sim.device(kwargs["device"])
            kwargs["device"] = device if device == META else CPU
            if name == "as_tensor" and tensors:
                return sim.move(tensors[0], device, kwargs.get("dtype"))
        if device not in (CPU, META):
            args = self._on_a_gpu(name, args, kwargs, device)
        if name == "linear" and device != CPU and args[0].dtype == args[1].dtype == torch.bfloat16:
            # As a GPU adds up. Most CPUs are also several times as quick this way.
            func = _linear_in_float32
        result = func(*args, **kwargs) if device in (CPU, META) else sim.operate(device, func, name, args, kwargs)
        for tensor in _tensors_in(result):
            sim.label(tensor, device, name)
        return result

    def _on_a_gpu(self, name, args, kwargs, device):
        if name in ("numpy", "__array__"):
            raise TypeError(f"can't convert {device} tensor to numpy")
        if kwargs.get("generator") is not None and getattr(kwargs["generator"], "kind", "cpu") != device.type:
            raise RuntimeError(f"a generator of another device on {device}")
        if name in _WAITS:
            self.simulation.waits[name] += 1
        if name == "tolist":
            _wait_for(args[0])
        if name in _MATMULS and device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32":
            first = _MATMULS[name]
            return (*args[:first], *map(_tf32, args[first : first + 2]), *args[first + 2 :])
        return args


def _device_module(sim, count):
    """The functions of torch.cuda, torch.xpu or torch.mps that transformers, accelerate and we call."""

    def nothing(*_, **__):
        return contextlib.nullcontext()

    def properties(*_):
        return types.SimpleNamespace(
            name="Simulated", major=9, minor=0, multi_processor_count=4, total_memory=sim.memory,
            memory_clock_rate=0, memory_bus_width=0,
        )  # fmt: skip

    return {
        **dict.fromkeys(
            ("device", "device_of", "empty_cache", "synchronize", "set_rng_state", "get_rng_state"), nothing
        ),
        **dict.fromkeys(
            ("memory_reserved", "memory_allocated", "current_allocated_memory"), lambda device=None: sim.used(device)
        ),
        "is_available": lambda: True,
        "device_count": lambda: count,
        "current_device": lambda: sim.current,
        "mem_get_info": lambda device=None: (sim.memory - sim.used(device), sim.memory),
        "recommended_max_memory": lambda: sim.memory,
        "get_device_properties": properties,
        "get_device_name": lambda *_: "Simulated",
        "get_device_capability": lambda *_: (9, 0),
        "is_current_stream_capturing": lambda: False,
        "is_bf16_supported": lambda *_, **__: True,
    }


def _interpreting(sim):
    from triton.runtime.interpreter import GridExecutor

    plain, lock = GridExecutor.__call__, threading.Lock()

    def one_at_a_time(*arguments):  # the interpreter's state belongs to the process
        with lock:
            plain(*arguments)

    def launch(self, *arguments):
        places = set(map(where, _tensors_in(arguments)))
        labelled = torch._C._len_torch_function_stack() > 0  # not inside a custom op
        if labelled and (len(places) != 1 or CPU in places):
            raise ValueError(f"{self.fn.__name__} was given tensors on {sorted(map(str, places))}")
        sim.launches.append(self.fn.__name__)
        if labelled and (graph := sim.cuda.graph_on(*places)) is not None:
            return graph.add(self.fn.__name__, lambda: one_at_a_time(self, *arguments))
        with torch._C.DisableTorchFunction():
            one_at_a_time(self, *arguments)

    return mock.patch.object(GridExecutor, "__call__", launch)


def _with_tall_tiles(plan_for, case, *more):
    plan = plan_for(case, *more)
    return plan._replace(bn=64) if plan and case.n % 64 == 0 else plan


def _deep(plan_for, case):
    return plan_for(case)._replace(bk=128)


def _forget():
    import transformers.utils

    from hf_quant_kernels import dispatch
    from hf_quant_kernels.graph import fused_kernel
    from hf_quant_kernels.triton import attention, gpus, matmul

    dispatch.forget_choices()
    matmul.forget()
    for cached in (gpus.gpu_of, attention.attention_for, fused_kernel.kernel_for):
        cached.cache_clear()
    for kind in ("cuda", "mps", "xpu"):
        getattr(getattr(transformers.utils, f"is_torch_{kind}_available"), "cache_clear", lambda: None)()


@contextlib.contextmanager
def devices(kind="cuda", count=1, memory=1 << 30, interpret_gptq=False):
    """GPTQ's kernel takes the interpreter seconds for each matrix, so plain torch stands in unless it is asked for."""
    import transformers.modeling_utils as loader
    from transformers.integrations import hub_kernels

    from hf_quant_ext.decode import origins
    from hf_quant_kernels import gptq
    from hf_quant_kernels.triton import plans

    sim, inner, opener = Simulation(kind, memory), threading.Thread._bootstrap_inner, loader.safe_open

    def in_mode(thread):  # modes are per thread, and both the loader and calibration use threads
        with _Mode(sim):
            inner(thread)

    module = getattr(torch, kind)
    patches = [
        mock.patch.multiple(torch.cuda, is_available=lambda: False, device_count=lambda: 0),
        mock.patch.multiple(module, **{k: v for k, v in _device_module(sim, count).items() if hasattr(module, k)}),
        *(sim.cuda.patches() if kind == "cuda" else ()),
        mock.patch.multiple(torch.backends.mps, is_available=lambda: kind == "mps", is_built=lambda: kind == "mps"),
        mock.patch.object(torch, "Event", lambda **_: mock.Mock()),
        mock.patch.object(torch.accelerator, "current_accelerator", lambda **_: torch.device(kind)),
        mock.patch.object(torch.accelerator, "synchronize", lambda *_: None),
        mock.patch.object(torch, "Generator", _Generator),
        mock.patch.object(threading.Thread, "_bootstrap_inner", in_mode),
        # safetensors would read straight into Apple's memory.
        mock.patch.object(loader, "safe_open", lambda file, **options: opener(file, **options | {"device": "cpu"})),
        # It asks for a block as large as the model, which torch's allocator would then hand out again.
        mock.patch.object(loader, "caching_allocator_warmup", lambda *_: None),
        mock.patch.object(hub_kernels, "_kernels_kernelize", lambda *_, **__: None, create=True),  # they are binaries
        _interpreting(sim),
        mock.patch.object(origins, "_CLOSED", (*origins._CLOSED, "simulated_")),  # this code stands for torch's C++
        mock.patch.object(plans, "GEMV", plans.GEMV._replace(bn=128, bk=128)),  # the interpreter pays by the program
        mock.patch.object(plans, "_wide_gemv", functools.partial(_with_tall_tiles, plans._wide_gemv)),
        mock.patch.object(plans, "_through_shared_memory", functools.partial(_deep, plans._through_shared_memory)),
        *[mock.patch.object(gptq, "unsupported_reason", lambda _: "the interpreter is slow")] * (not interpret_gptq),
        _Mode(sim),
    ]
    with contextlib.ExitStack() as stack:
        stack.callback(_forget)
        for patch in patches:
            stack.enter_context(patch)
        _forget()
        yield sim
