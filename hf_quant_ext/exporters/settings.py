"""Accounts for a config's settings: another runtime reads each one, or it does not change the output, or we refuse."""

import re
from collections.abc import Collection
from typing import Any

from transformers import PreTrainedConfig

from ..formats import UnsupportedCheckpoint
from ..utils.messages import warn

# They serve training, or choose what a call returns.
_INERT = re.compile(
    r"_.*|.*(dropout|pdrop|_token_id)|output_.*|router_(aux_loss_coef|jitter_noise)|initializer_range|pretraining_tp"
    r"|use_cache|return_dict|architectures|model_type|dtype|transformers_version|id2label|label2id|problem_type"
    r"|chunk_size_feed_forward"
)
# Every exporter writes these, or checks them by itself.
_USUAL = (
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"),
    *("num_key_value_heads", "head_dim", "max_position_embeddings", "rms_norm_eps", "rope_parameters"),
    *("tie_word_embeddings", "sliding_window", "use_sliding_window", "max_window_layers", "layer_types"),
)
_YARN_DEFAULTS = {"beta_fast": 32, "beta_slow": 1, "truncate": True}


def require(runtime: str, config: PreTrainedConfig, name: str, found: Any, wanted: Any) -> None:
    if found != wanted:
        raise UnsupportedCheckpoint(
            f"{runtime} runs a {config.model_type} model as if {name} were {wanted!r}, and here it is {found!r}"
        )


def check_settings(runtime: str, config: PreTrainedConfig, read: Collection[str]) -> None:
    """A setting that the runtime does not read must have the family's default, which is what the runtime does."""
    require(runtime, config, "is_causal", getattr(config, "is_causal", True), True)  # any family takes this one
    given = config.to_dict()
    for name, default in type(config)().to_dict().items():
        if not (name in read or name in _USUAL or _INERT.fullmatch(name)) and (default or given.get(name)):
            require(runtime, config, name, given.get(name, default), default)


def require_usual_yarn(runtime: str, config: PreTrainedConfig, rope: dict[str, Any], names: Collection[str]) -> None:
    for name in names:
        usual = _YARN_DEFAULTS.get(name)
        require(runtime, config, name, usual if rope.get(name) is None else rope[name], usual)


def sliding_layers(config: PreTrainedConfig) -> list[bool]:
    """Whether each block attends through a window."""
    if "sliding_window" not in type(config)().to_dict() or not config.sliding_window:
        return [False] * config.num_hidden_layers
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    return [kind == "sliding_attention" for kind in kinds]


def context_without_windows(runtime: str, config: PreTrainedConfig) -> int:
    """The longest text for which a runtime that has no sliding window gives the model's output."""
    if not any(sliding_layers(config)) or config.sliding_window >= config.max_position_embeddings:
        return config.max_position_embeddings
    warn(f"{runtime} has no sliding window for this family, so the context ends at {config.sliding_window} tokens.")
    return config.sliding_window
