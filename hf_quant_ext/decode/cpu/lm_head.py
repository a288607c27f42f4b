"""Replays what follows a model's last block: the final norm, and the head."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from hf_quant_kernels.replay.assembler import suits_dense

from ...model.structure import output_head
from ...nn.linear import QuantLinear
from ..subclass import plain_class, positional_names
from .calls import FLOATS, Signature
from .replayer import Replayer, is_plain_decoding, last_replay

# torch's float16 matmul is left to it, since our conversion of those is slow on Arm.
_FLOAT_HEAD_DTYPES = (torch.bfloat16, torch.float32)


def modules_of(model: Any, blocks: Sequence[nn.Module]) -> Iterator[nn.Module]:
    """The norm that is registered next after each list of these blocks, and the head."""
    for parent in model.modules():
        children = list(parent.children())
        for at, child in enumerate(children):
            if isinstance(child, nn.ModuleList) and len(child) and child[-1] in blocks:
                yield from [other for other in children[at:] if "Norm" in type(other).__name__][:1]
    head = output_head(model)
    if blocks and head is not None and type(head) in (nn.Linear, QuantLinear) and next(head.parameters()).is_cpu:
        yield head


def suits_c(module: nn.Module, hidden: Tensor) -> bool:
    if not isinstance(module, nn.Linear) or isinstance(module, QuantLinear):
        return True
    return hidden.dtype in _FLOAT_HEAD_DTYPES and suits_dense(hidden.shape[:-1].numel(), module.weight)


def signature_of(module: nn.Module, hidden: Tensor) -> Signature:
    return 1, ((positional_names(plain_class(module))[0], FLOATS, (hidden.shape, hidden.dtype)),)


def _is_due(module: nn.Module, hidden: Tensor) -> bool:
    """Only within a step whose blocks were replayed. So a prompt's result never depends on what ran before it."""
    before = last_replay.output
    return before is not None if isinstance(module, nn.Linear) else before is hidden  # a head is given a slice


class NormOrHeadReplayer(Replayer):
    """For a module that takes one tensor and gives one."""

    @torch.compiler.disable
    def step(self, module: nn.Module, names: Sequence[str], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        output = None
        if len(args) == 1 and not kwargs and is_plain_decoding(hidden := args[0]):
            is_wanted = _is_due(module, hidden) and suits_c(module, hidden)
            if is_wanted and not isinstance(found := self.look_up(module, signature_of(module, hidden)), str):
                (output,) = found.program.run((hidden.contiguous(),), ())
        last_replay.note(output)
        return output
