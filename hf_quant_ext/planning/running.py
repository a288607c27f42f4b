"""The memory that a model takes as it runs, besides its weights."""

from typing import Any

from transformers import DynamicCache, PreTrainedModel
from transformers.cache_utils import DynamicLayer

from ..data.samples import can_write
from ..model.structure import find_layers, output_head

# While a prompt is read, so many copies are alive of its widest activation, and of its hidden states.
_WIDEST_COPIES, _HIDDEN_COPIES = 4, 12


def _values_a_token(model: PreTrainedModel, index: int, widths: dict[int, int]) -> int:
    config: Any = model.config.get_text_config()
    if getattr(config, "kv_lora_rank", None):  # latent attention
        return config.kv_lora_rank + config.qk_rope_head_dim
    if index in widths:
        return 2 * widths[index]
    heads = config.num_attention_heads
    shared = (
        1 if getattr(config, "multi_query", False) and not getattr(config, "new_decoder_architecture", False) else 0
    )
    shared = shared or getattr(config, "num_key_value_heads", None) or getattr(config, "num_kv_heads", None) or heads
    return 2 * shared * (getattr(config, "head_dim", None) or config.hidden_size // heads)


def cached_values(model: PreTrainedModel, context: int) -> int:
    """How many numbers its keys and values are, for one sequence. A recurrent layer's small state is left out."""
    if not can_write(model) or not hasattr(model.config.get_text_config(), "num_attention_heads"):
        return 0
    attentions = [module for module in model.get_decoder().modules() if hasattr(module, "layer_idx")]
    widths = {
        m.layer_idx: m.k_proj.weight.shape[0] for m in attentions if hasattr(getattr(m, "k_proj", None), "weight")
    }
    layers: list[Any] = DynamicCache(config=model.config).layers
    return sum(
        _values_a_token(model, index, widths) * min(context, layer.sliding_window if layer.is_sliding else context)
        for index, layer in enumerate(layers)
        if isinstance(layer, DynamicLayer)
    )


def activation_values(model: PreTrainedModel, tokens: int) -> int:
    """How many numbers are alive at most, as so many tokens pass through a block at once."""
    config: Any = model.config.get_text_config()
    layers = [layer for layer in find_layers(model) if layer.slot.module is not output_head(model)]
    chosen = getattr(config, "num_experts_per_tok", None) or 1
    widest = max(layer.shape[-1] * (chosen if layer.is_experts else 1) for layer in layers)
    return tokens * (_WIDEST_COPIES * widest + _HIDDEN_COPIES * getattr(config, "hidden_size", widest))
