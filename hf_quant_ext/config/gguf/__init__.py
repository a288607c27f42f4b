"""The config behind `quantize MODEL OUT.gguf`: our solver, on llama.cpp's own grids. It is never saved."""

import functools
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from torch import nn

from hf_quant_kernels import Scheme

from ...algorithms.ggml_grids import GGML_GPTQ, find_ggml_grid
from ...algorithms.ggml_types import BLOCK, GGML_TYPES, SUPER_BLOCK, GgmlType
from ...algorithms.recipe import Recipe
from ...algorithms.scaling import AWQ
from ...algorithms.solve import HQQ, solve
from ...algorithms.yaqa import YAQA
from ...formats import HqqExtCodec, Writer
from ...utils.messages import parse_size
from ..base import ExtConfig, one_of
from .layout import Layout
from .mixtures import GGUF_TYPES, MIXTURES, Mixture, fitted, types_in

if TYPE_CHECKING:
    from ...model.selection import Selection

PLAIN_SOLVER = HQQ._replace(solve=functools.partial(solve, find=find_ggml_grid))
_DEFAULT_TYPE = "q4_k"
_LEAST_TOKENS = 4096
# Some models make their first token huge, and cancel that in their last blocks, where its errors then count in full.
# A grid that is searched block by block can hold the few weights behind that, at almost no cost to the others.
_MAX_TOKEN_ENERGY = 100.0
# Every file pays for these. Only --max-size can take a tensor below the main type, where a wrong guess costs most.
_SENSITIVITY_PASSES = 6


class GgufConfig(ExtConfig):
    """`gguf_type` or `max_size` chooses each tensor's type. `overrides` may give any layer a `gguf_type` of its own.

    Before it is used, it is given its file's `layout`, or `find_layout` if only the weights can tell that.
    """

    method, per_layer, has_free_groups, may_be_served, packs_tables = "hqq", ("gguf_type",), False, False, True
    find_layout: Callable[[nn.Module, "Selection"], Layout] | None = None

    def __init__(self, gguf_type: str | None = None, max_size: int | str | None = None, **shared: Any) -> None:
        if gguf_type is not None and max_size is not None:
            raise ValueError("max_size chooses the types, so it does not go with gguf_type")
        self.gguf_type = one_of("gguf_type", gguf_type or _DEFAULT_TYPE, tuple(MIXTURES))
        self.max_size = None if max_size is None else parse_size("max_size", max_size)
        super().__init__(**shared)
        for pattern, settings in self.overrides.items():
            one_of(f"the gguf_type of overrides[{pattern!r}]", settings.get("gguf_type", "q8_0"), tuple(GGUF_TYPES))
        self.backend = "reference"  # the model will not run here, so it needs no word on slow kernels

    @property
    def mixture(self) -> Mixture:
        return MIXTURES[self.gguf_type]

    @property
    def reads_weights_first(self) -> bool:
        return self.find_layout is not None

    def scheme(self, changes: Mapping[str, Any], experts: bool = False) -> Scheme:
        return MIXTURES[self._settings(changes)["gguf_type"]].base.scheme

    def recipe(self) -> Recipe:
        recipe = Recipe(
            PLAIN_SOLVER,
            GGML_GPTQ,
            AWQ,
            gains_from_text=True,
            row_solver=YAQA,
            embedding_solver=PLAIN_SOLVER,
            super_block=SUPER_BLOCK,
            max_token_energy=_MAX_TOKEN_ENERGY,
            least_tokens=_LEAST_TOKENS,
            input_blocks=(BLOCK, SUPER_BLOCK),
        )
        return recipe if self.max_size else recipe._replace(sensitivity_passes=_SENSITIVITY_PASSES)

    def writer(self) -> type[Writer]:
        return HqqExtCodec  # which holds anything, so nothing warns of a save that will not happen

    def holds_any_scales(self, scheme: Scheme) -> bool:
        return not any(kind.largest_multiple and kind.scheme == scheme for kind in GGML_TYPES)

    def fit(self, selection: "Selection") -> None:
        if self.layout is None:  # until there is one, these tell only the memory that the work needs
            for layer in selection.chosen():
                selection.schemes[layer.name] = fitted(self.mixture.base, layer.shape[-1]).scheme
            return
        usual = types_in(self.mixture, self.layout)
        for layers, tensors in self.layout.groups(selection.schemes):
            asked = [name for layer in layers if (name := selection.changes[layer].get("gguf_type"))]
            kinds = [fitted(GGUF_TYPES[name], tensors[0].shape[-1]) for name in asked]
            widest = max(kinds or [usual[tensor.name] for tensor in tensors], key=GGML_TYPES.index)
            selection.schemes |= dict.fromkeys(layers, widest.scheme)

    def fit_to_weights(self, model: nn.Module, selection: "Selection") -> None:
        assert self.find_layout is not None
        self.layout = self.find_layout(model, selection)
        self.fit(selection)

    def tensor_types(self, schemes: Mapping[str, Scheme]) -> dict[str, GgmlType]:
        """Of the file's quantized tensors, given its layers' schemes."""
        assert self.layout is not None
        return self.layout.types(schemes, types_in(self.mixture, self.layout))
