"""Each tensor's type in a GGUF file, from what its weights' errors and llama.cpp's rounding of its inputs cost."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from hf_quant_kernels import Scheme

from ..algorithms.allocation import Option, Sensitivity, choose
from ..algorithms.ggml_types import GGML_TYPES, Q4_0, Q5_1, Q8_0, GgmlType
from ..config.gguf import GgufConfig
from ..model.selection import Selection
from ..model.structure import Layer
from ..utils.messages import size, warn
from .costs import Budget, Sensitivities, error_costs, guessed_sensitivities, too_small

# Another type of their size, or a smaller one, loses less.
_NEVER_CHOSEN = (Q4_0, Q5_1)
# In a file of one type, the head becomes Q8_0 if that removes this share of the loss.
_WORTH_A_WIDER_HEAD = 0.2


class _Group(NamedTuple):
    """Layers that have one type."""

    layers: list[Layer]
    weights: int
    usual: GgmlType
    kinds: list[GgmlType]  # all that it may have

    def loss(self, kind: GgmlType, costs: Mapping[Layer, Sensitivity]) -> float:
        return sum(costs[x].weights * kind.error + costs[x].inputs.get(kind.block_size, 0.0) for x in self.layers)


class _GgufBudget(Budget):
    """Layers whose overrides set a type keep it. None is given wider codes than its source has."""

    def __init__(self, config: GgufConfig, selection: Selection, source: Mapping[str, Scheme]) -> None:
        assert config.layout is not None
        self.config, self.selection = config, selection
        by_name, types = {x.name: x for x in selection.chosen()}, config.tensor_types(selection.schemes)
        self._groups: list[_Group] = []
        for names, tensors in config.layout.groups(selection.schemes, joins_gates=True):
            if not any("gguf_type" in selection.changes[name] for name in names):
                layers, usual = [by_name[name] for name in names], types[tensors[0].name]
                most = min((source[x.key].bits for x in layers if x.key in source), default=8)
                weights = sum(math.prod(tensor.shape) for tensor in tensors)
                self._groups.append(_Group(layers, weights, usual, self._kinds(usual, tensors[0].shape[-1], most)))

    def _kinds(self, usual: GgmlType, width: int, most_bits: int) -> list[GgmlType]:
        raise NotImplementedError

    def free(self) -> list[Layer]:
        return [layer for group in self._groups for layer in group.layers]

    def _give(self, group: _Group, kind: GgmlType) -> None:
        self.selection.schemes |= {layer.name: kind.scheme for layer in group.layers}

    def _share_out(self, groups: list[_Group], nbytes: int, sensitivities: Sensitivities) -> None:
        costs = error_costs(sensitivities, self.selection)
        options = [[Option(kind.nbytes(x.weights), x.loss(kind, costs)) for kind in x.kinds] for x in groups]
        for group, pick in zip(groups, choose(options, nbytes), strict=True):
            self._give(group, group.kinds[pick])


class _MaxSize(_GgufBudget):
    """Any types that fit."""

    def __init__(self, config: GgufConfig, selection: Selection, source: Mapping[str, Scheme]) -> None:
        """Gives the layers types from guessed sensitivities, or raises ValueError if no choice fits."""
        super().__init__(config, selection, source)
        assert config.layout is not None and config.max_size is not None
        fixed_bytes = config.layout.nbytes(config.tensor_types(selection.schemes)) - _usual_bytes(self._groups)
        self._nbytes = config.max_size - fixed_bytes
        if (spare := self._nbytes - sum(x.kinds[0].nbytes(x.weights) for x in self._groups)) < 0:
            raise too_small(config.max_size, config.max_size - spare)
        unspent = self._nbytes - sum(x.kinds[-1].nbytes(x.weights) for x in self._groups)
        if unspent > 0.03 * config.max_size:
            warn(f"{size(unspent)} of max_size are left, as no tensor can use them.")
        self.spend(guessed_sensitivities(self.free(), selection))

    def _kinds(self, usual: GgmlType, width: int, most_bits: int) -> list[GgmlType]:
        kinds = [kind for kind in GGML_TYPES if kind.divides(width) and kind not in _NEVER_CHOSEN]
        return [kind for kind in kinds if kind.scheme.bits <= max(most_bits, kinds[0].scheme.bits)]

    def spend(self, sensitivities: Sensitivities) -> None:
        self._share_out(self._groups, self._nbytes, sensitivities)


class _SameSize(_GgufBudget):
    """A mixture keeps its size. The bytes that its rules spend beyond the main type go where they remove most loss."""

    is_required = False

    def _kinds(self, usual: GgmlType, width: int, most_bits: int) -> list[GgmlType]:
        allowed = [kind for kind in self.config.mixture.allowed(width) if kind not in _NEVER_CHOSEN]
        return list(dict.fromkeys([usual, *(kind for kind in allowed if kind.scheme.bits <= most_bits)]))

    def spend(self, sensitivities: Sensitivities) -> None:
        # Of a layer that the text did not reach, nothing is known.
        reached = [x for x in self._groups if any(sensitivities[layer].weights for layer in x.layers)]
        self._share_out(reached, _usual_bytes(reached), sensitivities)


class _OneType(_GgufBudget):
    """Only the head may change. Its inputs have the largest outliers, and no later layer makes up for its errors."""

    is_required = False

    def _kinds(self, usual: GgmlType, width: int, most_bits: int) -> list[GgmlType]:
        return [usual]

    def free(self) -> list[Layer]:
        """The others are measured too, for the whole loss."""
        return super().free() if any(x.usual != Q8_0 for x in self._heads()) else []

    def _heads(self) -> list[_Group]:
        return [group for group in self._groups if self.selection.head in group.layers]

    def spend(self, sensitivities: Sensitivities) -> None:
        costs = error_costs(sensitivities, self.selection)
        whole = sum(group.loss(group.usual, costs) for group in self._groups)
        for head in self._heads():
            if head.loss(head.usual, costs) - head.loss(Q8_0, costs) > _WORTH_A_WIDER_HEAD * whole:
                self._give(head, Q8_0)


def _usual_bytes(groups: list[_Group]) -> int:
    return sum(group.usual.nbytes(group.weights) for group in groups)


def gguf_budget(config: GgufConfig, selection: Selection, source: Mapping[str, Scheme]) -> Budget:
    kind = _MaxSize if config.max_size is not None else _OneType if config.mixture.is_one_type else _SameSize
    return kind(config, selection, source)
