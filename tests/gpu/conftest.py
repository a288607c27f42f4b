import contextlib

import pytest
import torch

import simulated_gpu

REAL = torch.cuda.device_count()


@pytest.fixture
def gpus():
    """`with gpus(2):` has two GPUs: real ones if this machine has any, and otherwise simulated ones."""

    def enter(count=1):
        if 0 < REAL < count:
            pytest.skip(f"needs {count} GPUs")
        return contextlib.nullcontext() if REAL else simulated_gpu.devices("cuda", count)

    return enter


@pytest.fixture
def simulated():
    """For tests that need a GPU of a certain size or make, or that count what it did."""
    if REAL:
        pytest.skip("needs the simulated GPU, which runs where there is no real one")
    return simulated_gpu.devices
