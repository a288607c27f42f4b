"""Gives a model's blocks a forward that replays a recording where it can."""

import functools
import inspect
import os
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as module_hooks
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.utils.output_capturing import _active_collector

import hf_quant_kernels as kernels
from hf_quant_kernels.cpu import native
from hf_quant_kernels.cpu.program import History

from ..nn import packed_modules
from ..nn.linear import change_class
from .cache import count_token, past_of
from .calls import Call, Signature, take_apart
from .recording import Recording, record
from .watch import Watch

_SWITCH = "HF_QUANT_EXT_REPLAY"
_CACHE_NAMES = {"cache", "past_key_values", "layer_past"}
# With more sequences the matmuls take nearly all the time, and torch shares the rest among threads.
_MOST_SEQUENCES = 32
_MOST_RECORDINGS = 8
# A recording costs about this many steps, so a block that keeps changing earns one that often.
_STEPS_A_RECORDING = 32


class _Replayer:
    """One block's recordings."""

    def __init__(self) -> None:
        self.watch: Watch | None = None
        self.recordings: dict[Signature, Recording | str] = {}
        self.outcome: str | None = None  # of the last step: "" if it was replayed, or else why not
        self._credit = _MOST_RECORDINGS * _STEPS_A_RECORDING

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _Replayer, ()

    def forget(self) -> None:
        self.watch, self.recordings = None, {}

    def find(self, block: Any, signature: Signature) -> Recording | str:
        self._credit = min(self._credit + 1, _MOST_RECORDINGS * _STEPS_A_RECORDING)
        watch, recordings = self.watch, self.recordings
        if watch is None or not watch.holds(block):
            watch, recordings = None, {}
        if watch is None or signature not in recordings:
            if self._credit < _STEPS_A_RECORDING:
                return "its modules or arguments keep changing"
            self._credit -= _STEPS_A_RECORDING
            watch, recordings = watch or Watch(block), dict(list(recordings.items())[1 - _MOST_RECORDINGS :])
            recordings[signature] = watch.obstacle or record(block, block.plain_class, signature, watch.tensors)
            self.recordings, self.watch = recordings, watch
        if watch.captures and _active_collector.get():
            return "outputs are being collected from inside it"
        return recordings[signature]

    def step(self, block: Any, call: Call | str) -> Any:
        """The block's result, or None if it must run as written."""
        found = call if isinstance(call, str) else self.find(block, call.signature)
        if isinstance(found, str) or isinstance(call, str):
            self.outcome = str(found)
            return None
        program = found.program
        past = past_of(call.cache, found.layer, program.heads) if program.takes(call.mask) else None
        if past is None:
            self.outcome = "its mask or cache is of another kind"
            return None
        outputs, self.outcome = program.run(call.inputs, call.mask, past), ""
        if type(past) is History:
            count_token(call.cache, found.layer)
        return found.result(outputs)


def _is_plain_decoding(hidden: Any) -> bool:
    return (
        type(hidden) is Tensor
        and hidden.is_cpu
        and hidden.dim() == 3
        and hidden.shape[1] == 1
        and 0 < hidden.shape[0] <= _MOST_SEQUENCES
        and not (torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"))
        and not (module_hooks._global_forward_hooks or module_hooks._global_forward_pre_hooks)
    )


class Replayed:
    """Mixed into a block's class, which keeps its name."""

    plain_class: Any
    _replayer: _Replayer

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        self._replayer.forget()  # it would keep the old tensors in memory
        return super()._apply(fn, recurse)  # type: ignore[misc]

    def __del__(self) -> None:
        vars(self).pop("_replayer", None)  # it refers back to the attributes, which would then wait for the collector

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _new_block, (self.plain_class,), self.__getstate__() | {"_replayer": _Replayer()}


def _new_block(plain: Any) -> nn.Module:
    return object.__new__(_replayed_class(plain))


@functools.cache
def _replayed_class(plain: Any) -> type[nn.Module]:
    parameters = list(inspect.signature(plain.forward).parameters.values())[1:]
    names = tuple(p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD)

    @functools.wraps(plain.forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not kernels.is_recorded() and _is_plain_decoding(args[0] if args else kwargs.get(names[0])):
            if (result := self._replayer.step(self, take_apart(names, args, kwargs))) is not None:
                return result
        return plain.forward(self, *args, **kwargs)

    members = {"forward": forward, "plain_class": plain, "__module__": plain.__module__}
    return type(plain.__name__, (Replayed, plain), members)


def _blocks(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if isinstance(module, Replayed)]


def install(model: nn.Module) -> None:
    """On the blocks that take a cache, and have packed layers on the CPU."""
    if (wanted := os.environ.get(_SWITCH) or "1") not in ("0", "1"):
        raise ValueError(f"{_SWITCH} must be 0 or 1, not {wanted!r}")
    for block in model.modules() if wanted == "1" and native.extension else ():
        if (
            isinstance(block, GradientCheckpointingLayer)
            and not isinstance(block, Replayed)
            and _CACHE_NAMES & inspect.signature(type(block).forward).parameters.keys()
            and any(layer.packed.codes.is_cpu for _, layer in packed_modules(block))
        ):
            block._replayer = _Replayer()
            change_class(block, _replayed_class(type(block)))


def remove(model: nn.Module) -> None:
    for block in _blocks(model):
        del block._replayer
        change_class(block, block.plain_class)


def notes(model: nn.Module) -> list[str]:
    """How the last token was decoded, if one was."""
    outcomes = Counter(block._replayer.outcome for block in _blocks(model))
    return [
        f"For the last token, {count} of {outcomes.total()} blocks "
        + (f"ran in Python, which is slower. For each, {reason}." if reason else "were replayed in C.")
        for reason, count in outcomes.items()
        if reason is not None
    ]
