import contextlib
import types

import pytest
import torch

import simulated_gpu
import tiny
from hf_quant_ext.decode.cuda import CudaBackend
from hf_quant_ext.decode.step import DecodeStep
from hf_quant_kernels.graph.capture import GraphPool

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


@pytest.fixture(scope="module")
def gpu():
    """One GPU for a module's tests, so that each kernel is checked once. It gives the simulation, if it is one."""
    with contextlib.nullcontext() if REAL else simulated_gpu.devices() as simulation:
        yield simulation


@pytest.fixture
def counts(monkeypatch):
    """Counts captures, and the tokens whose results came from a graph. The very first token is captured."""
    counts = types.SimpleNamespace(captures=0, replays=0)
    capture, step = GraphPool.capture, DecodeStep.step

    def counted_capture(*given):
        captured = capture(*given)
        counts.captures += 1
        return captured

    def counted_step(self, *given):
        result = step(self, *given)
        counts.replays += result is not None and "CUDA graph" in self.note
        return result

    monkeypatch.setattr(GraphPool, "capture", counted_capture)
    monkeypatch.setattr(DecodeStep, "step", counted_step)
    monkeypatch.setattr(CudaBackend, "warmup_steps", 0)
    with torch.no_grad():
        yield counts


@pytest.fixture
def graphs(gpu, counts):
    return counts


@pytest.fixture(autouse=True)
def _short_calibration(monkeypatch):
    """The built-in text takes long on a simulated device, so here only the tests that give a tokenizer read it."""
    monkeypatch.setattr(tiny, "source", tiny.without_tokenizer)
