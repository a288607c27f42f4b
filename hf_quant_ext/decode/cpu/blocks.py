"""Gives a model's blocks, its final norm and its head recordings of their own."""

import inspect
from collections import Counter

from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer

from hf_quant_kernels.cpu import native

from ...nn import packed_modules
from ..arguments import CACHE_NAMES
from ..subclass import Replayed, mix_in
from . import lm_head
from .replayer import BlockReplayer


class ReplayedBlock(Replayed):
    replayer_class = BlockReplayer


class ReplayedNormOrHead(Replayed):
    replayer_class = lm_head.NormOrHeadReplayer


def _blocks(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if isinstance(module, ReplayedBlock)]


def install(model: nn.Module) -> None:
    """On the blocks that take a cache, and have packed layers on the CPU, and on what follows them."""
    if native.extension is None:
        return
    for block in model.modules():
        if (
            isinstance(block, GradientCheckpointingLayer)
            and inspect.signature(type(block).forward).parameters.keys() & CACHE_NAMES
            and any(layer.packed.codes.is_cpu for _, layer in packed_modules(block))
        ):
            mix_in(block, ReplayedBlock)
    for module in list(lm_head.modules_of(model, _blocks(model))):
        mix_in(module, ReplayedNormOrHead)


def notes(model: nn.Module) -> list[str]:
    outcomes = Counter(vars(block)["_replayer"].outcome for block in _blocks(model))
    return [
        f"For the last token, {count} of {outcomes.total()} blocks {outcome}."
        for outcome, count in outcomes.items()
        if outcome is not None
    ]
