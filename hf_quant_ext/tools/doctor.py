"""What this machine has, and whether its kernels give right numbers."""

import importlib
import os
import platform
from typing import Any

import torch

from hf_quant_kernels import choose, diagnosis
from hf_quant_kernels.cpu import native
from hf_quant_kernels.faults import failure_of

from .. import __version__
from ..utils.devices import total_memory

_PACKAGES = ("torch", "triton", "transformers", "accelerate", "safetensors")
_VARIABLES = (
    "CUDA_VISIBLE_DEVICES",
    "HIP_VISIBLE_DEVICES",
    "TRITON_INTERPRET",
    "ATEN_CPU_CAPABILITY",
    "OMP_NUM_THREADS",
)


def _version(package: str) -> str | None:
    try:
        return importlib.import_module(package).__version__
    except ImportError:
        return None


def _describe(device: torch.device) -> dict[str, Any]:
    if device.type == "cpu":
        instructions = native.instruction_sets()[0] if native.extension else None
        return {"name": platform.machine(), "instructions": instructions, "threads": native.thread_count()}
    if device.type == "mps":
        return {"name": "Apple GPU", "memory": total_memory(device)}
    found = torch.get_device_module(device).get_device_properties(device)
    facts = {"name": found.name, "memory": found.total_memory}
    if device.type == "cuda":
        facts["architecture"] = found.gcnArchName if torch.version.hip else f"sm_{found.major}{found.minor}"
        facts["multiprocessors"] = found.multi_processor_count
    return facts


def examine_device(device: torch.device) -> dict[str, Any]:
    report: dict[str, Any] = {"device": str(device), "about": {}, "kernel": None, "checks": [], "timings": []}
    try:
        report["about"] = _describe(device)
        old_gpu = device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0)
        dtype = torch.float16 if old_gpu else torch.bfloat16
        report["dtype"] = str(dtype).removeprefix("torch.")
        report["checks"] = [check._asdict() for check in diagnosis.checks(dtype, device)]
        report["timings"] = [timing._asdict() for timing in diagnosis.timings(dtype, device)]
        # Afterwards, since a first launch may change the choice.
        report["kernel"] = choose("auto", diagnosis.SCHEMES[0], diagnosis.TIMED_SHAPE[1], dtype, device).kernel.name
    except Exception as error:  # a GPU that is full or broken must not cost the rest of the report
        report["error"] = failure_of(error)
    return report


def describe_machine() -> dict[str, Any]:
    versions = {"hf-quant-ext": __version__, "python": platform.python_version()}
    packages = {name: _version(name) for name in _PACKAGES} | {"cuda": torch.version.cuda, "rocm": torch.version.hip}
    variables = {name: v for name, v in os.environ.items() if name in _VARIABLES or name.startswith("HF_QUANT_EXT_")}
    return {"versions": versions | packages, "platform": platform.platform(), "environment": variables}
