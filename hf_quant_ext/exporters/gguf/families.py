"""llama.cpp's conventions for each family, as of its build 9222. Everything here is data."""

from typing import Any, NamedTuple

# Its names for modules, by ours. Those of a block follow `blk.N.`.
OUTSIDE_BLOCKS = {"embed_tokens": "token_embd", "norm": "output_norm"}
HEAD = "output"
_NORMS = {"input_layernorm": "attn_norm", "post_attention_layernorm": "ffn_norm"}
_QKV = {"self_attn.q_proj": "attn_q", "self_attn.k_proj": "attn_k", "self_attn.v_proj": "attn_v"}
_ATTENTION = _NORMS | _QKV | {"self_attn.o_proj": "attn_output"}
_QK_NORMS = {"self_attn.q_norm": "attn_q_norm", "self_attn.k_norm": "attn_k_norm"}
_MLP = {"mlp.gate_proj": "ffn_gate", "mlp.up_proj": "ffn_up", "mlp.down_proj": "ffn_down"}
# Two names take the halves of each expert's rows.
_EXPERTS = {"experts.gate_up_proj": "ffn_gate_exps ffn_up_exps", "experts.down_proj": "ffn_down_exps"}
_MOE = {f"mlp.{ours}": theirs for ours, theirs in (_EXPERTS | {"gate": "ffn_gate_inp"}).items()}
_GRANITE_MOE = {f"block_sparse_moe.{ours}": theirs for ours, theirs in (_EXPERTS | {"router": "ffn_gate_inp"}).items()}
_GEMMA_NORMS = {
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}
_PHI3 = _NORMS | {
    "self_attn.qkv_proj": "attn_qkv",
    "self_attn.o_proj": "attn_output",
    "mlp.gate_up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}
_ALL_BIASES = (*_QKV.values(), "attn_output", *_MLP.values())

# Its keys, after the architecture's name, for settings of the config.
COUNTS = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "block_count": "num_hidden_layers",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "vocab_size": "vocab_size",
}
_EXPERT_COUNTS = {"expert_count": "num_local_experts", "expert_used_count": "num_experts_per_tok"}
_GRANITE_SCALES = {
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}
_SILU = {"hidden_act": "silu"}
_GELU = {"hidden_activation": "gelu_pytorch_tanh"}
_FINAL_CAP = {"final_logit_softcapping": "final_logit_softcapping"}


class Family(NamedTuple):
    architecture: str
    names: dict[str, str]
    biases: tuple[str, ...] = ()  # its modules that may have one
    counts: dict[str, str] = {}  # noqa: RUF012
    numbers: dict[str, str] = {}  # noqa: RUF012
    fixed: dict[str, Any] = _SILU  # settings that it cannot vary
    rope_types: tuple[str, ...] = ("default", "linear", "yarn")
    rotates_neighbours: bool = False  # where transformers rotates each entry with the one half a head away
    norm_offset: float = 0.0  # transformers adds it to each norm's weight as it runs
    full_attention_every: int | None = None  # the other blocks have a sliding window. None: it has no window.
    blocks_when_scaled_by_width: int | None = None  # with so many, it scales queries by hidden_size / heads
    has_own_head: bool = True
    applies_tensor_scales: bool = False  # which NVFP4 needs. It loads them in any case.
    reads_head_dim: bool = True  # if not, the heads must add up to the hidden size


_LLAMA = Family(
    "llama", _ATTENTION | _MLP, _ALL_BIASES, rope_types=("default", "linear", "yarn", "llama3"), rotates_neighbours=True
)
_GEMMA3 = Family(
    "gemma3",
    _ATTENTION | _QK_NORMS | _MLP | _GEMMA_NORMS,
    numbers=_FINAL_CAP,
    fixed=_GELU | {"attn_logit_softcapping": None},
    norm_offset=1.0,
    full_attention_every=6,
    blocks_when_scaled_by_width=62,
)

# By `model_type`.
FAMILIES = {
    "llama": _LLAMA._replace(applies_tensor_scales=True),
    "mistral": _LLAMA._replace(applies_tensor_scales=True),
    "mixtral": _LLAMA._replace(names=_ATTENTION | _MOE, counts=_EXPERT_COUNTS, applies_tensor_scales=True),
    "granite": _LLAMA._replace(architecture="granite", numbers=_GRANITE_SCALES),
    "granitemoe": _LLAMA._replace(
        architecture="granitemoe", names=_ATTENTION | _GRANITE_MOE, counts=_EXPERT_COUNTS, numbers=_GRANITE_SCALES
    ),
    "qwen2": Family("qwen2", _ATTENTION | _MLP, tuple(_QKV.values()), reads_head_dim=False),
    "qwen3": Family("qwen3", _ATTENTION | _QK_NORMS | _MLP, applies_tensor_scales=True),
    "qwen3_moe": Family(
        "qwen3moe",
        _ATTENTION | _QK_NORMS | _MOE,
        counts=_EXPERT_COUNTS | {"expert_count": "num_experts", "expert_feed_forward_length": "moe_intermediate_size"},
        fixed=_SILU | {"norm_topk_prob": True},
        applies_tensor_scales=True,
    ),
    "gemma2": Family(
        "gemma2",
        _ATTENTION | _MLP | _GEMMA_NORMS,
        numbers=_FINAL_CAP | {"attn_logit_softcapping": "attn_logit_softcapping"},
        fixed=_GELU,
        norm_offset=1.0,
        full_attention_every=2,
        blocks_when_scaled_by_width=46,
        has_own_head=False,
    ),
    "gemma3_text": _GEMMA3,
    "gemma3": _GEMMA3,  # without its vision tower
    "phi3": Family("phi3", _PHI3, rope_types=("default", "longrope"), reads_head_dim=False),
}

_TAIL = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+"
_MARKS = r" ?[^\s\p{L}\p{N}]+[\r\n]*"
_UPPER, _LOWER, _LEAD = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]", r"[^\r\n\p{L}\p{N}]?"
_CASED = rf"{_LEAD}{_UPPER}*{_LOWER}+", rf"{_LEAD}{_UPPER}+{_LOWER}*"
_PATH_MARKS = r" ?[^\s\p{L}\p{N}]+[\r\n/]*"
_LLAMA3_SPLIT = "|".join([_WORDS, r"\p{N}{1,3}", _MARKS, _TAIL])
_CODER_SPLITS = "[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+", "each digit"
# Its pre-tokenizers, by the steps that they take, and whether a word that is a token skips the merges.
PRE_TOKENIZERS = {
    (("GPT-2's pattern",), False): "gpt-2",
    (("each digit", "GPT-2's pattern"), False): "smollm",
    (_CODER_SPLITS, False): "deepseek-coder",
    ((_LLAMA3_SPLIT,), True): "llama-bpe",
    ((_LLAMA3_SPLIT,), False): "dbrx",
    (("|".join([_WORDS, r"\p{N}", _MARKS, _TAIL]),), False): "qwen2",
    (("|".join([*_CASED, r"\p{N}", _PATH_MARKS, _TAIL]),), True): "tekken",
    (
        ("|".join([*(rf"{x}(?i:'s|'t|'re|'ve|'m|'ll|'d)?" for x in _CASED), r"\p{N}{1,3}", _PATH_MARKS, _TAIL]),),
        False,
    ): "gpt-4o",
}
