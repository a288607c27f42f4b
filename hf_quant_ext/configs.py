"""What the user asks for. Every value is checked when the config is made, before any weight is read."""

import copy
import inspect
import numbers
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

from transformers.utils.quantization_config import QuantizationConfigMixin

from hf_quant_kernels import Scheme, check_backend

from . import patterns
from .algorithms import hqq_library
from .calibration import sources
from .formats import FORMAT_VERSION, OUR_KEY, CheckpointError, our_section
from .messages import suggestion

_SHARED = ("modules_to_not_convert", "overrides", "lm_head_bits", "calibration_data", "calib_size", "seed", "backend")
_NEVER_SAVED = ("calibration_data", "backend")
FP8_BLOCK = 128


def _one_of(name: str, value: Any, allowed: tuple[Any, ...]) -> Any:
    for choice in allowed:
        comparable = isinstance(value, str | numbers.Real | None) and isinstance(value, bool) == isinstance(
            choice, bool
        )
        if comparable and value == choice:
            return choice
    raise ValueError(f"{name} must be one of {', '.join(map(repr, allowed))}, not {value!r}")


def _whole(name: str, value: Any, least: int, otherwise: str = "") -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise ValueError(f"{name} must be a whole number of at least {least}{otherwise}, not {value!r}")
    return int(value)


def _group_size(value: Any) -> int | None:
    return None if value in (None, -1) else _whole("group_size", value, 2, ", or -1 or None for one group a row")


def _names(argument: str, value: Any) -> list[str]:
    if isinstance(value, str):
        value = [value]
    if not isinstance(value, Iterable | None):
        raise ValueError(f"{argument} must be a list of names or patterns, not {value!r}")
    names = [patterns.check(pattern, argument) for pattern in value or ()]
    return sorted(names) if isinstance(value, set | frozenset) else names


class ExtConfig(QuantizationConfigMixin):
    """The arguments that every method takes.

    Args:
        modules_to_not_convert: Layers to keep in floating point, besides the defaults: whole path segments, globs,
            `re:` patterns or class names.
        overrides: Maps such a pattern to settings for its layers. Naming a part that is skipped by default opts it in.
        lm_head_bits: 4 or 8 quantizes the output head, and an embedding that is tied to it.
        calibration_data: `"self"`, a file, a folder, a data set or its name, or a list of samples. Never saved.
        calib_size: The most samples to calibrate on.
        seed: Seeds the text that the model writes, and the choice among samples.
        backend: `"auto"`, `"triton"`, `"cpu"` or `"reference"`. Never saved.
    """

    method: ClassVar[str]
    per_layer: ClassVar[tuple[str, ...]] = ()  # the arguments that `overrides` may set
    only_overrides = False  # layers that no override names stay in floating point

    def __init__(
        self,
        *,
        modules_to_not_convert: Iterable[str] | str | None = None,
        overrides: Mapping[str, Mapping[str, Any]] | None = None,
        lm_head_bits: int | None = None,
        calibration_data: Any = None,
        calib_size: int | None = None,
        seed: int = 0,
        backend: str = "auto",
        **unknown: Any,
    ) -> None:
        for name in unknown:
            known = self.arguments()
            raise TypeError(
                f"{type(self).__name__} has no argument {name!r}.{suggestion(name, known)} It takes {', '.join(known)}."
            )
        check_backend(backend)
        self.quant_method = f"{self.method}_ext"
        self.modules_to_not_convert = _names("modules_to_not_convert", modules_to_not_convert)
        self.overrides = self._checked_overrides(overrides)
        self.lm_head_bits = _one_of("lm_head_bits", lm_head_bits, (None, 4, 8))
        self.calibration_data = sources.checked(calibration_data)
        self.calib_size = None if calib_size is None else _whole("calib_size", calib_size, 1)
        self.seed = _whole("seed", seed, 0)
        self.backend = backend
        self.stored: dict[str, Any] | None = None  # the checkpoint's `quantization_config`, once there is one
        from .integrations import quantizers  # noqa: F401  (registers them)

    @classmethod
    def arguments(cls) -> list[str]:
        own = inspect.signature(cls.__init__).parameters.values()
        names = [p.name for p in own if p.kind is not p.VAR_KEYWORD and p.name not in ("self", *_SHARED)]
        return [*names, *_SHARED]

    def _checked_overrides(self, overrides: Any) -> dict[str, dict[str, Any]]:
        if not isinstance(overrides, Mapping | None):
            raise ValueError(f"overrides must map patterns to settings, not {overrides!r}")
        checked = {}
        for pattern, settings in (overrides or {}).items():
            if not isinstance(settings, Mapping):
                raise ValueError(f"overrides[{pattern!r}] must be a dict of settings, not {settings!r}")
            for name in settings.keys() - set(self.per_layer):
                raise ValueError(f"overrides[{pattern!r}] sets {name!r}; a layer can set {', '.join(self.per_layer)}")
            try:
                valid = type(self)(**{name: getattr(self, name) for name in self.per_layer} | dict(settings))
            except ValueError as error:
                raise ValueError(f"overrides[{pattern!r}]: {error}") from None
            checked[patterns.check(pattern, "overrides")] = {name: getattr(valid, name) for name in settings}
        return checked

    def scheme(self, changes: Mapping[str, Any], experts: bool = False) -> Scheme:
        """The scheme of a layer whose overrides are `changes`."""
        raise NotImplementedError

    def head_scheme(self) -> Scheme:
        return Scheme(8, None, 1, "none") if self.lm_head_bits == 8 else Scheme(4, 32)

    @property
    def needs_data(self) -> bool:
        return self.calibration_data is not None

    def _settings(self, changes: Mapping[str, Any]) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.per_layer} | dict(changes)

    def section(self) -> dict[str, Any]:
        """Our key in `quantization_config`."""
        saved = [name for name in self.arguments() if name not in _NEVER_SAVED and hasattr(self, name)]
        settings = copy.deepcopy({name: getattr(self, name) for name in saved})
        return {"format_version": FORMAT_VERSION, "method": self.method, "settings": settings}

    def to_dict(self) -> dict[str, Any]:
        return copy.deepcopy(self.stored) or {"quant_method": "hqq_ext", OUR_KEY: self.section()}

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], return_unused_kwargs: bool = False, **kwargs: Any) -> Any:
        section = our_section(config_dict)
        if section is None and "quant_method" not in config_dict:
            config = cls(**config_dict)
        else:
            section = section or {}
            # A checkpoint opens without the library that solved it.
            settings = {name: value for name, value in section.get("settings", {}).items() if name != "solver"}
            try:
                if unsaved := settings.keys() & set(_NEVER_SAVED):
                    raise ValueError(f"{unsaved.pop()} is never saved")
                config = METHODS.get(section.get("method", ""), ImportedConfig)(**settings)
            except (TypeError, ValueError) as error:
                raise CheckpointError(f"quantization_config.{OUR_KEY}.settings is damaged: {error}") from None
            if "solver" in section.get("settings", {}):
                config.solver = section["settings"]["solver"]
            if config_dict.keys() - {"quant_method", OUR_KEY} or not section:
                config.stored = copy.deepcopy(config_dict)
        unused = config.update(**kwargs)
        return (config, unused) if return_unused_kwargs else config

    def get_loading_attributes(self) -> dict[str, Any]:
        return {"backend": self.backend}

    def __iter__(self) -> Any:
        return iter(self.to_dict().items())

    def __deepcopy__(self, memo: dict[int, Any]) -> "ExtConfig":
        # transformers copies configs freely, and the data may be large or readable only once.
        clone = copy.copy(self)
        clone.__dict__.update(copy.deepcopy({k: v for k, v in vars(self).items() if k != "calibration_data"}, memo))
        return clone

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ExtConfig) and self.to_dict() == other.to_dict()

    def __repr__(self) -> str:
        settings = ", ".join(f"{name}={value!r}" for name, value in self.section()["settings"].items())
        return f"{type(self).__name__}({settings})"


class HqqExtConfig(ExtConfig):
    """Half-quadratic quantization of weights. It needs no data, and gains much from `calibration_data`.

    Args:
        nbits: 1, 2, 3, 4 or 8.
        group_size: How many weights share a scale. -1 or None is a whole row.
        axis: 1 groups along a row and 0 along a column.
        zero_point: `"int"`, which every server reads, or `"float"`, as in classic HQQ.
        solver: `"auto"` is ours. `"reference"` calls the hqq library, which finds float zeros.
        target_bits: An average width such as 3.5. Each layer's width is then chosen by measured sensitivity.
        **shared: See `ExtConfig`.
    """

    method = "hqq"
    per_layer = ("nbits", "group_size", "axis", "zero_point")

    def __init__(
        self,
        nbits: int = 4,
        group_size: int | None = 64,
        axis: int = 1,
        zero_point: str = "int",
        solver: str = "auto",
        *,
        target_bits: float | None = None,
        **shared: Any,
    ) -> None:
        self.nbits = _one_of("nbits", nbits, (1, 2, 3, 4, 8))
        self.group_size = _group_size(group_size)
        self.axis = _one_of("axis", axis, (0, 1))
        self.zero_point = _one_of("zero_point", zero_point, ("int", "float"))
        self.solver = _one_of("solver", solver, ("auto", "reference"))
        if target_bits is not None and not (isinstance(target_bits, int | float) and 2 <= target_bits <= 8):
            raise ValueError(f"target_bits must be a number from 2 to 8, not {target_bits!r}")
        self.target_bits = target_bits
        super().__init__(**shared)
        if solver == "reference":
            hqq_library.quantizer()
            if self.needs_data:
                raise ValueError('solver="reference" cannot use calibration_data or target_bits')
        if self.needs_data and 0 in (axis, *(settings.get("axis") for settings in self.overrides.values())):
            raise ValueError("calibration_data and target_bits need axis=1")

    @property
    def needs_data(self) -> bool:
        return super().needs_data or self.target_bits is not None

    def scheme(self, changes: Mapping[str, Any], experts: bool = False) -> Scheme:
        settings = self._settings(changes)
        bits, zeros = settings["nbits"], "float" if self.solver == "reference" else settings["zero_point"]
        # Marlin runs only symmetric 8-bit weights, and stock transformers opens only symmetric experts.
        if zeros == "int" and "zero_point" not in changes and (bits == 8 or (experts and bits == 4)):
            zeros = "none"
        return Scheme(bits, settings["group_size"], settings["axis"], zeros)  # type: ignore[arg-type]

    def head_scheme(self) -> Scheme:
        return self.scheme({"nbits": self.lm_head_bits, "axis": 1})


class AwqExtConfig(ExtConfig):
    """Activation-aware 4-bit quantization, saved in the `awq` GEMM format. It calibrates on `"self"` by default.

    Args:
        bits: 4, the one width that the format's readers take.
        group_size: How many weights share a scale. 128 steps down to 64 or 32 where it does not divide the model.
        zero_point: False makes every grid symmetric.
        version: `"gemm"`, `"gemv"` or `"marlin"`. All write the GEMM layout, which servers repack.
        **shared: See `ExtConfig`.
    """

    method = "awq"
    per_layer = ("zero_point",)

    def __init__(
        self, bits: int = 4, group_size: int | None = 128, zero_point: bool = True, version: str = "gemm", **shared: Any
    ) -> None:
        self.bits = _one_of("bits", bits, (4,))
        self.group_size = _group_size(group_size)
        self.zero_point = _one_of("zero_point", zero_point, (True, False))
        self.version = _one_of("version", str(getattr(version, "value", version)).lower(), ("gemm", "gemv", "marlin"))
        super().__init__(**shared)

    @property
    def needs_data(self) -> bool:
        return True

    def scheme(self, changes: Mapping[str, Any], experts: bool = False) -> Scheme:
        return Scheme(self.bits, self.group_size, 1, "int" if self._settings(changes)["zero_point"] else "none")

    def head_scheme(self) -> Scheme:
        return self.scheme({}) if self.lm_head_bits == 4 else super().head_scheme()


class _EightBitConfig(ExtConfig):
    per_layer = ("activation_scheme", "weight_granularity")
    number: ClassVar[Any]
    granularities: ClassVar[tuple[str, ...]]

    def _set(self, activation_scheme: str, weight_granularity: str) -> None:
        self.activation_scheme = _one_of("activation_scheme", activation_scheme, ("dynamic", "static"))
        self.weight_granularity = _one_of("weight_granularity", weight_granularity, self.granularities)
        if (weight_granularity, activation_scheme) == ("block", "static"):
            raise ValueError('no server reads weight_granularity="block" with static activations; use dynamic ones')

    @property
    def needs_data(self) -> bool:
        schemes = [self.activation_scheme, *(settings.get("activation_scheme") for settings in self.overrides.values())]
        return super().needs_data or "static" in schemes

    def scheme(self, changes: Mapping[str, Any], experts: bool = False) -> Scheme:
        settings = self._settings(changes)
        granularity, activations = settings["weight_granularity"], settings["activation_scheme"]
        if granularity == "block":
            return Scheme(8, FP8_BLOCK, 1, "none", "fp8", "dynamic", FP8_BLOCK)
        if experts:  # the one form that vLLM runs for both kinds of number
            granularity, activations = "channel", "dynamic"
        return Scheme(8, None, 1, "none", self.number, activations, None if granularity == "tensor" else 1)


class W8A8ExtConfig(_EightBitConfig):
    """int8 weights and activations.

    Args:
        activation_scheme: `"dynamic"` finds a scale for each token. `"static"` calibrates one for each layer.
        weight_granularity: One weight scale a `"channel"`, or one a `"tensor"`.
        force_static: Keeps every layer static, even those that a static scale damages.
        **shared: See `ExtConfig`.
    """

    method, number, granularities = "w8a8", "int", ("channel", "tensor")

    def __init__(
        self,
        activation_scheme: str = "dynamic",
        weight_granularity: str = "channel",
        *,
        force_static: bool = False,
        **shared: Any,
    ) -> None:
        self._set(activation_scheme, weight_granularity)
        self.force_static = _one_of("force_static", force_static, (False, True))
        super().__init__(**shared)


class Fp8ExtConfig(_EightBitConfig):
    """float8 e4m3 weights and activations.

    Args:
        activation_scheme: `"dynamic"` finds a scale for each token. `"static"` calibrates one for each layer.
        weight_granularity: One weight scale a `"channel"`, a `"tensor"` or a 128x128 `"block"`.
        kv_cache_quant_targets: `["k_proj", "v_proj"]` calibrates the scales of an FP8 key-value cache.
        ignore_patterns: Another name for `modules_to_not_convert`.
        **shared: See `ExtConfig`.
    """

    method, number, granularities = "fp8", "fp8", ("channel", "tensor", "block")

    def __init__(
        self,
        activation_scheme: str = "dynamic",
        weight_granularity: str = "channel",
        kv_cache_quant_targets: Iterable[str] | None = None,
        *,
        ignore_patterns: Iterable[str] | str | None = None,
        **shared: Any,
    ) -> None:
        self._set(activation_scheme, weight_granularity)
        self.kv_cache_quant_targets = _names("kv_cache_quant_targets", kv_cache_quant_targets) or None
        if self.kv_cache_quant_targets and set(self.kv_cache_quant_targets) != {"k_proj", "v_proj"}:
            raise ValueError(
                'kv_cache_quant_targets must be ["k_proj", "v_proj"], as servers quantize keys and values together, '
                f"not {self.kv_cache_quant_targets}"
            )
        super().__init__(**shared)
        self.modules_to_not_convert += _names("ignore_patterns", ignore_patterns)

    @property
    def needs_data(self) -> bool:
        return super().needs_data or bool(self.kv_cache_quant_targets)


class ImportedConfig(ExtConfig):
    """Stands for a checkpoint that another tool quantized."""

    method = "imported"


METHODS: dict[str, type[ExtConfig]] = {c.method: c for c in (HqqExtConfig, AwqExtConfig, W8A8ExtConfig, Fp8ExtConfig)}
