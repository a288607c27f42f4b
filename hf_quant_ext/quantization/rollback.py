"""Undoes what a failed call did to a model."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

from torch import nn
from transformers import PreTrainedConfig


def _with_attributes(model: nn.Module) -> list[Any]:
    modules = list(model.modules())
    owned = [vars(module).get(name) for module in modules for name in ("config", "hf_quantizer")]
    configs = [part for part in owned if isinstance(part, PreTrainedConfig)]
    owned += [part for config in configs for part in vars(config).values() if isinstance(part, PreTrainedConfig)]
    return [*modules, *model.parameters(), *{id(part): part for part in owned if hasattr(part, "__dict__")}.values()]


@contextlib.contextmanager
def restored_on_failure(model: nn.Module) -> Iterator[None]:
    """No tensor is copied, so the work inside must replace tensors, and never write into them."""
    objects = _with_attributes(model)
    classes = [(module, type(module)) for module in model.modules()]
    held = [value for owner in objects for value in (vars(owner), *vars(owner).values())]
    containers = [(value, copy.copy(value)) for value in held if isinstance(value, dict | list | set)]
    tensors = [(tensor, tensor.data, tensor.requires_grad) for tensor in (*model.parameters(), *model.buffers())]
    try:
        yield
    except BaseException:
        for module, kind in classes:
            object.__setattr__(module, "__class__", kind)
        for container, before in containers:  # in place, as the handles of hooks point at them
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(before)
        for tensor, data, requires_grad in tensors:
            tensor.data, tensor.requires_grad = data, requires_grad
        raise
