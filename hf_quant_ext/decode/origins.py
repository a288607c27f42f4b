"""Where code comes from, and which of it a module calls."""

import contextlib
import gc
import sys
import threading
from collections.abc import Iterator
from functools import cache, partial
from types import BuiltinFunctionType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn
from transformers.cache_utils import DynamicLayer

from hf_quant_kernels.faults import NotRecordable

# Code from elsewhere may print, count or read a flag, none of which a recording would repeat.
_KNOWN = {"transformers", "torch", "kernels", "peft", "hf_quant_ext", "hf_quant_kernels"}
# What those call for their own needs. A mock is not among it.
_PLUMBING = {"huggingface_hub", "packaging", *sys.stdlib_module_names} - {"unittest"}
# Whatever these call is their own business.
_CLOSED = ("hf_quant_kernels", "hf_quant_ext.nn.packed", "importlib")
# Each name that is watched costs every step a trip to memory.
_COMPUTE_NOTHING = (
    *("hf_quant_ext.decode", "torch.jit", "torch._jit_internal", "torch.compiler"),
    *("transformers.utils", "transformers.configuration_utils"),
)
_WRAPPERS: Any = (staticmethod, type(cache(print)))
_OPERATORS = [f"__{side}{name}__" for name in ("add", "sub", "mul", "truediv", "pow") for side in ("", "r", "i")]

_following_lock = threading.Lock()

# A namespace, and a name whose meaning there must not change. It may have none.
Binding = tuple[dict[str, Any], str]


def home(function: Any) -> str:
    """The Python module that has the code. A function's `__module__` may be that of one which it wraps."""
    if isinstance(function, MethodType | partial):
        return home(function.func if isinstance(function, partial) else function.__func__)
    if isinstance(function, _WRAPPERS):
        return home(function.__wrapped__)
    if isinstance(function, FunctionType):
        return function.__globals__.get("__name__", "")
    return (function if isinstance(function, BuiltinFunctionType) else type(function)).__module__ or ""


def is_known(function: Any) -> bool:
    return home(function).partition(".")[0] in _KNOWN


def class_dict(kind: type) -> dict[str, Any]:
    """`vars` gives it behind a proxy."""
    return gc.get_referents(vars(kind))[0]


class Callees:
    """Follows a module as it runs, and notes each name by which its code can reach a function."""

    def __init__(self) -> None:
        self._bindings: dict[tuple[int, str], Binding] = {}
        self.names: set[str] = set()  # of all attributes that its code may read
        self._seen: set[Any] = set()
        self._closed: FrameType | None = None
        for name in (*_OPERATORS, "__neg__", "__matmul__", "__getitem__"):
            self._bind(class_dict(Tensor), name)
        self._bind(class_dict(nn.Module), "__call__")
        self._bind(class_dict(DynamicLayer), "update")

    @property
    def bindings(self) -> list[Binding]:
        return list(self._bindings.values())

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        """On this thread. Raises `NotRecordable` before any unknown code runs."""
        with _following_lock:
            collects = gc.isenabled()
            gc.disable()  # the collector would run other objects' finalizers on this thread
            sys.setprofile(self._on_event)
            try:
                yield
            finally:
                sys.setprofile(None)
                if collects:
                    gc.enable()

    def _bind(self, space: dict[str, Any], name: str) -> None:
        self._bindings[id(space), name] = space, name

    def _on_event(self, frame: FrameType, event: str, argument: Any) -> None:
        if self._closed is not None:
            if event == "return" and frame is self._closed:
                self._closed = None
        elif event == "call":
            module = frame.f_globals.get("__name__") or ""
            if module.startswith(_CLOSED):
                self._closed = frame
            elif module.partition(".")[0] in _KNOWN:
                self._add(frame, module)
            elif module.partition(".")[0] not in _PLUMBING and not module.startswith("namedtuple_"):
                raise NotRecordable(f"it runs {module}.{frame.f_code.co_name}, which is not part of transformers")

    def _add(self, frame: FrameType, module: str) -> None:
        code = frame.f_code
        if code in self._seen or module.startswith(_COMPUTE_NOTHING):
            return
        self._seen.add(code)
        self.names.update(code.co_names, (name for name in code.co_consts if type(name) is str))
        for base in type(frame.f_locals.get("self")).__mro__:
            if "self" in frame.f_locals and code.co_name in vars(base):
                self._bind(class_dict(base), code.co_name)
        if module == nn.Module.__module__:  # it only looks for hooks, which are watched themselves
            return
        # `nn.functional.silu` is three names, each looked up in what the one before gave.
        spaces, visited = [frame.f_globals], set()
        for space in spaces:
            for name in (name for name in code.co_names if name in space):
                if isinstance(value := space[name], ModuleType) and value not in visited:
                    visited.add(value)
                    spaces.append(vars(value))
                if isinstance(value, ModuleType) or (callable(value) and not isinstance(value, type)):
                    self._bind(space, name)
        for name in code.co_names:
            if callable(getattr(Tensor, name, None)):  # most are inherited from C, until someone puts one here
                self._bind(class_dict(Tensor), name)
