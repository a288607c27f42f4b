"""A block's recorded step, and how it takes its context from a call."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from hf_quant_kernels.replay.program import Context, Program

from .calls import BlockCall
from .graph_break import GraphBreak
from .kv_buffers import cross_past_of, past_of
from .proxies import Source


class Recording(NamedTuple):
    program: Program
    sources: tuple[Source, ...]  # for each of its attention steps
    is_eager: bool
    graph_break: GraphBreak | None
    # For a block that returns a tuple, where each entry is among the program's outputs and then the call's masks.
    places: tuple[int | None, ...] | None

    def contexts(self, call: BlockCall) -> list[Context] | str:
        """A string says why the program cannot take this call."""
        found = []
        for attention, (layer, at_mask, at_bias) in zip(self.program.attentions, self.sources, strict=True):
            mask = None if at_mask is None else call.masks[at_mask]
            bias = None if at_bias is None else call.masks[at_bias]
            # Eager attention would add a boolean mask to the scores.
            if not attention.takes(mask, bias) or (self.is_eager and mask is not None and mask.dtype == torch.bool):
                return "its mask is of another kind"
            if (past := (past_of if attention.new else cross_past_of)(call, layer, attention.heads)) is None:
                return "its cache is of another kind"
            found.append(Context(past, mask, bias))
        return found

    def result(self, outputs: list[Tensor], call: BlockCall) -> Any:
        """The program's outputs in the form that the block returns."""
        if self.places is None:
            return outputs[0]
        known = outputs + call.masks
        return tuple([None if place is None else known[place] for place in self.places])
