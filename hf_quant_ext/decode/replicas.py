"""Copies of modules that share their tensors. Other threads may be running the modules themselves meanwhile."""

import copy
import functools
import weakref
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch
from torch import nn
from transformers import PreTrainedConfig

from ..utils import compat
from .subclass import plain_class

T = TypeVar("T")


def replica_of(module: nn.Module) -> Any:
    """It has no hooks and no replay. It runs its class's own `forward`, also where a kernel from the Hub stands in."""
    replica: Any = object.__new__(plain_class(module))
    state = vars(replica)
    children = {name: None if child is None else replica_of(child) for name, child in module._modules.items()}
    state.update(vars(module), _modules=children, _forward_hooks=OrderedDict(), _forward_pre_hooks={})
    state.update(_parameters=dict(module._parameters), _buffers=dict(module._buffers))
    if compat.HUB_KERNEL in state:
        del state["forward"]
    elif type(forward := state.get("forward")) is functools.partial:  # ours, on some experts
        state["forward"] = functools.partial(forward.func, weakref.proxy(replica))
    if compat.HUB_FUNCTIONS in state:
        state[compat.HUB_FUNCTIONS] = {name: replica_of(each) for name, each in state[compat.HUB_FUNCTIONS].items()}
    return replica


def configs_of(module: nn.Module) -> list[PreTrainedConfig]:
    found = (vars(part).get("config") for part in module.modules())
    return list({id(config): config for config in found if isinstance(config, PreTrainedConfig)}.values())


def use_attention(replica: nn.Module, name: str, proxy: Any) -> None:
    """Gives it configs of its own, which name that attention function. The function finds the `proxy` on its module."""
    copies: dict[int, PreTrainedConfig] = {}

    def own(config: PreTrainedConfig) -> PreTrainedConfig:
        if id(config) not in copies:
            state = vars(copies.setdefault(id(config), copy.copy(config)))
            state |= {key: own(part) for key, part in state.items() if isinstance(part, PreTrainedConfig)}
            state[compat.ATTENTION_IMPLEMENTATION] = name
        return copies[id(config)]

    for state in map(vars, replica.modules()):
        if isinstance(state.get("config"), PreTrainedConfig):
            state.update(config=own(state["config"]), _proxy=proxy)


def on_its_own_thread(work: Callable[..., T], *arguments: Any) -> T:
    """torch's modes and Python's profiler belong to a thread, so the caller's stay as they are, even if interrupted."""
    without_gradients = torch.inference_mode() if torch.is_inference_mode_enabled() else torch.no_grad()
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(without_gradients(work), *arguments).result()
