"""Keeps one block's recordings, and decides at each step whether one may stand in for it."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.modules import module as module_hooks
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.utils import output_capturing

from hf_quant_kernels.replay.program import Past

from ..utils import compat
from .cache import count_token, past_of
from .calls import BlockCall, Signature
from .recording import Recording, as_result, record
from .watch import Watch

# With more sequences the matmuls take nearly all the time, and torch shares the rest among threads.
_MOST_SEQUENCES = 32
_MOST_RECORDINGS = 8
# A recording costs about this many steps, so a block that keeps changing earns one that often.
_STEPS_A_RECORDING = 32
_collector = getattr(output_capturing, compat.OUTPUT_COLLECTOR)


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


def _is_collecting() -> bool:
    """Whether transformers' hooks are gathering outputs, as for `output_router_logits`."""
    return bool(_collector.get())


class Replayer:
    def __init__(self) -> None:
        self.outcome: str | None = None  # of the last step: "" if it was replayed, or else why not
        self._credit = _MOST_RECORDINGS * _STEPS_A_RECORDING
        self.forget()

    def forget(self) -> None:
        self._known: tuple[Watch | None, dict[Signature, Recording | str]] = None, {}

    def _look_up(self, block: GradientCheckpointingLayer, signature: Signature) -> Recording | str:
        self._credit = min(self._credit + 1, _MOST_RECORDINGS * _STEPS_A_RECORDING)
        watch, recordings = self._known
        if watch is not None and not watch.holds(block):
            self._known = watch, recordings = None, {}
        if watch is None or (found := recordings.get(signature)) is None:
            if self._credit < _STEPS_A_RECORDING:
                return "its modules or arguments keep changing"
            self._credit -= _STEPS_A_RECORDING
            watch = watch or Watch(block)
            found = watch.obstacle or record(block, block.plain_class, signature, watch)
            self._known = watch, dict([*recordings.items(), (signature, found)][-_MOST_RECORDINGS:])
        return "outputs are being collected from inside it" if watch.captures and _is_collecting() else found

    def _prepare(self, block: GradientCheckpointingLayer, call: BlockCall) -> tuple[Recording, Past] | str:
        if isinstance(found := self._look_up(block, call.signature), str):
            return found
        if not found.program.takes(call.mask):
            return "its mask is of another kind"
        past = past_of(call.cache, found.layer, found.program.heads)
        return "its cache is of another kind" if past is None else (found, past)

    @torch.compiler.disable  # around a graph break, torch would try to compile this
    def step(self, block: GradientCheckpointingLayer, call: BlockCall | str) -> Any:
        """The block's result, or None if it must run as written."""
        try:
            prepared = call if isinstance(call, str) else self._prepare(block, call)
        except Exception as error:  # nothing has been computed yet, so the block can still run
            prepared = f"replay does not fit this transformers or torch ({error!r})"
        if isinstance(prepared, str) or isinstance(call, str):
            self.outcome = str(prepared)
            return None
        (found, past), self.outcome = prepared, ""
        outputs = found.program.run(call.inputs, call.mask, past)
        count_token(call.cache, found.layer, past)
        return as_result(found.places, outputs)
