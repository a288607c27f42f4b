"""The methods. Each config checks its arguments, and gives its layers' schemes and its recipe."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar

from hf_quant_kernels import Scheme
from hf_quant_kernels.scheme import ZERO_POINTS

from ..algorithms import hqq_library
from ..algorithms.gptq import GPTQ
from ..algorithms.recipe import Recipe
from ..algorithms.scaling import AWQ, SMOOTHQUANT
from ..algorithms.solve import HQQ, RTN, SCALE_SEARCH
from ..algorithms.yaqa import YAQA
from ..data.sources import BUILTIN
from ..formats import AwqCodec, Mxfp4Codec, Writer
from ..formats.fp4 import fp4_scheme
from ..utils.messages import format_names, warn
from .base import (
    ONLY_EXPERTS,
    ExtConfig,
    checked_group_size,
    checked_patterns,
    checked_size,
    checked_target,
    one_of,
    register_method,
)
from .rotation import RotatingConfig

if TYPE_CHECKING:
    from ..model.selection import Selection

FP8_BLOCK = 128


@register_method
class HqqExtConfig(RotatingConfig):
    """Weights of a few bits. It needs no data: by default it runs GPTQ on a built-in text.

    `effort="fast"` runs HQQ on searched ranges, with no text. With `calibration_data`, AWQ scaling comes before GPTQ.

    Args:
        nbits: 1 to 6, or 8.
        group_size: How many weights share a scale. -1 or None is a whole row.
        axis: 1 groups along a row and 0 along a column.
        zero_point: `"int"`, which every server reads, `"float"`, as in classic HQQ, or `"none"` for symmetric grids.
        solver: `"auto"` is ours. `"reference"` calls the hqq library, which finds float zeros.
        target_bits: An average width such as 3.5. Each layer's width is then chosen by measured sensitivity.
        rotate: Puts each layer's inputs through a Hadamard transform, which loses about a quarter less. Stock
            transformers cannot open the result, and vLLM cannot shard it.
        max_size: The most that the saved weights may take, such as `"4.5GB"`. Widths, groups, the head and the
            embeddings are then chosen by measured sensitivity.
        **shared: See `ExtConfig`.
    """

    method = "hqq"
    per_layer = ("nbits", "group_size", "axis", "zero_point", "rotate")

    def __init__(
        self,
        nbits: int = 4,
        group_size: int | None = 64,
        axis: int = 1,
        zero_point: str = "int",
        solver: str = "auto",
        *,
        target_bits: float | None = None,
        rotate: bool = False,
        max_size: int | str | None = None,
        **shared: Any,
    ) -> None:
        self.nbits = one_of("nbits", nbits, (1, 2, 3, 4, 5, 6, 8))
        self.group_size = checked_group_size(group_size)
        self.axis = one_of("axis", axis, (0, 1))
        self.zero_point = one_of("zero_point", zero_point, ZERO_POINTS)
        self.solver = one_of("solver", solver, ("auto", "reference"))
        self.target_bits = checked_target(target_bits, 8)
        self.max_size = checked_size(max_size, self.nbits, 4, target_bits)
        if self.max_size and axis == 0:
            raise ValueError("max_size needs axis=1")
        self.rotate = one_of("rotate", rotate, (False, True))
        super().__init__(**shared)
        if solver == "reference":
            hqq_library.quantizer()
            if self.needs_data:
                raise ValueError('solver="reference" cannot use calibration_data or target_bits')
            if "none" in (zero_point, *(settings.get("zero_point") for settings in self.overrides.values())):
                raise ValueError('solver="reference" finds float zeros, so it cannot have zero_point="none"')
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
        scheme = Scheme(bits, settings["group_size"], settings["axis"], zeros)  # type: ignore[arg-type]
        return scheme._replace(rotation=self._rotation(changes, experts))

    def head_scheme(self) -> Scheme:
        return self.scheme({"nbits": self.lm_head_bits, "axis": 1})

    def recipe(self) -> Recipe:
        return Recipe(
            hqq_library.HQQ_LIBRARY if self.solver == "reference" else HQQ,
            GPTQ,
            AWQ,
            self.target_bits,
            gains_from_text=True,
            row_solver=YAQA,
            least_tokens=self._least_tokens,
        )


@register_method
class AwqExtConfig(ExtConfig):
    """AWQ scaling and then GPTQ at 4 bits, saved in the `awq` GEMM format. It calibrates on `"self"` by default.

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
        self.bits = one_of("bits", bits, (4,))
        self.group_size = checked_group_size(group_size)
        self.zero_point = one_of("zero_point", zero_point, (True, False))
        self.version = one_of("version", str(getattr(version, "value", version)).lower(), ("gemm", "gemv", "marlin"))
        super().__init__(**shared)

    @property
    def needs_data(self) -> bool:
        return True

    def scheme(self, changes: Mapping[str, Any], experts: bool = False) -> Scheme:
        return Scheme(self.bits, self.group_size, 1, "int" if self._settings(changes)["zero_point"] else "none")

    def head_scheme(self) -> Scheme:
        return self.scheme({}) if self.lm_head_bits == 4 else super().head_scheme()

    def recipe(self) -> Recipe:
        return Recipe(HQQ, GPTQ, AWQ, row_solver=YAQA)

    def writer(self) -> type[Writer]:
        return AwqCodec

    def fit(self, selection: "Selection") -> None:
        """The format has one group size for the whole model, and packs eight rows into a word."""
        odd = [layer for layer in selection.chosen() if layer.shape[-2] % (16 if layer.is_experts else 8)]
        if odd:
            names = format_names(layer.name for layer in odd)
            warn(f"The awq format needs output widths that 8 divides. These stay in floating point: {names}.")
        for layer in odd:
            selection.skip(layer, "8 does not divide its output width")
        if self.version != "gemm":
            warn(f"version={self.version!r} writes the GEMM layout, which servers repack for their own kernels.")
        layers = [layer for layer in selection.chosen() if selection.schemes[layer.name].bits == 4]
        if self.group_size != 128:
            return
        covered = {size: sum(layer.numel for layer in layers if layer.shape[-1] % size == 0) for size in (128, 64, 32)}
        size = max(covered, key=lambda size: (covered[size], size))
        if size != 128:
            warn(f"A group size of 128 does not divide this model's layers, so it steps down to {size}.")
            self.group_size = size
            for layer in layers:
                selection.schemes[layer.name] = selection.schemes[layer.name]._replace(group_size=size)


class _EightBitConfig(ExtConfig):
    per_layer: ClassVar[tuple[str, ...]] = ("activation_scheme", "weight_granularity")
    number: ClassVar[str]
    granularities: ClassVar[tuple[str, ...]]

    def _set(self, activation_scheme: str, weight_granularity: str) -> None:
        self.activation_scheme = one_of("activation_scheme", activation_scheme, ("dynamic", "static"))
        self.weight_granularity = one_of("weight_granularity", weight_granularity, self.granularities)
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

    def fit(self, selection: "Selection") -> None:
        super().fit(selection)
        has_experts = any(layer.is_experts for layer in selection.chosen())
        if has_experts and (self.activation_scheme == "static" or self.weight_granularity == "tensor"):
            warn("Experts get a weight scale a channel and dynamic activations, the form of them that vLLM runs.")


@register_method
class W8A8ExtConfig(_EightBitConfig, RotatingConfig):
    """int8 weights and activations. With data it runs SmoothQuant and then GPTQ.

    Args:
        activation_scheme: `"dynamic"` finds a scale for each token. `"static"` calibrates one for each layer.
        weight_granularity: One weight scale a `"channel"`, or one a `"tensor"`.
        force_static: Keeps every layer static, even those that a static scale damages.
        rotate: Spreads large inputs with a Hadamard transform before they are rounded. See `HqqExtConfig`.
        **shared: See `ExtConfig`.
    """

    method, number, granularities = "w8a8", "int", ("channel", "tensor")
    per_layer = (*_EightBitConfig.per_layer, "rotate")

    def __init__(
        self,
        activation_scheme: str = "dynamic",
        weight_granularity: str = "channel",
        *,
        force_static: bool = False,
        rotate: bool = False,
        **shared: Any,
    ) -> None:
        self._set(activation_scheme, weight_granularity)
        self.force_static = one_of("force_static", force_static, (False, True))
        self.rotate = one_of("rotate", rotate, (False, True))
        super().__init__(**shared)

    def scheme(self, changes: Mapping[str, Any], experts: bool = False) -> Scheme:
        return super().scheme(changes, experts)._replace(rotation=self._rotation(changes, experts))

    def recipe(self) -> Recipe:
        return Recipe(RTN, GPTQ, SMOOTHQUANT, force_static=self.force_static)


@register_method
class Fp8ExtConfig(_EightBitConfig):
    """float8 e4m3 weights and activations. With data it runs GPTQ.

    Args:
        activation_scheme: `"dynamic"` finds a scale for each token. `"static"` calibrates one for each layer.
        weight_granularity: One weight scale a `"channel"`, a `"tensor"` or a 128x128 `"block"`.
        kv_cache_quant_targets: See `ExtConfig`. Here it calibrates the weights too, on `"self"` by default.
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
        super().__init__(kv_cache_quant_targets=kv_cache_quant_targets, **shared)
        self.modules_to_not_convert += checked_patterns("ignore_patterns", ignore_patterns)

    @property
    def needs_data(self) -> bool:
        return super().needs_data or bool(self.kv_cache_quant_targets)

    def recipe(self) -> Recipe:
        # No scaling, and no static scale that does harm: a float's precision does not depend on its scale.
        return Recipe(RTN, GPTQ, force_static=True)


@register_method
class Fp4ExtConfig(RotatingConfig):
    """float4 e2m1 weights, in the formats that Blackwell GPUs multiply. By default it runs GPTQ on a built-in text.

    Args:
        format: `"nvfp4"` has an FP8 scale for 16 weights. `"mxfp4"` has a power of two for 32, and loses more.
        quantize_activations: Has servers round the inputs to FP4 too. NVFP4 calibrates a scale for that, on the
            built-in text unless there is `calibration_data`. Our own kernels never round them.
        rotate: Puts each layer's inputs through a Hadamard transform. See `HqqExtConfig`.
        **shared: See `ExtConfig`.
    """

    method = "fp4"
    per_layer = ("quantize_activations", "rotate")

    def __init__(
        self, format: str = "nvfp4", quantize_activations: bool = False, *, rotate: bool = False, **shared: Any
    ) -> None:
        self.format = one_of("format", format, ("nvfp4", "mxfp4"))
        self.quantize_activations = one_of("quantize_activations", quantize_activations, (False, True))
        self.rotate = one_of("rotate", rotate, (False, True))
        super().__init__(**shared)
        if self._has_input_scales and self.calibration_data is None:
            self.calibration_data = BUILTIN

    @property
    def _has_input_scales(self) -> bool:
        return any(self.scheme(changes).activations == "static" for changes in ({}, *self.overrides.values()))

    def scheme(self, changes: Mapping[str, Any], experts: bool = False) -> Scheme:
        scheme = fp4_scheme(self.format, self._settings(changes)["quantize_activations"])
        return scheme._replace(rotation=self._rotation(changes, experts))

    def recipe(self) -> Recipe:
        return Recipe(SCALE_SEARCH, GPTQ, AWQ, gains_from_text=True, row_solver=YAQA, least_tokens=self._least_tokens)

    def fit(self, selection: "Selection") -> None:
        """Servers read MXFP4 experts with interleaved rows only in gpt-oss's own format, which holds nothing else."""
        super().fit(selection)
        if not Mxfp4Codec.scheme_refusal(self.scheme({})) and any(x.is_interleaved for x in selection.chosen()):
            for layer in selection.chosen():
                if not layer.is_experts and not selection.changes[layer.name] and layer is not selection.head:
                    selection.skip(layer, ONLY_EXPERTS)
