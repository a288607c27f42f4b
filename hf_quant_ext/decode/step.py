"""Decides for each token whether a recording of the whole model's step may stand in for its `forward`."""

import threading
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import nn

from hf_quant_kernels.faults import NotRecordable

from ..utils.messages import warn
from . import checking, kv_cache
from .arguments import ModelCall, Unfit, is_collecting, take_apart
from .cpu.chain import CpuBackend
from .cuda import CudaBackend
from .guards import Guards
from .tracing import Recording

# One for each batch size. Graphs share their memory, so past this many all go at once.
_MOST_RECORDINGS = 8
_MOST_COUNTED = 256
# A model that has changed this often must stay as it is for some steps before it is recorded again.
_FREE_CHANGES, _STEPS_AFTER_A_CHANGE = 8, 32
# A router whose best scores tie may make one comparison fail, but hardly several.
_TRIES = 3


class Backend(Protocol):
    warmup_steps: int  # with one signature, before it is worth a recording
    is_asynchronous: bool

    def record(self, model: nn.Module, call: ModelCall, guards: Guards) -> Recording: ...

    def note(self, reason: str | None) -> str | None:
        """For `summary`. The `reason` says why the last token was not replayed."""


_BACKENDS: dict[str, Any] = {"cuda": CudaBackend, "cpu": CpuBackend}


@dataclass
class _Entry:
    recording: Recording
    tries: int = _TRIES  # comparisons that it may still fail; 0 once it has passed one


class _State:
    """All that rests on the model as it is now."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.clear()

    def clear(self) -> None:
        self.backend: Backend = _BACKENDS[self.device.type](self.device)
        self.guards: Guards | None = None
        self.entries: dict[Any, _Entry | str] = {}  # a string says why there is no recording
        self.sightings: Counter[Any] = Counter()


class DecodeStep:
    def __init__(self) -> None:
        self.note: str | None = None
        self._lock = threading.Lock()
        self._state: _State | None = None
        self._changes = 0
        self._next_length = -1
        self._has_warned = False

    def forget(self) -> None:
        self._state = None

    def has_a_graph(self) -> bool:
        """Whether the next tokens will probably run on the GPU while the host goes on."""
        if (state := self._state) is None or state.guards is None or not state.backend.is_asynchronous:
            return False
        return any(type(entry) is _Entry for entry in list(state.entries.values())) and state.guards.hold()

    @torch.compiler.disable  # around a graph break, torch would try to compile this
    def step(self, model: nn.Module, names: Sequence[str], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The model's result, or None if it must run as written. `names` are those of its positional arguments."""
        # A recording has one set of buffers, so a second thread runs the model as written.
        if (call := take_apart(names, args, kwargs)) is None or not self._lock.acquire(blocking=False):
            return None
        try:
            state = self._state_on(call.device)
            result = call.reason if isinstance(call, Unfit) else self._replay(model, call, state)
            self.note = state.backend.note(result if type(result) is str else None)
            return None if type(result) is str else result
        finally:
            self._lock.release()

    def _state_on(self, device: torch.device) -> _State:
        if (state := self._state) is None or state.device != device:
            state = self._state = _State(device)
        return state

    def _has_changed(self, model: nn.Module, state: _State) -> bool:
        if state.guards is None or (state.guards.root is vars(model) and state.guards.hold()):
            return False
        self._changes += 1
        state.clear()
        return True

    def _replay(self, model: nn.Module, call: ModelCall, state: _State) -> Any:
        """A string says why the model must run as written. The cache is then as it was."""
        if isinstance(length := kv_cache.length_of(call.cache), str):
            return length
        if call.mask is not None and call.mask.shape != (call.rows, length + 1):
            return "its mask is of another length than its cache"
        if is_collecting():
            return "outputs are being collected from inside it"
        is_same_text, self._next_length = length == self._next_length, length + 1
        entry = state.entries.get(call.signature)
        # Within a text, a GPU's step starts first, and the guards are checked while it runs. A refusal can wait too.
        checks_later = is_same_text and type(entry) is _Entry and state.backend.is_asynchronous
        if not checks_later and not (is_same_text and type(entry) is str):
            self._has_changed(model, state)
            entry = state.entries.get(call.signature)
        if not isinstance(entry := entry or self._record_if_due(model, call, state), _Entry):
            return entry
        recording = entry.recording
        wanted = [(attention.layer, attention.heads) for attention in recording.attentions]
        if isinstance(pasts := kv_cache.buffers_of(call.cache, wanted, length), str):
            return pasts
        if not entry.tries:
            outputs = recording.run(call, pasts, length)
            if checks_later and self._has_changed(model, state):
                return "the model has changed"
            result = recording.result.of(outputs, call.cache)
        elif type(result := self._first_run(model, call, state, entry, pasts, length)) is str:
            return result
        for layer, _ in wanted:
            kv_cache.count_tokens(call.cache.layers[layer], 1)
        return result

    def _record_if_due(self, model: nn.Module, call: ModelCall, state: _State) -> _Entry | str:
        if len(state.sightings) > _MOST_COUNTED:
            state.sightings.clear()
        state.sightings[call.signature] += 1
        patience = max(state.backend.warmup_steps, _STEPS_AFTER_A_CHANGE if self._changes > _FREE_CHANGES else 0)
        if state.sightings[call.signature] <= patience:
            return f"the first {patience} tokens at each batch size run eagerly"
        if len(state.entries) >= _MOST_RECORDINGS:
            self._changes += _MOST_RECORDINGS + 1  # its arguments may never come again
            state.clear()
        entry: _Entry | str
        try:
            state.guards = guards = state.guards or Guards(model, call.device, self.forget)
            entry = guards.unsupported_reason or _Entry(state.backend.record(model, call, guards))
        except NotRecordable as reason:
            entry = str(reason)
        except Exception as error:  # if the model itself is at fault, its own forward will say so
            entry = f"tracing it failed ({type(error).__name__}: {error})"
        state.entries[call.signature] = entry
        return entry

    def _first_run(
        self, model: nn.Module, call: ModelCall, state: _State, entry: _Entry, pasts: list[Any], length: int
    ) -> Any:
        """No recording is trusted before it has given what the model gives."""
        try:
            result = entry.recording.result.of(entry.recording.run(call, pasts, length), call.cache)
            if checking.agrees(model, call, entry.recording, result, pasts):
                entry.tries = 0
                return result
            reason, entry.tries = "its recording gave other results", entry.tries - 1
        except Exception as error:  # compilers and drivers raise all kinds
            reason, entry.tries = f"recording it failed ({type(error).__name__}: {error})", 0
        if not entry.tries:
            # Freeing a graph may free cuBLAS's workspace, which the others share.
            state.entries = {key: old for key, old in state.entries.items() if type(old) is str}
            state.entries[call.signature] = reason
            if not self._has_warned:
                self._has_warned = True
                warn(f"{type(model).__name__} decodes more slowly than it could, since {reason}.")
        return reason
