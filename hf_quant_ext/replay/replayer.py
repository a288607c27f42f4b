"""Keeps one block's recordings, and decides at each step whether one may stand in for it."""

import weakref
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules import module as module_hooks
from transformers.utils.output_capturing import _active_collector

from .cache import count_token, past_of
from .calls import Call, Signature
from .recording import Recording, as_result, record
from .watch import Watch

# With more sequences the matmuls take nearly all the time, and torch shares the rest among threads.
_MOST_SEQUENCES = 32
_MOST_RECORDINGS = 8
# A recording costs about this many steps, so a block that keeps changing earns one that often.
_STEPS_A_RECORDING = 32
# By key. A compiled graph may serve several models, so it is told each block by a tensor among its inputs.
BLOCKS: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def is_plain_decoding(hidden: Any) -> bool:
    return (
        type(hidden) is Tensor
        and hidden.is_cpu
        and len(shape := hidden.shape) == 3
        and shape[1] == 1
        and 0 < shape[0] <= _MOST_SEQUENCES
        and not (torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"))
        and not (module_hooks._global_forward_hooks or module_hooks._global_forward_pre_hooks)
    )


def is_collecting() -> bool:
    """Whether transformers' hooks are gathering outputs, as for `output_router_logits`."""
    return bool(_active_collector.get())


class Replayer:
    def __init__(self, block: Any) -> None:
        BLOCKS[id(block)], self.key = block, torch.tensor(id(block), device="cpu")
        self.cache_owner = next((name for name, child in block.named_children() if hasattr(child, "layer_idx")), None)
        self.outcome: str | None = None  # of the last step: "" if it was replayed, or else why not
        self._credit = _MOST_RECORDINGS * _STEPS_A_RECORDING
        self.forget()

    def forget(self) -> None:
        self._known: tuple[Watch | None, dict[Signature, Recording | str]] = None, {}

    def find(self, block: Any, signature: Signature, mask: Tensor | None = None) -> Recording | None:
        found = self._look_up(block, signature)
        if isinstance(found, str) or not found.program.takes(mask):
            self.outcome = found if isinstance(found, str) else "its mask is of another kind"
            return None
        self.outcome = ""
        return found

    def _look_up(self, block: Any, signature: Signature) -> Recording | str:
        self._credit = min(self._credit + 1, _MOST_RECORDINGS * _STEPS_A_RECORDING)
        watch, recordings = self._known
        if watch is not None and not watch.holds(block):
            self._known = watch, recordings = None, {}
        if watch is None or (found := recordings.get(signature)) is None:
            if self._credit < _STEPS_A_RECORDING:
                return "its modules or arguments keep changing"
            self._credit -= _STEPS_A_RECORDING
            watch = watch or Watch(block)
            found = watch.obstacle or record(block, block.plain_class, signature, watch.tensors)
            self._known = watch, dict([*recordings.items(), (signature, found)][-_MOST_RECORDINGS:])
        return "outputs are being collected from inside it" if watch.captures and is_collecting() else found

    @torch.compiler.disable  # around a graph break, torch would try to compile this
    def step(self, block: Any, call: Call | str) -> Any:
        """The block's result, or None if it must run as written."""
        if isinstance(call, str):
            self.outcome = call
        elif (found := self.find(block, call.signature, call.mask)) is not None:
            if (past := past_of(call.cache, found.layer, found.program.heads)) is not None:
                outputs = found.program.run(call.inputs, call.mask, past)
                count_token(call.cache, found.layer)
                return as_result(found.places, outputs)
            self.outcome = "its cache is of another kind"
        return None
