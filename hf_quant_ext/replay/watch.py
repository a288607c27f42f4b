"""What a recording of a block rests on, and whether that still holds."""

from array import array
from collections.abc import Iterator
from itertools import chain
from operator import attrgetter
from types import FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from hf_quant_kernels.cpu import native

from ..nn import packed_modules
from ..utils import compat
from .origins import Binding, class_dict, home, is_known

_OWN_STATE = ("_parameters", "_buffers", "_modules")
_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
_SHAPE_AND_DTYPE, _BYTES = attrgetter("shape", "dtype"), attrgetter("nbytes")
_STANDARD = {*vars(nn.Module()), compat.CHECKPOINTING}


def _name(function: Any) -> str:
    return getattr(function, "__qualname__", f"a {type(function).__name__}")


def _contents(container: Any) -> tuple[Any, ...]:
    """As `unchanged` in csrc/module.c reads them."""
    if isinstance(container, tuple):
        space, name = container
        return (space[name], ...) if name in space else (...,)
    return *(chain.from_iterable(dict.items(container)) if isinstance(container, dict) else container), ...


class Snapshot:
    """Tells whether dicts, lists and single names in a dict still hold the very same objects."""

    def __init__(self, containers: list[Any]) -> None:
        distinct = {(id(c[0]), c[1]) if isinstance(c, tuple) else id(c): c for c in containers}
        self._containers = tuple(distinct.values())
        self._contents = tuple(chain.from_iterable(map(_contents, self._containers)))  # so that no id is used again
        self._ids = array("Q", map(id, self._contents)).tobytes()

    def holds(self) -> bool:
        return native.extension.unchanged(self._containers, self._ids)


class Facts:
    """The contents of containers, the classes of modules, and the layouts of tensors, as they are now."""

    def __init__(self, containers: list[Any], modules: list[nn.Module], packed: list[Tensor], floats: list[Tensor]):
        self._containers, self._modules, self._packed, self._floats = containers, modules, packed, floats
        self._snapshot, self._classes = Snapshot(containers), list(map(type, modules))
        self._recorded_layouts = self._layouts()

    def _layouts(self) -> list[Any]:
        """Assigning to `.data` can change any of these and keep the rest. A packed layer itself checks no more."""
        return [
            *map(Tensor.data_ptr, self._packed),
            *map(_BYTES, self._packed),
            *map(Tensor.data_ptr, self._floats),
            *map(Tensor.stride, self._floats),
            *map(_SHAPE_AND_DTYPE, self._floats),
        ]

    def hold(self) -> bool:
        return (
            self._snapshot.holds()
            and list(map(type, self._modules)) == self._classes
            and self._layouts() == self._recorded_layouts
        )

    @classmethod
    def of_all(cls, watches: list["Watch"]) -> "Facts | None":
        """What blocks share is checked once. It also covers their own hooks. None if a watch no longer holds."""
        parts = [watch.facts for watch in watches]
        hooks = [watch.root[name] for watch in watches for name in _HOOKS]
        together = cls(
            [*hooks, *(each for watch in watches for each in (*watch.facts._containers, *watch.bindings))],
            [module for part in parts for module in part._modules],
            [tensor for part in parts for tensor in part._packed],
            [tensor for part in parts for tensor in part._floats],
        )
        return together if all(watch.is_unchanged() and watch.is_called_plainly() for watch in watches) else None


def _is_capturing_hook(hook: Any) -> bool:
    return is_known(hook) and _name(hook).rpartition(".")[2] == "output_capturing_hook"


class Watch:
    """Covers a block's modules: their attributes, hooks, tensors, configs, classes and the functions that they name."""

    def __init__(self, block: nn.Module) -> None:
        self.obstacle: str | None = None  # why the block cannot be recorded
        self.captures = False  # transformers has put its hooks for `output_*` inside the block
        self.tensors: list[Tensor] = []
        self.root = vars(block)  # a shallow copy of the block has another
        self._containers: list[Any] = []
        inner = [module for module in block.modules() if module is not block]
        for name, module in block.named_modules():
            self._add_module(name, module)
        for kind in {type(block), *map(type, inner)}:
            self._add_class(kind)
        if not all(
            type(t) in (Tensor, nn.Parameter) and t.is_cpu and (t.data_ptr() or not t.numel()) for t in self.tensors
        ):
            self.obstacle, self.tensors = "its tensors are not plain ones in the CPU's memory", []
        self._containers.append((vars(F), "scaled_dot_product_attention"))
        if F.scaled_dot_product_attention is not torch._C._nn.scaled_dot_product_attention:
            self.obstacle = "torch's scaled_dot_product_attention was replaced"
        packed_ids = {id(t) for _, layer in packed_modules(block) for t in layer.packed.tensors().values()}
        packed = [tensor for tensor in self.tensors if id(tensor) in packed_ids]
        floats = [tensor for tensor in self.tensors if id(tensor) not in packed_ids]
        self.facts, self._called = Facts(self._containers, inner, packed, floats), Snapshot([])
        self.bindings: list[Binding] = []

    def cover(self, bindings: list[Binding]) -> None:
        """Also watch the functions that a run of the block has called."""
        whole = set(map(id, self._containers))
        self.bindings = [*self.bindings, *(binding for binding in bindings if id(binding[0]) not in whole)]
        self._called = Snapshot(self.bindings)

    def is_unchanged(self) -> bool:
        return self.facts.hold() and self._called.holds()

    def holds(self, block: nn.Module) -> bool:
        return self.root is block.__dict__ and self.is_unchanged()

    def is_called_plainly(self) -> bool:
        """Whether nothing runs around the block's forward that could change anything."""
        root = self.root
        hooks = (*root["_forward_hooks"].values(), *root["_forward_pre_hooks"].values())
        return "forward" not in root and root.get("_compiled_call_impl") is None and all(map(_is_capturing_hook, hooks))

    def _add_module(self, name: str, module: nn.Module) -> None:
        state = vars(module)
        self._containers += [state, *(state[part] for part in _OWN_STATE)]
        own = {key: value for key, value in state.items() if key not in _STANDARD}
        for value in (own | module._parameters | module._buffers).values():
            if isinstance(value, Tensor):
                self.tensors.append(value)
            elif isinstance(value, dict | list):
                self._containers.append(value)
            elif isinstance(value, PreTrainedConfig):
                self._containers += [vars(value), *(part for part in vars(value).values() if isinstance(part, dict))]
            elif callable(value) and not isinstance(value, type) and not is_known(value):
                self.obstacle = f"{name or 'it'} holds {_name(value)}, which is not part of transformers"
        if compat.OFFLOAD_HOOK in state:
            self.obstacle = "accelerate moves its tensors"
        elif name:  # the block's own hooks run around the recording
            self._containers += [state[part] for part in _HOOKS]
            hooks = [hook for part in _HOOKS for hook in state[part].values()]
            theirs = list(filter(_is_capturing_hook, hooks))
            self.captures |= bool(theirs)
            if len(theirs) < len(hooks) or "forward" in state or module._compiled_call_impl is not None:
                self.obstacle = f"{name} has a hook, or a forward of its own"

    def _add_class(self, kind: type) -> None:
        self._containers += [
            class_dict(base) for base in kind.__mro__ if "forward" in vars(base) and base is not nn.Module
        ]
        for function in _reached(kind):
            if not is_known(function):
                self.obstacle = f"{kind.__name__} runs {_name(function)}, which is not part of transformers"
            elif _is_model_code(function):
                self._containers += [(function.__globals__, name) for name in _globals_named(function)]
                if (interface := function.__globals__.get("ALL_ATTENTION_FUNCTIONS")) is not None:
                    self._containers += [getattr(interface, name) for name in compat.REGISTRIES]
                    if interface["sdpa"] is not sdpa_attention_forward:
                        self.obstacle = "the sdpa attention function was replaced"


def _globals_named(function: FunctionType) -> list[str]:
    return [name for name in function.__code__.co_names if name in function.__globals__]


def _is_model_code(function: Any) -> bool:
    return isinstance(function, FunctionType) and home(function).startswith("transformers.models.")


def _reached(kind: Any) -> Iterator[Any]:
    """A class's forward, and what that names among the class's methods and, for a model, in its own file."""
    waiting, seen = [kind.forward], set()
    own = [vars(base) for base in kind.__mro__ if base not in nn.Module.__mro__]
    while waiting:
        function = waiting.pop()
        if callable(function) and not isinstance(function, type) and id(function) not in seen:
            seen.add(id(function))
            yield function
            if isinstance(function, FunctionType):
                spaces = [*own, function.__globals__] if _is_model_code(function) else own
                waiting += [space.get(name) for space in spaces for name in function.__code__.co_names]
            waiting.append(getattr(function, "__wrapped__", None))
