"""What must be true of a model before it is published, by any way out."""

import itertools
from collections.abc import Iterable
from pathlib import Path

import torch
from torch import Tensor, nn

from ..formats import CheckpointError
from ..formats.base import FLOATS
from ..utils.messages import format_names
from . import modelfiles
from .files import Files


def _has_numbers(tensor: Tensor) -> bool:
    return tensor.dtype in (*FLOATS, torch.float64) and tensor.numel() > 0 and not tensor.is_meta


def _is_finite(tensor: Tensor) -> bool:
    """From the extremes, as `isfinite` would allocate as many bytes as the tensor has values."""
    return all(extreme.isfinite() for extreme in tensor.detach().aminmax())


def check_finite(model: nn.Module, more: Iterable[tuple[str, Tensor]] = ()) -> None:
    """Its parameters, and `more` tensors. A buffer may be a mask or a bound, so only NaN is wrong there."""
    tensors = itertools.chain(model.named_parameters(), more)
    wrong = {key: t.dtype for key, t in tensors if _has_numbers(t) and not _is_finite(t)}
    wrong |= {key: t.dtype for key, t in model.named_buffers() if _has_numbers(t) and t.max().isnan()}
    if wrong:
        hint = " float16 ends at 65504, so bfloat16 may hold them." if torch.float16 in wrong.values() else ""
        raise ValueError(f"These tensors hold NaN or infinite values: {format_names(wrong)}.{hint}")


def check_whole(draft: Path, variant: str | None = None) -> None:
    """That a finished folder has a config, and weights that can be read."""
    if modelfiles.config_in(draft) is None:
        raise CheckpointError("The result has no config.json, so it is not published")
    try:
        has_tensors = bool(Files(modelfiles.weight_files(draft, variant)).headers)
    except FileNotFoundError:
        has_tensors = False
    if not has_tensors:
        raise CheckpointError("The result has no weights, so it is not published")
