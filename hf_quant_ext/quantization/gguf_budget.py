"""`max_size` for a GGUF file: each tensor's type, from what an error in it costs."""

import math
from collections.abc import Mapping

from hf_quant_kernels import Scheme

from ..algorithms.allocation import Option, choose
from ..algorithms.ggml_types import GGML_TYPES, Q4_0, Q5_1, GgmlType
from ..config.gguf import GgufConfig
from ..model.selection import Selection
from ..model.structure import Layer
from ..utils.messages import size, warn
from .costs import Sensitivities, error_costs, guessed_sensitivities, too_small

# Another type of their size, or a smaller one, loses less.
_NEVER_CHOSEN = (Q4_0, Q5_1)


class GgufBudget:
    """Layers whose overrides set a type keep it. None gets wider codes than its source has."""

    def __init__(self, config: GgufConfig, selection: Selection, source: Mapping[str, Scheme]) -> None:
        """Gives the layers types from guessed sensitivities, or raises ValueError if no choice fits."""
        assert config.layout is not None and config.max_size is not None
        self._selection, by_name = selection, {layer.name: layer for layer in selection.chosen()}
        types = config.tensor_types(selection.schemes)
        self._left = config.max_size - config.layout.nbytes(types)
        # The layers that have one type, and its price in bytes for each that they may have.
        self._groups: list[tuple[list[Layer], dict[GgmlType, int]]] = []
        for names, tensors in config.layout.groups(selection.schemes):
            if any("gguf_type" in selection.changes[name] for name in names):
                continue
            layers, weights = [by_name[name] for name in names], sum(math.prod(x.shape) for x in tensors)
            kinds = [kind for kind in GGML_TYPES if kind.divides(tensors[0].shape[-1]) and kind not in _NEVER_CHOSEN]
            most = max(kinds[0].scheme.bits, min((source[x.key].bits for x in layers if x.key in source), default=8))
            self._groups.append((layers, {kind: kind.nbytes(weights) for kind in kinds if kind.scheme.bits <= most}))
            self._left += types[tensors[0].name].nbytes(weights)
        if (spare := self._left - sum(min(prices.values()) for _, prices in self._groups)) < 0:
            raise too_small(config.max_size, config.max_size - spare)
        if (unspent := self._left - sum(max(prices.values()) for _, prices in self._groups)) > 0.03 * config.max_size:
            warn(f"{size(unspent)} of max_size are left, as no tensor can use them.")
        self.spend(guessed_sensitivities(self.free(), selection))

    def free(self) -> list[Layer]:
        return [layer for layers, _ in self._groups for layer in layers]

    def spend(self, sensitivities: Sensitivities) -> None:
        costs = error_costs(sensitivities, self._selection)
        options = [
            [Option(price, kind.error * sum(costs[layer] for layer in layers)) for kind, price in prices.items()]
            for layers, prices in self._groups
        ]
        for (layers, prices), pick in zip(self._groups, choose(options, self._left), strict=True):
            self._selection.schemes |= {layer.name: list(prices)[pick].scheme for layer in layers}
