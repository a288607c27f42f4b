"""What mlx-lm makes of each family's config, as of its version 0.32."""

from typing import Any, NamedTuple

from transformers import PreTrainedConfig

from ...formats import UnsupportedCheckpoint
from ..settings import check_settings, context_without_windows, require, require_usual_yarn, sliding_layers

RUNTIME = "mlx-lm"
_BIASES = ("attention_bias", "mlp_bias")
_EXPERTS = ("num_local_experts", "num_experts_per_tok")
_GRANITE = ("attention_multiplier", "embedding_multiplier", "residual_multiplier", "logits_scaling")


class Family(NamedTuple):
    settings: tuple[str, ...] = ()  # those that it reads, beside the usual ones
    rope_types: tuple[str, ...] = ("default", "linear", "yarn", "llama3")
    reads_head_dim: bool = True


# By `model_type`.
FAMILIES = {
    "llama": Family(_BIASES),
    "mistral": Family(),
    "qwen2": Family(reads_head_dim=False),
    "qwen3": Family(),
    "gemma2": Family(("attn_logit_softcapping", "final_logit_softcapping", "query_pre_attn_scalar"), ("default",)),
    "gemma3_text": Family(("query_pre_attn_scalar",)),
    "phi3": Family(("original_max_position_embeddings",), ("default", "longrope"), reads_head_dim=False),
    "granite": Family((*_BIASES, *_GRANITE), reads_head_dim=False),
    "mixtral": Family(_EXPERTS, ("default",), reads_head_dim=False),
    "qwen3_moe": Family(
        (*_EXPERTS, "num_experts", "moe_intermediate_size", "norm_topk_prob", "decoder_sparse_step", "mlp_only_layers"),
        ("default",),
    ),
    "granitemoe": Family((*_EXPERTS, *_GRANITE, "attention_bias"), reads_head_dim=False),
}


def settings_for_other(config: PreTrainedConfig) -> dict[str, Any]:
    """For a family that is not listed. Its trial has few tokens, so it shows no rope that changes with the length."""
    require(RUNTIME, config, "is_causal", getattr(config, "is_causal", True), True)
    rope = getattr(config, "rope_parameters", None) or {}
    for part in [part for part in rope.values() if isinstance(part, dict)] or [rope]:
        if (kind := part.get("rope_type", "default")) not in Family().rope_types:
            raise UnsupportedCheckpoint(
                f"We cannot tell whether {RUNTIME} scales a {config.model_type} model's rope ({kind})"
            )
    return {"max_position_embeddings": context_without_windows(RUNTIME, config)} if any(sliding_layers(config)) else {}


def settings_for(config: PreTrainedConfig, is_tied: bool) -> dict[str, Any]:
    """What mlx-lm needs beyond the config's own settings. Raises for any that it would pass over."""
    kind, family = config.model_type, FAMILIES[config.model_type]
    check_settings(RUNTIME, config, family.settings)
    _check_rope(config, family)
    usual_size = config.hidden_size // config.num_attention_heads
    head_size = getattr(config, "head_dim", None) or usual_size
    if not family.reads_head_dim:
        require(RUNTIME, config, "head_dim", head_size, usual_size)
    if kind == "gemma2":
        require(RUNTIME, config, "tie_word_embeddings", is_tied, True)
        for name in ("attn_logit_softcapping", "final_logit_softcapping"):
            require(RUNTIME, config, name, getattr(config, name) and "a number", "a number")
    # Mistral runs on its Llama, which would believe a stray setting that transformers' Mistral passes over.
    no_biases = {name: False for name in _BIASES if name not in family.settings}
    return {"head_dim": head_size} | no_biases | _windows(config)


def _check_rope(config: PreTrainedConfig, family: Family) -> None:
    rope = config.rope_parameters
    if "full_attention" in rope:
        local = rope["sliding_attention"].get("rope_type", "default")
        require(RUNTIME, config, "the sliding blocks' rope_type", local, "default")
        rope = rope["full_attention"]
    if (kind := rope.get("rope_type", "default")) not in family.rope_types:
        raise UnsupportedCheckpoint(f"{RUNTIME} has no rope_type {kind!r} for a {config.model_type} model")
    if config.model_type != "phi3":
        require(RUNTIME, config, "partial_rotary_factor", rope.get("partial_rotary_factor", 1), 1)
    if kind == "yarn":
        require_usual_yarn(RUNTIME, config, rope, ("truncate", "attention_factor", "mscale", "mscale_all_dim"))
    elif kind == "longrope":
        require(RUNTIME, config, "attention_factor", rope.get("attention_factor"), None)


def _windows(config: PreTrainedConfig) -> dict[str, Any]:
    slides = sliding_layers(config)
    if config.model_type == "gemma3_text":
        period = slides.index(False) + 1 if False in slides else len(slides) + 1
        if slides != [(number + 1) % period > 0 for number in range(len(slides))] or period > len(slides):
            raise UnsupportedCheckpoint(f"{RUNTIME} needs layer_types that has full attention at even intervals")
        return {"sliding_window_pattern": period}
    context = context_without_windows(RUNTIME, config)
    if context < config.max_position_embeddings and config.rope_parameters.get("rope_type") == "longrope":
        raise UnsupportedCheckpoint(f"{RUNTIME} has no sliding_window here, and longrope needs the whole context")
    return {"max_position_embeddings": context, "layer_types": ["full_attention"] * len(slides)}
