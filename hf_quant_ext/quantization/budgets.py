"""`target_bits` and `max_size`: each layer's scheme, from what an error in it costs."""

import copy
import warnings
from collections.abc import Mapping
from typing import NamedTuple, cast

from torch import nn

from hf_quant_kernels import Scheme

from ..algorithms.allocation import Option, choose, error_of
from ..checkpoints.card.compatibility import may_have_packed_head
from ..checkpoints.inventory import Carried
from ..config import ExtConfig
from ..config.gguf import GgufConfig
from ..model.embeddings import can_stand_alone, token_tables
from ..model.naming import StoredNames
from ..model.selection import Selection
from ..model.structure import Layer, fused_sets
from ..utils.messages import size, warn
from .costs import Budget, Sensitivities, error_costs, guessed_sensitivities, too_small
from .gguf_budget import gguf_budget
from .selection import select
from .sizes import Sizes
from .source import QuantizedSource

_GROUPS, _USUAL_GROUP = (32, 64, 128), 64
_MARLIN_WIDTHS = (4, 8)
_TABLE_WIDTHS = (3, 4, 5, 6, 8)
# Float embeddings that take more of the limit than this cost more than the readers that need them are worth.
_MOST_FOR_EMBEDDINGS = 0.1


def _with_width(config: ExtConfig, selection: Selection, layer: Layer, bits: int) -> Scheme:
    """Zeros follow the width, and all else stays as it was fitted to the layer."""
    scheme = config.scheme(selection.changes[layer.name] | {"nbits": bits}, layer.is_experts)
    fitted = selection.schemes[layer.name]
    return fitted._replace(
        bits=bits, zero_point=scheme.zero_point if scheme.number == fitted.number else fitted.zero_point
    )


class _WidthBudget(Budget):
    """Layers whose overrides set `nbits` keep it, and count toward the limit. None gets more bits than its source."""

    def __init__(self, config: ExtConfig, selection: Selection, source: Mapping[str, Scheme]) -> None:
        self.config, self.selection, self._source = config, selection, source

    def counted(self) -> list[Layer]:
        raise NotImplementedError

    def limit(self) -> float:
        raise NotImplementedError

    def price(self, layer: Layer, scheme: Scheme) -> int:
        raise NotImplementedError

    def candidates(self, layer: Layer) -> list[Scheme]:
        raise NotImplementedError

    def is_fixed(self, layer: Layer) -> bool:
        return "nbits" in self.selection.changes[layer.name] or layer.slot.holder is not None

    def _sets(self) -> list[list[Layer]]:
        """Those that are free to change. Servers run each as one layer, so it has one scheme."""
        return [same for same in fused_sets(self.counted()) if not any(map(self.is_fixed, same))]

    def free(self) -> list[Layer]:
        return [layer for same in self._sets() for layer in same]

    def _choices(self, same: list[Layer]) -> list[dict[Layer, Scheme]]:
        by_layer = {x: {(s.bits, s.group_size): s for s in self.candidates(x)} for x in same}
        most = min((self._source[x.key].bits for x in same if x.key in self._source), default=8)
        shared = [kind for kind in by_layer[same[0]] if all(kind in own for own in by_layer.values())]
        kinds = [kind for kind in shared if kind[0] <= max(most, shared[0][0])]
        if not kinds:  # their overrides differ, so only the width is chosen
            return [dict(zip(same, row, strict=True)) for row in zip(*map(self.candidates, same), strict=False)]
        return [{layer: own[kind] for layer, own in by_layer.items()} for kind in kinds]

    def _fixed_price(self) -> int:
        fixed = set(self.counted()) - set(self.free())
        return sum(self.price(layer, self.selection.schemes[layer.name]) for layer in fixed)

    def _price_of(self, choice: dict[Layer, Scheme]) -> int:
        return sum(self.price(layer, scheme) for layer, scheme in choice.items())

    def spend(self, sensitivities: Sensitivities) -> None:
        errors, costs = self.config.recipe().width_errors, error_costs(sensitivities, self.selection)

        def option(choice: dict[Layer, Scheme]) -> Option:
            error = sum(costs[x].weights * error_of(scheme, x.shape[-1], errors) for x, scheme in choice.items())
            return Option(self._price_of(choice), error)

        choices = list(map(self._choices, self._sets()))
        picks = choose([list(map(option, own)) for own in choices], self.limit() - self._fixed_price())
        for own, pick in zip(choices, picks, strict=True):
            self.selection.schemes |= {layer.name: scheme for layer, scheme in own[pick].items()}


class BitBudget(_WidthBudget):
    """An average width for the blocks' layers."""

    def counted(self) -> list[Layer]:
        return [layer for layer in self.selection.chosen() if layer not in self.selection.tables]

    def limit(self) -> float:
        return (self.config.recipe().target_bits or 0) * sum(layer.numel for layer in self.counted())

    def price(self, layer: Layer, scheme: Scheme) -> int:
        return layer.numel * scheme.bits

    def candidates(self, layer: Layer) -> list[Scheme]:
        return [_with_width(self.config, self.selection, layer, bits) for bits in self.config.recipe().width_errors]


class _Reach(NamedTuple):
    """How far a budget goes from what the usual readers take."""

    any_width: bool
    packs_embeddings: bool


class SizeBudget(_WidthBudget):
    """A size for the whole checkpoint."""

    def __init__(
        self, model: nn.Module, config: ExtConfig, names: StoredNames, sizes: Sizes, source: Mapping[str, Scheme]
    ) -> None:
        """Selects the layers too, and gives them schemes from guessed sensitivities.

        Raises:
            ValueError: If no choice fits.
        """
        assert config.max_size is not None
        self._sizes, self._most = sizes, config.max_size
        for self._reach in (_Reach(False, False), _Reach(True, False), _Reach(True, True)):
            with warnings.catch_warnings(record=True) as warned:
                warnings.simplefilter("always")
                super().__init__(config, self._select(model, names, config), source)
            self._floats = sizes.floats(self.selection, bool(config.kv_cache_quant_targets))
            if self._is_within_reach(model):
                break
        else:
            raise too_small(self._most, self._cheapest() + self._floats)
        for warning in warned:
            warn(str(warning.message))
        self.spend(guessed_sensitivities(self.free(), self.selection))

    def _select(self, model: nn.Module, names: StoredNames, config: ExtConfig) -> Selection:
        """With the head and the embeddings, where the model and the config allow it."""
        tables = token_tables(model)
        is_tied = bool(tables) and not can_stand_alone(model, tables[0])
        if self._reach.packs_embeddings:
            wishes = [("lm_head_bits", "embedding_bits"), ("embedding_bits",), ("lm_head_bits",)]
        else:
            wishes = [("lm_head_bits",)] if not is_tied and may_have_packed_head(model) else []
        for arguments in wishes:
            trial = copy.copy(config)
            bits = (config.lm_head_bits or config.embedding_bits or 8) if is_tied else 8
            for name in arguments:
                setattr(trial, name, vars(config)[name] or bits)
            try:
                return select(model, trial, names)
            except ValueError:  # the model has no such layer, or the user keeps it
                continue
        return select(model, config, names)

    def _cheapest(self) -> int:
        return self._fixed_price() + sum(min(map(self._price_of, self._choices(same))) for same in self._sets())

    def _is_within_reach(self, model: nn.Module) -> bool:
        if self._cheapest() > self.limit():
            return False
        if self._reach.packs_embeddings or (self.config.may_be_served and not self._reach.any_width):
            return True
        floats = [x for x in token_tables(model) if x.name not in self.selection.schemes]
        return sum(model.get_parameter(x.key).nbytes for x in floats) <= _MOST_FOR_EMBEDDINGS * self._most

    def counted(self) -> list[Layer]:
        return self.selection.chosen()

    def limit(self) -> float:
        return self._most - self._floats

    def price(self, layer: Layer, scheme: Scheme) -> int:
        return self._sizes.packed(layer, scheme)

    def is_fixed(self, layer: Layer) -> bool:
        config, selection = self.config, self.selection
        is_head = layer is selection.head
        is_embedding = layer in selection.embeddings or (is_head and selection.is_stored_once)
        is_set = (is_head and config.lm_head_bits) or (is_embedding and config.embedding_bits)
        return bool(is_set) or super().is_fixed(layer)

    def candidates(self, layer: Layer) -> list[Scheme]:
        config, fitted = self.config, self.selection.schemes[layer.name]
        is_table = layer in self.selection.tables
        widths = _TABLE_WIDTHS if is_table else tuple(config.recipe().width_errors)
        if config.may_be_served and not self._reach.any_width:
            widths = _MARLIN_WIDTHS
        groups: list[int | None] = [group for group in _GROUPS if layer.shape[-1] % group == 0]
        groups = groups or [fitted.group_size]
        if is_table:
            grid = Scheme(4, None, 1, "none" if layer.is_embedding else "int")
            narrow = [grid._replace(bits=bits, group_size=group) for bits in widths if bits < 8 for group in groups]
            return [*narrow, Scheme(8, None, 1, "none")]
        schemes = [_with_width(config, self.selection, layer, bits) for bits in widths]
        is_usual = config.scheme(self.selection.changes[layer.name]).group_size == _USUAL_GROUP
        if fitted.is_trellis or not is_usual or "group_size" in self.selection.changes[layer.name]:
            return schemes
        return [scheme._replace(group_size=group) for scheme in schemes for group in groups]

    def check(self, model: nn.Module) -> None:
        """On the finished model. Warns of the readers that were given up."""
        if (found := sum(parameter.nbytes for parameter in model.parameters())) > self._most:
            raise ValueError(
                f"max_size={size(self._most)} was missed, with {size(found)}: the checkpoint is not as its config "
                "says. If its head and its embedding differ, set tie_word_embeddings to false there."
            )
        schemes, limit = self.selection.schemes, f"To fit in {size(self._most)}"
        experts = {schemes[layer.name] for layer in self.counted() if layer.is_experts}
        if self._reach.packs_embeddings and self.selection.is_stored_once:
            warn(
                f"{limit}, the tied head and embedding are quantized, so stock transformers and vLLM cannot open this."
            )
        elif self._reach.packs_embeddings and self.selection.embeddings:
            warn(f"{limit}, the embeddings are quantized, which only some of vLLM's models take.")
        elif self.config.may_be_served and any(scheme.bits not in _MARLIN_WIDTHS for scheme in schemes.values()):
            warn(f"{limit}, some layers have other widths than 4 and 8 bits, which vLLM's fastest kernels do not run.")
        if self.config.may_be_served and len(experts) > 1:
            warn(f"{limit}, the experts differ from block to block, so stock transformers cannot open this.")
        if (unspent := self.limit() - sum(self.price(x, schemes[x.name]) for x in self.counted())) > 0.03 * self._most:
            warn(f"{size(unspent)} of max_size are left, as no layer can use them.")


def budget_for(config: ExtConfig, selection: Selection, source: QuantizedSource | None) -> Budget | None:
    """For layers that are selected already. A GGUF file has none until its layout is known."""
    widest = source.schemes if source else {}
    if config.layout is not None:
        return gguf_budget(cast(GgufConfig, config), selection, widest)
    return None if config.recipe().target_bits is None else BitBudget(config, selection, widest)


def select_within(
    model: nn.Module, config: ExtConfig, names: StoredNames, source: QuantizedSource | None, carried: Carried
) -> tuple[Selection, Budget | None]:
    """The layers, and the config's budget for them if it has one."""
    if config.max_size is not None and not config.packs_tables:  # the size then decides whether they are packed
        budget = SizeBudget(model, config, names, Sizes(model, names, carried), source.schemes if source else {})
        return budget.selection, budget
    selection = select(model, config, names)
    return selection, budget_for(config, selection, source)
