"""Puts replay on a model that generates, and on a CPU on its blocks too."""

from typing import Any

from torch import nn
from transformers import GenerationMixin

from ..utils import compat
from . import stop_check
from .cpu import blocks
from .step import DecodeStep
from .subclass import Replayed, mix_in, take_out


class ReplayedModel(Replayed):
    replayer_class = DecodeStep


def _sample(model: Any, *args: Any, **kwargs: Any) -> Any:
    with stop_check.deferred_where_unseen(model, kwargs):
        return getattr(model.plain_class, compat.SAMPLE)(model, *args, **kwargs)


setattr(ReplayedModel, compat.SAMPLE, _sample)


def install(model: nn.Module) -> None:
    blocks.install(model)
    if isinstance(model, GenerationMixin):
        mix_in(model, ReplayedModel)


def remove(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, Replayed):
            take_out(module)


def notes(model: nn.Module) -> list[str]:
    step = vars(model).get("_replayer")
    return [step.note] if step is not None and step.note else blocks.notes(model)
