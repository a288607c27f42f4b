"""Replays what follows a model's last block: the final norm, and the head."""

import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..model.structure import output_head
from ..nn.linear import QuantLinear
from . import turns
from .calls import FLOATS
from .replayer import Replayer

# torch's float16 matmul is left to it, since our conversion of those is slow on Arm.
_FLOAT_HEAD_DTYPES = (torch.bfloat16, torch.float32)


class _Last(threading.local):
    output: weakref.ref[Tensor] | None = None


_last = _Last()


def note(result: Any) -> None:
    """Takes what each replay on this thread gives, and None where a module runs as written."""
    _last.output = None if result is None else weakref.ref(result if type(result) is Tensor else result[0])


def modules_of(model: Any, blocks: Sequence[nn.Module]) -> Iterator[nn.Module]:
    """The norm that is registered next after each list of these blocks, and the head."""
    for parent in model.modules():
        children = list(parent.children())
        for at, child in enumerate(children):
            if isinstance(child, nn.ModuleList) and len(child) and child[-1] in blocks:
                yield from [other for other in children[at:] if "Norm" in type(other).__name__][:1]
    head = output_head(model)
    if blocks and head is not None and type(head) in (nn.Linear, QuantLinear) and next(head.parameters()).is_cpu:
        yield head


def _is_due(module: nn.Module, hidden: Tensor) -> bool:
    """Only within a step whose blocks were replayed. So a prompt's result never depends on what ran before it."""
    before = _last.output and _last.output()
    if isinstance(module, nn.Linear):  # which is given a slice
        return before is not None and (hidden.dtype in _FLOAT_HEAD_DTYPES or isinstance(module, QuantLinear))
    return before is hidden


class EndingReplayer(Replayer):
    """For a module that takes one tensor and gives one."""

    @torch.compiler.disable
    def step(self, block: nn.Module, names: Sequence[str], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if len(args) != 1 or kwargs or not _is_due(block, hidden := args[0]):
            return None
        if (result := turns.take(block, args, kwargs)) is not None:
            return result
        member = self._look_up(block, (1, ((names[0], FLOATS, (hidden.shape, hidden.dtype)),)))
        if isinstance(member, str):
            return None
        (output,) = member.recording.program.run((hidden.contiguous(),), ())
        turns.join_ending(member, hidden, output)
        return output
