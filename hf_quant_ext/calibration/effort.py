"""What each `effort` does, with and without the user's data."""

import math
import statistics
from collections.abc import Iterable
from typing import NamedTuple

import torch

from hf_quant_kernels import Scheme
from hf_quant_kernels.timing import eager_seconds

from ..config import ExtConfig
from ..data.samples import DEFAULT_TOKENS
from ..model.structure import Layer

# The default treats wider layers as several side by side, so that a weight costs no more in a larger model.
_BALANCED_WIDTH = 4096
# Of the built-in text, it takes so many tokens for each column of the usual layer, up to a limit.
_TOKENS_A_COLUMN, _MOST_TOKENS = 3, 4096
# Up to this width, it takes one sample of each length. The peers are quickest on such models.
_NARROW, _FEWEST_TOKENS = 768, 2048
# A weight's cost in multiplications: this many for each token, and this many to search its range and round it.
_PASSES, _SOLVING = 6, 8000
_WITH_GRADIENTS = 3
# Short of memory, it takes only this many tokens, and solves only this many columns together.
_REDUCED_SIZES = (2048, 1024, 512)


class Effort(NamedTuple):
    builtin_tokens: int | None  # None: all of the text
    writes: bool  # the model writes samples too, if it can
    folds: bool
    compensates_errors: bool
    uses_gradients: bool
    widest_hessian: int | None
    is_reduced: bool = False  # to fit in memory
    cheap_tokens: int = 0  # of the built-in text, where they cost little

    def on_accelerator(self) -> "Effort":
        return self._replace(builtin_tokens=self.builtin_tokens and max(self.builtin_tokens, self.cheap_tokens))

    def reduced(self) -> list["Effort"]:
        """What to try in turn where this does not fit in memory. Only the default may give way."""
        if self.widest_hessian is None or not self.builtin_tokens:
            return []
        return [
            self._replace(builtin_tokens=min(size, self.builtin_tokens), widest_hessian=size, is_reduced=True)
            for size in _REDUCED_SIZES
        ]

    def panel_count(self, width: int, schemes: Iterable[Scheme], super_block: int | None = None) -> int:
        """Into how many equal runs of whole groups and whole words a layer's columns are cut."""
        if self.widest_hessian is None or width <= self.widest_hessian:
            return 1
        unit = math.lcm(32, *(scheme.column_unit(width) for scheme in schemes))
        counts = range(-(-width // self.widest_hessian), width // unit + 1)
        if super_block and width % super_block == 0:
            # More would be so narrow that one panel is better, whatever it costs.
            unit, counts = super_block, counts[:4]
        return next((count for count in counts if width % (count * unit) == 0), 1)


def _balanced_tokens(layers: list[Layer]) -> int:
    width = statistics.median_low([layer.shape[-1] for layer in layers] or [0])
    return _FEWEST_TOKENS if width <= _NARROW else min(_TOKENS_A_COLUMN * width, _MOST_TOKENS)


def _cheap_tokens(layers: list[Layer]) -> int:
    """Each expert sees only a share of them, so experts get all that there are."""
    width = statistics.median_low([layer.shape[-1] for layer in layers] or [0])
    if width <= _NARROW:
        return 0
    return DEFAULT_TOKENS if any(x.is_experts for x in layers) else min(_TOKENS_A_COLUMN * width, DEFAULT_TOKENS)


def effort_of(config: ExtConfig, layers: list[Layer]) -> Effort:
    is_best, is_fast = config.effort == "best", config.effort == "fast"
    recipe = config.recipe()
    return Effort(
        builtin_tokens=None if is_best else 0 if is_fast else max(_balanced_tokens(layers), recipe.least_tokens),
        writes=is_best and config.calibration_data is None,
        folds=config.needs_data if config.fold_scales is None else config.fold_scales,
        compensates_errors=not is_fast,
        uses_gradients=is_best and recipe.row_solver is not None,
        widest_hessian=None if is_best or config.needs_data else _BALANCED_WIDTH,
        cheap_tokens=_cheap_tokens(layers),
    )


def estimated_seconds(devices: dict[Layer, torch.device], tokens: int, effort: Effort) -> float:
    """From the time of a matmul on the first device. It may be off by a factor of two."""
    weights = sum(layer.numel for layer in devices)
    if weights * tokens < 1e11:  # not worth timing
        return 0.0
    device = next(iter(devices.values()))
    side = 1024 if device.type == "cpu" else 4096
    square = torch.ones(side, side, dtype=torch.float32, device=device)
    each = eager_seconds(lambda: square @ square, device) / side**3
    return weights * each * (_PASSES * tokens + _SOLVING) * (_WITH_GRADIENTS if effort.uses_gradients else 1)
