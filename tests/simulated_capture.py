"""CUDA's streams and graphs, for the simulated GPU.

A capture refuses what CUDA's does, and changes no tensor. A replay repeats the captured operations and launches on the
same storage, without the Python between them.
"""

import contextlib
import threading
import types
from unittest import mock

import torch
from torch import Tensor

_HOST_READS = {
    *("item", "tolist", "numpy", "__array__", "__bool__", "__float__", "__int__", "__index__", "__repr__"),
    *("nonzero", "unique", "bincount", "masked_select", "equal", "allclose"),
}
_UNSAFE_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape, torch.Tag.cudagraph_unsafe}
_INDEXING = ("__getitem__", "__setitem__", "index.Tensor", "index_put.default", "index_put_.default")


class _Thread(threading.local):
    graph = None  # that is being captured
    stream = None
    device = 0


class Stream:
    def __init__(self, cuda):
        self._cuda, self.device, self.waited_for = cuda, cuda.thread.device, []

    def wait_stream(self, other):
        self.waited_for.append(other)

    def synchronize(self):
        self._cuda.refuse("synchronizing")


def _is_in_place(func, name):
    if hasattr(func, "_schema"):
        return func._schema.is_mutable
    return name.endswith("_") and (not name.endswith("__") or name.startswith(("__i", "__setitem")))


class Graph:
    def __init__(self, cuda):
        self._cuda, self._work, self.names, self.is_spoiled = cuda, [], [], False

    def capture_begin(self, pool=None, capture_error_mode="global"):
        if self._cuda.current_stream() is self._cuda.default_stream:
            raise RuntimeError("CUDA graphs must be captured on a non-default stream")
        if self._cuda.capturing:
            raise RuntimeError("another capture is under way")
        self._cuda.capturing.append(self)
        self._cuda.thread.graph, self._generator = self, self._cuda.generator.state
        self._generator.is_capturing = True

    def capture_end(self):
        if self._cuda.thread.graph is not self:
            raise RuntimeError("no capture is under way")
        self._cuda.thread.graph = None
        self._cuda.capturing.clear()
        if self.is_spoiled:  # and like torch, it leaves the generator unusable
            raise RuntimeError("operation failed due to a previous error during capture")
        self._generator.is_capturing = False
        self._cuda.captures.append(self.names)

    def add(self, name, work):
        self.names.append(name)
        self._work.append(work)

    def replay(self):
        self._cuda.replays += 1
        with torch._C.DisableTorchFunction(), torch.inference_mode():
            for work in self._work:
                work()

    def __del__(self):
        if self._cuda.thread.graph is not None:
            self._cuda.thread.graph.is_spoiled = True


class _Generator:
    def __init__(self):
        self.state = self.clone_state()

    def clone_state(self):
        return types.SimpleNamespace(is_capturing=False)

    def graphsafe_get_state(self):
        return self.state

    def graphsafe_set_state(self, state):
        self.state = state


class Cuda:
    """`captures` has the names of what each graph launches, and `replays` counts all their replays."""

    def __init__(self):
        self.thread, self.generator = _Thread(), _Generator()
        self.default_stream = Stream(self)
        self.capturing, self.captures, self.replays = [], [], 0

    def current_stream(self, device=None):
        return self.thread.stream or self.default_stream

    @contextlib.contextmanager
    def stream(self, stream):
        before, self.thread.stream = self.thread.stream, stream
        try:
            yield
        finally:
            self.thread.stream = before

    @contextlib.contextmanager
    def device(self, device):
        before, self.thread.device = self.thread.device, getattr(device, "index", device) or 0
        try:
            yield
        finally:
            self.thread.device = before

    def graph_on(self, device):
        """Work on another device than the capturing stream's just runs, and is left out of the graph."""
        return self.thread.graph if self.current_stream().device == device.index else None

    def refuse(self, what):
        if self.thread.graph is not None:
            self.thread.graph.is_spoiled = True
            raise RuntimeError(f"{what} is not permitted when a stream is capturing")

    def operate(self, device, func, name, args, kwargs, tensors_in, is_on_the_host):
        """One of torch's operations on a device."""
        if name == "multinomial" and self.generator.state.is_capturing and self.thread.graph is None:
            raise RuntimeError("Offset increment outside graph capture encountered unexpectedly")
        if (graph := self.graph_on(device)) is None:
            return func(*args, **kwargs)
        if name in _INDEXING:
            if any(index.dtype == torch.bool or is_on_the_host(index) for index in tensors_in(args[1])):
                self.refuse("an index that is a mask, or on the host,")
            if name.startswith("__") and list in map(type, args[1] if type(args[1]) is tuple else args[1:2]):
                self.refuse("an index that is a list")
        elif name in _HOST_READS or name in ("tensor", "as_tensor") or _UNSAFE_TAGS & {*getattr(func, "tags", ())}:
            self.refuse(name)
        if _is_in_place(func, name):
            graph.add(name, lambda: func(*args, **kwargs))
            return args[0]
        self.thread.graph = None  # a custom operation's launches are part of it
        try:
            result = func(*args, **kwargs)
        finally:
            self.thread.graph = graph
        given = {tensor.untyped_storage() for tensor in tensors_in([*args, *kwargs.values()])}
        made = [tensor for tensor in tensors_in(result) if tensor.untyped_storage() not in given]
        for tensor in made:
            tensor.fill_(torch.nan if tensor.is_floating_point() else 0)  # nothing is computed until a replay
        if made and "empty" not in name:
            graph.add(name, lambda: list(map(Tensor.copy_, made, tensors_in(func(*args, **kwargs)))))
        return result

    def patches(self):
        def nothing(*_):
            return None

        return [
            mock.patch.multiple(
                torch.cuda,
                CUDAGraph=lambda: Graph(self),
                Stream=lambda *_: Stream(self),
                stream=self.stream,
                device=self.device,
                current_stream=self.current_stream,
                graph_pool_handle=object,
                default_generators=(self.generator,) * 8,
                is_current_stream_capturing=lambda: self.thread.graph is not None,
                synchronize=lambda *_: self.refuse("synchronizing"),
            ),
            mock.patch.multiple(torch._C, create=True, _cuda_endAllocateToPool=nothing, _cuda_releasePool=nothing),
        ]
