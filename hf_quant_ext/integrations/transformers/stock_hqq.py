"""Makes transformers' own `HqqConfig` quantize again, as classic HQQ with float zeros on our solver and kernels."""

import importlib.util
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from transformers import HqqConfig

    from ...config import HqqExtConfig


def _params(nbits: int = 4, group_size: int | None = 64, axis: int = 1, **unused: Any) -> dict[str, Any]:
    return {"weight_quant_params": {"nbits": nbits, "group_size": group_size, "axis": axis}}


def register(configs: Any) -> None:
    """The stock constructor imports hqq only to build a dict, so without that library we replace it."""

    def __init__(
        self: Any,
        nbits: int = 4,
        group_size: int | None = 64,
        view_as_float: bool = False,
        axis: int | None = None,
        dynamic_config: dict[str, Any] | None = None,
        skip_modules: Any = ("lm_head",),
        **unused: Any,
    ) -> None:
        self.quant_config = _params(nbits, group_size, 1 if axis is None else axis)
        if dynamic_config is not None:
            self.quant_config = {name: _params(**settings) for name, settings in dynamic_config.items()}
        self.quant_method, self.skip_modules = configs.QuantizationMethod.HQQ, list(skip_modules)

    if importlib.util.find_spec("hqq") is None:
        configs.HqqConfig.__init__ = __init__


def _settings(entry: dict[str, Any]) -> dict[str, Any]:
    params = entry.get("weight_quant_params", entry)
    return {name: params[name] for name in ("nbits", "group_size", "axis") if name in params}


def as_our_config(stock: "HqqConfig") -> "HqqExtConfig":
    from ...config import HqqExtConfig  # not above, where transformers' own configs are still being imported

    # The head is skipped by default here, so naming it must not warn in a model that has none.
    skips = [name for name in stock.skip_modules or () if name != "lm_head"]
    if "weight_quant_params" in stock.quant_config:
        return HqqExtConfig(
            **_settings(stock.quant_config), zero_point="float", effort="fast", modules_to_not_convert=skips
        )
    overrides = {name: _settings(entry) for name, entry in stock.quant_config.items() if entry is not None}
    config = HqqExtConfig(zero_point="float", effort="fast", overrides=overrides, modules_to_not_convert=skips)
    config.only_overrides = True  # `dynamic_config` leaves the layers that it does not name in floating point
    return config
