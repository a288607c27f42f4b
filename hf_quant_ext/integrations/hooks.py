"""What importing the package sets up. Each step waits until another library imports the module that it belongs in."""

import functools
import importlib
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

# Set to 1, this variable does what `enable()` does. Unlike a call, it reaches child processes.
ENABLE = "HF_QUANT_EXT_ENABLE"


def _module(name: str) -> Any:
    return importlib.import_module(f"{__package__}.{name}")


class _AfterImport:
    """An import hook that runs a function once a module has been imported."""

    def __init__(self) -> None:
        self.waiting: dict[str, Callable[[Any], None]] = {}

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name not in self.waiting:
            return None
        finders = [finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec")]
        spec: Any = next((found for finder in finders if (found := finder.find_spec(name, path, target))), None)
        if spec is not None:
            loader, run = spec.loader, spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                del loader.exec_module
                run(module)
                self.waiting.pop(name)(module)

            loader.exec_module = exec_module
        return spec


@functools.cache
def install() -> None:
    steps: dict[str, Callable[[Any], None]] = {
        "transformers.utils.quantization_config": lambda module: _module("transformers.stock_hqq").register(module),
        "transformers.quantizers.auto": lambda module: _module("transformers.registration").register(module),
        "transformers.pipelines": lambda module: _module("transformers.pipeline").register(module),
        "peft.utils.other": lambda module: _module("peft").train_float_copies(module.ModulesToSaveWrapper),
        "transformers.modeling_utils": lambda module: _module("peft").check_adapters(module.PreTrainedModel),
        "peft.peft_model": lambda module: _module("peft").adapt_model(module.PeftModel),
        "peft.mixed_model": lambda module: _module("peft").count_packed(module.PeftMixedModel),
        "sentence_transformers": lambda module: _module("sentence_transformers").keep_our_card(module),
    }
    hook = _AfterImport()
    sys.meta_path.insert(0, hook)
    for name, step in steps.items():
        if name in sys.modules:
            step(sys.modules[name])
        else:
            hook.waiting[name] = step
