"""Keeps one block's recordings, and decides at each step whether one may stand in for it."""

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.modules import module as module_hooks
from transformers.utils import output_capturing

from hf_quant_kernels.replay.program import Context

from ..utils import compat
from . import turns
from .cache import count_tokens, is_empty
from .calls import MASK, BlockCall, Signature, names_of, take_apart
from .lineup import Lineup, Member
from .recording import Recording
from .tracing import record
from .watch import Watch

# With more tokens in all, the matmuls take nearly all the time, and torch shares the rest among threads.
_MOST_ROWS = 32
_MOST_RECORDINGS = 40
# A recording costs about this many steps, so a block that keeps changing earns one that often, after its first few.
_STEPS_A_RECORDING, _FIRST_RECORDINGS = 32, 8
# Several tokens at once may be the end of a prompt, whose length never comes again. So they must come this often first.
_SIGHTINGS = 16
_collector = getattr(output_capturing, compat.OUTPUT_COLLECTOR)

REPLAYED = "were replayed in C"


def is_plain_decoding(hidden: Any) -> bool:
    return (
        type(hidden) is Tensor
        and hidden.is_cpu
        and len(shape := hidden.shape) == 3
        and 0 < shape[0] * shape[1] <= _MOST_ROWS
        and not (torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"))
        and not (module_hooks._global_forward_hooks or module_hooks._global_forward_pre_hooks)
    )


def _is_collecting() -> bool:
    """Whether transformers' hooks are gathering outputs, as for `output_router_logits`."""
    return bool(_collector.get())


class _Ready(NamedTuple):
    member: Member
    call: BlockCall
    contexts: list[Context]


class Replayer:
    def __init__(self) -> None:
        self.outcome: str | None = None  # of the last step, as the end of a sentence about blocks
        self._credit = _FIRST_RECORDINGS * _STEPS_A_RECORDING
        self._lineups: set[weakref.ref[Lineup]] = set()  # not a WeakSet, which fails while Python shuts down
        self.forget()

    def forget(self) -> None:
        self._known: tuple[Watch | None, dict[Signature, Member | str]] = None, {}
        self._sightings: dict[Signature, int] = {}
        self._leads: dict[Signature, Lineup] = {}
        while self._lineups:
            if (joined := self._lineups.pop()()) is not None:
                joined.keep(0)

    def _look_up(self, block: Any, signature: Signature) -> Member | str:
        self._credit = min(self._credit + 1, _FIRST_RECORDINGS * _STEPS_A_RECORDING)
        watch, recordings = self._known
        if watch is not None and not watch.holds(block):
            self.forget()
            watch, recordings = None, {}
        if watch is None or (found := recordings.get(signature)) is None:
            if self._credit < _STEPS_A_RECORDING:
                return "its modules or arguments keep changing"
            self._credit -= _STEPS_A_RECORDING
            watch = watch or Watch(block)
            made = watch.obstacle or record(block, block.plain_class, signature, watch)
            found = Member(watch, made, self._lineups) if isinstance(made, Recording) else made
            self._known = watch, dict([*recordings.items(), (signature, found)][-_MOST_RECORDINGS:])
        return "outputs are being collected from inside it" if watch.captures and _is_collecting() else found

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
        if isinstance(member := self._look_up(block, call.signature), str):
            return member
        contexts = member.recording.contexts(call)
        return contexts if isinstance(contexts, str) else _Ready(member, call, contexts)

    @torch.compiler.disable  # around a graph break, torch would try to compile this
    def step(self, block: Any, names: Sequence[str], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The block's result, or None if it must run as written. `names` are those of its positional arguments."""
        if (result := turns.take(block, args, kwargs)) is not None:
            self.outcome = REPLAYED
            return result
        try:
            tokens = (args[0] if args else kwargs[names[0]]).shape[1]
            ready = self._prepare(block, take_apart(names, args, kwargs), tokens)
        except Exception as error:  # nothing has been computed yet, so the block can still run
            ready = f"replay does not fit this transformers or torch ({error!r})"
        if not isinstance(ready, _Ready):
            self.outcome = f"ran in Python, which is slower. For each, {ready}" if ready else self.outcome
            return None
        recording, call = ready.member.recording, ready.call
        if delegate := recording.delegate:
            self.outcome = f"{REPLAYED}, all but their {delegate.name}. For each, {delegate.reason}"
            return recording.result(delegate.run(block, recording.program, call), call)
        self.outcome, outputs = REPLAYED, self._run(ready, args, kwargs)
        count_tokens(call, recording.sources[0].layer, ready.contexts[0].past)
        return recording.result(outputs, call)

    def _run(self, ready: _Ready, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
        member, call, contexts = ready
        if not args or _is_collecting() or not (running := turns.trusted_callers(member, contexts)):
            return member.recording.program.run(call.inputs, contexts)
        if (own := turns.join_block(member, call, args, kwargs)) is None:
            own = self._leads.get(call.signature)
            if own is None or own.members[:1] != (member,):
                own = self._leads[call.signature] = Lineup(member, call.signature)
        return turns.run(own, member, call, contexts, args, kwargs, running)
