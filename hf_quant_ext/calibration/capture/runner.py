"""A block set up for measuring: in float32 on its device, with a way back to how it was."""

import contextlib
import copy
from collections import UserDict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only
from transformers import Cache

import hf_quant_kernels as kernels
from hf_quant_kernels import QuantizedWeight
from hf_quant_kernels.cpu import CpuKernel

from ...nn import ExpandingWeight
from ...utils.devices import CPU
from .block_inputs import BlockInputs, first_tensor

# The C kernels round activations. Beside the error of wider codes, that would be noise for later layers to fit.
_MOST_BITS_IN_C = 4


def suits_c_kernels(weight: QuantizedWeight, dtype: torch.dtype) -> bool:
    """For a solved layer whose output later layers are calibrated on."""
    if weight.scheme.bits > _MOST_BITS_IN_C or not weight.codes.is_cpu:
        return False
    return not CpuKernel().refusal(weight.scheme, weight.in_features, dtype, CPU)


class _Seen(Exception):
    pass


class BlockRunner:
    def __init__(self, block: nn.Module, device: torch.device) -> None:
        self.block, self.device = block, device
        self._originals: dict[Tensor, Tensor] = {}
        self._swapped: list[tuple[dict[str, Any], str, Tensor]] = []
        for table in (table for module in block.modules() for table in (module._parameters, module._buffers)):
            self._take(table)
        self.reset()

    def _take(self, table: dict[str, Any]) -> None:
        for name, tensor in table.items():
            if isinstance(tensor, ExpandingWeight):  # which has no data to replace
                table[name] = nn.Parameter(torch.empty(0), False)
                self._originals[table[name]] = tensor
                self._swapped.append((table, name, tensor))
            elif tensor is not None and tensor.is_floating_point():
                self._originals[tensor] = tensor.data

    def reset(self) -> None:
        """Undo every change to the block's weights."""
        for tensor, original in self._originals.items():
            tensor.data = original.to(self.device, torch.float32, copy=True)

    def close(self) -> None:
        for tensor, original in self._originals.items():
            if not isinstance(original, ExpandingWeight):
                tensor.data = original
        for table, name, original in self._swapped:
            table[name] = original

    def dtype(self, tensor: Tensor) -> torch.dtype:
        return self._originals[tensor].dtype

    def _cast(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.device, torch.float32 if tensor.is_floating_point() else None, copy=True)

    def _arguments(self, call: BlockInputs, hidden: Tensor | None = None) -> Any:
        own = call.hidden
        # Blocks that share keys and values pass them on in a UserDict, whose tensors a tree does not show.
        given = tree_map_only(UserDict, dict, call[:2])
        cast = tree_map_only(Tensor, lambda t: self._cast(hidden if t is own and hidden is not None else t), given)
        return tree_map_only(Cache, copy.deepcopy, cast)  # some models keep one whatever they are told

    def read(
        self, call: BlockInputs, wanted: list[nn.Module | None], hidden: Tensor | None = None
    ) -> dict[nn.Module | None, Tensor]:
        """These modules' first inputs in the order in which they run, and for None the block's output.

        The block runs only as far as it must. `hidden` takes the place of the call's first tensor.
        """
        seen: dict[nn.Module | None, Tensor] = {}

        def note(module: nn.Module, inputs: list[Any]) -> None:
            if module not in seen and inputs and isinstance(inputs[0], Tensor):
                seen[module] = inputs[0].clone()  # some blocks add to the residual stream in place
            if len(seen) == len(set(wanted)):
                raise _Seen

        args, kwargs = self._arguments(call, hidden)
        with watching({module for module in wanted if module is not None}, note), contextlib.suppress(_Seen):
            output = first_tensor(self.block(*args, **kwargs))
            if None in wanted and output.is_floating_point() and output.numel():
                seen[None] = output
        return seen

    def run(self, call: BlockInputs) -> list[Tensor]:
        """What the block adds to its input, and all else that it gives out, even by writing into its arguments."""
        args, kwargs = self._arguments(call)
        given = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        leaves = tree_leaves(self.block(*args, **kwargs))
        leaves += [leaf for leaf in tree_leaves((args, kwargs)) if not any(leaf is old for old in given)]
        outputs = [leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.is_floating_point() and leaf.dim()]
        return [self.added_to(call, outputs[0]), *outputs[1:]] if outputs else []

    def added_to(self, call: BlockInputs, output: Tensor) -> Tensor:
        """The block's `output`, less its input if it has a residual stream."""
        has_stream = output.shape == call.hidden.shape and next(self.block.children(), None) is not None
        return output.to(self.device) - self._cast(call.hidden) if has_stream else output.to(self.device)


@contextlib.contextmanager
def running_packed(module: Any, weight: QuantizedWeight) -> Iterator[None]:
    """A solved linear layer, which is several times as quick in C. Its float weight must have the same values."""
    if "forward" in vars(module) or not suits_c_kernels(weight, torch.float32):
        yield
        return
    weight = weight.replace(scheme=weight.scheme._replace(activations=None))  # FP4's input scale comes later
    module.forward = lambda input: kernels.linear(input, weight, module._parameters.get("bias"))
    try:
        yield
    finally:
        del module.forward


def token_errors(outputs: list[Tensor], expected: list[Tensor]) -> list[Tensor]:
    """For each output [..., N], each token's squared error [T] as a share of its own size."""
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
