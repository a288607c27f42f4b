"""What differs between CUDA, ROCm, Apple's and Intel's GPUs, and what a `device_map` means."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.integrations.accelerate import get_device

from .memory import free_host_memory

CPU = torch.device("cpu")


def as_device(entry: int | str | torch.device) -> torch.device:
    """An accelerator as a `device_map` names it, with its index."""
    if isinstance(entry, int):
        accelerator = torch.accelerator.current_accelerator()
        return torch.device("cuda" if accelerator is None else accelerator.type, entry)
    device = torch.device(entry)
    if device.index is not None or device.type in ("cpu", "meta"):
        return device
    return torch.device(device.type, 0 if device.type == "mps" else torch.get_device_module(device).current_device())


def all_accelerators() -> list[torch.device]:
    kind = torch.accelerator.current_accelerator(check_available=True)
    count = 0 if kind is None else torch.get_device_module(kind).device_count()
    return [torch.device(kind.type, index) for index in range(count) if kind is not None]


def accelerators_in(device_map: dict[str, Any]) -> list[torch.device]:
    devices = dict.fromkeys(as_device(entry) for entry in device_map.values() if entry != "disk")
    return [device for device in devices if device.type not in ("cpu", "meta")]


def placed_on(device_map: dict[str, Any], key: str) -> torch.device | None:
    """Where a parameter stays, or None if it is offloaded. Beside an accelerator, "cpu" means that too."""
    entry = get_device(device_map, key)
    if entry == "disk" or (as_device(entry).type == "cpu" and accelerators_in(device_map)):
        return None
    return as_device(entry)


def input_device(model: PreTrainedModel) -> torch.device:
    """`model.device`, unless the first layer is offloaded."""
    return next((p.device for p in model.parameters() if not p.is_meta), CPU)


def total_memory(device: torch.device) -> int:
    if device.type == "mps":
        return torch.mps.recommended_max_memory()
    return torch.get_device_module(device).get_device_properties(device).total_memory


def free_memory(device: torch.device) -> int:
    """With what torch's allocator holds but does not use. Only CUDA and ROCm always know of other processes."""
    if device.type == "cpu":
        return free_host_memory()
    if device.type == "cuda":
        unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + unused
    if device.type == "mps":
        return total_memory(device) - torch.mps.current_allocated_memory()
    return total_memory(device) - torch.get_device_module(device).memory_allocated(device)


@contextlib.contextmanager
def seeded(device: torch.device, seed: int) -> Iterator[None]:
    """Seeds the CPU's generator and the device's, and leaves both as they were."""
    with torch.random.fork_rng([]), contextlib.ExitStack() as stack:
        torch.random.default_generator.manual_seed(seed)
        if device.type != "cpu":
            module = torch.get_device_module(device)
            stack.callback(module.set_rng_state, module.get_rng_state(device), device)
            module.set_rng_state(torch.Generator(device).manual_seed(seed).get_state(), device)
        yield


_precision_lock = threading.RLock()


@contextlib.contextmanager
def ieee_float32() -> Iterator[None]:
    """Proving a fold needs all of float32's bits. TF32 keeps 10, and the proofs would fail without a word.

    The settings are the whole process's, so threads that calibrate take turns.
    """
    backends: Any = torch.backends
    # Parents first: a switch that has no value of its own reads as its parent's, and must not be left with that.
    switches = [backends, backends.cudnn, backends.cuda.matmul]
    switches += [getattr(backends.mkldnn, name) for name in ("matmul", "conv", "rnn")]
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    with _precision_lock, contextlib.ExitStack() as stack:
        for switch in switches:
            stack.callback(setattr, switch, "fp32_precision", switch.fp32_precision)
            switch.fp32_precision = "none"
        # cuDNN's own switches start on TF32, in a state that cannot be set again. Without it, convolutions are matmuls.
        stack.callback(setattr, backends.cudnn, "enabled", backends.cudnn.enabled)
        backends.cudnn.enabled = False
        # The older setting can be read only while the newer ones do not contradict it.
        stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        torch.set_float32_matmul_precision("highest")
        for kind in {"cpu", (accelerator or CPU).type}:
            stack.enter_context(torch.autocast(kind, enabled=False))
        yield
