"""Compares a merged layer with PEFT's own forward, on random inputs."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

_ROWS = 16
# Shares of the adapter's effect and of the whole output. An adapter may compute in 16 bits, and a GPU in TF32.
_OF_EFFECT, _OF_OUTPUT = 0.1, 2e-3


def _random_input(base: Any) -> Tensor | None:
    """None for a module that takes more than one tensor, such as attention or fused experts."""
    generator, weight = torch.Generator().manual_seed(0), getattr(base, "weight", None)
    if not isinstance(weight, Tensor):
        return None
    if isinstance(base, nn.Embedding):
        return torch.randint(base.num_embeddings, (1, _ROWS), generator=generator).to(weight.device)
    if isinstance(base, nn.Conv1d | nn.Conv2d | nn.Conv3d):
        shape = [2, base.in_channels, *(size * max(base.dilation) + 1 for size in base.kernel_size)]
    elif isinstance(base, Conv1D):
        shape = [1, _ROWS, len(weight)]
    elif isinstance(base, nn.Linear | nn.LayerNorm) or type(base).__name__.endswith("RMSNorm"):
        shape = [1, _ROWS, weight.shape[-1]]
    else:
        return None
    return torch.randn(shape, generator=generator).to(weight.device)


@contextlib.contextmanager
def _without_dropout(module: nn.Module) -> Iterator[None]:
    modes = {part: part.training for part in module.modules()}
    module.eval()
    try:
        yield
    finally:
        for part, mode in modes.items():
            part.training = mode


def _output(module: nn.Module, x: Tensor) -> Tensor | None:
    with _without_dropout(module):
        # Past any hooks, which would take this for a call of the model.
        result = module.forward(x)
    return result.float() if isinstance(result, Tensor) else None


class MergeCheck:
    def __init__(self, layer: Any) -> None:
        """`layer` is one of PEFT's, over a base in float32, and is about to be merged."""
        base = layer.get_base_layer()
        self._x = x = _random_input(base)
        self._plain, self._tuned = (None, None) if x is None else (_output(base, x), _output(layer, x))

    def compare(self, merged: nn.Module) -> None:
        if self._x is None or self._plain is None or self._tuned is None:
            return
        found = _output(merged, self._x)
        assert found is not None
        error, whole = (found - self._tuned).norm(), self._tuned.norm()
        if error > _OF_EFFECT * (self._tuned - self._plain).norm() + _OF_OUTPUT * whole:
            raise ValueError(
                f"with its adapter merged, its output differs from PEFT's own by {error / whole:.1%}. Quantize the "
                "base model, and load the adapter onto that"
            )
