"""The config behind `quantize MODEL OUT.gguf`: our solver, on llama.cpp's own grids. It is never saved."""

import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from hf_quant_kernels import Scheme

from ..algorithms import ggml_grids
from ..algorithms.ggml_grids import GGML_GPTQ
from ..algorithms.recipe import Recipe
from ..algorithms.scaling import AWQ
from ..algorithms.solve import HQQ, solve
from ..algorithms.yaqa import YAQA
from ..formats import HqqExtCodec, Writer
from .base import ExtConfig, one_of

if TYPE_CHECKING:
    from ..model.selection import Selection

GGUF_TYPES = {
    "q4_0": Scheme(4, 32, 1, "none"),
    "iq4_nl": Scheme(4, 32, 1, "none", "iq4_nl"),
    "q4_k": ggml_grids.Q4_K,
    "q5_k": ggml_grids.Q5_K,
    "q6_k": ggml_grids.Q6_K,
    "q8_0": Scheme(8, 32, 1, "none"),
}
# For a width that 256 does not divide: the nearest type that is no smaller. The second is Q5_0.
_FALLBACKS = {
    ggml_grids.Q4_K: GGUF_TYPES["iq4_nl"],
    ggml_grids.Q5_K: Scheme(5, 32, 1, "none"),
    ggml_grids.Q6_K: GGUF_TYPES["q8_0"],
}
_HEAD = "lm_head"
# Some models make their first token huge, and cancel that in their last blocks, where its errors then count in full.
# A grid that is searched block by block can hold the few weights behind that, at almost no cost to the others.
_MAX_TOKEN_ENERGY = 100.0
# Few weights, which matter much. llama.cpp's own Q4_K files give them more bits too.
_VALUES = ".v_proj"


def fitted(scheme: Scheme, width: int) -> Scheme:
    return _FALLBACKS.get(scheme, scheme) if width % ggml_grids.SUPER_BLOCK else scheme


class GgufConfig(ExtConfig):
    """The head gets `q6_k`, or `q8_0` beside that type. Beside `q4_k`, attention's values get `q5_k`.

    `overrides` may give any layer another `gguf_type`.
    """

    method, per_layer, has_free_groups, may_be_served = "hqq", ("gguf_type",), False, False

    def __init__(self, gguf_type: str = "q4_k", **shared: Any) -> None:
        self.gguf_type = one_of("gguf_type", gguf_type, tuple(GGUF_TYPES))
        super().__init__(**shared)
        self.backend = "reference"  # the model will not run here, so it needs no word on slow kernels
        self.overrides = {_HEAD: {"gguf_type": "q8_0" if gguf_type == "q8_0" else "q6_k"}} | self.overrides

    def scheme(self, changes: Mapping[str, Any], experts: bool = False) -> Scheme:
        return GGUF_TYPES[self._settings(changes)["gguf_type"]]

    def recipe(self) -> Recipe:
        return Recipe(
            HQQ._replace(solve=functools.partial(solve, find=ggml_grids.find_ggml_grid)),
            GGML_GPTQ,
            AWQ,
            gains_from_text=True,
            row_solver=YAQA,
            super_block=ggml_grids.SUPER_BLOCK,
            max_token_energy=_MAX_TOKEN_ENERGY,
        )

    def writer(self) -> type[Writer]:
        return HqqExtCodec  # which holds anything, so nothing warns of a save that will not happen

    def holds_any_scales(self, scheme: Scheme) -> bool:
        return scheme not in _FALLBACKS  # a K type's are multiples of one unit

    def fit(self, selection: "Selection") -> None:
        for layer in selection.chosen():
            scheme = selection.schemes[layer.name]
            if scheme == ggml_grids.Q4_K and layer.name.endswith(_VALUES) and not selection.changes[layer.name]:
                scheme = ggml_grids.Q5_K
            selection.schemes[layer.name] = fitted(scheme, layer.shape[-1])
