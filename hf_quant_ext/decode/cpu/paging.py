"""The paged cache of continuous batching. Its own `update` copies out every sequence's keys for each token."""

import functools
import inspect
from typing import Any

from hf_quant_kernels.kv_buffer import Heads
from hf_quant_kernels.replay.pages import Pages
from hf_quant_kernels.replay.program import Update

from ...utils import compat
from ..origins import is_known
from .calls import UNREAD, BlockCall, names_of

# All that an allocator's `update` may name, if C is to do its work. One for a sliding window names more.
_PLAIN_UPDATE = {compat.PAGED_VIEWS, "index_copy_", "numel", "torch", "index_select"}


@functools.lru_cache(maxsize=64)
def _only_writes_and_reads(of_cache: Any, of_allocator: Any) -> bool:
    """Takes the two `update` functions. The cache's is behind one of torch's."""
    names = of_allocator.__code__.co_names if inspect.isfunction(of_allocator) else ()
    return is_known(inspect.unwrap(of_cache)) and is_known(of_allocator) and set(names) == _PLAIN_UPDATE


def paged_past_of(call: BlockCall, index: int, heads: Heads) -> Pages | Update | None:
    cache = call.cache
    if "update" in vars(cache) or not is_known(type(cache).update):
        return None
    paging = dict(zip(names_of(call.signature, UNREAD), call.unread, strict=True))
    allocator = cache.layer_to_allocator[index]
    is_plain = "update" not in vars(allocator) and "block_table" not in paging
    if is_plain and _only_writes_and_reads(type(cache).update, type(allocator).update):
        keys, values = getattr(allocator, compat.PAGED_VIEWS)[index]
        pages = Pages(keys, values, paging["read_index"][allocator.index], paging["write_index"][allocator.index])
        if pages.length and pages.heads == heads:  # a step of whole prompts reads nothing
            return pages
    return lambda keys, values: cache.update(keys, values, index, kwargs=paging)
