"""What a recording rests on, and whether that still holds."""

import weakref
from array import array
from collections.abc import Callable, Collection, Iterator
from itertools import chain
from operator import attrgetter
from types import FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from hf_quant_kernels.cpu import native

from ..nn import experts, packed_modules
from ..utils import compat
from .origins import Binding, class_dict, home, is_known

_OWN_STATE = ("_parameters", "_buffers", "_modules")
_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
# What could take the place of a module's `forward`.
_OVERRIDES = ("forward", "_compiled_call_impl", compat.OFFLOAD_HOOK)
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


def _ids(containers: tuple[Any, ...]) -> bytes:
    return array("Q", map(id, chain.from_iterable(map(_contents, containers)))).tobytes()


class Snapshot:
    """Tells whether dicts, lists and single names in a dict still hold the very same objects.

    It keeps those alive, so that no id is used again, except for modules.
    """

    def __init__(self, containers: list[Any]) -> None:
        distinct = {(id(c[0]), c[1]) if isinstance(c, tuple) else id(c): c for c in containers}
        self._containers = tuple(distinct.values())
        self._kept = [x for container in self._containers for x in _contents(container) if not isinstance(x, nn.Module)]
        self._ids = _ids(self._containers)

    @classmethod
    def of_attributes(cls, module: nn.Module) -> "Snapshot":
        return cls([part for each in module.modules() for part in (vars(each), each._parameters, each._buffers)])

    def holds(self) -> bool:
        if native.extension is None:
            return _ids(self._containers) == self._ids
        return native.extension.unchanged(self._containers, self._ids)


def _is_capturing_hook(hook: Any) -> bool:
    return is_known(hook) and _name(hook).rpartition(".")[2] == "output_capturing_hook"


class Guards:
    """Covers the modules of a model or a block: their attributes, hooks, tensors, configs, classes and functions."""

    def __init__(self, root: nn.Module, device: torch.device, on_freed: Callable[[], None]) -> None:
        """`on_freed` is called when one of the modules goes, since a recording would keep its tensors in memory."""
        self.unsupported_reason: str | None = None  # why there can be no recording
        self.captures = False  # transformers has put its hooks for `output_*` inside it
        self.tensors: list[Tensor] = []
        self.root = vars(root)  # a shallow copy of the module has another
        self.bindings: list[Binding] = []
        self._containers: list[Any] = []
        self._models: list[tuple[dict[str, Any], set[str]]] = []  # with the names of their attributes and methods
        self._children = [module._modules for module in root.modules() if module._modules]
        self._freed = freed = []  # type: ignore[var-annotated]

        def note_freed(_: Any) -> None:
            freed.append(True)
            on_freed()

        self._modules = [weakref.ref(module, note_freed) for module in root.modules()]
        for name, module in root.named_modules():
            self._add_module(name, module)
        for kind in set(map(type, root.modules())):
            self._add_class(kind)
        if not all(_is_plain_on(tensor, device) for tensor in self.tensors):
            self.unsupported_reason, self.tensors = (
                self.unsupported_reason or f"its tensors are not all plain ones on {device}",
                [],
            )
        self._containers.append((vars(F), "scaled_dot_product_attention"))
        if F.scaled_dot_product_attention is not torch._C._nn.scaled_dot_product_attention:
            self.unsupported_reason = "torch's scaled_dot_product_attention was replaced"
        packed_ids = {id(t) for _, layer in packed_modules(root) for t in layer.packed.tensors().values()}
        self._packed = [tensor for tensor in self.tensors if id(tensor) in packed_ids]
        self._floats = [tensor for tensor in self.tensors if id(tensor) not in packed_ids]
        self._snapshot, self._called, self._first_layouts = Snapshot(self._containers), Snapshot([]), self._layouts()

    def cover(self, bindings: list[Binding], names: Collection[str] = ()) -> None:
        """Also guard the functions that a run has called, and a model's attributes of the `names` that its code has."""
        whole = set(map(id, self._containers))
        attributes = [(state, name) for state, known in self._models for name in known.intersection(names)]
        self.bindings = [*self.bindings, *attributes, *(binding for binding in bindings if id(binding[0]) not in whole)]
        self._called = Snapshot(self.bindings)

    def hold(self) -> bool:
        is_same = not self._freed and self._snapshot.holds() and self._called.holds()
        return is_same and self._layouts() == self._first_layouts

    def _layouts(self) -> list[Any]:
        """Assigning to `__class__` or `.data` changes these, and no container. A packed layer itself checks no more."""
        return [
            *map(type, chain.from_iterable(map(dict.values, self._children))),
            *map(Tensor.data_ptr, self._packed),
            *map(_BYTES, self._packed),
            *map(Tensor.data_ptr, self._floats),
            *map(Tensor.stride, self._floats),
            *map(_SHAPE_AND_DTYPE, self._floats),
        ]

    def _add_module(self, name: str, module: nn.Module) -> None:
        state = vars(module)
        self._containers += [state[part] for part in _OWN_STATE]
        own = {key: value for key, value in state.items() if key not in _STANDARD}
        if isinstance(module, PreTrainedModel):
            # `generate` and PEFT set attributes of these in each call, so `cover` takes only those that a step reads.
            self._models.append((state, set(dir(module)) - _STANDARD))
            self._containers += [(state, key) for key in ("config", "training", *_OWN_STATE, *_HOOKS, *_OVERRIDES)]
            own = {key: value for key, value in own.items() if key == "config" or (name and key == "forward")}
        else:
            self._containers.append(state)
        # Past a kernel from the Hub, a recording follows the class's own code. Some experts have a `forward` of ours.
        if compat.HUB_KERNEL in state or ("forward" in own and home(own["forward"]) == experts.__name__):
            del own["forward"]
        for value in (own | module._parameters | module._buffers).values():
            if isinstance(value, Tensor):
                self.tensors.append(value)
            elif isinstance(value, dict | list):
                self._containers.append(value)
            elif isinstance(value, PreTrainedConfig):
                self._containers += [vars(value), *(x for x in vars(value).values() if isinstance(x, dict | list))]
            elif callable(value) and not isinstance(value, type) and not is_known(value):
                self.unsupported_reason = f"{name or 'it'} holds {_name(value)}, which is not part of transformers"
        if compat.OFFLOAD_HOOK in state:
            self.unsupported_reason = "accelerate moves its tensors"
        elif name:  # the root's own hooks run around the recording
            self._containers += [state[part] for part in _HOOKS]
            hooks = [hook for part in _HOOKS for hook in state[part].values()]
            theirs = list(filter(_is_capturing_hook, hooks))
            self.captures |= bool(theirs)
            if len(theirs) < len(hooks) or "forward" in own or module._compiled_call_impl is not None:
                self.unsupported_reason = f"{name} has a hook, or a forward of its own"

    def _add_class(self, kind: type) -> None:
        self._containers += [
            class_dict(base) for base in kind.__mro__ if "forward" in vars(base) and base is not nn.Module
        ]
        for function in _reached(kind):
            if not is_known(function):
                self.unsupported_reason = f"{kind.__name__} runs {_name(function)}, which is not part of transformers"
            elif _is_model_code(function):
                self._containers += [(function.__globals__, name) for name in _globals_named(function)]
                if (interface := function.__globals__.get("ALL_ATTENTION_FUNCTIONS")) is not None:
                    self._containers += [getattr(interface, name) for name in compat.REGISTRIES]
                    if interface["sdpa"] is not sdpa_attention_forward:
                        self.unsupported_reason = "the sdpa attention function was replaced"


def _is_plain_on(tensor: Tensor, device: torch.device) -> bool:
    is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.device == device
    return is_plain and bool(tensor.data_ptr() or not tensor.numel())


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
