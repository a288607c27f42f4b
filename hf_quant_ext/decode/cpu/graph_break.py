"""Where C cannot do a block's attention, the module that takes the cache runs as written, and C does all the rest."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn

from hf_quant_kernels.faults import NotRecordable
from hf_quant_kernels.replay.program import Place, Program
from hf_quant_kernels.replay.recorder import Recorder

from ..arguments import PLAIN_TYPES
from ..proxies import TensorProxy
from .calls import BlockCall
from .proxies import place_among

# Finds one of the module's arguments, from the block's call and the program's working memory.
_Finder = Callable[[BlockCall, Tensor], Any]


class GraphBreak(NamedTuple):
    name: str
    args: list[_Finder]
    kwargs: dict[str, _Finder]
    result: Place
    reason: str = ""  # why C cannot do it

    def run(self, block: nn.Module, program: Program, call: BlockCall) -> list[Tensor]:
        def between(memory: Tensor) -> tuple[()]:
            args = [find(call, memory) for find in self.args]
            result = getattr(block, self.name)(*args, **{key: find(call, memory) for key, find in self.kwargs.items()})
            self.result.within(memory).copy_(result[0] if type(result) is tuple else result)
            return ()

        return program.run_around(call.inputs, between)


def noting_results(replica: nn.Module) -> dict[str, Any]:
    """Fills up with what each of the block's children returns."""
    results: dict[str, Any] = {}
    for name, child in replica.named_children():
        child.register_forward_hook(functools.partial(lambda name, _, __, out: results.update({name: out}), name))
    return results


class GraphBreaker:
    """Stands in for whichever child of a block's replica is given the cache. `results` are from a run as written."""

    def __init__(self, replica: nn.Module, recorder: Recorder, call: BlockCall, results: dict[str, Any]) -> None:
        self._recorder, self._call, self._results, self._unknown = recorder, call, results, TensorProxy.make()
        self.graph_break: GraphBreak | None = None
        for name, child in replica.named_children():
            child.forward = functools.partial(self._forward, name, child.forward)

    def _forward(self, name: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if place_among(self._call.cache, [*args, *kwargs.values()]) is None:
            return forward(*args, **kwargs)
        written = self._results[name]
        first, *rest = written if type(written) is tuple else (written,)
        write = self._recorder.assembler
        with self._recorder.paused():
            write.pause()
            out = write.new(first.new_zeros(first.shape))
            write.will_change(out)  # so that no later layer joins a step from before the module ran
            named = {key: self._finder(value) for key, value in kwargs.items()}
            self.graph_break = GraphBreak(name, list(map(self._finder, args)), named, write.place(out))
        return (out, *[self._unknown] * len(rest)) if type(written) is tuple else out

    def _finder(self, value: Any) -> _Finder:
        if value is self._call.cache:
            return lambda call, _: call.cache
        for field in ("inputs", "unread", "masks"):
            if (at := place_among(value, getattr(self._call, field))) is not None:
                return functools.partial(lambda field, at, call, _: getattr(call, field)[at], field, at)
        if type(value) is Tensor:
            place = self._recorder.assembler.place(value)
            return lambda _, memory: place.within(memory)
        if type(value) is tuple:
            parts = list(map(self._finder, value))
            return lambda call, memory: tuple([find(call, memory) for find in parts])
        if type(value) in PLAIN_TYPES:
            return lambda *_: value
        raise NotRecordable(f"it hands on a {type(value).__name__}")
