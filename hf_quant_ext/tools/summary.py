"""`summary`."""

import dataclasses

from transformers import PreTrainedModel

from .. import replay
from ..model.report import Summary, summarize


def summary(model: PreTrainedModel) -> Summary:
    """Each layer's scheme, bytes and kernel, and the reason for each skip. Print it, or read its `layers`."""
    model = model.get_base_model() if hasattr(model, "get_base_model") else model  # under PEFT
    report = summarize(model)
    return dataclasses.replace(report, notes=report.notes + replay.notes(model))
