"""One decoding step of a model is recorded once, and then replayed: as a CUDA graph on a GPU, and in C on a CPU.

The recording follows torch's operations, so it knows no architecture. Whatever it cannot repeat runs as it was written.
It rests on private names of torch and transformers, so nothing else imports its modules: without them, it is only off.
"""

import importlib
import os
import sys
from typing import Any

from torch import nn

from ..utils.messages import warn

_SWITCH = "HF_QUANT_EXT_REPLAY"
_MODELS = f"{__name__}.models"


def install(model: nn.Module) -> None:
    if (wanted := os.environ.get(_SWITCH) or "1") not in ("0", "1"):
        raise ValueError(f"{_SWITCH} must be 0 or 1, not {wanted!r}")
    if wanted == "0":
        return
    try:
        importlib.import_module(_MODELS).install(model)
    except Exception as error:  # a release that we have not seen may differ in any way
        remove(model)
        why = f"Replay is off, so decoding is slower: it does not fit this transformers or torch ({error!r})."
        vars(model)["_why_not_replayed"] = why
        warn(why)


def _models() -> Any:
    """None if it has not been imported, and then nothing is replayed."""
    return sys.modules.get(_MODELS)


def remove(model: nn.Module) -> None:
    if _models():
        _models().remove(model)


def notes(model: nn.Module) -> list[str]:
    """How the last token was decoded, if one was."""
    if why := vars(model).get("_why_not_replayed"):
        return [why]
    return _models().notes(model) if _models() else []
