"""`doctor`."""

import importlib
import json
import os
import platform
import warnings
from typing import Any

import torch

from hf_quant_kernels import choose, diagnosis
from hf_quant_kernels.cpu import native
from hf_quant_kernels.faults import WRONG_NUMBERS, failure_of

from .. import __version__
from ..devices import CPU, all_accelerators, total_memory
from ..messages import size
from .common import print_table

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
        return {"name": platform.machine(), "instructions": instructions, "threads": torch.get_num_threads()}
    if device.type == "mps":
        return {"name": "Apple GPU", "memory": total_memory(device)}
    found = torch.get_device_module(device).get_device_properties(device)
    facts = {"name": found.name, "memory": found.total_memory}
    if device.type == "cuda":
        facts["architecture"] = found.gcnArchName if torch.version.hip else f"sm_{found.major}{found.minor}"
        facts["multiprocessors"] = found.multi_processor_count
    return facts


def _examine(device: torch.device) -> dict[str, Any]:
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


def _print_device(report: dict[str, Any]) -> None:
    about = [
        size(value) if name == "memory" else value if isinstance(value, str) else f"{value} {name}"
        for name, value in report["about"].items()
        if value
    ]
    print(f"\n{report['device']} ({', '.join(about)}): ", end="")
    print(report.get("error") or f"layers run on the {report['kernel']} kernel. Checked in {report['dtype']}:")
    if report["checks"]:
        print_table(
            [(c["subject"], c["kernel"], "WRONG: " * c["wrong"] + (c["problem"] or "ok")) for c in report["checks"]]
        )
    rows = []
    for timing in report["timings"]:
        for suffix in ("", "_in_a_graph"):
            if (ours := timing[f"ours{suffix}"]) is not None:
                dense = timing[f"dense{suffix}"]
                rows.append((f"{timing['rows']}{suffix.replace('_', ' ')}", ours, dense, f"{dense / ours:.2f}"))
    if rows:
        print("\nOne {}x{} layer, in microseconds:".format(*diagnosis.TIMED_SHAPE))
        print_table(rows, ["rows", "4-bit", report["dtype"], "times as fast"])


def run(as_json: bool) -> bool:
    """False if a kernel gave wrong numbers."""
    versions = {"hf-quant-ext": __version__, "python": platform.python_version()}
    report: dict[str, Any] = {
        "versions": versions
        | {name: _version(name) for name in _PACKAGES}
        | {"cuda": torch.version.cuda, "rocm": torch.version.hip},
        "platform": platform.platform(),
        "environment": {
            name: value for name, value in os.environ.items() if name in _VARIABLES or name.startswith("HF_QUANT_EXT_")
        },
    }
    if not as_json:
        print(", ".join(f"{name} {version}" for name, version in report["versions"].items() if version))
        print(report["platform"], *(f"{name}={value}" for name, value in report["environment"].items()), flush=True)
    report["devices"] = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for device in (CPU, *all_accelerators()):
            report["devices"].append(_examine(device))
            if not as_json:
                _print_device(report["devices"][-1])
    report["warnings"] = list(dict.fromkeys(str(warning.message) for warning in caught))
    # The timed layer has binaries of its own, and a wrong one shows as a warning.
    wrong = any(check["wrong"] for device in report["devices"] for check in device["checks"])
    report["ok"] = not (wrong or any(WRONG_NUMBERS in message for message in report["warnings"]))
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        for message in report["warnings"]:
            warnings.warn(message, stacklevel=1)
        print("\ntorch sees no GPU." * (len(report["devices"]) == 1))
        print("No kernel gave wrong numbers." if report["ok"] else "A kernel gave wrong numbers. Please report --json.")
    return report["ok"]
