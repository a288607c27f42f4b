"""Gives a module a subclass of the same name, whose `forward` tries a recording first."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

import hf_quant_kernels as kernels

from ..nn.linear import change_class


class Replayed:
    """Each mixin names a `replayer_class`, whose `step` gives None if the module must run as written."""

    _replayer = None  # as in a model that is built from this class

    def _apply(self: Any, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        if self._replayer is not None:
            self._replayer.forget()  # it would keep the old tensors in memory
        return super()._apply(fn, recurse)  # type: ignore[misc]

    def __reduce_ex__(self: Any, protocol: Any) -> Any:
        return _new_module, type(self).__bases__, self.__getstate__() | {"_replayer": None}

    def __setstate__(self: Any, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[misc]
        self._replayer = self.replayer_class()


def _new_module(mixin: Any, plain: Any) -> nn.Module:
    return object.__new__(_subclass(mixin, plain))


@functools.cache
def positional_names(plain: Any) -> tuple[str, ...]:
    parameters = list(inspect.signature(plain.forward).parameters.values())[1:]
    return tuple(p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD)


@functools.cache
def _subclass(mixin: Any, plain: Any) -> type[nn.Module]:
    names = positional_names(plain)

    @functools.wraps(plain.forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = None
        # A tracer would not see a replay, so a compiled graph holds the module's own operations.
        if not kernels.is_recorded() and self._replayer is not None:
            result = self._replayer.step(self, names, args, kwargs)
        return plain.forward(self, *args, **kwargs) if result is None else result

    members = {"forward": forward, "plain_class": plain, "__module__": plain.__module__, "__doc__": plain.__doc__}
    return type(plain.__name__, (mixin, plain), members | {"__qualname__": plain.__qualname__})


def plain_class(module: nn.Module) -> Any:
    return getattr(type(module), "plain_class", type(module))


def mix_in(module: Any, mixin: Any) -> None:
    if not isinstance(module, Replayed):
        kind = _subclass(mixin, type(module))  # type: ignore[arg-type]
        change_class(module, kind)
    if module._replayer is None:
        module._replayer = mixin.replayer_class()


def take_out(module: nn.Module) -> None:
    if (replayer := vars(module).pop("_replayer", None)) is not None:
        replayer.forget()
    change_class(module, plain_class(module))
