"""A block set up for measuring: in float32 on its device, with a way back to how it was."""

import contextlib
import copy
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only
from transformers import Cache

from .lockstep import BlockInputs


class BlockRunner:
    def __init__(self, block: nn.Module, device: torch.device) -> None:
        self.block, self.device = block, device
        floats = [tensor for tensor in (*block.parameters(), *block.buffers()) if tensor.is_floating_point()]
        self._originals = {tensor: tensor.data for tensor in floats}
        self.reset()

    def reset(self) -> None:
        """Undo every change to the block's weights."""
        for tensor, original in self._originals.items():
            tensor.data = original.to(self.device, torch.float32, copy=True)

    def close(self) -> None:
        for tensor, original in self._originals.items():
            tensor.data = original

    def dtype(self, tensor: Tensor) -> torch.dtype:
        return self._originals[tensor].dtype

    def _cast(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.device, torch.float32 if tensor.is_floating_point() else None, copy=True)

    def run(self, call: BlockInputs) -> list[Tensor]:
        """What the block adds to its input, and all else that it gives out, even by writing into its arguments."""
        args, kwargs = tree_map_only(Tensor, self._cast, (call.args, call.kwargs))
        # Some models keep a cache whatever they are told.
        args, kwargs = tree_map_only(Cache, copy.deepcopy, (args, kwargs))
        given = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        first = given[0].clone() if given else None
        leaves = tree_leaves(self.block(*args, **kwargs))
        leaves += [leaf for leaf in tree_leaves((args, kwargs)) if not any(leaf is old for old in given)]
        outputs = [leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.is_floating_point() and leaf.dim()]
        if outputs and first is not None and outputs[0].shape == first.shape and next(self.block.children(), None):
            outputs[0] = outputs[0] - first
        return outputs


def token_errors(outputs: list[Tensor], expected: list[Tensor]) -> list[Tensor]:
    """For each output, each token's squared error as a share of its own size."""
    errors = []
    for output, target in zip(outputs, expected, strict=True):
        energy = target.square().sum(-1).flatten()
        errors.append((output - target).square().sum(-1).flatten() / energy.clamp(min=float(energy.median()) + 1e-30))
    return errors


@contextlib.contextmanager
def watching(
    modules: Iterable[nn.Module], before: Callable[..., Any] | None = None, after: Callable[..., Any] | None = None
) -> Iterator[None]:
    """`before(module, inputs)` gets all inputs as one list. `after(module, output)` may replace the output."""
    with contextlib.ExitStack() as stack:
        for module in modules:
            if before is not None:
                hook = module.register_forward_pre_hook(lambda m, a, k: before(m, [*a, *k.values()]), with_kwargs=True)
                stack.enter_context(hook)
            if after is not None:
                stack.enter_context(module.register_forward_hook(lambda m, _, output: after(m, output)))
        yield
