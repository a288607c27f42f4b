"""Times a call on any device."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

_ROUNDS = 5


def eager_seconds(run: Callable[[], Any], device: torch.device) -> float:
    """The median of a few rounds after one to warm up, with the Python that launches the work."""
    times = []
    for _ in range(1 + _ROUNDS):
        start = time.perf_counter()
        run()
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def seconds(run: Callable[[], Any], device: torch.device) -> float:
    """On CUDA and ROCm it is timed under a graph, so that launches from Python do not count."""
    if device.type != "cuda":
        return eager_seconds(run, device)
    with torch.cuda.device(device):
        run()  # compiles and checks, which a capture cannot
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            run()
        # Enough replays that the wait for the device at their end does not count.
        count = max(1, min(100, int(2e-3 / eager_seconds(graph.replay, device))))

        def replays() -> None:
            for _ in range(count):
                graph.replay()

        return eager_seconds(replays, device) / count
