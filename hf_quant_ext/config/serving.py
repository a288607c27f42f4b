"""DJL Serving's options, from a `serving.properties` file and `OPTION_*` variables."""

import os
import re
from collections.abc import Callable, Mapping
from typing import Any

from ..utils.messages import suggestion, warn
from ..utils.textfiles import read_text
from . import AwqExtConfig, ExtConfig, Fp8ExtConfig
from .secrets import is_secret

FILE_LIMIT = 1_000_000
_PREFIX = "option."
_FP8_SCHEMES = {"fp8": ("static", "tensor"), "fp8_dynamic": ("dynamic", "channel"), "fp8_block": ("dynamic", "block")}


def _choice(*allowed: str) -> tuple[Callable[[str], Any], str]:
    return lambda text: allowed[allowed.index(text.lower())], f"one of {', '.join(allowed)}"


def _positive(text: str, *also: int) -> int:
    if int(text) < 1 and int(text) not in also:
        raise ValueError
    return int(text)


def _list(text: str) -> list[str]:
    return [item.strip() for item in text.split(",") if item.strip()]


# Each option's parser, and what it allows.
_OPTIONS: dict[str, tuple[Callable[[str], Any], str]] = {
    "quantize": _choice("awq", "fp8"),
    "awq_zero_point": _choice("true", "false"),
    "awq_block_size": (lambda text: _positive(text, -1), "a positive whole number, or -1"),
    "awq_weight_bit_width": _choice("4"),
    "awq_mm_version": _choice("gemm", "gemv", "marlin"),
    "awq_ignore_layers": (_list, ""),
    "fp8_activation_scheme": _choice("static", "dynamic"),
    "fp8_kv_cache_quant_targets": (lambda text: _list(text.lower()), ""),
    "fp8_ignore_patterns": (_list, ""),
    "fp8_scheme": _choice(*_FP8_SCHEMES),
    "fp8_ignore": (_list, ""),
    "calib_size": (_positive, "a positive whole number"),
}


def read_properties(path: str | os.PathLike[str] | None, environ: Mapping[str, str] | None = None) -> dict[str, str]:
    """The file's keys, overridden by the variables. Keys under `option.` are in lower case."""
    import javaproperties  # here, so that a command without serving options runs where it is not installed

    properties = {}
    try:
        pairs = [] if path is None else javaproperties.loads(read_text(path, FILE_LIMIT), list)
    except javaproperties.InvalidUEscapeError as error:
        raise ValueError(f"{path}: {error}. A backslash in a properties file is written twice.") from None
    for key, value in pairs:
        # By Java's rules any text is a properties file, so a file of another kind shows only in its keys.
        if not re.fullmatch(r"\w[^\s\"'{}<>]*", key):
            raise ValueError(f"{path}: expected key=value, and found the key {key[:60]!r}")
        properties[key.lower() if key.lower().startswith(_PREFIX) else key] = value.strip()
    for name, value in (os.environ if environ is None else environ).items():
        if name.startswith("OPTION_"):
            properties[_PREFIX + name.removeprefix("OPTION_").lower()] = value.strip()
    if path is not None and not properties:
        raise ValueError(f"{path} sets nothing, and no OPTION_* variable does")
    return properties


def _parsed(properties: dict[str, str]) -> dict[str, Any]:
    values = {}
    for key, text in properties.items():
        name = re.sub(r"^options?[._]", "", key.lower())
        if key == _PREFIX + name and name in _OPTIONS:
            parse, allowed = _OPTIONS[name]
            try:
                values[name] = parse(text)
            except ValueError:
                raise ValueError(f"{key} is {text!r}; it must be {allowed}") from None
        elif name.startswith(("awq", "fp8")) or suggestion(name, _OPTIONS, 0.85):
            known = [_PREFIX + option for option in _OPTIONS]
            raise ValueError(
                f"{key} is not an option.{suggestion(_PREFIX + name, known, 0.85)} These are: {', '.join(known)}"
            )
    return values


def config_from_properties(properties: dict[str, str], **shared: Any) -> ExtConfig:
    values = _parsed(properties)
    method = values.pop("quantize", "awq")
    if idle := [
        _PREFIX + name for name in values if not name.startswith(method) and (name, method) != ("calib_size", "fp8")
    ]:
        warn(f"{', '.join(idle)}: no effect with option.quantize={method}.")
    lists = ["awq_ignore_layers"] if method == "awq" else ["fp8_ignore_patterns", "fp8_ignore"]
    skips = [*shared.pop("modules_to_not_convert", ()), *(name for key in lists for name in values.get(key, ()))]
    try:
        if method == "awq":
            zeros, version = values.get("awq_zero_point", "true") == "true", values.get("awq_mm_version", "gemm")
            return AwqExtConfig(
                4, values.get("awq_block_size", 128), zeros, version, modules_to_not_convert=skips, **shared
            )
        asked = values.get("fp8_activation_scheme")
        activations, granularity = _FP8_SCHEMES[
            values.get("fp8_scheme", "fp8_dynamic" if asked == "dynamic" else "fp8")
        ]
        if asked not in (None, activations):
            raise ValueError(
                f"option.fp8_scheme has {activations} activations, and option.fp8_activation_scheme is {asked}"
            )
        shared.setdefault("calib_size", values.get("calib_size", 512))
        shared.setdefault("kv_cache_quant_targets", values.get("fp8_kv_cache_quant_targets"))
        return Fp8ExtConfig(activations, granularity, modules_to_not_convert=skips, **shared)
    except ValueError as error:
        keys = {
            "group_size": ["awq_block_size"],
            "kv_cache_quant_targets": ["fp8_kv_cache_quant_targets"],
            "modules_to_not_convert": lists,
        }
        argument, _, rest = str(error).partition(" ")
        raise ValueError(
            f"{' or '.join(_PREFIX + key for key in keys[argument])} {rest}" if argument in keys else str(error)
        ) from None


def config_from_options(
    path: str | os.PathLike[str] | None = None, environ: Mapping[str, str] | None = None, **shared: Any
) -> ExtConfig:
    """The config that a `serving.properties` file and `OPTION_*` variables ask for, with DJL Serving's defaults.

    Args:
        path: The file, if there is one.
        environ: The variables, which override the file. By default, the process's own.
        **shared: More of the arguments that every config takes, such as `calibration_data`.
    """
    return config_from_properties(read_properties(path, environ), **shared)


def output_properties(properties: dict[str, str], quant_method: str) -> str:
    """The `serving.properties` of the quantized model."""
    import javaproperties

    kept = {key: value for key, value in properties.items() if key.removeprefix(_PREFIX) not in _OPTIONS}
    for key in [key for key in kept if is_secret(key, kept[key])]:
        del kept[key]
        warn(f"{key} looks like a secret, so it is left out of the output's serving.properties.")
    # It names the float model. Without it, DJL serves the model that lies beside the file.
    kept.pop("option.model_id", None)
    return javaproperties.dumps(kept | {"option.quantize": quant_method}, timestamp=False)
