"""Calibrates SmolLM2-135M on the tests' simulated GPU, and counts what is held where. Needs no GPU.

The simulation counts the bytes of every tensor. The host's are those that no file backs.
"""

import argparse
import hashlib
import sys
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from common import SMALL, header, load, row
from hf_quant_ext import HqqExtConfig
from hf_quant_ext.calibration.solve import blocks
from hf_quant_ext.quantization.memory_plan import MemoryPlan

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import simulated_gpu

RUNS = [(2_000, "highest"), (400, "high")]  # the GPU's memory in MB, and the matmul precision


def calibrate(text: Path, megabytes: int) -> list[Any]:
    folds, needs, proven, needed = [], [], blocks._Block._proven_scales, MemoryPlan.needed
    with (
        mock.patch.object(
            blocks._Block, "_proven_scales", lambda *given: folds.append(len(found := proven(*given))) or found
        ),
        mock.patch.object(MemoryPlan, "needed", lambda *given: needs.append(needed(*given)) or needs[-1]),
        simulated_gpu.devices(memory=megabytes * 10**6) as simulation,
    ):
        model = load(SMALL, HqqExtConfig(calibration_data=text, effort="fast", backend="reference"), device_map="auto")
        host, gpu = (simulation.peak[simulation.device(name)] / 1e6 for name in ("cpu", "cuda"))
        digest = hashlib.sha256()
        for tensor in model.state_dict().values():
            digest.update(tensor.cpu().view(torch.uint8).numpy().tobytes())
    return [sum(folds), host, gpu, model.get_memory_footprint() / 1e6, max(needs) / 1e6, digest.hexdigest()[:8]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    text = parser.parse_args().text
    print(f"The float model takes {load(SMALL).get_memory_footprint() / 1e6:.0f} MB.")
    header("GPU, MB", "precision", "folds", "host's peak", "GPU's peak", "finished model", "room planned", "checksum")
    for megabytes, precision in RUNS:
        torch.set_float32_matmul_precision(precision)
        row(megabytes, precision, *calibrate(text, megabytes))


if __name__ == "__main__":
    main()
