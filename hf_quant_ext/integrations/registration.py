"""Registers our methods with transformers, and decides which checkpoints are ours to open.

Nothing heavy is imported here: each registration waits until transformers imports the module that it belongs in.
"""

import contextlib
import importlib
import importlib.util
import sys
import warnings
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

_OUR_KEY = "hf_quant_ext"
_METHODS = ("hqq_ext", "hqq", "awq", "fp8", "compressed-tensors", "compressed_tensors", "sparseml")
_OUR_METHODS = ("hqq_ext", "awq_ext", "w8a8_ext", "fp8_ext")
# Which of our configs may stand beside another tool's checkpoint. Any may beside compressed-tensors.
_OUR_CONFIGS = {"hqq": ("hqq_ext",), "hqq_ext": ("hqq_ext",), "awq": ("awq_ext",), "fp8": ("fp8_ext",)}
_take_everything = False


def enable(on: bool = True) -> None:
    """Open every checkpoint that we support on our kernels, even where stock transformers could open it."""
    global _take_everything
    _take_everything = on


@contextlib.contextmanager
def enabled(on: bool = True) -> Iterator[None]:
    before = _take_everything
    enable(on)
    try:
        yield
    finally:
        enable(before)


def _stock_opens(config: dict[str, Any]) -> bool:
    method = config.get("quant_method")
    if method == "compressed-tensors":
        # Under any other status it takes the codes for float weights.
        is_misread = config.get("quantization_status") != "compressed" and config.get("format", "dense") != "dense"
        return not is_misread and importlib.util.find_spec("compressed_tensors") is not None
    if method == "awq":
        return importlib.util.find_spec("gptqmodel") is not None
    # It expands its own FP8 checkpoints where it has no kernel. Those from AutoFP8, which lack this key, it misreads.
    return method == "fp8" and "weight_block_size" in config


def _config_from(stock: Any, config: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
    ours = _OUR_KEY in config
    if not (ours or _take_everything) and _stock_opens(config):
        return stock.from_dict(config, *args, **kwargs)
    from ..configs import ExtConfig
    from ..formats import Unsupported, reader_for

    try:
        if config.keys() - {"quant_method", _OUR_KEY}:
            reader_for(config)
    except Unsupported as error:
        if not ours and (_stock_opens(config) or config.get("quant_method") == "fp8"):
            return stock.from_dict(config, *args, **kwargs)
        raise Unsupported(f"hf-quant-ext cannot open this {config.get('quant_method')} checkpoint: {error}") from None
    return ExtConfig.from_dict(config, *args, **kwargs)


def _merge(stock_merge: Any, stored: Any, given: Any) -> Any:
    """For a `quantization_config` that is passed beside a checkpoint with its own. transformers wants one class."""
    if given is None or not isinstance(stored, dict) or stored.get("quant_method") not in _METHODS:
        return stock_merge(stored, given)
    from ..configs import ExtConfig

    is_ours, method = isinstance(given, ExtConfig), stored["quant_method"]
    if not is_ours and _OUR_KEY not in stored and _stock_opens(stored):
        with enabled(False):
            return stock_merge(stored, given)
    with enabled():
        config = _module("quantizers").auto.AutoQuantizationConfig.from_dict(stored)
    if not isinstance(config, ExtConfig):
        return stock_merge(stored, given)
    named = getattr(given, "quant_method", None)
    ours = _OUR_CONFIGS.get(method, _OUR_METHODS) if config.method == "imported" else (config.quant_method,)
    if getattr(named, "value", named) not in (method, *ours) or (is_ours and named not in ours):
        raise ValueError(
            f"This checkpoint is quantized already, as {method}, so {type(given).__name__} cannot be applied to it. "
            "Leave out quantization_config to load it, or quantize its base model."
        )
    warnings.warn(
        "You passed `quantization_config`, but the checkpoint is quantized already, so its own settings are used"
        + (", with your backend." if is_ours else "."),
        stacklevel=2,
    )
    config.backend = given.backend if is_ours else config.backend
    return config


def _first_quantizer(config: Any, **kwargs: Any) -> Any:
    return _module("quantizers").auto.AutoHfQuantizer.from_config(config, **kwargs)


def _register_configs(auto: Any) -> None:
    for method in _METHODS:
        stock = auto.AUTO_QUANTIZATION_CONFIG_MAPPING.get(method)

        def from_dict(config: dict[str, Any], *args: Any, stock: Any = stock, **kwargs: Any) -> Any:
            return _config_from(stock, config, *args, **kwargs)

        bases = () if stock is None else (stock,)
        auto.AUTO_QUANTIZATION_CONFIG_MAPPING[method] = type(
            "Dispatcher", bases, {"from_dict": staticmethod(from_dict)}
        )
    for method in _OUR_METHODS:  # stand-ins, until the real classes are imported
        auto.AUTO_QUANTIZER_MAPPING[method] = _first_quantizer
    auto.AUTO_QUANTIZER_MAPPING["hqq"] = lambda config, **kwargs: _module("stock_hqq").quantizer(config, **kwargs)
    stock_merge = auto.AutoHfQuantizer.merge_quantization_configs

    def merge(quantization_config: Any, quantization_config_from_args: Any) -> Any:
        return _merge(stock_merge, quantization_config, quantization_config_from_args)

    auto.AutoHfQuantizer.merge_quantization_configs = staticmethod(merge)


def _register_hqq_config(module: Any) -> None:
    if importlib.util.find_spec("hqq") is None:
        _module("stock_hqq").drop_need_for_library(module.HqqConfig)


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


def install() -> None:
    steps: dict[str, Callable[[Any], None]] = {
        "transformers.utils.quantization_config": _register_hqq_config,
        "transformers.quantizers.auto": _register_configs,
        "transformers.pipelines": lambda module: _module("pipeline").register(module),
        "peft.peft_model": lambda module: _module("counting").teach_peft(module.PeftModel),
        "peft.mixed_model": lambda module: _module("counting").teach_peft(module.PeftMixedModel),
    }
    hook = _AfterImport()
    for name, step in steps.items():
        if name in sys.modules:
            step(sys.modules[name])
        else:
            hook.waiting[name] = step
    if hook.waiting:
        sys.meta_path.insert(0, hook)
