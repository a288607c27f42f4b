"""What all configs share. Every value is checked when the config is made, before any weight is read."""

import copy
import inspect
import numbers
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

from torch import nn
from transformers.utils.quantization_config import QuantizationConfigMixin

from hf_quant_kernels import Scheme, check_backend

from ..algorithms.recipe import Recipe
from ..data import sources
from ..formats import (
    FORMAT_VERSION,
    OUR_KEY,
    CheckpointError,
    CompressedCodec,
    HqqExtCodec,
    Writer,
    codec_for,
    our_section,
)
from ..formats.section import saved_settings
from ..utils.messages import parse_size, suggestion
from . import patterns

_SHARED = (
    "modules_to_not_convert",
    "overrides",
    "lm_head_bits",
    "calibration_data",
    "calib_size",
    "seed",
    "backend",
    "effort",
    "fold_scales",
    "embedding_bits",
    "kv_cache_quant_targets",
)
_NEVER_SAVED = ("calibration_data", "backend")
ONLY_EXPERTS = "gpt-oss's mxfp4 format holds only experts"  # the reason for a skip that needs no warning

if TYPE_CHECKING:
    from ..model.selection import Selection
    from .gguf.layout import Layout


def one_of(name: str, value: Any, allowed: tuple[Any, ...]) -> Any:
    for choice in allowed:
        is_alike = isinstance(value, bool) == isinstance(choice, bool)  # or True would pass for 1
        if isinstance(value, str | numbers.Real | None) and is_alike and value == choice:
            return choice
    raise ValueError(f"{name} must be one of {', '.join(map(repr, allowed))}, not {value!r}")


def _whole(name: str, value: Any, least: int, otherwise: str = "") -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise ValueError(f"{name} must be a whole number of at least {least}{otherwise}, not {value!r}")
    return int(value)


def checked_group_size(value: Any) -> int | None:
    return None if value in (None, -1) else _whole("group_size", value, 2, ", or -1 or None for one group a row")


def checked_target(target_bits: Any, most: int) -> float | None:
    if target_bits is not None and not (isinstance(target_bits, int | float) and 2 <= target_bits <= most):
        raise ValueError(f"target_bits must be a number from 2 to {most}, not {target_bits!r}")
    return target_bits


def checked_size(max_size: Any, nbits: int, usual_bits: int, target_bits: float | None) -> int | None:
    if max_size is None:
        return None
    if target_bits is not None or nbits != usual_bits:
        raise ValueError(
            f"max_size chooses the widths, so it does not go with {'target_bits' if target_bits else 'nbits'}"
        )
    return parse_size("max_size", max_size)


def checked_patterns(argument: str, value: Any) -> list[str]:
    if isinstance(value, str):
        value = [value]
    if not isinstance(value, Iterable | None):
        raise ValueError(f"{argument} must be a list of names or patterns, not {value!r}")
    names = [patterns.check(pattern, argument) for pattern in value or ()]
    return sorted(names) if isinstance(value, set | frozenset) else names


def _checked_cache_targets(value: Any) -> list[str] | None:
    targets = checked_patterns("kv_cache_quant_targets", value)
    if targets and set(targets) != {"k_proj", "v_proj"}:
        raise ValueError(
            'kv_cache_quant_targets must be ["k_proj", "v_proj"], as servers quantize keys and values together, '
            f"not {targets}"
        )
    return targets or None


class ExtConfig(QuantizationConfigMixin):
    """The arguments that every method takes.

    Args:
        modules_to_not_convert: Layers to keep in floating point, besides the defaults: whole path segments, globs,
            `re:` patterns or class names.
        overrides: Maps such a pattern to settings for its layers. Naming a part that is skipped by default opts it in.
        lm_head_bits: 4 or 8 quantizes the output head, and an embedding that is tied to it.
        calibration_data: `"builtin"`, `"self"`, a file, a folder, a data set or its name, or a list of samples. Never
            saved.
        calib_size: The most samples to calibrate on.
        seed: Seeds the text that the model writes, and the choice among samples.
        backend: `"auto"`, `"triton"`, `"cpu"` or `"reference"`. Never saved.
        effort: `"fast"`, `"balanced"` or `"best"`. From `"balanced"` on, weight-only methods need no data to calibrate.
        fold_scales: Whether channel scales are folded into norms and earlier layers. That loses less, but adapters for
            the float model no longer fit. None folds where data is given or needed.
        embedding_bits: 4 or 8 quantizes the tables of token embeddings. One that is tied to the head needs
            `lm_head_bits` too, and is then stored once, which only we read.
        kv_cache_quant_targets: `["k_proj", "v_proj"]` calibrates the scales of an FP8 key-value cache.
    """

    method: ClassVar[str]
    per_layer: ClassVar[tuple[str, ...]] = ()  # the arguments that `overrides` may set
    has_free_groups = True  # an integer group may shrink to a narrow layer's width
    may_be_served = True  # by vLLM, whose limits then deserve a warning
    only_overrides = False  # layers that no override names stay in floating point
    packs_tables = False  # the head and the embeddings are quantized as any other layer
    layout: "Layout | None" = None  # of the GGUF file that the work is for
    max_size: int | None = None
    sets_only_backend: bool
    source: "ExtConfig | None" = None  # that of the checkpoint that it is applied to, if that is quantized

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        config = super().__new__(cls)
        # Beside a checkpoint of its own method, such a config only loads. `nbits=4` asks for more, default or not.
        config.sets_only_backend = not args and kwargs.keys() <= {"backend"}
        return config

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
        effort: str = "balanced",
        fold_scales: bool | None = None,
        embedding_bits: int | None = None,
        kv_cache_quant_targets: Iterable[str] | None = None,
        **unknown: Any,
    ) -> None:
        if unknown:
            name, known = next(iter(unknown)), self.arguments()
            raise TypeError(
                f"{type(self).__name__} has no argument {name!r}.{suggestion(name, known)} It takes {', '.join(known)}."
            )
        check_backend(backend)
        self.quant_method = f"{self.method}_ext"
        self.modules_to_not_convert = checked_patterns("modules_to_not_convert", modules_to_not_convert)
        self.overrides = self._checked_overrides(overrides)
        self.lm_head_bits = one_of("lm_head_bits", lm_head_bits, (None, 4, 8))
        self.calibration_data = sources.checked(calibration_data)
        self.calib_size = None if calib_size is None else _whole("calib_size", calib_size, 1)
        self.seed = _whole("seed", seed, 0)
        self.backend = backend
        self.effort = one_of("effort", effort, ("fast", "balanced", "best"))
        self.fold_scales = one_of("fold_scales", fold_scales, (None, False, True))
        self.embedding_bits = one_of("embedding_bits", embedding_bits, (None, 4, 8))
        self.kv_cache_quant_targets = _checked_cache_targets(kv_cache_quant_targets)
        self.stored: dict[str, Any] | None = None  # the checkpoint's `quantization_config`, once there is one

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
            if name := next((name for name in settings if name not in self.per_layer), None):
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

    def embedding_scheme(self) -> Scheme:
        """Symmetric, which is all that vLLM's lookup reads."""
        return Scheme(8, None, 1, "none") if self.embedding_bits == 8 else Scheme(4, 32, 1, "none")

    def recipe(self) -> Recipe:
        raise NotImplementedError

    def writer(self) -> type[Writer]:
        """The first choice of format for saving."""
        return CompressedCodec

    def fit(self, selection: "Selection") -> None:
        """Adjusts the chosen layers and schemes to what the method allows."""

    @property
    def reads_weights_first(self) -> bool:
        """Whether `fit_to_weights` must see all the float weights before any is solved."""
        return False

    def fit_to_weights(self, model: nn.Module, selection: "Selection") -> None:
        """As `fit`, for what only the values can tell."""

    def holds_any_scales(self, scheme: Scheme) -> bool:
        """Whether the output can store a weight of this scheme that another solver has made."""
        return True

    @property
    def needs_data(self) -> bool:
        return self.calibration_data is not None

    @property
    def calibrates(self) -> bool:
        """Whether it tries to. Unless it `needs_data`, it does without where calibration cannot run."""
        return self.needs_data or self.effort == "best" or (self.effort == "balanced" and self.recipe().gains_from_text)

    def _settings(self, changes: Mapping[str, Any]) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.per_layer} | dict(changes)

    def section(self) -> dict[str, Any]:
        """Our key in `quantization_config`."""
        saved = [name for name in self.arguments() if name not in _NEVER_SAVED and hasattr(self, name)]
        settings = copy.deepcopy({name: getattr(self, name) for name in saved})
        return {"format_version": FORMAT_VERSION, "method": self.method, "settings": settings}

    def to_dict(self) -> dict[str, Any]:
        return copy.deepcopy(self.stored) or {"quant_method": HqqExtCodec.name, OUR_KEY: self.section()}

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], return_unused_kwargs: bool = False, **kwargs: Any) -> Any:
        section = our_section(config_dict)
        if section is None and "quant_method" not in config_dict:
            config = cls(**config_dict)
        else:
            section = section or {}
            settings = saved_settings(section)
            solver = settings.pop("solver", None)  # a checkpoint opens without the library that solved it
            try:
                if unsaved := settings.keys() & set(_NEVER_SAVED):
                    raise ValueError(f"{unsaved.pop()} is never saved")
                config = METHODS.get(section.get("method", ""), ImportedConfig)(**settings)
            except (TypeError, ValueError) as error:
                raise CheckpointError(f"quantization_config.{OUR_KEY}.settings is damaged: {error}") from None
            if solver is not None:
                config.solver = solver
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


class ImportedConfig(ExtConfig):
    """Stands for a checkpoint that another tool quantized."""

    method = "imported"

    def writer(self) -> type[Writer]:
        codec = codec_for(self.to_dict())
        return codec if issubclass(codec, Writer) and codec.saves_as_itself else super().writer()


METHODS: dict[str, type[ExtConfig]] = {}
_Config = TypeVar("_Config", bound=type[ExtConfig])


def register_method(config_class: _Config) -> _Config:
    """Makes a method known to transformers, to the command line, and to the checkpoints that name it."""
    METHODS[config_class.method] = config_class
    return config_class
