"""Finds what a block's attention reads, in each kind of cache."""

from typing import Any

from torch import Tensor
from transformers.cache_utils import EncoderDecoderCache
from transformers.generation.continuous_batching.cache import PagedAttentionCache

from hf_quant_kernels.kv_buffer import Heads, KVBuffer
from hf_quant_kernels.replay.pages import Pages
from hf_quant_kernels.replay.program import Update

from .. import kv_cache
from ..origins import is_known
from .calls import BlockCall, cross_pair
from .paging import paged_past_of


def _own_cache(call: BlockCall) -> Any:
    cache = call.cache
    return cache.self_attention_cache if type(cache) is EncoderDecoderCache else cache


def is_empty(call: BlockCall) -> bool:
    """But for this call's own tokens, which the first layer may have taken already."""
    return type(call.cache) is not PagedAttentionCache and call.cache.get_seq_length() <= call.inputs[0].shape[1]


def cross_past_of(call: BlockCall, index: int, heads: Heads) -> tuple[Tensor, Tensor] | None:
    pair = cross_pair(call.cache, index)
    return pair if pair and Heads.of(*pair) == heads and pair[0].numel() else None


def past_of(call: BlockCall, index: int, heads: Heads) -> KVBuffer | Pages | Update | None:
    """Where a program reads earlier keys and values, or None for a cache that may want more than keys and values."""
    if type(cache := _own_cache(call)) is PagedAttentionCache:
        return paged_past_of(call, index, heads)
    if not kv_cache.has_stock_update(cache):
        return None
    layer: Any = cache.layers[index] if index < len(cache.layers) else None
    if (buffer := kv_cache.buffer_of(layer, heads)) is not None:
        return buffer
    if is_known(getattr(cache.layer_class_to_replicate if layer is None else layer, "update", None)):
        return lambda keys, values: cache.update(keys, values, index)
    return None


def count_tokens(call: BlockCall, index: int, past: object) -> None:
    """Any other kind of buffer has been updated in full."""
    if isinstance(past, KVBuffer):
        kv_cache.count_tokens(_own_cache(call).layers[index], call.inputs[0].shape[1])
