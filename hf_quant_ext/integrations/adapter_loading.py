"""Refuses an adapter that does not fit its base, in PEFT's loader and in transformers'."""

import functools
import inspect
from typing import Any

from torch import nn


def check_adapters(model_class: type[Any]) -> None:
    """For PEFT's `load_adapter` and transformers', which every way to load a saved adapter goes through."""
    stock = model_class.load_adapter
    signature = inspect.signature(stock)

    @functools.wraps(stock)
    def load_adapter(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        from ..finetune import history  # not above: this module loads as transformers does, which `history` needs

        given = signature.bind(self, *args, **kwargs).arguments
        if source := given.get("model_id") or given.get("peft_model_id"):
            history.check_adapter_fits(self, str(source), kwargs | (kwargs.get("adapter_kwargs") or {}))
        return stock(self, *args, **kwargs)

    model_class.load_adapter = load_adapter
