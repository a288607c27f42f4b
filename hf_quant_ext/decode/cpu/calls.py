"""Takes a block's arguments apart: the tensors that a program reads, and the rest, which must match its recording."""

from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple

from torch import Tensor
from transformers.cache_utils import EncoderDecoderCache
from transformers.generation.continuous_batching.cache import PagedAttentionCache

from hf_quant_kernels.kv_buffer import Heads

from ..arguments import PLAIN_TYPES
from ..kv_cache import is_plain_cache
from ..proxies import PAGING_NAMES

# What an argument is. A program reads FLOATS, alone or in a TUPLE. Only its attention steps read a MASK.
PLAIN, FLOATS, TUPLE, MASK, CACHE, UNREAD = range(6)
# These are added to attention scores, so their shapes change with the length of the text.
_MASK_NAMES = frozenset(
    ("attention_mask", "encoder_attention_mask", "position_bias", "encoder_decoder_position_bias", "alibi")
)
# `generate` hands its tokenizer on to every block. What cross-attention needs of the encoder is in the cache.
_UNREAD_NAMES = PAGING_NAMES | {"tokenizer", "encoder_hidden_states"}

# The number of positional arguments, and each argument's name, kind and value or (shape, dtype). For the cache of an
# encoder-decoder, the value is the `Heads` of its cross-attention.
Signature = tuple[int, tuple[tuple[str, int, Any], ...]]


class BlockCall(NamedTuple):
    signature: Signature
    inputs: list[Tensor]
    unread: list[Any]
    masks: list[Any]
    cache: Any


def _is_floats(value: Any) -> bool:
    return type(value) is Tensor and value.is_floating_point() and value.is_cpu


def cross_pair(cache: EncoderDecoderCache, index: int) -> tuple[Tensor, Tensor] | None:
    """A layer's keys and values of the encoder's output, once the cache has them."""
    layers: Any = cache.cross_attention_cache.layers
    return (layers[index].keys, layers[index].values) if index < len(layers) and cache.is_updated.get(index) else None


def take_apart(names: Sequence[str], args: tuple[Any, ...], kwargs: dict[str, Any]) -> BlockCall | str:
    """`names` are those of the positional arguments. A string says why no program can take this call."""
    described: list[tuple[str, int, Any]] = []
    inputs: list[Tensor] = []
    unread: list[Any] = []
    masks: list[Any] = []
    cache = None
    for name, value in chain(zip(names, args, strict=False), kwargs.items()):
        kind = type(value)
        if kind in PLAIN_TYPES:
            described.append((name, PLAIN, value))
        elif name in _MASK_NAMES:
            masks.append(value)
            described.append((name, MASK, None))
        elif name in _UNREAD_NAMES or (kind is Tensor and not _is_floats(value)):
            unread.append(value)
            described.append((name, UNREAD, None))
        elif kind is Tensor:
            inputs.append(value.contiguous())
            described.append((name, FLOATS, (value.shape, value.dtype)))
        elif kind is tuple and all(map(_is_floats, value)):
            inputs.extend(map(Tensor.contiguous, value))
            described.append((name, TUPLE, tuple([(part.shape, part.dtype) for part in value])))
        elif cache is None and kind is EncoderDecoderCache:
            cache, pair = value, cross_pair(value, 0)
            if pair is None or (heads := Heads.of(*pair)) is None:
                return "its cache does not hold the encoder's keys"
            described.append((name, CACHE, heads))
        elif cache is None and (kind is PagedAttentionCache or is_plain_cache(kind)):
            cache = value
            described.append((name, CACHE, None))
        else:
            return f"it is given a {kind.__name__}"
    if cache is None or len(args) > len(names):
        return "it is not given a cache"
    return BlockCall((len(args), tuple(described)), inputs, unread, masks, cache)


def input_types(signature: Signature) -> list[Any]:
    """The shape and dtype of each input."""
    parts = ([value] if kind == FLOATS else value for _, kind, value in signature[1] if kind in (FLOATS, TUPLE))
    return list(chain.from_iterable(parts))


def names_of(signature: Signature, wanted: int) -> list[str]:
    return [name for name, kind, _ in signature[1] if kind == wanted]


def cross_heads(signature: Signature) -> Heads | None:
    return next(value for _, kind, value in signature[1] if kind == CACHE)


def put_together(call: BlockCall) -> tuple[list[Any], dict[str, Any]]:
    """The arguments that would give this call."""
    (positional, described), named = call.signature, []
    sources = {FLOATS: iter(call.inputs), UNREAD: iter(call.unread), MASK: iter(call.masks), CACHE: iter([call.cache])}
    for name, kind, value in described:
        if kind != PLAIN:
            value = tuple(next(sources[FLOATS]) for _ in value) if kind == TUPLE else next(sources[kind])
        named.append((name, value))
    return [value for _, value in named[:positional]], dict(named[positional:])
