"""The trellis method."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from hf_quant_kernels import Scheme
from hf_quant_kernels.scheme import trellis_scheme
from hf_quant_kernels.trellis import TILE

from ..algorithms.recipe import Recipe
from ..algorithms.trellis import TRELLIS, TRELLIS_ERRORS, TRELLIS_GPTQ
from ..algorithms.yaqa import YAQA
from ..formats import HqqExtCodec, Writer
from ..utils.messages import format_names, warn
from .base import ExtConfig, checked_size, checked_target, one_of, register_method
from .rotation import LEAST_TOKENS

if TYPE_CHECKING:
    from ..model.selection import Selection


@register_method
class TrellisExtConfig(ExtConfig):
    """Trellis-coded weights, which lose the least for their size, and run only on our kernels. It needs no data.

    Args:
        nbits: 2, 3 or 4.
        target_bits: An average width such as 2.5. Each layer's width is then chosen by measured sensitivity.
        max_size: The most that the saved weights may take. See `HqqExtConfig`.
        **shared: See `ExtConfig`.
    """

    method = "trellis"
    per_layer = ("nbits",)
    may_be_served = False  # our plugin, which it needs, runs siblings that differ

    def __init__(
        self, nbits: int = 3, *, target_bits: float | None = None, max_size: int | str | None = None, **shared: Any
    ) -> None:
        self.nbits = one_of("nbits", nbits, tuple(TRELLIS_ERRORS))
        self.target_bits = checked_target(target_bits, max(TRELLIS_ERRORS))
        self.max_size = checked_size(max_size, self.nbits, 3, target_bits)
        super().__init__(**shared)

    @property
    def needs_data(self) -> bool:
        return super().needs_data or self.target_bits is not None

    def scheme(self, changes: Mapping[str, Any], experts: bool = False) -> Scheme:
        return trellis_scheme(self._settings(changes)["nbits"])

    def recipe(self) -> Recipe:
        # No scaling: each layer has column scales of its own, so nothing is folded, and adapters always fit.
        return Recipe(
            TRELLIS,
            TRELLIS_GPTQ,
            target_bits=self.target_bits,
            gains_from_text=True,
            row_solver=YAQA,
            least_tokens=LEAST_TOKENS,
            width_errors=TRELLIS_ERRORS,
        )

    def writer(self) -> type[Writer]:
        return HqqExtCodec

    def fit(self, selection: "Selection") -> None:
        """Where tiles do not fit, integers take their place, with one more bit to make up for their loss."""
        coded = [layer for layer in selection.chosen() if selection.schemes[layer.name].is_trellis]
        if odd := [layer for layer in coded if layer.shape[-2] % TILE or layer.shape[-1] % TILE]:
            names = format_names(layer.name for layer in odd)
            warn(f"A trellis needs sides that {TILE} divides. These get integers of one more bit instead: {names}.")
        for layer in odd:
            group = next((size for size in (64, 32, 16) if layer.shape[-1] % size == 0), None)
            selection.schemes[layer.name] = Scheme(selection.schemes[layer.name].bits + 1, group)
