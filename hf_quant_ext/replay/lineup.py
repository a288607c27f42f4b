"""Runs neighbouring blocks in one call of C, ahead of the model's own loop, which then only collects their results.

Between two blocks the matmuls would have pushed Python out of the processor's caches. Running ahead changes nothing
that can be seen: a block's keys count only once it is called, and called just as was foreseen.
"""

import ctypes
import sys
import threading
import weakref
from dataclasses import dataclass
from operator import is_
from typing import Any, NamedTuple

from torch import Tensor, nn

from hf_quant_kernels.replay.history import History, Pages
from hf_quant_kernels.replay.program import Call, Context, run_all

from .cache import count_tokens, holds_past
from .calls import BlockCall, Signature
from .recording import Recording
from .watch import Facts, Watch

# The modules whose code lies between a model's loop and a replayed block.
_WRAPPERS = (
    "hf_quant_ext.replay",
    "torch.nn.modules",
    "torch._dynamo",
    "transformers.modeling_layers",
    "transformers.utils",
)
# The pasts that C adds to by itself. A block that runs after all writes its keys to the same places.
_IN_PLACE = (History, Pages)


@dataclass(frozen=True, eq=False)
class Member:
    watch: Watch
    recording: Recording
    lineups: "set[weakref.ref[Lineup]]"  # all that its block is in


class Lineup:
    """Blocks that each get the output of the one before, and otherwise the same arguments."""

    def __init__(self, first: Member, signature: Signature) -> None:
        self.signature = signature
        self.is_closed = False  # the model once did something else after the last of them
        self._hold((first,))

    def _hold(self, members: tuple[Member, ...]) -> None:
        self._state: tuple[tuple[Member, ...], Facts | None] = members, None  # one value, as threads share it
        if members:
            members[-1].lineups.add(weakref.ref(self))

    @property
    def members(self) -> tuple[Member, ...]:
        return self._state[0]

    def add(self, member: Member, place: int) -> bool:
        members = self.members
        layers = [other.recording.sources[0].layer for other in members]
        if self.is_closed or len(members) != place or member.recording.sources[0].layer in layers:
            return False
        self._hold((*members, member))
        return True

    def keep(self, count: int) -> None:
        self._hold(self.members[:count])

    def followers(self) -> tuple[Member, ...]:
        """All but the first, if nothing in them has changed."""
        members, facts = self._state
        if len(members) < 2:
            return ()
        if facts is None and (facts := Facts.of_all([member.watch for member in members[1:]])):
            self._state = members, facts
        if facts is None or not facts.hold():
            self.keep(1)
            return ()
        return members[1:]


class _Turn(NamedTuple):
    """A block's result, which waits for its call."""

    member: Member
    hidden: Tensor
    content: bytes  # of `hidden`, which the model might edit in place
    past: History | Pages
    length: int
    outputs: list[Tensor]


class _LastRun(NamedTuple):
    """What the next block must be given, if it is to join."""

    lineup: weakref.ref[Lineup]
    blocks: int  # of its members that have run
    output: weakref.ref[Tensor]
    others: tuple[int, ...]  # their ids


class _Progress(threading.local):
    """Where this thread is in a lineup. Once the turns are taken, it keeps no tensor or cache alive."""

    def __init__(self) -> None:
        self.turns: list[_Turn] = []  # the next is last
        self.shared: tuple[BlockCall, tuple[Any, ...]] | None = None  # the first block's call, and its `_others`
        self.last: _LastRun | None = None


_progress = _Progress()


def _others(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    """All but the hidden states. Python keeps one object for each keyword in its code."""
    return *args[1:], *kwargs, *kwargs.values()


def _content(tensor: Tensor) -> bytes:
    return ctypes.string_at(tensor.data_ptr(), tensor.nbytes)


def _is_called_by_a_model() -> bool:
    """Anyone else's loop might change a later block's weights in place, which no watch sees."""
    frame: Any = sys._getframe()
    while frame and (module := frame.f_globals.get("__name__") or "").startswith(_WRAPPERS):
        frame = frame.f_back
    return module.startswith("transformers.models.")


def may_line_up(member: Member, contexts: list[Context]) -> bool:
    return type(contexts[0].past) in _IN_PLACE and member.watch.is_called_plainly() and _is_called_by_a_model()


def joins_last(member: Member, call: BlockCall, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Lineup | None:
    """The lineup that has just run, if this block goes on from it, and is now its last member."""
    last = _progress.last
    if last is None or last.output() is not args[0] or last.others != tuple(map(id, _others(args, kwargs))):
        return None
    if (lineup := last.lineup()) is None or lineup.signature != call.signature:
        return None
    return lineup if lineup.add(member, last.blocks) else None


def run(
    lineup: Lineup,
    followers: tuple[Member, ...],
    recording: Recording,
    call: BlockCall,
    contexts: list[Context],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> list[Tensor]:
    """Gives one block's outputs, and leaves a turn for each of those that follow it."""
    first, outputs = recording.program.prepare(call.inputs, contexts)
    calls: list[Call] = [first]
    planned, hidden, rest = [], outputs[0], call.inputs[1:]
    for member in followers:
        found: Any = member.recording.contexts(call)
        if type(found) is str or type(past := found[0].past) not in _IN_PLACE:
            break
        try:
            prepared, results = member.recording.program.prepare((hidden, *rest), found)
        except ValueError:  # that block will raise it when it is called
            break
        calls.append(prepared)
        planned.append((member, hidden, past, results))
        hidden = results[0]
    run_all(*calls)
    others = _others(args, kwargs)
    _progress.turns = [_Turn(m, x, _content(x), past, past.length, out) for m, x, past, out in reversed(planned)]
    _progress.shared = (call, others) if planned else None
    count = len(lineup.members) - len(followers) + len(planned)
    _progress.last = _LastRun(weakref.ref(lineup), count, weakref.ref(hidden), tuple(map(id, others)))
    return outputs


def take_turn(block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The block's result, if it has run ahead on just these arguments."""
    progress = _progress
    if (shared := progress.shared) is None:
        return None
    (call, expected), turns, others = shared, progress.turns, _others(args, kwargs)
    member, hidden, content, past, length, outputs = turns[-1]
    layer = member.recording.sources[0].layer
    if not (
        member.watch.root is block.__dict__
        and args
        and args[0] is hidden
        and len(others) == len(expected)
        and all(map(is_, others, expected))
        and _content(hidden) == content
        and holds_past(call, layer, past, length)
    ):
        _give_up(len(turns))
        return None
    if len(turns) == 1:
        progress.shared = None
    turns.pop()
    count_tokens(call, layer, past)
    return member.recording.result(outputs, call)


def _give_up(unused: int) -> None:
    """The lineup ends here for good, or the work on the rest would be wasted at every token."""
    last, _progress.turns, _progress.shared, _progress.last = _progress.last, [], None, None
    if last is not None and (lineup := last.lineup()) is not None:
        lineup.is_closed = True
        lineup.keep(last.blocks - unused)
