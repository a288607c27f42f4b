"""Registers our methods with transformers.

This runs while transformers is still importing itself, so the quantizers are imported only when one is needed.
"""

import copy
import functools
import warnings
from typing import Any

from ...checkpoints.ownership import enabled, is_ours_to_open, reading_everything, stock_reads
from ...config import METHODS, ExtConfig, ImportedConfig
from ...formats import OUR_KEY, AutoRoundCodec, UnsupportedCheckpoint, codec_for, codecs, reader_for


def _config_from(stock: Any, config: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
    if "quant_method" not in config or not is_ours_to_open(config):  # bitsandbytes' oldest configs name none
        return stock.from_dict(config, *args, **kwargs)
    try:
        if config.keys() - {"quant_method", OUR_KEY}:
            reader_for(config)
    except UnsupportedCheckpoint as error:
        if OUR_KEY not in config and (stock_reads(config) or codec_for(config).stock_gets_unsupported):
            return stock.from_dict(config, *args, **kwargs)
        raise UnsupportedCheckpoint(
            f"hf-quant-ext cannot open this {config.get('quant_method')} checkpoint: {error}"
        ) from None
    return ExtConfig.from_dict(config, *args, **kwargs)


def _methods_of(stored: dict[str, Any]) -> set[str]:
    """Those of ours that make such a checkpoint as another tool's."""
    if (methods := codec_for(stored).methods) is not None:
        return set(methods)
    found = set()
    for scheme in reader_for(stored).schemes():
        if scheme.is_integer:
            found |= {"w8a8"} if scheme.activations else {"hqq", "awq"}
        else:
            found.add(f"fp{scheme.bits}")
    return found


def _only_loads(given: ExtConfig, config: ExtConfig) -> bool:
    """Whether a config that is passed beside a checkpoint with `config` asks for nothing new."""
    assert config.stored is not None
    if isinstance(config, ImportedConfig):
        return given.sets_only_backend and given.method in _methods_of(config.stored)
    is_repeated = given.section() == config.section()  # as when a script is run on its own output
    return given.method == config.method and (given.sets_only_backend or is_repeated)


def _merge(auto: Any, stock_merge: Any, stored: Any, given: Any) -> Any:
    """For a `quantization_config` that is passed beside a checkpoint with its own. transformers wants one class."""
    if given is None or not isinstance(stored, dict) or stored.get("quant_method") not in codecs():
        return stock_merge(stored, given)
    is_ours, method = isinstance(given, ExtConfig), stored["quant_method"]
    # transformers hands any checkpoint to auto-round if it is passed that library's config.
    is_for_auto_round = isinstance(given, auto.AutoRoundConfig) and AutoRoundCodec.stock_opens(stored)
    if not is_ours and OUR_KEY not in stored and (is_for_auto_round or stock_reads(stored)):
        with enabled(False):
            return stock_merge(stored, given)
    with reading_everything() if is_ours else enabled():
        config = auto.AutoQuantizationConfig.from_dict(stored)
    if not isinstance(config, ExtConfig):
        if is_ours:
            reader_for(stored)  # says what we do not read
        return stock_merge(stored, given)
    if is_ours and not _only_loads(given, config):
        given = copy.deepcopy(given)
        given.source = config
        return given
    named = getattr(given, "quant_method", None)
    if not is_ours and getattr(named, "value", named) != method:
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


def register(auto: Any) -> None:
    """`auto` is `transformers.quantizers.auto`."""
    for method, codec in codecs().items():
        name = codec.registered_as or method
        stock = auto.AUTO_QUANTIZATION_CONFIG_MAPPING.get(name)
        members = {"from_dict": staticmethod(functools.partial(_config_from, stock))}
        auto.AUTO_QUANTIZATION_CONFIG_MAPPING[name] = type("Dispatcher", () if stock is None else (stock,), members)

    class Deferred(auto.HfQuantizer):
        def __new__(cls, config: Any, **kwargs: Any) -> Any:
            from .quantizer import ExtQuantizer

            return ExtQuantizer(config, **kwargs)

    for method in (*METHODS, ImportedConfig.method):
        auto.register_quantizer(f"{method}_ext")(Deferred)
    auto.AUTO_QUANTIZER_MAPPING[auto.QuantizationMethod.HQQ.value] = Deferred  # `register_quantizer` replaces nothing
    # Lets a config that is passed beside a saved checkpoint choose the backend.
    auto.LOADING_ATTRIBUTES_CONFIG_TYPES = (*auto.LOADING_ATTRIBUTES_CONFIG_TYPES, ExtConfig)
    stock_merge = auto.AutoHfQuantizer.merge_quantization_configs

    def merge(quantization_config: Any, quantization_config_from_args: Any) -> Any:
        return _merge(auto, stock_merge, quantization_config, quantization_config_from_args)

    auto.AutoHfQuantizer.merge_quantization_configs = staticmethod(merge)
