"""Captures CUDA graphs, and leaves the stream, the allocator and the random numbers as they were if that fails."""

import contextlib
import gc
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

_one_at_a_time = threading.Lock()


class Captured(NamedTuple):
    graph: Any
    outputs: list[Tensor]

    def replay(self) -> list[Tensor]:
        """The next replay of any graph in its pool may overwrite them."""
        self.graph.replay()
        return self.outputs


@contextlib.contextmanager
def _without_the_collector() -> Iterator[None]:
    """It might free another graph, which would end the capture."""
    collects = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collects:
            gc.enable()


@contextlib.contextmanager
def _on_a_spare_generator(device: torch.device) -> Iterator[None]:
    """torch bars other threads from the generator that a capture begins on, and for good if the capture fails."""
    generator = torch.cuda.default_generators[device.index]
    own = generator.graphsafe_get_state()
    generator.graphsafe_set_state(generator.clone_state())
    try:
        yield
    finally:
        generator.graphsafe_set_state(own)


class GraphPool:
    """Graphs that share their memory, and so never run at once."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._last_stream: Any = None
        self._capturing_stream: Any = None
        self._handle: Any = None
        self._last_graph: Any = None  # torch forgets a pool when its last graph goes

    @contextlib.contextmanager
    def in_turn(self) -> Iterator[None]:
        """Work that is queued inside comes after all earlier such work, whichever stream that was on."""
        with torch.cuda.device(self._device):
            stream = torch.cuda.current_stream()
            if self._last_stream is not None and stream != self._last_stream:
                stream.wait_stream(self._last_stream)
            self._last_stream = stream
            yield

    # What torch allocates for a graph in inference mode, it could not write to outside it.
    @torch.inference_mode(False)
    @torch.no_grad()
    def capture(self, work: Callable[[], list[Tensor]]) -> Captured:
        """`work` has run once, on the current device."""
        if self._handle is None:
            self._handle, self._capturing_stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
        graph = torch.cuda.CUDAGraph()
        with _one_at_a_time, _without_the_collector(), torch.cuda.stream(self._capturing_stream):
            try:
                with _on_a_spare_generator(self._device):
                    graph.capture_begin(self._handle, capture_error_mode="thread_local")
                outputs = work()
                graph.capture_end()
            except BaseException:
                self._abandon(graph)
                raise
        self._last_graph = graph
        return Captured(graph, outputs)

    def _abandon(self, graph: Any) -> None:
        """Where CUDA has ended a capture, torch's `capture_end` raises before it has told the allocator."""
        with contextlib.suppress(RuntimeError):
            graph.capture_end()
        with contextlib.suppress(RuntimeError):
            torch._C._cuda_endAllocateToPool(self._device.index, self._handle)
            torch._C._cuda_releasePool(self._device.index, self._handle)
        self._handle = self._last_graph = None
