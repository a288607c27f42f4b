"""Fused experts. The model's own module stays, and each of its 3-D weights becomes a child module."""

import copy
import functools
from types import SimpleNamespace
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


class _Sorted:
    """The traits of experts that take one input, [experts * tokens, K], in which a token not routed is zeros.

    Llama 4's do, and declare nothing.
    """

    has_gate, has_bias, is_transposed = True, False, True


def takes_sorted_tokens(module: Experts) -> bool:
    parts = [getattr(getattr(module, name, None), "shape", ()) for name in ("gate_up_proj", "down_proj")]
    is_candidate = all(len(shape) == 3 for shape in parts) and not hasattr(module, "has_gate")
    return is_candidate and hasattr(module, "act_fn") and _multiplies_sorted_tokens(type(module).forward)


@functools.cache
def _multiplies_sorted_tokens(forward: Any) -> bool:
    """Tried on a small stand-in."""
    generator = torch.Generator().manual_seed(0)
    first, second, x = (
        torch.randn(size, generator=generator, device="cpu") for size in ((3, 4, 10), (3, 5, 4), (6, 4))
    )
    trial = SimpleNamespace(gate_up_proj=first, down_proj=second, act_fn=torch.tanh, hidden_size=4, num_experts=3)
    gate, up = (x.view(3, 2, 4) @ first).chunk(2, -1)
    try:
        return torch.allclose(forward(trial, x), (gate.tanh() * up @ second).flatten(0, 1), atol=1e-2)
    except Exception:  # any failure means that it wants something else
        return False


def traits(module: Experts) -> Any:
    """Its `has_gate`, `has_bias` and `is_transposed`."""
    return module if hasattr(module, "has_gate") else _Sorted


def projections(module: nn.Module) -> tuple[str, ...]:
    """The names of the two weights, if `module` is a module of experts that we can run."""
    if not all(hasattr(module, flag) for flag in ("has_gate", "has_bias", "is_transposed", "config")):
        return ("gate_up_proj", "down_proj") if takes_sorted_tokens(module) else ()
    names = ("gate_up_proj" if module.has_gate else "up_proj", "down_proj")
    return names if all(len(getattr(getattr(module, name, None), "shape", ())) == 3 for name in names) else ()


def use_kernels(module: Experts, wanted: bool) -> None:
    """The module picks its forward by its config, so it gets a copy of its own: float experts elsewhere keep theirs."""
    if not hasattr(module, "has_gate"):
        is_hooked = compat.HOOKED_FORWARD in vars(module)
        if wanted or is_hooked:
            forward = functools.partial(_forward_sorted if wanted else type(module).forward, module)
            setattr(module, compat.HOOKED_FORWARD if is_hooked else "forward", forward)
        elif "forward" in vars(module):
            del module.forward
    elif wanted and "_shared_config" not in vars(module):
        module._shared_config, module.config = module.config, copy.copy(module.config)
        setattr(module.config, compat.EXPERTS_IMPLEMENTATION, _IMPLEMENTATION)
    elif not wanted and "_shared_config" in vars(module):
        module.config = module.__dict__.pop("_shared_config")


def activate(module: Experts, hidden: Tensor) -> Tensor:
    if traits(module) is _Sorted:
        gate, up = hidden.chunk(2, -1)
        return module.act_fn(gate) * up
    return getattr(module, compat.APPLY_GATE)(hidden) if module.has_gate else module.act_fn(hidden)


def route_sorted(module: Experts, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Sorted tokens as other experts get theirs: inputs, choices and gates. A row of zeros chooses no expert."""
    count, rows = module.down_proj.shape[0], x.reshape(-1, x.shape[-1])
    ids = torch.arange(count, device=x.device).repeat_interleave(len(rows) // count)[:, None]
    return rows, torch.where(rows.any(1, keepdim=True), ids, count), rows.new_ones(ids.shape)


def _project(module: Experts, name: str, x: Tensor, ids: Tensor, order: Tensor | None) -> Tensor:
    out = getattr(module, name)(x, ids, order)
    if traits(module).has_bias:
        bias = getattr(module, f"{name}_bias")
        out = out + bias[ids.clamp(max=len(bias) - 1)]
    return out.flatten(0, 1)


def _forward(module: Experts, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    x = hidden_states.reshape(-1, hidden_states.shape[-1])
    ids = top_k_index.reshape(len(x), top_k_index.shape[-1])
    order = kernels.route(ids, module.down_proj.packed.codes.shape[0], module.down_proj.backend)
    hidden = activate(module, _project(module, "gate_up_proj" if traits(module).has_gate else "up_proj", x, ids, order))
    out = _project(module, "down_proj", hidden, ids.reshape(-1, 1), order)
    if getattr(module, "has_post_expert_norm", False):
        out = getattr(module, compat.POST_EXPERT_NORM)(out, ids.flatten())
    out = (out.unflatten(0, ids.shape) * top_k_weights.reshape(*ids.shape, 1)).sum(1)
    return out.to(hidden_states.dtype).view(*hidden_states.shape[:-1], out.shape[-1])


def _forward_sorted(module: Experts, hidden_states: Tensor) -> Tensor:
    return _forward(module, *route_sorted(module, hidden_states))


ALL_EXPERTS_FUNCTIONS.register(_IMPLEMENTATION, _forward)
