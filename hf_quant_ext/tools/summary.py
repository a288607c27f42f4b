"""`summary`."""

import dataclasses

from torch import nn

from .. import decode
from ..model.report import Summary, summarize, summarize_holder
from ..model.structure import outermost_models


def summary(model: nn.Module) -> Summary:
    """Each layer's scheme, bytes and kernel, and the reason for each skip. Print it, or read its `layers`.

    Args:
        model: Any module: a model, a part of one, or one that holds some, such as a `SentenceTransformer`.
    """
    if not isinstance(model, nn.Module):
        hint = " Pass its .model." if isinstance(getattr(model, "model", None), nn.Module) else ""
        raise TypeError(f"summary takes a torch module, not a {type(model).__name__}.{hint}")
    if unwrap := getattr(model, "get_base_model", None):  # under PEFT
        model = unwrap()
    parts = outermost_models(model)
    report = summarize(model) if "" in parts else summarize_holder(model, parts)
    notes = [note for part in parts.values() for note in decode.notes(part)]
    return dataclasses.replace(report, notes=report.notes + notes)
