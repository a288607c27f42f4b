"""Gives a model's blocks a forward that replays a recording where it can."""

import functools
import inspect
from collections import Counter
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

import hf_quant_kernels as kernels
from hf_quant_kernels.cpu import native

from ..nn import packed_modules
from ..nn.linear import change_class
from . import ending
from .replayer import Replayer, is_plain_decoding

_CACHE_NAMES = {"cache", "past_key_values", "layer_past"}


class Replayed:
    """Mixed into the class of a block, a final norm or a head, which keeps its name."""

    plain_class: Any
    _replayer: Replayer

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        self._replayer.forget()  # it would keep the old tensors in memory
        return super()._apply(fn, recurse)  # type: ignore[misc]

    def __del__(self) -> None:
        # The recordings refer back to the block's attributes, whose tensors would then wait for the collector.
        if (replayer := vars(self).get("_replayer")) is not None:
            replayer.forget()

    def __reduce_ex__(self: Any, protocol: Any) -> Any:
        return _new_block, (self.plain_class,), self.__getstate__() | {"_replayer": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[misc]
        self._replayer = _replayer_for(self)


def _replayer_for(module: Any) -> Replayer:
    return Replayer() if isinstance(module, GradientCheckpointingLayer) else ending.EndingReplayer()


def _new_block(plain: Any) -> nn.Module:
    return object.__new__(_replayed_class(plain))


@functools.cache
def _replayed_class(plain: Any) -> type[nn.Module]:
    parameters = list(inspect.signature(plain.forward).parameters.values())[1:]
    names = tuple(p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD)

    @functools.wraps(plain.forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = None
        # A tracer would not see the C call, so a compiled graph holds the block's own operations.
        if not kernels.is_recorded():
            if is_plain_decoding(args[0] if args else kwargs.get(names[0])):
                result = self._replayer.step(self, names, args, kwargs)
            ending.note(result)
        return plain.forward(self, *args, **kwargs) if result is None else result

    members = {"forward": forward, "plain_class": plain, "__module__": plain.__module__}
    return type(plain.__name__, (Replayed, plain), members)


def _replayed_modules(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if isinstance(module, Replayed)]


def _mix_in(module: Any) -> None:
    plain: Any = type(module)
    kind, module._replayer = _replayed_class(plain), _replayer_for(module)
    change_class(module, kind)


def install(model: nn.Module) -> None:
    """On the blocks that take a cache, and have packed layers on the CPU, and on what follows them."""
    if native.extension is None:
        return
    for block in model.modules():
        if (
            isinstance(block, GradientCheckpointingLayer)
            and not isinstance(block, Replayed)
            and _CACHE_NAMES & inspect.signature(type(block).forward).parameters.keys()
            and any(layer.packed.codes.is_cpu for _, layer in packed_modules(block))
        ):
            _mix_in(block)
    for module in list(ending.modules_of(model, _replayed_modules(model))):
        if not isinstance(module, Replayed):
            _mix_in(module)


def remove(model: nn.Module) -> None:
    for module in _replayed_modules(model):
        vars(module).pop("_replayer").forget()
        change_class(module, module.plain_class)


def notes(model: nn.Module) -> list[str]:
    blocks = [block for block in _replayed_modules(model) if isinstance(block, GradientCheckpointingLayer)]
    outcomes = Counter(block._replayer.outcome for block in blocks)
    return [
        f"For the last token, {count} of {outcomes.total()} blocks {outcome}."
        for outcome, count in outcomes.items()
        if outcome is not None
    ]
