"""What importing the package sets up. Each step waits until another library imports the module that it belongs in."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import wrapt


def _module(name: str) -> Any:
    return importlib.import_module(f"{__package__}.{name}")


@functools.cache
def install() -> None:
    steps: dict[str, Callable[[Any], None]] = {
        "transformers.utils.quantization_config": lambda module: _module("transformers.stock_hqq").register(module),
        "transformers.quantizers.auto": lambda module: _module("transformers.registration").register(module),
        "transformers.pipelines": lambda module: _module("transformers.pipeline").register(module),
        "peft.utils.other": lambda module: _module("peft").train_float_copies(module.ModulesToSaveWrapper),
        "transformers.modeling_utils": lambda module: _module("adapter_loading").check_adapters(module.PreTrainedModel),
        "peft.peft_model": lambda module: _module("peft").adapt_model(module.PeftModel),
        "peft.mixed_model": lambda module: _module("peft").count_packed(module.PeftMixedModel),
        "sentence_transformers": lambda module: _module("sentence_transformers").keep_our_card(module),
    }
    for name, step in steps.items():
        wrapt.register_post_import_hook(step, name)
