"""What every budget knows of the cost of an error in a layer."""

from collections.abc import Mapping

from ..model.selection import Selection
from ..model.structure import Layer
from ..utils.messages import size

# How much the model's output moves when each layer's weights do.
Sensitivities = Mapping[Layer, float]

# GPTQ and error compensation take most of the error out of the blocks, and little out of a head or an embedding.
_TABLE_COST = 2.0
# Where nothing can be measured, a weight of a head or an embedding is taken to cost this many of the others.
_GUESS_FOR_TABLES = 4.0


def guessed_sensitivities(layers: list[Layer], selection: Selection) -> Sensitivities:
    return {layer: layer.numel * (_GUESS_FOR_TABLES if layer in selection.tables else 1) for layer in layers}


def error_costs(sensitivities: Sensitivities, selection: Selection) -> dict[Layer, float]:
    return {layer: cost * (_TABLE_COST if layer in selection.tables else 1) for layer, cost in sensitivities.items()}


def too_small(max_size: int, least: int) -> ValueError:
    return ValueError(
        f"max_size={size(max_size)} cannot be met. The smallest that these settings can make of this model "
        f"is {size(least)} ({least} bytes)."
    )
