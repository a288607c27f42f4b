"""Each tensor's usual type for a `--gguf-type`. The mixtures follow llama-quantize with an importance matrix."""

import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

from ...algorithms.ggml_types import (
    GGML_TYPES,
    IQ4_NL,
    IQ4_XS,
    Q2_K,
    Q3_K,
    Q4_0,
    Q4_K,
    Q5_0,
    Q5_1,
    Q5_K,
    Q6_K,
    Q8_0,
    GgmlType,
)
from .layout import FileTensor, Layout

# Those that an override may name.
GGUF_TYPES = {kind.name.lower(): kind for kind in (Q2_K, Q3_K, IQ4_XS, Q4_0, IQ4_NL, Q4_K, Q5_K, Q6_K, Q8_0)}
# For a width that 256 does not divide: the nearest type that is no smaller, and the one that llama-quantize takes.
_NEAREST = {Q2_K: IQ4_NL, Q3_K: IQ4_NL, IQ4_XS: IQ4_NL, Q4_K: IQ4_NL, Q5_K: Q5_0, Q6_K: Q8_0}
_AS_LLAMA_CPP = _NEAREST | {Q4_K: Q5_0, Q5_K: Q5_1}
_IQ_TYPES = (IQ4_XS, IQ4_NL)  # which some of GGUF's readers lack
_EMBEDDINGS = ("token_embd.weight", "per_layer_token_embd.weight")
_VALUES, _KEYS, _OUTPUT, _DOWN = r"\.attn_(v|qkv|qkv_gate|kv_b)\.", r"\.attn_k\.", r"\.attn_output\.", r"\.ffn_down"
_BLOCKS_OF_70B = 80


class _Place(NamedTuple):
    """Of a tensor among those with its role."""

    number: int
    total: int
    shares_values: bool  # four or more heads read each value

    @property
    def is_favoured(self) -> bool:
        """The first and the last eighth, and every third between."""
        eighth = self.total // 8
        return self.number < eighth or self.number >= 7 * self.total // 8 or (self.number - eighth) % 3 == 2


_Rule = Callable[[_Place], GgmlType]


class Mixture(NamedTuple):
    base: GgmlType
    file_type: str | None = None  # llama.cpp's name for it. None: it is ours, and not at llama.cpp's size.
    values: _Rule | None = None
    down: _Rule | None = None
    output: GgmlType | None = None  # attention's

    @property
    def is_one_type(self) -> bool:
        """But for the head."""
        return self.file_type is None and self.base != Q4_K

    def fitted(self, kind: GgmlType, width: int) -> GgmlType:
        return fitted(kind, width, _AS_LLAMA_CPP if self.file_type else _NEAREST)

    def allowed(self, width: int) -> list[GgmlType]:
        """For a tensor so wide. None is smaller than the main type, and an IQ type comes only beside another."""
        main = self.fitted(self.base, width)
        kinds = [kind for kind in GGML_TYPES if kind.divides(width) and kind.bits >= main.bits]
        return [kind for kind in kinds if main in _IQ_TYPES or kind not in _IQ_TYPES]


def _in_favoured(base: GgmlType) -> _Rule:
    return lambda at: Q6_K if at.is_favoured else base


MIXTURES = {
    "q2_k": Mixture(Q2_K, "Q2_K", lambda at: Q4_K if at.shares_values else Q3_K, lambda at: Q3_K, Q3_K),
    "q3_k": Mixture(Q3_K, "Q3_K_S"),
    "q3_k_s": Mixture(Q3_K, "Q3_K_S"),
    "q3_k_m": Mixture(
        Q3_K,
        "Q3_K_M",
        values=lambda at: Q5_K if at.number < 2 else Q4_K,
        down=lambda at: Q5_K if at.number < at.total // 16 else Q4_K,
        output=Q4_K,
    ),
    "q3_k_l": Mixture(Q3_K, "Q3_K_L", lambda at: Q5_K, lambda at: Q5_K, Q5_K),
    "iq4_xs": Mixture(IQ4_XS, "IQ4_XS", lambda at: Q5_K if at.shares_values else IQ4_XS),
    "q4_0": Mixture(Q4_0),
    "iq4_nl": Mixture(IQ4_NL),
    "q4_k": Mixture(Q4_K),
    "q4_k_s": Mixture(
        Q4_K,
        "Q4_K_S",
        values=lambda at: Q5_K if at.number < 4 else Q4_K,
        down=lambda at: Q5_K if at.number < at.total // 8 else Q4_K,
    ),
    "q4_k_m": Mixture(Q4_K, "Q4_K_M", _in_favoured(Q4_K), _in_favoured(Q4_K)),
    "q5_k": Mixture(Q5_K),
    "q5_k_s": Mixture(Q5_K, "Q5_K_S"),
    "q5_k_m": Mixture(Q5_K, "Q5_K_M", _in_favoured(Q5_K), _in_favoured(Q5_K)),
    "q6_k": Mixture(Q6_K),
    "q8_0": Mixture(Q8_0),
}


def fitted(kind: GgmlType, width: int, fallbacks: Mapping[GgmlType, GgmlType] = _NEAREST) -> GgmlType:
    return kind if kind.divides(width) else fallbacks.get(kind, kind)


class _Chooser:
    def __init__(self, mixture: Mixture, layout: Layout) -> None:
        self._mixture, matrices = mixture, [x for x in layout.tensors if len(x.shape) > 1 and x.name.endswith("weight")]
        self._is_tied = all(x.name != "output.weight" for x in matrices)
        self._has_eight_experts = any("_exps." in x.name and x.shape[0] == 8 for x in matrices)
        self._blocks = 1 + max(map(_block_of, matrices))
        self._values = [x.name for x in sorted(matrices, key=_block_of) if re.search(_VALUES, x.name)]
        config = layout.config.to_dict()
        self._is_falcon = layout.config.model_type == "falcon"
        heads, groups = config.get("num_attention_heads"), config.get("num_key_value_heads")
        self._shares_values = isinstance(heads, int) and isinstance(groups, int) and heads >= 4 * groups

    def type_of(self, tensor: FileTensor) -> GgmlType:
        mixture, name = self._mixture, tensor.name
        if name == "output.weight" or (self._is_tied and name in _EMBEDDINGS):
            kind = Q8_0 if mixture.base == Q8_0 or (self._is_falcon and mixture.file_type) else Q6_K
        elif mixture.file_type is None:
            # Few weights, which matter much.
            kind = Q5_K if ".attn_v." in name and not mixture.is_one_type else mixture.base
        else:
            kind = self._in_block(tensor) or mixture.base
        return mixture.fitted(kind, tensor.shape[-1])

    def _in_block(self, tensor: FileTensor) -> GgmlType | None:
        mixture, name = self._mixture, tensor.name
        if self._has_eight_experts and re.search(f"{_VALUES}|{_KEYS}", name):
            return Q8_0
        if name in self._values:
            place = _Place(self._values.index(name), len(self._values), self._shares_values)
            kind = mixture.values(place) if mixture.values else mixture.base
            is_70b = self._blocks == _BLOCKS_OF_70B and self._shares_values
            return Q5_K if is_70b and kind in (Q3_K, Q4_K) else kind
        if re.search(_DOWN, name) and mixture.down:
            return mixture.down(_Place(_block_of(tensor), self._blocks, self._shares_values))
        if re.search(_OUTPUT, name):
            if self._has_eight_experts:
                return None if mixture.file_type == "Q3_K_L" else Q5_K  # an oversight, which its sizes include
            return mixture.output
        return None


def _block_of(tensor: FileTensor) -> int:
    found = re.search(r"blk\.(\d+)\.", tensor.name)
    return int(found[1]) if found else 0


def types_in(mixture: Mixture, layout: Layout) -> dict[str, GgmlType]:
    """For every tensor, if it were to be quantized."""
    chooser = _Chooser(mixture, layout)
    return {tensor.name: chooser.type_of(tensor) for tensor in layout.tensors}
