"""Fused experts. The model's own module stays, and each of its 3-D weights becomes a child module."""

import copy
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

import hf_quant_kernels as kernels

from ..utils import compat
from .packed import Packed

_IMPLEMENTATION = "hf_quant_ext"
# A model's module of experts. transformers gives them an interface, and no base class.
Experts: TypeAlias = Any


class QuantExperts(Packed):
    """One projection of every expert."""

    def forward(self, x: Tensor, ids: Tensor, order: Tensor | None = None) -> Tensor:
        return self.multiply(x, ids, order)

    @property
    def shape(self) -> torch.Size:
        return self.float_shape

    @property
    def device(self) -> torch.device:
        return self.packed.codes.device


setattr(QuantExperts, compat.IS_INITIALIZED, True)  # transformers' initializers pass over anything marked so


def projections(module: nn.Module) -> tuple[str, ...]:
    """The names of the two weights, if `module` follows transformers' interface for experts."""
    if not all(hasattr(module, flag) for flag in ("has_gate", "has_bias", "is_transposed", "config")):
        return ()
    names = ("gate_up_proj" if module.has_gate else "up_proj", "down_proj")
    return names if all(len(getattr(getattr(module, name, None), "shape", ())) == 3 for name in names) else ()


def use_kernels(module: Experts, wanted: bool) -> None:
    """The module picks its forward by its config, so it gets a copy of its own: float experts elsewhere keep theirs."""
    if wanted and "_shared_config" not in vars(module):
        module._shared_config, module.config = module.config, copy.copy(module.config)
        setattr(module.config, compat.EXPERTS_IMPLEMENTATION, _IMPLEMENTATION)
    elif not wanted and "_shared_config" in vars(module):
        module.config = module.__dict__.pop("_shared_config")


def activate(module: Experts, hidden: Tensor) -> Tensor:
    return getattr(module, compat.APPLY_GATE)(hidden) if module.has_gate else module.act_fn(hidden)


def _project(module: Experts, name: str, x: Tensor, ids: Tensor, order: Tensor | None) -> Tensor:
    out = getattr(module, name)(x, ids, order)
    if module.has_bias:
        bias = getattr(module, f"{name}_bias")
        out = out + bias[ids.clamp(max=len(bias) - 1)]
    return out.flatten(0, 1)


def _forward(module: Experts, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    x = hidden_states.reshape(-1, hidden_states.shape[-1])
    ids = top_k_index.reshape(len(x), top_k_index.shape[-1])
    order = kernels.route(ids, module.down_proj.packed.codes.shape[0], module.down_proj.backend)
    hidden = activate(module, _project(module, "gate_up_proj" if module.has_gate else "up_proj", x, ids, order))
    out = _project(module, "down_proj", hidden, ids.reshape(-1, 1), order)
    if getattr(module, "has_post_expert_norm", False):
        out = getattr(module, compat.POST_EXPERT_NORM)(out, ids.flatten())
    out = (out.unflatten(0, ids.shape) * top_k_weights.reshape(*ids.shape, 1)).sum(1)
    return out.to(hidden_states.dtype).view(*hidden_states.shape[:-1], out.shape[-1])


ALL_EXPERTS_FUNCTIONS.register(_IMPLEMENTATION, _forward)
