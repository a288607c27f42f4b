"""What every budget does, and what it knows of the cost of an error in a layer."""

from collections.abc import Mapping

from ..algorithms.allocation import Sensitivity
from ..model.selection import Selection
from ..model.structure import Layer
from ..utils.messages import size

Sensitivities = Mapping[Layer, Sensitivity]

# GPTQ and error compensation take most of the error out of the blocks, and little out of a head or an embedding.
_TABLE_COST = 2.0
# Where nothing can be measured, a weight of a head or an embedding is taken to cost this many of the others.
_GUESS_FOR_TABLES = 4.0


class Budget:
    """Chooses layers' schemes in a selection."""

    is_required = True  # the user asked for it. Otherwise the layers have schemes that will do.

    def free(self) -> list[Layer]:
        """Those whose sensitivities it needs."""
        raise NotImplementedError

    def spend(self, sensitivities: Sensitivities) -> None:
        raise NotImplementedError


def guessed_sensitivities(layers: list[Layer], selection: Selection) -> Sensitivities:
    return {x: Sensitivity(x.numel * (_GUESS_FOR_TABLES if x in selection.tables else 1)) for x in layers}


def error_costs(sensitivities: Sensitivities, selection: Selection) -> Sensitivities:
    return {layer: cost.times(_TABLE_COST if layer in selection.tables else 1) for layer, cost in sensitivities.items()}


def too_small(max_size: int, least: int) -> ValueError:
    return ValueError(
        f"max_size={size(max_size)} cannot be met. The smallest that these settings can make of this model "
        f"is {size(least)} ({least} bytes)."
    )
