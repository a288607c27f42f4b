"""Keeps one module's recordings, and decides at each step whether one may stand in for it."""

import threading
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hf_quant_kernels.replay.program import Context

from ..arguments import global_unsupported_reason, is_collecting
from ..guards import Guards
from .calls import MASK, BlockCall, Signature, names_of, take_apart
from .kv_buffers import count_tokens, is_empty
from .recording import Recording
from .tracing import record

# With more tokens in all, the matmuls take nearly all the time, and torch shares the rest among threads.
_MOST_ROWS = 32
_MOST_RECORDINGS = 40
# After its first few, a module is recorded at most once in this many steps, which is about what a recording costs.
_STEPS_A_RECORDING, _FIRST_RECORDINGS = 32, 8
# Several tokens at once may be the end of a prompt, whose length never comes again. So they must come this often first.
_SIGHTINGS = 16

REPLAYED = "were replayed in C"


def is_plain_decoding(hidden: Any) -> bool:
    return (
        type(hidden) is Tensor
        and hidden.is_cpu
        and len(shape := hidden.shape) == 3
        and 0 < shape[0] * shape[1] <= _MOST_ROWS
        and global_unsupported_reason("cpu") is None
    )


class _LastReplay(threading.local):
    """What the last module on this thread gave, if it was replayed."""

    _output: weakref.ref[Tensor] | None = None

    @property
    def output(self) -> Tensor | None:
        return None if self._output is None else self._output()

    def note(self, result: Any) -> None:
        self._output = None if result is None else weakref.ref(result if type(result) is Tensor else result[0])


last_replay = _LastReplay()


class Replayer:
    def __init__(self) -> None:
        self._credit = _FIRST_RECORDINGS * _STEPS_A_RECORDING
        self.forget()

    def forget(self) -> None:
        self._known: tuple[Guards | None, dict[Signature, Recording | str]] = None, {}

    @property
    def guards(self) -> Guards | None:
        return self._known[0]

    def look_up(self, module: Any, signature: Signature) -> Recording | str:
        """It records the module if it must. A string says why there is no recording."""
        self._credit = min(self._credit + 1, _FIRST_RECORDINGS * _STEPS_A_RECORDING)
        guards, recordings = self._known
        if guards is not None and not (guards.root is vars(module) and guards.hold()):
            self.forget()
            guards, recordings = None, {}
        if guards is None or (found := recordings.get(signature)) is None:
            if self._credit < _STEPS_A_RECORDING:
                return "its modules or arguments keep changing"
            self._credit -= _STEPS_A_RECORDING
            guards = guards or Guards(module, torch.device("cpu"), self.forget)
            found = guards.unsupported_reason or record(module, signature, guards)
            self._known = guards, dict([*recordings.items(), (signature, found)][-_MOST_RECORDINGS:])
        return "outputs are being collected from inside it" if guards.captures and is_collecting() else found


class _Ready(NamedTuple):
    recording: Recording
    call: BlockCall
    contexts: list[Context]


class BlockReplayer(Replayer):
    outcome: str | None = None  # of the last step, as the end of a sentence about blocks

    def forget(self) -> None:
        super().forget()
        self._sightings: dict[Signature, int] = {}

    def _has_come_often(self, call: BlockCall) -> bool:
        """For several tokens. Without a mask they are a whole prompt, as they are with an empty cache."""
        if "attention_mask" not in names_of(call.signature, MASK) or is_empty(call):
            return False
        if len(self._sightings) > _MOST_RECORDINGS * _SIGHTINGS:
            self._sightings.clear()
        count = self._sightings[call.signature] = self._sightings.get(call.signature, 0) + 1
        return count > _SIGHTINGS

    def _prepare(self, block: Any, call: BlockCall | str, tokens: int) -> _Ready | str | None:
        """A string says why the block must run as written. None means that this is no step of decoding."""
        if isinstance(call, str):
            return call if tokens == 1 else None
        if tokens > 1 and not self._has_come_often(call):
            return None
        if isinstance(recording := self.look_up(block, call.signature), str):
            return recording
        contexts = recording.contexts(call)
        return contexts if isinstance(contexts, str) else _Ready(recording, call, contexts)

    @torch.compiler.disable  # around a graph break, torch would try to compile this
    def step(self, block: Any, names: Sequence[str], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The block's result, or None if it must run as written. `names` are those of its positional arguments."""
        hidden = args[0] if args else kwargs.get(names[0])
        result = self._replay(block, hidden, names, args, kwargs) if is_plain_decoding(hidden) else None
        last_replay.note(result)
        return result

    def _replay(self, block: Any, hidden: Any, *arguments: Any) -> Any:
        try:
            ready = self._prepare(block, take_apart(*arguments), hidden.shape[1])
        except Exception as error:  # nothing has been computed yet, so the block can still run
            ready = f"replay does not fit this transformers or torch ({error!r})"
        if not isinstance(ready, _Ready):
            self.outcome = f"ran in Python, which is slower. For each, {ready}" if ready else self.outcome
            return None
        recording, call, contexts = ready
        if gap := recording.graph_break:
            self.outcome = f"{REPLAYED}, all but their {gap.name}. For each, {gap.reason}"
            return recording.result(gap.run(block, recording.program, call), call)
        self.outcome, outputs = REPLAYED, recording.program.run(call.inputs, contexts)
        count_tokens(call, recording.sources[0].layer, contexts[0].past)
        return recording.result(outputs, call)
