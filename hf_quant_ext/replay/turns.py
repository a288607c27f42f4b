"""Runs a lineup ahead of the model's own code, which then only collects each module's result in its turn.

Between two modules the matmuls would have pushed Python out of the processor's caches. Running ahead changes nothing
that can be seen: a block's keys count only once it is called, and called just as was foreseen.
"""

import ctypes
import threading
import weakref
from operator import is_
from types import CodeType
from typing import Any, NamedTuple

from torch import Tensor, nn

from hf_quant_kernels.replay.history import History, Pages
from hf_quant_kernels.replay.program import Call, Context, run_all

from .cache import count_tokens, holds_past, past_like
from .callers import model_forwards
from .calls import BlockCall
from .lineup import Lineup, Member

# The pasts that C adds to by itself. A block that runs after all writes its keys to the same places.
_IN_PLACE = (History, Pages)

# Plain tuples, since a token makes one of each for every block.
# What a block must find when it is called: the first block's call and `_others`, and its layer's past and length.
_Foreseen = tuple[BlockCall, tuple[Any, ...], int, History | Pages, int]
# A result that waits for its call: the input, the input's bytes (the model might edit it in place), and the outputs.
_Turn = tuple[Member, Tensor, bytes, list[Tensor], _Foreseen | None]


class _LastRun(NamedTuple):
    """What the next module must be given, if it is to join."""

    lineup: weakref.ref[Lineup]
    members: int  # that have run
    output: weakref.ref[Tensor]
    others: tuple[int, ...]  # their ids
    running: list[CodeType]


class _Progress(threading.local):
    """Where this thread is in a lineup. Once the turns are taken, it keeps no tensor or cache alive."""

    def __init__(self) -> None:
        self.turns: list[_Turn] = []  # the next is last
        self.last: _LastRun | None = None


_progress = _Progress()


def _others(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    """All but the hidden states. Python keeps one object for each keyword in its code."""
    return *args[1:], *kwargs, *kwargs.values()


def _content(tensor: Tensor) -> bytes:
    return ctypes.string_at(tensor.data_ptr(), tensor.nbytes)


def _equals(given: Tensor, foreseen: Tensor, content: bytes) -> bool:
    """A head is given a slice or a copy of the norm's output, which while decoding is the whole of it."""
    is_alike = (given.shape, given.dtype) == (foreseen.shape, foreseen.dtype) and given.is_contiguous()
    return is_alike and _content(given) == content


def trusted_callers(member: Member, contexts: list[Context]) -> list[CodeType]:
    """The model's functions around this call of a block. There are none if it cannot be in a lineup."""
    return model_forwards() if type(contexts[0].past) in _IN_PLACE and member.watch.is_called_plainly() else []


def join_block(member: Member, call: BlockCall, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Lineup | None:
    """The lineup that has just run, if this block goes on from it, and is now its last member."""
    last = _progress.last
    if last is None or last.output() is not args[0] or last.others != tuple(map(id, _others(args, kwargs))):
        return None
    if (lineup := last.lineup()) is None or lineup.signature != call.signature:
        return None
    return lineup if lineup.add(member, last.members) else None


def join_ending(member: Member, hidden: Tensor, output: Tensor) -> None:
    """Adds a norm or a head that has just run by itself, if it went on from a lineup."""
    last = _progress.last
    if last is None or (lineup := last.lineup()) is None or lineup.is_closed:
        return
    if (before := last.output()) is None or not _equals(hidden, before, _content(before)):
        return
    running = model_forwards() if member.watch.is_called_plainly() else []
    if running and running[0] in last.running and lineup.add(member, last.members, running[0]):
        _progress.last = last._replace(members=last.members + 1, output=weakref.ref(output))


def _prepare_block(
    member: Member, call: BlockCall, hidden: Tensor
) -> tuple[Call, list[Tensor], History | Pages] | None:
    contexts: Any = member.recording.contexts(call)
    if type(contexts) is str or type(past := contexts[0].past) not in _IN_PLACE:
        return None
    try:
        return *member.recording.program.prepare((hidden, *call.inputs[1:]), contexts), past
    except ValueError:  # that block will raise it when it is called
        return None


def run(
    lineup: Lineup,
    member: Member,
    call: BlockCall,
    contexts: list[Context],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    running: list[CodeType],
) -> list[Tensor]:
    """Gives the outputs of the lineup's first or newest block. The first leaves a turn for each that follows."""
    leads = lineup.members[:1] == (member,)
    followers, others = lineup.followers(running) if leads else (), _others(args, kwargs)
    first, outputs = member.recording.program.prepare(call.inputs, contexts)
    calls, planned, hidden = [first], [], outputs[0]
    own_past: Any = contexts[0].past
    block: _Foreseen | None
    outline = member.outline if type(own_past) is History else None
    for follower in followers:
        program, layer, block = follower.recording.program, follower.layer, None
        if layer is None:
            prepared, results = program.prepare((hidden,), ())
        elif outline and follower.outline == outline and (history := past_like(call, layer, own_past)) is not None:
            prepared, results = program.prepare_like(first, hidden, history)
            block = call, others, layer, history, history.length
        elif found := _prepare_block(follower, call, hidden):
            prepared, results, past = found
            block = call, others, layer, past, past.length
        else:
            break
        calls.append(prepared)
        planned.append((follower, hidden, results, block))
        hidden = results[0]
    run_all(*calls)
    _progress.turns = [(each, x, _content(x), results, block) for each, x, results, block in reversed(planned)]
    count = 1 + len(planned) if leads else len(lineup.members)
    _progress.last = _LastRun(weakref.ref(lineup), count, weakref.ref(hidden), tuple(map(id, others)), running)
    return outputs


def take(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The module's result, if it has run ahead on just these arguments."""
    if not (turns := _progress.turns):
        return None
    member, hidden, content, outputs, block = turns[-1]
    is_its_turn = member.watch.root is module.__dict__ and args
    if is_its_turn and block is None and _equals(args[0], hidden, content):
        turns.pop()
        return outputs[0]
    if is_its_turn and block is not None and args[0] is hidden and _content(hidden) == content:
        (call, expected, layer, past, length), others = block, _others(args, kwargs)
        if len(others) == len(expected) and all(map(is_, others, expected)) and holds_past(call, layer, past, length):
            turns.pop()
            count_tokens(call, layer, past)
            return member.recording.result(outputs, call)
    _give_up(len(turns))
    return None


def _give_up(unused: int) -> None:
    """The lineup ends here for good, or the work on the rest would be wasted at every token."""
    last, _progress.turns, _progress.last = _progress.last, [], None
    if last is not None and (lineup := last.lineup()) is not None:
        lineup.is_closed = True
        lineup.keep(last.members - unused)
