"""A model's config as GGUF's keys. A setting that llama.cpp would pass over in silence is refused."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from ...formats import UnsupportedCheckpoint
from ..settings import check_settings, context_without_windows, require, require_usual_yarn
from .families import COUNTS, Family

_RUNTIME = "llama.cpp"
# These show in the tensors, and one that llama.cpp has no place for is refused there.
_OF_TENSORS = ("attention_bias", "mlp_bias", "decoder_sparse_step", "mlp_only_layers")
_ALSO_WRITTEN = ("query_pre_attn_scalar", "original_max_position_embeddings", "num_local_experts")


class Hyperparameters(NamedTuple):
    values: dict[str, int | float | str]  # by their keys, after the architecture's name
    tensors: dict[str, Tensor]


def head_size(config: PreTrainedConfig) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def hyperparameters(config: PreTrainedConfig, family: Family) -> Hyperparameters:
    for name, wanted in family.fixed.items():
        require(_RUNTIME, config, name, getattr(config, name, wanted), wanted)
    read = {*family.fixed, *family.counts.values(), *family.numbers.values(), *_OF_TENSORS, *_ALSO_WRITTEN}
    check_settings(_RUNTIME, config, read)
    size = head_size(config)
    if not family.reads_head_dim:
        require(_RUNTIME, config, "head_dim", size, config.hidden_size // config.num_attention_heads)
    if family.blocks_when_scaled_by_width is not None:
        is_by_width = config.num_hidden_layers == family.blocks_when_scaled_by_width
        wanted = config.hidden_size // config.num_attention_heads if is_by_width else size
        require(_RUNTIME, config, "query_pre_attn_scalar", config.query_pre_attn_scalar, wanted)
    values: dict[str, Any] = {key: int(getattr(config, name)) for key, name in (COUNTS | family.counts).items()}
    values |= {"attention.key_length": size, "attention.value_length": size}
    values["attention.layer_norm_rms_epsilon"] = float(config.rms_norm_eps)
    for key, name in family.numbers.items():
        if getattr(config, name) is not None:
            values[key] = float(getattr(config, name))
        elif family.architecture == "gemma2":  # which caps its logits whatever the file says
            require(_RUNTIME, config, name, None, "a number")
    rope = _rope(config, family)
    return Hyperparameters(values | _window(config, family) | rope.values, rope.tensors)


def _window(config: PreTrainedConfig, family: Family) -> dict[str, int]:
    kinds = getattr(config, "layer_types", None)
    if (period := family.full_attention_every) is not None:
        slides = [(number + 1) % period > 0 for number in range(config.num_hidden_layers)]
        require(
            _RUNTIME, config, "layer_types", kinds, ["sliding_attention" if x else "full_attention" for x in slides]
        )
        return {"attention.sliding_window": int(config.sliding_window)}
    return {"context_length": context_without_windows(_RUNTIME, config)}


def _rope(config: PreTrainedConfig, family: Family) -> Hyperparameters:
    has_two = "full_attention" in config.rope_parameters
    rope, size = config.rope_parameters["full_attention"] if has_two else config.rope_parameters, head_size(config)
    kind, width = rope.get("rope_type", "default"), int(size * rope.get("partial_rotary_factor", 1))
    if kind not in family.rope_types:
        raise UnsupportedCheckpoint(f"llama.cpp has no rope_type {kind!r} for a {family.architecture} model")
    if family.architecture != "phi3":
        require(_RUNTIME, config, "partial_rotary_factor", width / size, 1)
    values: dict[str, Any] = {"rope.freq_base": float(rope["rope_theta"]), "rope.dimension_count": width}
    tensors = {}
    if has_two:
        local = config.rope_parameters["sliding_attention"]
        require(_RUNTIME, config, "the sliding blocks' rope_type", local.get("rope_type", "default"), "default")
        values["rope.freq_base_swa"] = float(local["rope_theta"])
    if kind == "default":
        return Hyperparameters(values, {})
    frequencies, gain = ROPE_INIT_FUNCTIONS[kind](config, **({"layer_type": "full_attention"} if has_two else {}))
    if kind in ("linear", "yarn"):
        factor = rope.get("factor") or config.max_position_embeddings / rope["original_max_position_embeddings"]
        values |= {"rope.scaling.type": kind, "rope.scaling.factor": float(factor)}
    if kind in ("yarn", "longrope"):
        own_gain = 1 + 0.1 * math.log(factor) if kind == "yarn" else 1  # which llama.cpp applies by itself
        values["rope.scaling.attn_factor"] = float(gain / own_gain)
        values["rope.scaling.original_context_length"] = int(rope["original_max_position_embeddings"])
    if kind == "yarn":
        require_usual_yarn(_RUNTIME, config, rope, ("beta_fast", "beta_slow", "truncate"))
    elif kind == "longrope":
        for length in ("long", "short"):
            tensors[f"rope_factors_{length}.weight"] = torch.tensor(rope[f"{length}_factor"], dtype=torch.float32)
    elif kind == "llama3":
        plain = rope["rope_theta"] ** -(torch.arange(0, width, 2, dtype=torch.float64) / width)
        tensors["rope_freqs.weight"] = (plain / frequencies.cpu()).float()
    return Hyperparameters(values, tensors)
